"""What `dumpwatch capture` costs a PyTorch job, beside msprobe and `detect_anomaly`. Needs DUMPWATCH_TORCH_PYTHON.

The jobs take turns of 29 steps, which is the period of the capture's surveys, so a drifting machine slows all of
them alike. Each figure is the median of the ratios of those turns.
"""

import contextlib
import os
import statistics
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import COMMAND, Result, peer
from dumpwatch.capture.iterations import EARLY_STEPS, LONG_PERIOD
from dumpwatch.capture.settings import Settings

JOB = Path(__file__).parent / "peers/capture_job.py"
MODELS = {"transformer": "GPT-2", "resnet": "ResNet-20", "mlp": "MLP"}
SIZES = {"large": (0.02, 7), "small": (0.10, 25)}
"""The share that may be added, and the number of turns."""
PEERS = {"msprobe": "msprobe", "anomaly": "`detect_anomaly`"}
# Whether the allocator returns memory to the system differs between two equal processes, by several percent of a step.
STEADY = {"MALLOC_TRIM_THRESHOLD_": str(1 << 32), "MALLOC_MMAP_THRESHOLD_": str(1 << 25), "OMP_NUM_THREADS": "1"}
EXACT = {"MALLOC_MMAP_THRESHOLD_": str(1 << 16), "OMP_NUM_THREADS": "1"}
"""For memory: every tensor goes back to the system when it is freed, so the peak is that of the tensors."""


class Job(contextlib.AbstractContextManager):
    def __init__(self, model, size, way, scratch, variables=STEADY, prefix=()):
        self.folder = scratch / f"{model}_{size}_{way}_{time.monotonic_ns()}"
        environment = Settings(str(self.folder)).environment() if way in ("capture", "waits") else os.environ
        prefix = [self.folder if each is None else each for each in prefix]
        self.process = subprocess.Popen(
            [*prefix, peer("TORCH"), JOB, model, size, way, self.folder],
            env={**environment, **variables},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE if prefix else subprocess.DEVNULL,
            text=True,
        )

    def ask(self, request):
        print(request, file=self.process.stdin, flush=True)
        return [float(word) for word in self.process.stdout.readline().split()]

    def __exit__(self, *_):
        self.process.communicate()

    def bytes(self):
        return sum(file.stat().st_size for file in self.folder.rglob("*") if file.is_file())


def cpu_time(model, size, scratch, peers=PEERS):
    limit, turns = SIZES[size]
    with Job(model, size, "plain", scratch) as plain, Job(model, size, "capture", scratch) as captured:
        first = [job.ask(EARLY_STEPS + LONG_PERIOD)[0] for job in (plain, captured)]
        times = [[job.ask(LONG_PERIOD)[0] for job in (plain, captured)] for _ in range(turns)]
        step = statistics.median(base for base, _ in times) / LONG_PERIOD
        added = statistics.median(ours / base for base, ours in times) - 1
        others = []
        for way, name in peers.items():
            with Job(model, size, way, scratch) as job:
                if job.ask(2):
                    others.append(f"{name} {100 * (job.ask(3)[0] / plain.ask(3)[0] - 1):+.0f}%")
    start = f"{first[1] - first[0]:.2f} s in the first {EARLY_STEPS + LONG_PERIOD} steps"
    work = f"CPU time added to a {1000 * step:.0f} ms step of {MODELS[model]}"
    return Result(work, f"{100 * added:+.1f}%; {start}", "; ".join(others), f"{limit:.0%}", added <= limit)


def peak_memory(model, scratch):
    peaks = {}
    for way in ("plain", "capture", *PEERS):
        with Job(model, "large", way, scratch, EXACT) as job:
            peaks[way] = (job.ask(3 if way in PEERS else 16) or [0, 0])[1]
    more = {way: peak / peaks["plain"] - 1 for way, peak in peaks.items() if peak}
    others = "; ".join(f"{name} {100 * more[way]:+.1f}%" for way, name in PEERS.items() if way in more)
    work = f"peak memory of {MODELS[model]}, {peaks['plain'] / 1000:.0f} MB"
    return Result(work, f"{100 * more['capture']:+.1f}%", others, "2%", more["capture"] <= 0.02)


def waits(scratch):
    counts = []
    for model in MODELS:
        with Job(model, "small", "waits", scratch) as job:
            job.ask(1)
            counts += [job.ask(1)[3] for _ in range(2 * LONG_PERIOD)]
    work = "waits for the device in a healthy step, with its events simulated"
    return Result(work, f"{max(counts):.0f}", "", "1", 0 < max(counts) <= 1)


def growth(scratch):
    with Job("mlp", "tiny", "capture", scratch) as job:
        before, after = job.ask(10_000)[2], job.ask(90_000)[2]
    return Result(
        "memory gained from step 10,000 to 100,000", f"{after - before:.0f} kB", "", "flat", after - before < 1000
    )


def disk(scratch):
    with Job("transformer", "deep", "capture", scratch) as job, Job("transformer", "deep", "msprobe", scratch) as other:
        job.ask(EARLY_STEPS)
        time.sleep(0.5)
        first = job.bytes()
        job.ask(7 * LONG_PERIOD)
        baseline = other.ask(2) and f"msprobe {other.bytes() / 2000:,.0f} kB"
    each = (job.bytes() - first) / (7 * LONG_PERIOD)
    ours = f"{each / 1000:.2f} kB; {first / 1e6:.1f} MB in the first {EARLY_STEPS} steps"
    return Result("disk for a step of 304 weights", ours, baseline or "", "2 kB", each <= 2000)


def delay(model, scratch):
    with Job(model, "large", "command", scratch, prefix=[*COMMAND, "capture", None, "--"]) as job:
        job.ask(20)
        time.sleep(3)  # the watcher has started
        ended, replay = job.ask("nan")
        assert any("capture_job.py:" in line for line in job.process.stderr), "no incident was printed"
        seconds = time.time() - ended - replay
    work = f"from a bad step of {MODELS[model]} to the printed incident with its line"
    return Result(work, f"{seconds:.2f} s, and {replay:.1f} s of replay", "", "1 s, and the replay", seconds < 1)


def run(scratch: Path) -> Iterator[Result]:
    if not peer("TORCH"):
        yield Result("the capture", "DUMPWATCH_TORCH_PYTHON is not set")
        return
    yield from (cpu_time(model, size, scratch) for size in SIZES for model in MODELS)
    yield waits(scratch)
    yield from (peak_memory(model, scratch) for model in MODELS)
    yield growth(scratch)
    yield disk(scratch)
    yield from (delay(model, scratch) for model in MODELS)
