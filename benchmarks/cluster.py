"""What Dask costs, with two local worker processes against two threads."""

from collections.abc import Iterator
from pathlib import Path

from distributed import LocalCluster

from benchmarks.harness import COMMAND, Result, run_process
from benchmarks.workloads import synthetic


def run(scratch: Path) -> Iterator[Result]:
    dumps = {
        "50,000 files of 4 KB": synthetic(scratch / "small", iterations=50, files=1000),
        "2 GB in 500 files": synthetic(scratch / "large", iterations=10, files=50, elements=1 << 20),
    }
    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster:
        for name, root in dumps.items():
            local, spread = (
                min(run_process([*COMMAND, "check", root, *more])[0] for _ in range(3))
                for more in ([], ["--scheduler", cluster.scheduler_address])
            )
            yield Result(f"`check --scheduler`, {name}, whole command", f"{spread:.2f} s", f"local {local:.2f} s")
