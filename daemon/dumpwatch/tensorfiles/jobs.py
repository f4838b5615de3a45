"""What is asked of tensor files, and what comes back. These values travel to other threads and machines."""

from collections.abc import Callable
from typing import Literal

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from dumpwatch import table
from dumpwatch.files import Problem
from dumpwatch.model import Layout
from dumpwatch.table import Catalog, Rows


class Ask(Struct, frozen=True):
    """What the conditions need of one tensor beyond its statistics. It is answered in the same pass."""

    ranges: tuple[tuple[float, float], ...] = ()
    """Inclusive bounds, within which to count elements."""
    previous: tuple[str, int] | None = None
    """The path and part of the value to compare with."""
    tolerances: tuple[tuple[float, float], ...] = ()
    """Pairs of rtol and atol."""


class Change(Struct, frozen=True):
    """A comparison with the previous value p. It means nothing unless the tensor x itself is finite."""

    abs_mean_difference: float
    abs_mean_previous: float
    close: tuple[bool, ...]
    """Per tolerance: whether abs(x - p) <= atol + rtol * abs(p) for all elements."""


class Answer(Struct, frozen=True):
    in_range: tuple[int, ...] = ()
    change: Change | Literal["unreadable", "other_size", "not_finite"] | None = None
    """The comparison, or what is wrong with the previous value; a missing or empty one is `unreadable`."""


class Job(Struct, frozen=True):
    files: list[str]
    rows: Rows
    """One per file, with `part` set."""
    finished: NDArray[np.bool_]
    """Per file: whether the writer is known to have moved on.

    Otherwise a float16 `.npy` file of exactly its declared size is incomplete unless its mode is 0400,
    because it may be the first half of a double-size one.
    """
    asks: dict[int, Ask] = {}


class Measured(Struct, frozen=True):
    rows: Rows
    """The job's rows with statistics, `size` and `layout` replaced and the measured `flags` added."""
    layouts: list[Layout]
    """What the `layout` column of these rows indexes."""
    problems: dict[int, Problem]
    """The rows that could not be measured."""
    answers: dict[int, Answer]


Measure = Callable[[Job], Measured]


def fill_in(job: Job, measure: Measure, catalog: Catalog) -> tuple[dict[int, Problem], dict[int, Answer]]:
    """Measure, in place, those of the job's rows that have a file, and number their layouts as the catalog does.

    The problems and answers are by the place of the row in the job.
    """
    places = np.fromiter(map(bool, job.files), bool, len(job.files)).nonzero()[0]
    asks = dict(zip(places.searchsorted(list(job.asks)).tolist(), job.asks.values(), strict=True))
    measured = measure(Job(list(filter(None, job.files)), table.pick(job.rows, places), job.finished[places], asks))
    table.put(job.rows, places, measured.rows)
    job.rows["layout"][places] = table.renumber(measured.rows["layout"], measured.layouts, catalog.layouts)
    problems = {int(places[index]): problem for index, problem in measured.problems.items()}
    return problems, {int(places[index]): answer for index, answer in measured.answers.items()}
