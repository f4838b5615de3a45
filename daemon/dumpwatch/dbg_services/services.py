"""The entry point of MindSpore's offline debugger, on dumpwatch's engine."""

import os
import threading
from collections.abc import Iterable
from typing import Any

from msgspec import Struct

from dumpwatch import __version__
from dumpwatch.dbg_services import reads
from dumpwatch.dbg_services.checks import Check, Watchpoint
from dumpwatch.dbg_services.measuring import Measuring
from dumpwatch.dbg_services.tree import Entry, Tree
from dumpwatch.dbg_services.values import (
    Parameter,
    TensorBaseData,
    TensorData,
    TensorInfo,
    TensorStatData,
    WatchpointHit,
    check_items,
    check_iteration,
    check_number,
    check_type,
)
from dumpwatch.tensorfiles.measure import warm_up

MAX_WORKERS = 16
WORKER_MIB = 4
"""What one worker's buffers take."""


def get_version() -> str:
    """The version of dumpwatch."""
    return __version__


class _Session(Struct, frozen=True):
    """The arguments of `initialize`, replaced whole so that a call in another thread sees one set."""

    tree: Tree
    is_sync_mode: bool
    workers: int


class DbgServices:
    """Checks and reads the tensors of one dump. Any thread may call any method.

    A wrong type raises TypeError, a value out of range ValueError, and a call before `initialize` RuntimeError.
    A folder of the dump that exists but cannot be listed raises OSError.
    """

    def __init__(self, dump_file_path: str) -> None:
        check_type("dump_file_path", dump_file_path, str)
        if not (os.path.isdir(dump_file_path) and os.access(dump_file_path, os.R_OK)):
            raise ValueError(f"{dump_file_path!r} is no readable folder; give the one that holds rank_0")
        self.dump_file_path = dump_file_path
        self.version = get_version()
        self._root = os.path.join(os.getcwd(), dump_file_path)
        self._current: _Session | None = None
        self._lock = threading.Lock()
        self._watchpoints: dict[int, Watchpoint] = {}
        self._running: list[Measuring] = []

    @property
    def initialized(self) -> bool:
        return self._current is not None

    def _session(self) -> _Session:
        if self._current is None:
            raise RuntimeError("call initialize(net_name) before any other method of DbgServices")
        return self._current

    def initialize(self, net_name: str, is_sync_mode: bool = True, max_mem_usage: int = 0) -> int:
        """Choose the network. `max_mem_usage` bounds the read buffers, in MiB; tensors of any size are streamed."""
        check_type("net_name", net_name, str)
        check_type("is_sync_mode", is_sync_mode, bool)
        affordable = max_mem_usage // WORKER_MIB if check_number("max_mem_usage", max_mem_usage) else MAX_WORKERS
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        warm_up()
        self._current = _Session(Tree(self._root, net_name), is_sync_mode, max(1, min(cores, affordable, MAX_WORKERS)))
        return 0

    def add_watchpoint(
        self,
        watchpoint_id: int,
        watch_condition: int,
        check_node_list: dict[str, dict[str, Any]],
        parameter_list: Iterable[Parameter],
    ) -> int:
        """Add a watchpoint, or replace the one with this id. The arguments are copied and left as they are."""
        self._session()
        watchpoint = Watchpoint(watchpoint_id, watch_condition, check_node_list, parameter_list)
        with self._lock:
            self._watchpoints[watchpoint.id] = watchpoint
        return 0

    def remove_watchpoint(self, watchpoint_id: int) -> int:
        """Remove a watchpoint, if there is one with this id."""
        self._session()
        with self._lock:
            self._watchpoints.pop(check_number("watchpoint_id", watchpoint_id), None)
        return 0

    def check_watchpoints(self, iteration: int, error_on_no_value: bool = False) -> list[WatchpointHit]:
        """An entry per watchpoint and tensor that hits or has an error code, in the order the files were written."""
        session = self._session()
        check_type("error_on_no_value", error_on_no_value, bool)
        check = Check(session.tree, check_iteration(iteration), session.is_sync_mode, error_on_no_value)
        measuring = Measuring(session.workers)
        with self._lock:
            watchpoints = list(self._watchpoints.values())
            self._running.append(measuring)
        try:
            return check.run(watchpoints, measuring)
        finally:
            with self._lock:
                self._running.remove(measuring)

    def check_watchpoint_progress(self) -> float:
        """The percentage of its tensors that the oldest running check has read; -1.0 while none runs."""
        self._session()
        with self._lock:
            return self._running[0].percent if self._running else -1.0

    def read_tensors(self, info: Iterable[TensorInfo]) -> list[TensorData]:
        """The elements of each tensor. `TensorData.to_numpy` gives them as an array."""
        return reads.read_data(self._find(info), self._session().workers)

    def read_tensor_base(self, info: Iterable[TensorInfo]) -> list[TensorBaseData]:
        """The size, type and shape of each tensor, from its header alone."""
        return reads.read_base(self._find(info))

    def read_tensor_stats(self, info: Iterable[TensorInfo]) -> list[TensorStatData]:
        """The statistics of each tensor."""
        return reads.read_statistics(self._find(info), Measuring(self._session().workers))

    def _find(self, info: Iterable[TensorInfo]) -> list[Entry | None]:
        return reads.find(self._session().tree, check_items("info", info, TensorInfo))
