"""What a format gives the scanner: the records of one folder."""

from collections.abc import Callable
from typing import Protocol

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from dumpwatch.dumps.jobs import Problem
from dumpwatch.table import Catalog, Rows


class Records(Struct, frozen=True):
    rows: Rows
    """In any order, with `tensor` and `sequence` set, and the statistics too where `files` has no path."""
    files: list[str]
    """Per row: the absolute path of the file to measure, or "" if the row is complete."""
    identities: NDArray[np.uint64]
    """Per row: a number that is unique in the folder, and the same whenever the record is read again."""
    problems: dict[str, Problem] = {}
    """Everything that is wrong in the folder now, by file name. Measuring reports on `files` by itself."""
    generation: int = 0
    """For files that a restarted job rewrites in place: a mark of the content that stays while it only grows.

    When it changes from one value other than 0 to another, the job has started again.
    """
    rewritten: bool = False
    """The reader saw for itself that such a file was begun again, although its mark may be the same."""


class Reader(Protocol):
    """Reads one folder as it grows. A new reader starts from the beginning."""

    @property
    def growing(self) -> tuple[str, ...]:
        """The files seen so far that change in place, which the folder's own modification time does not show."""

    def read(self, names: list[str], final: bool) -> Records:
        """The records that this reader has not yet returned. It never raises on account of a file's content.

        `names` is the folder's listing. `final` says that the folder has settled, so nothing should be held
        back to wait for another file; more may arrive all the same.
        """


class Place(Struct, frozen=True, kw_only=True):
    """What a folder's path says about its records."""

    rank: int
    graph: int
    iteration: int | None
    """None where the format has no iterations: then a new one begins whenever a tensor repeats."""
    reader: Callable[[str, "Place", Catalog], Reader]
    """Called with the folder's absolute path."""
    timed: bool = True
    """Whether sequences can be compared across folders. If not, they are positions below 2**28."""
    worker: str = ""
    """For folders that are not timed: a name that differs between starts of the job, if there is one."""


def identify(rows: Rows) -> NDArray[np.uint64]:
    """Identities for records that differ in tensor or sequence."""
    return rows["sequence"].astype(np.uint64) + rows["tensor"].astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
