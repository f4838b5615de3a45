"""The rules for curves, on made-up ones that each show one thing. `tests/logs/test_real_curves.py` has real ones."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dumpwatch.incidents.detectors import memory
from dumpwatch.incidents.detectors.curves import drift, spikes, zeros
from tests.support.live import checked
from tests.support.logs import Writer
from tests.support.staged import Stage

STEPS = np.arange(1500)
FALLING = 2 + 8 / np.sqrt(1 + STEPS / 10)


def noise(size, seed=0):
    return np.random.default_rng(seed).normal(0, size, len(STEPS))


def during(first, last=math.inf):
    return (first <= STEPS) & (last >= STEPS)


def ramp(first, length):
    return np.clip((STEPS - first) / length, 0, 1)


LOSS, NORM = FALLING + noise(0.03), np.exp(noise(0.2, seed=1))


@pytest.fixture
def judge(tmp_path):
    def incidents(loss=LOSS, settings=None, **others):
        Writer(tmp_path).curves(STEPS[: len(loss)], ({"loss": loss} if others.pop("named", True) else {}) | others)
        return checked(tmp_path, {"detectors": settings or {}}).incidents

    return incidents


def gist(incidents):
    return [(each.kind, each.severity, each.state, each.iteration) for each in incidents]


def test_a_small_spike_that_recovers_is_info_and_says_how_high_and_when(judge):
    (spike,) = judge(LOSS * (1 + 0.4 * during(700, 702) + 0.1 * during(701, 701)))
    assert gist([spike]) == [("spike", "info", "closed", 700)]
    assert spike.summary.endswith(
        "1.5 times its recent median. That began in iteration 700, and was over by iteration 703."
    )
    assert (spike.recovered_iteration, spike.story) == (703, ("The loss was highest in iteration 701.",))


def test_one_that_doubles_warns_and_knows_the_last_good_step(judge):
    (spike,) = judge(LOSS * (1 + 1.5 * during(700, 700)))
    assert (spike.severity, spike.last_good_iteration, spike.recovered_iteration) == ("warning", 699, 701)


@pytest.mark.parametrize("shift", [0, -6], ids=["positive", "negative"])
def test_a_small_leap_that_stays_is_one_open_warning(judge, shift):
    (leap,) = judge(LOSS + shift + 1.2 * during(900))
    assert gist([leap]) == [("spike", "warning", "open", 900)]
    assert "has not come back" in leap.summary


def test_a_log_of_a_dozen_points_shows_a_leap(judge):
    assert gist(judge([2.5, 2.1, 1.9, 1.85, 1.7, 1.72, 1.65, 1.6, 1.61, 1.55, 6.5, 6.4])) == [
        ("spike", "warning", "open", 10)
    ]


@pytest.mark.parametrize(
    ("loss", "norm", "words"),
    [
        (np.maximum(FALLING, FALLING[600]) + noise(0.03), NORM * 30 ** ramp(600, 600), "stalled"),
        (LOSS + 1.5 * ramp(600, 900), NORM, "turned back up"),
        (LOSS + ramp(600, 600) * np.sin(STEPS), NORM, "swung"),
    ],
    ids=["stalls", "turns up", "swings"],
)
def test_a_slow_divergence_is_dated_near_its_onset(judge, loss, norm, words):
    (found,) = judge(loss, grad_norm=norm)
    assert (found.kind, found.severity, found.state) == ("divergence", "warning", "open")
    assert words in found.summary
    assert 600 <= found.iteration <= 900


def test_a_network_that_learns_and_dies_at_once_is_not_said_to_recover(judge):
    loss = np.where(during(50), 2.3 + noise(0.01), (2.3 - 1.7 * ramp(8, 25)) * np.exp(noise(0.3)))
    assert [each.state for each in judge(loss) if each.is_alert] == ["open"]


def test_a_rare_task_with_a_higher_loss_soon_stops_warning(judge):
    found = judge(LOSS * np.where(STEPS % 70 == 69, 3, 1))
    assert 1 <= len(found) <= spikes.HABIT


def test_violent_spikes_never_become_a_habit(judge):
    found = judge(LOSS * np.where(STEPS % 100 == 69, 1000, 1))
    assert max(each.last_iteration for each in found if each.is_alert) == 1469


def test_a_divergence_that_ends_in_nan_is_the_start_of_that_incident(judge):
    (found,) = judge(np.where(during(1400), math.nan, LOSS + 1.5 * ramp(600, 900)))
    assert (found.kind, found.iteration) == ("non_finite", 1400)
    assert 600 <= found.first_iteration <= 900


def test_gradients_that_become_zero_are_a_collapse(judge):
    (found,) = judge(noise(0.1) * ~during(800), grad_norm=NORM * (noise(1) < 1) * ~during(800))
    assert gist([found]) == [("collapse", "warning", "open", 800)]


def test_a_loss_of_zero_with_no_norm_may_be_a_hidden_nan(judge):
    (found,) = judge(LOSS * ~during(800))
    assert gist([found]) == [("collapse", "warning", "open", 800)]
    assert "not finite as 0" in found.reason


@pytest.mark.parametrize("has_norm", [True, False])
def test_the_first_logged_loss_of_zero_that_passes_is_noted(judge, has_norm):
    sound = ~np.isin(STEPS, (800, 1200))
    (found,) = judge(LOSS * sound, **({"grad_norm": NORM * sound} if has_norm else {}))
    assert gist([found]) == [("collapse", "info", "closed", 800)]
    assert "exactly 0 in iteration 800" in found.summary and "not finite as 0" in found.reason


def test_a_loss_that_converges_to_zero_does_not_warn(judge):
    loss = np.maximum(1 - STEPS / 700, 0)
    assert gist(judge(loss, grad_norm=NORM * (loss > 0))) == [("collapse", "info", "open", 700)]


COSINE = 0.5 + 0.5 * np.cos(np.pi * (STEPS % 500) / 500)
QUIET = {
    "a plateau": {"loss": np.maximum(FALLING, 4) - ramp(1200, 200) + noise(0.03), "grad_norm": NORM},
    "a norm that grows as the loss falls": {"grad_norm": NORM * 20 ** ramp(0, 1500)},
    "drops at each epoch": {"loss": LOSS * 0.6 ** (STEPS // 400)},
    "lone gradient spikes": {"grad_norm": NORM * np.where(STEPS % 400 == 399, 1e9, 1)},
    "a norm that is never measured": {"grad_norm": 0 * NORM},
    "hard batches": {"loss": LOSS * np.where(STEPS % 300 == 299, 1.08, 1)},
    "hard batches near zero": {"loss": np.exp(-STEPS / 60) + 0.01 * np.exp(noise(1.3))},
    "warm restarts": {"loss": (0.3 + COSINE) * (1 + noise(0.01)) * FALLING, "lr": 1e-3 * (0.01 + COSINE)},
    "a GAN": {"loss": (0.7 + 3 * ramp(20, 400)) * np.exp(noise(0.1) + 0.2 * np.sin(STEPS / 30))},
    "a policy": {"loss": noise(0.1) * (1 + 8 * during(700, 740))},
    "a sparse loss": {"loss": np.abs(noise(1)) * (noise(1, seed=2) > 1.5)},
    "a value loss by its name": {"named": False, "critic_loss": LOSS + 9 * ramp(600, 200)},
    "a value loss by its company": {"loss": LOSS + 9 * ramp(600, 200), "rollout/ep_rew_mean": NORM},
}


@pytest.mark.parametrize("name", QUIET)
def test_it_stays_quiet_on(judge, name):
    assert gist(judge(**QUIET[name])) == []


def test_a_policy_s_lone_explosions_do_not_warn(judge):
    loss = STEPS / 3e4 * np.exp(noise(0.5)) * np.where(STEPS % 500 == 20, 1e7, 1)
    assert {each.severity for each in judge(loss)} == {"info"}


def test_a_rate_that_jumped_is_named_before_the_loss(judge):
    (spike,) = judge(LOSS * (1 + 3 * during(703, 720)), lr=1e-3 * np.minimum(STEPS / 50, 1) * (1 + 49 * during(700)))
    assert spike.summary.startswith("The learning rate jumped from 0.001 to 0.05 in iteration 700, and then the loss")
    assert (spike.node, spike.iteration, spike.last_good_iteration) == ("lr", 700, 699)


def test_so_is_one_that_brings_nan_at_once(judge):
    (found,) = judge(np.where(during(701), math.nan, LOSS), lr=1e-3 * (1 + 1e6 * during(700)))
    assert found.summary.endswith("A jump of the learning rate in iteration 700 led up to it.")


@pytest.mark.parametrize(
    ("odd", "node", "words"), [({"batch": [12, -9]}, "batch", "The batch at"), ({"last": [5.0]}, "last", "The weight")]
)
def test_so_are_an_odd_batch_and_a_weight_that_moved(odd, node, words):
    stage = Stage().step(40, loss=1.0).step(loss=1.0, **odd).step(loss=3.0)
    assert stage.found == [("spike", node, 40, "open")]
    assert stage.finding.summary.startswith(words)


@pytest.mark.parametrize(
    ("first", "factor", "expected"),
    [(900, 1, []), (300, 1, []), (0, 1, []), (900, 1.3, [900]), (300, 1.3, [300])],
)
def test_a_resumed_job_is_held_to_the_level_of_its_checkpoint(tmp_path, first, factor, expected):
    Writer(tmp_path / "a", ago=90).losses(LOSS[:950])
    Writer(tmp_path / "b", ago=30, process=8).losses(
        factor * (FALLING + noise(0.03, seed=3))[first : first + 100], first
    )
    incidents = checked(tmp_path).incidents
    assert gist(incidents) == [("spike", "warning", "open", step) for step in expected]
    assert all(each.execution == 1 and each.summary.startswith("After the resume") for each in incidents)


def test_so_is_one_that_had_logged_only_a_few_points(tmp_path):
    Writer(tmp_path / "a", ago=90).losses(LOSS[300:312], first=300)
    Writer(tmp_path / "b", ago=30, process=8).losses(LOSS[:3], first=311)
    assert gist(checked(tmp_path).incidents) == [("spike", "warning", "open", 311)]


@pytest.mark.parametrize("kind", ["divergence", "collapse"])
def test_a_fault_that_a_resume_does_not_mend_is_still_open(tmp_path, kind):
    curves = {"loss": LOSS + 1.5 * ramp(300, 700) * (kind == "divergence"), "grad_norm": NORM}
    curves["grad_norm"] = NORM * ~during(600) if kind == "collapse" else NORM
    for ago, steps in ((90, STEPS[:1200]), (30, STEPS[1150:])):
        Writer(tmp_path / f"{ago}", ago, ago).curves(steps, {tag: values[steps] for tag, values in curves.items()})
    assert [(each.kind, each.execution) for each in checked(tmp_path).incidents if each.state == "open"] == [(kind, 1)]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [700]),
        ({"spike": {"loss_factor": 300}}, []),
        ({"spike": {"history": 800}}, []),
        ({"spike": {"enable": False}}, []),
        ({"spike": {"gradient_factor": 50}}, [300, 700]),
    ],
)
def test_the_released_keys_hold_for_a_log(judge, settings, expected):
    found = judge(LOSS * (1 + 4 * during(700, 700)), settings, grad_norm=NORM * (1 + 99 * during(300, 300)))
    assert [each.iteration for each in found] == expected


_EVENTS = st.tuples(
    st.integers(0, 500), st.integers(0, 200), st.sampled_from([0, 1.3, 3, 1e3, -1e4, 1e300]), st.integers(0, 2)
)


@given(st.lists(_EVENTS, max_size=5), st.sampled_from([0, 0.03, 3]), st.lists(st.integers(0, 500), max_size=12))
def test_the_result_does_not_depend_on_how_the_points_were_split(events, size, cuts):
    curves = [FALLING + noise(size), NORM.copy(), np.full(len(STEPS), 1e-3)]
    for first, length, factor, which in events:
        curves[which] = np.where(
            during(first, first + length), factor * (FALLING, NORM, NORM / 1e3)[which], curves[which]
        )
    lines = [each[:500].tolist() for each in (STEPS, *curves)]
    rules = {
        spikes.Spikes: lambda state, steps, loss, norm, rate: state.advance(steps, loss, rate, spikes.Limits()),
        drift.Drift: lambda state, *own: state.advance(*own, drift.Limits(1.1, 6)),
        zeros.Zeros: lambda state, steps, loss, norm, rate: state.advance(steps, loss, norm, 5),
    }
    for kind, advance in rules.items():
        whole, state, pieces = kind(), kind(), {}
        expected = {each.onset: memory.encode(each) for each in advance(whole, *lines)}
        for start, end in zip([0, *sorted(cuts)], [*sorted(cuts), 500], strict=True):
            pieces |= {each.onset: memory.encode(each) for each in advance(state, *(line[start:end] for line in lines))}
            state = memory.decode(memory.encode(state), kind)
        assert (pieces, memory.encode(state)) == (expected, memory.encode(whole))
