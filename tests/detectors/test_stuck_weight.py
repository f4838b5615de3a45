import math

import numpy as np
import pytest

from dumpwatch.graph.model_graph import Capabilities
from tests.support.staged import WEIGHTS, Stage

HALF, ONES = np.ones(8, np.float16), np.ones(8)


@pytest.mark.parametrize("reported", [False, True])
def test_rounding_is_named_from_the_very_first_update(reported):
    stage = Stage(reported=reported).step(7, gain=HALF)
    assert stage.found == [("stuck_weight", "gain", 0, "open")]
    assert "Rounding to float16" in stage.finding.reason
    assert stage.step().finding.state == "closed"


def test_without_the_value_before_it_shows_in_the_second_step():
    assert Stage().step(8, gain=HALF, gain_before=None).found == [("stuck_weight", "gain", 1, "open")]


def test_a_weight_with_no_update_is_told_apart_from_rounding():
    stage = Stage().step(4).step(8, gain=ONES, gain_rate=None)
    assert stage.found == [("stuck_weight", "gain", 5, "open")]
    assert "optimizer" in stage.finding.reason


def test_a_whole_model_can_be_stuck():
    stage = Stage().step(8, **dict.fromkeys(WEIGHTS, HALF))
    assert "3 weights" in stage.finding.summary


@pytest.mark.parametrize(
    "excuse",
    [
        {"gain_gradient": None, "gain_rate": None},
        {"gain_rate": 0},
        {"gain_gradient": [0]},
        {"gain_gradient": [1e-9]},
        {"first_gradient": [math.inf]},
    ],
    ids=["frozen", "rate of zero", "unused", "noise", "skipped"],
)
def test_a_weight_that_is_not_asked_to_move_stays_quiet(excuse):
    assert Stage().step(30, gain=HALF, **excuse).found == []


def test_warm_up_stays_quiet_until_it_is_over():
    stage = Stage()
    for step in range(20):
        stage.step(gain=HALF, gain_rate=step * 1e-5)
    assert stage.found == []
    assert stage.step(3, gain=HALF, gain_rate=19e-5).found == [("stuck_weight", "gain", 1, "open")]


def test_the_end_of_a_schedule_stays_quiet():
    stage = Stage().step(5)
    for step in range(20, -1, -1):
        stage.step(gain=HALF, gain_rate=step * 1e-6)
    assert stage.step(10, gain=HALF, gain_rate=0).found == []
    assert Stage().step(5).step(30, gain=ONES, gain_rate=1e-4).found == []


def test_a_rate_that_is_cut_too_low_for_half_precision_is_dated_from_the_cut():
    stage = Stage().step(5).step(gain=HALF).step(7, gain=HALF, gain_rate=5e-5)
    assert stage.found == [("stuck_weight", "gain", 6, "open")]


def test_float32_that_has_converged_stays_quiet():
    assert Stage().step(30, gain=ONES, gain_gradient=[5e-5]).found == []


def test_long_accumulation_stays_quiet():
    waiting = dict.fromkeys(WEIGHTS, HALF) | {f"{weight}_rate": None for weight in WEIGHTS}
    assert Stage().step(30, **waiting).found == []


def test_accumulation_does_not_delay_it_beyond_eight_steps():
    stage = Stage()
    for _ in range(4):
        stage.step(gain=HALF).step(gain=HALF, gain_gradient=None, gain_rate=None)
    assert stage.found == [("stuck_weight", "gain", 0, "open")]


def test_rounded_statistics_of_varied_values_prove_nothing():
    varied = np.linspace(-1, 1, 4000)
    assert Stage(reported=True).step(30, gain=varied.astype(np.float16)).found == []
    assert Stage(reported=True).step(30, gain=varied, gain_gradient=np.eye(1, 4000)).found == []
    assert Stage().step(30, gain=varied.astype(np.float16)).found == [("stuck_weight", "gain", 1, "open")]


def test_a_weight_that_is_recorded_before_its_update_is_dated_after_the_skipped_steps():
    stage = Stage()
    stage.shows = Capabilities(weights_before_update=True)
    unapplied = {weight + part: None for weight in WEIGHTS for part in ("_gradient", "_rate")}
    stage.step(3, gain=HALF, gain_before=None, backward=[math.inf], **unapplied).step(8, gain=HALF, gain_before=None)
    assert stage.found == [("stuck_weight", "gain", 3, "open")]
