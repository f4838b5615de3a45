"""What people reported of their own runs, from the files to the verdict, through `check` and the daemon's engine."""

import pytest

from tests.support.live import Live, checked, findings
from tests.support.numpy_training import Training


@pytest.fixture
def root(tmp_path):
    return tmp_path / "dump"


@pytest.fixture
def pages(root, tmp_path):
    def verdict(settings=None):
        status = checked(root, settings)
        live = Live(root, tmp_path / "state", settings)
        live.poll()
        live.restart()
        assert findings(live.settle()) == findings(status)
        live.close()
        return [incident for incident in status.incidents if incident.is_alert]

    return verdict


def test_healthy_replicas_raise_nothing(root, pages):
    Training(root, ranks=2).train(60)
    assert pages() == []


def test_a_finite_thousandfold_rise_of_the_loss_alerts(root, pages):
    """github.com/mindspore-lab/mindyolo/issues/402"""
    Training(root).train(8).train(1, rate=0, batch_scale=100).train(5)
    (incident,) = pages()
    assert (incident.kind, incident.iteration, incident.state) == ("spike", 8, "closed")
    assert incident.node == "Module.hidden.Linear.forward.0"


def test_a_detector_is_switched_off_in_the_configuration(root, pages):
    Training(root).train(8).train(1, rate=0, batch_scale=100)
    assert pages({"detectors": {"spike": {"enable": False}}}) == []


def test_norm_weights_that_bfloat16_keeps_at_one_alert_and_name_rounding(root, pages):
    """github.com/vllm-project/speculators/pull/765"""
    Training(root, gain_type="bfloat16").train(9, rate=1e-3)
    (incident,) = pages()
    assert (incident.kind, incident.node, incident.iteration) == ("stuck_weight", "Module.norm.Gain.forward.0", 0)
    assert "Rounding to bfloat16" in incident.reason


def test_a_frozen_norm_weight_stays_quiet(root, pages):
    training = Training(root, gain_type="bfloat16")
    training.frozen.add("norm")
    training.train(20, rate=1e-3)
    assert pages() == []


def test_norm_weights_that_differ_across_ranks_after_one_update_alert(root, pages):
    """github.com/NVIDIA/TransformerEngine/issues/441, where the other weights are shards."""
    training = Training(root, ranks=2)
    training.weights[1]["hidden"] *= -1
    training.unreduced |= {"norm", "hidden"}
    training.train(4)
    (incident,) = pages()
    assert (incident.kind, incident.node, incident.iteration) == ("replica_drift", "Module.norm.Gain.forward.0", 1)
    assert incident.ranks == (0, 1)


def test_shards_stay_quiet(root, pages):
    training = Training(root, ranks=2)
    training.weights[1]["hidden"] *= -1
    training.unreduced.add("hidden")
    training.train(12)
    assert pages() == []
