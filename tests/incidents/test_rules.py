"""For each named rule, a situation in which it is the one that decides."""

import numpy as np
import pytest

from dumpwatch import table
from dumpwatch.findings import Finding
from dumpwatch.incidents import kinship
from dumpwatch.incidents.non_finite import origins, outcomes
from dumpwatch.model import Incident
from dumpwatch.roles import CONSTANT, HOLDS_STATISTICS, UNDUMPED, Role
from tests.support.court import INF, NAN, backward, forward, op, parameter, tensor
from tests.support.traces import declared, guessed, recorded, saved

BAD, MASK, FINE = [NAN, 1], [-INF, 0], [1, 2]


FIRST = op("Neg", FINE, inputs=[FINE])
ORIGINS = {
    "input_is_leftover": ("buffer", lambda: guessed(FIRST, op("Exp", FINE, inputs=[BAD]), flags=table.LENGTH_UNKNOWN)),
    "input_was_written_in_place": (
        "computed",
        lambda: recorded(
            {"Tensor.__setitem__.0": forward([tensor(1, 2)]), "Tensor.min.0": forward([tensor(1, INF)], tensor(1))}
        ),
    ),
    "input_may_have_been_cast": (
        "unknown",
        lambda: recorded({"Torch.tanh.0": forward([tensor(1, INF, dtype="float16")], tensor(0.7, 1))}),
    ),
    "input_follows_a_hidden_call": (
        "unknown",
        lambda: recorded(
            {
                "Torch.neg.0": forward([tensor(1, 2)], tensor(-1, -2)),
                "Torch.exp.0": forward([tensor(*BAD)], tensor(*BAD)),
            }
        ),
    ),
    "result_was_saved_alone": ("unknown", lambda: saved(first=FINE, second=BAD)),
    "result_without_its_forward_pass": (
        "unknown",
        lambda: recorded({"Torch.pow.0.backward": backward([tensor(1, 2)], tensor(*BAD))}),
    ),
    "input_has_a_role": ("batch", lambda: declared(FIRST, op("Exp", FINE, inputs=[BAD]), Exp=[Role.BATCH])),
    "input_opens_the_step": ("batch", lambda: guessed(op("Exp", BAD, inputs=[BAD]))),
    "input_is_a_constant": ("constant", lambda: declared(op("Add", MASK, inputs=[MASK]), Add=[Role.UNKNOWN, CONSTANT])),
    "input_is_a_second_factor": (
        "weights",
        lambda: guessed(op("MatMul", BAD, inputs=[FINE, [NAN, 7]]), parameter("w", [NAN, NAN])),
    ),
    "input_of_unknown_origin": ("unknown", lambda: guessed(FIRST, op("Exp", BAD, inputs=[BAD]))),
    "result_is_the_batch": ("batch", lambda: guessed(op("GetNext", BAD))),
    "result_of_a_collective": ("received", lambda: guessed(op("AllReduce", BAD, inputs=[FINE]))),
    "result_from_sound_inputs": ("computed", lambda: guessed(op("Log", BAD, inputs=[FINE]))),
    "result_from_a_spoilt_batch": ("batch", lambda: guessed(FIRST, op("Exp", BAD), parameter("inputs0", [NAN, 5]))),
    "result_from_a_ruined_weight": (
        "weights",
        lambda: declared(
            op("MatMul", BAD), parameter("w", [NAN, 5]), intact=True, MatMul=[Role.UNKNOWN, "w"], w=[Role.WEIGHT]
        ),
    ),
    "result_after_sound_outputs": (
        "computed",
        lambda: declared(op("Neg", FINE), op("Log", BAD), Log=[Role.UNKNOWN, "Neg"]),
    ),
    "result_of_unknown_inputs": (
        "unknown",
        lambda: declared(op("Neg", FINE), op("Log", BAD), Log=[Role.UNKNOWN, UNDUMPED]),
    ),
}


@pytest.mark.parametrize("rule", [rule.__name__ for rule in (*origins.ARRIVAL_RULES, *origins.RESULT_RULES)])
def test_where_a_value_came_from(rule):
    source, trace = ORIGINS[rule]
    root = trace().roots[0]
    assert (root.source, root.rule) == (source, rule)


def test_an_overflow_in_a_product_is_not_blamed_on_a_weight_that_it_ruined_later():
    step = op("MatMul", [NAN, INF]), parameter("w", [NAN, 5])
    assert declared(*step, intact=True, MatMul=[Role.UNKNOWN, "w"], w=[Role.WEIGHT]).roots[0].source == "computed"


FATES = {
    "never_computed_with": ("buffer", lambda: guessed(FIRST, op("Empty", BAD))),
    "absorbed_by_a_softmax": (
        "mask",
        lambda: guessed(op("Add", MASK, inputs=[FINE]), op("Softmax", FINE, inputs=[MASK])),
    ),
    "mask_that_stays_one": ("mask", lambda: guessed(op("Select", MASK, inputs=[FINE]), op("Max", FINE, inputs=[MASK]))),
    "gradients_not_applied": ("skipped", lambda: guessed(op("SqrtGrad", [INF, 1], inputs=[FINE]))),
    "all_it_could_harm_is_sound": (
        "absorbed",
        lambda: declared(op("Exp", [INF, 1]), op("Tanh", FINE), op("Mean", [1]), Tanh=[0, "Exp"], Mean=[Role.LOSS]),
    ),
    "only_passed_between_ranks": ("buffer", lambda: guessed(FIRST, op("AllReduce", [NAN], inputs=[[NAN]]))),
    "saved_with_the_pattern_of_a_mask": ("mask", lambda: saved(scores=np.where(np.tri(3), 0.5, -INF))),
    "turned_into_zeros": ("zeros", lambda: declared(op("Pow", [INF, 1]), op("Rsqrt", [0, 1]), Rsqrt=[0, "Pow"])),
    "ends_in_a_metric": (
        "metric",
        lambda: declared(op("Log", BAD), op("Sum", [NAN]), op("Mean", [1]), Sum=[0, "Log"], Mean=[Role.LOSS]),
    ),
    "seen_to_end": ("absorbed", lambda: guessed(op("Log", BAD, inputs=[FINE]), op("Select", FINE, inputs=[BAD]))),
    "lost_from_sight": ("unknown", lambda: guessed(op("Log", BAD, inputs=[FINE]))),
}


@pytest.mark.parametrize("rule", [rule.__name__ for rule in outcomes.FATE_RULES])
def test_what_became_of_a_value(rule):
    fate, make = FATES[rule]
    trace = make()
    assert outcomes.Outcome(trace).fate(trace.roots[0]) == (fate, rule)


def test_a_nan_gradient_is_not_the_nan_label_of_its_size():
    labels, spoilt = tensor(NAN, 1, 0), tensor(NAN, 0, 0)
    trace = recorded(
        {
            "Torch.where.0": forward([labels], tensor(0, 1, 0)),
            "Torch.sqrt.0": forward([tensor(0, 4, grad=True)], tensor(0, 2, grad=True)),
            "Torch.sqrt.0.backward": backward([tensor(1, 1)], tensor(INF, 1)),
            "Functional.linear.0.backward": backward([spoilt], spoilt),
        }
    )
    assert trace.tensor(trace.root_of[len(trace.ids) - 1].named).node == "Torch.sqrt.0.backward"


def found(kind, iteration, last=None, family="other", rank=0, node="a", harm=0, **fields):
    where = {"rank": rank, "iteration": iteration, "last_iteration": last or iteration, "node": node, "op_type": ""}
    incident = Incident(kind=kind, severity="warning", summary="", **where, **fields)
    return Finding(incident=incident, family=family, harm=harm)


RUIN = found("non_finite", 10, 20, "harm")
KIN = {
    "kept_apart": [(found("straggler", 10), found("straggler", 10, rank=1), False)],
    "same_kind_on_another_rank": [
        (RUIN, found("non_finite", 11, family="harm", rank=1, node="b"), True),
        (RUIN, found("non_finite", 15, family="harm", rank=1, node="b"), False),
        (RUIN, found("non_finite", 15, family="harm", rank=1, node="b", cause="weights"), True),
    ],
    "silenced_or_asked_for": [(found("spike", 10, ignored=True), found("dead_activation", 11, ignored=True), False)],
    "overflow_record_of_the_same_value": [
        (RUIN, found("operator_overflow", 15), True),
        (found("operator_overflow", 5, 10), RUIN, False),
    ],
    "skipped_for_a_bad_loss": [
        (found("non_finite", 10, 20, "loss"), found("persistent_overflow", 10, 20, "stalled"), True)
    ],
    "beside_spoilt_statistics": [
        (found("non_finite", 10, 50, "harm", harm=HOLDS_STATISTICS), found("spike", 30), False)
    ],
    "aftermath_of_ruin": [
        (RUIN, found("stuck_weight", 23), True),
        (RUIN, found("stuck_weight", 24), False),
        (found("non_finite", 10, 20, "zeros"), found("vanishing_gradient", 15), True),
    ],
    "part_of_a_decline": [
        (found("divergence", 1, 300), found("spike", 200), True),
        (found("divergence", 1, 10), RUIN, True),
        (found("divergence", 1, 10), found("non_finite", 10, 20, "harm", cause="batch"), False),
        (found("spike", 10, 40), found("divergence", 25), True),
        (found("spike", 10).revised(severity="info"), found("divergence", 12), False),
    ],
    "led_to_a_nan": [(found("spike", 7), RUIN, True), (found("spike", 6), RUIN, False)],
    "aftermath_of_a_stray_value": [
        (found("non_finite", 10, family="unknown"), found("dead_activation", 12), True),
        (found("non_finite", 10, family="unknown"), found("stuck_weight", 12), False),
    ],
    "aftermath_of_a_jolt": [
        (found("spike", 10), found("dead_activation", 18), True),
        (found("spike", 10), found("replica_drift", 11), False),
    ],
    "aftermath_of_damage": [
        (found("dead_activation", 10, 50), found("vanishing_gradient", 40), True),
        (found("dead_activation", 10, 50), found("spike", 40), False),
    ],
    "unrelated": [(found("stuck_weight", 10, 20), found("spike", 11), False)],
}


@pytest.mark.parametrize("rule", [rule.__name__ for rule in kinship.RULES])
def test_whether_two_findings_are_one_fault(rule):
    for first, second, answer in KIN[rule]:
        assert kinship.is_one_fault(first, second, 1) == (answer, rule)
