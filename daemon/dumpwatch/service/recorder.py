"""Decides when the daemon writes a snapshot."""

import logging
import threading
import time
from collections.abc import Callable
from pathlib import Path

import anyio
import anyio.to_thread
from msgspec import Struct
from msgspec.structs import replace

from dumpwatch.config import Config
from dumpwatch.model import Incident, RecorderStatus, RunStatus
from dumpwatch.runs import Overview, RunView
from dumpwatch.snapshots.writer import Order, Writer
from dumpwatch.store import Database

log = logging.getLogger(__name__)

TICK_SECONDS = 0.1
STOCK_SECONDS = 2.0
QUIET_SECONDS = 1.0
WHOLE_SECONDS = 15.0
"""An incident's snapshot waits until its step is over, or its rank is quiet, but no longer than this."""
WITHDRAWN_SECONDS = 600.0
RETRY_SECONDS = 2.0
MAX_RETRY_SECONDS = 60.0
HANG_SECONDS = 60.0
FINISH_SECONDS = 3.0


class _Waiting(Struct):
    incident: Incident
    since: float
    is_new: bool | None = None
    """Whether it has no snapshot yet; None until the database has been asked."""


class FlightRecorder:
    def __init__(self, state: Path, config: Config, database: Database, overview: Callable[[], Overview]) -> None:
        self._writer = Writer(state, config, database, self._overview)
        self._config = config
        self._watched = overview
        self._departed: dict[str, RunView] = {}
        """By name: the last view of runs that are watched no more, while a snapshot of theirs is owed."""
        self._signalled = False
        self._stale = True
        self._waiting: dict[tuple[str, int], _Waiting] = {}
        self._incident_at = self._retry_at = float("-inf")
        self._retry_seconds = RETRY_SECONDS
        self._tasks: list[str] = []
        self._woken: anyio.Event | None = None
        self._turn = threading.Lock()
        self._busy_since: float | None = None

    @property
    def status(self) -> RecorderStatus:
        status, since = self._writer.status, self._busy_since
        if not self._writer.settings.enabled:
            return replace(status, enabled=False, snapshots=())
        if since is not None and time.monotonic() - since > HANG_SECONDS:
            return replace(
                status, problem=f"the snapshot folder has hung for over {HANG_SECONDS:.0f} s; check its disk"
            )
        return status

    def request(self, trigger: str, incident: Incident | None = None) -> None:
        """Never blocks. Signals coalesce, and the last always gets a snapshot that is begun after it."""
        if incident:
            self._waiting.setdefault((incident.run, incident.id), _Waiting(incident, time.monotonic()))
        elif self._writer.settings.enabled:
            self._signalled = True
        else:
            log.warning("no snapshot for the %s: the recorder is disabled by rdr.enable or MS_RDR_ENABLE", trigger)
        self._wake()

    def see_off(self, view: RunView) -> None:
        """A run is watched no more, as when its folder was removed. What is stored of it can still be recorded."""
        if self._writer.settings.enabled:
            for incident in view.status.incidents:
                if incident.needs_snapshot:
                    self.request("incident", incident)
            self._departed = self._owed(self._departed | {view.status.name: view})

    def reconfigure(self, config: Config) -> None:
        self._writer.configure(config)
        self._config, self._stale, self._retry_at = config, True, float("-inf")
        self._wake()

    async def serve(self) -> None:
        limiter = anyio.CapacityLimiter(1)

        async def call(work: Callable[[], None]) -> None:
            self._tasks = sorted(task.name or "" for task in anyio.get_running_tasks())
            await anyio.to_thread.run_sync(self._in_turn, work, abandon_on_cancel=True, limiter=limiter)

        while True:
            self._woken = anyio.Event()
            if not self._writer.settings.enabled:
                await self._woken.wait()
            elif self._stale:
                self._stale = False
                await call(self._writer.take_stock)
            elif not self._signalled and not self._waiting:
                self._departed = {}
                with anyio.move_on_after(STOCK_SECONDS):
                    await self._woken.wait()
                await call(self._writer.notice_changes)
            else:
                if any(each.is_new is None for each in self._waiting.copy().values()):
                    await call(self._drop_recorded)
                if self._incidents_are_due():
                    await call(self._write_incidents)
                if self._signalled and self._is_loaded():
                    await call(self._write_signal)
                await anyio.sleep(TICK_SECONDS)

    def finish(self, crash: Exception | None) -> None:
        """Write what is still owed, and the snapshot of the crash or the stop. Call it on a thread, after `serve`."""
        writer, deadline = self._writer, time.monotonic() + FINISH_SECONDS
        if not writer.settings.enabled:
            return
        writer.hurry()
        if not self._turn.acquire(timeout=FINISH_SECONDS):
            log.warning("stopping in the middle of a snapshot, which is lost")
            return
        try:
            if crash:
                writer.write(Order("crash", tasks=self._tasks, crash=crash))
            self._drop_recorded()
            if self._waiting and time.monotonic() < deadline:
                self._write_incidents()
            if self._signalled and time.monotonic() < deadline:
                self._write_signal()
            if not crash and writer.settings.mode == 2:
                writer.write(Order("stop", tasks=self._tasks))
        finally:
            self._turn.release()

    def _owed(self, views: dict[str, RunView]) -> dict[str, RunView]:
        waiting = {run for run, _ in self._waiting.copy()}
        return {name: view for name, view in views.items() if name in waiting}

    def _overview(self) -> Overview:
        """A folder that has come back speaks for itself, once its state is loaded."""
        overview = self._watched()
        loaded = {view.status.name for view in overview.runs if view.reader}
        departed = {name: view for name, view in self._owed(self._departed).items() if name not in loaded}
        watched = (view for view in overview.runs if view.status.name not in departed)
        return replace(overview, runs=(*watched, *departed.values()))

    def _wake(self) -> None:
        if self._woken:
            self._woken.set()

    def _in_turn(self, work: Callable[[], None]) -> None:
        """A cancelled `serve` leaves its thread running, and `finish` must wait for it."""
        with self._turn:
            self._busy_since = time.monotonic()
            try:
                work()
            finally:
                self._busy_since = None

    def _is_loaded(self) -> bool:
        """A signal that comes while the daemon starts waits for the state, or its snapshot would be empty."""
        overview = self._overview()
        return overview.ready or all(view.reader for view in overview.runs)

    def _drop_recorded(self) -> None:
        for key, waiting in self._waiting.copy().items():
            if waiting.is_new is None:
                waiting.is_new = not self._writer.is_recorded(waiting.incident)
            if not waiting.is_new:
                del self._waiting[key]

    def _current(self) -> dict[tuple[str, int], tuple[Incident, RunStatus]]:
        """The waiting incidents as they stand now. One may have been lowered or withdrawn, and may yet return."""
        waiting = self._waiting.copy()
        statuses = [view.status for view in self._overview().runs]
        found = {(each.run, each.id): (each, status) for status in statuses for each in status.incidents}
        owed = {key for key in waiting if key in found and found[key][0].needs_snapshot}
        for key in waiting.keys() - owed:
            is_open = key in found and found[key][0].state == "open"
            if not is_open and time.monotonic() - waiting[key].since > WITHDRAWN_SECONDS:
                del self._waiting[key]
        return {key: found[key] for key, each in waiting.items() if key in owed and each.is_new}

    def _incidents_are_due(self) -> bool:
        now = time.monotonic()
        if now < max(self._incident_at + self._config.rdr.min_interval_seconds, self._retry_at):
            return False
        current = self._current()
        overdue = any(now - self._waiting[key].since >= WHOLE_SECONDS for key in current)
        return overdue or (bool(current) and all(_is_whole(*each) for each in current.values()))

    def _write_incidents(self) -> None:
        current = self._current()
        if not current:
            return
        if self._writer.write(Order("incident", [incident for incident, _ in current.values()], self._tasks)):
            self._incident_at, self._retry_seconds = time.monotonic(), RETRY_SECONDS
            for key in current:
                del self._waiting[key]
        else:
            self._retry_at = time.monotonic() + self._retry_seconds
            self._retry_seconds = min(2 * self._retry_seconds, MAX_RETRY_SECONDS)

    def _write_signal(self) -> None:
        self._signalled = False  # before anything is read, so that a later signal gets a snapshot of its own
        self._writer.write(Order("signal", tasks=self._tasks))


def _is_whole(incident: Incident, status: RunStatus) -> bool:
    """Whether every rank is past the incident's step or quiet. A rank that lags may yet turn out to be the origin."""
    return all(
        (rank.execution, rank.iteration) > (incident.execution, incident.iteration)
        or (time.time() - rank.updated_at >= QUIET_SECONDS and not status.backlog)
        for rank in status.ranks
    )
