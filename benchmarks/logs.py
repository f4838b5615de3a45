"""A long TensorBoard log through `check`, beside TensorBoard's own loader, which judges nothing."""

import subprocess
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.harness import COMMAND, Result, best_seconds, peer, run_process
from dumpwatch.incidents.detectors.curves import drift, spikes, zeros
from tests.support.logs import Writer

STEPS, TARGET = 1_000_000, 100_000
LOADED_STEPS = 50_000
LOADER = """
import itertools, sys, time
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
start = time.perf_counter()
sum(1 for _ in itertools.islice(LegacyEventFileLoader(sys.argv[1]).Load(), int(sys.argv[2])))
print(time.perf_counter() - start)
"""


def run(scratch: Path) -> Iterator[Result]:
    random, steps = np.random.default_rng(0), np.arange(STEPS)
    losses = (2 + 8 / np.sqrt(1 + steps / 300) + random.normal(0, 0.05, STEPS)).tolist()
    norms = random.lognormal(0, 0.3, STEPS).tolist()
    path = Writer(scratch / "log", ago=3000).curves(range(STEPS), {"train/loss": losses, "train/grad_norm": norms}).path
    subprocess.run([*COMMAND, "check", scratch / "log"], check=True, stdout=subprocess.DEVNULL)  # compiles the kernel
    seconds, megabytes = min(run_process([*COMMAND, "check", scratch / "log"]) for _ in range(3))
    baseline = ""
    if python := peer("TORCH"):
        loaded = subprocess.run([python, "-c", LOADER, path, str(2 * LOADED_STEPS)], capture_output=True, text=True)
        baseline = f"TensorBoard's loader: {LOADED_STEPS / float(loaded.stdout):,.0f}" if loaded.stdout else ""
    work, rate = f"a log of {STEPS:,} steps and two tags through `check`", STEPS / seconds
    yield Result(work, f"{rate:,.0f} steps a second, {megabytes:.0f} MB", baseline, f"{TARGET:,}", rate >= TARGET)

    lines = (steps.tolist(), losses, norms, [1e-3] * STEPS)
    for size, count in ((8192, STEPS), (1, 20_000)):
        seconds = best_seconds(lambda size=size, count=count: judge(lines, size, count), 3)
        yield Result(f"the rules for curves, in arrays of {size:,}", f"{seconds / count * 1e6:.1f} µs a point")


def judge(lines, size, count):
    states = spikes.Spikes(), drift.Drift(), zeros.Zeros()
    for start in range(0, count, size):
        steps, losses, norms, rates = (line[start : start + size] for line in lines)
        states[0].advance(steps, losses, rates, spikes.Limits())
        states[1].advance(steps, losses, norms, rates, drift.Limits(1.1, 6))
        states[2].advance(steps, losses, norms, 5)
