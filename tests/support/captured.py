"""Runs real training scripts with and without the capture, and reads what they leave."""

import json
import os
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dumpwatch.sources import layouts
from dumpwatch.sources.folder import FolderReader
from dumpwatch.table import Catalog
from tests.support.kit import ROOT
from tests.support.live import checked

JOBS = ROOT / "tests/capture/jobs"
MS_JOBS = ROOT / "tests/capture/mindspore/jobs"
TORCH_PYTHON = os.environ.get("DUMPWATCH_TORCH_PYTHON")
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1"}
_SLOW_IMPORTS = {"transformers": "transformers.trainer", "lightning": "lightning", "accelerate": "accelerate"}


class Job(NamedTuple):
    folder: Path
    status: int

    @property
    def capture(self):
        return self.folder / "run"

    @property
    def stdout(self):
        return (self.folder / "stdout").read_text()

    @property
    def stderr(self):
        return (self.folder / "stderr").read_text()

    @property
    def outcome(self):
        """All that the script has printed of its results, whichever rank printed first."""
        lines = sorted(line for line in self.stdout.splitlines() if line.startswith(("FINGERPRINT", "forward")))
        assert lines or self.status, self.stderr
        return self.status, lines

    def alerts(self):
        status = checked(self.capture)
        assert not status.has_gaps, (status, self.stderr)
        return [each for each in status.incidents if each.is_alert]

    def gist(self):
        return [(each.iteration, each.rank, each.source) for each in self.alerts()]


class Server:
    """Forks each job from one process that has imported the framework. The jobs import from `shared` too."""

    def __init__(self, python=TORCH_PYTHON, framework="torch", shared=JOBS):
        environment = {**os.environ, **ENVIRONMENT, "PYTHONPATH": f"{ROOT / 'daemon'}:{shared}:{ROOT}"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._process = subprocess.Popen([python, JOBS / "server.py", framework], env=environment, **pipes)

    def run(self, folder, script, *arguments, captured=True, trace="", imports=()):
        """`script` is a path, or one below the jobs' folder. `imports` stay for all later jobs."""
        folder.mkdir(parents=True, exist_ok=True)
        text = (JOBS / script).read_text()
        slow = [module for name, module in _SLOW_IMPORTS.items() if re.search(f"(import|from) {name}", text)]
        request = {
            "argv": list(map(str, (JOBS / script, *arguments))),
            "folder": str(folder),
            "capture": captured and "run",
            "trace": trace,
            "imports": [*slow, *imports],
        }
        print(json.dumps(request), file=self._process.stdin, flush=True)
        return Job(folder, int(self._process.stdout.readline()))

    def both(self, folder, script, *arguments, trace=""):
        """The captured job, once it is known to have computed the same bits as it does alone."""
        alone = self.run(folder / "alone", script, *arguments, captured=False)
        job = self.run(folder / "captured", script, *arguments, trace=trace)
        assert job.outcome == alone.outcome, job.stderr
        assert "dumpwatch:" not in job.stderr, job.stderr
        return job

    def close(self):
        self._process.communicate()


def line_with(script, text):
    """The one line of a script that holds this text, as an incident's `source` gives it."""
    path = JOBS / script
    (number,) = (at for at, line in enumerate(path.read_text().splitlines(), 1) if text in line)
    return f"{path.name}:{number}"


def truth_of(script):
    """A script marks where its fault is born with `# origin ITERATION [RANK]`. A healthy one has no mark."""
    path = JOBS / script
    marks = [
        (at, re.search(r"# origin (\d+) ?(\d*)$", line)) for at, line in enumerate(path.read_text().splitlines(), 1)
    ]
    return [(int(mark[1]), int(mark[2] or 0), f"{path.name}:{at}") for at, mark in marks if mark]


class Rows:
    """All the rows of one rank of a capture, read without the engine."""

    def __init__(self, root, rank=0, launch="*"):
        self.catalog, parts = Catalog(), []
        for folder in sorted(root.glob(f"launch_{launch}_*/rank_{rank}/from_*")):
            place = layouts.locate(folder.relative_to(root).parts)
            parts.append(FolderReader(str(folder), place, self.catalog).read(os.listdir(folder), True))
        self.rows = np.concatenate([part.rows for part in parts])
        self.iterations = np.concatenate([part.iterations for part in parts])

    def tensors(self, pattern):
        """Those whose nodes fit."""
        return [at for at, tensor in enumerate(self.catalog.tensors.values) if re.fullmatch(pattern, tensor.node)]

    def of(self, pattern, statistic="max"):
        """By iteration: the statistic of the last row that fits."""
        chosen = np.isin(self.rows["tensor"], self.tensors(pattern))
        return dict(zip(self.iterations[chosen].tolist(), self.rows[statistic][chosen].tolist(), strict=True))

    def gradient_norms(self):
        chosen = np.isin(self.rows["tensor"], self.tensors(r".*\.grad"))
        squares = np.bincount(self.iterations[chosen], self.rows["l2"][chosen] ** 2)
        return {at: squares[at] ** 0.5 for at in np.unique(self.iterations[chosen]).tolist()}
