"""The loss and the gradient norm are the job's own, in a rank's trends and in the history."""

import math

import pytest

from dumpwatch import config
from dumpwatch.runs import finished, history
from dumpwatch.runs.stored import stored
from tests.support.court import backward, forward, record, tensor
from tests.support.live import Live


def figures(root):
    """The last loss and gradient norm, having made sure that the history and the trends agree."""
    with finished.check(str(root), config.load()) as report:
        trends = report.status.ranks[0].trends
        for name in ("loss", "gradient_norm", "weight_norm"):
            (series,) = history.query(report.view.reader, name).series
            assert series.mean[-1] == pytest.approx(getattr(trends, name), rel=1e-6)
    return trends.loss, trends.gradient_norm


@pytest.mark.parametrize(
    ("path", "loss", "norm"),
    [
        # The dump holds the loss of only one of its two micro-batches, which stands for both.
        ("practice/hf_accumulation_metrics", pytest.approx(4.02, rel=0.04), 1.72),
        ("practice/gpt2_full_tied_gradnorm", pytest.approx(4.53, abs=0.01), 21.2),
        ("practice/hf_nozero", pytest.approx(3.44, abs=0.01), 31.3),
    ],
)
def test_the_figures_are_those_that_the_trainer_logged(samples, path, loss, norm):
    archive, name = path.split("/")
    assert figures(samples(archive) / name) == (loss, pytest.approx(norm, rel=0.003))


def micro_batch(number, loss, weight, gradient, divisor=2):
    weight, hidden = tensor(weight, 0.25, grad=True), tensor(loss, 1, 2, grad=True)
    whole, share = tensor(loss, grad=True), tensor(loss / divisor, grad=True)
    return {
        f"Module.fc.Linear.forward.{number}": forward([tensor(1, 2, 3)], hidden, parameters={"weight": weight}),
        f"Functional.mse_loss.{number}.forward": forward([hidden], whole),
        f"Tensor.__truediv__.{number}.forward": forward([whole], share),
        f"Tensor.__truediv__.{number}.backward": backward([tensor(1)], tensor(1 / divisor)),
        f"Module.fc.Linear.parameters_grad.{number}": {"weight": [tensor(*gradient)]},
    }


def test_the_losses_of_a_steps_micro_batches_add_up_and_the_last_gradient_holds_them_all(tmp_path):
    for step in range(2):
        record(tmp_path, step, micro_batch(0, 3, step, [1, 1]) | micro_batch(1, 5, step, [3, 4]))
    assert figures(tmp_path) == (4, 5)


@pytest.mark.parametrize(("period", "loss"), [(2, 3), (1, 1.5)])
def test_a_loss_that_is_divided_by_the_steps_to_an_update_is_undivided(tmp_path, period, loss):
    for step in range(6):
        record(tmp_path, step, micro_batch(0, 3, 1 + step // period, [1, 1]))
    assert figures(tmp_path) == (loss, pytest.approx(math.sqrt(2)))


def test_every_role_has_a_history_also_in_a_stopped_daemons_state(samples, tmp_path):
    live = Live(samples("reports") / "bn_stats_poisoned", tmp_path)
    live.settle()
    live.close()
    wanted = {"Loss": 1, "weights": 6, "gradient": 6, "batch": 2, "scale": 1, "running statistics": 2}
    with stored(tmp_path) as (reader,):
        assert {name: len(history.query(reader, name).series) for name in wanted} == wanted
        assert history.query(reader, "loss").series[0].iteration == [n for n in range(15) if n not in (3, 10)]
        assert "does not show the learning rate" in history.query(reader, "lr").problem
