"""Says what a difference began with: an operator, the batch, a weight or the update.

`RULES` are asked in turn about the earliest row that differs, and the first to answer wins.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dumpwatch import amounts, roles, table
from dumpwatch.compare import sites, tracing, wording
from dumpwatch.compare.inspection import Inspection
from dumpwatch.compare.lane import Lane, Lead
from dumpwatch.compare.outline import BACKWARD, FORWARD, UPDATE
from dumpwatch.compare.result import Cause, Stage, What
from dumpwatch.compare.tracing import Trace
from dumpwatch.compare.weights import name_of
from dumpwatch.graph import operators
from dumpwatch.roles import Fact


class Origin(NamedTuple):
    cause: Cause
    row: int
    other_row: int
    """The rows that are named. -1 stands for the batch as a whole, or for a loss that is no row."""
    summary: str
    what: What = "values"
    measured: int = -1
    """The base row whose gap is the size of the difference."""
    is_earlier: bool = False
    """Whether it lies in the iteration before."""
    shown_by: int | None = None
    """The side whose row is the operator, if the other's is only a later result."""


@dataclass
class Case:
    lane: Lane
    lead: Lead
    trace: Trace

    def __post_init__(self) -> None:
        self.seen: Inspection = self.lead.seen
        self.base, self.other, self.outline = self.seen.base, self.seen.other, self.seen.base.outline
        self.row = self.trace.row
        self.partner = int(self.seen.partners[self.row]) if self.row >= 0 else -1
        self.is_first_step = not self.lane.carried.steps

    def origin(self, cause: Cause, summary: str, row: int | None = None) -> Origin:
        named = self.row if row is None else row
        partner = int(self.seen.partners[named]) if named >= 0 else -1
        what: What = "shape" if self.row >= 0 and self.seen.resized[self.row] else "values"
        return Origin(cause, named, partner, wording.sentence(summary), what, self.row)

    @property
    def how(self) -> str:
        return sites.how_it_differs(self.seen, self.row)

    @property
    def weight(self) -> str:
        name = name_of(self.base, self.lane.weights.base[self.lead.weight])
        return name or sites.weight_subject(self.base, self.lead.row)


def origin_of(lane: Lane, lead: Lead) -> Origin:
    seen, start = lead.seen, lead.row
    is_traced = lead.kind in ("result", "loss", "gradient") and start >= 0 and not seen.matching.divided
    case = Case(lane, lead, tracing.trace(seen, start) if is_traced else Trace(lead.row, -1, -1))
    return next(filter(None, (rule(case) for rule in RULES)))


def initial_weight(case: Case) -> Origin | None:
    if case.lead.kind != "weight":
        return None
    rows = case.seen.weights.before
    others = int(case.seen.differs[rows[rows >= 0]].sum()) - 1
    more = f" So {'does' if others == 1 else 'do'} {amounts.count(others, 'other weight')}." if others > 0 else ""
    origin = case.origin(
        "weights", f"{case.weight} differs before the first update that both runs show: {case.how}.{more}"
    )
    return origin._replace(
        row=int(case.seen.weights.value[case.lead.weight]),
        other_row=int(case.seen.other_weights.value[case.lead.weight]),
    )


def update(case: Case) -> Origin | None:
    if not (found := case.lead.update):
        return None
    until, seen = case.lead.until, case.seen
    who = case.weight + (f" and {amounts.count(found.weights - 1, 'other weight')}" if found.weights > 1 else "")
    if math.isinf(found.share):
        how = "in one run it is no longer finite"
    elif found.ratio == 0 or math.isinf(found.ratio):
        how = f"{'OTHER' if found.ratio == 0 else 'BASE'} does not move it at all"
    elif not 0.8 < found.ratio < 1.25:
        how = f"OTHER moves about {found.ratio:.2g} times as far"
    else:
        how = f"they disagree on {wording.share(found.share)} of the movement"
    agreed = "the gradients agree" if seen.gradients.any() and not case.lane.other_ranks else "the forward passes agree"
    when = (
        f"by iteration {until} the updates have changed"
        if until and until > case.base.iteration + 1
        else "the update changes"
    )
    reason, what = sites.why_updates_differ(seen, case.lead.weight)
    origin = case.origin("update", f"{agreed}, but {when} {who} differently: {how}.{reason}")
    return origin._replace(other_row=int(seen.other_weights.value[case.lead.weight]), what=what, measured=-1)


def no_gradient(case: Case) -> Origin | None:
    if case.lead.kind != "no_gradient":
        return None
    lacking = "BASE" if case.seen.weights.gradient[case.lead.weight] < 0 else "OTHER"
    summary = (
        f"{case.weight} gets no gradient in {lacking}, where it is frozen or its result is detached from the loss."
    )
    return case.origin("computed", summary)._replace(
        other_row=int(case.seen.other_weights.value[case.lead.weight]), measured=-1
    )


def hidden_argument(case: Case) -> Origin | None:
    if case.lead.kind != "argument":
        return None
    summary = f"{sites.subject(case.base, case.row)} is called differently, though rounding hides the effect so far."
    return case.origin("computed", summary + sites.other_arguments(case.seen, case.row))._replace(
        what="argument", measured=-1
    )


def spoilt_in_one_trace(case: Case) -> Origin | None:
    """Only one run shows the operators of this step, as a capture does where it went wrong. NaN needs no partner."""
    seen = case.seen
    if case.row < 0 or not seen.paired[case.row] or not seen.matching.is_one_sided:
        return None
    side = int(seen.other.outline.shows_operators)
    step, signs = (case.base, case.other)[side], (seen.ours.signs[case.row], seen.theirs.signs[case.row])
    if not signs[side] or signs[1 - side]:
        return None
    row = tracing.first_spoilt(step, (case.row, case.partner)[side])
    name, blind = ("BASE", "OTHER") if side == 0 else ("OTHER", "BASE")
    cause: Cause = "batch" if step.outline.batch[row] else "computed"
    what = "NaN" if step.values.signs[row] & table.NAN else "infinity"
    where = f"the batch holds {what}" if cause == "batch" else f"{what} first shows in {sites.subject(step, row)}"
    summary = f"In {name}, {where}. {blind} stays finite, and does not show this iteration's operators."
    return Origin(cause, case.row if side else row, row if side else case.partner, summary, shown_by=side)


def other_portions(case: Case) -> Origin | None:
    """No activation can be compared, so it is the batch unless each run takes as much data in all."""
    if not case.seen.matching.divided:
        return None
    steps = case.base, case.other
    rows = case.seen.matching.portions
    shapes = case.seen.matching.portion_shapes()
    passes = [step.fact(Fact.MICRO_BATCHES) or 1 + len(step.outline.landmarks.more_losses) for step in steps]
    amounts_ = [
        int(step.outline.size[row]) * count * len(step.reader.ranks())
        for step, row, count in zip(steps, rows, passes, strict=True)
    ]
    portions = f"of shape {shapes[0]} in BASE and {shapes[1]} in OTHER"
    if amounts_[0] != amounts_[1]:
        return Origin("batch", rows[0], rows[1], f"The runs take different amounts of data, {portions}.", "shape")
    if case.lead.kind == "loss":
        what = (
            "the losses differ. A mean of the portions' means is not the mean of the batch if they count"
            " different numbers of labels"
        )
    else:
        what = f"the gradient of {case.weight} differs: {case.how}"
    summary = f"The runs take as much data, in portions {portions}, and {what}."
    return case.origin("computed", summary)


def other_fingerprint(case: Case) -> Origin | None:
    """The fingerprint also changes with the order and the type, so it speaks only where no trace can."""
    prints = case.base.fact(Fact.BATCH_FINGERPRINT), case.other.fact(Fact.BATCH_FINGERPRINT)
    if None in prints or prints[0] == prints[1] or case.lead.stage > Stage.FORWARD:
        return None
    is_traced = case.row >= 0 and (case.outline.operator[case.row] or not case.outline.output[case.row])
    if is_traced and not (case.lane.same_batches < 0 and case.lane.had_same_batches):
        return None
    if case.row >= 0 and case.outline.batch[case.row]:
        return None
    return Origin("batch", -1, -1, "The runs take different batches: their fingerprints differ.")


def loss_alone(case: Case) -> Origin | None:
    if case.lead.kind != "loss" or (case.row >= 0 and case.row != case.lead.row):
        return None
    if case.row >= 0 and case.outline.inputs_of(case.row) and case.seen.paired[case.row]:
        return None
    _, ours, theirs = case.trace
    origin = case.origin(
        "computed",
        f"The loss differs, though every layer that both runs show agrees.{sites.only_in_one(case.seen, ours, theirs)}",
    )
    return origin._replace(other_row=case.other.outline.place(case.other.outline.landmarks.loss))


def weight_in_use(case: Case) -> Origin | None:
    """One that has no partner among the weights, such as a buffer, or that differs only in its order."""
    outline = case.outline
    if not (outline.holds_weight[case.row] and (not outline.output[case.row] or not outline.operator[case.row])):
        return None
    who = sites.weight_subject(case.base, case.row)
    if case.is_first_step:
        return case.origin("weights", f"{who} differs before the first update that both runs show: {case.how}.")
    return case.origin("update", f"{who} agreed in this iteration, and differs in the next: {case.how}.")._replace(
        is_earlier=True
    )


def other_operators(case: Case) -> Origin | None:
    """The runs make an input by different calls."""
    ours, theirs = case.trace.only_ours, case.trace.only_theirs
    if max(ours, theirs) < 0 or (
        case.outline.output[case.row] and case.outline.operator[case.row] and not case.outline.container[case.row]
    ):
        return None
    summary = (
        f"What {sites.subject(case.base, case.row)} {'gives' if case.outline.output[case.row] else 'takes'}"
        f" differs: {case.how}.{sites.only_in_one(case.seen, ours, theirs)}"
    )
    cause: Cause = "update" if case.outline.phase[case.row] == UPDATE else "computed"
    return Origin(
        cause, ours if ours >= 0 else case.row, theirs if theirs >= 0 else case.partner, summary, "operator", case.row
    )


def batch(case: Case) -> Origin | None:
    """Between two modules, an input that nothing made may come from an operator that was not recorded."""
    outline, row = case.outline, case.row
    if not outline.batch[row]:
        return None
    is_data = not outline.real[row] or not outline.operator[row] or outline.traits[row] & operators.LOSS
    if not (is_data or row <= case.seen.matching.portions[0] or case.base.graph.shows.has_edges):
        return None
    taker = f", as {sites.subject(case.base, row)} takes it" if outline.operator[row] or not outline.output[row] else ""
    return case.origin("batch", f"The batch differs{taker}: {case.how}.")


def hidden_indices(case: Case) -> Origin | None:
    """The extremes of token ids say little. A lookup computes nothing, and a loss that agreed before is unchanged."""
    outline, row = case.outline, case.row
    family = outline.families[outline.call[row]]
    indices = [each for each in outline.inputs_of(row) if not outline.real[each] and outline.size[each] > 1]
    is_plain = family in ("embedding", "gather") or (outline.traits[row] & operators.LOSS and not case.is_first_step)
    if not (outline.output[row] and is_plain and indices) or case.seen.knows_elements(indices[0]):
        return None
    if sites.other_arguments(case.seen, row) or not outline.batch[indices[0]]:
        return None
    summary = f"The batch differs: {sites.subject(case.base, row)} gets other indices, as its result shows: {case.how}."
    return case.origin("batch", summary)


def scalar_argument(case: Case) -> Origin | None:
    """Some sources record an argument as a tensor of one number."""
    if case.outline.output[case.row] or case.outline.size[case.row] != 1 or case.seen.resized[case.row]:
        return None
    slot = case.outline.tensors[case.row].slot
    numbers = wording.against(case.seen.ours.moments[case.row, 0], case.seen.theirs.moments[case.row, 0])
    cause: Cause = "update" if case.outline.phase[case.row] == UPDATE else "computed"
    return case.origin(
        cause, f"{sites.subject(case.base, case.row)} is given another number: its input {slot} is {numbers}."
    )._replace(what="argument")


def unrecorded_call(case: Case) -> Origin | None:
    outline, row = case.outline, case.row
    if outline.output[row] or outline.has(roles.HOLDS_STATISTICS)[row]:
        return None
    around = sites.enclosing_result(case.base, row)
    summary = (
        f"What {sites.subject(case.base, row)} takes differs, though all that was recorded before it agrees:"
        f" {case.how}."
    )
    return case.origin("computed", summary, around if around >= 0 and case.seen.paired[around] else row)


def untraced(case: Case) -> Origin | None:
    """A module's result or a gradient, in a step whose operators were not recorded."""
    outline, row = case.outline, case.row
    if (outline.operator[row] and not case.seen.gradients[row]) or outline.has(roles.HOLDS_STATISTICS)[row]:
        return None
    if not case.seen.gradients[row]:
        return case.origin("computed", f"The result of {case.base.node(row)} is the first that differs: {case.how}.")
    case.lead = case.lead._replace(weight=int((case.seen.weights.gradient == row).argmax()))
    summary = (
        f"The forward passes agree, but the gradient of {case.weight} differs:"
        f" {case.how}.{sites.why_gradients_differ(case.seen)}"
    )
    return case.origin("computed", summary)


def operator(case: Case) -> Origin:
    outline, row, seen = case.outline, case.row, case.seen
    result = "other running statistics" if outline.has(roles.HOLDS_STATISTICS)[row] else "another result"
    inputs = " from inputs that agree" if any(seen.paired[each] for each in outline.inputs_of(row)) else ""
    arguments = sites.other_arguments(seen, row)
    types = sites.other_types(seen, row)
    summary = f"{sites.subject(case.base, row)} gives {result}{inputs}: {case.how}.{arguments}{types}"
    if outline.phase[row] == FORWARD and not arguments:
        summary += sites.why_products_differ(seen, row)
    elif outline.phase[row] == BACKWARD:
        summary += sites.like_a_loss_scale(seen, row)
    origin = case.origin("update" if outline.phase[row] == UPDATE else "computed", summary)
    spoilt = types and np.isinf(seen.gaps[row]) and not seen.resized[row]
    return origin._replace(what="argument" if arguments else "type" if spoilt else origin.what)


RULES: tuple[Callable[[Case], Origin | None], ...] = (
    initial_weight,
    update,
    no_gradient,
    hidden_argument,
    spoilt_in_one_trace,
    other_portions,
    other_fingerprint,
    loss_alone,
    weight_in_use,
    other_operators,
    batch,
    hidden_indices,
    scalar_argument,
    unrecorded_call,
    untraced,
    operator,
)
