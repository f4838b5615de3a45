"""Which of a folder's records have been examined.

A cursor lists their identities. When the folder is finished, the list shrinks to a summary, and when such a folder
changes after all, the summary is turned back into a list.
"""

import os

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from dumpwatch.sources.records import Records
from dumpwatch.store.schema import Cursor, Summary


def listed(cursor: Cursor) -> NDArray[np.uint64]:
    return np.frombuffer(cursor.identities, np.uint64)


def add(cursor: Cursor, identities: NDArray[np.uint64], sequence: int, rows: int) -> None:
    """`sequence` is the latest among these records, and `rows` of them have no file of their own."""
    cursor.identities += identities.tobytes()
    cursor.last_sequence = max(cursor.last_sequence, sequence)
    cursor.rows += rows


def forget(cursor: Cursor) -> None:
    cursor.identities, cursor.summary, cursor.last_sequence, cursor.rows, cursor.size = b"", None, 0, 0, 0


def compact(cursor: Cursor, time_ns: int) -> bool:
    """Summarise a cursor whose files were all whole at that time. False if it must stay a list."""
    if not cursor.identities or cursor.summary or cursor.flaws:
        return False
    identities = listed(cursor)
    cursor.summary = Summary(len(identities), int(identities.sum()), cursor.last_sequence, time_ns, cursor.rows)
    cursor.identities = b""
    return True


def expand(cursor: Cursor, records: Records, timed: bool) -> bool:
    """List those of `records` that the summary stands for. False if they are not exactly what it summarised."""
    summary = cursor.summary
    assert summary
    old = ~np.isin(records.identities, listed(cursor))
    if timed:
        old &= records.rows["sequence"] <= summary.last_sequence
    exact = _adds_up(summary, records.identities[old])
    rows = 0
    if not exact:
        places = old.nonzero()[0]
        has_file = np.array([bool(records.files[index]) for index in places.tolist()], bool)
        # A file of statistics only grows, so its first rows are the old ones.
        old[places[~has_file][summary.rows :]] = False
        rows = max(summary.rows - int((~has_file).sum()), 0)
        _leave_out_later_files(old, places[has_file], records, summary)
    cursor.identities += records.identities[old].tobytes()
    cursor.summary = replace(summary, rows=rows) if rows else None
    return exact


def _adds_up(summary: Summary, identities: NDArray[np.uint64]) -> bool:
    return (len(identities), int(identities.sum())) == (summary.count, summary.checksum)


def _leave_out_later_files(old: NDArray[np.bool_], files: NDArray[np.intp], records: Records, summary: Summary) -> None:
    """If files were only added, the oldest add up to the summary. Only otherwise must our clock agree with theirs."""
    times = np.array([_changed_at(records.files[index]) for index in files.tolist()], np.int64)
    old[files[times.argsort(kind="stable")[summary.count - summary.rows :]]] = False
    if not _adds_up(summary, records.identities[old]):
        old[files] = times < summary.time_ns


def _changed_at(file: str) -> int:
    try:
        status = os.stat(file)
    except OSError:
        return 0
    return max(status.st_ctime_ns, status.st_mtime_ns)
