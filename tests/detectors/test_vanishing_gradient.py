import math

import numpy as np
import pytest

from tests.support.staged import WEIGHTS, Stage


def everywhere(size):
    return {f"{weight}_gradient": [size] for weight in WEIGHTS}


@pytest.mark.parametrize("reported", [False, True])
def test_the_weight_nearest_the_loss_is_named_with_the_saturated_layer(reported):
    stage = Stage(reported=reported).step(3).step(5, first_gradient=[1e-14], gain_gradient=[1e-13], sigmoid=[0, 1])
    assert stage.found == [("vanishing_gradient", "gain", 3, "open")]
    assert stage.finding.reason == "sigmoid is saturated."
    assert stage.step(50, first_gradient=[1e-14]).finding.state == "open"
    assert stage.step().finding.state == "closed"


def test_all_gradients_vanishing_under_a_high_loss_is_a_fault():
    assert Stage().step(5).step(5, **everywhere(1e-12)).found == [("vanishing_gradient", "last", 5, "open")]


def test_gradients_that_fall_with_the_loss_are_convergence():
    assert Stage().step(5).step(20, loss=1e-9, **everywhere(1e-9)).found == []


def test_exact_zeros_are_an_unused_head_unless_something_is_saturated():
    assert Stage().step(5).step(30, last_gradient=[0]).found == []
    assert Stage().step(5).step(5, first_gradient=[0], sigmoid=[1]).found == [
        ("vanishing_gradient", "first", 5, "open")
    ]


def test_a_gradient_that_was_only_ever_rounding_noise_cannot_vanish():
    assert Stage().step(5, gain_gradient=[1e-9]).step(20, gain_gradient=[1e-17]).found == []


def test_neither_a_spike_nor_an_overflow_sets_the_level():
    stage = Stage({"spike": {"enable": False}}).step(5).step(first_gradient=[1e6])
    assert stage.step(3, first_gradient=[math.inf, 1e30]).step(20).found == []


def test_weight_decay_that_is_added_to_the_gradient_does_not_hide_it():
    stage, weight = Stage().step(5), np.linspace(-1, 2, 8)
    for _ in range(5):
        stage.step(first_before=weight, first_gradient=0.01 * weight + 1e-13, sigmoid=[0, 1])
        weight = 0.99 * weight
    assert stage.found == [("vanishing_gradient", "first", 5, "open")]


def test_a_shallow_fall_becomes_the_new_normal():
    assert Stage().step(5).step(40, first_gradient=[3e-5]).step(10, first_gradient=[3e-7]).found == []


def test_steps_without_gradients_neither_count_nor_interrupt():
    stage = Stage().step(4)
    for _ in range(4):
        assert stage.found == []
        stage.step(first_gradient=[1e-12]).evaluate(2)
    assert stage.found == [("vanishing_gradient", "first", 4, "open")]
