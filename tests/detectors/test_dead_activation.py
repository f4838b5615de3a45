import math

import numpy as np
import pytest

from dumpwatch import table
from dumpwatch.graph import Role
from tests.support.staged import Stage

ZEROS = np.zeros(8)


@pytest.mark.parametrize("reported", [False, True])
def test_it_is_dated_from_the_first_dead_step_and_closes_on_revival(reported):
    stage = Stage(reported=reported).step(3).step(4, relu=ZEROS)
    assert stage.found == []
    assert stage.step(relu=ZEROS).found == [("dead_activation", "relu", 3, "open")]
    assert stage.finding.evidence[0].statistics.max == 0
    assert stage.step().found == [("dead_activation", "relu", 3, "closed")]


def test_the_first_of_several_dead_layers_is_named():
    stage = Stage()
    stage.add("later", "relu_", Role.ACTIVATION)
    assert stage.step(4, later=[1]).step(6, relu=ZEROS, later=ZEROS).found == [("dead_activation", "relu", 4, "open")]


@pytest.mark.parametrize("record", ["Functional.relu.0.backward", "Module.act.ReLU.backward.0"])
def test_a_gradient_of_zeros_is_no_dead_activation(record):
    stage = Stage()
    stage.add(record, "relu", Role.GRADIENT)
    assert stage.step(5, **{record: [1]}).step(9, **{record: [0]}).found == []


def test_a_smooth_rectifier_dies_just_below_zero():
    stage = Stage()
    stage.add("gelu", "GeLU", Role.ACTIVATION)
    assert stage.step(4, gelu=[1]).step(6, gelu=[-0.1, -0.01]).found == []
    assert stage.step(6, gelu=[-1e-12, 0]).found == [("dead_activation", "gelu", 10, "open")]


def test_a_layer_that_is_often_silent_for_a_while_is_given_longer():
    stage = Stage()
    for silent in (2, 4, 7, 9):
        stage.step(3).step(silent, relu=ZEROS)
    assert stage.found == []


def test_a_penalty_that_is_met_is_not_dead():
    stage = Stage()
    stage.add("excess", "relu", Role.ACTIVATION)
    stage.add("penalty", "mean", Role.ACTIVATION)
    assert stage.step(5, excess=[0.3], penalty=0.3).step(20, excess=[0], penalty=0).found == []


@pytest.mark.parametrize("excuse", [{"loss": 0}, {"first": [math.nan]}])
def test_zeros_that_follow_from_a_perfect_fit_or_from_nan_are_not_its_business(excuse):
    assert Stage().step(5).step(20, relu=ZEROS, **excuse).found == []


def test_a_layer_in_a_loop_is_alive_if_any_turn_is():
    stage = Stage().step(5)
    for _ in range(10):
        step = stage.make(relu=ZEROS)
        rows = table.join([stage._row("relu", [1.0]), step.rows])
        stage.detectors.settle(table.Step(rank=0, execution=0, iteration=step.iteration, rows=rows))
    assert stage.found == []
