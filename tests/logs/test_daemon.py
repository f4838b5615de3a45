"""Logs under a real daemon, while real writers write them and while it is killed."""

import subprocess
from pathlib import Path

from tests.support.captured import TORCH_PYTHON
from tests.support.faults import Logs, kill_at_random
from tests.support.kit import Daemon, require, until


def test_kill_9_neither_skips_nor_recounts(root, tmp_path):
    logs = Logs(root)
    assert kill_at_random(logs, tmp_path / "state", kills=4, seed=1) == logs.values


def test_a_summary_writer_and_the_trainer_are_judged_while_they_run(tmp_path):
    require(TORCH_PYTHON, "DUMPWATCH_TORCH_PYTHON does not name a Python that has PyTorch")
    names = ["loop", "events", "states"]
    command = [TORCH_PYTHON, Path(__file__).with_name("job.py"), tmp_path]
    with (
        Daemon(tmp_path / "state", *(tmp_path / name for name in names)) as daemon,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as job,
    ):
        for name in names:
            assert any(line == f"paused {name}\n" for line in job.stdout)
            until(lambda name=name: daemon.run(name)["verdict"] == "critical")
            print(file=job.stdin, flush=True)
        job.communicate()
        assert job.returncode == 0
        # The states in the checkpoints repeat what the event files have, and count only where there are none.
        until(lambda: [daemon.run(name)["checked"]["iterations"] for name in names] == [21, 24, 24])
        for name in names:
            assert [(each["kind"], each["iteration"]) for each in daemon.run(name)["incidents"]] == [("non_finite", 12)]
