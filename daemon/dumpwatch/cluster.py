"""Checking on a Dask cluster, whose workers take whole ranks or else measure files."""

import contextlib
import logging
import os
import socket
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np

from dumpwatch import __version__, table
from dumpwatch.errors import ConfigError
from dumpwatch.model import Layout
from dumpwatch.tensorfiles import measure
from dumpwatch.tensorfiles.jobs import Answer, Job, Measured

CONNECT_SECONDS = 10
IDLE_SECONDS = 60
"""How long the cluster may be without any worker."""
TASKS_PER_THREAD = 2


T = TypeVar("T")
R = TypeVar("R")


class Dask:
    """Every method raises ConfigError."""

    def __init__(self, client: Any, address: str) -> None:
        self._client, self._address = client, address

    def size(self) -> int:
        try:
            self._client.wait_for_workers(1, timeout=IDLE_SECONDS)
        except TimeoutError as error:
            problem = f"the Dask cluster at {self._address} has no worker; start one with `dask worker`"
            raise ConfigError(problem) from error
        return max(1, sum(self._client.nthreads().values()))

    def map(self, work: Callable[[T], R], tasks: Sequence[T]) -> list[R]:
        import distributed

        try:
            futures = self._client.map(work, tasks, pure=False)
            while True:
                with contextlib.suppress(TimeoutError):
                    distributed.wait(futures, timeout=CONNECT_SECONDS)  # type: ignore[no-untyped-call]
                    return list(self._client.gather(futures))
                self.size()  # Dask gives a dead worker's tasks to another, if there is one
        except (distributed.KilledWorker, distributed.CancelledError, OSError) as error:
            raise ConfigError(f"the Dask cluster at {self._address} failed: {error}; see its logs") from error

    def measure(self, job: Job) -> Measured:
        edges = np.linspace(0, len(job.files), self.size() * TASKS_PER_THREAD + 1, dtype=int)
        return _merge(job, self.map(_measure, [_part(job, *span) for span in pairwise(np.unique(edges).tolist())]))


@contextlib.contextmanager
def connect(address: str, folder: str) -> Iterator[Dask]:
    """Raises ConfigError."""
    try:
        import distributed
    except ImportError as error:
        raise ConfigError("--scheduler needs Dask; install dumpwatch with the extra `cluster`") from error
    logging.getLogger("distributed").setLevel(logging.ERROR)
    try:
        client: Any = distributed.Client(address, timeout=CONNECT_SECONDS)  # type: ignore[no-untyped-call]
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"no Dask scheduler answers at {address}; check the address, such as tcp://HOST:8786"
        ) from error

    with client:
        cluster = Dask(client, address)
        cluster.size()
        _vet_workers(client, os.path.abspath(folder))
        yield cluster


def _vet_workers(client: Any, root: str) -> None:
    """Each needs this version of dumpwatch, and the dump under the same path."""

    def version() -> str | None:  # nested, so that it is sent whole to a worker that cannot import us
        from importlib import import_module, util

        return import_module("dumpwatch").__version__ if util.find_spec("dumpwatch") else None

    for worker, found in client.run(version, on_error="ignore").items():
        if found != __version__:
            raise ConfigError(
                f"the Dask worker {worker} needs dumpwatch {__version__} and has {found}; install it there"
            )
    if os.path.isdir(root):
        for worker, visible in client.run(os.access, root, os.R_OK | os.X_OK, on_error="ignore").items():
            if not visible:
                raise _blind(worker, root)


def _blind(worker: str, path: str) -> ConfigError:
    return ConfigError(f"the Dask worker {worker} cannot see {path}; mount the run there under the same path")


def _measure(job: Job) -> tuple[str, Measured]:
    return f"on {socket.gethostname()}", measure.measure(job)


def _part(job: Job, start: int, stop: int) -> Job:
    asks = {index - start: ask for index, ask in job.asks.items() if start <= index < stop}
    return Job(job.files[start:stop], job.rows[start:stop], job.finished[start:stop], asks)


def _merge(job: Job, results: list[tuple[str, Measured]]) -> Measured:
    layouts = table.Interned[Layout]()
    answers: dict[int, Answer] = {}
    parts, problems, start = [], {}, 0
    for worker, measured in results:
        for index, problem in measured.problems.items():
            # A file that only this machine can read says that the worker's view is wrong, not the dump.
            if not measure.measure(_part(job, start + index, start + index + 1)).problems:
                raise _blind(worker, job.files[start + index])
            problems[start + index] = problem
        answers |= {start + index: answer for index, answer in measured.answers.items()}
        parts.append(table.join([measured.rows]))
        parts[-1]["layout"] = table.renumber(measured.rows["layout"], measured.layouts, layouts)
        start += len(measured.rows)
    return Measured(table.join(parts), layouts.values, problems, answers)
