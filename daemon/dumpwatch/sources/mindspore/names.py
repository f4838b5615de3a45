"""The names of MindSpore's tensor files, and `mapping.csv`, which holds those too long for a file system."""

import os
import re
from typing import cast

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from dumpwatch import files
from dumpwatch.errors import UnreadableError
from dumpwatch.model import Direction
from dumpwatch.sources.records import MIX
from dumpwatch.table import Rows
from dumpwatch.tensorfiles import raw

MAPPING = "mapping.csv"
MAX_MAPPING_BYTES = 64 << 20
_FACTORS = np.array([0x9E3779B97F4A7C15, int(MIX) ** 2 % 2**64, int(MIX), 1], np.uint64)
"""Stored cursors hold the identities that these give, so they must never change."""

# A node's name may hold dots, so only the fields to its right tell where it ends. 2.10 adds a dtype after the format.
_TENSOR = re.compile(
    r"([^.]+)\.(.*)\.(\d{1,18})\.(\d{1,18})\.([0-8]?\d{0,18})\.(input|output)\.(\d{1,9})\.([^.]+)"
    rf"(?:(?:\.[^.]+)?\.npy|{'|'.join(map(re.escape, raw.SUFFIXES))})",
    re.DOTALL,
)


class FileName(Struct, frozen=True, gc=False):
    op_type: str
    node: str
    task: int
    stream: int
    time: int
    """Microseconds since the epoch; 0 where the name leaves it empty."""
    io: Direction
    slot: int
    format: str


def parse(file_name: str) -> FileName | None:
    """The fields of a tensor file's name in the grammar of MindSpore 2.0 or 2.10; None for any other name."""
    match = _TENSOR.fullmatch(file_name)
    if not match:
        return None
    op_type, node, task, stream, time, io, slot, layout = match.groups()
    return FileName(op_type, node, int(task), int(stream), int(time or 0), cast(Direction, io), int(slot), layout)


def read_mapping(folder: str) -> dict[str, str]:
    """The original names of a folder's renamed files, by their names on disk. Empty if there is no readable list.

    A listed file need not exist: MindSpore 2.0 writes the line and then fails to write the tensor.
    """
    try:
        text = files.text(files.read_bytes(os.path.join(folder, MAPPING), MAX_MAPPING_BYTES), "backslashreplace")
    except (OSError, UnreadableError):
        return {}
    # MindSpore does not quote, and names may hold commas. Quotes and semicolons come from spreadsheets.
    lines = re.findall(r'(?m)^[ "]*+([^,;\t"\n]++)"?[,;\t][ "]*(.*)', text)
    return {short.strip(): original.rstrip('\r\t ",;') for short, original in lines}


def identify_timed(rows: Rows) -> NDArray[np.uint64]:
    """Identities that a tensor's file and its row of `statistic.csv` share, as MindSpore gives both one timestamp."""
    columns = [rows[name] for name in ("tensor", "task", "stream", "sequence")]
    return identify_columns(np.stack(columns, axis=1, dtype=np.int64))


def identify_columns(columns: NDArray[np.int64]) -> NDArray[np.uint64]:
    """The same from a line for each record: its tensor, task, stream and timestamp."""
    identities: NDArray[np.uint64] = columns.view(np.uint64).dot(_FACTORS)
    return identities
