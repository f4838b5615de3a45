"""Applies a rule to whole columns. The daemon, `check` and `dbg_services` all decide here."""

from typing import Any

import numpy as np
from msgspec import Struct, structs
from numpy.typing import NDArray

from dumpwatch import table
from dumpwatch.table import Interned, Rows
from dumpwatch.tensorfiles.jobs import Ask
from dumpwatch.watchpoints.columns import NO_TASK, UNDECIDED, Columns, Floats, Mask, Obstacles
from dumpwatch.watchpoints.conditions import Limit, Rule

_OPERATORS = {"gt": np.greater, "ge": np.greater_equal, "lt": np.less, "le": np.less_equal}


class Reading(Struct, frozen=True):
    """One limit against every row."""

    values: Floats
    crossed: Mask


class Outcome(Struct, frozen=True):
    hit: Mask
    obstacles: Obstacles
    """Per row: 0 if it was evaluated. A row with an obstacle is no hit."""
    readings: tuple[Reading | None, ...] = ()
    """Per limit of the rule; None if its statistic does not exist."""


class Needs:
    """What rules need of the elements of numbered tensors.

    An ask only grows and keeps its order, so an answer to an earlier form of it can still be read.
    """

    def __init__(self) -> None:
        self._distinct = Interned([Ask()])
        self._numbers = np.zeros(0, np.int32)

    def add(self, tensors: NDArray[Any], rule: Rule) -> None:
        before = self._of(tensors)
        successors = np.arange(len(self._distinct))
        for number in np.flatnonzero(np.bincount(before)).tolist():
            successors[number] = self._distinct.id(_extended(self._distinct[number], rule))
        self._numbers[tensors] = successors[before]

    def asks(self, tensors: NDArray[Any]) -> list[Ask]:
        return list(map(self._distinct.values.__getitem__, self._of(tensors).tolist()))

    def _of(self, tensors: NDArray[Any]) -> NDArray[np.int32]:
        if (more := int(tensors.max(initial=-1)) + 1 - len(self._numbers)) > 0:
            self._numbers = np.concatenate([self._numbers, np.zeros(more, np.int32)])
        return self._numbers.take(tensors)


def _extended(ask: Ask, rule: Rule) -> Ask:
    if rule.condition.family == "unchanged" and rule.tolerance not in ask.tolerances:
        return structs.replace(ask, tolerances=(*ask.tolerances, rule.tolerance))
    if (interval := rule.interval) and interval not in ask.ranges:
        return structs.replace(ask, ranges=(*ask.ranges, interval))
    return ask


def overflowed(rows: Rows, records: Rows) -> Outcome:
    """Operator overflow: which rows have the task and stream of one of the overflow records."""
    hit = np.zeros(len(rows), np.bool_)
    for stream in np.unique(records["stream"]):
        hit |= (rows["stream"] == stream) & np.isin(rows["task"], records["task"][records["stream"] == stream])
    has_task = rows["task"] >= 0
    return Outcome(hit & has_task, ~has_task * np.uint16(NO_TASK))


@np.errstate(all="ignore")
def evaluate(rule: Rule, columns: Columns) -> Outcome:
    """Any condition but operator overflow, which needs more than the rows."""
    condition = rule.condition
    if condition.family == "finiteness":
        hit = columns.flags & condition.flags != 0
        hidden = table.FINITENESS_UNKNOWN | (table.INF_UNKNOWN if condition.flags == table.INF else 0)
        return Outcome(hit, ((columns.flags & hidden != 0) & ~hit) * np.uint16(UNDECIDED))

    obstacles = columns.change_obstacles if condition.needs_previous else columns.obstacles
    clear = obstacles == 0
    readings = []
    if condition.family == "unchanged":
        close = columns.close[rule.tolerance]
        hit, undecided = close == 1, np.isnan(close)
    else:
        hit, undecided = np.zeros((2, len(clear)), np.bool_)
        readings = [_read(limit, rule, columns, clear, undecided) for limit in rule.limits]
        for reading in filter(None, readings):
            hit |= reading.crossed
    return Outcome(hit & clear, obstacles | (undecided & clear & ~hit) * np.uint16(UNDECIDED), tuple(readings))


def _read(limit: Limit, rule: Rule, columns: Columns, clear: Mask, undecided: Mask) -> Reading | None:
    """Compare with one limit, and mark in `undecided` the rows that may lie on either side of it."""
    if limit.statistic is None:
        return None
    values = columns.value(limit.statistic, rule)
    compare = _OPERATORS.get(limit.operator)
    if compare is None:
        return Reading(values, np.zeros_like(clear))
    crossed = compare(values, limit.value)
    unknown = np.isnan(values) & clear
    if unknown.any():
        low, high = columns.bounds(limit.statistic, rule)
        nearest, farthest = (low, high) if limit.operator in ("gt", "ge") else (high, low)
        surely = compare(nearest, limit.value)
        crossed |= unknown & surely
        undecided |= unknown & ~surely & (compare(farthest, limit.value) | np.isnan(farthest))
        values = np.where(unknown & (low == high), low, values)
    return Reading(values, crossed)
