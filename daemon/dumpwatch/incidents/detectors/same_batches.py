"""Ranks that hold copies of one model are given the same batches.

Each rank leaves marks of its first steps, and the finding is worked out from those. So it does not matter which rank
is ahead, or is judged again.
"""

import zlib
from collections import defaultdict

import numpy as np
from msgspec import Struct, field

from dumpwatch import table
from dumpwatch.findings import Finding
from dumpwatch.graph import operators
from dumpwatch.graph.calls import signatures
from dumpwatch.incidents.detectors.detector import Detector, PatientLimits, State, Steps
from dumpwatch.incidents.detectors.frame import Frame
from dumpwatch.roles import BACKWARD, Fact

SPARE_STEPS = 3
FEW = 8
"""A collective of so few elements passes on a loss or a count."""
MAX_NAMED = 4


class SameBatchesLimits(PatientLimits, frozen=True, kw_only=True):
    patience: Steps = 5


class Mark(Struct, frozen=True, array_like=True):
    """Checksums of one step."""

    iteration: int
    batch: int
    loss: int
    weights: int
    """0 where they are not shown, or need not be equal."""


class SameBatchesState(State, kw_only=True):
    marks: list[Mark] = field(default_factory=list)
    draft: Finding | None = None
    is_part: bool = False
    """Its forward pass exchanges tensors, as under tensor, sequence or pipeline parallelism."""


class SameBatches(Detector[SameBatchesLimits, SameBatchesState]):
    limits_type = SameBatchesLimits
    state_type = SameBatchesState

    def look(self, frame: Frame, state: SameBatchesState) -> None:
        state.steps += 1
        if state.steps > self.limits.patience + SPARE_STEPS or state.is_part or not len(frame.gradients):
            return
        if _exchanges_tensors(frame):
            state.is_part = frame.shows.traces_some_steps  # its other steps do the same unseen
        elif not (frame.ruined or frame.total(Fact.BATCH_RECEIVED)) and (found := _batch(frame)):
            place, batch = found
            weights = frame.weight_print.values if frame.weight_print and Fact.DATA_PARALLEL not in frame.facts else 0
            state.marks.append(Mark(frame.step.iteration, batch, _checksum(frame.loss), weights))
            state.draft = state.draft or frame.finding("same_batches", place, "", evidence=frame.observe(place))

    def summary(self, rank: int) -> SameBatchesState:
        return self.states[rank]

    def findings(self) -> list[Finding]:
        if len(self.states) < 2 or not self.limits.enable:
            return []
        alike: dict[tuple[object, ...], list[int]] = defaultdict(list)
        for rank, state in sorted(self.states.items()):
            if len(state.marks) >= self.limits.patience and not state.is_part:
                alike[_story(state.marks[: self.limits.patience])].append(rank)
        return [self._finding(ranks) for ranks in alike.values() if len(ranks) > 1][:1]

    def _finding(self, ranks: list[int]) -> Finding:
        state = self.states[ranks[0]]
        marks = state.marks[: self.limits.patience]
        assert state.draft
        *others, last = ranks
        who = f"{len(ranks)} ranks" if len(ranks) > MAX_NAMED else f"Ranks {', '.join(map(str, others))} and {last}"
        return state.draft.revised(
            summary=f"{who} had the same batch in each of {len(marks)} steps from iteration {marks[0].iteration} on.",
            reason="They train one model, so all but one of them add nothing: the data is not split between them.",
            ranks=tuple(ranks),
            last_iteration=marks[-1].iteration,
            hits=len(marks),
        )


def _story(marks: list[Mark]) -> tuple[object, ...]:
    """An input that never changes, such as a grid or a graph, is not what tells the ranks' work apart."""
    varies = len({mark.batch for mark in marks}) > 1
    return tuple((mark.iteration, mark.batch, mark.weights, varies or mark.loss) for mark in marks)


def _checksum(number: float) -> int:
    return zlib.crc32(np.float32(number).tobytes())


def _batch(frame: Frame) -> tuple[int, int] | None:
    """A row that stands for the batch, and a number that is equal for equal batches."""
    if frame.facts:
        stated = frame.facts.get(Fact.BATCH_FINGERPRINT, {})
        return next(((place, int(value)) for place, value in stated.items()), None)
    places = np.sort(frame.flowing[frame.parts.batch & (frame.flowing >= 0)])
    if not len(places):
        return None
    rows = table.pick(frame.rows, places)
    batch = zlib.crc32(signatures(rows, ("l2",)).tobytes())
    # Of tokens a dump may give only the extremes, which different batches share.
    if (rows["l2"][0] > 0) & (rows["count"][0] > 1):
        return int(places[0]), batch
    return (int(places[0]), batch ^ _checksum(frame.loss)) if frame.loss == frame.loss else None


def _exchanges_tensors(frame: Frame) -> bool:
    rows = frame.rows
    collective = (frame.graph.calls.traits[rows["tensor"]] & operators.COLLECTIVE > 0) & (rows["count"] > FEW)
    return bool(collective.any() and (frame.graph.marks(rows)[collective] & BACKWARD == 0).any())
