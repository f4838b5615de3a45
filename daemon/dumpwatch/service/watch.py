"""The tasks of one run. Each has a thread of its own, so that a read that hangs holds up no other run."""

import logging
import sqlite3
import threading
import time
from collections.abc import Callable
from pathlib import Path
from urllib.parse import quote

import anyio
import anyio.to_thread
from msgspec.structs import replace

from dumpwatch.config import Config, Run
from dumpwatch.engine import Engine, whereabouts
from dumpwatch.engine.overview import RunView
from dumpwatch.errors import printable
from dumpwatch.evidence.disk import Keeper
from dumpwatch.model import DiskStatus, Incident, RunStatus
from dumpwatch.service.announcer import Announcer
from dumpwatch.service.events import Events
from dumpwatch.store import Database, StateLostError
from dumpwatch.throughput import Pace, Sampler

log = logging.getLogger(__name__)

REST_SECONDS = 0.02
"""Between polls: at least this, so that events in a burst share one."""
WRITING_SECONDS = (0.05, 0.15)
"""While the job writes. Within these bounds, the pause is `PAUSE_FACTOR` times the CPU time of the last poll."""
PAUSE_FACTOR = 20
IDLE_SECONDS = 0.5
QUIET_SECONDS = 1.0
"""After so much silence, file events take over from the quick timer. While a job writes they only cost time."""
ACTIVE_SECONDS = 10.0
"""The same, if events are down."""
HANG_SECONDS = 10.0
HINT_SECONDS = 10.0
MAX_WATCHED = 2000


class Watch:
    def __init__(
        self,
        run: Run,
        config: Config,
        database: Database,
        state: Path,
        turn: threading.Lock,
        on_critical: Callable[[Incident, bool], None],
    ) -> None:
        """`turn` is shared with any earlier watch of this run, whose last poll may not have ended.

        `on_critical` hears of each critical incident, and again once it is known to be fresh.
        """
        self.run, self.config = run, config
        self.scope = anyio.CancelScope()
        self._database = database
        self._turn = turn
        self._on_critical = on_critical
        self._output = (
            state / "pipeline" / (quote(run.name, safe="").replace("..", "%2E%2E")[:200].lstrip(".") or "run")
        )
        self._engine: Engine | None = None
        self._keeper: Keeper | None = None
        self._sampler: Sampler | None = None
        self._status = RunStatus(name=run.name, path=printable(run.path))
        self._events = Events(lambda: self._woken.set())
        self._woken = anyio.Event()
        self._polling_thread: int | None = None
        """The CPU clock of the thread that is inside a poll."""
        self._hung = self._hurried = False
        self._hint: str | None = None
        self._hint_at = 0.0
        self._hint_is_for_empty = True
        self._announcer = Announcer()
        self._reported: set[tuple[int, bool]] = set()

    @property
    def started(self) -> bool:
        return self._engine is not None or self._status.problem is not None or self._hung

    def view(self) -> RunView:
        engine, status = self._engine, self._status
        if self._hung:
            problem = f"reading {status.path} has hung for over {HANG_SECONDS:.0f} s; check its disk or file server"
            status = replace(status, problem=problem, verdict=status.verdict.replace("healthy", "unchecked"))
        return RunView(
            status=status,
            root=self.run.path,
            store=engine.store if engine else None,
            graphs=engine.graphs if engine else None,
            sampler=self._sampler,
            disk=self._keeper.status if self._keeper else DiskStatus(),
            event_errors=self._events.errors,
        )

    def reconfigure(self, run: Run, config: Config) -> None:
        self.run, self.config = run, config
        self._woken.set()

    def flush(self) -> None:
        if self._sampler:
            self._sampler.sample(time.monotonic())
            self._sampler.flush()

    async def serve(self, ready: anyio.Event) -> None:
        with self.scope:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._events.serve)
                tasks.start_soon(self._sample)
                tasks.start_soon(self._notice_hangs, ready)
                await self._check()

    async def _check(self) -> None:
        limiter = anyio.CapacityLimiter(1)
        while True:
            self._woken = anyio.Event()
            patience, folders, critical = await anyio.to_thread.run_sync(
                self._poll, abandon_on_cancel=True, limiter=limiter
            )
            self._polling_thread, self._hung = None, False
            self._events.follow(folders)
            for incident, fresh in critical:
                self._on_critical(incident, fresh)
            if patience:
                await anyio.sleep(REST_SECONDS)
                with anyio.move_on_after(patience - REST_SECONDS):
                    await self._woken.wait()

    async def _notice_hangs(self, ready: anyio.Event) -> None:
        """A poll may be slow for good reasons. It hangs if its thread gets no work done at all."""
        await ready.wait()
        worked, since = 0.0, time.monotonic()
        while True:
            await anyio.sleep(HANG_SECONDS / 5)
            before, worked = worked, time.clock_gettime(self._polling_thread) if self._polling_thread else 0.0
            if not worked or worked != before:
                since = time.monotonic()
            elif not self._hung and time.monotonic() - since >= HANG_SECONDS:
                self._hung = True
                log.error("%s: %s", self.run.name, self.view().status.problem)

    def _poll(self) -> tuple[float, frozenset[str], list[tuple[Incident, bool]]]:
        """Returns how long the next poll may wait, the folders to watch, and critical incidents not yet reported."""
        self._polling_thread = time.pthread_getcpuclockid(threading.get_ident())
        began = time.thread_time()
        with self._turn:
            try:
                engine, keeper = self._current()
                more = engine.poll()
                keeper.tend(time.monotonic())
            except (StateLostError, OSError, sqlite3.OperationalError, MemoryError) as error:
                # Nothing of the failed poll was stored, so a new engine neither skips nor recounts.
                self._engine = None
                self._publish(replace(self._status, verdict="unchecked", problem=f"starting over after: {error}"))
                return 1.0, frozenset(), []
        scanner = engine.scanner
        self._publish(engine.status if engine.behind else self._with_hint(engine))
        critical = [
            (each, not engine.behind and engine.is_fresh(each))
            for each in engine.status.incidents
            if each.severity == "critical"
        ]
        critical = [(each, fresh) for each, fresh in critical if (each.id, fresh) not in self._reported]
        self._reported.update((each.id, fresh) for each, fresh in critical)
        silence = time.monotonic() - max(scanner.found_at.values(), default=-ACTIVE_SECONDS)
        watchable = silence >= QUIET_SECONDS and not scanner.problem and len(scanner.hot) <= MAX_WATCHED
        hot = scanner.hot.values() if watchable else ()
        folders = frozenset(folder.path for folder in hot if folder.seen and printable(folder.path) == folder.path)
        if engine.behind or keeper.busy:
            return 0, folders, critical
        blind = not (watchable and self._events.working) and (silence < ACTIVE_SECONDS or scanner.problem)
        if not (more or blind or scanner.expecting):
            return IDLE_SECONDS, folders, critical
        least, most = WRITING_SECONDS
        pause = most if scanner.problem else min(max(least, PAUSE_FACTOR * (time.thread_time() - began)), most)
        # A step that has just begun is judged by the next poll, so that one comes at once, but only every other time.
        self._hurried = more and not self._hurried
        return 0 if self._hurried else pause, folders, critical

    def _current(self) -> tuple[Engine, Keeper]:
        run, config, engine = self.run, self.config, self._engine
        if engine is None or self._keeper is None or engine.run.own_ranks != run.own_ranks:
            engine = Engine(run, config, self._database)
            self._keeper, self._engine = Keeper(engine), engine
            self._announcer = Announcer(engine.status.incidents)
            self._reported.clear()
        elif engine.run != run or engine.config is not config:
            engine.reconfigure(run, config)
        return engine, self._keeper

    def _with_hint(self, engine: Engine) -> RunStatus:
        """Say why a folder that exists has nothing to check, or only loose files above a run."""
        status = engine.status
        if status.problem or not engine.only_loose_files:
            return status
        empty = not (status.checked.tensors or status.unreadable_now or status.backlog)
        if time.monotonic() >= self._hint_at or empty != self._hint_is_for_empty:
            self._hint_at, self._hint_is_for_empty = time.monotonic() + HINT_SECONDS, empty
            path, hot = self.run.path, engine.scanner.hot
            inside = whereabouts.enclosing(path) if empty else None
            near = [inside[0]] if inside else whereabouts.runs_near(path)
            if not empty:
                self._hint = whereabouts.explain_loose(path, near)
            elif near or (len(hot) == 1 and hot[()].children):
                self._hint = whereabouts.explain_empty(path, near)
            else:
                self._hint = "waiting for the first tensor"
        verdict = status.verdict.replace("healthy", "unchecked") if self._hint else status.verdict
        return replace(status, problem=self._hint, verdict=verdict)

    def _publish(self, status: RunStatus) -> None:
        self._status = status
        self._announcer.tell(status)

    async def _sample(self) -> None:
        limiter = anyio.CapacityLimiter(1)
        sampling = None
        pace = Pace(None)
        while True:
            run, settings = self.run, self.config.pipeline
            if sampling != (settings, run.own_ranks) or self._sampler is None:
                sampling = (settings, run.own_ranks)
                self._sampler = await anyio.to_thread.run_sync(
                    Sampler, run.path, self._output, *sampling, abandon_on_cancel=True, limiter=limiter
                )
            pace.stall_after_seconds = run.stall_after_seconds or settings.stall_after_seconds
            began = time.monotonic()
            await anyio.to_thread.run_sync(self._sampler.sample, began, abandon_on_cancel=True, limiter=limiter)
            if (engine := self._engine) and not self._hung:
                progress = {each.rank: (each.execution, each.iteration, each.tensors) for each in self._status.ranks}
                engine.outside = pace.update(
                    time.monotonic(), progress, len(engine.scanner.backlog), self._sampler.status
                )
            await anyio.sleep(max(REST_SECONDS / 2, began + settings.sample_seconds - time.monotonic()))
