"""What holds for all detectors."""

import math
import tomllib

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dumpwatch import table
from dumpwatch.errors import ConfigError
from dumpwatch.incidents.detectors import Detectors, parse
from dumpwatch.incidents.detectors.frame import Index
from dumpwatch.model import Trends
from tests.support.kit import ROOT
from tests.support.staged import WEIGHTS, Stage

FAULTS = {
    "spike": {"loss": 1e5},
    "dead_activation": {"relu": [0]},
    "vanishing_gradient": {"first_gradient": [1e-15]},
    "stuck_weight": {"gain": np.ones(8, np.float16)},
    "replica_drift": {},
}


def faulty(kind, settings=None):
    stage = Stage(settings).step(6)
    if kind == "replica_drift":
        return stage.step(5, rank=1).step(rank=1, gain=[1.0, 1.1])
    return stage.step(8, **FAULTS[kind])


@pytest.mark.parametrize("kind", FAULTS)
def test_each_warns_with_evidence_and_can_be_switched_off(kind):
    found = faulty(kind).finding
    assert (found.kind, found.severity, found.source) == (kind, "warning", "train.py:7")
    assert found.evidence and found.node in found.summary
    assert faulty(kind, {kind: {"enable": False}}).found == []


@pytest.mark.parametrize("kind", FAULTS)
def test_an_episode_closes_when_its_detector_is_switched_off(kind):
    stage = faulty(kind)
    stage.detectors.reconfigure(parse({kind: {"enable": False}}))
    assert stage.finding.state == "closed"


def test_limits_change_the_verdict():
    assert Stage().step(6).step(loss=40).found == []
    assert Stage({"spike": {"loss_factor": 10}}).step(6).step(loss=40).found
    assert Stage({"dead_activation": {"patience": 1}}).step(6).step(relu=[0]).found


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        ({"spikes": {}}, "did you mean 'spike'"),
        ({"spike": {"loss_factor": 1}}, "detectors.spike.loss_factor"),
        ({"spike": {"loss_factor": math.nan}}, "detectors.spike.loss_factor"),
        ({"stuck_weight": {"patience": 0}}, "detectors.stuck_weight.patience"),
    ],
)
def test_a_bad_limit_is_refused_by_name(raw, message):
    with pytest.raises(ConfigError, match=message):
        parse(raw)


def test_the_manual_gives_every_limit_with_its_default():
    example = (ROOT / "docs" / "detectors.md").read_text().partition("```toml")[2].partition("```")[0]
    shown = tomllib.loads(example)["detectors"]
    for kind, limits in msgspec.to_builtins(parse({})).items():
        assert shown.pop(kind) == {key: value for key, value in limits.items() if value is not None}
        assert all(f"# {key} = " in example for key, value in limits.items() if value is None)
    assert not shown


ODD = st.sampled_from([None, [0.0], [1.0], [1e-20], [1e300], [-1e300, 1e300], [math.nan], [math.inf, 1.0], []])
NAMES = st.sampled_from(list(Stage().ids))
EVENTS = st.one_of(st.sampled_from(list(FAULTS.values())), st.dictionaries(NAMES, ODD, max_size=4))
SCRIPTS = st.lists(st.tuples(st.integers(1, 8), st.integers(0, 1), EVENTS), min_size=1, max_size=6)


@given(SCRIPTS, st.data())
def test_going_back_to_a_checkpoint_and_settling_again_changes_nothing(script, data):
    stage = Stage().step(5).step(5, rank=1)
    with np.errstate(over="ignore"):
        for count, rank, event in script:
            stage.step(count, rank, **event)
    cut = data.draw(st.integers(0, len(stage.steps)))
    first, second = (Detectors(Index(stage.catalog), stage, parse({})) for _ in range(2))
    for step in stage.steps[:cut]:
        first.settle(step)
    for rank in range(2):
        second.restore(rank, first.checkpoint(rank))
    for step in stage.steps[cut:]:
        second.settle(step)
    assert second.findings() == stage.detectors.findings()
    assert second.trends(0) == stage.detectors.trends(0)


def test_no_checkpoint_means_the_beginning():
    stage = faulty("spike")
    stage.detectors.restore(0, None)
    assert (stage.found, stage.detectors.trends(0)) == ([], Trends())


def test_a_state_of_another_shape_still_gives_its_findings():
    stage = faulty("spike")
    found, checkpoint = stage.found, stage.detectors.checkpoint(0)
    state = msgspec.msgpack.decode(checkpoint.states["spike"]) | {"loss": "of another version"}
    checkpoint.states["spike"] = msgspec.Raw(msgspec.msgpack.encode(state))
    stage.detectors.restore(0, checkpoint)
    assert stage.found == found != []


def test_memory_does_not_grow_with_steps_or_episodes():
    stage, sizes = Stage(), []
    for _ in range(160):
        stage.step(6).step(loss=1e6)
        sizes.append(len(msgspec.msgpack.encode(stage.detectors.checkpoint(0))))
    assert max(sizes[80:]) < 1.05 * max(sizes[:80])


def test_trends_are_those_of_the_latest_training_step():
    weights = dict.fromkeys(WEIGHTS, (2.0, 2.0, 2.0))
    gradients = {"first_gradient": [3], "gain_gradient": [4], "last_gradient": [0]}
    mask = np.float16([-65504, 0])
    stage = Stage().step(loss=-0.5, relu=np.float16([2047]), sigmoid=mask, **weights, **gradients).evaluate(loss=9)
    assert msgspec.structs.astuple(stage.detectors.trends(0))[:4] == pytest.approx((-0.5, 5, 6, 32))
    trends = stage.step(loss=math.nan, first_gradient=[math.inf]).detectors.trends(0)
    assert (trends.loss, trends.gradient_norm) == (None, None)


def test_a_step_with_no_rows_is_passed_over():
    stage = Stage().step(6)
    stage.detectors.settle(table.Step(rank=0, execution=0, iteration=6, rows=table.blank(0)))
    assert stage.step(loss=1e5).finding.kind == "spike"
