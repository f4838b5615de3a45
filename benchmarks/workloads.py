"""Dumps and daemons for the benchmarks of whole commands."""

import os
import subprocess
from pathlib import Path

import numpy as np

from benchmarks.harness import SHARED, peer
from tests.support.kit import Daemon, Dump, npy, until

__all__ = ["Daemon", "Dump", "cpu_seconds", "memory_megabytes", "numpy_loop", "synthetic", "transformer", "until"]


def synthetic(root: Path, *, iterations: int, files: int, elements: int = 1024, ranks: int = 1, fill=None) -> Path:
    values = np.random.default_rng(5).normal(size=elements).astype(np.float32)
    data = npy(values if fill is None else np.full_like(values, fill))
    time = 1_700_000_000_000_000
    for iteration in range(iterations):
        for rank in range(ranks):
            folder = root / f"rank_{rank}/Net/0/{iteration}"
            folder.mkdir(parents=True)
            for number in range(files):
                time += 70
                name = f"MatMul.Default_net_layer{number // 8}-Dense_MatMul-op{number % 8}.0.0.{time}.output.0"
                with open(f"{folder}/{name}.DefaultFormat.Float32.npy", "wb") as file:
                    file.write(data)
    os.sync()
    return root


def transformer(root: Path, iterations: int) -> float | None:
    """Train with real MindSpore. Gives the job's CPU seconds, or None without the peer."""
    if not (python := peer("MS210")) or not SHARED.exists():
        return None
    command = [python, "-B", SHARED / "producers/train_transformer.py", "--dump", root, "--iterations", str(iterations)]
    job = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, cwd=root.parent)
    usage = os.wait4(job.pid, 0)[2]
    return usage.ru_utime + usage.ru_stime


def numpy_loop(root: Path) -> None:
    """What people do by hand: load each file, then one NumPy call per statistic."""
    for path in root.rglob("*.npy"):
        x = np.load(path)
        x = x.astype(np.uint8) if x.dtype == bool else x
        with np.errstate(all="ignore"):
            _ = np.isnan(x).sum(), np.isposinf(x).sum(), np.isneginf(x).sum(), (x == 0).sum(), (x < 0).sum()
            _ = (x > 0).sum(), x.min(), x.max(), x.mean(), np.abs(x).mean(), x.std(), np.linalg.norm(x.ravel())


def cpu_seconds(daemon: Daemon) -> float:
    fields = Path(f"/proc/{daemon.process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def memory_megabytes(daemon: Daemon, field: str = "VmRSS") -> float:
    return int(Path(f"/proc/{daemon.process.pid}/status").read_text().partition(field + ":")[2].split()[0]) / 1000
