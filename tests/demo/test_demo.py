import itertools
import os
import re
import signal
import socket
import subprocess
from pathlib import Path

import httpx
import numpy as np
import pytest

from dumpwatch.demo import data, network
from dumpwatch.demo.network import FEATURES, MILESTONE, Network
from tests.support.kit import COMMAND, dumpwatch, until

ANY_PORT = ("--web.listen-address", "127.0.0.1:0")


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "tmp"))
    return tmp_path / "tmp"


def test_the_gradients_are_those_of_the_loss():
    random = np.random.default_rng(0)
    batch = random.standard_normal((16, FEATURES), np.float32), random.standard_normal((16, 1), np.float32)
    tape, _ = Network().step(0, *batch)
    for update in (node for node in tape.nodes if node.op_type == "ApplyMomentum"):
        weight, gradient = update.inputs[0].symbol.partition("_")[2], update.inputs[3].array
        losses = []
        for sign in (1, -1):
            moved = Network()
            moved._parameters[weight].array += sign * 1e-3 * gradient / np.linalg.norm(gradient)
            losses.append(moved.step(0, *batch)[1].array)
        assert (losses[0] - losses[1]) / 2e-3 == pytest.approx(np.linalg.norm(gradient), rel=0.02)


@pytest.mark.parametrize("slip", [True, False])
def test_it_learns_and_only_the_schedule_ruins_it(monkeypatch, slip):
    if not slip:
        monkeypatch.setattr(network, "learning_rate", lambda _: network.BASE_RATE)
    model, batches = Network(), itertools.islice(data._batch(data._augment(data._read(), 0)), MILESTONE + 8)
    losses = [model.step(iteration, *batch)[1].array for iteration, batch in enumerate(batches)]
    assert losses[MILESTONE] < losses[0] / 4
    assert np.isfinite(losses[-1]) != slip


def test_with_no_time_at_all_it_still_shows_the_catch_and_leaves_nothing(temporary):
    done = dumpwatch("demo", "--seconds", 0, *ANY_PORT)
    assert done.returncode == 0, done.stderr
    assert re.search(r"Watch it at http://127.0.0.1:\d+/\n(?s:.*)CRITICAL non_finite", done.stdout)
    assert "Square-op0 (Square)" in done.stdout
    assert f"from iteration {MILESTONE} (spike): The learning rate jumped" in done.stdout
    line = int(re.search(r"source: +network.py:(\d+)", done.stdout)[1])
    assert '"Square"' in Path(network.__file__).read_text().splitlines()[line - 1]
    assert "stall" not in done.stderr and "Traceback" not in done.stderr
    assert os.listdir(temporary) == []


def test_it_serves_a_live_pipeline_until_interrupted(temporary, tmp_path):
    output = tmp_path / "output"
    command = [*COMMAND, "demo", *ANY_PORT, "--state-dir", tmp_path / "state"]
    with open(output, "w") as file, subprocess.Popen(command, stdout=file, stderr=file) as process:
        try:
            shown = until(lambda: re.search(r"at (\S+) until you press Ctrl-C", output.read_text()), 120)
            with httpx.Client(base_url=f"{shown[1]}api/v1/", trust_env=False, timeout=30) as client:
                (incident,) = client.get("incidents").json()["incidents"]
                roles = {each["role"] for each in client.get("tensors").json()["tensors"]}
                (pipeline,) = until(
                    lambda: [r for r in client.get("pipeline").json()["runs"][0]["ranks"] if r["bottleneck"]]
                )
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 0
        finally:
            process.kill()
    assert (incident["kind"], incident["cause"]) == ("non_finite", "computed")
    assert roles >= {"batch", "weight", "optimizer_state", "gradient", "loss", "activation"}
    assert (pipeline["live"], pipeline["bottleneck"]["op_type"]) == (True, "augment")
    assert os.listdir(temporary) == []
    assert (tmp_path / "state/state.sqlite3").exists()


def test_a_busy_port_is_one_line_and_leaves_nothing(temporary):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = dumpwatch("demo", "--web.listen-address", f"127.0.0.1:{taken.getsockname()[1]}")
    assert done.returncode == 2
    assert re.fullmatch(r"dumpwatch: cannot listen on .*\n", done.stderr)
    assert os.listdir(temporary) == []
