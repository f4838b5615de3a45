"""A job that keeps writing while the daemon is abused. `benchmarks/endurance.py` runs the same, for longer."""

import math
import random
import shutil
import signal
import subprocess
import threading
import time

import pytest

from tests.support.by_hand import Rank
from tests.support.kit import Daemon, check, until
from tests.support.logs import Writer, scalar


def isolated(script):
    """A command prefix that first runs `script` as root of namespaces of its own."""
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-ec"]
    if not shutil.which("unshare") or subprocess.call([*prefix, "true"]):
        pytest.skip("this kernel gives no user namespaces")
    return [*prefix, f'{script}; exec "$@"', "sh"]


class Job(threading.Thread):
    """Two ranks, which diverge in their last iterations once told to end."""

    def __init__(self, dump, pause=0.01):
        super().__init__(daemon=True)
        self.dump, self.pause, self.ending = dump, pause, threading.Event()
        self.start()

    def run(self):
        iteration, bad = 0, 0
        while bad < 3:
            bad += self.ending.is_set()
            for rank in (1, 0):
                self.dump.step(iteration, bad > 1 - rank, rank=rank)
            iteration += 1
            time.sleep(self.pause)

    def end(self):
        self.ending.set()
        self.join()


class Logs:
    """Writes each step of a job in two pieces, so that the daemon also meets records that are cut."""

    def __init__(self, root):
        self.root, self.values = root, 0
        self.writers = [Writer(root / f"rank_{rank}", ago=0, process=rank) for rank in range(2)]

    def step(self, iteration, bad=False, rank=0):
        self.writers[rank].add(("lr", 0.1, iteration))
        record = self.writers[rank].record(iteration, scalar("loss", math.nan if bad else 1 + 9 / (9 + iteration)))
        self.writers[rank].append(record[:20]).append(record[20:])
        self.values += 2


class Captures:
    """The same through the capture's own writer."""

    def __init__(self, root):
        self.root, self.values = root, 0
        self.ranks = [Rank(root, rank, 2) for rank in range(2)]

    def step(self, iteration, bad=False, rank=0):
        self.ranks[rank].step(iteration, math.nan if bad else 1 + 9 / (9 + iteration))
        self.values += 8


def gist(report):
    incidents = [each for each in report["incidents"] if each["severity"] != "info"]
    return (
        report["checked"],
        report["watchpoints"][0]["hits"],
        sorted(file["path"] for file in report["unreadable"]),
        [[each[key] for key in ("kind", "severity", "node", "rank", "iteration")] for each in incidents],
    )


def agrees_with_check(daemon, root, name=None):
    expected = gist(check(root)[1])
    try:
        until(lambda: gist(daemon.run(name)) == expected)
    finally:
        assert gist(daemon.run(name)) == expected, (gist(daemon.run(name)), expected)


def kill_at_random(dump, state, kills, seed):
    """Returns the number of tensors."""
    chance, job = random.Random(seed), Job(dump)
    for left in range(kills, 0, -1):
        if left == 2:
            job.end()
        daemon = Daemon(state, dump.root)
        if chance.random() < 0.15:
            time.sleep(chance.uniform(0, 1))  # in the middle of starting
            daemon.__exit__()
            continue
        with daemon:
            daemon.process.send_signal(chance.choice([signal.SIGUSR1, signal.SIGHUP]))
            time.sleep(chance.uniform(0, 0.4))
    with Daemon(state, dump.root) as daemon:
        agrees_with_check(daemon, dump.root)
        return daemon.run()["checked"]["tensors"]
