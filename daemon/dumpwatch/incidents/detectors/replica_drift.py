"""A weight that was the same on two ranks no longer is.

Ranks lag one another, so each leaves fingerprints of its weights behind, and whichever reaches an iteration later
makes the comparison. Episodes therefore belong to the run, and going back on one rank does not undo them.
"""

import zlib
from collections import Counter
from collections.abc import Hashable
from itertools import islice

import numpy as np
from msgspec import Raw, Struct, field, msgpack
from msgspec.structs import replace

from dumpwatch.findings import Episodes, Finding
from dumpwatch.graph.code_lines import CodeLines
from dumpwatch.graph.operators import plain
from dumpwatch.incidents.detectors.detector import Detector, Limits, State
from dumpwatch.incidents.detectors.frame import NO_IDS, Floats, Frame, Ids, Mask
from dumpwatch.incidents.detectors.memory import Array, realign
from dumpwatch.model import Incident, Observation
from dumpwatch.table import REQUIRES_GRAD, Catalog

Moment = tuple[int, int]
"""An execution and an iteration. Iteration -1 holds the weights as the first step read them."""

UNKNOWN, ZEROS = 0, 1
_MIXERS = np.array([0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9, 0xD6E8FEB86659FD93], np.uint64)

TRAIL_BYTES, MIN_TRAIL, MAX_TRAIL = 65536, 16, 256
AGREEMENTS = 4
"""Two shards can have the same statistics by chance, but not in this many steps."""
SHARED_VALUES = 3
"""A weight that took so many values in step with another is its copy. Adam's first update is alike for any weight."""
_PASSES_ON = frozenset(["send", "isend", "recv", "irecv", "receive", "batchisendirecv"])


class ReplicaDriftLimits(Limits, frozen=True, kw_only=True):
    pass


class Mark(Struct, array_like=True):
    number: int
    """Counts the rank's training steps."""
    prints: bytes

    def array(self) -> Array:
        return np.frombuffer(self.prints, np.uint32)


class Watch(Struct, frozen=True):
    """How a drift is followed, beside its finding, whose witness is the first weight that parted."""

    pair: tuple[int, int]
    """The ranks that are watched for a recovery."""
    base: Moment
    """When they last agreed."""


class ReplicaDriftState(State, kw_only=True):
    ids: Array = NO_IDS
    trail: dict[Moment, Mark] = field(default_factory=dict)
    """The latest steps, and ever fewer of the older ones."""
    uniform: Array = NO_IDS
    """The weights that were seen to hold one value throughout, as a norm layer's do at the start."""
    is_stage: bool = False
    """Whether the rank is a stage of a pipeline, where a name stands for another layer on each rank."""
    digest: int = 0
    """A checksum of all the marks that it has left."""
    stride: int = 1
    restarted: bool = True
    watches: dict[Moment, Watch] = field(default_factory=dict)
    """These and the episodes are the run's, and are filled only in a checkpoint."""


class ReplicaDrift(Detector[ReplicaDriftLimits, ReplicaDriftState]):
    limits_type = ReplicaDriftLimits
    state_type = ReplicaDriftState

    def __init__(self, catalog: Catalog, limits: ReplicaDriftLimits) -> None:
        super().__init__(catalog, limits)
        self._drifts = Episodes()
        self._watches: dict[Moment, Watch] = {}
        """By the beginning of each drift."""

    def findings(self) -> list[Finding]:
        return [drift.closed() if self._is_over(drift) else drift for drift in self._drifts.episodes]

    def _is_over(self, drift: Finding) -> bool:
        states = [self.states[rank] for rank in self._watches[_onset(drift)].pair if rank in self.states]
        restarted = any(
            (state.restarted and state.steps) or state.execution > drift.incident.execution for state in states
        )
        return restarted or not self.limits.enable

    def start_afresh(self, rank: int) -> None:
        """The trail stays, for ranks that are still in the earlier execution."""
        self.states.setdefault(rank, ReplicaDriftState()).restarted = True

    def checkpoint(self, rank: int) -> ReplicaDriftState:
        return replace(self.states[rank], episodes=self._drifts.episodes, watches=self._watches)

    def likeness(self, rank: int) -> Hashable:
        state, tensors = self.states[rank], self.catalog.tensors
        names = zlib.crc32(msgpack.encode([tensors[number] for number in state.ids.tolist()]))
        return state.digest, names, state.is_stage

    @property
    def is_conclusive(self) -> bool:
        """Which rank is to blame for a drift depends on all the others."""
        return not self._drifts.episodes

    def restore(self, rank: int, packed: Raw | None) -> None:
        super().restore(rank, packed)
        state = self.states[rank]
        for stored in state.episodes:
            at, watch = self._covering(_onset(stored)), state.watches.get(_onset(stored))
            if watch and (at is None or _progress(stored) > _progress(self._drifts.episodes[at])):
                self._put(at, stored, watch)
        state.episodes, state.watches = (), {}
        # Other ranks may have been restored and replayed while this one's trail was absent.
        for moment in list(state.trail)[-MIN_TRAIL // 2 :]:
            self._compare(rank, moment, None)

    def look(self, frame: Frame, state: ReplicaDriftState) -> None:
        ids, step, trained = frame.parts.weights, frame.step, frame.parts.trained
        if not len(ids) or frame.values.max() < 0:
            return
        if state.ids is not ids:
            for mark in state.trail.values():
                mark.prints = realign(mark.array(), state.ids, ids).tobytes()
            state.ids = ids
        # The running statistics of a batch norm are weights too, and each rank has its own.
        wanted = trained | (not trained.any())
        if state.restarted:
            state.restarted, state.execution = False, step.execution
            befores = frame.statistics(frame.befores)
            state.is_stage = _is_stage(frame)
            _note_uniform(state, befores, frame.befores)
            _leave(state, (step.execution, -1), _prints(frame, befores, frame.befores, wanted))
            _note_uniform(state, frame.weight_statistics, frame.values)
        moment = step.execution, step.iteration
        _leave(state, moment, _prints(frame, frame.weight_statistics, frame.values, wanted))
        if len(self.states) > 1:
            self._compare(step.rank, moment, frame)

    def _compare(self, rank: int, moment: Moment, frame: Frame | None) -> None:
        own = self.states[rank]
        mark, at = own.trail[moment], self._covering(moment)
        past = [earlier for earlier in reversed(own.trail) if earlier[0] == moment[0] and earlier < moment]
        for peer, other in sorted(self.states.items()):
            theirs = other.trail.get(moment)
            if peer == rank or theirs is None:
                continue
            if at is not None:
                self._follow(at, {rank, peer}, moment)
            if theirs.prints == mark.prints:
                continue
            common = list(islice((earlier for earlier in past if earlier in other.trail), AGREEMENTS))
            # Where only one rank evaluates, its iteration numbers run ahead and name other steps.
            if common and mark.number - own.trail[common[0]].number == theirs.number - other.trail[common[0]].number:
                parted = _parted(own, other, moment, common)
                if parted.any():
                    self._report(rank, peer, moment, common[0], own.ids[parted], frame)

    def _covering(self, moment: Moment) -> int | None:
        """The place of the drift that a difference at this moment belongs to."""
        covering = [
            (_onset(drift), at)
            for at, drift in enumerate(self._drifts.episodes)
            if drift.incident.execution == moment[0] and (drift.is_open or moment[1] <= drift.incident.last_iteration)
        ]
        return min(covering)[1] if covering else None

    def _put(self, at: int | None, drift: Finding, watch: Watch) -> None:
        self._drifts.put(at, drift)
        watches = self._watches | {_onset(drift): watch}
        self._watches = {onset: watches[onset] for onset in map(_onset, self._drifts.episodes)}

    def _print(self, rank: int, moment: Moment, tensor: int) -> int:
        state = self.states[rank]
        place = int(state.ids.searchsorted(tensor))
        known = moment in state.trail and place < len(state.ids) and state.ids[place] == tensor
        return int(state.trail[moment].array()[place]) if known else UNKNOWN

    def _follow(self, at: int, ranks: set[int], moment: Moment) -> None:
        drift = self._drifts.episodes[at]
        if ranks != set(self._watches[_onset(drift)].pair) or moment[1] <= drift.incident.last_iteration:
            return
        one, other = (self._print(rank, moment, drift.witness) for rank in ranks)
        if UNKNOWN in (one, other):
            return
        if one == other:
            self._drifts.put(at, drift.closed())
        else:
            self._drifts.extend(at, moment[1])

    def _report(self, rank: int, peer: int, moment: Moment, base: Moment, tensors: Ids, frame: Frame | None) -> None:
        at = self._covering(moment)
        known = None if at is None else self._drifts.episodes[at]
        if known and (known.incident.iteration, known.witness) <= (moment[1], tensors[0]):
            drift, watch = known, self._watches[_onset(known)]
        else:
            drift, watch = self._finding(rank, moment, tensors, frame), Watch((rank, peer), base)
            if known:  # it began earlier than was thought
                drift = drift.revised(ranks=known.incident.ranks, last_iteration=known.incident.last_iteration)
        drift = drift.revised(ranks=tuple(sorted({*drift.incident.ranks, rank, peer})))
        if moment[1] == drift.incident.iteration:
            drift, watch = self._blame(drift, watch, moment)
        self._put(at, drift, watch)

    def _blame(self, drift: Finding, watch: Watch, moment: Moment) -> tuple[Finding, Watch]:
        """Name the rank that has the fewest others on its side."""
        found = drift.incident
        prints = {rank: self._print(rank, moment, drift.witness) for rank in found.ranks if rank in self.states}
        agreed = self._print(watch.pair[0], watch.base, drift.witness)
        copies = {
            rank: value
            for rank, value in prints.items()
            if value != UNKNOWN and self._print(rank, watch.base, drift.witness) == agreed
        }
        sides = Counter(copies.values())
        if len(sides) < 2:
            return drift, watch
        rank, *others = sorted(copies, key=lambda rank: (sides[copies[rank]], rank))
        peer = next(other for other in reversed(others) if copies[other] != copies[rank])
        outvoted = sides[copies[peer]] > sides[copies[rank]]
        story = (
            f"Rank {rank} differs from {sides[copies[peer]]} ranks that still agree."
            if outvoted
            else "No copy has a majority, so nothing tells which is the wrong one."
        )
        suspects = () if outvoted else tuple(sorted(copies))
        return drift.revised(rank=rank, suspects=suspects, story=(story,)), Watch((rank, peer), watch.base)

    def _finding(self, rank: int, moment: Moment, tensors: Ids, frame: Frame | None) -> Finding:
        tensor = self.catalog.tensors[int(tensors[0])]
        name = f"{tensor.node} ({tensor.label})" if tensor.label else tensor.node
        summary = f"{name} was the same across ranks, and differs from iteration {moment[1]} on"
        summary += f"; {len(tensors)} weights parted in all." if len(tensors) > 1 else "."
        evidence: tuple[Observation, ...] = ()
        code = CodeLines()
        if frame:
            which = frame.parts.weights.searchsorted(tensors[0])
            evidence = frame.observe(int(frame.values[which]), int(frame.gradients[which]))
            code = frame.graph.code(int(tensors[0]))
        incident = Incident(
            kind="replica_drift",
            severity="warning",
            rank=rank,
            graph=tensor.graph,
            node=tensor.node,
            op_type=tensor.op_type,
            source=code.source,
            user_source=code.user_source,
            summary=summary,
            reason="Its gradient may be left out of the all-reduce, or the ranks update it differently.",
            execution=moment[0],
            iteration=moment[1],
            last_iteration=moment[1],
            sequence=evidence[0].sequence if evidence else 0,
            hits=1,
            evidence=evidence,
        )
        return Finding(incident=incident, witness=int(tensors[0]))


def _onset(drift: Finding) -> Moment:
    return drift.incident.execution, drift.incident.iteration


def _progress(drift: Finding) -> tuple[int, bool, int]:
    return drift.incident.last_iteration, not drift.is_open, len(drift.incident.ranks)


def _prints(frame: Frame, statistics: Floats, places: Ids, wanted: Mask) -> bytes:
    # float32 hides that sums differ in their last bits between the machines of a cluster.
    mixed = _MIXERS @ statistics.astype(np.float32).view(np.uint32) >> np.uint64(32)
    sizes = frame.magnitudes[places]
    prints = np.where(sizes == 0, ZEROS, np.maximum(mixed, 2)) * (wanted & (sizes >= 0))
    return prints.astype(np.uint32).tobytes()


def _note_uniform(state: ReplicaDriftState, statistics: Floats, places: Ids) -> None:
    state.uniform = np.union1d(state.uniform, state.ids[(places >= 0) & (statistics[0] == statistics[1])])


def _is_stage(frame: Frame) -> bool:
    """It sends to one other rank, or its first module takes a value that wants a gradient and so is no batch."""
    tensors = [frame.index.catalog.tensors[number] for number in frame.rows["tensor"].tolist()]
    if any(plain(op_type) in _PASSES_ON for op_type in {tensor.op_type for tensor in tensors}):
        return True
    first = frame.rows[0]
    return bool(
        first["flags"] & REQUIRES_GRAD and tensors[0].io == "input" and frame.graph.is_container(first["tensor"])
    )


def _leave(state: ReplicaDriftState, moment: Moment, prints: bytes) -> None:
    trail = state.trail
    trail.pop(moment, None)
    trail[moment] = Mark(state.steps, prints)
    state.steps += 1
    state.digest = zlib.crc32(prints, zlib.crc32(b"%d" % moment[1], state.digest))
    capacity = min(max(TRAIL_BYTES // len(prints), MIN_TRAIL), MAX_TRAIL)
    while len(trail) > capacity:
        # Every rank thins its trail by the same rule, so that what is left of two trails still overlaps.
        older = list(trail)[2 : -capacity // 2]
        spare = [earlier for earlier in older if trail[earlier].number % state.stride]
        for earlier in spare:
            del trail[earlier]
        state.stride *= 1 if len(spare) > capacity // 8 else 2


def _parted(own: ReplicaDriftState, other: ReplicaDriftState, moment: Moment, common: list[Moment]) -> Mask:
    """The weights that agreed at all the `common` moments and do not at `moment`."""
    ours = np.array([own.trail[each].array() for each in (moment, *common)])
    theirs = np.array([other.trail[each].array() for each in (moment, *common)])
    if not (same_model := np.array_equal(own.ids, other.ids)):
        theirs = realign(theirs, other.ids, own.ids)
    known = (ours != UNKNOWN) & (theirs != UNKNOWN)
    differs = known & (ours != theirs)
    agreed = known[1:] & ~differs[1:]
    sharded = differs[1:].any(axis=0)
    if sharded.any():
        # Shards, too, are alike as zeros or before their first update.
        agreed &= (ours[1:] != ZEROS) & np.array([[each[1] >= 0] for each in common])
    parted: Mask = differs[0] & agreed.any(axis=0) & ~sharded
    if not parted.any() or (same_model and not own.is_stage and not other.is_stage):
        return parted
    # Different layers begin alike if they begin as a constant, or if each stage draws them from the same seed.
    uniform, staged = np.isin(own.ids, own.uniform), own.is_stage or other.is_stage
    if staged and sharded.any():  # in half precision, two stages' norm layers can even keep in step for a while
        parted &= ~uniform
    for place in np.flatnonzero(parted & (staged | uniform)).tolist():
        parted[place] = len(set(ours[1:, place][agreed[:, place]].tolist())) >= SHARED_VALUES
    return parted
