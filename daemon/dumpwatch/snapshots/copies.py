"""Files of the dump that a snapshot keeps a copy of: the origin's tensors, and the graphs."""

import contextlib
import os
from collections.abc import Sequence
from functools import partial
from typing import BinaryIO

import numpy as np
from msgspec import Struct

from dumpwatch import table
from dumpwatch.errors import UnreadableError
from dumpwatch.files import open_regular
from dumpwatch.model import Incident, Observation
from dumpwatch.rdr import Recorder
from dumpwatch.runs import RunReader, StepHeader, step_of
from dumpwatch.snapshots.read_timeout import ReadTimeout
from dumpwatch.sources import layouts, lookup
from dumpwatch.sources.paths import parts_of
from dumpwatch.table import Step

CHUNK_BYTES = 4 << 20
MAX_GRAPH_FILES = 200
"""Of one rank."""


class DumpFile(Struct, frozen=True):
    path: str
    size: int


class Copy(Recorder):
    def __init__(self, module: str, name: str, source: DumpFile, root: str, timeout: ReadTimeout, run: str, rank: int):
        super().__init__(module, name, run=run, rank=rank)
        suffix = source.path.rpartition(".")[2]
        self.extension = suffix if suffix.isalpha() else "bin"  # Ascend's files end in a number
        self._source = source
        self._call = partial(timeout.call, root)

    def export(self, file: BinaryIO) -> None:
        for offset in range(0, self._source.size, CHUNK_BYTES):
            file.write(self._call(partial(self._read, offset)))

    def _read(self, offset: int) -> bytes:
        """Each chunk opens the file anew, since even closing it may hang."""
        length = min(CHUNK_BYTES, self._source.size - offset)
        with open_regular(self._source.path) as file:
            file.seek(offset)
            chunk = file.read(length)
        if len(chunk) < length:
            raise UnreadableError("the file was cut short while it was copied")
        return chunk


def origin_step(incident: Incident, heads: Sequence[StepHeader]) -> StepHeader | None:
    at = step_of(incident, heads)
    return None if at is None else heads[at]


def origin_tensors(incident: Incident, head: StepHeader | None, reader: RunReader) -> list[Observation]:
    """The origin's inputs and outputs, with those that came after the incident opened. Inputs come first."""
    here = (incident.rank, incident.execution, incident.iteration)
    found = {each.tensor: each for each in incident.evidence if (each.rank, each.execution, each.iteration) == here}
    if head:
        rows, tensors = reader.rows(head.id), reader.catalog.tensors.values[:]
        ids = [n for n, tensor in enumerate(tensors) if (tensor.node, tensor.graph) == (incident.node, incident.graph)]
        rows = table.pick(rows, np.isin(rows["tensor"], ids))
        step = Step(rank=incident.rank, execution=head.execution, iteration=head.iteration, rows=rows)
        for index in np.abs(rows["sequence"] - incident.sequence).argsort(kind="stable"):  # a loop has many turns
            found.setdefault(tensors[rows["tensor"][index]], table.observe(reader.catalog, step, index))
    return sorted(found.values(), key=lambda each: (each.tensor.io, each.tensor.slot, each.sequence))


def tensor_files(root: str, folders: Sequence[bytes], wanted: Sequence[Observation]) -> dict[int, DumpFile | None]:
    """By index into `wanted`: its file, or None if the dump holds only statistics. Those that are gone are absent."""
    files = lookup.tensor_files(root, folders, wanted)
    found = {number: _inside(root, file) if file else None for number, file in files.items()}
    return {number: source for number, source in found.items() if source or not files[number]}


def graph_files(root: str, rank: int, folder: bytes) -> list[DumpFile]:
    """The files that describe the model of the step in a folder."""
    parts = parts_of(folder)
    place = layouts.locate(parts)
    sources = place.sources if place else ()
    paths = [path for source in sources for path in source.graph_files(root, rank, os.path.join(root, *parts))]
    return [file for path in paths[:MAX_GRAPH_FILES] if (file := _inside(root, path))]


def _inside(root: str, path: str) -> DumpFile | None:
    """Snapshots are handed to other people, so a link must not bring in a file from outside the run."""
    with contextlib.suppress(OSError):
        inside = not os.path.islink(path) or os.path.realpath(path).startswith(os.path.join(os.path.realpath(root), ""))
        if inside and os.path.isfile(path):
            return DumpFile(path, os.path.getsize(path))
    return None
