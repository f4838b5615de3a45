"""Files of the dump that a snapshot keeps a copy of: the origin's tensors, and the graphs."""

import contextlib
import fnmatch
import os
from collections.abc import Iterator, Sequence
from functools import partial
from typing import BinaryIO

import numpy as np
from msgspec import Struct

from dumpwatch import table
from dumpwatch.dumps import layouts
from dumpwatch.dumps.files import open_regular
from dumpwatch.engine.scanner import parts_of
from dumpwatch.errors import UnreadableError
from dumpwatch.evidence.patience import Patience
from dumpwatch.model import Incident, Observation
from dumpwatch.rdr import Recorder
from dumpwatch.store import RunStore
from dumpwatch.store.schema import Head
from dumpwatch.table import Catalog, Step

CHUNK_BYTES = 4 << 20
MAX_GRAPH_FILES = 200
"""Of one rank."""


class Source(Struct, frozen=True):
    path: str
    size: int


class Copy(Recorder):
    def __init__(self, module: str, name: str, source: Source, root: str, patience: Patience, run: str, rank: int):
        super().__init__(module, name, run=run, rank=rank)
        suffix = source.path.rpartition(".")[2]
        self.extension = suffix if suffix.isalpha() else "bin"  # Ascend's files end in a number
        self._source = source
        self._call = partial(patience.call, root)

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


def origin_step(incident: Incident, heads: Sequence[Head]) -> Head | None:
    """Among the steps of the incident's rank. Two steps may have one number."""
    same = [head for head in heads if (head.execution, head.iteration) == (incident.execution, incident.iteration)]
    return next((head for head in same if head.start <= incident.sequence <= head.end), same[0] if same else None)


def origin_tensors(incident: Incident, head: Head | None, store: RunStore) -> list[Observation]:
    """The origin's inputs and outputs, with those that came after the incident opened. Inputs come first."""
    here = (incident.rank, incident.execution, incident.iteration)
    found = {each.tensor: each for each in incident.evidence if (each.rank, each.execution, each.iteration) == here}
    if head:
        rows, tensors = store.rows(head.id), store.catalog.tensors.values[:]
        ids = [n for n, tensor in enumerate(tensors) if (tensor.node, tensor.graph) == (incident.node, incident.graph)]
        rows = table.pick(rows, np.isin(rows["tensor"], ids))
        step = Step(rank=incident.rank, execution=head.execution, iteration=head.iteration, rows=rows)
        for index in np.abs(rows["sequence"] - incident.sequence).argsort(kind="stable"):  # a loop has many turns
            found.setdefault(tensors[rows["tensor"][index]], table.observe(store.catalog, step, index))
    return sorted(found.values(), key=lambda each: (each.tensor.io, each.tensor.slot, each.sequence))


def tensor_files(root: str, folders: Sequence[bytes], wanted: Sequence[Observation]) -> dict[int, Source | None]:
    """By index into `wanted`: its file, or None if the dump holds only statistics. Those that are gone are absent."""
    found: dict[int, Source | None] = {}
    for parts in map(parts_of, folders):
        path, place, catalog = os.path.join(root, *parts), layouts.locate(parts), Catalog()
        assert place
        try:
            records = place.reader(path, place, catalog).read(os.listdir(path), True)
        except OSError:
            continue
        for number, observation in enumerate(wanted):
            same = (records.rows["tensor"] == catalog.tensors.id(observation.tensor)).nonzero()[0]
            distances = np.abs(records.rows["sequence"][same] - observation.sequence)
            # Positions shift as msprobe rewrites its list, but a timestamp tells one execution from another.
            if len(same) and not (place.timed and distances.min()):
                file = records.files[same[distances.argmin()]]
                if (source := _source(root, file) if file else None) or not file:
                    found[number] = source
    return found


def graph_files(root: str, rank: int, folders: Sequence[bytes]) -> list[Source]:
    """MindSpore's graphs and orders, and the call stacks and module tree of an msprobe step."""
    paths = [os.path.join(root, *parts_of(key), name) for key in folders for name in ("stack.json", "construct.json")]
    # Not the global order files: they only count iterations, and cannot be read while the job appends.
    for folder, pattern in (("graphs", "*.ir"), ("execution_order", "ms_execution_order_*.csv"), ("graphs", "*.pb")):
        paths += _listing(os.path.join(root, f"rank_{rank}", folder), pattern)
    return [source for path in paths[:MAX_GRAPH_FILES] if (source := _source(root, path))]


def _listing(folder: str, pattern: str) -> Iterator[str]:
    with contextlib.suppress(OSError):
        names = sorted(os.listdir(folder), key=lambda name: (len(name), name))
        yield from (os.path.join(folder, name) for name in fnmatch.filter(names, pattern))


def _source(root: str, path: str) -> Source | None:
    """Snapshots are handed to other people, so a link must not bring in a file from outside the run."""
    with contextlib.suppress(OSError):
        inside = not os.path.islink(path) or os.path.realpath(path).startswith(os.path.join(os.path.realpath(root), ""))
        if inside and os.path.isfile(path):
            return Source(path, os.path.getsize(path))
    return None
