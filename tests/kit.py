"""What tests of every area share: a writer of MindSpore dumps, and the command line."""

import io
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"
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
