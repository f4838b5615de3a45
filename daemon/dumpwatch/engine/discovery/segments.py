"""Cuts a folder's records into stretches that each belong to a single step."""

from itertools import pairwise
from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from dumpwatch import table
from dumpwatch.engine.launches.stint import PAUSE
from dumpwatch.sources.records import NO_ITERATION, Records, Stretch
from dumpwatch.sources.source import Place
from dumpwatch.store.schema import Order
from dumpwatch.table import Rows, some
from dumpwatch.tensorfiles.jobs import Ask

POSITION_BITS = 28
_LAST_PLACE = (1 << 63 - POSITION_BITS) - 1
"""A log may count its steps in tokens, which go beyond this. They come in order, so they need no place."""


class Skimmed(Struct, frozen=True):
    rows: Rows
    iterations: NDArray[np.int64]
    steps: int


class Segment(Struct, kw_only=True):
    """Records of one folder, in order of sequence, among which no tensor repeats."""

    rows: Rows
    files: list[str]
    identities: NDArray[np.uint64]
    place: Place
    start: int
    end: int
    """The positions of its first and last record."""
    written: int = 0
    """When the job wrote it, in microseconds since 1970."""
    born: int = 0
    """Its folder's, as the cursor has it."""
    rewritten: bool = False
    """In a folder with no iterations: whether the job has begun its files again with this segment."""
    streamed: bool = False
    whole: bool = False
    """Whether its stream says that it ends its step."""
    skimmed: Skimmed | None = None
    """The steps between its stream's segment before it and itself."""
    asks: dict[int, Ask] | None = None
    """Set on a second try: what was asked the first time."""

    @property
    def order(self) -> Order:
        if self.streamed:
            return "streamed"
        return "timed" if self.place.timed else "loose" if self.place.iteration is None else "numbered"

    @property
    def lane(self) -> str:
        """The name of its writer within its rank."""
        return "timed" if self.place.timed else self.place.worker

    def part(self, start: int, stop: int | None) -> "Segment":
        span = slice(start, stop)
        sequences = self.rows["sequence"][span]
        return replace(
            self,
            rows=self.rows[span],
            files=self.files[span],
            identities=self.identities[span],
            start=position(self.place, int(sequences[0])),
            end=position(self.place, int(sequences[-1])),
            rewritten=self.rewritten and not start,
        )


def position(place: Place, sequence: int) -> int:
    """Where a record stands among all those of its lane."""
    return sequence if place.timed else min(place.iteration or 0, _LAST_PLACE) << POSITION_BITS | sequence


def cut(records: Records, wanted: NDArray[np.bool_], place: Place) -> list[Segment]:
    """The `wanted` records, cut wherever another step may have begun."""
    chosen = wanted.nonzero()[0]
    if records.iterations is None or not len(chosen):
        return _cut(records, chosen, place)
    chosen = chosen[records.iterations[chosen].argsort(kind="stable")]
    iterations, starts = np.unique(records.iterations[chosen], return_index=True)
    places = [place if each == NO_ITERATION else replace(place, iteration=each) for each in iterations.tolist()]
    steps = zip(np.split(chosen, starts[1:]), places, strict=True)
    return [segment for own, where in steps for segment in _cut(records, own, where)]


def cut_stretch(stretch: Stretch, shown: NDArray[np.bool_], place: Place) -> list[Segment]:
    """The steps of a stream that are `shown`, each with those that were skimmed before it."""
    segments = _slices(stretch, place) if shown.all() and _is_orderly(stretch) else cut(stretch.records, shown, place)
    iterations = stretch.iterations
    numbers = [segment.place.iteration or 0 for segment in segments]
    starts, ends = iterations.searchsorted(numbers).tolist(), iterations.searchsorted(numbers, "right").tolist()
    for segment, since, start in zip(segments, [0, *ends], starts, strict=False):
        segment.written, segment.streamed = int(stretch.times[start]), True
        segment.whole = stretch.whole or segment.place.iteration != numbers[-1]
        if since < start:
            own = iterations[since:start]
            segment.skimmed = Skimmed(stretch.rows[since:start], own, 1 + int(np.count_nonzero(own[1:] != own[:-1])))
    return segments


def _is_orderly(stretch: Stretch) -> bool:
    """Whether each step is a segment as it stands, which is seen for all steps at once."""
    if stretch.files is not None or not len(stretch.rows):
        return False
    within = stretch.iterations[1:] == stretch.iterations[:-1]
    gaps = np.diff(stretch.rows["sequence"])[within]
    pairs = np.sort(np.append(0, np.cumsum(~within)) << 32 | stretch.rows["tensor"])
    return bool(((gaps >= 0) & (gaps < PAUSE)).all() and (pairs[1:] != pairs[:-1]).all())


def _slices(stretch: Stretch, place: Place) -> list[Segment]:
    records, iterations = stretch.records, stretch.iterations
    edges = [0, *(np.flatnonzero(iterations[1:] != iterations[:-1]) + 1).tolist(), len(iterations)]
    whole = Segment(rows=records.rows, files=records.files, identities=records.identities, place=place, start=0, end=0)
    return [replace(whole, place=replace(place, iteration=iterations.item(a))).part(a, b) for a, b in pairwise(edges)]


def _cut(records: Records, chosen: NDArray[np.intp], place: Place) -> list[Segment]:
    if not len(chosen):
        return []
    rows, files = records.rows, records.files
    order = chosen[rows["sequence"][chosen].argsort(kind="stable")]
    sequences = rows["sequence"][order]
    gaps = sequences[1:] - sequences[:-1]
    if np.count_nonzero(gaps) < len(gaps) and all(files):
        created = [place.sources[0].creation_order(records.files[index]) for index in order.tolist()]
        order = order[np.lexsort((np.array(created), sequences))]
    if len(order) < len(rows) or some(order[1:] < order[:-1]):
        rows, files = table.pick(rows, order), [files[index] for index in order.tolist()]
    start, end = position(place, sequences.item(0)), position(place, sequences.item(-1))
    whole = Segment(rows=rows, files=files, identities=records.identities[order], place=place, start=start, end=end)
    edges = _edges(rows["tensor"], gaps)
    return [whole.part(*span) for span in pairwise([0, *edges, len(rows)])] if edges else [whole]


def _edges(tensors: NDArray[Any], gaps: NDArray[Any]) -> list[int]:
    pauses = {index + 1 for index in (gaps >= PAUSE).nonzero()[0].tolist()}
    numbers = tensors.tolist()
    if len(set(numbers)) == len(numbers):
        return sorted(pauses)
    edges = [0]
    latest: dict[int, int] = {}
    for index, tensor in enumerate(numbers):
        before = latest.get(tensor, -1)
        if index in pauses:
            edges.append(index)
        elif before >= edges[-1]:
            # Independent operators run in any order, so the new pass began at the longest gap, not at the repeat.
            edges.append(index - int(gaps[before:index][::-1].argmax()))
        latest[tensor] = index
    return edges[1:]
