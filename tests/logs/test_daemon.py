"""Logs under a real daemon, while real writers write them and while it is killed."""

import math
import subprocess
from pathlib import Path

from tests.support.captured import TORCH_PYTHON
from tests.support.faults import kill_at_random
from tests.support.kit import Daemon, require, until
from tests.support.logs import Writer, scalar


class Logs:
    """Writes each step of a job in two pieces, so that the daemon also meets records that are cut."""

    def __init__(self, root):
        self.root, self.values = root, 0
        self.writers = [Writer(root / f"rank_{rank}", ago=0, process=rank) for rank in range(2)]

    def step(self, iteration, bad, rank):
        self.writers[rank].add(("lr", 0.1, iteration))
        record = self.writers[rank].record(iteration, scalar("loss", math.nan if bad else 1 + 9 / (9 + iteration)))
        self.writers[rank].append(record[:20]).append(record[20:])
        self.values += 2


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
