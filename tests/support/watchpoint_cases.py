"""Generated tensors and watchpoints.

Elements are small multiples of a quarter, so sums are exact in any order, and limits on extremes and
percentages can meet a statistic exactly. Limits on the other statistics are values that none can take.
"""

import math

import numpy as np
from hypothesis import strategies as st

from tests.support.watchpoint_model import COMPARISONS

_QUARTERS = st.integers(-8, 8).map(lambda number: number / 4)
_BETWEEN = _QUARTERS.map(lambda number: number + math.pi / 100)
_PERCENT = st.sampled_from([0.0, 25.0, 50.0, 100.0])


@st.composite
def tensors(draw):
    dtype = draw(st.sampled_from(["float32", "float32", "float16", "float64", "int32"]))
    size = draw(st.sampled_from([4, 4, 4, 4, 1, 6]))
    values = draw(st.lists(_QUARTERS, min_size=size, max_size=size) | st.sampled_from([[0.0] * size, [1.0] * size]))
    array = np.array(values).astype(dtype)
    if dtype != "int32":
        array[-1] = draw(st.sampled_from([array[-1]] * 9 + [math.nan, math.inf, -math.inf]))
    return array


def _limit(name):
    if "percentage" in name:
        return _PERCENT
    limits = _BETWEEN if "mean" in name or name.startswith(("sd", "max_min")) else _QUARTERS
    return limits.map(abs) if name.startswith(("abs", "sd", "max_min")) else limits


def _some(*names):
    return st.fixed_dictionaries({}, optional={name: _limit(name) for name in names}).filter(bool)


def _change(operator):
    ratio = f"abs_mean_update_ratio_{operator}"
    return st.fixed_dictionaries({ratio: _limit(ratio)}, optional={"epsilon": st.just(0.5)})


@st.composite
def _range(draw):
    start, end = sorted([draw(_QUARTERS), draw(_QUARTERS)])
    bounds = [("range_start_inclusive", start), ("range_end_inclusive", end)]
    limits = draw(_some("range_percentage_lt", "range_percentage_gt"))
    spread = draw(st.just({}) | _some("max_min_lt", "max_min_gt"))
    return dict(draw(st.sampled_from([bounds, bounds, bounds[:1], bounds[1:]]))) | limits | spread


PARAMETERS = {
    **dict.fromkeys(["has_nan", "has_inf", "non_finite"], st.just({})),
    **{name: _some(name) for name in COMPARISONS},
    "too_large": _some("abs_mean_gt", "max_gt", "min_gt", "mean_gt"),
    "too_small": _some("abs_mean_lt", "max_lt", "min_lt", "mean_lt"),
    "all_zero": _some("zero_percentage_ge"),
    "change_too_large": _change("gt"),
    "change_too_small": _change("lt"),
    "not_changed": st.fixed_dictionaries({}, optional=dict.fromkeys(["rtol", "atol"], _QUARTERS.map(abs))),
    "range": _range(),
}
EVERY_CONDITION = st.fixed_dictionaries(PARAMETERS)
"""Parameters by condition."""
