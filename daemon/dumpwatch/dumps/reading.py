"""The steps that every folder reader takes."""

import os
from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dumpwatch import table
from dumpwatch.dumps.jobs import Problem
from dumpwatch.dumps.records import Records, identify
from dumpwatch.table import Rows

MIX = np.uint64(0xD6E8FEB86659FD93)
"""An odd multiplier, which spreads small numbers over all bits of an identity."""


class Stamp(NamedTuple):
    """Differs once a file has been written to, replaced or given another mode."""

    size: int
    inode: int
    modified: int
    changed: int


def stamp(file: str | int) -> Stamp:
    status = os.stat(file)
    return Stamp(status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns)


def identify_timed(rows: Rows) -> NDArray[np.uint64]:
    """Identities that a tensor's file and its row of `statistic.csv` share, as MindSpore gives both one timestamp."""
    task: NDArray[np.uint64] = rows["task"].astype(np.uint64) * MIX + rows["stream"].astype(np.uint64)
    return identify(rows) + task * MIX


_NONE = Records(table.blank(0), [], np.empty(0, np.uint64))


def no_records(problems: dict[str, Problem] | None = None) -> Records:
    return Records(_NONE.rows, [], _NONE.identities, problems or {})


def select(records: Records, mask: NDArray[np.bool_]) -> Records:
    files = list(compress(records.files, mask.tolist()))
    return Records(table.pick(records.rows, mask), files, records.identities[mask], records.problems)


def combine(parts: Sequence[Records]) -> Records:
    problems = {name: fault for part in parts for name, fault in part.problems.items()}
    parts = [part for part in parts if part.files] or [_NONE]
    if len(parts) == 1:
        return Records(parts[0].rows, parts[0].files, parts[0].identities, problems)
    rows = table.join(part.rows for part in parts)
    files = [file for part in parts for file in part.files]
    return Records(rows, files, np.concatenate([part.identities for part in parts]), problems)
