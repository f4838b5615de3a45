"""How a value began, in words: half a summary, a reason and advice. The first rule to answer wins."""

from typing import NamedTuple

import numpy as np

from dumpwatch.incidents.non_finite import reasons
from dumpwatch.incidents.non_finite.origins import too_large_twin
from dumpwatch.incidents.non_finite.reasons import REASON_RULES, Call
from dumpwatch.incidents.non_finite.trace import KEPT
from dumpwatch.incidents.rank_memory import SoundStep
from dumpwatch.incidents.rules import decide
from dumpwatch.model import Statistics
from dumpwatch.roles import (
    DERIVATIVE,
    HOLDS_BATCH,
    HOLDS_STATE,
    HOLDS_STATISTICS,
    HOLDS_WEIGHT,
    IS_LOSS,
    IS_PARAMETER,
    TRAINED,
    Fact,
)
from dumpwatch.stats.dtypes import LARGEST
from dumpwatch.table import NAN, NON_FINITE

_LOOK_FURTHER = "Dump what runs before it too, and run this step again."


class Beginning(NamedTuple):
    began: str
    why: str = ""
    advice: str = ""
    caveat: str | None = None
    """What the dump cannot tell, where the rule knows better than the general caveat."""
    iteration: int | None = None
    """If it began before the step that shows it."""
    at_any_scale: bool = False


class Case:
    def __init__(self, call: Call, iteration: int, previous: int | None, sound: SoundStep | None) -> None:
        """`previous` is the iteration that was dumped before this one, and `sound` is that step if it trained well."""
        self.call, self.trace, self.root = call, call.trace, call.root
        self.iteration, self.previous = iteration, previous
        self.sound = sound if sound and sound.iteration == iteration - 1 else None
        self.what = word_for(call.made)
        self.operator = self.name(self.root.named)
        self.subject = capitalised(self.operator) if self.operator.startswith("the ") else self.operator
        self.stored = not self.trace.graph.is_operator(self.trace.id_list[self.root.named])
        self.marks = int(self.trace.marks[self.root.row])
        self.see_more = self.trace.shows.how_to_see_more or _LOOK_FURTHER

    def name(self, row: int) -> str:
        return self.trace.graph.display_name(self.trace.id_list[row])

    def spoilt(self, mark: int) -> list[int]:
        trace = self.trace
        rows = np.flatnonzero((trace.rows["flags"] & NON_FINITE != 0) & (trace.marks & mark != 0))
        return [int(row) for row in rows[:1000]]

    def stored_name(self, mark: int) -> str:
        """` (fc1.weight)`, where a row of the step gives the value a name."""
        trace, rows = self.trace, self.spoilt(mark)
        if trace.shows.has_edges and (name := trace.graph.weight_name(trace.id_list[self.root.row])):
            return f" ({name})"
        fed = set(trace.graph.feeders(trace.id_list[self.root.named]) or ())
        for row in [row for row in rows if trace.ids[row] in fed] or rows:
            if trace.marks[row] & IS_PARAMETER:
                return f" ({trace.graph.full_name(trace.id_list[row]) or trace.tensor(row).node})"
            if name := trace.graph.weight_name(trace.id_list[row]):
                return f" ({name})"
        return ""

    @property
    def held(self) -> str:
        used = "" if self.stored else f" when {self.operator} used it"
        return f"A weight{self.stored_name(HOLDS_WEIGHT)} already held {self.what}{used}"


def word_for(values: Statistics) -> str:
    if "nan" in values.non_finite:
        return "NaN"
    return "minus infinity" if values.non_finite == ("-inf",) else "infinity"


def capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def a_mask_was_given(case: Case) -> Beginning | None:
    """Where a mask came from does not matter."""
    if not case.root.mask or case.stored or case.trace.output[case.root.row] or case.root.source == "computed":
        return None
    return Beginning(f"{case.subject} was given minus infinity", advice="Check that the mask is the one you meant.")


def the_batch_held_it(case: Case) -> Beginning | None:
    """It was there before any operator ran."""
    if case.root.source != "batch":
        return None
    before = "" if case.stored or case.trace.output[case.root.row] else f" before {case.operator}"
    advice = "Look at this batch and how it is loaded; drop or fill the bad values before they are used."
    return Beginning(f"The batch{case.stored_name(HOLDS_BATCH)} already held {case.what}{before}", advice=advice)


def an_unrecorded_update_made_it(case: Case) -> Beginning | None:
    """Only the update lies between sound gradients and the next use of the weights, unless the job writes to them.

    Such a write is the likelier cause where one float32 weight goes bad by itself in the midst of calm training.
    """
    trace, sound, state = case.trace, case.sound, bool(case.marks & HOLDS_STATE)
    if not (case.root.source == "weights" or state) or not sound or sound.updated:
        return None
    if not trace.shows.weights_before_update or not case.marks & (TRAINED | HOLDS_STATE):
        return None
    half = case.call.made.dtype == "float16"
    several = np.isin([weight.value for weight in trace.graph.weights()], trace.ids[case.spoilt(TRAINED)]).sum() > 1
    if not (state or half or several or sound.first):
        return None
    where = "its own state" if state else f"a weight{case.stored_name(HOLDS_WEIGHT)}"
    began = f"The optimizer's update turned finite gradients into {case.what} in {where}"
    caveat = f"Its results were not recorded, so it first shows in iteration {case.iteration}, at {case.operator}."
    why, advice = "", "Check the learning rate and the optimizer's epsilon in that step."
    if state:
        why, advice = "A moment of the gradients overflowed.", "Clip the gradients, and keep that state in float32."
    elif half:
        why, advice = (
            f"The weights are float16, so the likely cause is an adaptive optimizer. {reasons.EPSILON_IN_FLOAT16}",
            reasons.WIDER_WEIGHTS,
        )
    return Beginning(began, why, advice, caveat, sound.iteration)


def a_weight_changed_between_steps(case: Case) -> Beginning | None:
    """The step before this one was sound."""
    if case.root.source != "weights" or not case.sound:
        return None
    if case.sound.updated or not case.trace.shows.weights_before_update or not case.marks & TRAINED:
        why = f"Iteration {case.sound.iteration} left it finite, so something other than the optimizer wrote to it."
        return Beginning(case.held, why, "Look for code that loads or changes weights between steps.")
    why = (
        f"It was finite in iteration {case.sound.iteration}, as were the gradients. The run does not show whether that "
        "step's update or other code wrote to it."
    )
    return Beginning(case.held, why, "Check code that writes to weights between steps, and the optimizer.")


def a_weight_held_it_from_the_start(case: Case) -> Beginning | None:
    """No update has run yet."""
    if case.root.source != "weights" or case.previous is not None or case.iteration > 0:
        return None
    why = "It is so in the first step, before any update that the run shows."
    return Beginning(case.held, why, "Check that this weight is initialised or loaded, and with what.", "")


def a_weight_held_it(case: Case) -> Beginning | None:
    """The step that spoilt it is not in the dump, or does not show how."""
    if case.root.source != "weights":
        return None
    return Beginning(case.held, advice="Dump every step before this one, to see which update spoils it.")


def what_is_kept_held_it(case: Case) -> Beginning | None:
    """It stays from an earlier step, whose own fault was not seen."""
    if not case.marks & KEPT or (case.root.source == "computed" and case.marks & HOLDS_STATE):
        return None
    if case.marks & HOLDS_STATISTICS:
        whose = case.stored_name(HOLDS_STATISTICS) if case.stored else f" of {case.operator}"
        why = "They take in the mean and variance of every training batch, whether or not its update is applied."
        advice = "Look for very large or non-finite inputs to this normalisation."
        return Beginning(f"The running statistics{whose} hold {case.what}", why, advice, "")
    began = f"The optimizer's state{case.stored_name(HOLDS_STATE)} already held {case.what}"
    return Beginning(began, advice="Check the state that was loaded, and the gradients of the steps before.")


def another_rank_sent_it(case: Case) -> Beginning | None:
    """This rank put nothing bad in."""
    if case.root.source != "received":
        return None
    why = "It came from another rank, unless the sum itself overflowed."
    return Beginning(f"{case.subject} delivered {case.what}", why, "Dump the other ranks in this step too.")


def it_was_never_computed(case: Case) -> Beginning | None:
    """It is written in the code, or is what the memory held before."""
    if case.root.source == "constant":
        return Beginning(f"A constant that {case.operator} takes holds {case.what}", advice="Check that constant.")
    if case.root.source == "buffer":
        return Beginning(f"Uninitialised memory at {case.operator} holds {case.what}", advice="Fill it before use.")
    return None


def its_step_was_not_traced(case: Case) -> Beginning | None:
    """The step shows only its loss, its gradients and some modules' outputs, of which this is the first bad one."""
    trace, row = case.trace, case.root.row
    if case.root.source != "unknown" or not trace.shows.traces_some_steps or trace.has_input[trace.group[row]]:
        return None
    node, module = trace.tensor(row).node, trace.graph.enclosing(trace.id_list[row])
    if case.marks & IS_LOSS:
        where = "the loss"
    elif hit := _weights_hit(case):
        where = f"the weight {node}" if hit == 1 else f"{hit} weights, among them {node}"
    elif trace.graph.is_taken(trace.id_list[row]):
        where = f"the gradient of {node.removesuffix('.grad')}"
    else:
        where = f"{'the gradient of ' * bool(case.marks & DERIVATIVE)}the output of {module or node}"
    notes = trace.present.intersection(trace.graph.facts(Fact.NOT_REPLAYED))
    because = "".join(f", because {trace.calls.catalog.tensors[each].label}" for each in sorted(notes)[:1])
    caveat = f"The step was not replayed{because}; so the operator is not known."
    others = [trace.calls.catalog.tensors[each].label for each in trace.present & set(trace.graph.facts(Fact.RERUN))]
    advice = " ".join([case.see_more, *others[:1]])
    return Beginning(f"{capitalised(case.what)} first showed in {where}", advice=advice, caveat=caveat)


def _weights_hit(case: Case) -> int:
    """How many weights are bad, if the step shows the value first in one of them."""
    trace, weights = case.trace, [weight.value for weight in case.trace.graph.weights()]
    is_hit = (trace.rows["flags"] & NON_FINITE != 0) & np.isin(trace.ids, weights)
    return int(is_hit.sum()) if is_hit[case.root.row] else 0


def it_was_saved_alone(case: Case) -> Beginning | None:
    """Nothing is known of what made it."""
    if not case.stored:
        return None
    caveat = "It was saved on its own, so the dump cannot tell what made it."
    advice = "Record the tensors that it is computed from too, and run this step again."
    return Beginning(f"{case.trace.tensor(case.root.named).node} holds {case.what}", advice=advice, caveat=caveat)


def a_cast_may_have_made_it(case: Case) -> Beginning | None:
    """It is infinite where a finite tensor of its size was too large for float16, or is float16 data."""
    trace, row = case.trace, case.root.row
    if case.root.source != "unknown" or trace.output[row] or trace.flags[row] & NAN or case.marks & DERIVATIVE:
        return None
    began = f"{capitalised(case.what)} arrived at {case.operator}"
    if (twin := too_large_twin(trace, row)) is not None:
        why = (
            f"A tensor of its size reached {trace.magnitudes[twin]:.3g} at {case.name(twin)}, so a cast to float16, "
            "whose largest value is 65504, has probably overflowed."
        )
        advice = f"Scale the values down before the cast, or use bfloat16. {case.see_more}"
        return Beginning(began, why, advice, "The call that made it was not recorded.")
    if case.root.rule == "input_may_have_been_cast":
        caveat = "The run does not show whether it was loaded so, or overflowed in a cast to float16."
        return Beginning(began, advice=f"Check for values above 65504 before that cast. {case.see_more}", caveat=caveat)
    return None


def an_unrecorded_part_of_a_call_made_it(case: Case) -> Beginning | None:
    """The gradient that it arrived in can only have come from one call."""
    if case.root.rule != "call_that_took_the_forward_result":
        return None
    began = f"{capitalised(case.what)} arrived at {case.name(case.root.row)}, from the backward pass of {case.operator}"
    caveat = "Only a part of that backward pass was recorded, which does not show how it arose."
    return Beginning(began, advice=f"Check whether {case.operator} has a finite slope at its inputs.", caveat=caveat)


def it_came_from_out_of_sight(case: Case) -> Beginning | None:
    """What made it, or what went into that, was not dumped."""
    trace, root = case.trace, case.root
    if root.source != "unknown":
        return None
    arrived = not trace.output[root.named] or not trace.output[root.row]
    began = f"{capitalised(case.what)} arrived at {case.operator}" if arrived else f"{case.subject} gave {case.what}"
    if not trace.has_forward_pass:
        caveat = "The run shows no forward pass, so nothing tells where the value began."
        return Beginning(began, advice="Dump the forward pass too, and run this step again.", caveat=caveat)
    start = int(trace.group[root.row])
    if arrived and start and not trace.has_output[trace.group[start - 1]] and not trace.has_output[start]:
        caveat = f"The dump holds no results, so it cannot tell what made it. Before it ran {case.name(start - 1)}."
        return Beginning(began, advice="Dump the operators' outputs too, and run this step again.", caveat=caveat)
    return Beginning(began, advice=case.see_more if arrived else "Dump the operators' inputs too, and run it again.")


def it_was_filled_in(case: Case) -> Beginning | None:
    """The code asked for this value."""
    if not case.root.placed:
        return None
    return Beginning(f"{case.subject} filled in {case.what}", advice="Fill in a finite value, or select it away again.")


def it_was_too_large_for_the_cast_after_it(case: Case) -> Beginning | None:
    """The operator's own result is finite, in a wider type than the model's."""
    if case.root.rule != "operator_before_an_inserted_cast":
        return None
    dtype, size = case.call.made.dtype, case.trace.magnitudes[case.root.named]
    return Beginning(
        f"{case.subject} overflowed {dtype} with a result of {size:.4g}",
        f"The largest {dtype} is {LARGEST.get(dtype, 0):.5g}. The result was held in a wider type, so it became "
        f"{case.what} only in a cast that was inserted after it.",
        "Compute this part in float32 or bfloat16, or make its inputs smaller.",
    )


def the_operator_made_it(case: Case) -> Beginning:
    """Its inputs may show why."""
    reason, _ = decide(REASON_RULES, case.call)
    subject = f"The optimizer ({case.operator})" if case.call.in_optimizer else case.subject
    began = f"{subject} produced {case.what} {reason.clause}".rstrip()
    return Beginning(began, reason.why, reason.advice, at_any_scale=reason.at_any_scale)


BEGINNING_RULES = (
    a_mask_was_given,
    the_batch_held_it,
    an_unrecorded_update_made_it,
    a_weight_changed_between_steps,
    a_weight_held_it_from_the_start,
    a_weight_held_it,
    what_is_kept_held_it,
    another_rank_sent_it,
    it_was_never_computed,
    its_step_was_not_traced,
    it_was_saved_alone,
    a_cast_may_have_made_it,
    an_unrecorded_part_of_a_call_made_it,
    it_came_from_out_of_sight,
    it_was_filled_in,
    it_was_too_large_for_the_cast_after_it,
    the_operator_made_it,
)
