"""What the daemon costs while nothing happens, beside captured ranks, and for each new step of a long run."""

import os
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.captures import Recording
from benchmarks.harness import Result, peer
from benchmarks.workloads import Daemon, Dump, cpu_seconds, synthetic, until
from tests.support.logs import Writer

SETTLE_SECONDS, IDLE_SECONDS = 25, 20


def share(daemon: Daemon, meanwhile: Callable[[], object]) -> float:
    """Of one core."""
    before, began = cpu_seconds(daemon), time.monotonic()
    meanwhile()
    return (cpu_seconds(daemon) - before) / (time.monotonic() - began)


def caught_up(daemon: Daemon) -> None:
    until(lambda: all(run["verdict"] != "unchecked" for run in daemon.get("/api/v1/runs").json()["runs"]), 1200)


def idle(state: Path, name: str, roots: list[Path], limit: float) -> Result:
    with Daemon(state, *roots) as daemon:
        caught_up(daemon)
        time.sleep(SETTLE_SECONDS)
        used = share(daemon, lambda: time.sleep(IDLE_SECONDS))
        threads = len(os.listdir(f"/proc/{daemon.process.pid}/task"))
    return Result(f"idle with {name}", f"{used:.1%} of a core, {threads} threads", "", f"{limit:.0%}", used <= limit)


def beside_ranks(scratch: Path, recording: Recording, ranks: int = 8, pace: int = 3) -> Result:
    writers = zip(*(recording.write(scratch / "ranks", rank) for rank in range(ranks)), strict=True)

    def train(seconds: int) -> None:
        for _ in range(seconds * pace):
            next(writers)
            time.sleep(1 / pace)

    for _ in range(100):
        next(writers)
    with Daemon(scratch / "ranks-state", scratch / "ranks") as daemon:
        caught_up(daemon)
        train(5)
        used = share(daemon, lambda: train(20))
    work = f"beside {ranks} captured ranks of 300 weights at {pace} steps a second"
    return Result(work, f"{used:.1%} of a core", "", "5%", used <= 0.05)


def step_cost(state: Path, root: Path, write: Callable[[], object], steps: int = 40) -> float:
    """Milliseconds of CPU time, with all that the daemon does in the half second between two steps."""
    with Daemon(state, root) as daemon:
        caught_up(daemon)
        time.sleep(8)
        before = cpu_seconds(daemon)
        for _ in range(steps):
            write()
            time.sleep(0.5)
        return (cpu_seconds(daemon) - before) / steps * 1000


def new_steps(scratch: Path) -> Result:
    costs = []
    for old in (200, 20_000):
        dump = Dump(scratch / f"old{old}").train(old)
        numbers = iter(range(old, 2 * old))
        costs.append(step_cost(scratch / f"old{old}-state", dump.root, lambda d=dump, n=numbers: d.step(next(n))))
    few, many = costs
    work = "a new step of a dump, after 20,000"
    return Result(work, f"{many:.0f} ms", f"after 200: {few:.0f} ms", "flat", many <= 1.25 * few)


def new_points(scratch: Path) -> Result:
    costs = []
    for old in (200, 1_000_000):
        log = Writer(scratch / f"log{old}", ago=old / 1000).losses([1 + 99 / (99 + step) for step in range(old)])
        numbers = iter(range(old, 2 * old))
        write = lambda log=log, numbers=numbers: log.add(("loss", 1 + 99 / (99 + (step := next(numbers))), step))  # noqa: E731
        costs.append(step_cost(scratch / f"log{old}-state", log.path.parent, write))
    few, many = costs
    work = "a new step of a log, after 1,000,000"
    return Result(work, f"{many:.0f} ms", f"after 200: {few:.0f} ms", "flat", many <= 1.25 * few)


def new_files(scratch: Path, files: int = 200_000) -> Result:
    (root := scratch / "flat").mkdir()
    data, numbers = (
        next(synthetic(scratch / "one", iterations=1, files=1).rglob("*.npy")).read_bytes(),
        iter(range(10**6)),
    )

    def write() -> None:
        number = next(numbers)
        (root / f"layer{number % 100}_float32_{number}.npy").write_bytes(data)

    for _ in range(files):
        write()
    cost = step_cost(scratch / "flat-state", root, write)
    listing = statistics.median(_seconds(lambda: os.listdir(root)) for _ in range(5)) * 1000
    work = f"a new file in a flat folder of {files:,}"
    return Result(work, f"{cost:.0f} ms", f"one listing: {listing:.0f} ms", "10 ms", cost <= 10)


def _seconds(work: Callable[[], object]) -> float:
    began = time.process_time()
    work()
    return time.process_time() - began


def run(scratch: Path) -> Iterator[Result]:
    long = synthetic(scratch / "long", iterations=10_000, files=5, elements=16)
    yield idle(scratch / "long-state", "one run of 10,000 steps", [long], 0.01)
    wide = synthetic(scratch / "wide", iterations=8, files=5, elements=16, ranks=512)
    yield idle(scratch / "wide-state", "512 ranks", [wide], 0.02)
    runs = [synthetic(scratch / f"run{n}", iterations=8, files=5, elements=16) for n in range(100)]
    yield idle(scratch / "runs-state", "100 runs", runs, 0.02)
    if python := peer("TORCH"):
        yield beside_ranks(scratch, Recording(python, scratch / "real"))
    yield new_steps(scratch)
    yield new_points(scratch)
    yield new_files(scratch)
