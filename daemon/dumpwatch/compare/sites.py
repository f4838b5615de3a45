"""Where a row's call was made, and sentences about how it differs from its partner."""

import math
import re

import numpy as np

from dumpwatch import table
from dumpwatch.compare import precision, wording
from dumpwatch.compare.inspection import Inspection
from dumpwatch.compare.outline import FORWARD, UPDATE
from dumpwatch.compare.precision import HALF, RMS, SINGLE
from dumpwatch.compare.result import What
from dumpwatch.compare.step import Step
from dumpwatch.graph import operators
from dumpwatch.roles import Fact

MAX_ARGUMENTS = 3
MAX_ARGUMENT_LENGTH = 60
MAX_OPTIMIZER_CALLS = 12
GROSS = 0.1
_FRACTION = re.compile(r"-?\d+(\.\d+|(\.\d+)?e-\d+)")
_MOMENTS = ("maximum", "minimum", "mean", "norm")
_OF_UPDATES = {
    Fact.RATE: "The learning rate is",
    Fact.OPTIMIZER_STEPS: "The optimizer's own count of its steps is",
}


def enclosing_result(step: Step, row: int) -> int:
    """The result of the module that the row's call ran inside, where modules are recorded as calls."""
    name, outline = step.graph.enclosing(step.tensor(row), step.folder), step.outline
    results = np.flatnonzero(outline.container & outline.output).tolist()
    return next((each for each in results if step.node(each) == name), -1)


def layer_around(step: Step, row: int) -> int:
    """The same, if the row is an operator's and that module holds no other. People know a model by such layers."""
    around = -1 if step.outline.container[row] else enclosing_result(step, row)
    if around not in step.outline.modules:
        return -1
    inner = f"{step.outline.modules[around][0]}.".lstrip(".")
    others = (paths[0] for each, paths in step.outline.modules.items() if step.node(each) != step.node(around))
    return -1 if any(path.startswith(inner) for path in others) else around


def module_of(step: Step, row: int) -> str | None:
    if forward := step.graph.forward_of(step.tensor(row)):
        results = (each for each in np.flatnonzero(step.outline.output).tolist() if step.node(each) == forward)
        row = next(results, row)
    outline = step.outline
    if outline.container[row]:
        own = (paths for each, paths in outline.modules.items() if outline.call[each] == outline.call[row])
        return next(own, ("",))[0] or None
    if not outline.operator[row] and row in outline.modules:
        return outline.modules[row][0] or None
    around = enclosing_result(step, row)
    if around in step.outline.modules:
        return step.outline.modules[around][0] or None
    return step.graph.enclosing(step.tensor(row), step.folder)


def subject(step: Step, row: int) -> str:
    """`add in layers.1.norm`, or `fc1.Linear`."""
    name = step.graph.display_name(step.tensor(row))
    if not step.outline.operator[row] and step.outline.output[row]:
        return step.graph.full_name(step.tensor(row)) or step.node(row)
    module = None if step.outline.container[row] else module_of(step, row)
    return f"{name} in {module}" if module else name


def weight_subject(step: Step, row: int) -> str:
    if not step.outline.operator[row] and step.outline.output[row]:
        return subject(step, row)
    return step.graph.weight_name(step.tensor(row)) or f"a weight of {subject(step, row)}"


def how_it_differs(seen: Inspection, row: int) -> str:
    ours, theirs = seen.base.outline.layouts[row], seen.other.outline.layouts[seen.partners[row]]
    if not seen.paired[row]:
        return "it has no counterpart"
    if seen.resized[row]:
        return f"its shape is {wording.shape(ours)} in BASE and {wording.shape(theirs)} in OTHER"
    if (signs := (int(seen.ours.signs[row]), int(seen.theirs.signs[row])))[0] != signs[1]:
        held = ["NaN" if each & table.NAN else "infinity" if each else "finite values only" for each in signs]
        return (
            f"it holds {held[0]} in BASE and {held[1] if held[0] != held[1] else 'infinity of another sign'} in OTHER"
        )
    if seen.reordered[row]:
        return (
            f"its statistics agree, but its elements differ by {wording.share(seen.apart(row))}, as if in another order"
        )
    if seen.strays[row] and seen.stored[row] and not seen.differs[row]:
        return "a few of its elements differ"
    a, b = seen.ours.moments[row].copy(), seen.theirs.moments[row].copy()
    apart = np.nan_to_num(np.abs(a - b) * (1, 1, 1, precision.AVERAGING))
    a[RMS], b[RMS] = (each[RMS] * math.sqrt(seen.ours.sizes[row]) for each in (a, b))
    which = int(apart.argmax())
    if seen.knows_elements(row) and not apart.max():
        return f"its elements differ by {wording.share(seen.apart(row))}"
    name = "it" if seen.ours.sizes[row] == 1 else f"its {_MOMENTS[which]}"
    which = which if seen.ours.sizes[row] != 1 or np.isnan(a[0]) else 0
    return f"{name} is {wording.against(a[which], b[which])}"


def other_arguments(seen: Inspection, row: int, fractions_only: bool = False) -> str:
    partner = int(seen.partners[row])
    if partner < 0 or not seen.matching.kin[row]:
        return ""
    ours, theirs = (
        step.graph.arguments(step.tensor(at), step.folder) for step, at in ((seen.base, row), (seen.other, partner))
    )
    # Two frameworks number and name their arguments differently, so only those that both give are compared.
    names = [name for name in ours if name in theirs and not _are_equal(ours[name], theirs[name])]
    if fractions_only:
        names = [name for name in names if _FRACTION.fullmatch(ours[name]) and _FRACTION.fullmatch(theirs[name])]
    elif not names:
        lone, other_lone = _fractions_only_in(ours, theirs), _fractions_only_in(theirs, ours)
        if len(lone) == len(other_lone) == 1:
            return f" BASE gives it {lone[0]}, and OTHER {other_lone[0]}."
    return "".join(
        (
            f" Its argument {name} is {ours[name][:MAX_ARGUMENT_LENGTH]} in BASE and"
            f" {theirs[name][:MAX_ARGUMENT_LENGTH]} in OTHER."
        )
        for name in names[:MAX_ARGUMENTS]
    )


def _fractions_only_in(own: dict[str, str], others: dict[str, str]) -> list[str]:
    return [
        value if name.isdecimal() else f"{name}={value}"
        for name, value in own.items()
        if _FRACTION.fullmatch(value)
        and float(value) % 1
        and not any(_are_equal(value, each) for each in others.values())
    ]


def _are_equal(ours: str, theirs: str) -> bool:
    try:
        return math.isclose(float(ours), float(theirs), rel_tol=4 * SINGLE)
    except ValueError:
        return ours == theirs


def other_types(seen: Inspection, row: int) -> str:
    ours, theirs = seen.base.outline.layouts[row].dtype, seen.other.outline.layouts[seen.partners[row]].dtype
    return "" if ours == theirs or not seen.paired[row] else f" Its type is {ours} in BASE and {theirs} in OTHER."


def why_products_differ(seen: Inspection, row: int) -> str:
    """Two causes that neither the types nor the statistics of the factors show."""
    outline = seen.base.outline
    if not outline.traits[row] & operators.MIXES:
        return ""
    if seen.unit == SINGLE and HALF / 30 < seen.gaps[row] < 2 * HALF:
        return " That is as much as TF32 or HF32 would make; see whether one of the runs multiplies in it."
    if (
        GROSS < seen.gaps[row] < math.inf
        and not seen.knows_elements(row)
        and "conv" not in outline.families[outline.call[row]]
    ):
        return " Statistics do not show the order of elements, so an input may be transposed or permuted."
    return ""


def like_a_loss_scale(seen: Inspection, row: int) -> str:
    for name, step, values in (("BASE", seen.base, seen.ours), ("OTHER", seen.other, seen.theirs)):
        if values.signs[row] and step.graph.is_scaled():
            return f" {name} scales its loss, and a scaler skips the update when a gradient overflows."
    return ""


def only_in_one(seen: Inspection, ours: int, theirs: int) -> str:
    made = [subject(step, row) for step, row in ((seen.base, ours), (seen.other, theirs)) if row >= 0]
    if len(made) == 2:
        return f" BASE computes it with {made[0]}, and OTHER with {made[1]}."
    return f" On the way to it, only {'BASE' if ours >= 0 else 'OTHER'} calls {made[0]}." if made else ""


def why_gradients_differ(seen: Inspection) -> str:
    carried = seen.base.fact(Fact.CARRIED_GRADIENT), seen.other.fact(Fact.CARRIED_GRADIENT)
    if carried[0] is not None and carried[1] is not None and bool(carried[0]) != bool(carried[1]):
        return f" {'BASE' if carried[0] else 'OTHER'} did not clear the gradients of the iteration before."
    ratios = (seen.theirs.typical / seen.ours.typical)[seen.gradients]
    usual = precision.median(ratios)
    is_common = len(ratios) > 1 and 10 * np.count_nonzero(np.abs(ratios / usual - 1) < 0.02) >= 8 * len(ratios)
    return (
        f" Nearly all gradients of OTHER are {usual:.3g} times as large." if is_common and abs(usual - 1) > 0.05 else ""
    )


def why_updates_differ(seen: Inspection, weight: int) -> tuple[str, What]:
    for fact, words in _OF_UPDATES.items():
        ours, theirs = seen.base.fact(fact), seen.other.fact(fact)
        if ours is not None and theirs is not None and not _are_equal(str(ours), str(theirs)):
            return f" {words} {wording.against(ours, theirs)}.", "argument"
    skipped = [step.fact(Fact.SKIPPED) is not None for step in (seen.base, seen.other)]
    if skipped[0] != skipped[1]:
        return f" {'BASE' if skipped[0] else 'OTHER'} skipped the update.", "values"
    outline = seen.base.outline
    later = seen.paired & seen.matching.kin & (outline.phase == UPDATE)
    for row in np.flatnonzero(later & ~outline.output & (outline.size == 1) & (seen.base.producers < 0)).tolist():
        a, b = seen.ours.moments[row, 0], seen.theirs.moments[row, 0]
        if outline.real[row] and wording.relative(a, b) > max(seen.backward_tolerance, 1e-4):
            slot = outline.tensors[row].slot
            return f" The input {slot} of {subject(seen.base, row)} is {wording.against(a, b)}.", "argument"
    # A fused optimizer records no result, so its call is asked for its arguments whatever its rows say.
    calls = np.unique(outline.call[later & (~seen.equal | ~outline.in_call_with(outline.output))])
    for call in calls[:MAX_OPTIMIZER_CALLS].tolist():
        row = int(np.flatnonzero(later & (outline.call == call))[-1])
        if arguments := other_arguments(seen, row):
            return arguments.replace(" Its argument", f" In {subject(seen.base, row)}, the argument"), "argument"
    return "", "values"


def growth(seen: Inspection, row: int) -> str:
    """How large the difference is at its origin, and at the last layer."""
    outline = seen.base.outline
    layers = np.flatnonzero(seen.anchors & (outline.phase == FORWARD) & (outline.size > 1) & np.isfinite(seen.gaps))
    if row < 0 or not seen.paired[row] or not seen.allowed(row) < seen.apart(row) < math.inf:
        return ""
    text = f"The difference is {wording.share(seen.apart(row))} there"
    text += f", where rounding explains {wording.share(seen.allowed(row))}" if seen.tolerances[row] else ""
    if (
        outline.phase[row] == FORWARD
        and len(layers)
        and layers[-1] > row
        and seen.apart(layers[-1])
        and seen.apart(layers[-1]) != seen.apart(row)
    ):
        text += f", and {wording.share(seen.apart(layers[-1]))} at {subject(seen.base, int(layers[-1]))}"
    return f"{text}."
