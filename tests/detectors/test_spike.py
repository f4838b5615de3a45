import math

import numpy as np
import pytest

from tests.support.staged import Stage


@pytest.mark.parametrize("reported", [False, True])
def test_a_large_batch_is_named_after_five_steps_of_history(reported):
    stage = Stage(reported=reported).step(5).step(batch=[300, -200], relu=[250, 0], loss=4e4)
    assert stage.found == [("spike", "batch", 5, "open")]
    assert "batch" in stage.finding.reason
    assert [seen.statistics.max for seen in stage.finding.evidence] == [300]
    assert "loss rose to 4e+04" in stage.finding.summary


def test_the_first_operator_that_leapt_is_named_when_batch_and_weights_are_as_usual():
    assert Stage().step(6).step(relu=[900], sigmoid=[500], loss=1e5).found == [("spike", "relu", 6, "open")]


def test_the_loss_is_named_when_nothing_else_leapt():
    assert Stage().step(6).step(loss=2000).found == [("spike", "loss", 6, "open")]


def test_a_spike_is_dated_from_the_update_that_caused_it():
    stage = Stage().step(8).step(last=np.full(8, 30.0))
    assert stage.found == []
    assert stage.step(last=np.full(8, 31.0), loss=9000).found == [("spike", "last", 8, "open")]


def test_weights_or_gradients_can_spike_while_the_loss_does_not():
    assert Stage().step(6).step(first=[1e9]).found == [("spike", "first", 6, "open")]
    assert Stage().step(6).step(first_gradient=[1e6]).found == [("spike", "first_gradient", 6, "open")]


def test_a_climb_over_several_steps_does_not_become_its_own_history():
    stage = Stage().step(10)
    for step in range(1, 9):
        stage.step(loss=1.5 * 3**step)
    assert [(kind, state) for kind, _, _, state in stage.found] == [("spike", "open")]
    assert 10 <= stage.finding.iteration <= 12


def test_it_stays_open_while_the_loss_is_high_and_a_later_spike_is_another():
    stage = Stage().step(6).step(30, loss=1e4)
    assert (stage.finding.state, stage.finding.hits, stage.finding.last_iteration) == ("open", 30, 35)
    stage.step(3).step(loss=1e4)
    assert stage.found == [("spike", "loss", 6, "closed"), ("spike", "loss", 39, "open")]


def test_a_hard_batch_after_convergence_is_no_spike():
    assert Stage().step(5).step(40, loss=1e-5).step(loss=0.7).found == []


def test_a_run_with_outliers_of_its_own_is_given_room():
    stage = Stage()
    for loss in [0.01, 3, 0.01, 0.02, 0.01, 0.01, 8, 0.01, 0.01, 20]:
        stage.step(loss=loss)
    assert stage.found == []


def test_evaluation_neither_alarms_nor_enters_the_history():
    stage = Stage().step(6).evaluate(20, loss=1e5)
    assert stage.found == []
    assert stage.step(loss=1e4).found == [("spike", "loss", 26, "open")]


def test_non_finite_steps_do_not_enter_the_history():
    stage = Stage().step(3).step(4, loss=math.inf, first_gradient=[math.nan]).step(2)
    assert stage.found == []
    assert stage.step(loss=1e4).found == [("spike", "loss", 9, "open")]
