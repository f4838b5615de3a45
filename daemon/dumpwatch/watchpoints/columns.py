"""What the conditions can know about some rows, as whole columns that every watchpoint shares."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dumpwatch import table
from dumpwatch.table import Rows
from dumpwatch.tensorfiles.jobs import Answer, Ask, Change
from dumpwatch.watchpoints.conditions import RANGE_PERCENTAGE, UPDATE_RATIO, Rule

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]
Obstacles = NDArray[Any]

# Bits for what stands in the way of evaluating a row. The lowest one that is set gives the reason.
HAS_NAN, HAS_INF, EMPTY, LEFTOVERS, NO_ELEMENTS = 1, 2, 4, 8, 16
NO_PREVIOUS, PREVIOUS_UNREADABLE, PREVIOUS_OTHER_SIZE, PREVIOUS_NOT_FINITE = 32, 64, 128, 256
UNDECIDED, NO_TASK = 512, 1024

REASONS = {
    HAS_NAN: "the tensor holds NaN",
    HAS_INF: "the tensor holds infinity",
    EMPTY: "the tensor has no elements",
    LEFTOVERS: "the tensor's true length is not recorded",
    NO_ELEMENTS: "the dump holds statistics only",
    NO_PREVIOUS: "there is no previous value",
    PREVIOUS_UNREADABLE: "the previous value is missing or unreadable",
    PREVIOUS_OTHER_SIZE: "the previous value has another size",
    PREVIOUS_NOT_FINITE: "the previous value holds NaN or infinity",
    UNDECIDED: "the known statistics do not decide it",
    NO_TASK: "the dump has no task ids",
}

_FAILED_COMPARISONS = {
    None: NO_PREVIOUS,
    "unreadable": PREVIOUS_UNREADABLE,
    "other_size": PREVIOUS_OTHER_SIZE,
    "not_finite": PREVIOUS_NOT_FINITE,
}
_NEARLY_100 = math.nextafter(100, 0)
_NEARLY_0 = math.nextafter(0, 1)


class Columns:
    """Each column is computed at first use. NaN stands for unknown, so callers silence NumPy's warnings."""

    def __init__(self, rows: Rows, asks: Sequence[Ask], answers: Mapping[int, Answer]) -> None:
        self.rows = rows
        self._asks = asks
        self._answers = answers
        self._values: dict[str, Floats] = {}
        self._bounds: dict[str, tuple[Floats, Floats]] = {}

    @cached_property
    def flags(self) -> NDArray[np.uint16]:
        return np.ascontiguousarray(self.rows["flags"])

    @cached_property
    def obstacles(self) -> Obstacles:
        """Those that hold for every condition on values."""
        found = np.zeros(len(self.rows), np.uint16)
        for flags, obstacle in ((table.NAN, HAS_NAN), (table.INF, HAS_INF), (table.LENGTH_UNKNOWN, LEFTOVERS)):
            found[self.flags & flags != 0] |= obstacle
        found[self["count"] == 0] |= EMPTY
        return found

    @cached_property
    def change_obstacles(self) -> Obstacles:
        found = np.where(self.flags & table.REPORTED, NO_ELEMENTS, NO_PREVIOUS).astype(np.uint16)
        for index, answer in self._answers.items():
            found[index] = 0 if isinstance(answer.change, Change) else _FAILED_COMPARISONS[answer.change]
        found[self.obstacles != 0] &= NO_PREVIOUS | PREVIOUS_UNREADABLE  # the rest is learnt by comparing
        return found | self.obstacles

    def __getitem__(self, name: str) -> Floats:
        """A column of the table, or a statistic that follows from such columns alone."""
        if name not in self._values:
            if name == "max_min":
                self._values[name] = self["max"] - self["min"]
            elif name == "zero_percentage":
                self._values[name] = 100 * self["zero"] / self["count"]
            else:
                self._values[name] = np.ascontiguousarray(self.rows[name])
        return self._values[name]

    def value(self, statistic: str, rule: Rule) -> Floats:
        if statistic == RANGE_PERCENTAGE:
            return 100 * self._in_range[rule.interval] / self["count"]
        if statistic == UPDATE_RATIO:
            difference, previous = self.changes
            return difference / (previous + rule.setting("epsilon"))
        return self[statistic]

    @cached_property
    def changes(self) -> tuple[Floats, Floats]:
        """The mean of abs(x - p) and the mean of abs(p)."""
        difference, previous = self._unknown(), self._unknown()
        for index, answer in self._answers.items():
            if isinstance(change := answer.change, Change):
                difference[index], previous[index] = change.abs_mean_difference, change.abs_mean_previous
        return difference, previous

    @cached_property
    def close(self) -> Mapping[tuple[float, float], Floats]:
        """By tolerance: 1 where every element is that close to its previous value, else 0."""
        found: dict[tuple[float, float], Floats] = defaultdict(self._unknown)
        for index, answer in self._answers.items():
            if isinstance(answer.change, Change):
                for tolerance, close in zip(self._asks[index].tolerances, answer.change.close, strict=False):
                    found[tolerance][index] = close
        return found

    @cached_property
    def _in_range(self) -> Mapping[tuple[float, float] | None, Floats]:
        found: dict[tuple[float, float] | None, Floats] = defaultdict(self._unknown)
        for index, answer in self._answers.items():
            for interval, count in zip(self._asks[index].ranges, answer.in_range, strict=False):
                found[interval][index] = count
        return found

    def _unknown(self) -> Floats:
        return np.full(len(self.rows), np.nan)

    def bounds(self, statistic: str, rule: Rule) -> tuple[Floats, Floats]:
        """The least and the most that a statistic can be, given the other columns, where the source omits it."""
        if statistic == RANGE_PERCENTAGE and rule.interval:
            return self._share_between(*rule.interval)
        if statistic not in self._bounds:
            self._bounds[statistic] = self._infer(statistic)
        return self._bounds[statistic]

    def _infer(self, statistic: str) -> tuple[Floats, Floats]:
        least, most, mean, count = self["min"], self["max"], self["mean"], self["count"]
        l2 = np.where(np.isfinite(self["l2"]), self["l2"], np.nan)  # a producer's sum of squares may overflow
        peak = np.maximum(abs(least), abs(most))
        match statistic:
            case "max":
                return np.fmax(least, mean), l2
            case "min":
                return -l2, np.fmin(most, mean)
            case "mean":
                root_mean_square = l2 / np.sqrt(count)
                return np.fmax(least, -root_mean_square), np.fmin(most, root_mean_square)
            case "abs_mean":
                low = np.fmax.reduce([abs(mean), least, -most, np.fmax(l2, peak) / count], initial=0.0)
                return low, np.fmax(low, np.fmin(peak, l2 / np.sqrt(count)))
            case "sd":
                spread = self["max_min"]
                return spread / np.sqrt(2 * np.maximum(count - 1, 1)), spread / math.sqrt(2)
            case "zero_percentage":
                return self._share_between(0, 0)
        return self._unknown(), self._unknown()

    def _share_between(self, start: float, end: float) -> tuple[Floats, Floats]:
        least, most = self["min"], self["max"]
        some_inside = (start <= least) & (least <= end) | (start <= most) & (most <= end)
        low = np.select([(start <= least) & (most <= end), some_inside], [100.0, _NEARLY_0], 0.0)
        high = np.select([(most < start) | (end < least), (least < start) | (end < most)], [0.0, _NEARLY_100], 100.0)
        return low, high
