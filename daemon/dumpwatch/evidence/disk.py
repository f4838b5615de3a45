"""What a run's dump takes of its disk, and the pruning that `[run.prune]` asks for."""

import errno
import logging
import os
import time
from collections import Counter
from collections.abc import Generator

from msgspec.structs import replace

from dumpwatch.config import Prune
from dumpwatch.engine import Engine
from dumpwatch.engine.scanner import parts_of
from dumpwatch.errors import printable
from dumpwatch.evidence import removal, retention
from dumpwatch.evidence.census import Census, Holding
from dumpwatch.model import DiskStatus
from dumpwatch.settings import size_bytes

log = logging.getLogger(__name__)

SLICE_SECONDS = 0.05
BEHIND_SLICE_SECONDS = 0.2
"""While the engine is behind, deleting gets as much time as checking, or the dump would outgrow it."""
EAGER_SECONDS = 10.0
RETRY_SECONDS = 30.0
MAX_FAILURES = 3
LOG_SECONDS = 300.0

_UNDELETABLE = "impossible to delete"


class Keeper:
    def __init__(self, engine: Engine) -> None:
        self.status = DiskStatus()
        self._engine = engine
        self._census = Census(engine)
        self.shredder = removal.Shredder(engine.run.path)
        self._retention: retention.Retention | None = None
        self._prune: Prune | None = None
        self._work: Generator[None, None, None] | None = None
        self._now = self._changed_at = self._ended_at = self._logged_at = float("-inf")
        self._signs: tuple[int, int] | None = None
        self._cost = 0.0
        self._level: int | None = None
        self._failure: str | None = None
        self._over_since: float | None = None

    @property
    def busy(self) -> bool:
        """Whether pruning is under way, so that `tend` should be called again at once."""
        return self._work is not None and self._prune is not None

    def tend(self, now: float) -> None:
        """Do a slice of what is due. Call it on the engine's thread, between polls."""
        engine, self._now = self._engine, now
        self._retention = self._retention or retention.Retention(engine, now)
        self._retention.observe(now)
        if (signs := (engine.status.checked.tensors, engine.status.unreadable_now)) != self._signs:
            self._signs, self._changed_at = signs, now
        if engine.run.prune != self._prune:
            self._prune, self._census, self._work, self._level = engine.run.prune, Census(engine), None, None
            self._changed_at, self._ended_at, self._logged_at = now, float("-inf"), float("-inf")
        if engine.scanner.scanning or not engine.scanner.scans:
            return
        eager = now - self._changed_at < engine.scanner.settle_seconds + EAGER_SECONDS
        if self._work is None:
            if now < self._ended_at + self._rest_seconds(eager):
                return
            self._work = self._round(self._retention, eager)
        deadline = time.monotonic() + (BEHIND_SLICE_SECONDS if len(engine.scanner.backlog) else SLICE_SECONDS)
        for _ in self._work:
            if time.monotonic() >= deadline:
                return
        self._work, self._ended_at = None, now

    def _rest_seconds(self, eager: bool) -> float:
        """A census reads every cursor, so a long run has fewer."""
        if not eager:
            return max(2, 500 * self._cost)
        return min(max(0.2, 20 * self._cost), 3) if self._prune else max(1, 100 * self._cost)

    def _round(self, spared: retention.Retention, eager: bool) -> Generator[None, None, None]:
        prune, census = self._prune, self._census
        budget = None if prune is None or prune.max_bytes is None else size_bytes(prune.max_bytes)
        cost, start = 0.0, time.thread_time()
        for _ in census.take(self._now, listed=prune is not None, exact=budget is not None, eager=eager):
            cost += time.thread_time() - start
            yield
            start = time.thread_time()
        self._cost = cost
        self._publish(budget)
        problem = None
        if prune and not self._engine.scanner.problem:
            problem = yield from self._cut(spared, prune, budget)
            self._publish(budget)
        if failure := self.shredder.failure:  # the next census finds the folder again
            self.shredder.failure = None
            problem = _explain(printable(os.path.join(self._engine.run.path, *failure[0])), failure[1])
        if self.shredder.pending:
            self._changed_at = self._now
        if problem and self._now >= self._logged_at + LOG_SECONDS:
            self._logged_at = self._now
            log.warning("%s: %s", self._engine.run.name, problem)
        self.status = replace(self.status, problem=problem)

    def _publish(self, budget: int | None) -> None:
        status, total = self.status, self._census.total
        level = total + status.pruned_bytes
        written = status.written_bytes + (0 if self._level is None else max(level - self._level, 0))
        self._level = level
        try:
            disk = os.statvfs(self._engine.run.path)
        except OSError:
            free_bytes = free_files = None
        else:
            free_bytes, free_files = disk.f_bavail * disk.f_frsize, disk.f_favail if disk.f_files else None
        self.status = replace(
            status,
            dump_bytes=total + sum(self.shredder.pending.values()),
            written_bytes=written,
            free_bytes=free_bytes,
            free_files=free_files,
            budget_bytes=budget,
        )

    def _cut(self, spared: retention.Retention, prune: Prune, budget: int | None) -> Generator[None, None, str | None]:
        """Delete the oldest folders that may go, until the dump is under `budget`. Returns why that failed."""
        census = self._census
        while census.leftovers and not prune.dry_run:
            self.shredder.add(census.leftovers.pop())
        holdings = [each for each in census.holdings.values() if not each.gone]
        excess = census.total - sum(each.size for each in census.holdings.values() if each.gone) - (budget or 0)
        over_since, self._over_since = self._now if self._over_since is None else self._over_since, None
        if budget is not None and excess <= 0:
            return None
        spared.index(holdings)
        holdings.sort(key=lambda each: (max(each.executions, default=0), each.iteration, each.rank))
        kept: Counter[str] = Counter()
        failures = 0
        for holding in holdings:
            if budget is not None and excess <= 0:
                return None
            if not holding.executions and not holding.size:
                continue  # such as msprobe's folder of a step, which holds only its ranks' folders
            # Asked anew for each folder: since the last slice, the engine may have found an incident.
            reason = spared.reason(holding, prune) if holding.checked else removal.CHANGED
            if not reason and holding.obstacle and self._now < holding.retry_at:
                reason = holding.obstacle
            elif not reason and failures >= MAX_FAILURES:
                reason = _UNDELETABLE
            elif not reason:
                size = holding.size
                reason = self._delete(holding, prune)
                failures += reason == _UNDELETABLE
                excess -= 0 if reason else size
            if reason:
                kept[reason] += 1
            yield
        if kept[_UNDELETABLE]:
            return self._failure
        if budget is None or excess <= 0 or (self._engine.status.backlog and kept[removal.CHANGED] > prune.keep_last):
            return None  # while the engine catches up, it is too early to tell
        self._over_since = over_since
        if spared.is_live() and self._now - over_since < self._engine.scanner.settle_seconds + EAGER_SECONDS:
            return None  # a dump that was just found, or whose job has just ended, is about to release more
        why = ", ".join(f"{number:,} {reason}" for reason, number in kept.most_common()) or "none"
        return (
            f"the budget cannot be met: the dump takes {budget + excess:,} bytes and max_bytes is {budget:,}, "
            f"but nothing more may be deleted (folders kept: {why}); raise max_bytes, or keep or dump less"
        )

    def _delete(self, holding: Holding, prune: Prune) -> str | None:
        """Returns why the folder stays, if it does."""
        engine, parts = self._engine, parts_of(holding.key)
        root, hot = engine.run.path, engine.scanner.hot.get(parts)
        path = printable(os.path.join(root, *parts))
        cursor = engine.store.cursor(holding.key)
        if cursor is None or hash(cursor.stamp) != holding.stamp or (hot and hot.busy):
            return removal.CHANGED
        holding.obstacle, holding.retry_at = None, float("inf")  # until the folder changes
        try:
            if not holding.executions:
                raise removal.Obstacle(removal.FOREIGN)
            files = removal.inspect(root, parts, cursor, engine.store.catalog)
            discarded = None if prune.dry_run else removal.discard(root, parts, cursor)
        except removal.Obstacle as obstacle:
            holding.obstacle = str(obstacle)
            if holding.obstacle == removal.CHANGED:
                holding.retry_at = self._now + RETRY_SECONDS
            else:
                log.info("%s: not pruned: %s, %s", engine.run.name, path, obstacle)
        except FileNotFoundError:
            self._forget(holding)
        except OSError as error:
            holding.obstacle, holding.retry_at = _UNDELETABLE, self._now + RETRY_SECONDS
            self._failure = _explain(path, error)
        else:
            verb = "pruned" if discarded else "dry run: would delete"
            what = f"iteration {holding.iteration}, {files:,} files, {holding.size:,} bytes"
            log.info("%s: %s %s (%s)", engine.run.name, verb, path, what)
            holding.gone = True
            if discarded:
                status = self.status
                self.status = replace(
                    status,
                    pruned_iterations=status.pruned_iterations + 1,
                    pruned_bytes=status.pruned_bytes + holding.size,
                )
                self.shredder.add(discarded, holding.size)
                self._forget(holding)
        return holding.obstacle

    def _forget(self, holding: Holding) -> None:
        """Its cursor stays until the scanner notices."""
        self._census.total -= holding.size
        holding.size, holding.measured, holding.gone = 0, True, True


def _explain(path: str, error: OSError) -> str:
    remedies = {
        errno.EROFS: "; under systemd, add the dump's folder to ReadWritePaths=",
        errno.EACCES: "; run dumpwatch as the user who writes the dump",
    }
    return f"cannot prune {path}: {error.strerror or error}{remedies.get(error.errno or 0, '')}"
