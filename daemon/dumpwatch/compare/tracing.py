"""Walks back from a tensor that differs to the first one that does."""

from typing import NamedTuple

import numpy as np

from dumpwatch import roles, table
from dumpwatch.compare.inspection import Inspection
from dumpwatch.compare.outline import FORWARD, STORED, Mask
from dumpwatch.compare.step import Step
from dumpwatch.graph import operators

DILUTION = 100.0
"""A difference this many times smaller than the one that was found is not taken for its cause."""
FAINT = 4.0
"""One that is within its tolerance may be, if it is at most this many times smaller than both."""


class Trace(NamedTuple):
    row: int
    """The earliest row of the base step that differs and leads to the one that was found."""
    only_ours: int
    only_theirs: int
    """In each step: the earliest result without a partner that leads to that row, or -1."""


def trace(seen: Inspection, start: int) -> Trace:
    seen.read_elements(np.ones(len(seen.partners), bool))
    gap = min(max(seen.gaps[start], seen.apart(start)), 1.0)
    least = np.maximum(
        np.clip(gap / FAINT, seen.tolerances / FAINT, seen.tolerances), gap / DILUTION * (seen.tolerances > 0)
    )
    suspect: Mask = (seen.gaps > least) | seen.reordered
    suspect[start] = True
    walk = _Walk(seen, suspect)
    row = start
    while True:
        found, _ = walk.ancestors(row)
        row = min(found, key=walk.order)
        # What an unrecorded call made is taken to come from the latest result that differs.
        earlier = np.flatnonzero(
            (suspect & seen.base.outline.output & (seen.base.outline.phase == seen.base.outline.phase[row]))[:row]
        )
        if not (len(earlier) and walk.has_unknown_source(row)):
            break
        row = int(earlier[-1])
    if seen.matching.is_one_sided:
        return Trace(row, -1, -1)
    _, (ours, theirs) = walk.ancestors(row)
    return Trace(row, min(ours, default=-1), min(theirs, default=-1))


def first_spoilt(step: Step, start: int) -> int:
    """The earliest row that leads to this one, and holds NaN or infinity as all between them do."""
    found, waiting = {start}, [start]
    while waiting:
        new = [each for each in _parents(step, waiting.pop()) if step.values.signs[each] and each not in found]
        found.update(new)
        waiting += new
    # A mask of minus infinity is older than the fault that it takes part in.
    return min(found, key=lambda row: (step.values.signs[row] == table.NEG_INF, row))


class _Walk:
    """Goes through what differs and what has no partner, in both steps at once, and stops at what agrees."""

    def __init__(self, seen: Inspection, suspect: Mask) -> None:
        self._seen, self._suspect = seen, suspect
        self._steps = seen.base, seen.other
        back = np.full(len(seen.other.rows), -1)
        back[seen.partners[seen.paired]] = np.flatnonzero(seen.paired)
        self._in_base = np.where(seen.paired, np.arange(len(suspect)), -1), back

    def order(self, row: int) -> tuple[bool, int]:
        """Some sources record the weights and the batch at the end of the step that read them."""
        outline = self._seen.base.outline
        return not (outline.phase[row] == STORED and not outline.has(roles.HOLDS_STATISTICS)[row]), row

    def ancestors(self, start: int) -> tuple[set[int], tuple[set[int], set[int]]]:
        """The base rows that differ, and each step's results without a partner."""
        differing, alone = {start}, (set[int](), set[int]())
        waiting = self._both(start)
        visited = set(waiting)
        while waiting:
            side, row = waiting.pop()
            for parent in _parents(self._steps[side], row):
                own, outline = int(self._in_base[side][parent]), self._steps[side].outline
                if (side, parent) in visited or (own >= 0 and not self._suspect[own]) or self._is_swapped(own):
                    continue
                more = self._both(own) if own >= 0 else [(side, parent)]
                visited.update(more)
                waiting += more
                if own >= 0:
                    differing.add(own)
                elif (
                    outline.output[parent] and outline.operator[parent] and not outline.traits[parent] & operators.VIEW
                ):
                    alone[side].add(parent)
        return differing, alone

    def has_unknown_source(self, row: int) -> bool:
        outline, seen = self._seen.base.outline, self._seen
        if (
            outline.holds_weight[row]
            or outline.has(roles.HOLDS_STATISTICS)[row]
            or (outline.size[row] == 1 and not outline.output[row])
        ):
            return False
        if outline.output[row]:
            # A module may compute its result from one of its children's, by calls that are not recorded.
            is_whole = outline.container[row] and seen.base.producers[row] < 0
            return (
                bool(is_whole or not (outline.operator[row] or _parents(seen.base, row)))
                and outline.phase[row] != FORWARD
            )
        return not any(_parents(self._steps[side], each) for side, each in self._both(row))

    def _both(self, row: int) -> list[tuple[int, int]]:
        partner = int(self._seen.partners[row])
        return [(0, row), (1, partner)] if partner >= 0 else [(0, row)]

    def _is_swapped(self, row: int) -> bool:
        """Whether it is a term or a factor that the other run merely takes in another place."""
        outline, seen = self._seen.base.outline, self._seen
        if row < 0 or outline.output[row] or outline.families[outline.call[row]] not in ("add", "mul", "addn"):
            return False
        producer = int(seen.base.producers[row])
        if producer < 0 or not seen.paired[producer] or self._suspect[producer]:
            return False
        return seen.partners[producer] in seen.other.producers[seen.other.outline.inputs_of(int(seen.partners[row]))]


def _parents(step: Step, row: int) -> list[int]:
    outline, producer = step.outline, int(step.producers[row])
    is_copy = not outline.output[row] or outline.container[row] or not outline.operator[row]
    if is_copy and producer >= 0 and not (outline.holds_weight[row] and not outline.holds_weight[producer]):
        return [producer]
    if not outline.output[row] and not outline.has(roles.HOLDS_STATISTICS)[row]:
        return []
    if inputs := [each for each in outline.inputs_of(row) if not outline.has(roles.WRITTEN)[each] and each != row]:
        return inputs
    feeders = [outline.place(each) for each in step.graph.feeders(step.tensor(row)) or ()]
    return [each for each in feeders if each >= 0]
