"""What a source gives the engine: the records of one folder."""

from collections.abc import Sequence
from itertools import compress

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from dumpwatch import table
from dumpwatch.files import Problem
from dumpwatch.table import Rows

MIX = np.uint64(0xD6E8FEB86659FD93)
"""An odd multiplier, which spreads small numbers over all bits of an identity."""
NO_ITERATION = -1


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
    iterations: NDArray[np.int64] | None = None
    """Per row, for a file that holds many steps: its iteration, or NO_ITERATION to leave that to the folder."""
    left: list[str] = []
    """Names that the reader claimed, and found not to be its source's."""

    def files_within(self, folder: str) -> list[str]:
        """The tensor files, relative to the folder that they were read from."""
        return [file[len(folder) + 1 :] for file in self.files if file]


class Stretch(Struct, frozen=True, kw_only=True):
    """Steps that follow one another, of one rank in one start of the job. It may have no rows."""

    rows: Rows
    """With `tensor`, `sequence` as the position within the step, and the statistics unless `files` has a path."""
    iterations: NDArray[np.int64]
    """Per row. They never fall within one `launch`; where the job's numbers do, another launch begins."""
    times: NDArray[np.int64]
    """Per row: when the job wrote it, in microseconds since 1970."""
    launch: str
    """A name for the start of the job, which no other start in the run has. Its ranks may share it."""
    series: str = ""
    """A launch ends only the earlier ones of its own series. Other jobs, and other views of this job, have others."""
    bookmark: bytes
    """Where to go on. It must hold whatever is needed to report `problems` again."""
    left: int = 0
    """About how many rows can be read at once after these. The engine reads on until it is 0."""
    rank: int | None = None
    """None leaves it to the folder's path."""
    whole: bool = True
    """False if the last step may get more rows."""
    files: list[str] | None = None
    """Per row, where some have a tensor file to measure: its absolute path, or "". Such a file must be whole."""
    problems: dict[str, Problem] = {}
    """Everything that is wrong with the stream's files now, by their paths below the folder."""
    gap: str | None = None
    """Why all that the stream holds cannot show a job to be healthy, and what to do."""

    @property
    def records(self) -> Records:
        files = [""] * len(self.rows) if self.files is None else self.files
        return Records(self.rows, files, np.zeros(len(files), np.uint64), self.problems, iterations=self.iterations)


_NONE = Records(table.blank(0), [], np.empty(0, np.uint64))


def no_records(problems: dict[str, Problem] | None = None) -> Records:
    return Records(_NONE.rows, [], _NONE.identities, problems or {})


def select(records: Records, mask: NDArray[np.bool_]) -> Records:
    return replace(
        records,
        rows=table.pick(records.rows, mask),
        files=list(compress(records.files, mask.tolist())),
        identities=records.identities[mask],
        iterations=None if records.iterations is None else records.iterations[mask],
    )


def combine(parts: Sequence[Records]) -> Records:
    if len(parts) == 1:
        return parts[0]
    filled = [part for part in parts if part.files] or [_NONE]
    return replace(
        filled[0] if len(filled) == 1 else _join(filled),
        problems={name: fault for part in parts for name, fault in part.problems.items()},
        generation=max((part.generation for part in parts), default=0),
        rewritten=any(part.rewritten for part in parts),
        left=[name for part in parts for name in part.left],
    )


def _join(parts: Sequence[Records]) -> Records:
    rows = table.join(part.rows for part in parts)
    files = [file for part in parts for file in part.files]
    iterations = None
    if any(part.iterations is not None for part in parts):
        iterations = np.concatenate(
            [np.full(len(part.rows), NO_ITERATION) if part.iterations is None else part.iterations for part in parts]
        )
    return Records(rows, files, np.concatenate([part.identities for part in parts]), iterations=iterations)
