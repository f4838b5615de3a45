"""`dumpwatch check`: start-up, small files, a real dump, and ten times the input in each direction."""

import shutil
from collections.abc import Iterator
from pathlib import Path

from benchmarks.captures import Recording
from benchmarks.harness import COMMAND, Result, best_seconds, of_release, peer, run_process
from benchmarks.workloads import numpy_loop, synthetic, transformer
from dumpwatch import config
from dumpwatch.runs import finished

USUAL = {"iterations": 20, "files": 1000, "elements": 1024, "ranks": 1}


def seconds(root: Path, repeats: int = 3, **settings) -> float:
    """Without the start of the process."""

    def work() -> None:
        with finished.check(str(root), config.parse(settings, root)) as report:
            assert report.status.checked.tensors and not report.status.unreadable

    return best_seconds(work, repeats)


def watchpoints(count: int) -> list[dict]:
    return [
        {"name": f"w{n}", "condition": "too_large", "nodes": [f"*layer{n}*"], "max_gt": 100.0 + n} for n in range(count)
    ]


def run(scratch: Path) -> Iterator[Result]:
    tiny = synthetic(scratch / "tiny", iterations=3, files=10)
    for work, arguments, limit in [("`check` on a tiny dump", ["check", tiny], 1), ("`--help`", ["--help"], 0.2)]:
        took = min(run_process([*COMMAND, *arguments])[0] for _ in range(5))
        yield Result(f"{work}, whole command", f"{took:.2f} s", "", f"{limit} s", took <= limit)

    small = synthetic(scratch / "small", iterations=50, files=1000)
    one, two, loop = seconds(small, 5, workers=1), seconds(small, 5), best_seconds(lambda: numpy_loop(small), 1)
    baseline = f"NumPy loop {50_000 / loop:,.0f} files/s"
    yield Result("50,000 files of 4 KB", f"{50_000 / two:,.0f} files/s", baseline, "25,000 files/s", two <= 2)
    yield Result("the same, two workers against one", f"{one / two:.2f} times", "", "never slower", one >= two)
    took = seconds(synthetic(scratch / "nan", iterations=50, files=1000, fill=float("nan")))
    yield Result("the same, all NaN", f"{50_000 / took:,.0f} files/s", "", "half the rate above", took <= 2 * two)
    steps = synthetic(scratch / "steps", iterations=10_000, files=5)

    def step_rate() -> float:
        return 10_000 / min(run_process([*COMMAND, "check", steps])[0] for _ in range(5))

    rate, baseline = step_rate(), of_release(lambda: f"{step_rate():,.0f}")
    work = "10,000 iterations of 5 files, whole command"
    yield Result(work, f"{rate:,.0f} a second", baseline, "5,000", rate >= 5000)
    if python := peer("TORCH"):
        root = Recording(python, scratch / "real").whole(scratch / "capture", 5000)
        with finished.check(str(root), config.load()) as report:
            rows = report.status.checked.tensors
        rate = rows / seconds(root, 2, workers=1)
        work = "a capture of 300 weights and 5,000 steps, one core"
        yield Result(work, f"{rate:,.0f} rows/s", "", "1,000,000 rows/s", rate >= 1e6)
    for name in ("small", "nan", "steps"):
        shutil.rmtree(scratch / name)

    if transformer(real := scratch / "transformer", 4):
        size = sum(path.stat().st_size for path in real.rglob("*.npy")) / 1e9
        took, loop = seconds(real), best_seconds(lambda: numpy_loop(real), 2)
        ours, baseline = f"{size / took:.1f} GB/s, {loop / took:.1f} times", f"NumPy loop {size / loop:.2f} GB/s"
        yield Result(f"real transformer dump, {size:.1f} GB", ours, baseline, "10 times", loop >= 10 * took)
        shutil.rmtree(real)

    usual = synthetic(scratch / "usual", **USUAL)
    base = seconds(usual)
    for what, key in [
        ("tensor size", "elements"),
        ("files per iteration", "files"),
        ("iterations",) * 2,
        ("ranks",) * 2,
    ]:
        large = synthetic(scratch / "large", **USUAL | {key: USUAL[key] * 10})
        ratio, (_, peak) = seconds(large, 2) / base, run_process([*COMMAND, "check", large])
        ours = f"{ratio:.1f} times the time, {peak:.0f} MB"
        yield Result(
            f"ten times the {what}",
            ours,
            f"20 of 1,000 files: {base:.2f} s",
            "12 times, 300 MB",
            ratio <= 12 and peak <= 300,
        )
        shutil.rmtree(large)
    ten, hundred = (seconds(usual, watchpoint=watchpoints(count)) for count in (10, 100))
    yield Result(
        "ten times the watchpoints",
        f"{hundred / ten:.1f} times the time",
        f"10: {ten:.2f} s",
        "12 times",
        hundred <= 12 * ten,
    )
