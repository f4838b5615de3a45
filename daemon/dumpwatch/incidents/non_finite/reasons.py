"""The likely reason for a non-finite value, where an operator's inputs show one."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from dumpwatch.graph.operators import SOFTMAX, plain, traits
from dumpwatch.model import Statistics
from dumpwatch.stats.dtypes import LARGEST

_LOGARITHMS = ("log", "log2", "log10", "logit")
_DIVISIONS = ("div", "realdiv", "truediv", "itruediv", "divide", "floordiv", "addcdiv")
_INVERSES = ("reciprocal", "inv", "rtruediv", "rdiv", "rsqrt")
_NORMS = ("norm", "vectornorm", "lpnorm", "std", "normalize", "cdist", "pairwisedistance")
_HUGE = 1e12


class Reason(NamedTuple):
    clause: str
    """Follows "Log produced NaN"."""
    advice: str


def _magnitude(values: Statistics) -> float:
    return max(abs(values.min or 0), abs(values.max or 0))


def _has_zero(values: Statistics) -> bool:
    return bool(values.zero) or values.min == 0 or values.max == 0


def of_domain(op_type: str, backward: bool, inputs: Sequence[Statistics]) -> Reason | None:
    """An input at which the function has no finite value or slope. No loss scale can mend that."""
    name = plain(op_type).removesuffix("grad")
    if not inputs:
        return None
    first, least = inputs[0], inputs[0].min
    if name in (*_LOGARITHMS, "sqrt", "rsqrt") and least is not None and least < 0:
        what = "square root" if "sqrt" in name else "logarithm"
        return Reason(f"from a negative input ({least:.4g})", f"A negative number has no {what}; check or clamp it.")
    if backward and name in ("sqrt", "rsqrt", "pow", *_LOGARITHMS, *_NORMS) and _has_zero(first):
        what = "A square root" if "sqrt" in name else "This function"
        return Reason("at an input of zero", f"{what} has no finite slope at 0; add a small epsilon.")
    if name in _LOGARITHMS and _has_zero(first):
        return Reason("from an input of zero", "The logarithm of 0 is minus infinity; add a small epsilon.")
    if name == "log1p" and least is not None and least <= -1:
        return Reason(f"from an input of {least:.4g}", "The logarithm of 1 + x needs x above -1.")
    if name in ("acos", "asin", "atanh", "arccos", "arcsin", "arctanh") and _magnitude(first) >= 1:
        return Reason(f"from an input of magnitude {_magnitude(first):.8g}", "Clamp it to just inside -1 and 1.")
    divides = name in _DIVISIONS and len(inputs) > 1
    if (divides and _has_zero(inputs[-1])) or (name in _INVERSES and _has_zero(first)):
        return Reason("by dividing by zero", "The divisor holds a 0; add a small epsilon to it.")
    return None


def likely(made: Statistics, op_type: str, backward: bool, inputs: Sequence[Statistics]) -> Reason | None:
    name = plain(op_type)
    masked = not backward and any(values.non_finite == ("-inf",) for values in inputs)
    if masked and "nan" in made.non_finite:
        if traits(op_type) & SOFTMAX:
            advice = "Every position of a row is masked, so the softmax has nothing to choose from."
        else:
            advice = "A mask met zero or another infinity; look for a row that is wholly masked."
        return Reason("from a mask's minus infinity", advice)
    if masked and "+inf" in made.non_finite and ("loss" in name or traits(op_type) & SOFTMAX):
        return Reason("from a mask's minus infinity", "A target points at a position that is masked.")
    if reason := of_domain(op_type, backward, inputs):
        return reason
    largest = max(map(_magnitude, inputs), default=0.0)
    limit = math.log(LARGEST.get(made.dtype, math.inf))
    if name in ("exp", "expm1", "sinh", "cosh") and inputs and (inputs[0].max or 0) > limit:
        return Reason(f"from an input of {inputs[0].max:.4g}", f"exp overflows {made.dtype} above {limit:.1f}.")
    if name == "pow" and inputs and (inputs[0].min or 0) < 0 and "nan" in made.non_finite:
        return Reason(f"from a negative input ({inputs[0].min:.4g})", "A negative number has no fractional power.")
    if made.dtype == "float16" and made.non_finite != ("nan",):
        seen = f", and the inputs reached {largest:.4g}" if largest else ""
        return Reason("by overflowing float16", f"The largest float16 is 65504{seen}.")
    if largest >= _HUGE:
        return Reason(
            f"from inputs as large as {largest:.3g}",
            f"The result overflows {made.dtype}. Values had grown huge before, as when the learning rate is too high.",
        )
    return None
