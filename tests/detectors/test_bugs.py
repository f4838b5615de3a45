"""Bugs that make no NaN, in dumps and logs. tests/capture/test_bugs.py has them under the capture."""

import json
import shutil

import numpy as np
import pytest

from tests.support.live import Live, checked, findings
from tests.support.logs import Writer


def alerts(root, settings=None):
    return [each for each in checked(root, settings).incidents if each.is_alert]


def first_steps(run, count, folder):
    for step in range(count):
        shutil.copytree(run / f"step{step}", folder / f"step{step}")
    return folder


@pytest.mark.parametrize(
    ("name", "kind", "remedy"),
    [
        ("practice/hf_nozero", "stale_gradient", "zero_grad()"),
        ("practice/hf_detached", "no_gradient", "Remove what cuts it off"),
        ("practice/hf_lr0", "no_update", "scheduler"),
        ("practice/loop_dead0", "dead_activation", "initialised"),
        ("practice/loop_nostep", "no_update", "optimizer.step()"),
        ("practice/loop_samedata", "same_batches", "DistributedSampler"),
        ("reports/lora_checkpoint_no_grad", "no_gradient", "use_reentrant=False"),
    ],
)
def test_a_bug_is_named_with_its_remedy_within_eight_steps(samples, tmp_path, name, kind, remedy):
    archive, name = name.split("/")
    onset = json.loads((samples(archive) / "truth.json").read_text())[name].get("iteration", 0)
    (incident,) = alerts(first_steps(samples(archive) / name, onset + 8, tmp_path))
    assert (incident.kind, incident.severity) == (kind, "warning")
    assert onset <= incident.iteration <= onset + 1
    assert remedy in incident.advice


@pytest.mark.parametrize(
    ("name", "kind"), [("loop_samedata", "same_batches"), ("loop_resume", "lost_state"), ("loop_nostep", "no_update")]
)
def test_a_daemon_that_restarts_finds_the_same_and_the_detector_can_be_switched_off(samples, tmp_path, name, kind):
    root = samples("practice") / name
    status, live = checked(root), Live(root, tmp_path / "state")
    assert [each.kind for each in status.incidents] == [kind]
    live.poll()
    live.restart()
    assert findings(live.settle()) == findings(status)
    live.close()
    assert alerts(root, {"detectors": {kind: {"enable": False}}}) == []


def log(folder, rates, losses=None, first=0, every=1, **options):
    losses = 2 + 0.01 * np.random.default_rng(first).normal(size=len(rates)) if losses is None else losses
    steps = range(first, first + every * len(rates), every)
    Writer(folder, **options).curves(steps, {"train/loss": losses, "train/learning_rate": rates})
    return folder


@pytest.mark.parametrize("every", [1, 50])
def test_a_logged_rate_that_stays_zero_is_dated_among_skimmed_steps(tmp_path, every):
    (incident,) = alerts(log(tmp_path, [*np.linspace(1e-3, 1e-6, 600), *[0] * 400], every=every))
    assert (incident.kind, incident.iteration, incident.last_iteration) == ("no_update", 600 * every, 999 * every)


def test_it_closes_when_the_rate_is_back(tmp_path):
    (incident,) = alerts(log(tmp_path, [1e-3] * 300 + [0] * 20 + [1e-3] * 300))
    assert (incident.iteration, incident.state, incident.recovered_iteration) == (300, "closed", 320)


@pytest.mark.parametrize(
    "rates",
    [[*np.linspace(1e-3, 1e-6, 1000), *[0] * 15], [0] * 300, [0] * 12 + [1e-3] * 100],
    ids=["last steps", "frozen group", "skipped at first"],
)
def test_logged_zeros_that_are_no_fault(tmp_path, rates):
    assert alerts(log(tmp_path, rates)) == []


@pytest.mark.parametrize(("rate", "loss", "kinds"), [(1e-3, 2.2, ["lost_state"]), (1e-3, 2, []), (1e-4, 2, [])])
def test_a_logged_resume_with_the_schedule_at_its_start(tmp_path, rate, loss, kinds):
    log(tmp_path, np.linspace(1e-3, 1e-4, 300), ago=500)
    log(tmp_path, [rate] * 30, loss + 0.01 * np.random.default_rng(1).normal(size=30), first=300, process=8)
    assert [each.kind for each in alerts(tmp_path)] == kinds
