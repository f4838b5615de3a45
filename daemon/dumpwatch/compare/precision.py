"""How far apart two tensors are, in the same measure whether their statistics or their elements are known."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dumpwatch import table
from dumpwatch.model import Layout
from dumpwatch.table import Rows

Numbers = NDArray[np.float64]

UNITS = {
    "float64": 2.0**-53,
    "float32": 2.0**-24,
    "float16": 2.0**-11,
    "bfloat16": 2.0**-8,
    "float8_e4m3fn": 2.0**-4,
    "float8_e4m3fnuz": 2.0**-4,
    "float8_e5m2": 2.0**-3,
    "float8_e5m2fnuz": 2.0**-3,
}
"""The largest relative error of rounding a number to each type."""
SINGLE, HALF = UNITS["float32"], UNITS["float16"]
HALF_SPACING = 2.0**-24
"""Between the smallest numbers of float16, which gradients often are."""
PRINTED_DIGITS = 6
AVERAGING = 3.0
"""Rounding errors cancel in a mean or a norm, so those are held to a limit that is up to this many times narrower.

It would be the root of the number of elements if the errors were independent. They are not: the rounding of a weight
is shared by the whole batch.
"""
HIGH, LOW, MEAN, RMS = range(4)


class Values(NamedTuple):
    """The statistics of some tensors. NaN is unknown."""

    moments: Numbers
    """A column each for the maximum, the minimum, the mean and the root of the mean square."""
    slack: Numbers
    """How far each of those may be from the truth, by the rounding of whoever measured it."""
    sizes: Numbers
    unit: Numbers
    """0 for whole numbers."""
    signs: NDArray[np.uint16]
    """Of what is not finite."""

    def at(self, places: NDArray[Any]) -> "Values":
        return Values(*(column[places] for column in self))

    def times(self, factors: Numbers | float) -> "Values":
        column = np.reshape(factors, (-1, 1))
        return self._replace(moments=self.moments * column, slack=self.slack * column)

    def where(self, chosen: NDArray[np.bool_], others: "Values") -> "Values":
        pairs: Iterable[tuple[Any, Any]] = zip(self, others, strict=True)
        return Values(*(np.where(chosen, np.transpose(a), np.transpose(b)).T for a, b in pairs))

    @property
    def known(self) -> NDArray[np.bool_]:
        return np.asarray(~np.isnan(self.moments).all(axis=1) | (self.signs != 0))

    @property
    def peak(self) -> Numbers:
        return np.asarray(np.fmax(np.abs(self.moments[:, HIGH]), np.abs(self.moments[:, LOW])))

    @property
    def typical(self) -> Numbers:
        """The size of an element."""
        return np.where(np.isnan(self.moments[:, RMS]), self.peak, self.moments[:, RMS])


def units(layouts: Sequence[Layout]) -> Numbers:
    """A type that the source does not tell is taken for float32."""
    return np.array([UNITS.get(each.dtype, SINGLE * (each.dtype == "unknown")) for each in layouts])


def units_by_digits(rows: Rows) -> Numbers:
    """That of a short type where both extremes have only its digits, and else 0.

    NumPy has no bfloat16, so a dump may store it as float32.
    """
    extremes = np.stack([rows["max"], rows["min"]])
    is_telling = (extremes % 1 > 0).all(axis=0) & (extremes[0] != extremes[1])
    digits = np.frexp(extremes)[0]
    fits = [is_telling & (digits / unit % 1 == 0).all(axis=0) for unit in (2.0**-4, UNITS["bfloat16"], HALF)]
    return np.select(fits, [0, UNITS["bfloat16"], HALF], 0)  # very few digits are those of a constant


def values_of(rows: Rows, unit: Numbers) -> Values:
    count = rows["count"]
    root = np.sqrt(np.fmax(count, 1))
    given = np.stack([rows["max"], rows["min"], rows["mean"], rows["l2"]], axis=1)
    moments = given.copy()
    moments[:, RMS] /= np.where(np.isnan(count), np.nan, root)
    # A producer sums in float32 at best, and may round the sum to the tensor's own type.
    is_reported, is_measured = rows["flags"] & table.REPORTED != 0, rows["size"] > 0
    summing = np.where(is_measured, 2.0**-48, SINGLE * (1 + root / 16) + unit * is_reported) * (count != 1)
    printing = 5 * 10.0**-PRINTED_DIGITS if _were_printed(given[is_reported]) else 0.0
    slack = np.abs(moments) * (printing + SINGLE * ~is_measured * (unit > 0))[:, None]
    slack[:, RMS] += summing * moments[:, RMS]
    slack[:, MEAN] += summing * np.fmax(np.abs(moments[:, MEAN]), moments[:, RMS] / root)
    slack += HALF_SPACING * (unit == HALF)[:, None]
    # In a producer's own statistics a NaN hides everything else, so nothing else is compared.
    has_nan = rows["flags"] & table.NAN != 0
    moments[has_nan] = np.nan
    return Values(moments, slack, count, unit, np.where(has_nan, table.NAN, rows["flags"] & table.NON_FINITE))


def _were_printed(numbers: Numbers) -> bool:
    """Whether they have only the few digits that a text file was given."""
    sample = np.abs(numbers[np.isfinite(numbers) & (numbers % 1 != 0)][:64]).tolist()
    return bool(sample) and all(float(f"{each:.{PRINTED_DIGITS}g}") == each for each in sample)


def gaps(a: Values, b: Values, floor: Numbers | float = 0.0, averaging: float = AVERAGING) -> Numbers:
    """The relative error of the elements that it takes to explain the two sets of statistics.

    It is infinite where only one has NaN or infinity. Elements smaller than `floor` count as that large.
    """
    peak, typical = (np.fmax(np.fmax(x, y), floor) for x, y in ((a.peak, b.peak), (a.typical, b.typical)))
    narrow = typical / np.sqrt(np.fmax(a.sizes, 1)).clip(max=averaging)
    excess = np.abs(a.moments - b.moments) - a.slack - b.slack
    relative = np.fmax.reduce(excess / np.stack([peak, peak, narrow, narrow], axis=1), axis=1)
    return np.where(a.signs != b.signs, np.inf, np.fmax(relative, 0))


def are_equal(a: Values, b: Values) -> NDArray[np.bool_]:
    return np.asarray(~(np.abs(a.moments - b.moments) > 0).any(axis=1) & (a.signs == b.signs))


def median(numbers: Numbers) -> float:
    """Of those that are finite, or 0."""
    finite = np.sort(numbers[np.isfinite(numbers)])
    return float(finite[len(finite) // 2]) if len(finite) else 0.0


def largest(numbers: Numbers) -> float:
    """Of those that are finite, or 0."""
    return float(numbers.max(initial=0, where=np.isfinite(numbers)))
