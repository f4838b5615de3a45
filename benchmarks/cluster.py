"""`check --scheduler` on worker processes of this machine, beside a local check."""

from collections.abc import Iterator
from pathlib import Path

from distributed import LocalCluster

from benchmarks import memory
from benchmarks.harness import COMMAND, Result, run_process
from benchmarks.workloads import synthetic

OPTIONS = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}


def seconds(root: Path, workers: int, repeats: int) -> float:
    """Of the whole command. With no workers it is local."""
    if not workers:
        return min(run_process([*COMMAND, "check", root])[0] for _ in range(repeats))
    with LocalCluster(n_workers=workers, threads_per_worker=1, **OPTIONS) as cluster:
        command = [*COMMAND, "check", root, "--scheduler", cluster.scheduler_address]
        return min(run_process(command)[0] for _ in range(repeats))


def run(scratch: Path) -> Iterator[Result]:
    rows = memory.statistics(root := scratch / "ranks", 3000, 20, 64)
    local, one, two = (seconds(root, workers, 3) for workers in range(3))
    work = f"`check --scheduler`, 64 ranks of statistics, {rows:,} rows, two workers"
    ours, baseline = f"{two:.1f} s, {one / two:.2f} times", f"one worker {one:.1f} s; local {local:.1f} s"
    yield Result(work, ours, baseline, "1.7 times", one / two >= 1.7)
    root = synthetic(scratch / "large", iterations=10, files=50, elements=1 << 20)
    work = "`check --scheduler`, one rank, 2 GB in 500 files"
    yield Result(work, f"{seconds(root, 2, 3):.2f} s", f"local {seconds(root, 0, 3):.2f} s")
