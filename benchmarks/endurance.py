"""The long part of the fault suite: 200 kills, and a soak of 100,000 iterations. Allow a quarter of an hour."""

import os
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Result
from benchmarks.workloads import Daemon, Dump, memory_megabytes, until
from tests.support.faults import Captures, Logs, kill_at_random

KILLS, STREAM_KILLS = 200, 40
ITERATIONS = 100_000


def run(scratch: Path) -> Iterator[Result]:
    yield from soak(scratch)
    yield kills(scratch)
    for source in (Captures, Logs):
        yield from of_stream(scratch / source.__name__.lower(), source)


def of_stream(root: Path, source) -> Iterator[Result]:
    root.mkdir()
    job = source(root / "killed")
    counted = kill_at_random(job, root / "killed-state", STREAM_KILLS, seed=2)
    work = f"{root.name}: `kill -9` at {STREAM_KILLS} random moments"
    yield Result(work, f"{counted:,} values", f"{job.values:,} written", "equal", counted == job.values)
    job, samples = source(root / "soak"), []
    with Daemon(root / "soak-state", job.root) as daemon:
        for iteration in range(ITERATIONS):
            job.step(iteration)
            if iteration % 250 == 249:
                daemon.checked(job.values)
            if iteration + 1 in (ITERATIONS // 2, ITERATIONS):
                samples.append((memory_megabytes(daemon), len(os.listdir(f"/proc/{daemon.process.pid}/fd"))))
    for name, half, whole in zip(("memory, MB", "descriptors"), *samples, strict=True):
        work = f"{root.name}: soak of {ITERATIONS:,} steps: {name}"
        yield Result(work, f"{whole:.0f}", f"halfway {half:.0f}", "flat", whole <= 1.05 * half + 2)


def kills(scratch: Path) -> Result:
    dump = Dump(scratch / "killed")
    counted, files = kill_at_random(dump, scratch / "killed-state", KILLS, seed=2), len(list(dump.root.rglob("*.npy")))
    work = f"`kill -9` at {KILLS} random moments"
    return Result(
        work, f"{counted:,} tensors, and the findings of `check`", f"{files:,} files", "equal", counted == files
    )


def soak(scratch: Path) -> Iterator[Result]:
    dump, state, file = Dump(scratch / "soak"), scratch / "soak-state", scratch / "soak.toml"
    file.write_text('[[run]]\npath = "soak"\n[run.prune]\nkeep_last = 50')
    samples = []
    with Daemon(state, "--config", file) as daemon:
        for done in range(0, ITERATIONS, 250):
            for iteration in range(done, done + 250):
                dump.step(iteration)
            daemon.checked(3 * (done + 250))
            if done + 250 in (ITERATIONS // 2, ITERATIONS):
                until(lambda: len(os.listdir(dump.root / "rank_0/Net/0")) < 300, 600)
                time.sleep(2)
                descriptors = len(os.listdir(f"/proc/{daemon.process.pid}/fd"))
                samples.append((memory_megabytes(daemon), descriptors, (state / "state.sqlite3").stat().st_size / 1e6))
        assert daemon.run()["verdict"] == "healthy"
    for name, half, whole in zip(("memory, MB", "descriptors", "database, MB"), *samples, strict=True):
        work = f"soak of {ITERATIONS:,} iterations with pruning: {name}"
        yield Result(work, f"{whole:.0f}", f"halfway {half:.0f}", "flat", whole <= 1.05 * half + 2)
