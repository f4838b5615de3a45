"""What people who debug training have reported, each as a small msprobe dump."""

import pytest

from tests.support.court import INF, NAN, alarms, backward, forward, gist, record, tensor
from tests.support.live import checked


def training_step(n, middle=None, *, batch=None, loss=None, gradient=None, scale=None, update=True, after=None):
    """A linear layer, the calls in `middle`, a loss, the backward pass and an update. `n` counts the updates so far."""
    weight = tensor(0.5 + n / 64, -0.25, 0.125, 0.75, grad=True)
    hidden = tensor(1.5, -2.5 - n / 32, 0.25, grad=True)
    calls = {"Functional.linear.0.forward": forward([batch or tensor(0.3, -0.7), weight], hidden)}
    calls |= middle(hidden) if middle else {}
    last = next(reversed(calls.values()))["output"] or [hidden]
    loss = tensor(1.25 if loss is None else loss, grad=True)
    calls["Functional.mse_loss.0.forward"] = forward([last[0], tensor(1.1, 2.2, 3.3)], loss)
    if scale:
        scaled = tensor(loss["Max"] * scale, grad=True)
        calls["Tensor.__mul__.0.forward"] = forward([loss, tensor(scale)], scaled)
        calls["Tensor.__mul__.0.backward"] = backward([tensor(1)], tensor(scale))
    spoilt = not abs(loss["Max"]) < INF
    incoming = tensor(*[NAN if spoilt else 0.1] * 2, 0.3)
    calls["Functional.mse_loss.0.backward"] = backward([tensor(scale or 1)], incoming)
    gradient = gradient or tensor(NAN if spoilt else 0.2, 0.4, -0.1, 0.3)
    calls["Functional.linear.0.backward"] = backward([incoming], gradient)
    more = after(gradient) if after else {}
    calls |= more
    gradient = next(reversed(more.values()))["output"][0] if more else gradient
    if update:
        finite = abs(gradient["Mean"]) < INF
        updated = tensor(0.5 + (n + 1) / 64 if finite else NAN, -0.25, 0.125, 0.75, grad=True)
        calls["Tensor.add_.0.forward"] = forward([weight, gradient], updated)
    return calls


def run(root, steps, rank=0):
    for number, calls in enumerate(steps):
        record(root, number, calls, rank)
    return checked(root).incidents


def exp(result):
    def calls(hidden):
        return {"Torch.exp.0.forward": forward([hidden], tensor(result, 0.1, 1.3, grad=True))}

    return calls


def attention(first=0.6, then=None):
    def calls(hidden):
        masked, weights = tensor(1.5, -INF, 0.25, grad=True), tensor(first, 0, 0.4, grad=True)
        return {
            "Tensor.masked_fill.0.forward": forward([hidden], masked),
            "Torch.softmax.0.forward": forward([masked], weights),
            **(then(weights) if then else {}),
        }

    return calls


def guarded_log(result):
    def calls(hidden):
        inner = tensor(0.4, result, -1.4, grad=True)
        return {
            "Torch.log.0.forward": forward([hidden], inner),
            "Torch.where.0.forward": forward([inner], tensor(0.4, 0, -1.4, grad=True)),
        }

    return calls


def overflowing(n, scale):
    return training_step(n, gradient=tensor(INF, 0.4, -0.1, 0.3, dtype="float16"), scale=scale, update=False)


def test_a_nan_in_the_backward_pass_is_followed_back_to_the_exp_that_overflowed(tmp_path):
    found = run(tmp_path, [training_step(0, exp(4.5)), training_step(1, exp(INF), loss=INF)])
    assert gist(found) == [("non_finite", "critical", 0, 1, "Torch.exp.0.forward", "computed")]


def test_a_backward_call_with_finite_input_points_to_its_forward_call(tmp_path):
    def hidden_overflow(hidden):
        big = tensor(INF, 0.1, 1.3, grad=True)
        return exp(INF)(hidden) | {"Torch.tanh.0.forward": forward([big], tensor(1, 0.1, 0.9, grad=True))}

    calls = training_step(1, hidden_overflow, gradient=tensor(NAN, 0, 0, 0))
    spoilt = tensor(NAN, 0, 0)
    calls["Functional.linear.0.backward"]["input"] = [spoilt]
    items = list(calls.items())
    items.insert(-2, ("Torch.exp.0.backward", backward([tensor(0, 0.1, 0.2)], spoilt)))
    found = run(tmp_path, [training_step(0, exp(4.5)), dict(items)])
    assert gist(found) == [("non_finite", "critical", 0, 1, "Torch.exp.0.forward", "computed")]


@pytest.mark.parametrize("culprit", [0, 1, 2])
def test_a_nan_that_all_reduce_spreads_is_one_incident_on_the_rank_that_made_it(tmp_path, culprit):
    def reduce(result):
        return lambda own: {"Distributed.all_reduce.0.forward": forward([own], tensor(result, 0.1, 0.2, 0.3))}

    for rank in range(3):
        bad = rank == culprit
        record(tmp_path, 0, training_step(0, exp(4.5), after=reduce(0.5)), rank)
        record(tmp_path, 1, training_step(1, exp(INF if bad else 4), loss=INF if bad else 1, after=reduce(NAN)), rank)
    (incident,) = checked(tmp_path).incidents
    assert gist([incident]) == [("non_finite", "critical", culprit, 1, "Torch.exp.0.forward", "computed")]
    assert incident.ranks == (0, 1, 2)


def test_an_incident_carries_shape_type_inputs_and_the_users_own_line(tmp_path):
    def log(hidden):
        return {"Torch.log.0.forward": forward([hidden], tensor(0.4, NAN, -1.4, grad=True))}

    frames = [
        "File /env/lib/python3.11/site-packages/torch/nn/functional.py, line 9, in log, \n return torch.log(x)",
        "File /home/me/model.py, line 41, in forward, \n y = F.log(x)",
    ]
    record(tmp_path, 0, training_step(0, log, loss=NAN), stack={"0": [["Torch.log.0.forward"], frames]})
    (incident,) = checked(tmp_path).incidents
    assert incident.source == "model.py:41"
    assert "negative input (-2.5)" in incident.summary
    given, made = (seen.statistics for seen in incident.evidence)
    assert (given.shape, given.dtype, given.min, made.non_finite) == ((3,), "float32", -2.5, ("nan",))
    assert incident.path == ("Torch.log.0.forward", "Functional.mse_loss.0.forward")


def test_a_mask_raises_nothing_and_hides_no_later_fault(tmp_path):
    healthy = [training_step(n, attention(then=exp(2))) for n in range(3)]
    assert [(i.severity, i.hits) for i in run(tmp_path, healthy)] == [("info", 6)]
    record(tmp_path, 3, training_step(3, attention(then=exp(INF)), loss=INF))
    assert gist(checked(tmp_path).incidents) == [("non_finite", "critical", 0, 3, "Torch.exp.0.forward", "computed")]


def test_a_mask_that_first_appears_late_is_harmless_all_the_same(tmp_path):
    assert not alarms(run(tmp_path, [training_step(0), training_step(1), training_step(2, attention())]))


def test_an_inner_nan_that_never_reaches_the_result_is_quiet(tmp_path):
    found = run(tmp_path, [training_step(n, guarded_log(NAN)) for n in range(3)])
    assert [(i.severity, i.node) for i in found] == [("info", "Torch.log.0.forward")]


def test_a_guarded_nan_is_quiet_whenever_it_first_appears(tmp_path):
    found = run(tmp_path, [training_step(n, guarded_log(NAN if n >= 2 else 0.9)) for n in range(5)])
    assert [(i.severity, i.iteration) for i in found] == [("info", 2)]


def test_a_scalers_first_descent_is_counted_and_quiet(tmp_path):
    steps = [overflowing(0, 2.0 ** (24 - n)) for n in range(12)] + [training_step(n, scale=4096) for n in range(3)]
    assert [(i.severity, i.state, i.hits) for i in run(tmp_path, steps)] == [("info", "closed", 12)]


def test_an_overflow_whose_update_is_applied_is_critical(tmp_path):
    steps = [training_step(0, scale=1024), training_step(1, gradient=tensor(INF, 0.4, -0.1, 0.3), scale=1024)]
    assert gist(run(tmp_path, steps)) == [("non_finite", "critical", 0, 1, "Functional.linear.0.backward", "computed")]


def test_an_overflow_that_an_unrecorded_optimizer_applies_is_dated_from_its_own_step(tmp_path):
    ruined = training_step(2, loss=NAN, update=False)
    ruined["Functional.linear.0.forward"] = forward(
        [tensor(0.3, -0.7), tensor(NAN, 0, 0, 0, grad=True)], tensor(NAN, 0, 0, grad=True)
    )
    found = run(tmp_path, [training_step(0, update=False), overflowing(1, None), ruined])
    assert gist(found) == [("non_finite", "critical", 0, 1, "Functional.linear.0.backward", "computed")]
    assert len(found) == 1


def test_a_thousandfold_rise_of_a_finite_loss_alerts(tmp_path):
    found = run(tmp_path, [training_step(n, loss=9 + n / 8 if n != 7 else 15_800) for n in range(9)])
    assert [(i.kind, i.iteration) for i in alarms(found)] == [("spike", 7)]


@pytest.mark.parametrize("good_steps", [0, 3])
def test_a_scale_that_halves_to_nothing_escalates(tmp_path, good_steps):
    steps = [training_step(n, scale=4096) for n in range(good_steps)]
    steps += [overflowing(good_steps, 2.0 ** (12 - n)) for n in range(14)]
    (incident,) = run(tmp_path, steps)
    assert (incident.kind, incident.severity, incident.iteration) == ("persistent_overflow", "critical", good_steps)


@pytest.mark.parametrize("call", ["Distributed.recv", "Distributed.broadcast", "Distributed.scatter", "Tensor.copy_"])
@pytest.mark.parametrize("allocated", [False, True])
def test_a_buffer_that_holds_no_data_yet_raises_nothing(tmp_path, call, allocated):
    def receive(garbage):
        def calls(hidden):
            buffer = tensor(garbage, 0, 1e-40)
            made = {"Torch.empty_like.0.forward": forward([hidden], buffer)} if allocated else {}
            return made | {f"{call}.0.forward": forward([buffer], tensor(0.1, 0.2, 0.3))}

        return calls

    found = run(tmp_path, [training_step(n, receive(NAN if n == 2 else 0)) for n in range(4)])
    assert [incident.severity for incident in found] == ["info"]


@pytest.mark.parametrize("healthy_steps", [0, 2])
def test_a_wholly_masked_row_is_the_softmaxs_doing(tmp_path, healthy_steps):
    steps = [training_step(n, attention()) for n in range(healthy_steps)]
    found = run(tmp_path, [*steps, training_step(healthy_steps, attention(NAN), loss=NAN)])
    assert gist(found) == [("non_finite", "critical", 0, healthy_steps, "Torch.softmax.0.forward", "computed")]
    assert "row is masked" in alarms(found)[0].reason


def test_minus_infinity_that_was_computed_is_followed_back_unlike_a_mask(tmp_path):
    def entropy(hidden):
        logs = tensor(0.4, -INF, -1.4, grad=True)
        return {
            "Torch.log.0.forward": forward([hidden], logs),
            "Torch.mul.0.forward": forward([logs, hidden], tensor(NAN, 0, 0, grad=True)),
        }

    assert [i.node for i in run(tmp_path, [training_step(0, entropy, loss=NAN)])] == ["Torch.log.0.forward"]


@pytest.mark.parametrize(("scale", "severities"), [(None, ["warning"]), (1024, ["info"])])
def test_a_last_step_that_overflows_is_harmless_only_if_a_scaler_is_shown(tmp_path, scale, severities):
    # No update is recorded in any step, as with a fused optimizer.
    steps = [training_step(n, scale=scale, update=False) for n in range(2)]
    assert [incident.severity for incident in run(tmp_path, [*steps, overflowing(2, scale)])] == severities


def test_a_stuck_weight_that_only_its_update_shows_is_found(tmp_path):
    gain = tensor(1, 1, 1, grad=True, dtype="bfloat16")
    update = {"Tensor.add_.1.forward": forward([gain, tensor(0.2, -0.1, 0.3, dtype="bfloat16")], gain)}
    found = run(tmp_path, [training_step(n) | update for n in range(10)])
    assert gist(found) == [("stuck_weight", "warning", 0, 0, "Tensor.add_.1.forward", None)]


def test_with_a_fused_optimizer_the_backward_call_shows_that_a_gradient_vanished(tmp_path):
    faint = tensor(2e-12, 4e-12, -1e-12, 3e-12)
    found = run(tmp_path, [training_step(n, gradient=faint if n >= 5 else None, update=False) for n in range(10)])
    assert gist(found) == [("vanishing_gradient", "warning", 0, 5, "Functional.linear.0.forward", None)]
