"""Pruning and snapshots under a real MindSpore job, and under 50 kills. Allow five minutes."""

import contextlib
import json
import os
import shutil
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.harness import COMMAND, SHARED, Result, peer
from benchmarks.workloads import Daemon, Dump, until

KILLS = 50
ITERATIONS, BLOW_AT, BUDGET = 300, 290, 6_000_000


def run(scratch: Path) -> Iterator[Result]:
    yield from real_job(scratch)
    yield kills(scratch)


def kills(scratch: Path) -> Result:
    from tests.support.snapshots import kill_while_keeping

    snapshots, folders = kill_while_keeping(Dump(scratch / "killed"), scratch / "killed-state", KILLS, seed=2)
    work = f"`kill -9` {KILLS} times: {snapshots} in the middle of a snapshot, {folders} of a deletion"
    return Result(work, "no half snapshot, no unchecked or pinned file deleted", "", "none", True)  # or it has raised


def size_of(root: Path) -> int:
    total = 0
    for folder, _, names in os.walk(root):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                total += os.path.getsize(os.path.join(folder, name))
    return total


def first_non_finite(root: Path) -> tuple[str, int]:
    outputs = sorted(root.glob("rank_0/*/0/*/*.output.*.npy"), key=lambda path: int(path.name.split(".")[-6]))
    first = next(path for path in outputs if not np.isfinite(np.load(path)).all())
    return first.name.split(".")[1], int(first.parent.name)


def real_job(scratch: Path) -> Iterator[Result]:
    work = f"MindSpore 2.10, {ITERATIONS} iterations, the rate jumping at {BLOW_AT}"
    if not (python := peer("MS210")) or not SHARED.exists():
        yield Result(work, "not run: MindSpore is absent")
        return
    root, state, file = scratch / "real", scratch / "real-state", scratch / "real.toml"
    file.write_text(f'[[run]]\npath = "real"\nprune = {{keep_last = 10, max_bytes = {BUDGET}}}')
    options = ["--dump", root, "--iterations", ITERATIONS, "--blow-at", BLOW_AT, "--pause", 0.1]
    command = [str(word) for word in (python, "-B", SHARED / "producers/train_conv.py", *options)]
    with Daemon(state, "--config", file) as daemon:
        peak, longest, under_at = 0, 0.0, time.monotonic()
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, cwd=scratch) as job:
            while job.poll() is None:
                size, now = size_of(root), time.monotonic()
                under_at = now if size <= BUDGET else under_at
                peak, longest = max(peak, size), max(longest, now - under_at)
                time.sleep(0.1)
        per_step = len(os.listdir(root / f"rank_0/TinyConv/0/{ITERATIONS - 1}"))
        daemon.checked(ITERATIONS * per_step)
        daemon.logged(r"wrote a snapshot \(incident\)")
        until(lambda: size_of(root) <= BUDGET, 10)
        end, pruned = size_of(root), daemon.metric("dumpwatch_pruned_bytes_total")
    sizes = f"{end / 1e6:.2f} MB at the end, {peak / 1e6:.2f} MB at most, over for {longest:.1f} s at a stretch"
    target = f"under {BUDGET / 1e6:g} MB within 10 s"
    yield Result(f"{work}: its dump", sizes, f"{(end + pruned) / 1e6:.1f} MB unpruned", target, longest <= 10)
    truth = first_non_finite(root)
    shutil.rmtree(root)
    story = json.loads(subprocess.check_output([*COMMAND, "snapshot", "show", state, "--json"]))["runs"][0]
    (incident,) = [each for each in story["status"]["incidents"] if each["severity"] == "critical"]
    kept = sum(bool(each["record"]) for each in story["exhibits"])
    found = f"{incident['op_type']} in iteration {incident['iteration']}, with {kept} of its tensors"
    met = (incident["node"], incident["iteration"]) == truth and kept > 0
    yield Result(f"{work}: its snapshot alone", found, f"NumPy: iteration {truth[1]}", "the same node", met)
