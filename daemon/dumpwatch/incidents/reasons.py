"""The likely reason for a non-finite value, where an operator's inputs show one."""

import math
from collections.abc import Sequence

from dumpwatch.graph.operators import SOFTMAX, plain, traits
from dumpwatch.model import Observation, Statistics

_LARGEST = {"float16": 65504.0, "bfloat16": 3.39e38, "float32": 3.40e38, "float64": 1.79e308}
_LOGARITHMS = ("log", "log2", "log10", "xlogy", "kldiv", "logit")
_DIVISIONS = ("div", "realdiv", "truediv", "itruediv", "divide", "floordiv", "addcdiv")
_INVERSES = ("reciprocal", "inv", "rtruediv", "rdiv")
_NORMS = ("norm", "vectornorm", "lpnorm", "std", "normalize", "cdist", "pairwisedistance")
_HUGE = 1e12


def _magnitude(values: Statistics) -> float:
    return max(abs(values.min or 0), abs(values.max or 0))


def _has_zero(values: Statistics) -> bool:
    return bool(values.zero) or values.min == 0 or values.max == 0


def of_domain(op_type: str, backward: bool, inputs: Sequence[Statistics]) -> str | None:
    """An input at which the function has no finite value or slope. No loss scale can mend that."""
    name = plain(op_type).removesuffix("grad")
    if not inputs:
        return None
    first, least = inputs[0], inputs[0].min
    negative = least is not None and least < 0
    if backward and name in ("sqrt", "rsqrt", "pow", *_LOGARITHMS, *_NORMS) and _has_zero(first):
        what = "a square root" if "sqrt" in name else op_type
        return f"An input is exactly 0, where {what} has no finite slope; add a small epsilon."
    if name in _LOGARITHMS and negative:
        return f"A logarithm got a negative input ({least:.4g})."
    if name in _LOGARITHMS and _has_zero(first):
        return "A logarithm got an input of 0; clamp it, or add a small epsilon."
    if name == "log1p" and least is not None and least <= -1:
        return f"A logarithm of 1 + x got x = {least:.4g}."
    if name in ("sqrt", "rsqrt") and negative:
        return f"A square root got a negative input ({least:.4g})."
    if name in ("acos", "asin", "atanh", "arccos", "arcsin", "arctanh") and _magnitude(first) >= 1:
        return f"{op_type} got an input of magnitude {_magnitude(first):.6g}, at or beyond its limit of 1."
    divisor = inputs[-1] if name in _DIVISIONS and len(inputs) > 1 else first if name in (*_INVERSES, "rsqrt") else None
    if divisor and _has_zero(divisor):
        return "It divided by zero; add a small epsilon to the divisor."
    return None


def likely(result: Observation, op_type: str, backward: bool, inputs: Sequence[Statistics]) -> str | None:
    name, made = plain(op_type), result.statistics
    masked = any(values.non_finite == ("-inf",) for values in inputs)
    if masked and "nan" in made.non_finite and not backward:
        if traits(op_type) & SOFTMAX:
            return "Every position of a row is masked with minus infinity, so the softmax has nothing to choose from."
        return "Minus infinity, as from a mask, met zero or another infinity; look for a row that is wholly masked."
    if masked and not backward and "+inf" in made.non_finite and ("loss" in name or traits(op_type) & SOFTMAX):
        return "A target points at a position that is masked with minus infinity."
    if reason := of_domain(op_type, backward, inputs):
        return reason
    largest = max(map(_magnitude, inputs), default=0.0)
    limit = _LARGEST.get(made.dtype, math.inf)
    if name in ("exp", "expm1", "sinh", "cosh") and inputs and (inputs[0].max or 0) > math.log(limit):
        return f"exp overflows {made.dtype} above {math.log(limit):.1f}, and its input reached {inputs[0].max:.4g}."
    if name == "pow" and inputs and (inputs[0].min or 0) < 0 and "nan" in made.non_finite:
        return f"A negative number ({inputs[0].min:.4g}) was raised to a fractional power."
    if made.dtype == "float16" and made.non_finite != ("nan",):
        seen = f"; its inputs reached {largest:.4g}" if largest else ""
        return f"A value is beyond float16, whose largest is 65504{seen}."
    if largest >= _HUGE:
        return (
            f"Its inputs had already grown to {largest:.3g} and the result is beyond {made.dtype}; "
            "training was diverging, as with too high a learning rate."
        )
    return None
