"""What the benchmarks share. Each is a module with `run(scratch: Path) -> Iterator[Result]`."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from tests.support.kit import COMMAND

SHARED = Path(__file__).parent.parent.parent / "shared"


class Result(NamedTuple):
    work: str
    ours: str
    baseline: str = ""
    target: str = ""
    met: bool | None = None
    """None where there is no target, or the peer is absent."""


def best_seconds(work: Callable[[], object], repeats: int = 5) -> float:
    """The least wall time of several runs."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def run_process(command: Sequence[object]) -> tuple[float, float]:
    """Wall seconds and peak megabytes of a command.

    A small launcher stands between, because a child's peak starts at the size of the process that forked it.
    """
    launcher = (
        "import resource, subprocess, sys, time; start = time.perf_counter();"
        "subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL);"
        "print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1000)"
    )
    seconds, megabytes = subprocess.check_output([sys.executable, "-S", "-c", launcher, *map(str, command)]).split()
    return float(seconds), float(megabytes)


def peer(name: str) -> str | None:
    """The Python of a peer's environment: `MS20`, `MS210`, `TORCH` or `RELEASED`, from `DUMPWATCH_{name}_PYTHON`."""
    return os.environ.get(f"DUMPWATCH_{name}_PYTHON")


def of_release(measure: Callable[[], str]) -> str:
    """A baseline: what the same measurement gives where commands and daemons are those of the last release."""
    if not (python := peer("RELEASED")):
        return ""
    own, COMMAND[:1] = COMMAND[:], [python, "-I"]  # no PYTHONPATH may lead it to this checkout
    try:
        version = subprocess.check_output([*COMMAND, "--version"], text=True).split()[-1]
        return f"{version}: {measure()}"
    finally:
        COMMAND[:] = own
