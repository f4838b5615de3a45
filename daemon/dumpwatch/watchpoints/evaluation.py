"""Applies a rule to whole columns. The daemon, `check` and `dbg_services` all decide here."""

from collections.abc import Iterable

import numpy as np
from msgspec import Struct, structs

from dumpwatch import table
from dumpwatch.dumps.jobs import Ask
from dumpwatch.table import Rows
from dumpwatch.watchpoints.columns import NO_TASK, UNDECIDED, Columns, Floats, Mask, Obstacles
from dumpwatch.watchpoints.conditions import Limit, Rule

NOTHING = Ask()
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


def extend(asks: dict[int, Ask], keys: Iterable[int], rule: Rule) -> None:
    """Add the range or tolerance that `rule` needs to these asks. What they held before keeps its position."""
    extended: dict[Ask, Ask] = {}
    for key in keys:
        ask = asks.get(key, NOTHING)
        asks[key] = extended.get(ask) or extended.setdefault(ask, _extended(ask, rule))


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
