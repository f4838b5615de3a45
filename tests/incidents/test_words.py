"""For each rule that names a call or gives a reason, a situation in which it decides, and what it then says."""

import numpy as np
import pytest

from dumpwatch.incidents.non_finite.beginnings import BEGINNING_RULES, Case
from dumpwatch.incidents.non_finite.blame import BLAME_RULES, Sighting, blame
from dumpwatch.incidents.non_finite.reasons import REASON_RULES, Call
from dumpwatch.incidents.rank_memory import SoundStep
from dumpwatch.incidents.rules import decide
from dumpwatch.roles import BACKWARD, CONSTANT, HOLDS_STATE, IN_OPTIMIZER, UNDUMPED, Role
from tests.support.court import INF, NAN, backward, forward, op, tensor
from tests.support.traces import declared, guessed, recorded, saved

BAD, MASK, FINE = [NAN, 1], [-INF, 0], [1, 2]
IGNORED = np.array([-100, -100])


def half(*values):
    return np.array(values, np.float16)


def made(name, result, *inputs, marks=0):
    return declared(op(name, result, inputs=inputs), marks={name: marks})


def names(rules):
    return [rule.__name__ for rule in rules]


REASONS = {
    "row_is_wholly_masked": ("Every position of a row", lambda: masked("Softmax", BAD)),
    "target_is_masked": ("A target", lambda: masked("CrossEntropyLoss", [INF])),
    "all_labels_are_ignored": ("is -100", lambda: made("NLLLoss", [NAN], FINE, IGNORED)),
    "mean_of_nothing": ("no elements", lambda: made("Mean", [NAN], [])),
    "deviation_of_one_value": ("single value", lambda: made("Std", [NAN], [3])),
    "ctc_has_no_alignment": ("too long", lambda: made("CTCLoss", [INF], FINE)),
    "optimizer_moment_overflowed": (
        "moment",
        lambda: made("Addcmul", [INF, 1], FINE, marks=IN_OPTIMIZER | HOLDS_STATE),
    ),
    "optimizer_divided_by_zero": ("rounds to 0", lambda: made("Div", half(*BAD), FINE, [0, 1], marks=IN_OPTIMIZER)),
    "optimizer_failed_otherwise": ("learning rate", lambda: made("Add", BAD, FINE, FINE, marks=IN_OPTIMIZER)),
    "input_is_negative": ("no square root", lambda: made("Sqrt", BAD, [-1, 1])),
    "slope_at_zero": ("no finite slope", lambda: guessed(op("SqrtGrad", [INF, 1], inputs=[[0, 1], FINE]))),
    "input_is_outside_the_domain": ("logarithm of 0", lambda: made("Log", MASK, [0, 1])),
    "divisor_is_zero": ("divisor holds a 0", lambda: made("Div", [INF, 1], FINE, [0, 2])),
    "exponential_overflowed": ("above 88.7", lambda: made("Exp", [INF, 1], [100, 0])),
    "norm_of_the_gradients_overflowed": ("Clipping", lambda: made("Norm", [INF], [1e30, 1], marks=BACKWARD)),
    "float16_overflowed": ("reached 300", lambda: made("Square", half(INF, 1), [300, 1])),
    "inputs_are_huge": ("grown huge", lambda: made("Square", [INF, 1], [1e30, 1])),
    "attention_had_a_mask": ("hides every", lambda: made("MultiheadAttention", BAD, FINE, np.array([True]))),
    "no_reason_shows": ("inputs", lambda: made("Div", [INF, 1], FINE, [-1, 2])),
}


def masked(name, result):
    return declared(op("Select", MASK), op(name, result), **{name: [Role.UNKNOWN, "Select"]})


@pytest.mark.parametrize("rule", names(REASON_RULES))
def test_why_an_operator_made_it(rule):
    words, make = REASONS[rule]
    trace = make()
    reason, decided = decide(REASON_RULES, Call(trace, trace.roots[-1]))
    assert decided == rule
    assert words in f"{reason.why} {reason.advice}"


def test_a_sum_over_ignored_labels_that_is_divided_later_has_the_same_reason():
    trace = declared(op("NLLLoss", [0], inputs=[FINE, IGNORED]), op("Div", [NAN], inputs=[[0], [0]]))
    assert decide(REASON_RULES, Call(trace, trace.roots[0]))[1] == "all_labels_are_ignored"


def too_large():
    steps = op("MatMul", [1e5, 1]), op("Cast", half(INF, 1))
    return declared(*steps, Cast=[Role.UNKNOWN, "MatMul"], inserted=["Cast"])


def partly_recorded():
    result = tensor(0, 1, grad=True)
    return recorded(
        {
            "Torch.softmax.0": forward([tensor(-200, 1, grad=True)], result),
            "Functional.kl_div.0": forward([tensor(-1, -2), result], tensor(1.5, grad=True)),
            "Functional.kl_div.0.backward": backward([tensor(1)], tensor(0.5)),
            "Torch.softmax.0.backward": backward([tensor(*BAD)], tensor(*BAD)),
        }
    )


BLAMED = {
    "operator_before_an_inserted_cast": ("MatMul", too_large),
    "forward_operator_before_its_gradient": (
        "Log",
        lambda: declared(op("Div", [INF, 1]), op("Log", MASK), Div=[Role.GRADIENT], forward={"Div": "Log"}),
    ),
    "call_that_took_the_forward_result": ("Functional.kl_div.0.forward", partly_recorded),
    "where_it_first_shows": ("Cast", lambda: declared(op("MatMul", [1e5, 1]), op("Cast", half(INF, 1)))),
}


@pytest.mark.parametrize("rule", names(BLAME_RULES))
def test_which_call_is_named(rule):
    node, make = BLAMED[rule]
    trace = make()
    found, decided = decide(BLAME_RULES, Sighting(trace, trace.roots[0]))
    assert (trace.tensor(found.named).node, decided) == (node, rule)


def ruined(dtype="float32"):
    weight = tensor(*BAD, grad=True, dtype=dtype)
    return recorded({"Functional.linear.0": forward([tensor(1, 2, 3), weight], tensor(NAN, 0, 0, grad=True))})


def after_a_hidden_cast():
    spoilt = tensor(INF, 1)
    return recorded({"Torch.mul.0": forward([tensor(*FINE)], tensor(1e6, 1)), "Torch.neg.0": forward([spoilt], spoilt)})


SOUND = {"iteration": 5, "previous": 4, "sound": SoundStep(iteration=4, first=False, updated=False)}
BEGINNINGS = {
    "a_mask_was_given": ("given minus infinity", lambda: guessed(op("Add", MASK, inputs=[FINE, MASK])), {}),
    "the_batch_held_it": ("The batch already held NaN", lambda: guessed(op("Exp", BAD, inputs=[BAD])), {}),
    "an_unrecorded_update_made_it": ("The optimizer's update", lambda: ruined("float16"), SOUND),
    "a_weight_changed_between_steps": ("does not show whether", ruined, SOUND),
    "a_weight_held_it_from_the_start": ("initialised", ruined, {}),
    "a_weight_held_it": ("already held NaN", ruined, {"iteration": 20, "previous": 10}),
    "what_is_kept_held_it": (
        "running statistics of batch_norm",
        lambda: recorded({"Functional.batch_norm.0": forward([tensor(1, 2, 3), tensor(*BAD)], tensor(0, 1, 2))}),
        {},
    ),
    "another_rank_sent_it": ("another rank", lambda: guessed(op("AllReduce", BAD, inputs=[FINE])), {}),
    "it_was_never_computed": ("A constant", lambda: declared(op("Add", BAD, inputs=[BAD]), Add=[0, CONSTANT]), {}),
    "its_step_was_not_traced": (
        "first showed in the loss",
        lambda: declared(op("Loss", [NAN]), sampled=True, Loss=[Role.LOSS, UNDUMPED]),
        {},
    ),
    "it_was_saved_alone": ("cannot tell what made it", lambda: saved(hidden=BAD), {}),
    "a_cast_may_have_made_it": ("reached 1e+06 at mul", after_a_hidden_cast, {}),
    "an_unrecorded_part_of_a_call_made_it": ("from the backward pass of kl_div", partly_recorded, {}),
    "it_came_from_out_of_sight": ("no forward pass", lambda: guessed(op("ReluGrad", BAD, inputs=[BAD])), {}),
    "it_was_filled_in": ("filled in infinity", lambda: made("MaskedFill", [INF, 1], FINE), {}),
    "it_was_too_large_for_the_cast_after_it": ("MatMul overflowed float16", too_large, {}),
    "the_operator_made_it": ("Log produced NaN from a negative", lambda: made("Log", BAD, [-1, 1]), {}),
}


@pytest.mark.parametrize("rule", names(BEGINNING_RULES))
def test_how_it_began(rule):
    words, make, history = BEGINNINGS[rule]
    trace = make()
    call = Call(trace, blame(trace, trace.roots[0]))
    beginning, decided = decide(
        BEGINNING_RULES, Case(call, **{"iteration": 0, "previous": None, "sound": None} | history)
    )
    assert decided == rule
    assert words in " ".join(filter(None, beginning[:4]))
    assert beginning.advice
