"""What `dumpwatch capture` costs a PyTorch job, beside msprobe and `detect_anomaly`. Needs DUMPWATCH_TORCH_PYTHON.

Plain steps take turns with captured ones, so a drifting machine slows both alike, and with steps that only take the
norms of their gradients and weights, which is the floor. They are timed over whole periods of the capture's surveys,
once the early steps are behind them. Times are taken alone and on one core, and the other figures two at a time.
"""

import contextlib
import functools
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
PEERS = {"msprobe": "msprobe", "anomaly": "`detect_anomaly`"}
WATCHER_SECONDS = 1.0
"""For it to catch up with the first steps. It has started while the job imported PyTorch."""


class Answer(NamedTuple):
    seconds: float
    peak: float = 0
    memory: float = 0
    waits: float = 0


class Plan(NamedTuple):
    limit: float
    """The share of a step that may be added."""
    length: int
    """The steps of a turn. Each change of turn leaves the caches cold."""
    turns: int
    shares_a_process: bool
    """Whether the capture is switched off for the other turns, instead of being absent from them.

    Two equal processes can differ by 4% for good, which would hide what a long step costs. Hooks that are switched off
    still take some microseconds, which would flatter a short one.
    """


PLANS = {"large": Plan(0.02, 1, 2 * LONG_PERIOD, True), "small": Plan(0.10, LONG_PERIOD, 24, False)}
SHORT_SECONDS = 0.02
FRESH_STARTS = 6
"""Where the ways have a process each, the turns are spread over so many sets of them, which evens out their luck."""
WAYS = ("plain", "capture", "norms")


class Added(NamedTuple):
    """What a job spent more than the plain one, as a share of that one's time."""

    share: float
    error: float

    def __str__(self):
        return f"{100 * self.share:+.1f}% ± {100 * self.error:.1f}"


def fitted(size, start):
    """A short step's size with the batch for which it takes about 20 ms here. `start(size)` gives a plain job."""
    scale = 1.0
    for _ in range(3 if size == "small" else 0):
        with start(f"{size}*{scale}") as job:
            before = job.train(5).seconds
            scale *= SHORT_SECONDS / ((job.train(20).seconds - before) / 20)
    return f"{size}*{scale}"


def start_jobs(plan, stack, start):
    """By their ways. `start(way)` gives a job, which is ended with the `stack`."""
    if plan.shares_a_process:
        return dict.fromkeys(WAYS, stack.enter_context(start("capture")))
    return {way: stack.enter_context(start(way)) for way in WAYS}


def take_turns(plan, jobs):
    """The seconds of a plain step, and what the capture and the norms alone add to it."""
    clocks = {job: job.train(2).seconds for job in set(jobs.values())}
    turns = {way: [] for way in jobs}
    for _, (way, job) in itertools.product(range(plan.turns), jobs.items()):
        before, clocks[job] = clocks[job], job.train(f"{plan.length} {way}").seconds
        turns[way].append(clocks[job] - before)
    base, *spent = turns.values()
    added = []
    for own in spent:
        # The standard error goes by the quartiles, so that the surveys do not count as noise.
        lower, _, upper = statistics.quantiles(b - a for a, b in zip(base, own, strict=True))
        added.append(Added(sum(own) / sum(base) - 1, (upper - lower) / 1.35 / plan.turns**0.5 / statistics.mean(base)))
    return statistics.mean(base) / plan.length, *added


def time_result(plan, what, step, ours, floor, peers):
    baseline = "; ".join([f"the norms alone {floor}", *peers])
    work, figure = (
        f"CPU time added to a {1000 * step:.0f} ms step of {what}",
        f"{ours}, {1000 * step * ours.share:.1f} ms",
    )
    return Result(work, figure, baseline, f"{plan.limit:.0%}", ours.share <= plan.limit)


@contextlib.contextmanager
def on_one_core():
    """The processes that are started meanwhile stay there."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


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


def timed_start(server, size, plan):
    with contextlib.ExitStack() as stack:
        jobs = start_jobs(plan, stack, functools.partial(Job, server, size))
        for job in set(jobs.values()):
            job.train(f"{EARLY_STEPS} brief")
        return take_turns(plan, jobs)


def pooled(starts):
    shares = [each.share for each in starts]
    return Added(statistics.mean(shares), statistics.stdev(shares) / len(shares) ** 0.5)


def cpu_time(server, size):
    plan, size = PLANS[size], fitted(size, lambda each: Job(server, each, "plain"))
    if plan.shares_a_process:
        step, ours, floor = timed_start(server, size, plan)
    else:
        part = plan._replace(turns=plan.turns // FRESH_STARTS)
        steps, *added = zip(*(timed_start(server, size, part) for _ in range(FRESH_STARTS)), strict=True)
        step, ours, floor = statistics.mean(steps), *map(pooled, added)
    others = []
    for way, name in PEERS.items():
        with Job(server, size, way) as job:
            if before := job.train(1):
                others.append(f"{name} {100 * ((job.train(2).seconds - before.seconds) / 2 / step - 1):+.0f}%")
    return time_result(plan, server.name, step, ours, floor, others)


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
    for model in MODELS:
        with on_one_core(), Server(model, scratch) as server:
            yield from (cpu_time(server, size) for size in PLANS)
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(2) as pool:
        servers = transformer, _, mlp = [stack.enter_context(Server(model, scratch)) for model in MODELS]
        longest = pool.submit(growth, mlp)
        figures = [
            pool.submit(waits, servers),
            *(pool.submit(peak_memory, server) for server in servers),
            longest,
            pool.submit(disk, transformer),
        ]
        yield from (each.result() for each in figures)
    yield from (delay(model, scratch) for model in MODELS)
