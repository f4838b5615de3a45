"""A snapshot of a large job, and a history query over a long one, both through the running daemon."""

import os
import signal
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.harness import Result, best_seconds
from benchmarks.workloads import Daemon, cpu_seconds, npy, until

RANKS, TENSORS, STEPS = 8, 5000, 8
ITERATIONS, LONG_TENSORS = 10_000, 32
HEADER = (
    "Op Type,Op Name,Task ID,Stream ID,Timestamp,IO,Slot,Data Size,Data Type,Shape,Max Value,Min Value,L2Norm Value"
)


def run(scratch: Path) -> Iterator[Result]:
    yield snapshot(scratch)
    yield history(scratch)


def records(iteration: int, count: int) -> Iterator[tuple[str, int, str]]:
    """Each operator has an input and an output."""
    for number in range(count):
        moment = 1_700_000_000_000_000 + (iteration * count + number) * 70
        yield (
            f"Default_net_layer{number // 16}-Dense_MatMul-op{number // 2 % 8}",
            moment,
            ("input", "output")[number % 2],
        )


def write_statistics(folder: Path, iteration: int, count: int) -> None:
    """A line gives the daemon the same row as a file does, and is far quicker to make."""
    folder.mkdir(parents=True)
    lines = [
        f'MatMul,{node},0,0,{moment},{io},0,16,float32,"[4]",{1 + iteration % 7 / 9:.5f},-1.5,3.25,'
        for node, moment, io in records(iteration, count)
    ]
    (folder / "statistic.csv").write_text("\n".join([HEADER, *lines, ""]))


def wait_until_idle(daemon: Daemon) -> None:
    """After catching up, the daemon still has its folders to settle."""

    def is_idle() -> bool:
        before = cpu_seconds(daemon)
        time.sleep(1)
        return cpu_seconds(daemon) - before < 0.05

    until(is_idle, 120)


def snapshot(scratch: Path) -> Result:
    root, state = scratch / "wide", scratch / "wide-state"
    good, bad = npy([1.0, -1.5, 0, 1]), npy(np.full(4, np.nan, np.float32))
    for rank in range(RANKS):
        for iteration in range(STEPS - 1):
            write_statistics(root / f"rank_{rank}/Net/0/{iteration}", iteration, TENSORS)
        (folder := root / f"rank_{rank}/Net/0/{STEPS - 1}").mkdir()
        for number, (node, moment, io) in enumerate(records(STEPS - 1, TENSORS)):
            name = f"MatMul.{node}.0.0.{moment}.{io}.0.DefaultFormat.Float32.npy"
            (folder / name).write_bytes(bad if number > 0.9 * TENSORS else good)
        (folder / f"Parameter.fc_weight.0.0.{moment + 1}.output.0.DefaultFormat.Float32.npy").write_bytes(bad)
    os.sync()
    with Daemon(state, root) as daemon:
        until(lambda: daemon.run()["checked"]["tensors"] == RANKS * (TENSORS * STEPS + 1), 300)
        daemon.logged(r"wrote a snapshot \(incident\)")
        wait_until_idle(daemon)

        def signalled() -> None:
            before = daemon.log.count("wrote a snapshot (signal)")
            daemon.process.send_signal(signal.SIGUSR1)
            until(lambda: daemon.log.count("wrote a snapshot (signal)") > before)

        seconds = best_seconds(signalled, 3)
    size = sum(path.stat().st_size for path in max((state / "snapshots").iterdir()).rglob("*.*"))
    data, start = bytes(size), time.perf_counter()
    with open(scratch / "baseline", "wb") as file:
        file.write(data)
        os.fsync(file.fileno())
    baseline = f"{time.perf_counter() - start:.2f} s to write and sync {size / 1e6:.0f} MB"
    work = f"SIGUSR1 to a whole snapshot: {RANKS} ranks, {TENSORS:,} tensors each, {STEPS} iterations"
    return Result(work, f"{seconds:.2f} s", baseline, "1 s", seconds <= 1)


def history(scratch: Path) -> Result:
    root = scratch / "long"
    for iteration in range(ITERATIONS):
        write_statistics(root / f"rank_0/Net/0/{iteration}", iteration, LONG_TENSORS)
    with Daemon(scratch / "long-state", root) as daemon:
        until(lambda: daemon.run()["checked"]["tensors"] == ITERATIONS * LONG_TENSORS, 300)
        wait_until_idle(daemon)
        query = {"node": "Default_net_layer1-Dense_MatMul-op3", "io": "output"}
        (series,) = daemon.get("/api/v1/history", params=query).json()["runs"][0]["series"]
        assert series["iteration"] == list(range(ITERATIONS))
        seconds = best_seconds(lambda: daemon.get("/api/v1/history", params=query), 10)
    work = f"`/api/v1/history`: one tensor over {ITERATIONS:,} iterations"
    return Result(work, f"{seconds * 1000:.0f} ms", "", "100 ms", seconds <= 0.1)
