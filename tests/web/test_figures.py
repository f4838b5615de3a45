"""What the curves and the weights are drawn from."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dumpwatch import config, table
from dumpwatch.runs import extremes, finished
from dumpwatch.web import curves, series, weights
from tests.support.logs import Writer, trainer_state
from tests.support.web import states_of


@given(length=st.integers(1, 3000), window=st.integers(1, 200), seed=st.integers(0, 99))
def test_thinning_keeps_every_windows_extremes_and_where_it_is_first_not_finite(length, window, seed):
    random, points = np.random.default_rng(seed), np.zeros(length, table.POINT)
    points["loss"] = random.choice([np.nan, np.inf, -np.inf, 1], length, p=[0.01, 0.01, 0.01, 0.97])
    points["loss"] *= random.random(length)
    points["nan"] = np.isnan(points["loss"])
    kept = extremes(points, window)
    assert (kept[0], kept[-1]) == (0, length - 1)
    for start in range(0, length, window):
        values, own = points["loss"][start : start + window], points["loss"][kept[kept // window == start // window]]
        if (finite := np.isfinite(values)).any():
            assert {values[finite].min(), values[finite].max()} <= set(own.tolist())
        assert finite.all() or start + finite.argmin() in kept


def test_a_long_history_keeps_its_spike():
    rows = table.of_numbers(np.where(np.arange(50_000) == 123, 9.0, 1.0))
    points, kept = series.thinned(np.arange(len(rows)), rows, 1000)
    assert len(kept) <= 1100 and points[kept["max"].argmax()] == 123


def test_a_report_holds_the_extremes_and_every_step_near_an_incident(tmp_path, monkeypatch):
    monkeypatch.setattr(curves, "WINDOWS_IN_REPORT", 20)
    losses = np.random.default_rng(0).uniform(2, 2.1, 3000)
    losses[500], losses[2000:] = 1.9, np.nan
    Writer(tmp_path).losses(losses.tolist())
    with finished.check(str(tmp_path), config.load()) as report:
        drawn = curves.in_detail(report.view.reader, 0, report.status.incidents)
    assert {0, 500, *range(1750, 2250), 2999} <= set(drawn.iteration) and len(drawn.iteration) < 600
    assert (drawn.steps, list(drawn.values), drawn.values["loss"][-1]) == (3000, ["loss"], "NaN")
    assert [(mark.iteration, mark.kind) for mark in drawn.marks] == [(2000, "critical")]


def test_a_trainers_checkpoints_are_marked(tmp_path):
    for folder, steps in (("checkpoint-20", 20), ("checkpoint-40", 40), ("checkpoint-best", 20)):
        trainer_state(tmp_path / folder, [2 - step / 100 for step in range(steps)])
    with finished.check(str(tmp_path), config.load()) as report:
        marks = curves.within(report.view.reader, 0, (), 0, 99).marks
    assert sorted((each.iteration, each.text) for each in marks if each.kind == "checkpoint") == [
        (step, f"Checkpoint {tmp_path}/checkpoint-{step}") for step in (20, 40)
    ]


@pytest.mark.parametrize(
    ("name", "grid", "state", "expected"),
    [
        ("dead_relu", 0, "zero", {"fc1_weight", "fc1_bias", "fc2_weight", "fc2_bias", "head_weight"}),
        ("stuck_weight", 1, "zero", {"gain"}),
    ],
)
def test_a_layer_that_stops_learning_stands_out(samples, name, grid, state, expected):
    with finished.check(str(samples("zoo") / name), config.load()) as report:
        drawn = weights.draw(report.view.reader, 0, report.status.incidents[0]).grids[grid]
    assert {weight for weight, states in states_of(drawn).items() if states[-1] == state} == expected
    assert drawn.spans[drawn.onset][0] == report.status.incidents[0].iteration
