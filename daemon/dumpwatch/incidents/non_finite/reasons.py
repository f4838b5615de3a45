"""Why an operator made a non-finite value, where its inputs show it, and what to do. The first rule to answer wins."""

import math
from typing import NamedTuple

from dumpwatch import table
from dumpwatch.graph.operators import LOSS, SOFTMAX, plain
from dumpwatch.incidents.non_finite.trace import Root, Trace
from dumpwatch.model import Statistics
from dumpwatch.roles import BACKWARD, DERIVATIVE, HOLDS_STATE, IN_OPTIMIZER, UPDATE
from dumpwatch.stats.dtypes import LARGEST

_LOGARITHMS = ("log", "log2", "log10", "logit")
_DIVISIONS = ("div", "divs", "realdiv", "truediv", "itruediv", "divide", "floordiv", "addcdiv")
_INVERSES = ("reciprocal", "inv", "rtruediv", "rdiv", "rsqrt")
_NORMS = ("norm", "vectornorm", "foreachnorm", "lpnorm", "normalize", "cdist", "pairwisedistance")
_DEVIATIONS = ("std", "var", "stdmean", "varmean", "reducestd")
_AVERAGES = ("mean", "reducemean", "nanmean", "median", *_DEVIATIONS)
_HUGE = 1e12
_MODEST = 16
"""No usual power of an input below this overflows, even in float16."""

EPSILON_IN_FLOAT16 = (
    "In float16 an epsilon such as Adam's 1e-8 rounds to 0, as does the square of a small gradient, so the update "
    "divides by zero."
)
WIDER_WEIGHTS = "Keep the weights and the optimizer in float32, with mixed precision, or raise its epsilon to 1e-4."


class Reason(NamedTuple):
    clause: str = ""
    """Follows "Log produced NaN"."""
    why: str = ""
    advice: str = ""
    at_any_scale: bool = False
    """The function has no finite value or slope there, which no loss scale can mend."""


class Call:
    """The call that made a value. For a backward call, the inputs are those of its forward call if it omits them."""

    def __init__(self, trace: Trace, root: Root) -> None:
        self.trace, self.root = trace, root
        self.name = plain(trace.tensor(root.named).op_type).removesuffix("grad")
        self.traits, self.marks = int(trace.traits[root.named]), int(trace.marks[root.named] | trace.marks[root.row])
        self.backward = bool(self.marks & DERIVATIVE)
        self.in_optimizer = bool(self.marks & (UPDATE | IN_OPTIMIZER))
        self.saved = [row for row in trace.rows_named(trace.forward_call(root.named)) if not trace.output[row]]
        self.rows = self.saved or trace.inputs(root.named)
        self.made = self.statistics(root.row)
        self.given = [self.statistics(row) for row in self.rows]
        self.inputs = [values for values in self.given if "float" in values.dtype]
        self.largest = max(map(_magnitude, self.inputs), default=0.0)

    def statistics(self, row: int) -> Statistics:
        return table.statistics(self.trace.rows[row], self.trace.layout(row))

    @property
    def divisor(self) -> Statistics | None:
        if self.name in _INVERSES:
            return next(iter(self.given), None)
        operands = self.given[: 3 if self.name == "addcdiv" else 2]
        return operands[-1] if self.name in _DIVISIONS and len(operands) > 1 else None

    @property
    def is_empty_mean(self) -> bool:
        """Whether it is a division of 0 by 0. A divisor that is no tensor shows only in the result."""
        zeros = self.given and all(values.min == values.max == 0 for values in self.given[:2])
        return bool(self.name in _DIVISIONS and zeros and "nan" in self.made.non_finite and not self.backward)


def _magnitude(values: Statistics) -> float:
    return max(abs(values.min or 0), abs(values.max or 0))


def _has_zero(values: Statistics) -> bool:
    return bool(values.zero) or values.min == 0 or values.max == 0


def _only_label(call: Call, row: int) -> float | None:
    """If a row's call is a loss over classes, and all its labels are the same: that label."""
    if not call.trace.traits[row] & LOSS or "ctc" in plain(call.trace.tensor(row).op_type):
        return None
    given = map(call.statistics, call.trace.inputs(row))
    labels = next((values for values in given if "int" in values.dtype), None)
    return labels.min if labels and labels.min == labels.max else None


def row_is_wholly_masked(call: Call) -> Reason | None:
    """A softmax over nothing but minus infinity is 0/0, also where it is written out."""
    if call.backward or "nan" not in call.made.non_finite or not any(v.non_finite == ("-inf",) for v in call.inputs):
        return None
    clause = "from a mask's minus infinity"
    if call.traits & SOFTMAX:
        why = "Every position of a row is masked, so the softmax has nothing to choose from."
        return Reason(clause, why, "Leave one position of every row unmasked, or drop the empty sequences.")
    why = "A mask met zero or another infinity, as it does where a row is masked wholly."
    return Reason(clause, why, "Select the unmasked positions before this call, or mask with a large finite number.")


def target_is_masked(call: Call) -> Reason | None:
    """The logarithm of a masked position's probability is minus infinity."""
    masked = not call.backward and any(values.non_finite == ("-inf",) for values in call.inputs)
    if not (masked and "+inf" in call.made.non_finite and call.traits & (LOSS | SOFTMAX)):
        return None
    why = "A target gives weight to a position that is masked."
    return Reason("from a mask's minus infinity", why, "Make the mask and the targets agree, label smoothing included.")


def all_labels_are_ignored(call: Call) -> Reason | None:
    """A loss over classes averages over the labels that count, by itself or in a division that follows it."""
    loss = call.trace.producer(call.rows[0]) if call.is_empty_mean else call.root.named
    label = None if loss is None or "nan" not in call.made.non_finite else _only_label(call, loss)
    if label is None or call.backward or any(values.non_finite for values in call.inputs):
        return None
    return Reason(
        "because every label is ignored",
        f"Every label of the batch is {label:g}, which the loss ignores, so its mean over the others is 0/0.",
        "Find out why this batch has no label left, as after truncation, and drop or skip such batches.",
    )


def mean_of_nothing(call: Call) -> Reason | None:
    """An average of no elements is 0/0."""
    advice = "Skip this term when nothing is selected, or divide its sum by a count that is at least 1."
    if (call.name in _AVERAGES or call.traits & LOSS) and call.inputs and call.inputs[0].count == 0:
        return Reason("from an empty tensor", "Its input has no elements, and the mean of nothing is 0/0.", advice)
    if call.is_empty_mean and call.made.count == 1:
        why = "Both the sum and what it is divided by are 0, as in a mean over an empty selection."
        return Reason("by dividing zero by zero", why, advice)
    return None


def deviation_of_one_value(call: Call) -> Reason | None:
    """The unbiased estimate divides by one less than the number of values."""
    if call.name not in _DEVIATIONS or call.backward or not call.inputs or call.inputs[0].count != call.made.count:
        return None
    why = "It is taken over a single value, and the unbiased deviation of one value is 0/0."
    return Reason("from a single value", why, "Skip it when there is only one value, or use the biased estimate.")


def ctc_has_no_alignment(call: Call) -> Reason | None:
    """With finite probabilities, only a target that cannot be aligned has an infinite loss."""
    if "ctc" not in call.name or call.backward or call.made.non_finite != ("+inf",):
        return None
    return Reason(
        "for a target that has no alignment",
        "A target is too long for its input: CTC needs a frame for each label, and one more between repeated labels.",
        "Drop the samples whose input length is too short for their target, or set zero_infinity.",
    )


def optimizer_moment_overflowed(call: Call) -> Reason | None:
    """An optimizer that squares gradients overflows long before they do."""
    if not call.trace.marks[call.root.row] & HOLDS_STATE or call.made.non_finite != ("+inf",):
        return None
    why = f"A moment of the gradients overflows {call.made.dtype}. Dividing by it makes those elements' updates 0."
    return Reason("from finite gradients", why, "Clip the gradients, and keep the optimizer's state in float32.")


def optimizer_divided_by_zero(call: Call) -> Reason | None:
    """The optimizer's epsilon is there to prevent this, so it is 0 or has been rounded to 0."""
    divisor = call.divisor
    fused = any(name in call.name for name in ("adam", "adagrad", "rmsprop")) and "nan" in call.made.non_finite
    if not call.in_optimizer or not ((divisor and _has_zero(divisor)) or (fused and call.made.dtype == "float16")):
        return None
    if call.made.dtype == "float16":
        return Reason("from finite gradients", EPSILON_IN_FLOAT16, WIDER_WEIGHTS)
    why = "The update divides by zero where the gradient has been 0, so its epsilon has no effect."
    return Reason("from finite gradients", why, "Set the optimizer's epsilon to a value above 0.")


def optimizer_failed_otherwise(call: Call) -> Reason | None:
    """Its tensors were finite, which leaves their size and its own settings."""
    if not call.in_optimizer:
        return None
    why = f"Its inputs reached {call.largest:.3g}." if call.largest >= _HUGE else ""
    return Reason("from finite gradients", why, "Check the learning rate and the optimizer's other settings.")


def input_is_negative(call: Call) -> Reason | None:
    """Logarithms, roots and fractional powers have no real value below 0."""
    least = call.inputs[0].min if call.inputs else None
    nouns = {"sqrt": "square root", "rsqrt": "square root", "pow": "fractional power"}
    noun = "logarithm" if call.name in _LOGARITHMS else nouns.get(call.name)
    if not noun or least is None or least >= 0 or "nan" not in call.made.non_finite:
        return None
    advice = "Find out why its input is negative, or clamp it."
    return Reason(f"from a negative input ({least:.4g})", f"A negative number has no {noun}.", advice, True)


def slope_at_zero(call: Call) -> Reason | None:
    """These functions are finite at 0, or guarded there, and their slopes are not. A square's slope just overflows."""
    steep = call.name in ("sqrt", "rsqrt", *_LOGARITHMS) or (
        call.name in ("pow", *_NORMS) and not (call.made.dtype == "float16" and call.trace.graph.is_scaled())
    )
    if not (call.backward and steep and call.inputs and _has_zero(call.inputs[0])):
        return None
    what = "A square root" if "sqrt" in call.name else "A power below 1" if call.name == "pow" else "This function"
    advice = "Keep its input away from 0: clamp it, or add a small epsilon to it."
    return Reason("at an input of zero", f"{what} has no finite slope at 0.", advice, True)


def input_is_outside_the_domain(call: Call) -> Reason | None:
    """Each of these functions is finite only on a part of the line."""
    if not call.inputs:
        return None
    first, name = call.inputs[0], call.name
    if name in _LOGARITHMS and _has_zero(first):
        advice = "Clamp its input above 0, or compute in logarithms from the start, as log_softmax does."
        return Reason("from an input of zero", "The logarithm of 0 is minus infinity.", advice, True)
    if name == "pow" and _has_zero(first) and call.largest < _MODEST and call.made.non_finite == ("+inf",):
        return Reason("from an input of zero", "A negative power of 0 is infinite.", "Clamp its input above 0.", True)
    if name == "log1p" and first.min is not None and first.min <= -1:
        why = "The logarithm of 1 + x needs x above -1."
        return Reason(f"from an input of {first.min:.4g}", why, "Clamp its input to just above -1.", True)
    if name in ("acos", "asin", "atanh", "arccos", "arcsin", "arctanh") and _magnitude(first) >= 1:
        clause = f"from an input of magnitude {_magnitude(first):.8g}"
        why = "Its value and slope are both finite only between -1 and 1."
        return Reason(clause, why, "Clamp its input to just inside -1 and 1.", True)
    return None


def divisor_is_zero(call: Call) -> Reason | None:
    """The statistics show a 0 in the divisor."""
    if not (divisor := call.divisor) or not _has_zero(divisor):
        return None
    advice = "Handle the case of a zero divisor before dividing, as by clamping it."
    return Reason("by dividing by zero", "The divisor holds a 0.", advice, True)


def exponential_overflowed(call: Call) -> Reason | None:
    """It overflows at modest inputs."""
    most, limit = (call.inputs[0].max or 0) if call.inputs else 0, math.log(LARGEST.get(call.made.dtype, math.inf))
    if call.name not in ("exp", "expm1", "sinh", "cosh") or most <= limit:
        return None
    why = f"{call.name} overflows {call.made.dtype} above {limit:.1f}."
    return Reason(f"from an input of {most:.4g}", why, "Clamp its input, or subtract the largest value first.")


def norm_of_the_gradients_overflowed(call: Call) -> Reason | None:
    """The gradients are finite, and the sum of their squares is not."""
    if (
        call.name not in _NORMS
        or call.marks & (BACKWARD | DERIVATIVE) != BACKWARD
        or "+inf" not in call.made.non_finite
    ):
        return None
    return Reason(
        f"by overflowing {call.made.dtype}",
        f"Its inputs reach only {call.largest:.3g}, but their norm is infinite. Clipping by it zeroes every gradient.",
        "Take the norm in a wider type, and find out why the gradients are so large.",
    )


def float16_overflowed(call: Call) -> Reason | None:
    """Its range is so small that ordinary values leave it."""
    # A call that casts its own inputs may have made NaN of the infinities by the time that it returns.
    if call.made.dtype != "float16" or (call.made.non_finite == ("nan",) and call.largest <= LARGEST["float16"]):
        return None
    # A backward call also takes a gradient, which is not among these inputs.
    seen = f", and the inputs reached {call.largest:.4g}" if call.largest and not call.saved else ""
    advice = "Compute this part in float32 or bfloat16, or make its inputs smaller."
    return Reason("by overflowing float16", f"The largest float16 is 65504{seen}.", advice)


def inputs_are_huge(call: Call) -> Reason | None:
    """The fault is whatever made them so."""
    if call.largest < _HUGE:
        return None
    return Reason(
        f"from inputs as large as {call.largest:.3g}",
        f"The result overflows {call.made.dtype}, because the values had grown huge before.",
        "See in the history of its inputs when they began to grow; if the weights did, lower the learning rate.",
    )


def attention_had_a_mask(call: Call) -> Reason | None:
    """A mask of truth values becomes minus infinity only inside the call."""
    if call.backward or not call.traits & SOFTMAX or not any(values.dtype == "bool" for values in call.given):
        return None
    why = "It was given a mask. If that hides every position of a row, the softmax inside has nothing to choose from."
    return Reason("from finite inputs", why, "Look for an empty sequence, or a row that the masks hide wholly.")


def no_reason_shows(call: Call) -> Reason:
    """Statistics do not show every cause, such as a 0 between positive and negative values."""
    finite = call.inputs and not any(values.non_finite for values in call.inputs)
    return Reason("from finite inputs" if finite else "", "", "Look at this call's inputs in that step.")


REASON_RULES = (
    row_is_wholly_masked,
    target_is_masked,
    all_labels_are_ignored,
    mean_of_nothing,
    deviation_of_one_value,
    ctc_has_no_alignment,
    optimizer_moment_overflowed,
    optimizer_divided_by_zero,
    optimizer_failed_otherwise,
    input_is_negative,
    slope_at_zero,
    input_is_outside_the_domain,
    divisor_is_zero,
    exponential_overflowed,
    norm_of_the_gradients_overflowed,
    float16_overflowed,
    inputs_are_huge,
    attention_had_a_mask,
    no_reason_shows,
)
