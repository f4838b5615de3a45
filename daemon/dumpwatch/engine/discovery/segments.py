"""Cuts a folder's records into stretches that each belong to a single step."""

from itertools import pairwise
from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from dumpwatch import table
from dumpwatch.sources.records import NO_ITERATION, Records
from dumpwatch.sources.source import Place
from dumpwatch.table import Rows
from dumpwatch.tensorfiles.jobs import Ask

PAUSE = 1_000_000
"""In microseconds: a job cannot restart faster than this."""

POSITION_BITS = 28


class Segment(Struct, frozen=True, kw_only=True):
    """Records of one folder, in order of sequence, among which no tensor repeats."""

    rows: Rows
    files: list[str]
    identities: NDArray[np.uint64]
    place: Place
    launch: int
    asks: dict[int, Ask] | None = None
    """Set on a second try: what was asked the first time."""

    @property
    def start(self) -> int:
        return position(self.place, int(self.rows["sequence"][0]))

    @property
    def end(self) -> int:
        return position(self.place, int(self.rows["sequence"][-1]))

    @property
    def key(self) -> tuple[int, int, int]:
        return self.launch, self.start, self.place.iteration or 0

    def part(self, start: int, stop: int | None) -> "Segment":
        span = slice(start, stop)
        return replace(self, rows=self.rows[span], files=self.files[span], identities=self.identities[span])


def position(place: Place, sequence: int) -> int:
    """Where a record stands among all those of its rank and launch."""
    return sequence if place.timed else (place.iteration or 0) << POSITION_BITS | sequence


def cut(records: Records, wanted: NDArray[np.bool_], place: Place, launch: int) -> list[Segment]:
    """The `wanted` records, cut wherever another step may have begun."""
    chosen = wanted.nonzero()[0]
    if records.iterations is None or not len(chosen):
        return _cut(records, chosen, place, launch)
    chosen = chosen[records.iterations[chosen].argsort(kind="stable")]
    iterations, starts = np.unique(records.iterations[chosen], return_index=True)
    places = [place if each == NO_ITERATION else replace(place, iteration=each) for each in iterations.tolist()]
    steps = zip(np.split(chosen, starts[1:]), places, strict=True)
    return [segment for own, where in steps for segment in _cut(records, own, where, launch)]


def _cut(records: Records, chosen: NDArray[np.intp], place: Place, launch: int) -> list[Segment]:
    if not len(chosen):
        return []
    order = chosen[records.rows["sequence"][chosen].argsort(kind="stable")]
    sequences = records.rows["sequence"][order]
    if (sequences[1:] == sequences[:-1]).any() and all(records.files):
        created = [place.sources[0].creation_order(records.files[index]) for index in order.tolist()]
        order = order[np.lexsort((np.array(created), sequences))]
    rows = table.pick(records.rows, order)
    files = [records.files[index] for index in order.tolist()]
    whole = Segment(rows=rows, files=files, identities=records.identities[order], place=place, launch=launch)
    edges = _edges(rows["tensor"], rows["sequence"])
    return [whole.part(*span) for span in pairwise([0, *edges, len(rows)])] if edges else [whole]


def _edges(tensors: NDArray[Any], sequences: NDArray[Any]) -> list[int]:
    gaps = sequences[1:] - sequences[:-1]
    pauses = set(((gaps >= PAUSE).nonzero()[0] + 1).tolist())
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
