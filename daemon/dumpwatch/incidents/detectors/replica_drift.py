"""A weight that was the same on two ranks no longer is.

Ranks lag one another, so each leaves fingerprints of its weights behind, and whichever reaches an iteration later
makes the comparison. Episodes therefore belong to the run, and going back on one rank does not undo them.
"""

from collections import Counter
from itertools import islice

import numpy as np
from msgspec import Raw, Struct, field
from msgspec.structs import replace

from dumpwatch.incidents.detectors.detector import MAX_EPISODES, Detector, State, Switch
from dumpwatch.incidents.detectors.frame import NO_IDS, Floats, Frame, Ids, Mask
from dumpwatch.incidents.detectors.memory import Array, realign
from dumpwatch.model import Incident, Observation
from dumpwatch.table import Catalog

Moment = tuple[int, int]
"""An execution and an iteration. Iteration -1 holds the weights as the first step read them."""

UNKNOWN, ZEROS = 0, 1
_MIXERS = np.array([0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9, 0xD6E8FEB86659FD93], np.uint64)

TRAIL_BYTES, MIN_TRAIL, MAX_TRAIL = 65536, 16, 256
AGREEMENTS = 4
"""Two shards can have the same statistics by chance, but not in this many steps."""


class ReplicaDriftLimits(Switch, frozen=True, kw_only=True):
    pass


class Mark(Struct, array_like=True):
    number: int
    """Counts the rank's training steps."""
    prints: bytes

    def array(self) -> Array:
        return np.frombuffer(self.prints, np.uint32)


class Drift(Struct):
    finding: Incident
    tensor: int
    pair: tuple[int, int]
    """The ranks that are watched for a recovery."""
    base: Moment
    """When they last agreed."""


class Memory(State):
    ids: Array = NO_IDS
    trail: dict[Moment, Mark] = field(default_factory=dict)
    """The latest steps, and ever fewer of the older ones."""
    steps: int = 0
    stride: int = 1
    restarted: bool = True
    execution: int = 0
    drifts: list[Drift] = field(default_factory=list)
    """The run's, in a checkpoint."""


class ReplicaDrift(Detector[ReplicaDriftLimits, Memory]):
    state_type = Memory

    def __init__(self, catalog: Catalog, limits: ReplicaDriftLimits) -> None:
        super().__init__(catalog, limits)
        self.drifts: list[Drift] = []

    def findings(self) -> list[Incident]:
        return [
            replace(drift.finding, state="closed") if self._is_over(drift) else drift.finding for drift in self.drifts
        ]

    def _is_over(self, drift: Drift) -> bool:
        states = [self.states[rank] for rank in drift.pair if rank in self.states]
        restarted = any(
            (state.restarted and state.steps) or state.execution > drift.finding.execution for state in states
        )
        return restarted or not self.limits.enable

    def start_afresh(self, rank: int) -> None:
        """The trail stays, for ranks that are still in the earlier execution."""
        self.states.setdefault(rank, Memory()).restarted = True
        self.changed += 1

    def checkpoint(self, rank: int) -> Memory:
        return replace(self.states[rank], drifts=self.drifts)

    def restore(self, rank: int, packed: Raw | None) -> None:
        super().restore(rank, packed)
        state = self.states[rank]
        for stored in state.drifts:
            drift = self._covering((stored.finding.execution, stored.finding.iteration))
            if drift is None:
                self._add(stored)
            elif _progress(stored) > _progress(drift):
                self.drifts[self.drifts.index(drift)] = stored
        state.drifts = []
        # Other ranks may have been restored and replayed while this one's trail was absent.
        for moment in list(state.trail)[-MIN_TRAIL // 2 :]:
            self._compare(rank, moment, None)

    def look(self, frame: Frame, state: Memory) -> None:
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
            _leave(state, (step.execution, -1), _prints(frame, frame.statistics(frame.befores), frame.befores, wanted))
        moment = step.execution, step.iteration
        _leave(state, moment, _prints(frame, frame.weight_statistics, frame.values, wanted))
        if len(self.states) > 1:
            self._compare(step.rank, moment, frame)

    def _compare(self, rank: int, moment: Moment, frame: Frame | None) -> None:
        own = self.states[rank]
        mark, drift = own.trail[moment], self._covering(moment)
        past = [earlier for earlier in reversed(own.trail) if earlier[0] == moment[0] and earlier < moment]
        for peer, other in sorted(self.states.items()):
            theirs = other.trail.get(moment)
            if peer == rank or theirs is None:
                continue
            if drift and sorted(drift.pair) == sorted((rank, peer)):
                self._follow(drift, moment)
            if theirs.prints == mark.prints:
                continue
            common = list(islice((earlier for earlier in past if earlier in other.trail), AGREEMENTS))
            # Where only one rank evaluates, its iteration numbers run ahead and name other steps.
            if common and mark.number - own.trail[common[0]].number == theirs.number - other.trail[common[0]].number:
                parted = _parted(own, other, moment, common)
                if parted.any():
                    self._report(rank, peer, moment, common[0], own.ids[parted], frame)

    def _covering(self, moment: Moment) -> Drift | None:
        """The episode that a difference at this moment belongs to."""
        for drift in self.drifts:
            found = drift.finding
            if found.execution == moment[0] and (found.state == "open" or moment[1] <= found.last_iteration):
                return drift
        return None

    def _add(self, drift: Drift) -> None:
        drifts = sorted([*self.drifts, drift], key=lambda each: (each.finding.execution, each.finding.iteration))
        self.drifts = drifts[-MAX_EPISODES:]

    def _print(self, rank: int, moment: Moment, tensor: int) -> int:
        state = self.states[rank]
        place = int(state.ids.searchsorted(tensor))
        known = moment in state.trail and place < len(state.ids) and state.ids[place] == tensor
        return int(state.trail[moment].array()[place]) if known else UNKNOWN

    def _follow(self, drift: Drift, moment: Moment) -> None:
        one, other = (self._print(rank, moment, drift.tensor) for rank in drift.pair)
        found = drift.finding
        if moment[1] > found.last_iteration and UNKNOWN not in (one, other):
            later = replace(found, last_iteration=moment[1], hits=found.hits + 1)
            drift.finding = replace(found, state="closed") if one == other else later
            self.changed += 1

    def _report(self, rank: int, peer: int, moment: Moment, base: Moment, tensors: Ids, frame: Frame | None) -> None:
        drift, tensor = self._covering(moment), int(tensors[0])
        self.changed += 1
        if drift is None or (moment[1], tensor) < (drift.finding.iteration, drift.tensor):
            first = Drift(self._finding(rank, moment, tensors, frame), tensor, (rank, peer), base)
            if drift:
                self.drifts.remove(drift)
                last = drift.finding
                first.finding = replace(first.finding, ranks=last.ranks, last_iteration=last.last_iteration)
            self._add(drift := first)
        ranks = tuple(sorted({*drift.finding.ranks, rank, peer}))
        drift.finding = replace(drift.finding, ranks=ranks)
        if moment[1] == drift.finding.iteration:
            self._blame(drift, moment)

    def _blame(self, drift: Drift, moment: Moment) -> None:
        """Name the rank that has the fewest others on its side."""
        found = drift.finding
        prints = {rank: self._print(rank, moment, drift.tensor) for rank in found.ranks if rank in self.states}
        agreed = self._print(drift.pair[0], drift.base, drift.tensor)
        copies = {
            rank: value
            for rank, value in prints.items()
            if value != UNKNOWN and self._print(rank, drift.base, drift.tensor) == agreed
        }
        sides = Counter(copies.values())
        if len(sides) < 2:
            return
        rank, *others = sorted(copies, key=lambda rank: (sides[copies[rank]], rank))
        peer = next(other for other in reversed(others) if copies[other] != copies[rank])
        outvoted = sides[copies[peer]] > sides[copies[rank]]
        story = (
            f"Rank {rank} differs from {sides[copies[peer]]} ranks that still agree."
            if outvoted
            else "No copy has a majority, so nothing tells which is the wrong one."
        )
        drift.pair, drift.finding = (rank, peer), replace(found, rank=rank, story=(story,))

    def _finding(self, rank: int, moment: Moment, tensors: Ids, frame: Frame | None) -> Incident:
        tensor = self.catalog.tensors[int(tensors[0])]
        name = f"{tensor.node} ({tensor.label})" if tensor.label else tensor.node
        summary = f"{name} was the same across ranks, and differs from iteration {moment[1]} on"
        summary += f"; {len(tensors)} weights parted in all." if len(tensors) > 1 else "."
        evidence: tuple[Observation, ...] = ()
        source = None
        if frame:
            which = frame.parts.weights.searchsorted(tensors[0])
            evidence = frame.observe(int(frame.values[which]), int(frame.gradients[which]))
            source = frame.graph.source(int(tensors[0]))
        return Incident(
            kind="replica_drift",
            severity="warning",
            rank=rank,
            graph=tensor.graph,
            node=tensor.node,
            op_type=tensor.op_type,
            source=source,
            summary=summary,
            reason="Its gradient may be left out of the all-reduce, or the ranks update it differently.",
            execution=moment[0],
            iteration=moment[1],
            last_iteration=moment[1],
            sequence=evidence[0].sequence if evidence else 0,
            hits=1,
            evidence=evidence,
        )


def _progress(drift: Drift) -> tuple[int, bool, int]:
    return drift.finding.last_iteration, drift.finding.state == "closed", len(drift.finding.ranks)


def _prints(frame: Frame, statistics: Floats, places: Ids, wanted: Mask) -> bytes:
    # float32 hides that sums differ in their last bits between the machines of a cluster.
    mixed = _MIXERS @ statistics.astype(np.float32).view(np.uint32) >> np.uint64(32)
    sizes = frame.magnitudes[places]
    prints = np.where(sizes == 0, ZEROS, np.maximum(mixed, 2)) * (wanted & (sizes >= 0))
    return prints.astype(np.uint32).tobytes()


def _leave(state: Memory, moment: Moment, prints: bytes) -> None:
    trail = state.trail
    trail.pop(moment, None)
    trail[moment] = Mark(state.steps, prints)
    state.steps += 1
    capacity = min(max(TRAIL_BYTES // len(prints), MIN_TRAIL), MAX_TRAIL)
    while len(trail) > capacity:
        # Every rank thins its trail by the same rule, so that what is left of two trails still overlaps.
        older = list(trail)[2 : -capacity // 2]
        spare = [earlier for earlier in older if trail[earlier].number % state.stride]
        for earlier in spare:
            del trail[earlier]
        state.stride *= 1 if len(spare) > capacity // 8 else 2


def _parted(own: Memory, other: Memory, moment: Moment, common: list[Moment]) -> Mask:
    """The weights that agreed at all the `common` moments and do not at `moment`."""
    ours = np.array([own.trail[each].array() for each in (moment, *common)])
    theirs = np.array([other.trail[each].array() for each in (moment, *common)])
    if not np.array_equal(own.ids, other.ids):
        theirs = realign(theirs, other.ids, own.ids)
    known = (ours != UNKNOWN) & (theirs != UNKNOWN)
    differs = known & (ours != theirs)
    agreed = known[1:] & ~differs[1:]
    sharded = differs[1:].any(axis=0)
    if sharded.any():
        # Shards, too, are alike as zeros or before their first update.
        agreed &= (ours[1:] != ZEROS) & np.array([[each[1] >= 0] for each in common])
    return differs[0] & agreed.any(axis=0) & ~sharded  # type: ignore[no-any-return]
