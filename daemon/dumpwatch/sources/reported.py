"""What a producer's own statistics prove, in the terms of the table. What they do not prove stays unknown."""

import math
from collections.abc import Mapping
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from dumpwatch import table
from dumpwatch.errors import UnreadableError
from dumpwatch.model import Layout
from dumpwatch.table import Catalog, Rows

MOMENTS = ("max", "min", "mean", "l2")
MAX_DIMENSIONS = 64

_ALIASES = {
    "float": "float32",
    "half": "float16",
    "double": "float64",
    "bf16": "bfloat16",
    "bool_": "bool",
    "": "unknown",
}


@lru_cache(maxsize=256)
def _dtype_name(spelt: str) -> str:
    name = spelt.strip().lower().rpartition(".")[2].removeprefix("dt_")
    return _ALIASES.get(name, name)


def layout_id(catalog: Catalog, dtype: str, shape: tuple[int, ...]) -> int:
    """The number of a layout whose type is spelt like `torch.float32`, `Float32` or `DT_FLOAT`."""
    if len(shape) > MAX_DIMENSIONS or not all(type(length) is int and abs(length) < 2**63 for length in shape):
        raise UnreadableError(f"a shape is not a list of at most {MAX_DIMENSIONS} whole numbers")
    return catalog.layouts.id(Layout(_dtype_name(dtype), shape))


def count_of(shape: tuple[int, ...]) -> float:
    count = math.prod(shape)
    return count if min(shape, default=0) >= 0 and count < 2**63 else math.nan


def interpret(rows: Rows, said_nan: Mapping[str, NDArray[np.bool_]], catalog: Catalog) -> None:
    """Set the flags of rows that hold `layout` and the producer's numbers, and drop the numbers that mislead.

    NaN in a row means that the producer gave no number, except where `said_nan`, by moment, is true.
    """
    ids, which = np.unique(rows["layout"], return_inverse=True)
    layouts = [catalog.layouts[index] for index in ids.tolist()]
    counts = np.array([count_of(layout.shape) if layout != catalog.layouts[0] else np.nan for layout in layouts])[which]
    count = rows["count"] = np.where(np.isnan(rows["count"]), counts, rows["count"])
    whole = np.array([layout.dtype.startswith(("int", "uint", "bool")) for layout in layouts], bool)[which]
    safe = whole | (count == 0)
    high, low, mean, l2 = (rows[name].copy() for name in MOMENTS)

    # Sums can overflow on finite elements, so they only ever prove finiteness. Overflows of both signs make a NaN
    # mean, which therefore counts only where nothing else speaks. A sum of squares is never NaN by overflow.
    summed = np.isfinite(mean) | np.isfinite(l2)
    spoken = ~(np.isnan(high) & np.isnan(low) & np.isnan(l2))
    nan = said_nan["max"] | said_nan["min"] | said_nan["l2"] | (said_nan["mean"] & ~spoken)
    signs = (
        ("nan", table.NAN, nan, spoken | ~np.isnan(mean)),
        ("pos_inf", table.POS_INF, (high == np.inf) | (low == np.inf), (high < np.inf) | summed),
        ("neg_inf", table.NEG_INF, (low == -np.inf) | (high == -np.inf), (low > -np.inf) | summed),
    )
    flags = np.full(len(rows), table.REPORTED)
    unknown = {}
    for name, bit, shown, excluded in signs:
        # Counts outrank moments: MindSpore 2.0 takes its moments over the finite elements alone.
        counted = ~np.isnan(rows[name])
        present = np.where(counted, rows[name] > 0, shown & ~safe)
        absent = ~present & (counted | safe | (excluded & ~nan))
        rows[name][absent] = 0
        flags[present] |= bit
        unknown[name] = ~present & ~absent
    hidden = unknown["pos_inf"] | unknown["neg_inf"]
    flags[hidden & (flags & table.NAN != 0)] |= table.INF_UNKNOWN
    flags[(hidden | unknown["nan"]) & (flags & table.NON_FINITE == 0)] |= table.FINITENESS_UNKNOWN
    rows["flags"] |= flags.astype(np.uint16)

    # Today's MindSpore counts infinities among the values below and above zero; 2.0's counts add up without them.
    apart = sum(rows[name] for name in table.COUNTS[1:]) == count
    rows["negative"] -= np.where(apart, 0, rows["neg_inf"])
    rows["positive"] -= np.where(apart, 0, rows["pos_inf"])

    # The statistics of complex tensors are those of their magnitudes.
    useless = (count == 0) | np.array([layout.dtype.startswith("complex") for layout in layouts], bool)[which]
    for name, values in zip(MOMENTS, (high, low, mean, np.abs(l2)), strict=True):  # a scalar's norm has its sign
        rows[name] = np.where(np.isfinite(values) & ~useless, values, np.nan)
