"""`dumpwatch.dbg_services` beside MindSpore 2.0.0's engine, on the same files from the page cache.

Each figure is the wall time of the first call on a fresh engine in a fresh process, with all cores. Imports,
`initialize` and `add_watchpoint` are outside it for both. The two engines must give the same answers.
"""

import io
import json
import math
import os
import shutil
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import Result, best_seconds, peer, run_process
from benchmarks.kernels import bare_read

CLIENT = Path(__file__).with_name("dbg_services_client.py")
LARGE_FILES, LARGE_BYTES = 64, 8 << 20
SMALL_FILES, MANY_FILES, SMALL_BYTES = 3000, 100_000, 4096
LINEAR = 1.2 ** math.log10(MANY_FILES / SMALL_FILES)
"""The growth in time per file that is allowed if ten times the input may take twelve times as long."""

Run = dict[str, Any]


def write_dump(root: Path, files: int, size: int, dtype: str, iterations: tuple[int, ...] = (1,)) -> Path:
    """Nearly every tensor hits `too_large`. Values barely change, so `not_changed` has to compare them all."""
    (orders := root / "rank_0" / "execution_order").mkdir(parents=True)
    (orders / "ms_global_execution_order_graph_0.csv").write_text("0\n1\n")
    values = np.random.default_rng(0).standard_normal(size // np.dtype(dtype).itemsize)
    for iteration in iterations:
        (folder := root / "rank_0" / "Net" / "0" / str(iteration)).mkdir(parents=True)
        np.save(content := io.BytesIO(), (values * (1 + 1e-6 * iteration)).astype(dtype))
        for number in range(files):
            time = 1_700_000_000_000_000 + iteration * files + number
            name = f"Conv2D.Conv2D-op{number}.0.0.{time}.output.0.DefaultFormat.npy"
            (folder / name).write_bytes(content.getbuffer())
    return root


def _call(python: str, module: str, root: Path, files: int, work: str) -> Run:
    result = root / "result.json"
    result.unlink(missing_ok=True)
    _, megabytes = run_process([python, "-I", CLIENT, module, root, files, work, result])
    if not result.exists():
        raise RuntimeError(f"{module} failed at {work} under {python}")
    return json.loads(result.read_text()) | {"megabytes": megabytes}


def ours(root: Path, files: int, work: str, repeats: int = 3) -> Run:
    runs = [_call(sys.executable, "dumpwatch.dbg_services", root, files, work) for _ in range(repeats)]
    return min(runs, key=lambda run: run["seconds"])


def both(root: Path, files: int, work: str) -> tuple[Run, Run | None]:
    """The original runs once, because it takes seconds."""
    mine, python = ours(root, files, work), peer("MS20")
    original = _call(python, "mindspore.offline_debug.dbg_services", root, files, work) if python else None
    if not mine["answer"] or (original and original["answer"] != mine["answer"]):
        raise RuntimeError(f"the engines disagree at {work} on {root.name}")
    return mine, original


def _faster(work: str, runs: tuple[Run, Run | None], times: int) -> Result:
    mine, original = runs
    shown, target = f"{mine['seconds'] * 1000:.0f} ms", f"{times} times faster"
    if not original:
        return Result(work, shown, target=target)
    ratio = original["seconds"] / mine["seconds"]
    baseline = f"MindSpore 2.0: {original['seconds']:.2f} s"
    return Result(work, f"{shown}, {ratio:.1f} times faster", baseline, target, ratio >= times)


def _limit(root: Path, original: Run | None) -> Result:
    """No engine that reads the files is quicker than copying their bytes on all cores."""
    paths, cores = [str(path) for path in root.glob("rank_0/Net/0/1/*.npy")], len(os.sched_getaffinity(0))
    shares = [bare_read(paths[core::cores]) for core in range(cores)]
    with ThreadPoolExecutor(cores) as threads:
        seconds = best_seconds(lambda: list(threads.map(lambda read: read(), shares)))
    allowed = f"it allows {original['seconds'] / seconds:.0f} times" if original else ""
    return Result("the limit: bare os.preadv of those files on all cores", f"{seconds * 1000:.0f} ms", allowed)


def _smaller(work: str, runs: tuple[Run, Run | None]) -> Result:
    mine, original = runs
    shown, target = f"{mine['megabytes']:.0f} MB", "at most a fifth"
    if not original:
        return Result(work, shown, target=target)
    share = mine["megabytes"] / original["megabytes"]
    return Result(work, f"{shown}, {share:.0%}", f"MindSpore 2.0: {original['megabytes']:.0f} MB", target, share <= 0.2)


def run(scratch: Path) -> Iterator[Result]:
    values = "`check_watchpoints`, conditions 13, 15 and 17"
    root = write_dump(scratch / "float32", LARGE_FILES, LARGE_BYTES, "float32", (0, 1))
    yield _faster(f"{values}, 512 MB of float32", plain := both(root, LARGE_FILES, "values"), 100)
    yield _limit(root, plain[1])
    changes = both(root, LARGE_FILES, "changes")
    yield _faster("`check_watchpoints`, conditions 18, 20 and 21, 512 MB of float32", changes, 25)
    for work, times in (("read_tensor_stats", 25), ("read_tensors", 2)):
        yield _faster(f"`{work}`, 512 MB of float32", both(root, LARGE_FILES, work), times)
    yield _smaller("peak memory of the process, conditions 13, 15 and 17", plain)
    yield _smaller("peak memory of the process, conditions 18, 20 and 21", changes)
    yield Result("`initialize`, which loads the cached kernels", f"{plain[0]['initialize']:.2f} s")
    shutil.rmtree(root)

    root = write_dump(scratch / "float16", LARGE_FILES, LARGE_BYTES, "float16")
    yield _faster(f"{values}, 512 MB of float16", both(root, LARGE_FILES, "values"), 40)
    shutil.rmtree(root)

    root = write_dump(scratch / "small", SMALL_FILES, SMALL_BYTES, "float32")
    yield _faster(f"{values}, 3,000 files of 4 KB", small := both(root, SMALL_FILES, "values"), 100)
    shutil.rmtree(root)

    root = write_dump(scratch / "many", MANY_FILES, SMALL_BYTES, "float32")
    many = ours(root, MANY_FILES, "values", repeats=2)["seconds"] / MANY_FILES * 1e6
    few = small[0]["seconds"] / SMALL_FILES * 1e6
    yield Result(
        f"{values}, 100,000 files of 4 KB",
        f"{many:.1f} µs a file",
        f"3,000 files: {few:.1f} µs a file",
        f"linear: at most {LINEAR:.2f} times as long a file",
        many <= LINEAR * few,
    )
    shutil.rmtree(root)
