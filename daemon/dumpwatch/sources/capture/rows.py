"""Turns the numbers of many steps into rows, a column at a time."""

import struct
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from dumpwatch import table
from dumpwatch.capture import format
from dumpwatch.errors import UnreadableError
from dumpwatch.roles import Fact
from dumpwatch.sources.capture.names import Form, Names
from dumpwatch.table import Rows

MAX_STEP_ROWS = 2_000_000
LAST = 1 << 30
"""Added to the place of a checkpoint's row, which may be written after the rest of its step."""

Numbers = NDArray[np.float64]
_SIGNS = (("nan", table.NAN), ("pos_inf", table.POS_INF), ("neg_inf", table.NEG_INF))


class Alike:
    """The steps of a stretch that have the same sections."""

    def __init__(self, names: Names, numbers: bytes) -> None:
        """Raises UnreadableError."""
        try:
            self.forms = [names.forms[number] for (number,) in struct.iter_unpack("<I", numbers)]
        except (IndexError, struct.error) as error:
            raise UnreadableError("a step has a form that was never declared") from error
        self.length = sum(len(form.rows) for form in self.forms)
        self.size = sum(form.size for form in self.forms)
        if self.length > MAX_STEP_ROWS:
            raise UnreadableError(f"a step has more than {MAX_STEP_ROWS:,} rows")
        self.starts: list[int] = []
        """Where each step's rows begin in the stretch."""
        self.contents: list[memoryview] = []

    def fill(self, stretch: Rows, names: Names) -> None:
        """A row that was not measured is given the tensor -1."""
        steps = len(self.starts)
        contents = np.frombuffer(b"".join(self.contents), np.uint8).reshape(steps, self.size)
        starts, place, offset = np.array(self.starts)[:, None], 0, 0
        for form in self.forms:
            length = len(form.rows)
            numbers = contents[:, offset : offset + form.size].copy().view(form.dtype).reshape(steps, -1, length or 1)
            rows = table.pick(form.rows, np.tile(places := np.arange(length), steps))
            late = (
                np.array([fact == Fact.CHECKPOINT for fact in form.facts], bool) if form.columns == format.VALUE else 0
            )
            rows["sequence"] = np.tile(place + places + LAST * late, steps)
            if length:
                with np.errstate(invalid="ignore"):
                    columns = [numbers[:, at].astype(np.float64).ravel() for at in range(len(form.columns))]
                    _KINDS[form.columns](rows, *columns)
                    _negate(rows, form, columns[0], names)
                table.put(stretch, (starts + place + places).ravel(), rows)
            place, offset = place + length, offset + form.size


def _finite(numbers: Numbers) -> Numbers:
    return np.where(np.isfinite(numbers), numbers, np.nan)


def _from_signs(rows: Rows, *signs: NDArray[np.bool_]) -> None:
    """All that is known is whether there is a NaN, and if not, whether there are infinities of each sign."""
    nan = signs[0]
    flags = np.where(nan, table.REPORTED | table.INF_UNKNOWN, table.REPORTED)
    for (name, bit), present in zip(_SIGNS, signs, strict=True):
        rows[name] = np.where(present | nan, np.nan, 0)
        flags |= bit * present
    rows["flags"] |= flags.astype(np.uint16)


def _norm(rows: Rows, l2: Numbers) -> None:
    # The norm of an infinity does not tell its sign.
    _from_signs(rows, np.isnan(l2), l2 == np.inf, np.zeros(len(l2), bool))
    rows["l2"] = _finite(l2)
    if (zero := l2 == 0).any():
        for name in ("negative", "positive", "min", "max", "mean", "abs_mean", "sd"):
            rows[name][zero] = 0
        rows["zero"][zero] = rows["count"][zero]


def _extremes(rows: Rows, low: Numbers, high: Numbers) -> None:
    _from_signs(rows, np.isnan(low) | np.isnan(high), high == np.inf, low == -np.inf)
    rows["min"], rows["max"] = _finite(low), _finite(high)


def _value(rows: Rows, value: Numbers) -> None:
    finite = _finite(value)
    signs = (np.isnan(value), value == np.inf, value == -np.inf, finite == 0, finite < 0, finite > 0)
    _statistics(rows, *signs, finite, finite, finite, np.abs(finite), finite * 0, np.abs(finite))


def _statistics(rows: Rows, *columns: NDArray[np.generic]) -> None:
    for name, column in zip(format.STATISTICS, columns, strict=True):
        rows[name] = column
    flags = np.where(np.isnan(rows["nan"]), table.FINITENESS_UNKNOWN, 0)
    for name, bit in _SIGNS:
        flags |= bit * (rows[name] > 0)
    flags |= table.INF_UNKNOWN * ((rows["nan"] > 0) & np.isnan(rows["pos_inf"]))
    rows["flags"] |= flags.astype(np.uint16)
    for name in table.COUNTS[1:]:
        rows[name] = np.where((rows[name] >= 0) & (rows[name] < 2.0**63), rows[name], np.nan)


def _negate(rows: Rows, form: Form, numbers: Numbers, names: Names) -> None:
    """That a weight had no gradient, or that an update was not applied, is a fact with a row of its own."""
    if form.columns == format.NORM:
        absent = numbers == format.NO_GRADIENT
        rows["tensor"][(numbers < 0) & ~absent] = -1
    elif form.columns == format.VALUE:
        absent = (numbers == 0) & np.resize([fact == Fact.APPLIED for fact in form.facts], len(rows))
    else:
        return
    if absent.any():
        facts = table.blank(int(absent.sum()))
        facts["tensor"], facts["sequence"] = names.negation_of(rows["tensor"][absent]), rows["sequence"][absent]
        facts["layout"], facts["count"] = names.number_layout, 1
        _value(facts, np.ones(len(facts)))
        table.put(rows, absent, facts)


_KINDS: dict[tuple[str, ...], Callable[..., None]] = {
    format.NORM: _norm,
    format.EXTREMES: _extremes,
    format.VALUE: _value,
    format.STATISTICS: _statistics,
}
