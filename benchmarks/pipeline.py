"""What the probe costs a real pipeline, and what sampling a large job costs the daemon."""

import json
import os
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import COMMAND, Result, peer
from dumpwatch.pipeline import Pace, Sampler, Settings

RANKS, OPERATORS = 64, 20
PIPELINES = [
    ("MS210", "images", "MindSpore: decode, resize and normalise JPEG files", True),
    ("TORCH", "torch", "PyTorch DataLoader: decode and resize JPEG files", True),
    ("MS210", "tiny", "MindSpore at its cheapest: normalise 32 x 32 images in memory", False),
]


def probe_cost(scratch: Path) -> Iterator[Result]:
    (scratch / "probe.py").write_bytes(subprocess.check_output([*COMMAND, "probe"]))
    for name, kind, title, has_target in PIPELINES:
        work, python = f"Probe on {title}", peer(name)
        if python is None:
            yield Result(work, "not run: the peer is absent")
            continue
        command = [python, Path(__file__).with_name("pipeline_cost.py"), kind, scratch]
        output = subprocess.check_output(command, env={**os.environ, "PYTHONPATH": str(scratch)})
        bare, cost, margin = map(float, output.split()[-3:])
        target, met = ("at most 2%", cost <= 0.02) if has_target else ("", None)
        yield Result(work, f"{cost:+.1%} ± {margin:.1%} CPU time", f"{bare * 1e6:.0f} µs a row", target, met)


def sampling_cost(scratch: Path) -> Result:
    """With full rings, and with the profiling files and the search for stalls included."""
    dump, settings = scratch / "counters", Settings()
    dump.mkdir()
    sampler, pace, costs = Sampler(str(dump), scratch / "state", settings, None), Pace(None), []
    for second in range(settings.history_samples + RANKS):
        ops = [
            {
                "op_id": at,
                "op_type": "MapOp",
                "num_workers": 4,
                "children": [at + 1] if at + 1 < OPERATORS else [],
                "inlined": False,
                "rows": 997 * second + at,
                "queue_size": 16 * (at > 10),
                "queue_capacity": 16,
            }
            for at in range(OPERATORS)
        ]
        content = json.dumps({"version": 1, "time": 1.8e9 + 1.003 * second, "ops": ops})
        for rank in range(RANKS):
            (dump / "next").write_text(content)
            os.replace(dump / "next", dump / f"pipeline_counters_{rank}.json")
        start = time.thread_time()
        sampler.sample(second)
        pace.update(second, {}, 0, sampler.status)
        costs.append(time.thread_time() - start)
    assert [rank.bottleneck.op_id for rank in sampler.status.ranks] == [10] * RANKS
    share = sum(costs[-RANKS:]) / RANKS
    work = f"Sampling {RANKS} ranks of {OPERATORS} operators every second"
    return Result(work, f"{share:.1%} of a core", target="at most 2%", met=share <= 0.02)


def run(scratch: Path) -> Iterator[Result]:
    yield from probe_cost(scratch)
    yield sampling_cost(scratch)
