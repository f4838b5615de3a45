"""The daemon's peak memory with wide steps, many ranks, a backlog, and a long fault."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks import formats
from benchmarks.harness import Result, of_release
from benchmarks.workloads import Daemon, memory_megabytes, synthetic, until
from tests.support import dump_files

LIMIT = 300


def msprobe_steps(root: Path, records: int, steps: int, ranks: int) -> int:
    """Sound steps, all links to one. Gives the number of tensors."""
    one = formats.write_msprobe_step(root.with_name(f"{root.name}-step"), records, faulty=False) / "rank0"
    for step in range(steps):
        for rank in range(ranks):
            shutil.copytree(one, root / f"step{step}/rank{rank}", copy_function=os.link)
    return 2 * records * steps * ranks


def statistics(root: Path, tensors: int, steps: int, ranks: int) -> int:
    for step in range(steps):
        lines = (
            dump_files.statistic_line(f"MatMul-Default_net_{n // 50}-Block-op{n}", (step * tensors + n) * 10, "1,-1,9")
            for n in range(tensors)
        )
        (first := root / f"rank_0/Net/0/{step}").mkdir(parents=True)
        (first / "statistic.csv").write_text(dump_files.DEFAULT_HEADER + "".join(lines))
    for rank in range(1, ranks):
        shutil.copytree(root / "rank_0", root / f"rank_{rank}", copy_function=os.link)
    return tensors * steps * ranks


def ruined(root: Path, steps: int) -> int:
    synthetic(root, iterations=steps, files=20, elements=16, fill=float("nan"))
    return 20 * steps


WORKLOADS = {
    "8 ranks of msprobe steps of 40,000 records": lambda root: msprobe_steps(root, 40_002, 3, 8),
    "32 ranks of 50,000 tensors": lambda root: statistics(root, 50_000, 3, 32),
    "a backlog of 16 steps of 76,000 tensors": lambda root: msprobe_steps(root, 38_002, 16, 1),
    "NaN for 10,000 steps": lambda root: ruined(root, 10_000),
}


def peak(root: Path, tensors: int) -> float:
    """Until the last steps have settled and been judged."""
    with Daemon(tempfile.mkdtemp(dir=root.parent), root) as daemon:

        def is_done() -> bool:
            run = daemon.run()
            judged = run["incidents"] or run["last_good_iteration"] == run["ranks"][0]["iteration"]
            return run["checked"]["tensors"] == tensors and not run["backlog"] and judged

        until(lambda: daemon.run()["ranks"] and is_done(), 600)
        return memory_megabytes(daemon, "VmHWM")


def run(scratch: Path) -> Iterator[Result]:
    for number, (name, write) in enumerate(WORKLOADS.items()):
        root = scratch / f"dump{number}"
        megabytes = peak(root, tensors := write(root))
        baseline = of_release(lambda root=root, tensors=tensors: f"{peak(root, tensors):,.0f} MB")
        yield Result(f"peak memory, {name}", f"{megabytes:.0f} MB", baseline, f"{LIMIT} MB", megabytes <= LIMIT)
