"""One lane's steps: which of them a segment belongs to, and which stint a new one is in."""

import bisect
from collections.abc import Callable
from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from dumpwatch.engine.discovery.segments import Segment
from dumpwatch.engine.launches import restarts
from dumpwatch.engine.launches.launches import LIVE
from dumpwatch.engine.launches.stint import PAUSE, last_write
from dumpwatch.engine.steps import passes
from dumpwatch.graph.model_graph import Pass
from dumpwatch.sources import known
from dumpwatch.store import RunStore
from dumpwatch.store.schema import StepHeader

LOOK_BACK = 64


class Arrival(Struct, frozen=True):
    """Where and when a segment was found."""

    folder: bytes
    found: int
    """When its scan began, in microseconds since 1970."""
    exists: Callable[[bytes], bool]
    """Tells whether a folder is still there."""
    part: Pass | None = None
    """Which part of a step its graph is, if that is not a whole one."""


def _time_of(head: StepHeader) -> tuple[int, int, int]:
    return head.start, head.iteration, head.id


def _number_of(head: StepHeader) -> tuple[int, int]:
    """Among steps of one number, the latest comes last."""
    return (-1 if head.order == "loose" else head.iteration), head.id


class Timeline:
    """The headers of one lane's steps, by time or by number.

    A step that simply follows the last one is put into its stint at once. Any other makes the lane `disordered`, and
    `stints` then works them all out again.
    """

    def __init__(self, store: RunStore, tensors_of: Callable[[StepHeader], NDArray[Any]], shift: int = 0) -> None:
        self.heads: list[StepHeader] = []
        self.latest: StepHeader | None = None
        """The one that the job wrote last."""
        self.shift = shift
        """Added to the job's times, since its clock was set back by this much."""
        self.disordered: int | None = None
        """From which place on."""
        self._began: dict[int, int] = {}
        """When the latest stint did, by its id."""
        self._store = store
        self._tensors_of = tensors_of

    def adopt(self, heads: list[StepHeader]) -> None:
        """Take over stored steps, or those of loose files that were found before this lane's first."""
        self.heads = sorted(heads, key=_time_of if any(head.order == "timed" for head in heads) else _number_of)
        self.latest = max(reversed(self.heads), key=lambda head: (head.order != "loose", head.written))

    def place(self, segment: Segment, arrival: Arrival) -> tuple[StepHeader, bool]:
        """The step that the segment belongs to, and whether that is a new one."""
        self._notice_clock(segment, arrival)
        start, end = segment.start, segment.end
        if segment.place.timed:
            start, end = start + self.shift, end + self.shift
            head, new = self._place_timed(segment, start, arrival)
        elif segment.place.iteration is None:
            head, new = self._place_loose(segment, arrival)
        else:
            head, new = self._place_numbered(segment, segment.place.iteration, arrival)
        if end >= head.end and segment.order == head.order:
            head.end, head.closed = end, self._ends_step(segment, -1)
        head.series = segment.place.series or head.series
        if arrival.folder not in head.folders:
            head.folders += (arrival.folder,)
        head.born, head.whole = max(head.born, segment.born), head.whole or segment.whole
        return head, new

    def stints(self, thinned: bool) -> list[list[StepHeader]]:
        """The steps of each stint, in the order in which they are judged."""
        since, self.disordered = self.disordered or 0, None
        self._began = {}
        order = self.latest.order if self.latest else "loose"
        if order == "numbered":
            stints = restarts.split_numbered(self.heads, thinned)
            for stint in stints:
                for head in stint:
                    head.stint, head.restart = stint[0].id, head is stint[0]
            return stints
        by_stint: dict[int, list[StepHeader]] = {}
        for index, head in enumerate(self.heads):
            if order == "timed" and index >= since:
                # Further on, thinning may have removed the steps that an earlier decision rested on.
                restarts.follow_timed(self.heads, index, decide=not thinned or index <= since + 2 or not head.settled)
            by_stint.setdefault(head.stint, []).append(head)
        return list(by_stint.values())

    def _notice_clock(self, segment: Segment, arrival: Arrival) -> None:
        """A job that is being followed cannot write its next step before its last one, so its clock has gone back."""
        latest = self.latest
        if not latest or segment.streamed or segment.written + self.shift >= latest.written:
            return
        is_next = (segment.place.graph, segment.place.iteration) == (latest.graph, latest.iteration + 1)
        was_live = latest.found < arrival.found and latest.found - latest.written <= LIVE // 10
        if is_next and was_live and segment.order == latest.order:
            self.shift = last_write(latest) + 1 - segment.written

    # Timestamps

    def _place_timed(self, segment: Segment, start: int, arrival: Arrival) -> tuple[StepHeader, bool]:
        heads, iteration = self.heads, segment.place.iteration
        is_latest = bool(heads) and start > heads[-1].start
        index = len(heads) if is_latest else bisect.bisect_right(heads, (start, iteration or 0, 1 << 62), key=_time_of)
        numbered = passes.Numbered(iteration or 0)
        if arrival.part and iteration is not None:
            before = heads[max(index - LOOK_BACK, 0) : index]
            numbered = passes.number(segment, arrival.part, before, lambda head: self._goes_on(head, segment, start))
            iteration = numbered.iteration
            segment = replace(segment, place=replace(segment.place, iteration=iteration))
        head = None if numbered.begins else self._timed_home(segment, start, arrival.folder, index)
        if head is None:
            head = self._new(segment, start, iteration or 0, arrival)
            head.differentiated = numbered.differentiates
            heads.insert(index, head)
            if index + 1 < len(heads):
                self._disorder(index)
            else:
                self._notice_deletion(head, heads[max(index - 2, 0) : index], arrival)
                restarts.follow_timed(heads, index, decide=True)
            return self._admit(head), True
        head.differentiated |= numbered.differentiates
        if start < head.start and iteration is not None:
            heads.remove(head)
            head.start = head.written = start
            head.graph, head.first_tensor = segment.place.graph, int(segment.rows["tensor"][0])
            bisect.insort(heads, head, key=_time_of)
            self._disorder(bisect.bisect_left(heads, _time_of(head), key=_time_of))
        return head, False

    def _timed_home(self, segment: Segment, start: int, folder: bytes, index: int) -> StepHeader | None:
        heads, iteration = self.heads, segment.place.iteration
        before = heads[index - 1] if index and heads[index - 1].order == "timed" else None
        after = heads[index] if index < len(heads) else None
        if iteration is None:
            return before or after
        if before and before.iteration == iteration and not self._follows(before, segment, start):
            return before
        if after and after.iteration == iteration and not self._overlaps(after, segment):
            return after
        return self._unfinished_earlier(segment, start, folder, index)

    def _unfinished_earlier(self, segment: Segment, start: int, folder: bytes, index: int) -> StepHeader | None:
        """An asynchronous writer finishes one iteration while it begins the next, as does a second job beside it."""
        heads = self.heads
        for earlier in range(index - 2, max(index - LOOK_BACK, 0) - 1, -1):
            head = heads[earlier]
            if heads[earlier + 1].restart and heads[earlier + 1].start - head.end >= PAUSE:
                break
            if folder in head.folders:
                near = start <= max(head.end, heads[earlier + 1].end) + PAUSE
                return head if near and (segment.asks is not None or not self._overlaps(head, segment)) else None
        return None

    def _goes_on(self, head: StepHeader, segment: Segment, start: int) -> bool:
        return start <= head.end or not self._overlaps(head, segment)

    def _follows(self, head: StepHeader, segment: Segment, start: int) -> bool:
        """Whether a segment with the step's own number is the next step, and not another turn of a loop."""
        if start <= head.end:
            return False
        paused = start - head.end >= PAUSE
        if head.closed and (paused or not self._ends_step(segment, 0)):
            return self._overlaps(head, segment)
        return paused and int(segment.rows["tensor"][0]) == head.first_tensor

    # Numbers

    def _place_numbered(self, segment: Segment, iteration: int, arrival: Arrival) -> tuple[StepHeader, bool]:
        heads, latest = self.heads, self.latest
        index = bisect.bisect_right(heads, (iteration, 1 << 62), key=_number_of)
        same = heads[index - 1] if index and _number_of(heads[index - 1])[0] == iteration else None
        if same and (segment.streamed or not self._overwrites(segment, same, arrival.folder)):
            return same, False
        head = self._new(segment, segment.start, iteration, arrival)
        if latest is None or latest.order == "loose" or segment.streamed:
            head.stint = latest.stint if latest else head.id
            in_order = index == len(heads)
        else:
            self._notice_overwriting(head, same, latest)
            if iteration > latest.iteration + 1:
                self._notice_deletion(head, self._last_two(latest), arrival)
            in_order = restarts.continues_numbered(head, latest) and head.replaces < self._stint_began(latest)
            head.stint = latest.stint
        heads.insert(index, head)
        if not in_order:
            self._disorder(0)
        return self._admit(head), True

    def _overwrites(self, segment: Segment, head: StepHeader, folder: bytes) -> bool:
        """Whether the step's folder was written anew, or a file in it again and not by a loop within the step."""
        if folder not in head.folders or segment.asks is not None:
            return False
        if segment.born > head.born:
            return True
        later = segment.written + self.shift - head.written
        catalog, first = self._store.catalog, int(segment.rows["tensor"][0])
        again = known.named(catalog.source_of(first)).is_overwritten(catalog.tensors[first])
        return again and (later >= PAUSE if head is self.latest else later != 0) and self._overlaps(head, segment)

    def _notice_overwriting(self, head: StepHeader, same: StepHeader | None, latest: StepHeader) -> None:
        if same:
            head.replaces = same.written
            seen_later = head.written <= latest.written and latest.found < head.found
            if seen_later and (head.written <= same.written or restarts.interrupts(head, self.heads)):
                self.shift += latest.written + 1 - head.written
                head.written = latest.written + 1

    def _last_two(self, latest: StepHeader) -> list[StepHeader]:
        """Of its stint. Steps that are left from earlier ones may lie between them, by number."""
        index = bisect.bisect_left(self.heads, _number_of(latest), key=_number_of)
        return [*[each for each in self.heads[max(index - 8, 0) : index] if each.stint == latest.stint][-1:], latest]

    def _stint_began(self, head: StepHeader) -> int:
        if head.stint not in self._began:
            self._began = {head.stint: min(each.written for each in self.heads if each.stint == head.stint)}
        return self._began[head.stint]

    # Neither

    def _place_loose(self, segment: Segment, arrival: Arrival) -> tuple[StepHeader, bool]:
        """A new iteration begins where a tensor repeats, but not beside a dump's own folders or on a second try."""
        last = self.latest
        if last and not segment.rewritten:
            beside = last.folders != (arrival.folder,)
            if beside or segment.asks is not None or not self._overlaps(last, segment):
                return last, False
        elif last and last.order != "loose":
            return last, False
        continues = last if not segment.rewritten else None
        head = self._new(segment, segment.start, continues.iteration + 1 if continues else 0, arrival)
        head.written = max(head.written, last.written if last else 0)
        head.stint, head.restart = continues.stint if continues else head.id, continues is None
        self.heads.append(head)
        return self._admit(head), True

    # Any lane

    def _new(self, segment: Segment, start: int, iteration: int, arrival: Arrival) -> StepHeader:
        progress = self._store.progress
        progress.next_step += 1
        return StepHeader(
            id=progress.next_step,
            start=start,
            end=start,
            iteration=iteration,
            graph=segment.place.graph,
            first_tensor=int(segment.rows["tensor"][0]),
            lane=segment.lane,
            order=segment.order,
            written=start if segment.place.timed else segment.written + self.shift,
            found=arrival.found,
        )

    def _admit(self, head: StepHeader) -> StepHeader:
        latest = self.latest
        if latest is None or latest.order == "loose" or head.written >= latest.written:
            self.latest = head
        return head

    def _notice_deletion(self, head: StepHeader, before: list[StepHeader], arrival: Arrival) -> None:
        """A job that resumes further on, after its dump was deleted, takes the place of the step that is gone."""
        if before and restarts.is_leap(before, head) and not arrival.exists(before[-1].folders[0]):
            head.replaces = before[-1].written

    def _disorder(self, index: int) -> None:
        self.disordered = index if self.disordered is None else min(self.disordered, index)

    def _overlaps(self, head: StepHeader, segment: Segment) -> bool:
        present = np.zeros(len(self._store.catalog.tensors), bool)
        present[self._tensors_of(head)] = True
        return bool(present[segment.rows["tensor"]].any())

    def _ends_step(self, segment: Segment, index: int) -> bool:
        return segment.place.sources[0].ends_step(self._store.catalog.tensors[segment.rows["tensor"][index]])
