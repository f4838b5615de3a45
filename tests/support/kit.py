"""What tests of every area share: a writer of MindSpore dumps, and the command line."""

import io
import json
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx
import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "dumpwatch"]


def require(present, reason):
    """Skip a test whose outside part is absent, except in CI, where every test must run."""
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def dumpwatch(*arguments, **options):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=180, **options)


def until(condition, seconds=60):
    """The first true result of `condition`."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition did not come true in time"
        time.sleep(0.02)
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def npy(values):
    """The bytes of a `.npy` file. Lists become float32."""
    buffer = io.BytesIO()
    np.save(buffer, values if isinstance(values, np.ndarray) else np.array(values, np.float32))
    return buffer.getvalue()


class Dump:
    """Writes tensors in MindSpore 2.0's layout, each with a later timestamp than the last."""

    def __init__(self, root):
        self.root = Path(root)
        self.time = 1_700_000_000_000_000

    def now(self, ago=0):
        """Go on as a job that runs now, or did so many seconds ago."""
        self.time = time.time_ns() // 1000 - ago * 1_000_000
        return self

    def path(self, iteration, node, *, op_type=None, io="output", slot=0, rank=0, graph=0):
        self.time += 100
        folder = self.root / f"rank_{rank}" / "Net" / str(graph) / str(iteration)
        folder.mkdir(parents=True, exist_ok=True)
        op_type = op_type or (node.partition("-op")[0] if "-op" in node else "Parameter")
        return folder / f"{op_type}.{node}.0.0.{self.time}.{io}.{slot}.DefaultFormat.npy"

    def write(self, iteration, node, values, **where):
        path = self.path(iteration, node, **where)
        path.write_bytes(npy(values))
        return path

    def step(self, iteration, bad=False, **where):
        """Three tensors. In a bad step `Exp-op2` overflows and ruins the weight."""
        values = {"MatMul-op1": 1.0, "Exp-op2": np.inf if bad else 2.0, "fc.weight": np.nan if bad else 3.0 + iteration}
        return [self.write(iteration, name, [value, 1.0], **where) for name, value in values.items()]

    def train(self, iterations, bad_from=None, **where):
        for iteration in range(iterations):
            self.step(iteration, bad_from is not None and iteration >= bad_from, **where)
        return self


def check(folder, *options):
    """The exit status and JSON report of `dumpwatch check`."""
    done = dumpwatch("check", folder, "--json", *options)
    assert "Traceback" not in done.stderr, done.stderr
    return done.returncode, json.loads(done.stdout)


class Daemon:
    """A real `dumpwatch run` on a free port. Use it in a `with` block."""

    def __init__(self, state, *arguments, prefix=(), client=None, **options):
        self.state = Path(state)
        self.log_file = self.state.with_name(f"{self.state.name}-{time.monotonic_ns()}.log")
        command = [*prefix, *COMMAND, "run", "--web.listen-address", "127.0.0.1:0", "--state-dir", state, *arguments]
        with open(self.log_file, "w") as log:
            self.process = subprocess.Popen(list(map(str, command)), stderr=log, **options)
        self.client = client or httpx.Client(trust_env=False, timeout=30)

    def __enter__(self):
        try:
            self.url = self.logged(r"is ready at (\S+)/,")[1]
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, *_):
        self.kill()
        self.client.close()
        assert "Traceback" not in self.log, self.log

    @property
    def log(self):
        return self.log_file.read_text()

    def logged(self, pattern):
        """Wait for a line in the log."""
        until(lambda: self.process.poll() is not None or re.search(pattern, self.log), 120)
        match = re.search(pattern, self.log)
        assert match, self.log
        return match

    def kill(self):
        self.process.kill()
        self.process.wait()

    def stop(self):
        self.process.terminate()
        return self.process.wait(10)

    def get(self, path, **options):
        return self.client.get(self.url + path, **options)

    def incidents(self):
        return self.get("/api/v1/incidents").json()["incidents"]

    def run(self, name=None):
        return next(run for run in self.get("/api/v1/runs").json()["runs"] if name in (None, run["name"]))

    def checked(self, tensors, name=None):
        """Wait until exactly so many tensors have been checked."""
        until(lambda: self.run(name)["checked"]["tensors"] >= tensors)
        assert self.run(name)["checked"]["tensors"] == tensors

    def metric(self, name, **labels):
        """The sum of the series that have these labels; None if there is none."""
        samples = [s for family in text_string_to_metric_families(self.get("/metrics").text) for s in family.samples]
        values = [s.value for s in samples if s.name == name and labels.items() <= s.labels.items()]
        return sum(values) if values else None
