"""Incidents of dumps that have no graph file: how they open, change, join and close."""

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from dumpwatch import incidents, settings, table
from dumpwatch.errors import ConfigError
from dumpwatch.incidents import detectors
from dumpwatch.model import Hit, Tensor
from dumpwatch.pipeline import PipelineStatus
from dumpwatch.table import StepHits
from tests.support.court import INF, NAN, Court, alarms, gist, op, parameter


def bare(a=1.0, b=2.0, weight=0.5):
    return op("Exp-op1", [a, 0.5]), op("Mul-op2", [b, 0.25]), parameter("fc.weight", [weight, 0.125])


def masked(weights=0.5, exp=1.0, weight=0.5):
    return op("Add-op1", [1, -INF]), op("Softmax-op2", [weights, 0]), op("Exp-op3", [exp, 2]), parameter("w", [weight])


def scaled(n, scale, overflow=False):
    """`n` counts the updates so far."""
    weight, gradient = [0.5 + n / 1024, 0.25], [INF if overflow else 0.5, 0.125]
    update = op("Default_ApplyMomentum-op0", weight, inputs=[weight, [0.1, 0.2], [0.01], gradient])
    return (
        op("Default_ReduceMean-op0", np.array(1.5, np.float32)),
        op("Gradients_Default_Cast-op0", np.array(gradient, np.float16), inputs=[[7e4 if overflow else 0.5, 0.125]]),
        *([] if overflow else [update]),
        parameter("fc_weight", weight),
        parameter("scale_sense", scale),
    )


@pytest.mark.parametrize("onset", [0, 2])
def test_with_no_graph_the_first_bad_output_is_a_warning_until_it_reaches_a_weight(onset):
    court = Court()
    for iteration in range(onset):
        assert not court.settle(iteration, *bare())
    (first,) = court.settle(onset, *bare(INF, NAN))
    assert gist([first]) == [("non_finite", "warning", 0, onset, "Exp-op1", first.cause)]
    assert "does not show what became of it" in first.summary
    (second,) = court.settle(onset + 1, *bare(1, NAN, NAN))
    assert (second.id, second.severity, second.node, second.iteration) == (first.id, "critical", "Exp-op1", onset)
    assert second.hits == 4


def test_a_new_nan_is_a_warning_at_once_and_harm_is_critical_at_once():
    court = Court()
    court.settle(0, *bare())
    assert gist(court.preview(1, op("Exp-op1", [NAN, 0.5]))) == [("non_finite", "warning", 0, 1, "Exp-op1", "unknown")]
    assert [(i.id, i.severity) for i in court.preview(1, *bare(NAN, NAN, NAN))] == [(1, "critical")]


def test_half_a_step_that_turns_out_harmless_never_pages_and_leaves_no_litter():
    court = Court()
    for iteration in range(3):
        assert [(i.id, i.severity) for i in court.preview(iteration, masked()[0])] == [(1, "info")]
        assert [(i.id, i.severity) for i in court.settle(iteration, *masked())] == [(1, "info")]
    found = court.settle(3, *masked(exp=INF, weight=NAN))
    assert [(i.id, i.severity, i.node) for i in found] == [(1, "info", "Add-op1"), (2, "critical", "Exp-op3")]


def test_outputs_alone_show_a_wholly_masked_row():
    assert [i.node for i in alarms(Court().settle(0, *masked(NAN, NAN, NAN)))] == ["Softmax-op2"]


def test_a_mask_whose_softmax_is_filtered_out_hides_no_fault():
    court = Court()
    for iteration in range(3):
        court.settle(iteration, masked()[0], op("Exp-op3", [INF if iteration == 2 else 1, 2]))
    assert [(i.node, i.iteration) for i in court.incidents()] == [("Add-op1", 0), ("Exp-op3", 2)]


def test_leftover_memory_in_a_fused_optimizers_output_is_no_fault():
    court = Court()
    for iteration in range(3):
        court.settle(iteration, op("Adam-op1", [NAN if iteration else 0, 1]), parameter("w", [iteration, 1]))
    assert not alarms(court.incidents())


def test_a_fault_after_recovery_or_a_restart_is_a_new_incident():
    court = Court()
    for iteration in range(9):
        court.settle(iteration, *bare(NAN if iteration in (1, 3, 8) else 1))
    assert [(i.iteration, i.last_iteration, i.state) for i in court.incidents()] == [(1, 3, "closed"), (8, 8, "open")]
    court.settle(0, *bare(), execution=1)
    assert [i.state for i in court.incidents()] == ["closed", "closed"]
    assert [(i.id, i.execution) for i in court.settle(1, *bare(NAN), execution=1)] == [(1, 0), (2, 0), (3, 1)]


def test_a_step_that_does_not_show_the_ruined_weight_is_no_recovery():
    court = Court()
    court.settle(0, *bare(NAN, NAN, NAN))
    assert [i.state for i in court.settle(1, op("Sub-op9", [1, 2]))] == ["open"]
    assert [i.state for i in court.settle(2, *bare())] == ["closed"]


def test_a_restart_closes_the_incident_of_a_rank_that_the_new_job_lacks():
    court = Court()
    court.settle(0, *bare(), rank=0)
    court.settle(0, *bare(NAN, NAN, NAN), rank=1)
    assert [i.state for i in court.settle(0, *bare(), rank=0, execution=1)] == ["closed"]


def test_the_origin_moves_to_the_rank_that_lags_and_the_id_stays():
    court = Court()
    received = op("AllReduce-op1", [NAN, 1], inputs=[[1, 2]]), parameter("w", [NAN, 1])
    for iteration in range(3):
        (first,) = court.settle(iteration, *received, rank=0)
    made = op("Log-op0", [NAN, 0], inputs=[[-1, 1]]), op("AllReduce-op1", [NAN, 1], inputs=[[NAN, 0]])
    (second,) = court.settle(0, *made, parameter("w", [NAN, 1]), rank=1)
    assert (first.rank, first.cause) == (0, "unknown")
    assert (second.id, second.rank, second.node, second.ranks) == (first.id, 1, "Log-op0", (0, 1))


def test_a_sparse_dump_says_that_the_origin_may_lie_earlier():
    court = Court()
    court.settle(0, op("Log-op0", [0, 0], inputs=[[1, 1]]))
    (incident,) = court.settle(10, op("Log-op0", [NAN, 0], inputs=[[-1, 1]]))
    assert "may lie earlier, since the dump leaves out iterations 1 to 9" in incident.summary


def test_skipped_steps_escalate_in_place_and_close_on_recovery():
    court = Court()
    court.settle(0, *scaled(0, 4096))
    seen = [court.settle(n, *scaled(0, 4096 / 2**n, overflow=True)) for n in range(1, 8)]
    assert [(i.id, i.severity) for (i,) in seen] == [(1, "info")] * 5 + [(1, "warning")] * 2
    (incident,) = court.settle(8, *scaled(1, 32))
    assert (incident.kind, incident.iteration, incident.state) == ("persistent_overflow", 1, "closed")


def test_a_long_run_keeps_few_incidents_and_a_small_checkpoint():
    court = Court()
    clean, skipped = (court.step(0, *scaled(0, 1024, overflow)) for overflow in (False, True))
    flaky = court.step(0, op("Default_Log-op0", [NAN, 1]), *scaled(0, 1024))
    sizes = []
    for iteration in range(1500):
        step = skipped if iteration % 50 == 7 else flaky if iteration % 50 == 30 else clean
        court.show(replace(step, iteration=iteration))
        if iteration in (499, 1499):
            sizes.append((len(court.stored), len(court.judge.checkpoint(0, 0))))
    assert sizes[0][0] == sizes[1][0] <= 5
    assert sizes[1][1] <= sizes[0][1] + 3000  # the levels of the loss, which thin out once there are 96


def test_a_step_that_is_all_nan_is_one_incident():
    court = Court()
    names = [(f"Default_Mul-op{n // 2}", ("input", "output")[n % 2]) for n in range(20_000)]
    step = court.step(0, op("Default_Log-op0", [NAN], inputs=[[-1]]))
    rest = table.pick(step.rows, np.ones(len(names), int))
    rest["tensor"] = [court.catalog.tensors.id(Tensor(0, "Mul", node, io, 0)) for node, io in names]
    (incident,) = court.show(replace(step, rows=table.join([step.rows, rest])))
    assert (incident.node, incident.hits, len(incident.path)) == ("Default_Log-op0", 20_001, 16)


KINDS_OF_STEP = [
    bare(),
    bare(NAN),
    bare(1, INF),
    bare(NAN, NAN, NAN),
    masked(),
    masked(NAN, NAN, NAN),
    scaled(0, 64),
    scaled(0, 64, overflow=True),
]


@given(st.lists(st.sampled_from(range(len(KINDS_OF_STEP))), min_size=1, max_size=14), st.randoms())
def test_previews_and_restarts_of_the_daemon_do_not_change_the_verdict(kinds, random):
    whole = Court()
    steps = [whole.step(n, *KINDS_OF_STEP[kind]) for n, kind in enumerate(kinds)]
    for step in steps:
        whole.judge.settle(step)
    live, checkpoint, since = Court(catalog=whole.catalog), None, 0
    for n, step in enumerate(steps):
        live.show(replace(step, rows=step.rows[: random.randint(1, len(step.rows))]), whole=False)
        before = live.show(step)
        if random.random() < 0.3:
            checkpoint, since = live.judge.checkpoint(0, 0), n + 1
        if random.random() < 0.3:
            live.restart()
            live.judge.restore(0, 0, checkpoint)
            for again in steps[since : n + 1]:
                live.judge.settle(again)
            assert live.incidents() == before
    assert sorted(gist(live.stored)) == sorted(gist(whole.incidents()))


@pytest.mark.parametrize("checkpoint", [None, b"", b"\xc1", b"\x83\xa7version\x63\xa6memory\x00\xa9detectors\xc4\x00"])
def test_an_incident_outlives_a_checkpoint_that_cannot_be_read(checkpoint):
    court = Court()
    court.settle(0, *bare())
    for iteration in range(1, 5):
        (before,) = court.settle(iteration, *bare(NAN, NAN, NAN))
    court.restart()
    court.judge.restore(0, 0, checkpoint)
    assert court.incidents() == (before,)
    assert court.settle(4, *bare(1, NAN, NAN)) == (before,)


def test_nothing_is_worked_out_again_while_nothing_changes():
    court = Court()
    first = court.settle(0, *bare(NAN))
    assert court.incidents() is first


def test_an_ignored_node_is_still_shown_and_hides_no_other():
    court = Court(ignores=[{"nodes": ("Exp-*",), "kind": "non_finite", "reason": "a known guard"}])
    log = [op("Log-op5", [value, 0], inputs=[[-1, 1]]) for value in (0, NAN)]
    (ignored,) = court.settle(0, op("Exp-op1", [INF, 1]), log[0])
    assert (ignored.ignored, ignored.severity, ignored.hits) == (True, "info", 1)
    assert "a known guard" in ignored.story[-1]
    assert [i.node for i in alarms(court.settle(1, op("Exp-op1", [INF, 1]), log[1]))] == ["Log-op5"]


def test_a_reload_silences_an_open_incident_and_only_its_own_kind():
    court = Court()
    court.settle(0, *bare(NAN))
    for kind, severity in (("spike", "warning"), ("non_finite", "info")):
        court.judge.reconfigure(detectors.parse({}), [incidents.Ignore(nodes="Exp*", kind=kind)], court.watchpoints)
        assert [(i.id, i.severity) for i in court.incidents()] == [(1, severity)]


@pytest.mark.parametrize(
    ("raw", "message"),
    [({}, "everything"), ({"kind": "spikes"}, "did you mean 'spike'"), ({"nodes": [" "]}, "empty pattern")],
)
def test_a_wrong_ignore_table_is_refused(raw, message):
    with pytest.raises(ConfigError, match=message):
        settings.convert(raw, incidents.Ignore, "ignore")


def test_a_watchpoint_has_one_incident_across_ranks_with_its_own_severity():
    court = Court(watch=[{"name": "big", "condition": "too_large", "max_gt": 5, "severity": "critical"}])
    where = {"node": "Exp-op1", "op_type": "Exp", "graph": 0, "sequence": 0, "io": "output", "slot": 0}
    for iteration in range(6):
        for rank in (1, 0):
            hit = Hit(
                watchpoint="big",
                rank=rank,
                iteration=iteration,
                dtype="float32",
                shape=(2,),
                statistic="max_gt",
                value=9,
                limit=5,
                **where,
            )
            hits = {"big": StepHits(2, hit)} if iteration in (1 + rank, 4) else {}
            court.settle(iteration, *bare(), rank=rank, hits=hits)
    (incident,) = court.incidents()
    assert gist([incident]) == [("watchpoint", "critical", 0, 1, "Exp-op1", None)]
    assert (incident.watchpoint, incident.hits, incident.ranks, incident.state) == ("big", 8, (0, 1), "closed")


@pytest.mark.parametrize("value", [65504, INF])
def test_an_overflow_record_names_the_operator_with_its_task_and_stream(value):
    court = Court()
    step = court.step(3, *bare(1, value), op("Opdebug-op0", [0]))
    step.rows["task"], step.rows["stream"] = [4, 5, 6, 5], 2
    step.rows["flags"][-1] = table.OVERFLOW_RECORD
    assert gist(court.show(step)) == [("operator_overflow", "warning", 0, 3, "Mul-op2", None)]


def test_a_stall_keeps_its_id_while_it_lasts_and_the_next_is_another():
    court = Court()
    court.judge.pace.stall_after_seconds = 10

    def at(second, tensors):
        court.judge.pace.update(second, {0: (0, tensors, tensors)}, 0, PipelineStatus())
        return [(each.id, each.kind, each.state) for each in court.incidents()]

    assert at(0, 1) == []
    assert at(11, 1) == at(20, 1) == [(1, "stall", "open")]
    assert at(21, 2) == [(1, "stall", "closed")]
    assert at(40, 2) == [(1, "stall", "closed"), (2, "stall", "open")]
    court.restart()
    assert [each.state for each in court.incidents()] == ["closed", "closed"]


@pytest.mark.parametrize("checkpoint", [b"", b"\xc1", msgspec.msgpack.encode({"version": 99})])
def test_a_checkpoint_that_cannot_be_read_means_the_beginning(checkpoint):
    court = Court()
    court.settle(0, *bare(1))
    court.judge.restore(0, 0, checkpoint)
    assert court.judge.checkpoint(0, 0) == Court().judge.checkpoint(0, 0)


def test_a_new_overflow_that_relu_swallows_is_the_origin_of_the_harm_in_its_step():
    def step(first, second):
        return (
            op("MatMul-op1", [first, 1], inputs=[[3, 4]]),
            op("ReLU-op2", [0, 1], inputs=[[first, 1]]),
            op("MatMul-op3", [second, 2], inputs=[[0, 1]]),
            parameter("w", [second, 2]),
        )

    court = Court()
    court.settle(0, *step(-1, 1))
    assert [(i.severity, i.node) for i in court.settle(1, *step(-INF, INF))] == [("critical", "MatMul-op1")]


def test_a_tensor_that_usually_holds_a_mask_can_be_an_origin():
    def step(shifted, weight):
        scores = [1, -INF]
        return (
            op("Sub-op1", shifted, inputs=[scores]),
            op("Exp-op2", [1, weight], inputs=[shifted]),
            parameter("w", [weight]),
        )

    court = Court()
    assert not alarms(court.settle(0, *step([0, -INF], 0)))
    assert [(i.node, i.iteration) for i in alarms(court.settle(1, *step([NAN, -INF], NAN)))] == [("Sub-op1", 1)]


def test_overflows_far_apart_in_a_dump_of_overflows_only_are_no_series():
    court = Court()
    for n in range(12):
        court.settle(n * 2000 + n % 3, *scaled(n, 1024, overflow=True)[:2], parameter("scale_sense", 1024))
    assert [incident.severity for incident in court.incidents()] == ["info"]


def test_a_spike_that_leads_to_a_nan_becomes_that_incident():
    def step(loss):
        return op("Default_ReduceMean-op0", np.array(loss, np.float32)), parameter("w", [1, 2])

    court = Court()
    for iteration in range(8):
        court.settle(iteration, *step(1 + iteration / 16))
    (spike,) = court.settle(8, *step(1e9))
    (fault,) = court.settle(9, *step(INF))
    assert (spike.kind, fault.kind, fault.id, fault.iteration, fault.onset) == ("spike", "non_finite", spike.id, 9, 8)
    assert "spike" in fault.story[0]


def rectified(n, loss=1.0, batch=1.0, alive=True):
    return (
        op("Default_ReLU-op0", [0.5 * alive, 0]),
        op("Default_MatMul-op0", [0.75, 0.25]),
        op("Default_ReduceMean-op0", np.array(loss + n / 16, np.float32)),
        parameter("inputs0", [batch, -0.5]),
        parameter("w", [1 + n / 64, 2]),
    )


@pytest.mark.parametrize(
    ("loss", "batch", "named"), [(700, 1, ("dead_activation", 9)), (700, 300, ("spike", 8)), (1e5, 1, ("spike", 8))]
)
def test_a_mild_spike_that_kills_a_layer_is_named_for_the_layer(loss, batch, named):
    court = Court()
    for n in range(8):
        court.settle(n, *rectified(n))
    (spike,) = court.settle(8, *rectified(8, loss, batch))
    for n in range(9, 16):
        court.settle(n, *rectified(n, alive=False))
    (fault,) = court.stored
    assert (fault.kind, fault.iteration, fault.id, fault.onset) == (*named, spike.id, 8)
    (fault,) = court.settle(0, *rectified(0), execution=1)
    assert (fault.kind, fault.iteration, fault.state) == (*named, "closed")


def test_a_spike_on_all_ranks_is_named_for_the_rank_whose_batch_brought_it():
    court = Court()
    for n in range(9):
        for rank in range(3):
            court.settle(
                n, *rectified(n, 1e5 if n == 8 else 1, 300 if (n, rank) == (8, 2) else 1 + rank / 8), rank=rank
            )
    assert gist(court.stored) == [("spike", "warning", 2, 8, "inputs0", None)]


def test_a_layer_that_revives_for_two_steps_is_one_incident():
    court = Court()
    for n, state in enumerate("......DDDDDD..DDDDDD"):
        court.settle(n, *rectified(n, alive=state == "."))
    assert [(i.kind, i.iteration, i.state) for i in court.stored] == [("dead_activation", 6, "open")]


def test_a_scaler_is_known_by_its_test_where_names_do_not_show_the_backward_pass():
    court = Court()
    for n, value in enumerate([0.5, 0.5, INF, 0.5]):
        gradient = [value, 0.125]
        court.settle(
            n,
            op("Cast-op7", gradient, inputs=[[7e4, 0.125]]),
            op("IsFinite-op8", [1, 0], inputs=[gradient]),
            parameter("fc.weight", [0.5 + n // 3, 0.25]),
            parameter("scale_sense", 1024),
        )
    assert [incident.severity for incident in court.stored] == ["info"]


def test_a_loss_scale_under_a_name_of_the_users_own_is_no_weight_that_moves():
    court = Court()
    for n in range(12):
        *tensors, _ = scaled(min(n, 4), 0, overflow=n >= 4)
        court.settle(n, *tensors, parameter("amp_factor", 2.0 ** (20 - max(n - 3, 0))))
    assert [(i.kind, i.iteration) for i in alarms(court.stored)] == [("persistent_overflow", 4)]


def test_a_batch_under_a_name_of_the_users_own_is_no_weight():
    court = Court()
    for n in range(4):
        batch, read = [INF if n == 3 else n + 2, -3], [0.5 + n / 64, 0.25]
        weight = [NAN if n == 3 else 0.5 + (n + 1) / 64, 0.25]
        court.settle(
            n,
            op("Default_MatMul-op0", [batch[0] * 2, 1], inputs=[batch, read]),
            op("Default_ApplyMomentum-op0", weight, inputs=[weight, [0.1, 0.2], [0.01], [batch[0] * 2, 1]]),
            parameter("features", batch),
            parameter("fc_weight", weight),
        )
    assert gist(court.stored) == [("non_finite", "critical", 0, 3, "Default_MatMul-op0", "batch")]
    assert "(features)" in court.stored[0].summary


def test_a_warning_about_half_a_step_stands_when_the_value_enters_the_backward_pass():
    def step(value):
        return (
            op("Default_Log-op0", [value, 1], inputs=[[-1, 2]]),
            op("Gradients_Default_Mul-op0", [value, 2], inputs=[[value, 1]]),
            op("Default_ApplyMomentum-op0", [1, 2], inputs=[[1, 2], [0.1, 0.2], [0.01], [0.3, 0.4]]),
        )

    court = Court()
    court.settle(0, *step(0.5))
    shown = [[(i.id, i.severity) for i in court.preview(1, *step(NAN)[:end])] for end in (1, 2, 3)]
    assert shown == [[(1, "warning")]] * 3


def test_a_stored_mask_does_not_blind_the_detectors():
    court = Court()
    for n in range(12):
        court.settle(n, *rectified(n, alive=n < 6), parameter("causal", [0, -INF]))
    assert gist(court.stored) == [("dead_activation", "warning", 0, 6, "Default_ReLU-op0", None)]
    assert court.judge.trends(0, 0).weight_norm == pytest.approx(np.hypot(1 + 11 / 64, 2))
