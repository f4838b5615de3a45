"""A run's whole life in every source, against the truth that this test wrote."""

import shutil
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test

from dumpwatch.sources import known
from tests.support import writers
from tests.support.live import Live, checked
from tests.support.streamed import Tape

STEP, RESTART = 2, 30
"""Seconds."""
REWRITING = (writers.msprobe_ranks, writers.msprobe_processes)
"""With the same seed, they write the same bytes over the old ones, as a second copy would. Those count once."""


@dataclass
class Launch:
    seed: int
    ranks: int
    first: int
    next: int
    onset: int | None = None
    """From this iteration on, its last rank writes NaN."""
    folders: list = field(default_factory=list)
    """Those of each step."""


class Life(RuleBasedStateMachine):
    """The daemon may look at any time or not at all, but sees each step before it is deleted or overwritten."""

    def __init__(self, write):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        self.root, self.write = self.folder / "run", write
        self.live = Live(self.root, self.folder / "state")
        self.launches = []
        self.is_countable = True

    def wait(self, seconds):
        self.live.clock.offset += seconds

    @rule(
        where=st.sampled_from(["zero", "lower", "equal", "next", "higher"]),
        ranks=st.integers(1, 3),
        clear=st.sampled_from([None, None, "content", "folder"]),
        steps=st.integers(3, 5),
        bad_from=st.none() | st.integers(0, 2),
        watched=st.booleans(),
        same_seed=st.booleans(),
    )
    def start(self, where, ranks, clear, steps, bad_from, watched, same_seed):
        self.agree()
        if clear and self.root.exists():
            shutil.rmtree(self.root)
            if clear == "content":
                self.root.mkdir()
            if watched:
                self.live.poll()
        reached = self.launches[-1].next if self.launches else 0
        first = {"zero": 0, "lower": reached // 2, "equal": reached - 1, "next": reached, "higher": reached + 7}[where]
        ranks = 1 if self.write is writers.msprobe_processes else ranks
        seed = 0 if same_seed else len(self.launches)
        if same_seed and self.launches and self.write in REWRITING and not (clear and watched):
            self.is_countable = False
        self.launches.append(Launch(seed, ranks, max(first, 0), max(first, 0)))
        self.wait(RESTART)
        self.train(steps, bad_from, watched)

    @precondition(lambda self: self.launches)
    @rule(steps=st.integers(1, 6), bad_from=st.none() | st.integers(0, 5), watched=st.booleans())
    def train(self, steps, bad_from, watched):
        launch = self.launches[-1]
        for at in range(steps):
            if launch.onset is None and at == bad_from:
                launch.onset = launch.next
            self.wait(STEP)
            now, bad = self.live.clock.wall_ns() // 1000, launch.onset is not None
            written = [
                writers.Written(
                    len(self.launches), launch.seed, rank, launch.next, bad and rank == launch.ranks - 1, now
                )
                for rank in range(launch.ranks)
            ]
            launch.folders.append([self.write(self.root, each) for each in written])
            launch.next += 1
            if watched:
                self.live.poll(STEP)

    @precondition(lambda self: self.launches and self.write is not writers.tape)
    @rule(keep=st.integers(1, 3))
    def prune(self, keep):
        self.agree()
        kept = {folder for step in self.launches[-1].folders[-keep:] for folder in step}
        for folder in {folder for launch in self.launches for step in launch.folders for folder in step} - kept:
            shutil.rmtree(folder, ignore_errors=True)

    @rule()
    def kill_the_daemon(self):
        self.live.restart()

    @precondition(lambda self: self.launches and self.launches[-1].onset is not None)
    @rule(keeps_times=st.booleans())
    def copy(self, keeps_times):
        copy = self.folder / f"copy{time.time_ns()}"
        shutil.copytree(self.root, copy, copy_function=shutil.copy2 if keeps_times else shutil.copyfile)
        status = checked(copy)
        assert any(each.is_alert for each in status.incidents)
        assert status.verdict != "healthy"

    @rule()
    def agree(self):
        status = self.live.settle()
        if not self.launches:
            return
        alerts, latest = [each for each in status.incidents if each.is_alert], self.launches[-1]
        written = sum(launch.ranks * (launch.next - launch.first) for launch in self.launches)
        assert latest.onset is None or status.verdict in ("warning", "critical")
        if not self.is_countable:
            return
        assert len(self.live.reader.steps()) == written
        open_ranks = {rank for each in alerts if each.state == "open" for rank in each.ranks}
        assert not open_ranks if latest.onset is None else latest.ranks - 1 in open_ranks
        assert (status.verdict == "healthy") == (latest.onset is None)
        faulty = [launch for launch in self.launches if launch.onset is not None]
        assert {(each.rank, each.iteration) for each in alerts} <= {(each.ranks - 1, each.onset) for each in faulty}
        for launch in faulty:
            assert any(
                launch.ranks - 1 in each.ranks and each.iteration <= launch.onset <= each.last_iteration
                for each in alerts
            )

    def teardown(self):
        try:
            self.agree()
        finally:
            self.live.close()
            shutil.rmtree(self.folder)


@pytest.mark.parametrize("write", writers.WRITERS)
def test_the_verdict_is_that_of_the_latest_launch(write, monkeypatch):
    monkeypatch.setattr(known, "SOURCES", (Tape(), *known.SOURCES))
    run_state_machine_as_test(lambda: Life(write), settings=settings(max_examples=12, stateful_step_count=8))
