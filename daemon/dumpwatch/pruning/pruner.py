"""What a run's dump takes of its disk, and the pruning that `[run.prune]` asks for."""

import errno
import logging
import os
import time
from collections import Counter
from collections.abc import Generator

from msgspec.structs import replace

from dumpwatch.config import Prune
from dumpwatch.errors import printable
from dumpwatch.model import DiskStatus
from dumpwatch.pruning import removal, retention
from dumpwatch.pruning.census import Census, IterationFolder
from dumpwatch.runs import RunReader
from dumpwatch.runs.live import Activity
from dumpwatch.settings import size_bytes
from dumpwatch.sources.paths import parts_of

log = logging.getLogger(__name__)

SLICE_SECONDS = 0.05
BEHIND_SLICE_SECONDS = 0.2
"""While the engine is behind, deleting gets as much time as checking, or the dump would outgrow it."""
EAGER_SECONDS = 10.0
ROOM_SECONDS = 5.0
"""The disk's free space is looked at so often, however long a run must wait for its next census."""
RETRY_SECONDS = 30.0
MAX_FAILURES = 3
LOG_SECONDS = 300.0

_UNDELETABLE = "impossible to delete"


class Pruner:
    """Measures one run's dump and deletes from it, in slices of work between the polls of that run."""

    def __init__(self, reader: RunReader, activity: Activity) -> None:
        self._reader = reader
        self.status = DiskStatus()
        self._activity = activity
        self._census = Census(self._reader, activity.run.own_ranks)
        self.shredder = removal.Shredder(activity.run.path)
        self._retention: retention.Retention | None = None
        self._prune: Prune | None = None
        self._work: Generator[None, None, None] | None = None
        self._now = self._changed_at = self._ended_at = self._logged_at = self._room_at = float("-inf")
        self._signs: tuple[int, int] | None = None
        self._cost = 0.0
        self._level: int | None = None
        self._failure: str | None = None
        self._over_since: float | None = None

    @property
    def busy(self) -> bool:
        """Whether pruning is under way, so that `tend` should be called again at once."""
        return self._work is not None and self._prune is not None

    def tend(self, activity: Activity, now: float) -> None:
        """Do a slice of what is due. Call it on the engine's thread, between polls."""
        self._activity, self._now = activity, now
        self._retention = self._retention or retention.Retention(activity, now)
        self._retention.observe(activity, now)
        if (signs := (activity.status.checked.tensors, activity.status.unreadable_now)) != self._signs:
            self._signs, self._changed_at = signs, now
        if activity.run.prune != self._prune:
            self._prune, self._census, self._work, self._level = (
                activity.run.prune,
                Census(self._reader, activity.run.own_ranks),
                None,
                None,
            )
            self._changed_at, self._ended_at, self._logged_at = now, float("-inf"), float("-inf")
        if not activity.scanned:
            return
        eager = now - self._changed_at < activity.config.settle_seconds + EAGER_SECONDS
        if self._work is None:
            if now < self._ended_at + self._rest_seconds(eager):
                if now >= self._room_at + ROOM_SECONDS:
                    self._note_room()
                return
            self._work = self._round(self._retention, eager)
        deadline = time.monotonic() + (BEHIND_SLICE_SECONDS if activity.queued else SLICE_SECONDS)
        for _ in self._work:
            if time.monotonic() >= deadline:
                return
        self._work, self._ended_at = None, now

    def _rest_seconds(self, eager: bool) -> float:
        """A census reads every cursor, so a long run has fewer."""
        if not eager:
            return max(2, 500 * self._cost)
        return min(max(0.2, 20 * self._cost), 3) if self._prune else max(1, 500 * self._cost)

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
        if prune and self._activity.reachable:
            problem = yield from self._cut(spared, prune, budget)
            self._publish(budget)
        if failure := self.shredder.failure:  # the next census finds the folder again
            self.shredder.failure = None
            problem = _explain(printable(os.path.join(self._activity.run.path, *failure[0])), failure[1])
        if self.shredder.pending:
            self._changed_at = self._now
        if problem and self._now >= self._logged_at + LOG_SECONDS:
            self._logged_at = self._now
            log.warning("%s: %s", self._activity.run.name, problem)
        self.status = replace(self.status, problem=problem)

    def _publish(self, budget: int | None) -> None:
        status, total = self.status, self._census.total
        level = total + status.pruned_bytes
        written = status.written_bytes + (0 if self._level is None else max(level - self._level, 0))
        self._level = level
        dump_bytes = total + sum(self.shredder.pending.values())
        self.status = replace(status, dump_bytes=dump_bytes, written_bytes=written, budget_bytes=budget)
        self._note_room()

    def _note_room(self) -> None:
        self._room_at = self._now
        try:
            disk = os.statvfs(self._activity.run.path)
        except OSError:
            free_bytes = free_files = None
        else:
            free_bytes, free_files = disk.f_bavail * disk.f_frsize, disk.f_favail if disk.f_files else None
        self.status = replace(self.status, free_bytes=free_bytes, free_files=free_files)

    def _cut(self, spared: retention.Retention, prune: Prune, budget: int | None) -> Generator[None, None, str | None]:
        """Delete the oldest folders that may go, until the dump is under `budget`. Returns why that failed."""
        census = self._census
        while census.leftovers and not prune.dry_run:
            self.shredder.add(census.leftovers.pop())
        folders = [each for each in census.folders.values() if not each.gone]
        excess = census.total - sum(each.size for each in census.folders.values() if each.gone) - (budget or 0)
        over_since, self._over_since = self._now if self._over_since is None else self._over_since, None
        if budget is not None and excess <= 0:
            return None
        spared.index(folders)
        folders.sort(key=lambda each: (max(each.executions, default=0), each.iteration, each.rank))
        kept: Counter[str] = Counter()
        failures = 0
        for folder in folders:
            if budget is not None and excess <= 0:
                return None
            if not folder.executions and not folder.size:
                continue  # such as the folder of a step, which holds only its ranks' folders
            reason = self._reason_to_keep(spared, folder, prune) or (_UNDELETABLE if failures >= MAX_FAILURES else None)
            if not reason:
                size = folder.size
                reason = self._delete(folder, prune)
                failures += reason == _UNDELETABLE
                excess -= 0 if reason else size
            if reason:
                kept[reason] += 1
            yield
        return self._failure if kept[_UNDELETABLE] else self._shortfall(spared, prune, budget, excess, kept, over_since)

    def _reason_to_keep(self, spared: retention.Retention, folder: IterationFolder, prune: Prune) -> str | None:
        """It is asked anew for each folder: since the last slice, the engine may have found an incident."""
        reason = spared.reason(folder, prune) if folder.checked else removal.CHANGED
        return reason or (folder.obstacle if self._now < folder.retry_at else None)

    def _shortfall(
        self,
        spared: retention.Retention,
        prune: Prune,
        budget: int | None,
        excess: int,
        kept: Counter[str],
        over_since: float,
    ) -> str | None:
        """Says that the budget cannot be met, once that is certain."""
        if budget is None or excess <= 0 or (self._activity.status.backlog and kept[removal.CHANGED] > prune.keep_last):
            return None  # while the engine catches up, it is too early to tell
        self._over_since = over_since
        if spared.is_live() and self._now - over_since < self._activity.config.settle_seconds + EAGER_SECONDS:
            return None  # a dump that was just found, or whose job has just ended, is about to release more
        why = ", ".join(f"{number:,} {reason}" for reason, number in kept.most_common()) or "none"
        return (
            f"the budget cannot be met: the run takes {budget + excess:,} bytes and max_bytes is {budget:,}, "
            f"but nothing more may be deleted (folders kept: {why}); raise max_bytes, or keep or dump less"
        )

    def _delete(self, folder: IterationFolder, prune: Prune) -> str | None:
        """Returns why the folder stays, if it does."""
        activity, parts = self._activity, parts_of(folder.key)
        root = activity.run.path
        path = printable(os.path.join(root, *parts))
        cursor = self._reader.cursor(folder.key)
        if cursor is None or hash(cursor.stamp) != folder.stamp or activity.is_busy(parts):
            return removal.CHANGED
        folder.obstacle, folder.retry_at = None, float("inf")  # until the folder changes
        try:
            if not folder.executions:
                raise removal.Obstacle(removal.FOREIGN)
            files = removal.inspect(root, parts, cursor, self._reader.catalog)
            discarded = None if prune.dry_run else removal.discard(root, parts, cursor)
        except removal.Obstacle as obstacle:
            folder.obstacle = str(obstacle)
            if folder.obstacle == removal.CHANGED:
                folder.retry_at = self._now + RETRY_SECONDS
            else:
                log.info("%s: not pruned: %s, %s", activity.run.name, path, obstacle)
        except FileNotFoundError:
            self._forget(folder)
        except OSError as error:
            folder.obstacle, folder.retry_at = _UNDELETABLE, self._now + RETRY_SECONDS
            self._failure = _explain(path, error)
        else:
            verb = "pruned" if discarded else "dry run: would delete"
            what = f"iteration {folder.iteration}, {files:,} files, {folder.size:,} bytes"
            log.info("%s: %s %s (%s)", activity.run.name, verb, path, what)
            folder.gone = True
            if discarded:
                status = self.status
                self.status = replace(
                    status,
                    pruned_iterations=status.pruned_iterations + 1,
                    pruned_bytes=status.pruned_bytes + folder.size,
                )
                self.shredder.add(discarded, folder.size)
                self._forget(folder)
        return folder.obstacle

    def _forget(self, folder: IterationFolder) -> None:
        """Its cursor stays until the scanner notices."""
        self._census.total -= folder.size
        folder.size, folder.measured, folder.gone = 0, True, True


def _explain(path: str, error: OSError) -> str:
    remedies = {
        errno.EROFS: "; under systemd, add the run's folder to ReadWritePaths=",
        errno.EACCES: "; run dumpwatch as the user who writes the run",
    }
    return f"cannot prune {path}: {error.strerror or error}{remedies.get(error.errno or 0, '')}"
