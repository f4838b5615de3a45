"""The table that every source fills: one row of statistics per tensor, in a NumPy structured array."""

import bisect
import math
import sys
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, Generic, Literal, TypeVar

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from dumpwatch.model import Hit, Layout, Observation, Statistics, Tensor
from dumpwatch.roles import Declaration
from dumpwatch.tags import Tags

COUNTS = ("count", "nan", "pos_inf", "neg_inf", "zero", "negative", "positive")
MOMENTS = ("min", "max", "mean", "abs_mean", "sd", "l2")
STATISTICS = COUNTS + MOMENTS
"""All float64, with NaN for unknown or undefined. From `zero` on, only finite elements count."""

ROW = np.dtype(
    [
        *((name, "<f8") for name in STATISTICS),
        ("sequence", "<i8"),  # the timestamp in microseconds, or the record's position where there is none
        ("size", "<i8"),  # bytes of elements read; 0 for a source that holds only statistics
        ("tensor", "<i4"),  # index into Catalog.tensors
        ("layout", "<i4"),  # index into Catalog.layouts
        ("task", "<i8"),  # -1 where the source has none
        ("stream", "<i4"),  # the same
        ("part", "<u2"),  # which tensor of its file, for files that hold several
        ("flags", "<u2"),
    ]
)
Rows = NDArray[np.void]

# Bits of the `flags` column.
NAN, POS_INF, NEG_INF = 1, 2, 4
INF = POS_INF | NEG_INF
NON_FINITE = NAN | INF
INF_UNKNOWN = 8
"""A NaN in the source's statistics hides whether there are infinities too."""
FINITENESS_UNKNOWN = 16
"""The source's statistics say nothing of NaN and infinity."""
REPORTED = 32
"""The statistics are the producer's own, perhaps rounded, and not measured from elements."""
REQUIRES_GRAD = 64
OVERFLOW_RECORD = 128
"""Not a tensor: the device says that the operator with this row's task and stream overflowed."""
LENGTH_UNKNOWN = 256
"""The shape depends on the data, so the file may end in leftover memory."""

SCALAR = np.dtype([("iteration", "<i8"), ("value", "<f8"), ("tensor", "<i4"), ("layout", "<i4")])
"""A row of a single number in short, as skimmed steps are kept."""
Scalars = NDArray[np.void]
NO_SCALARS: Scalars = np.zeros(0, SCALAR)

CURVES = ("loss", "gradient_norm", "rate", "scale")
POINT = np.dtype([("iteration", "<i8"), *((name, "<f8") for name in CURVES), ("nan", "u1")])
"""One step on the curves. NaN is a value that the step does not show, unless that curve's bit is set in `nan`."""
Points = NDArray[np.void]

_BLANK = np.zeros(1, ROW)
for _name in STATISTICS:
    _BLANK[_name] = np.nan
_BLANK["task"] = _BLANK["stream"] = -1

_BLANK_BYTES = bytearray(_BLANK.tobytes())
_OPAQUE = np.dtype((np.void, ROW.itemsize))


def some(mask: NDArray[Any]) -> bool:
    """`mask.any()`, which takes four times as long on the short arrays of one step."""
    return bool(np.count_nonzero(mask))


def blank(length: int) -> Rows:
    """Rows in which every statistic is unknown."""
    return np.frombuffer(_BLANK_BYTES * length, ROW)


def of_numbers(values: NDArray[np.float64]) -> Rows:
    """A row for each number, with all its statistics."""
    rows, is_finite = blank(len(values)), np.isfinite(values)
    nan, high, low = np.isnan(values), values == np.inf, values == -np.inf
    known = np.where(is_finite, values, np.nan)
    rows["count"], rows["nan"], rows["pos_inf"], rows["neg_inf"] = 1, nan, high, low
    rows["zero"], rows["negative"], rows["positive"] = known == 0, known < 0, known > 0
    rows["min"] = rows["max"] = rows["mean"] = known
    rows["abs_mean"] = rows["l2"] = np.abs(known)
    rows["sd"], rows["flags"] = known * 0 + 0.0, nan * NAN | high * POS_INF | low * NEG_INF
    return rows


def to_scalars(rows: Rows, iterations: NDArray[np.int64]) -> Scalars:
    """For rows that `of_numbers` made."""
    scalars = np.empty(len(rows), SCALAR)
    signs = rows["flags"] & NON_FINITE
    scalars["value"] = np.select([signs == POS_INF, signs == NEG_INF], [np.inf, -np.inf], rows["mean"])
    scalars["iteration"], scalars["tensor"], scalars["layout"] = iterations, rows["tensor"], rows["layout"]
    return scalars


def of_scalars(scalars: Scalars) -> Rows:
    rows = of_numbers(scalars["value"])
    rows["tensor"], rows["layout"] = scalars["tensor"], scalars["layout"]
    return rows


def join(parts: Iterable[Rows]) -> Rows:
    """Concatenate. NumPy copies structured rows field by field, which is many times slower than as bytes."""
    return np.frombuffer(bytearray().join(map(np.ascontiguousarray, parts)), ROW)  # type: ignore[arg-type]


def pick(rows: Rows, which: NDArray[Any]) -> Rows:
    """`rows[which]` for a mask or indices, copied as bytes."""
    picked: Rows = rows.view(_OPAQUE)[which].view(ROW)
    return picked


def put(rows: Rows, which: NDArray[Any], values: Rows) -> None:
    """`rows[which] = values`, copied as bytes."""
    rows.view(_OPAQUE)[which] = values.view(_OPAQUE)


def in_sequence(rows: Rows) -> Rows:
    sequence = rows["sequence"]
    return pick(rows, sequence.argsort(kind="stable")) if some(sequence[1:] < sequence[:-1]) else rows


T = TypeVar("T", bound=Hashable)


class Interned(Generic[T]):
    """Numbers values in the order they are first seen. It only grows, so other threads may read `values`."""

    def __init__(self, values: Iterable[T] = ()) -> None:
        self.values = list(values)
        self._ids = {value: index for index, value in enumerate(self.values)}

    def id(self, value: T) -> int:
        index = self._ids.setdefault(value, len(self.values))
        if index == len(self.values):
            self.values.append(value)
        return index

    def ids(self, values: Sequence[T]) -> list[int]:
        try:
            return list(map(self._ids.__getitem__, values))
        except KeyError:
            return list(map(self.id, values))

    def __getitem__(self, index: int) -> T:
        return self.values[index]

    def __len__(self) -> int:
        return len(self.values)


def renumber(ids: NDArray[Any], values: Iterable[T], target: Interned[T]) -> NDArray[np.int32]:
    """Turn indices into `values` into the numbers that `target` gives the same values."""
    return np.array([*map(target.id, values), 0], np.int32).take(ids, mode="clip")


class Catalog:
    """The tensors and layouts of one run, and the source of each tensor. All of it is stored across restarts."""

    def __init__(self, tensors: Iterable[Tensor] = (), layouts: Iterable[Layout] = ()) -> None:
        self.tensors = Interned(tensors)
        self.layouts = Interned(layouts)
        self.layouts.id(Layout("unknown", ()))  # number 0, which blank rows carry
        self.spans: list[tuple[int, str]] = [(0, "")]
        """Each has the number of a tensor, and the name of the source of all tensors from there to the next span."""
        self.declarations: dict[int, Declaration] = {}
        self.tags = Tags()
        """The names that the user has given for the curves. They alone are not stored."""
        self.declared: list[int] = []
        """Tensors in the order in which their declarations were made or changed."""

    def expect(self, source: str) -> None:
        """The tensors that are added from now on are this source's."""
        start, current = self.spans[-1]
        if source != current:
            # The list is replaced whole, since other threads may be reading it.
            earlier = self.spans if start < len(self.tensors) else self.spans[:-1]
            continues = earlier and earlier[-1][1] == source
            self.spans = earlier if continues else [*earlier, (len(self.tensors), source)]

    def source_of(self, tensor: int) -> str:
        spans = self.spans
        return spans[bisect.bisect_right(spans, tensor, key=lambda span: span[0]) - 1][1]

    def declare(self, tensor: int, declaration: Declaration) -> None:
        if self.declarations.get(tensor) != declaration:
            self.declarations[tensor] = declaration
            self.declared.append(tensor)


class StepHits(Struct, frozen=True):
    """What one watchpoint found in one step."""

    count: int
    first: Hit
    revision: int = 0
    """Of the watchpoint's definition."""


class Step(Struct, frozen=True, kw_only=True):
    """One rank's pass through one iteration, across all its graphs."""

    rank: int
    execution: int
    """Which start of the job, from 0."""
    iteration: int
    rows: Rows
    """In order of sequence. A loop writes one tensor several times."""
    folders: tuple[str, ...] = ()
    """Where the rows came from, as absolute paths."""
    hits: dict[str, StepHits] = {}
    """By watchpoint name, for those that hit."""
    missing: int = 0
    """Records that are unreadable or still being written."""
    passed: Scalars = NO_SCALARS
    """The rows of the steps that were skimmed since the one before. Each is as finite as its tensor is around it."""

    @property
    def folder(self) -> str:
        """The latest, in which to look for files that describe the step."""
        return self.folders[-1] if self.folders else ""


_SIGNS: tuple[tuple[int, Literal["nan", "+inf", "-inf"]], ...] = ((NAN, "nan"), (POS_INF, "+inf"), (NEG_INF, "-inf"))


def finite(value: float) -> float | None:
    """A statistic fit for strict JSON: None if unknown, and the largest float64 if beyond it."""
    return None if math.isnan(value) else max(-sys.float_info.max, min(value, sys.float_info.max))


def statistics(row: np.void, layout: Layout) -> Statistics:
    values = row.item()
    known: dict[str, Any] = {name: finite(value) for name, value in zip(STATISTICS, values, strict=False)}
    for name in COUNTS:
        if known[name] is not None:
            known[name] = int(known[name])
    signs = tuple(word for bit, word in _SIGNS if values[-1] & bit)
    return Statistics(dtype=layout.dtype, shape=layout.shape, non_finite=signs, **known)


def observe(catalog: Catalog, step: Step, index: int) -> Observation:
    row = step.rows[index]
    values = statistics(row, catalog.layouts[row["layout"]])
    tensor = catalog.tensors[row["tensor"]]
    return Observation(tensor, step.rank, step.execution, step.iteration, int(row["sequence"]), values)
