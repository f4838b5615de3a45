"""What `dumpwatch capture` costs a PyTorch job, beside msprobe and `detect_anomaly`. Needs DUMPWATCH_TORCH_PYTHON.

A job with the capture and one without take turns, so a drifting machine slows both alike. They are timed
over whole periods of the capture's surveys, once the early steps are behind them. Two measurements run at a time, but
the delays are taken alone.
"""

import contextlib
import itertools
import os
import socket
import statistics
import subprocess
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import dumpwatch
from benchmarks.harness import COMMAND, Result, peer
from dumpwatch.capture.iterations import EARLY_STEPS, FIRST_SURVEYS, LONG_PERIOD

JOB = Path(__file__).parent / "peers/capture_job.py"
MODELS = {"transformer": "GPT-2", "resnet": "ResNet-20", "mlp": "MLP"}
SIZES = {"large": (0.02, 1, 2 * LONG_PERIOD), "small": (0.10, LONG_PERIOD, 8)}
"""The share that may be added, the steps of a turn, and the turns. Each change of turn leaves the caches cold."""
PEERS = {"msprobe": "msprobe", "anomaly": "`detect_anomaly`"}
WATCHER_SECONDS = 1.0
"""For it to catch up with the first steps. It has started while the job imported PyTorch."""


class Answer(NamedTuple):
    seconds: float
    peak: float = 0
    memory: float = 0
    waits: float = 0


class Server(contextlib.AbstractContextManager):
    """Starts the jobs of one model. With `folder`, it runs under the command."""

    def __init__(self, model, scratch, folder=None):
        self.name, self.address = MODELS[model], scratch / f"{model}{time.monotonic_ns()}"
        variables = {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(Path(dumpwatch.__file__).parent.parent)}
        self.process = subprocess.Popen(
            [*([*COMMAND, "capture", folder, "--"] if folder else []), peer("TORCH"), JOB, model, self.address],
            env={**os.environ, **variables},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE if folder else subprocess.DEVNULL,
            text=True,
        )
        self._lock, self._is_ready = threading.Lock(), False

    def connect(self):
        with self._lock:
            self._is_ready = self._is_ready or bool(self.process.stdout.readline())
            print(file=self.process.stdin, flush=True)
            (line := socket.socket(socket.AF_UNIX)).connect(str(self.address))
            return line

    def __exit__(self, *_):
        self.process.communicate()


class Job(contextlib.AbstractContextManager):
    def __init__(self, server, size, way, allocation="steady"):
        self.folder = server.address.with_name(f"{way}{time.monotonic_ns()}")
        self._line = server.connect()
        self._answers = self._line.makefile()
        self._line.sendall(f"{size} {way} {self.folder} {allocation}\n".encode())

    def tell(self, request):
        """Gives nothing if the job has died, as where msprobe is not installed."""
        with contextlib.suppress(ConnectionError):
            self._line.sendall(f"{request}\n".encode())
            return [float(word) for word in self._answers.readline().split()]
        return []

    def train(self, steps):
        return Answer(*answer) if (answer := self.tell(steps)) else None

    def __exit__(self, *_):
        with self._line, self._answers, contextlib.suppress(OSError):
            self._line.shutdown(socket.SHUT_WR)
            self._answers.read()

    def bytes(self):
        return sum(file.stat().st_size for file in self.folder.rglob("*") if file.is_file())


def cpu_time(server, size):
    limit, length, turns = SIZES[size]
    with Job(server, size, "plain") as plain, Job(server, size, "capture") as captured:
        jobs = plain, captured
        for job in jobs:
            job.train(f"{EARLY_STEPS} brief")
        clocks = [[job.train(steps).seconds for job in jobs] for steps in (2, *[length] * turns)]
    base, ours = ([b - a for a, b in itertools.pairwise(own)] for own in zip(*clocks, strict=True))
    step, added = statistics.mean(base) / length, sum(ours) / sum(base) - 1
    # The standard error goes by the quartiles, so that the surveys do not count as noise.
    lower, _, upper = statistics.quantiles(b - a for a, b in zip(base, ours, strict=True))
    error = (upper - lower) / 1.35 / turns**0.5 / statistics.mean(base)
    others = []
    for way, name in PEERS.items():
        with Job(server, size, way) as job:
            if before := job.train(1):
                others.append(f"{name} {100 * ((job.train(2).seconds - before.seconds) / 2 / step - 1):+.0f}%")
    work = f"CPU time added to a {1000 * step:.0f} ms step of {server.name}"
    return Result(work, f"{100 * added:+.1f}% ± {100 * error:.1f}", "; ".join(others), f"{limit:.0%}", added <= limit)


def peak_memory(server):
    peaks = {}
    for way in ("plain", "capture", *PEERS):
        with Job(server, "large", way, "exact") as job:
            # The capture's first step is traced, the next ones are surveys, and the last two are ordinary.
            steps = [2, f"{FIRST_SURVEYS - 2} brief", 2] if way in ("plain", "capture") else [2]
            if answer := [job.train(each) for each in steps][-1]:
                peaks[way] = answer.peak
    more = {way: peak / peaks["plain"] - 1 for way, peak in peaks.items()}
    others = "; ".join(f"{name} {100 * more[way]:+.1f}%" for way, name in PEERS.items() if way in more)
    work = f"peak memory of {server.name}, {peaks['plain'] / 1000:.0f} MB"
    return Result(work, f"{100 * more['capture']:+.1f}%", others, "2%", more["capture"] <= 0.02)


def waits(servers):
    counts = []
    for server in servers:
        with Job(server, "small", "waits") as job:
            job.train(1)
            counts += [job.train("1 brief").waits for _ in range(LONG_PERIOD)]
    work = "waits for the device in a healthy step, with its events simulated"
    return Result(work, f"{max(counts):.0f}", "", "1", 0 < max(counts) <= 1)


def growth(server):
    with Job(server, "tiny", "capture") as job:
        before, after = job.train(10_000).memory, job.train(90_000).memory
    return Result(
        "memory gained from step 10,000 to 100,000", f"{after - before:.0f} kB", "", "flat", after - before < 1000
    )


def disk(server):
    with Job(server, "deep", "capture") as job:
        job.train(EARLY_STEPS)
        time.sleep(0.5)  # for the writing thread
        early = job.bytes()
        job.train(steps := 2 * LONG_PERIOD)
    with Job(server, "deep", "msprobe") as other:
        baseline = f"msprobe {other.bytes() / 1000:,.0f} kB" if other.train(1) else ""
    each = (job.bytes() - early) / steps
    ours = f"{each / 1000:.2f} kB; {early / 1e6:.1f} MB in the first {EARLY_STEPS} steps"
    return Result("disk for a step of 304 weights", ours, baseline, "2 kB", each <= 2000)


def delay(model, scratch):
    with Server(model, scratch, scratch / f"delay_{model}") as server, Job(server, "large", "command") as job:
        job.train(f"{FIRST_SURVEYS + 2} brief")
        time.sleep(WATCHER_SECONDS)
        ended, replay = job.tell("nan")
        assert any("capture_job.py:" in line for line in server.process.stderr), "no incident was printed"
        seconds = time.time() - ended - replay
    work = f"from a bad step of {server.name} to the printed incident with its line"
    return Result(work, f"{seconds:.2f} s, and {replay:.1f} s of replay", "", "1 s, and the replay", seconds < 1)


def run(scratch: Path) -> Iterator[Result]:
    if not peer("TORCH"):
        yield Result("the capture", "DUMPWATCH_TORCH_PYTHON is not set")
        return
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(2) as pool:
        servers = transformer, _, mlp = [stack.enter_context(Server(model, scratch)) for model in MODELS]
        longest = pool.submit(growth, mlp)
        figures = [
            *(pool.submit(cpu_time, server, size) for size in SIZES for server in servers),
            pool.submit(waits, servers),
            *(pool.submit(peak_memory, server) for server in servers),
            longest,
            pool.submit(disk, transformer),
        ]
        yield from (each.result() for each in figures)
    yield from (delay(model, scratch) for model in MODELS)
