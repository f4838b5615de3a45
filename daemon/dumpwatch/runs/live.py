"""A run that a job may still be writing. One thread at a time drives it."""

import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from msgspec import Struct
from msgspec.structs import replace

from dumpwatch.clock import Clock
from dumpwatch.config import Config, Run
from dumpwatch.engine import Engine
from dumpwatch.model import RunStatus
from dumpwatch.runs import find_run
from dumpwatch.runs.reader import RunReader, StepHeader
from dumpwatch.sources.paths import Parts
from dumpwatch.store import Database

HINT_SHARE = 0.001
"""Of a core. Looking around lists the run's folder, which may be huge."""
HINT_SECONDS = 10.0
MAX_WATCHED = 2000
"""Folders for which file events are asked."""


class RankProgress(Protocol):
    @property
    def heads(self) -> Sequence[StepHeader]:
        """The steps that the history holds, oldest first."""

    @property
    def latest(self) -> StepHeader:
        """The one that was written last."""

    @property
    def steps(self) -> int:
        """How many it has taken in all."""

    @property
    def needed_files(self) -> list[str]:
        """Those that a change condition will compare the next values with."""


class Activity(Struct, frozen=True, kw_only=True):
    """How far the checking has come, until the next poll."""

    run: Run
    config: Config
    status: RunStatus
    scanned: bool
    """Whether a scan has ended, and no other is under way."""
    reachable: bool
    """Whether the run's own folder could be listed."""
    queued: int
    """Records that wait to be examined."""
    found_at: Mapping[int, float]
    """By rank: when a record was last found, by the waiting clock."""
    ranks: Mapping[int, RankProgress]
    has_backlog: Callable[[int], bool]
    """Of a rank."""
    is_busy: Callable[[Parts], bool]
    """Of a folder: whether anything in it is left to do."""


class LiveRun:
    """The engine's face towards the daemon: it can be polled and reconfigured, and otherwise only read."""

    def __init__(self, run: Run, config: Config, database: Database, clock: Clock | None = None) -> None:
        self._engine = engine = Engine(run, config, database, clock=clock)
        self.reader = RunReader(run.path, engine.store, engine.graphs)
        self.status = engine.status
        self.reconfigure = engine.reconfigure
        self.follow_pace = engine.follow_pace
        self.is_fresh = engine.is_fresh
        self._hint: tuple[str, bool] | None = None
        self._hint_at = 0.0
        self._hint_extent = (True, False)

    def poll(self) -> bool:
        """Check a batch and publish a new `status`. True if more can be done at once. Raises StateLostError."""
        more = self._engine.poll()
        self.status = self._engine.status if self._engine.lagging else self._with_hint(self._engine.status)
        return more

    @property
    def behind(self) -> bool:
        return self._engine.behind

    @property
    def expecting(self) -> bool:
        """Whether another poll is due soon, even if no file event comes."""
        return self._engine.scanner.expecting

    def activity(self) -> Activity:
        engine, scanner = self._engine, self._engine.scanner
        return Activity(
            run=engine.run,
            config=engine.config,
            status=engine.status,
            scanned=bool(scanner.scans) and not scanner.scanning,
            reachable=not scanner.problem,
            queued=scanner.queued,
            found_at=scanner.found_at,
            ranks=engine.ranks,
            has_backlog=scanner.has_queued,
            is_busy=lambda parts: parts in scanner.hot and scanner.hot[parts].busy,
        )

    def hot_folders(self) -> frozenset[str]:
        """Those in which a file event is worth a poll. Ranks write together, so some can stand for all."""
        hot = (folder.path for folder in self._engine.scanner.hot.values() if folder.seen)
        return frozenset(itertools.islice(hot, MAX_WATCHED))

    def _with_hint(self, status: RunStatus) -> RunStatus:
        """Say why a folder that exists has nothing to check, only loose files above a run, or only a part of a step."""
        if status.problem:
            return status
        empty, now = not status.checked.tensors, self._engine.clock.now()
        extent = empty, empty and bool(status.unreadable_now or status.backlog)
        if now >= self._hint_at or extent != self._hint_extent:
            began = time.thread_time()
            self._hint, self._hint_extent = self._look_around(*extent), extent
            self._hint_at = now + max(HINT_SECONDS, (time.thread_time() - began) / HINT_SHARE)
        if not self._hint:
            return status
        problem, awaited = self._hint
        return replace(status, problem=problem, awaited=awaited, verdict=status.verdict.replace("healthy", "unchecked"))

    def _look_around(self, empty: bool, has_files: bool) -> tuple[str, bool] | None:
        """What is amiss, and whether that may only be that the job has yet to write."""
        path, hot = self.reader.root, self._engine.scanner.hot
        inside = find_run.enclosing(path) if empty else None
        near = (
            [inside[0]]
            if inside
            else find_run.runs_near(path, self._engine.has_logs)
            if self._engine.only_loose_files
            else []
        )
        if not empty:
            problem = find_run.explain_loose(path, near, self._engine.has_logs) or find_run.blind_spot(path, empty)
            return (problem, False) if problem else None
        if near or (not has_files and len(hot) == 1 and hot[()].branches.has_entries):
            return find_run.explain_empty(path, near), False
        waiting = "; ".join(filter(None, ["waiting for the first tensor", find_run.blind_spot(path, empty)]))
        return None if has_files else (waiting, True)
