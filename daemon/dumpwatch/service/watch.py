"""The tasks of one run. Their work is done on the threads of the crew."""

import logging
import sqlite3
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from urllib.parse import quote

import anyio
from msgspec.structs import replace

from dumpwatch.config import Config, Run
from dumpwatch.errors import printable
from dumpwatch.model import DiskStatus, Incident, RunStatus
from dumpwatch.pipeline import PipelineStatus, Sampler
from dumpwatch.pruning.pruner import Pruner
from dumpwatch.runs import RunReader, RunView
from dumpwatch.runs.live import Activity, LiveRun
from dumpwatch.service.announcer import Announcer
from dumpwatch.service.crew import Crew
from dumpwatch.service.events import Subscription
from dumpwatch.service.setbacks import Setback
from dumpwatch.stats import compiled
from dumpwatch.store import Database, StateLostError

log = logging.getLogger(__name__)

REST_SECONDS = 0.02
"""Between polls: at least this, so that events in a burst share one."""
WRITING_SECONDS = (0.08, 0.4)
"""While the job writes. Within these bounds, the pause is `PAUSE_FACTOR` times the CPU time of recent polls."""
ABSENT_SECONDS = 0.15
"""While the run's folder is not there."""
PAUSE_FACTOR = 20
IDLE_SECONDS = 0.5
QUIET_SECONDS = 1.0
"""After so much silence, file events take over from the quick timer. While a job writes they only cost time."""
ACTIVE_SECONDS = 10.0
"""The same, if events are down. From then on the run rests, and the crew says how often it is looked at."""
HANG_SECONDS = 10.0
PRUNING_PROOF_SECONDS = 60.0

_Polled = tuple[float, list[tuple[Incident, bool]]]
"""How long the next poll may wait, and critical incidents not yet reported."""


class Watch:
    """Keeps one run checked: polls it, wakes for file events, samples its pipeline, and notices when it hangs."""

    def __init__(
        self,
        run: Run,
        config: Config,
        database: Database,
        state: Path,
        crew: Crew,
        turn: threading.Lock,
        on_critical: Callable[[Incident, bool], None],
    ) -> None:
        """`turn` is shared with any earlier watch of this run, whose last poll may not have ended.

        `on_critical` hears of each incident that needs a snapshot, and again once it is critical and known to be fresh.
        """
        self.run, self.config = run, config
        self.scope = anyio.CancelScope()
        self._database = database
        self._crew = crew
        self._turn = turn
        self._on_critical = on_critical
        self._output = (
            state / "pipeline" / (quote(run.name, safe="").replace("..", "%2E%2E")[:200].lstrip(".") or "run")
        )
        self._live: LiveRun | None = None
        self._reader: RunReader | None = None
        self._pruner: Pruner | None = None
        self._checking = Setback(run.name, "checking")
        self._pruning = Setback(run.name, "measuring and pruning the run")
        self._sampling = Setback(run.name, "sampling the data pipeline")
        self._sampler: Sampler | None = None
        self._status = RunStatus(name=run.name, path=printable(run.path))
        self._events = Subscription(crew.events, lambda: self._woken.set())
        self._resting = False
        self._woken = anyio.Event()
        self._polling_thread: int | None = None
        """The CPU clock of the thread that is inside a poll."""
        self._worked = (0.0, 0.0)
        """What that clock last showed, and since when."""
        self._cpu_seconds = 0.0
        """Of the last poll."""
        self._pause = 0.0
        self._hung = self._hurried = False
        self._sampled: PipelineStatus | None = None
        """The latest sample of the pipeline, until a poll has taken it."""
        self._announcer = Announcer()
        self._reported: set[tuple[int, bool]] = set()

    @property
    def started(self) -> bool:
        return self._reader is not None or self.view().status.problem is not None

    def view(self) -> RunView:
        pruner, sampler, status = self._pruner, self._sampler, self._status
        problem = self._checking.problem or self._sampling.problem
        if self._hung:
            problem = f"reading {status.path} has hung for over {HANG_SECONDS:.0f} s; check its disk or file server"
        disk = pruner.status if pruner else DiskStatus()
        return RunView(
            status=_unchecked(status, problem) if problem else status,
            root=self.run.path,
            reader=self._reader,
            pipeline=sampler.status if sampler else None,
            rings=sampler.rings if sampler else list,
            disk=replace(disk, problem=self._pruning.problem or disk.problem),
            event_errors=self._events.errors,
        )

    def reconfigure(self, run: Run, config: Config) -> None:
        self.run, self.config = run, config
        self._woken.set()

    def flush(self) -> None:
        if self._sampler:
            self._sampler.sample(time.monotonic())
            self._sampler.flush()

    async def serve(self) -> None:
        try:
            with self.scope:
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(self._sample)
                    await self._check()
        finally:
            self._events.follow(frozenset())
            self._crew.dismiss(self)
            self._crew.dismiss(self._sampling)

    async def _check(self) -> None:
        while True:
            self._woken = anyio.Event()
            self._events.prepare()
            patience, critical = await self._crew.run(self._poll)
            self._polling_thread, self._hung = None, False
            if self._resting:
                patience = self._crew.rest(self, self._cpu_seconds)
            for incident, fresh in critical:
                self._on_critical(incident, fresh)
            if patience:
                earliest = anyio.current_time() + REST_SECONDS
                with anyio.move_on_after(patience):
                    await self._woken.wait()
                    await anyio.sleep_until(earliest)

    def notice_hang(self) -> None:
        """A poll may be slow for good reasons. It hangs if its thread does no work, and waits for no compiler."""
        now, (before, since) = time.monotonic(), self._worked
        worked = time.clock_gettime(self._polling_thread) if self._polling_thread else 0.0
        if not worked or worked != before or compiled.compiling.is_set():
            self._worked = worked, now
        elif not self._hung and now - since >= HANG_SECONDS:
            self._hung = True
            log.error("%s: %s", self.run.name, self.view().status.problem)

    def _poll(self) -> _Polled:
        self._polling_thread = time.pthread_getcpuclockid(threading.get_ident())
        self._resting = False
        if waiting := self._checking.seconds_left:
            return waiting, []
        with self._turn:
            try:
                return self._check_a_batch()
            except (StateLostError, OSError, sqlite3.OperationalError, MemoryError) as error:
                self._publish(_unchecked(self._status, f"starting over after: {error}"))
            except Exception as error:
                self._checking.note(error)
        # Nothing of the failed poll was stored, so a new engine neither skips nor recounts.
        self._live = None
        return 1.0, []

    def _check_a_batch(self) -> _Polled:
        began = time.thread_time()
        live = self._current()
        sampled, self._sampled = self._sampled, None
        if sampled:
            live.follow_pace(sampled)
        more = live.poll()
        activity = live.activity()
        pruning = self._prune(live, activity)
        if not live.behind:  # the last step is judged only once it has settled
            self._checking.worked(proof_seconds=2 * self.config.settle_seconds)
        self._publish(live.status)
        silence = time.monotonic() - max(activity.found_at.values(), default=-ACTIVE_SECONDS)
        is_quiet = silence >= QUIET_SECONDS and activity.reachable and not self.scope.cancel_called
        unwatched = self._events.follow(live.hot_folders() if is_quiet else frozenset())
        blind = unwatched or not activity.reachable or (silence < ACTIVE_SECONDS and not self._events.working)
        self._cpu_seconds = time.thread_time() - began
        if live.behind or pruning:
            pause = 0.0
        elif more or blind or live.expecting:
            pause = self._short_pause(more, activity.reachable, self._cpu_seconds)
        else:
            pause = IDLE_SECONDS
            self._resting = silence >= ACTIVE_SECONDS and not self._has_live_pipeline
        return pause, self._unreported(live)

    @property
    def _has_live_pipeline(self) -> bool:
        return bool(self._sampler and any(rank.live for rank in self._sampler.status.ranks))

    def _short_pause(self, more: bool, reachable: bool, cpu_seconds: float) -> float:
        # A step that has just begun is judged by the next poll, so that one comes at once, but only every other time.
        self._hurried = more and not self._hurried
        least, most = WRITING_SECONDS
        self._pause += (min(PAUSE_FACTOR * cpu_seconds, 1.5 * most) - self._pause) / 8  # one costly poll delays little
        return 0 if self._hurried else min(max(least, self._pause), most) if reachable else ABSENT_SECONDS

    def _unreported(self, live: LiveRun) -> list[tuple[Incident, bool]]:
        grave = [each for each in live.status.incidents if each.needs_snapshot]
        news = [(each, each.severity == "critical" and not live.behind and live.is_fresh(each)) for each in grave]
        news = [(each, fresh) for each, fresh in news if (each.id, fresh) not in self._reported]
        self._reported.update((each.id, fresh) for each, fresh in news)
        return news

    def _current(self) -> LiveRun:
        run, config, live = self.run, self.config, self._live
        before = live.activity() if live else None
        if not (live and before) or before.run.own_ranks != run.own_ranks:
            live = LiveRun(run, config, self._database)
            self._live, self._pruner = live, None
            if not self._reader:  # the stored incidents show even if no poll ever succeeds
                self._status, self._announcer = live.status, Announcer(live.status.incidents)
            self._reader = live.reader
            self._reported.clear()
        elif before.run != run or before.config is not config:
            live.reconfigure(run, config)
        return live

    def _prune(self, live: LiveRun, activity: Activity) -> bool:
        """True if there is more to do at once. Checking goes on whatever becomes of this."""
        if self._pruning.seconds_left:
            return False
        try:
            self._pruner = self._pruner or Pruner(live.reader, activity)
            self._pruner.tend(activity, time.monotonic())
        except (StateLostError, sqlite3.OperationalError):
            raise
        except Exception as error:
            self._pruning.note(error)
            self._pruner = None
            return False
        self._pruning.worked(proof_seconds=PRUNING_PROOF_SECONDS)
        return self._pruner.busy

    def _publish(self, status: RunStatus) -> None:
        self._status = status
        self._announcer.tell(status)

    async def _sample(self) -> None:
        made_for = None
        while True:
            run, settings, began = self.run, self.config.pipeline, time.monotonic()
            try:
                if made_for != (settings, run.own_ranks) or self._sampler is None:
                    made_for = (settings, run.own_ranks)
                    self._sampler = await self._crew.run(partial(Sampler, run.path, self._output, *made_for))
                await self._crew.run(partial(self._sampler.sample, time.monotonic()))
            except Exception as error:
                self._sampling.note(error)
                self._sampler = None
            else:
                self._sampled = self._sampler.status
                self._sampling.worked(proof_seconds=2 * settings.sample_seconds)
            rest = self._crew.rest(self._sampling, 0) if self._resting and not self._has_live_pipeline else 0
            due = began + max(settings.sample_seconds, rest if rest > IDLE_SECONDS else 0) - time.monotonic()
            await anyio.sleep(max(REST_SECONDS / 2, due, self._sampling.seconds_left))


def _unchecked(status: RunStatus, problem: str) -> RunStatus:
    """An open incident still decides the verdict."""
    return replace(status, problem=problem, awaited=False, verdict=status.verdict.replace("healthy", "unchecked"))
