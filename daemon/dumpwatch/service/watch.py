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
from dumpwatch.errors import printable
from dumpwatch.model import DiskStatus, Incident, RunStatus
from dumpwatch.pipeline import PipelineStatus, Sampler
from dumpwatch.pruning.pruner import Pruner
from dumpwatch.runs import RunView
from dumpwatch.runs.live import LiveRun
from dumpwatch.service.announcer import Announcer
from dumpwatch.service.events import Events
from dumpwatch.store import Database, StateLostError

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


class Watch:
    """Keeps one run checked: polls it, wakes for file events, samples its pipeline, and notices when it hangs."""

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
        self._live: LiveRun | None = None
        self._pruner: Pruner | None = None
        self._sampler: Sampler | None = None
        self._status = RunStatus(name=run.name, path=printable(run.path))
        self._events = Events(lambda: self._woken.set())
        self._woken = anyio.Event()
        self._polling_thread: int | None = None
        """The CPU clock of the thread that is inside a poll."""
        self._hung = self._hurried = False
        self._sampled: PipelineStatus | None = None
        """The latest sample of the pipeline, until a poll has taken it."""
        self._announcer = Announcer()
        self._reported: set[tuple[int, bool]] = set()

    @property
    def started(self) -> bool:
        return self._live is not None or self._status.problem is not None or self._hung

    def view(self) -> RunView:
        live, sampler, status = self._live, self._sampler, self._status
        if self._hung:
            problem = f"reading {status.path} has hung for over {HANG_SECONDS:.0f} s; check its disk or file server"
            status = replace(status, problem=problem, verdict=status.verdict.replace("healthy", "unchecked"))
        return RunView(
            status=status,
            root=self.run.path,
            reader=live.reader if live else None,
            pipeline=sampler.status if sampler else None,
            rings=sampler.rings if sampler else list,
            disk=self._pruner.status if self._pruner else DiskStatus(),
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
                live, pruner = self._current()
                sampled, self._sampled = self._sampled, None
                if sampled:
                    live.follow_pace(sampled)
                more = live.poll()
                activity = live.activity()
                pruner.tend(activity, time.monotonic())
            except (StateLostError, OSError, sqlite3.OperationalError, MemoryError) as error:
                # Nothing of the failed poll was stored, so a new engine neither skips nor recounts.
                self._live = None
                problem = f"starting over after: {error}"
                self._publish(replace(self._status, verdict="unchecked", problem=problem, awaited=False))
                return 1.0, frozenset(), []
        self._publish(live.status)
        silence = time.monotonic() - max(activity.found_at.values(), default=-ACTIVE_SECONDS)
        folders = live.hot_folders() if silence >= QUIET_SECONDS and activity.reachable else None
        blind = (folders is None or not self._events.working) and (silence < ACTIVE_SECONDS or not activity.reachable)
        if live.behind or pruner.busy:
            pause = 0.0
        elif more or blind or live.expecting:
            pause = self._short_pause(more, activity.reachable, time.thread_time() - began)
        else:
            pause = IDLE_SECONDS
        return pause, folders or frozenset(), self._unreported(live)

    def _short_pause(self, more: bool, reachable: bool, cpu_seconds: float) -> float:
        # A step that has just begun is judged by the next poll, so that one comes at once, but only every other time.
        self._hurried = more and not self._hurried
        least, most = WRITING_SECONDS
        return 0 if self._hurried else min(max(least, PAUSE_FACTOR * cpu_seconds), most) if reachable else most

    def _unreported(self, live: LiveRun) -> list[tuple[Incident, bool]]:
        critical = [each for each in live.status.incidents if each.severity == "critical"]
        news = [(each, not live.behind and live.is_fresh(each)) for each in critical]
        news = [(each, fresh) for each, fresh in news if (each.id, fresh) not in self._reported]
        self._reported.update((each.id, fresh) for each, fresh in news)
        return news

    def _current(self) -> tuple[LiveRun, Pruner]:
        run, config, live = self.run, self.config, self._live
        before = live.activity() if live else None
        if not (live and before and self._pruner) or before.run.own_ranks != run.own_ranks:
            live = LiveRun(run, config, self._database)
            self._pruner, self._live = Pruner(live.reader, live.activity()), live
            self._announcer = Announcer(live.status.incidents)
            self._reported.clear()
        elif before.run != run or before.config is not config:
            live.reconfigure(run, config)
        return live, self._pruner

    def _publish(self, status: RunStatus) -> None:
        self._status = status
        self._announcer.tell(status)

    async def _sample(self) -> None:
        limiter = anyio.CapacityLimiter(1)
        sampling = None
        while True:
            run, settings = self.run, self.config.pipeline
            if sampling != (settings, run.own_ranks) or self._sampler is None:
                sampling = (settings, run.own_ranks)
                self._sampler = await anyio.to_thread.run_sync(
                    Sampler, run.path, self._output, *sampling, abandon_on_cancel=True, limiter=limiter
                )
            began = time.monotonic()
            await anyio.to_thread.run_sync(self._sampler.sample, began, abandon_on_cancel=True, limiter=limiter)
            self._sampled = self._sampler.status
            await anyio.sleep(max(REST_SECONDS / 2, began + settings.sample_seconds - time.monotonic()))
