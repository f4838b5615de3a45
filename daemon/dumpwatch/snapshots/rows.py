"""One rank's statistics in a snapshot: a `.npy` table that NumPy alone can read."""

from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.lib import format as npy

from dumpwatch import table
from dumpwatch.errors import UnreadableError
from dumpwatch.model import Incident
from dumpwatch.rdr import Recorder
from dumpwatch.runs import RunReader, StepHeader, history
from dumpwatch.table import ROW, Catalog

_WHEN = [("rank", "<i4"), ("execution", "<i4"), ("iteration", "<i8")]
RECORD = np.dtype([*_WHEN, *ROW.descr])
_HALVES = np.dtype([("when", _WHEN), ("row", np.void, ROW.itemsize)])
_CHUNK_ROWS = 50_000


class StatisticsRecorder(Recorder):
    extension = "npy"

    def __init__(self, reader: RunReader, rank: int, heads: Sequence[StepHeader]) -> None:
        super().__init__("STATISTICS", "rows", run=reader.name, rank=rank)
        self._reader, self._heads = reader, heads

    def export(self, file: BinaryIO) -> None:
        """A step at a time. Steps may still grow, so the header, which leaves room for that, is written again."""
        header = {"descr": RECORD.descr, "fortran_order": False, "shape": (0,)}
        npy.write_array_header_1_0(file, header)
        length = 0
        for head in self._heads:
            rows = self._reader.rows(head.id)
            records = np.empty(len(rows), _HALVES)
            records["when"] = (self.rank, head.execution, head.iteration)
            records["row"] = rows.view(_HALVES["row"])
            file.write(records.data)
            length += len(rows)
        file.seek(0)
        npy.write_array_header_1_0(file, header | {"shape": (length,)})


def lead_up(path: Path, catalog: Catalog, incident: Incident) -> list[history.Series]:
    """The values of the origin's tensors until the incident began. Raises OSError, ValueError or UnreadableError."""
    ids = [
        number
        for number, tensor in enumerate(catalog.tensors.values)
        if (tensor.node, tensor.graph) == (incident.node, incident.graph)
    ]
    found = [np.empty(0, RECORD)]
    with open(path, "rb") as file:
        npy.read_magic(file)
        if npy.read_array_header_1_0(file)[2] != RECORD:
            raise UnreadableError("it is not a table of statistics")
        while len(chunk := np.frombuffer(file.read(_CHUNK_ROWS * RECORD.itemsize), RECORD)):
            before = (chunk["execution"] == incident.execution) & (chunk["iteration"] <= incident.iteration)
            found.append(chunk[before & np.isin(chunk["tensor"], ids)])
    halves = np.concatenate(found).view(_HALVES)
    rows = table.join([np.ascontiguousarray(halves["row"]).view(ROW)])
    return [history.series_of(catalog, *pair) for pair in history.split(halves["when"], rows)]
