"""One rank's steps in order: which step a segment belongs to, and where the job started again.

An iteration number is no identity. MindSpore 2.10 reuses numbers around evaluation, and so does a restarted job.
"""

import bisect
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dumpwatch.engine.discovery.segments import PAUSE, Segment
from dumpwatch.store import RunStore
from dumpwatch.store.schema import StepHeader

LOOK_BACK = 64


def key_of(head: StepHeader) -> tuple[int, int, int]:
    return head.launch, head.start, head.iteration


class Timeline:
    """The headers of one rank's steps, sorted by launch and time."""

    def __init__(
        self, store: RunStore, heads: list[StepHeader], tensors_of: Callable[[StepHeader], NDArray[Any]]
    ) -> None:
        self.heads = heads
        self.changed: dict[int, StepHeader] = {}
        """By id, until the caller has stored them."""
        self.renumbered: StepHeader | None = None
        """The earliest step whose execution changed, until the caller has seen it."""
        self._store = store
        self._tensors_of = tensors_of

    def index(self, head: StepHeader) -> int:
        index = bisect.bisect_left(self.heads, key_of(head), key=key_of)
        while self.heads[index] is not head:
            index += 1
        return index

    def place(self, segment: Segment, folder: bytes) -> tuple[StepHeader, bool]:
        """The step that the segment belongs to, and whether that is a new one."""
        index = len(self.heads)
        if segment.place.timed or segment.place.iteration is not None:
            index = bisect.bisect_right(self.heads, segment.key, key=key_of)
        head = self._home(segment, folder, index)
        new = head is None
        head = head or self._insert(segment, index)
        if segment.start < head.start and segment.place.iteration is not None:
            del self.heads[self.index(head)]
            head.start, head.first_tensor = segment.start, int(segment.rows["tensor"][0])
            head.graph = segment.place.graph
            bisect.insort(self.heads, head, key=key_of)
            self._number(self.index(head))
        if segment.end >= head.end:
            head.end, head.closed = segment.end, self._ends_step(segment, -1)
        if folder not in head.folders:
            head.folders += (folder,)
        self.changed[head.id] = head
        return head, new

    def _home(self, segment: Segment, folder: bytes, index: int) -> StepHeader | None:
        heads, iteration = self.heads, segment.place.iteration
        before = heads[index - 1] if index and heads[index - 1].launch == segment.launch else None
        after = heads[index] if index < len(heads) and heads[index].launch == segment.launch else None
        if iteration is None and segment.place.timed:
            return before or after
        if iteration is None:
            # Loose files beside a dump's own folders begin no iteration, and nor does a second try.
            joins = before and (segment.asks is not None or before.folders != (folder,))
            return before if before and (joins or not self._overlaps(before, segment)) else None
        if before and before.iteration == iteration and not self._follows(before, segment):
            return before
        if after and after.iteration == iteration and not self._overlaps(after, segment):
            return after
        # An asynchronous writer finishes one iteration while it begins the next.
        for earlier in range(index - 2, max(index - LOOK_BACK, 0) - 1, -1):
            head = heads[earlier]
            if heads[earlier + 1].restart:
                break
            if folder in head.folders:
                near = segment.start <= max(head.end, heads[earlier + 1].end) + PAUSE
                return head if near and (segment.asks is not None or not self._overlaps(head, segment)) else None
        return None

    def _follows(self, head: StepHeader, segment: Segment) -> bool:
        """Whether a segment with the step's own number is the next step, and not another turn of a loop."""
        if segment.start <= head.end or not segment.place.timed:
            return False
        paused = segment.start - head.end >= PAUSE
        if head.closed and (paused or not self._ends_step(segment, 0)):
            return self._overlaps(head, segment)
        return paused and int(segment.rows["tensor"][0]) == head.first_tensor

    def _overlaps(self, head: StepHeader, segment: Segment) -> bool:
        present = np.zeros(len(self._store.catalog.tensors), bool)
        present[self._tensors_of(head)] = True
        return bool(present[segment.rows["tensor"]].any())

    def _ends_step(self, segment: Segment, index: int) -> bool:
        return segment.place.sources[0].ends_step(self._store.catalog.tensors[segment.rows["tensor"][index]])

    def _insert(self, segment: Segment, index: int) -> StepHeader:
        iteration = segment.place.iteration
        if iteration is None:
            continues = index and self.heads[index - 1].launch == segment.launch
            iteration = self.heads[index - 1].iteration + 1 if continues else 0
        start = segment.start
        if index and segment.place.iteration is None and self.heads[index - 1].launch == segment.launch:
            start = max(start, self.heads[index - 1].start)
        progress = self._store.progress
        progress.next_step += 1
        head = StepHeader(
            id=progress.next_step,
            launch=segment.launch,
            start=start,
            end=start,
            iteration=iteration,
            graph=segment.place.graph,
            first_tensor=int(segment.rows["tensor"][0]),
        )
        self.heads.insert(index, head)
        self._number(index)
        return head

    def _number(self, start: int) -> None:
        """Work out the executions from one step on."""
        heads = self.heads
        for index in range(start, len(heads)):
            head, before = heads[index], heads[max(index - 2, 0) : index]
            old = (head.execution, head.opening, head.reached)
            if index <= start + 2:  # further on, thinning may have removed the steps that the answer rested on
                head.restart = bool(before) and _restarts(head, before)
            if head.restart or not before:
                head.execution = before[-1].execution + 1 if before else 0
                head.opening, head.reached = (head.graph, head.iteration), head.iteration
            else:
                head.execution, head.opening = before[-1].execution, before[-1].opening
                head.reached = head.iteration if head.graph == head.opening[0] else before[-1].reached
            if old == (head.execution, head.opening, head.reached) and index > start + 2:
                return
            self.changed[head.id] = head
            if head.settled and old[0] != head.execution:
                self.renumbered = min(self.renumbered or head, head, key=key_of)


def _restarts(head: StepHeader, before: list[StepHeader]) -> bool:
    last = before[-1]
    graph, first = last.opening
    if head.launch != last.launch:
        return True
    if head.graph != graph or head.iteration > last.reached:
        return False
    if head.iteration == last.reached:
        return head.iteration == first and head.start - last.end >= PAUSE
    # Straight after evaluation, MindSpore 2.10 gives a training step the evaluation's number.
    return head.iteration <= first or all(step.graph == graph for step in before)
