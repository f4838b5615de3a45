"""The running daemon: latency, its cost beside a real job, idling, restarting, and calls to the file system."""

import random
import shutil
import statistics
import sys
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Result
from benchmarks.workloads import Daemon, Dump, cpu_seconds, memory_megabytes, synthetic, transformer, until

TRIALS = 100
IDLE_SECONDS = 15


def run(scratch: Path) -> Iterator[Result]:
    yield latency(scratch, restarts=False)
    yield latency(scratch, restarts=True)
    yield from beside_a_job(scratch)
    yield from long_run(scratch)
    yield from calls(scratch)


def latency(scratch: Path, restarts: bool) -> Result:
    """In each trial a job trains a little, pauses at random, and then writes an infinity into its next iteration."""
    dump, chance, delays, iteration = Dump(scratch / f"latency{restarts}"), random.Random(1), [], 0
    with Daemon(scratch / f"latency-state{restarts}", dump.train(1).root) as daemon:
        for trial in range(TRIALS):
            dump.time += 10_000_000
            first = 0 if restarts else iteration + 1
            iteration = first + chance.randrange(6, 9)
            for number in range(first, iteration):
                dump.write(number, f"Exp-op{100 + trial - 1}", [1.0])
                dump.step(number)
            time.sleep(chance.uniform(0, 1.6))
            dump.write(iteration, node := f"Exp-op{100 + trial}", [float("inf"), 1])
            start = time.perf_counter()
            while not any(each["node"] == node for each in daemon.incidents()):
                time.sleep(0.005)
            delays.append((time.perf_counter() - start) * 1000)
    worst = statistics.quantiles(delays, n=100, method="inclusive")[98]
    ours = f"median {statistics.median(delays):.0f} ms, 99th percentile {worst:.0f} ms"
    work = (
        "the same, in folders that a restarted job reuses"
        if restarts
        else "from a bad file's close to its incident in the API"
    )
    return Result(work, ours, "", "250 ms", worst <= 250)


def beside_a_job(scratch: Path) -> Iterator[Result]:
    root = scratch / "transformer"
    with Daemon(scratch / "transformer-state", root) as daemon:
        before = cpu_seconds(daemon)
        if job := transformer(root, 12):
            daemon.checked(len(list(root.rglob("*.npy"))))
            ours = cpu_seconds(daemon) - before
            work = "CPU time beside 12 iterations of the real transformer"
            yield Result(work, f"{ours:.1f} s, {ours / job:.0%}", f"the job {job:.0f} s", "10%", ours <= job / 10)
            peak = memory_megabytes(daemon, "VmHWM")
            yield Result("peak memory meanwhile", f"{peak:.0f} MB", "", "300 MB", peak <= 300)
            shutil.rmtree(root)


def long_run(scratch: Path) -> Iterator[Result]:
    root, state = synthetic(scratch / "long", iterations=10_000, files=20, elements=16), scratch / "long-state"
    other = Dump(scratch / "other").train(1)
    with Daemon(state, root, other.root) as daemon:
        until(lambda: daemon.run("long")["checked"]["tensors"])
        other.step(1, bad=True)
        start, backlog = time.perf_counter(), daemon.run("long")["backlog"]
        until(daemon.incidents)
        took = time.perf_counter() - start
        yield Result(
            f"an incident in one run while another is {backlog:,} files behind", f"{took:.2f} s", "", "1 s", took <= 1
        )
        daemon.checked(200_000, "long")
        time.sleep(8)
        daemon.stop()
    start = time.perf_counter()
    with Daemon(state, root) as daemon:
        took = time.perf_counter() - start
        yield Result("ready after a restart, with 10,000 old iterations", f"{took:.2f} s", "", "2 s", took <= 2)
        time.sleep(12)
        before = cpu_seconds(daemon)
        time.sleep(IDLE_SECONDS)
        share = (cpu_seconds(daemon) - before) / IDLE_SECONDS
        yield Result(
            "idle with them", f"{share:.1%} of a core, {memory_megabytes(daemon):.0f} MB", "", "1%", share <= 0.01
        )


def calls(scratch: Path) -> Iterator[Result]:
    """System calls that name a path in the dump, as `strace` sees them."""
    if not shutil.which("strace"):
        print("strace is absent, so calls are not counted", file=sys.stderr)
        return
    figures = []
    for old in (200, 10_000):
        dump, trace = Dump(scratch / f"calls{old}").train(old), scratch / f"trace{old}"
        prefix = ["strace", "-D", "-f", "--seccomp-bpf", "-qq", "-e", "trace=%file", "-o", trace]
        with Daemon(scratch / f"calls-state{old}", dump.root, prefix=prefix) as daemon:

            def count(trace=trace, root=f'"{dump.root}') -> Counter:
                lines = (line for line in trace.read_text().splitlines() if root in line and "inotify" not in line)
                return Counter(
                    "listdir" if "O_DIRECTORY" in line else "open" if "open" in line.partition("(")[0] else "stat"
                    for line in lines
                )

            daemon.checked(3 * old)
            time.sleep(12)
            start = count()
            time.sleep(10)
            idle = count()
            for iteration in range(old, old + 10):
                for number in range(200):
                    dump.write(iteration, f"Add-op{number}", [1.0])
                time.sleep(0.3)
            daemon.checked(3 * old + 2000)
            figures.append((_rates(idle - start, 6), _rates(count() - idle, 1 / 2000)))
    for index, work in enumerate(("per idle minute", "per new file")):
        few, many = figures[0][index], figures[1][index]
        ours, baseline = (" / ".join(f"{rate:,.2f}".removesuffix(".00") for rate in rates) for rates in (many, few))
        work = f"`stat` / `open` / `listdir` {work}, after 10,000 iterations"
        yield Result(work, ours, f"after 200: {baseline}", "flat", sum(many) <= 1.25 * sum(few))


def _rates(counts: Counter, factor: float) -> list[float]:
    return [counts[call] * factor for call in ("stat", "open", "listdir")]
