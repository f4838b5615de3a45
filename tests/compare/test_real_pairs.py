"""Some of the pairs of benchmarks/pairs, trained by PyTorch and MindSpore under the capture."""

import json
import os
import subprocess

from benchmarks.pairs.score import is_right
from dumpwatch.compare import compare
from tests.support.captured import ENVIRONMENT
from tests.support.kit import ROOT, require

TORCH, MINDSPORE = "DUMPWATCH_TORCH_PYTHON", "DUMPWATCH_MS210_PYTHON"


def train(peer, module, folder, names):
    require(python := os.environ.get(peer), f"{peer} does not name a Python that has the framework")
    environment = {**os.environ, **ENVIRONMENT, "PYTHONPATH": f"{ROOT}:{ROOT / 'daemon'}"}
    command = [python, "-m", f"benchmarks.pairs.{module}", folder, *names]
    done = subprocess.run(command, env=environment, cwd=folder, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    assert "run failed" not in done.stderr, done.stderr


def judged(folder, names):
    found = {name: compare(str(folder / name / "base"), str(folder / name / "other")).comparison for name in names}
    wrong = {
        name: each.summary
        for name, each in found.items()
        if not is_right(json.loads((folder / name / "truth.json").read_text()), each)
    }
    assert not wrong
    return found


def test_captures_of_pytorch(tmp_path):
    names = [
        "accumulation",
        "accumulation_mean_of_means",
        "attention_unscaled_autocast",
        "batch_norm_momentum",
        "dropout_left_on",
        "epsilon_under_autocast",
        "no_zero_grad",
        "other_activation_plain",
        "plain_against_traced",
        "schedule_one_ahead",
    ]
    train(TORCH, "torch_pairs", tmp_path, names)
    found = judged(tmp_path, names)
    assert found["attention_unscaled_autocast"].first.source.startswith("torch_models.py:")
    assert "only OTHER calls dropout in drop" in found["dropout_left_on"].summary
    assert "OTHER did not clear the gradients" in found["no_zero_grad"].summary
    assert "--trace 1 " in found["no_zero_grad"].first.advice
    assert found["plain_against_traced"].unmatched_nodes == ()


def test_a_model_and_its_port(tmp_path):
    names = ["port_renamed", "port_epsilon_default", "port_attention_unscaled"]
    train(TORCH, "torch_ports", tmp_path, names)
    train(MINDSPORE, "mindspore_ports", tmp_path, names)
    first = judged(tmp_path, names)["port_epsilon_default"].first
    assert [each.partition(":")[0] for each in (first.source, first.other_source)] == [
        "torch_ports.py",
        "mindspore_ports.py",
    ]
    assert "BASE gives it eps=1e-05, and OTHER 1e-07." in first.summary
