"""Merges the summaries of blocks, and turns the result into a row of the table."""

import math
from typing import Any

from dumpwatch.stats.kernels.machine import inner
from dumpwatch.table import NAN, NEG_INF, POS_INF


@inner
def finite_count(summary: Any) -> Any:
    return summary.count - summary.nan - summary.pos_inf - summary.neg_inf


@inner
def merge(into: Any, other: Any) -> None:
    """`into` may be all zeros. The spreads combine as in Chan, Golub and LeVeque's pairwise algorithm."""
    before, added = finite_count(into), finite_count(other)
    into.count += other.count
    into.nan += other.nan
    into.pos_inf += other.pos_inf
    into.neg_inf += other.neg_inf
    if not added:
        return
    if not before:
        into.low, into.high, into.scale, into.center = other.low, other.high, other.scale, other.center
    into.negative += other.negative
    into.positive += other.positive
    into.low, into.high = min(into.low, other.low), max(into.high, other.high)

    scale = min(into.scale, other.scale)
    a, b, share = scale / into.scale, scale / other.scale, added / (before + added)
    gap = (other.center * scale - into.center * scale) + (other.offset * b - into.offset * a)
    into.scale = scale
    into.total = into.total * a + other.total * b
    into.magnitudes = into.magnitudes * a + other.magnitudes * b
    into.squares = into.squares * a * a + other.squares * b * b
    into.spread = into.spread * a * a + other.spread * b * b + gap * gap * before * share
    into.offset = into.offset * a + gap * share


@inner
def write_row(summary: Any, row: Any) -> None:
    finite = finite_count(summary)
    row["count"], row["nan"] = summary.count, summary.nan
    row["pos_inf"], row["neg_inf"] = summary.pos_inf, summary.neg_inf
    row["negative"], row["positive"] = summary.negative, summary.positive
    row["zero"] = finite - summary.negative - summary.positive
    row["flags"] |= NAN * (summary.nan > 0) | POS_INF * (summary.pos_inf > 0) | NEG_INF * (summary.neg_inf > 0)
    if not finite:
        row["min"] = row["max"] = row["mean"] = row["abs_mean"] = row["sd"] = row["l2"] = math.nan
        return
    low, high = summary.low + 0.0, summary.high + 0.0  # -0.0 becomes 0.0
    row["min"], row["max"] = low, high
    # Rounding must not carry a mean outside the data: that of a constant is the constant.
    row["mean"] = min(max(summary.total / finite / summary.scale, low), high)
    row["abs_mean"] = min(max(summary.magnitudes / finite / summary.scale, low, -high), max(abs(low), abs(high)))
    row["sd"] = math.sqrt(max(summary.spread, 0.0) / max(finite - 1, 1)) / summary.scale
    row["l2"] = math.sqrt(summary.squares) / summary.scale
