"""What the daemon costs while nothing happens, beside captured ranks, and for each new step of a long run."""

import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from benchmarks.captures import Recording
from benchmarks.harness import Result, of_release, peer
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


def idling(scratch: Path, roots: list[Path]) -> tuple[float, str]:
    with Daemon(tempfile.mkdtemp(dir=scratch), *roots) as daemon:
        caught_up(daemon)
        time.sleep(SETTLE_SECONDS)
        used = share(daemon, lambda: time.sleep(IDLE_SECONDS))
        return used, f"{used:.1%} of a core, {len(os.listdir(f'/proc/{daemon.process.pid}/task'))} threads"


def idle(scratch: Path, name: str, roots: list[Path], limit: float) -> Result:
    used, ours = idling(scratch, roots)
    baseline = of_release(lambda: idling(scratch, roots)[1])
    return Result(f"idle with {name}", ours, baseline, f"{limit:.0%}", used <= limit)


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


def step_cost(scratch: Path, root: Path, write: Callable[[], object], steps: int = 40) -> float:
    """Milliseconds of CPU time, with all that the daemon does in the half second between two steps."""
    with Daemon(tempfile.mkdtemp(dir=scratch), root) as daemon:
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
        measure = partial(step_cost, scratch, dump.root, lambda d=dump, n=numbers: d.step(next(n)))
        costs.append(measure())
    few, many = costs
    baseline = "; ".join(filter(None, [f"after 200: {few:.0f} ms", of_release(lambda: f"{measure():.0f} ms")]))
    return Result("a new step of a dump, after 20,000", f"{many:.0f} ms", baseline, "flat", many <= 1.25 * few)


def new_points(scratch: Path) -> Result:
    costs = []
    for old in (200, 1_000_000):
        log = Writer(scratch / f"log{old}", ago=old / 1000).losses([1 + 99 / (99 + step) for step in range(old)])
        numbers = iter(range(old, 2 * old))
        write = lambda log=log, numbers=numbers: log.add(("loss", 1 + 99 / (99 + (step := next(numbers))), step))  # noqa: E731
        costs.append(step_cost(scratch, log.path.parent, write))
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
    cost = step_cost(scratch, root, write)
    listing = statistics.median(_seconds(lambda: os.listdir(root)) for _ in range(5)) * 1000
    work = f"a new file in a flat folder of {files:,}"
    released = of_release(lambda: f"{step_cost(scratch, root, write):.0f} ms")
    return Result(
        work,
        f"{cost:.0f} ms",
        "; ".join(filter(None, [f"one listing: {listing:.0f} ms", released])),
        "10 ms",
        cost <= 10,
    )


def _seconds(work: Callable[[], object]) -> float:
    began = time.process_time()
    work()
    return time.process_time() - began


def run(scratch: Path) -> Iterator[Result]:
    long = synthetic(scratch / "long", iterations=10_000, files=5, elements=16)
    yield idle(scratch, "one run of 10,000 steps", [long], 0.01)
    wide = synthetic(scratch / "wide", iterations=8, files=5, elements=16, ranks=512)
    yield idle(scratch, "512 ranks", [wide], 0.02)
    runs = [synthetic(scratch / f"run{n}", iterations=8, files=5, elements=16) for n in range(100)]
    yield idle(scratch, "100 runs", runs, 0.02)
    if python := peer("TORCH"):
        yield beside_ranks(scratch, Recording(python, scratch / "real"))
    yield new_steps(scratch)
    yield new_points(scratch)
    yield new_files(scratch)
