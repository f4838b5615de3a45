"""The statistics kernels, beside the bare read rate and a plain NumPy loop."""

import ctypes
import mmap
import os
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from benchmarks.harness import COMMAND, Result, run_process
from dumpwatch import table
from dumpwatch.stats import compiled
from dumpwatch.stats.records import READ_BYTES
from dumpwatch.stats.workspace import Workspace, sweep_kernel
from dumpwatch.tensorfiles.jobs import Ask, Job
from dumpwatch.tensorfiles.measure import measure

FILE_BYTES = 8 << 20
OTHER_TYPES = ("float64", "int64", "int32", "int16", "int8", "bool")


def tensor(kind: str) -> np.ndarray:
    """8 MiB of elements. bfloat16 comes as its bits."""
    dtype, _, content = kind.partition(" ")
    stored = np.dtype("uint16" if dtype == "bfloat16" else dtype)
    values = np.random.default_rng(0).standard_normal(FILE_BYTES // stored.itemsize, np.float32)
    if content == "half NaN":
        values[::2] = np.nan
    if dtype == "bfloat16":
        return (values.view(np.uint32) >> 16).astype(stored)
    return values > 0 if dtype == "bool" else (values * 20).astype(stored)


def write(folder: Path, values: np.ndarray, files: int, repeats: int = 1, bfloat16: bool = False) -> list[str]:
    """Replace the folder's content with files that hold the values so many times."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    header = {
        "descr": "<E2" if bfloat16 else values.dtype.str,
        "fortran_order": False,
        "shape": (repeats * values.size,),
    }
    paths = [str(folder / f"{number}.npy") for number in range(files)]
    for path in paths:
        with open(path, "wb") as file:
            np.lib.format.write_array_header_1_0(file, header)
            file.writelines([values.data] * repeats)
    os.sync()  # writing back would compete for the cores
    return paths


def ours(paths: list[str], workers: int = 1, asks: dict[int, Ask] | None = None) -> Callable[[], None]:
    job = Job(paths, table.blank(len(paths)), np.ones(len(paths), np.bool_), asks or {})

    def work() -> None:
        assert not measure(job, workers).problems

    return work


def bare_read(paths: list[str]) -> Callable[[], None]:
    buffers = [mmap.mmap(-1, 256 << 10)]

    def work() -> None:
        for path in paths:
            descriptor, offset = os.open(path, os.O_RDONLY), 0
            while (got := os.preadv(descriptor, buffers, offset)) == len(buffers[0]):
                offset += got
            os.close(descriptor)

    return work


def bare_reduction(paths: list[str], kind: str) -> Callable[[], None]:
    """The statistics of as many bytes as the files hold, from a buffer that is already in the processor's cache."""
    space, values = Workspace(), tensor(kind)
    space.buffer[:READ_BYTES] = values.view(np.uint8)[:READ_BYTES]
    scan, run = space.scan(), compiled.kernel("reading", "scan_file").run
    scan.sweep, scan.width, scan.stop = sweep_kernel(kind).address, values.itemsize, READ_BYTES // values.itemsize

    def work(space: Workspace = space) -> None:  # the kernel knows the workspace only by its addresses
        for _ in range(len(paths) * FILE_BYTES // READ_BYTES):
            run(ctypes.addressof(scan))

    return work


def plain_numpy(paths: list[str]) -> Callable[[], None]:
    def work() -> None:
        for path in paths:
            x = np.load(path)
            counts = [np.count_nonzero(mask) for mask in (np.isnan(x), np.isposinf(x), np.isneginf(x))]
            if any(counts):
                x = x[np.isfinite(x)]
            counts += [np.count_nonzero(mask) for mask in (x == 0, x < 0, x > 0)]
            x.min(), x.max(), x.mean(dtype=float), abs(x).mean(dtype=float), x.std(dtype=float), np.linalg.norm(x)

    return work


def race(*works: Callable[[], None], rounds: int = 5, before: Callable[[], None] = lambda: None) -> list[float]:
    """The least seconds of each, taking turns, so that a change in the machine's speed touches all alike."""
    best = [float("inf")] * len(works)
    for _ in range(rounds):
        for index, work in enumerate(works):
            before()
            start = time.perf_counter()
            work()
            best[index] = min(best[index], time.perf_counter() - start)
    return best


def rate(paths: list[str], seconds: float) -> float:
    return sum(map(os.path.getsize, paths)) / seconds / 1e9


def beside_reading(work: str, paths: list[str], seconds: list[float], target: float) -> Result:
    share = seconds[1] / seconds[0]
    ours, bare = (f"{rate(paths, each):.1f} GB/s" for each in seconds[:2])
    return Result(work, f"{ours} ({share:.0%})", f"bare os.preadv: {bare}", f"{target:.0%}", share >= target)


def limit(kind: str, paths: list[str], seconds: list[float]) -> Result:
    """One core copies a block and then reduces it, so it needs at least the sum of the two times."""
    _, reading, reducing = seconds
    allowed = f"after bare os.preadv it allows {reading / (reading + reducing):.0%}"
    return Result(
        f"the limit for {kind}: the reduction alone, in the cache", f"{rate(paths, reducing):.1f} GB/s", allowed
    )


def two_workers(work: str, paths: list[str], target: float) -> Result:
    two, one = race(ours(paths, 2), ours(paths))
    baseline = f"one worker: {rate(paths, one):.1f} GB/s"
    return Result(f"two workers, {work}", f"{one / two:.2f} times", baseline, f"{target} times", one / two >= target)


def evict(paths: list[str]) -> None:
    for path in paths:
        with open(path) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def float32_rows(folder: Path) -> Iterator[Result]:
    paths = write(folder, tensor("float32"), 64)
    seconds = race(ours(paths), bare_read(paths), bare_reduction(paths, "float32"), rounds=9)
    yield beside_reading("512 MB of float32, all statistics, one core", paths, seconds, 0.8)
    (slow,) = race(plain_numpy(paths), rounds=2)
    times = slow / seconds[0]
    yield Result("the same", f"{times:.0f} times", f"NumPy loop: {rate(paths, slow):.2f} GB/s", "8 times", times >= 8)
    asks = {index: Ask(((-1, 1),), (paths[index - 32], 0), ((1e-5, 1e-8),)) for index in range(64)}
    (asked,) = race(ours(paths, asks=asks))
    yield Result("the same with a range and a comparison with the previous file", f"{rate(paths, asked):.1f} GB/s")
    yield limit("float32", paths, seconds)
    yield two_workers("64 files of 8 MB", paths, 1.7)
    cold = race(ours(paths), bare_read(paths), rounds=3, before=lambda: evict(paths))
    yield beside_reading("512 MB of float32, cold cache", paths, cold, 0.9)

    float32_rate = rate(paths, seconds[0])
    for kind in (*OTHER_TYPES, "float32 half NaN", "float16 half NaN"):
        paths = write(folder, tensor(kind), 32)
        speed = rate(paths, race(ours(paths))[0])
        share, baseline = speed / float32_rate, f"float32: {float32_rate:.1f} GB/s"
        yield Result(f"256 MB of {kind}", f"{speed:.1f} GB/s ({share:.0%})", baseline, "50%", share >= 0.5)


def run(scratch: Path) -> Iterator[Result]:
    folder = scratch / "kernels"
    yield from float32_rows(folder)
    for kind in ("float16", "bfloat16"):
        paths = write(folder, tensor(kind), 64, bfloat16=kind == "bfloat16")
        seconds = race(ours(paths), bare_read(paths), bare_reduction(paths, kind), rounds=9)
        yield beside_reading(f"512 MB of {kind}, one core", paths, seconds, 0.6)
        yield limit(kind, paths, seconds)

    paths = write(folder, tensor("float32")[:1000], 20_000)
    fast, bare, slow = race(ours(paths), bare_read(paths), plain_numpy(paths[:2000]), rounds=3)
    baseline = f"bare os.preadv: {20_000 / bare:,.0f}; NumPy loop: {2000 / slow:,.0f}"
    yield Result("files of 4 KB, measuring alone", f"{20_000 / fast:,.0f} files/s", baseline)
    yield two_workers("files of 4 KB", paths, 1.0)

    paths = write(folder, tensor("float32"), 1, repeats=512)
    yield two_workers("one file of 4 GB", paths, 1.7)
    _, megabytes = run_process([*COMMAND, "stats", paths[0]])
    yield Result("peak memory of `stats` on one 4 GB tensor", f"{megabytes:.0f} MB", "", "300 MB", megabytes <= 300)

    command = ["env", f"NUMBA_CACHE_DIR={folder / 'cache'}", *COMMAND, "stats", *write(folder, np.ones(4, "f4"), 1)]
    for state in ("compiled first", "cached"):
        seconds, megabytes = run_process(command)
        yield Result(f"`stats` on a tiny file, kernels {state}", f"{seconds:.2f} s, {megabytes:.0f} MB")
    shutil.rmtree(folder)
