"""One folder of a dump, and which of its records have been examined."""

import logging
import os
import time
from collections.abc import Sequence

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from dumpwatch.dumps import layouts
from dumpwatch.dumps.jobs import Problem
from dumpwatch.dumps.records import Place, Reader, Records
from dumpwatch.engine.segments import Segment, cut, position
from dumpwatch.errors import printable
from dumpwatch.store.schema import Cursor, Flaw, Progress, Stamp, Summary
from dumpwatch.table import Catalog

log = logging.getLogger(__name__)

Parts = tuple[str, ...]

TICK_SECONDS = 0.05
COARSE_TICK_SECONDS = 2.0
"""A change within one tick of the file system's clock leaves a folder's time as it was, so we look twice."""

ITSELF = b""
"""The name under which a folder that cannot be listed is its own flaw."""


def stamp_of(path: str | bytes) -> Stamp:
    try:
        status = os.stat(path)
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def stamp_of_folder(path: bytes, growing: Sequence[bytes]) -> Stamp:
    """Raises OSError."""
    status = os.stat(path)
    stamp: Stamp = (status.st_ino, status.st_mtime_ns, status.st_ctime_ns)
    for name in growing:
        stamp += stamp_of(os.path.join(path, name))
    return stamp


class Trouble(Struct):
    """A file that cannot be read yet."""

    problem: Problem
    stamp: Stamp
    since: float


class Folder:
    """A record is in exactly one place: queued, waiting for its file, flawed, or done."""

    def __init__(self, root: str, parts: Parts, cursor: Cursor, catalog: Catalog, progress: Progress) -> None:
        self.parts = parts
        self.path = os.path.join(root, *parts)
        self.key = os.fsencode("/".join(parts))
        self.place = layouts.locate(parts)
        self.cursor = cursor
        self.known = False
        """Whether it has ever been listed."""
        self.children: set[str] = set()
        self.unlisted = False
        """Whether `children` has yet to be filled."""
        self.queued = 0
        """Records that were handed out and have not been reported on."""
        self.waiting: list[Segment] = []
        self.troubles: dict[bytes, Trouble] = {}
        self.changed = False
        """Whether the cursor needs storing."""
        self.seen = cursor.stamp
        self.seen_at = 0.0
        self.found_in = 0
        """The scan that last found records here."""
        self.confirm_at: float | None = None
        self.final = True
        """Whether the reader has been told that the folder has settled."""
        self._catalog = catalog
        self._progress = progress
        self._reader: Reader | None = None
        self._names: list[str] = []
        self.reported: set[bytes] = set()
        """The files that the reader itself finds fault with."""
        self._done_at_ns = 0
        self._last_sequence = -1

    @property
    def busy(self) -> bool:
        return bool(self.queued or self.waiting or self.troubles or self.confirm_at is not None)

    def has_changed(self, now: float, exact: bool) -> bool:
        """Whether the folder needs listing; `exact` says that nobody is writing. Raises OSError."""
        stamp = stamp_of_folder(os.fsencode(self.path), self.cursor.growing)
        if stamp != self.seen:
            self.seen, self.seen_at, self.final = stamp, now, False
            self.confirm_at = None if exact else now + (TICK_SECONDS if stamp[1] % 10**9 else COARSE_TICK_SECONDS)
            return True
        if self.confirm_at is not None and now >= self.confirm_at:
            self.confirm_at = None
            return True
        return False

    def path_of(self, name: bytes) -> bytes:
        return os.path.join(os.fsencode(self.path), name)

    def mended(self) -> bool:
        """Whether an unreadable file has changed."""
        return any(stamp_of(self.path_of(name)) != flaw.stamp for name, flaw in self.cursor.flaws.items())

    def start_over(self) -> None:
        """Make the next `read` return all that is not done. The caller discards what is queued."""
        self._reader, self._names, self.queued, self.waiting = None, [], 0, []

    def glance(self, names: list[str]) -> tuple[tuple[int, int, int], int] | None:
        """The key of the first segment and about how many records there are, if reading them can be put off."""
        assert self.place
        sequence, count = layouts.glance(self.path, self.place, names) or (0, 0)
        if not count:
            return None
        if not self.place.timed:
            self._follow_restarts(self.place, rewritten=False)
        return (self.cursor.epoch or 0, position(self.place, sequence), self.place.iteration or 0), count

    def read(self, names: list[str], now: float, final: bool) -> list[Segment]:
        """The records of this listing that are new."""
        assert self.place
        cursor = self.cursor
        if self._reader and not self.queued and any(name[0] != "." for name in set(self._names).difference(names)):
            self.start_over()  # a name that was deleted may come back as another tensor
        anew = self._reader is None
        self._reader = self._reader or self.place.reader(self.path, self.place, self._catalog)
        records = self._reader.read(names, final)
        self._names = names
        growing = tuple(map(os.fsencode, self._reader.growing))
        if growing != cursor.growing:
            cursor.growing, self.changed = growing, True
        self._note_problems(records.problems, now)
        had_records = bool(cursor.identities or cursor.summary)
        wanted = ~self._done_among(records) if anew else np.ones(len(records.rows), bool)
        emptied = had_records and not (cursor.identities or cursor.summary)
        rewritten = bool(records.generation and cursor.generation and records.generation != cursor.generation)
        if not self.place.timed and (len(wanted) or emptied):
            self._follow_restarts(self.place, emptied or rewritten)
            cursor.generation = records.generation or (0 if emptied else cursor.generation)
            wanted |= rewritten
        segments = cut(records, wanted, self.place, cursor.epoch or 0)
        self.queued += sum(len(segment.rows) for segment in segments)
        return segments

    def _note_problems(self, problems: dict[str, Problem], now: float) -> None:
        current = {os.fsencode(name): problem for name, problem in problems.items() if problem.kind != "gone"}
        for name in self.reported - current.keys():
            self.clear(name)
        self.reported = set(current)
        for name, problem in current.items():
            self.note(name, problem, now)

    def _follow_restarts(self, place: Place, rewritten: bool) -> None:
        """Where records have no timestamps, a new worker or a rewritten file shows that the job started again."""
        cursor = self.cursor
        epochs = self._progress.epochs.setdefault(place.rank, {})
        if place.worker not in epochs or (rewritten and cursor.epoch == epochs[place.worker]):
            epochs[place.worker] = max(epochs.values(), default=-1) + 1
        if rewritten:
            cursor.identities, cursor.summary, cursor.size, self._last_sequence = b"", None, 0, -1
        if rewritten or cursor.epoch is None:
            cursor.epoch, self.changed = epochs[place.worker], True

    def _done_among(self, records: Records) -> NDArray[np.bool_]:
        """Find the records that an earlier reader returned and that were examined, and bring the cursor up to date."""
        cursor = self.cursor
        done = np.zeros(len(records.rows), bool)
        if summary := cursor.summary:
            done = records.rows["sequence"] <= summary.last_sequence
            if cursor.flaws:
                done &= np.array([name_of(file) not in cursor.flaws for file in records.files], bool)
            if (done.sum(), records.identities[done].sum()) != (summary.count, summary.checksum):
                if records.generation:  # the file begins as before but goes on differently: it was rewritten
                    done[:] = False
                for index in done.nonzero()[0]:
                    if file := records.files[index]:
                        done[index] = (stamp_of(file) or (0,))[-1] < summary.time_ns
        if cursor.identities:
            done |= np.isin(records.identities, np.frombuffer(cursor.identities, np.uint64))
        # A file that is being rewritten shows only some of its records; the others are not forgotten.
        if (summary or cursor.identities) and not self.reported:
            cursor.summary, cursor.identities, self.changed = None, records.identities[done].tobytes(), True
        self._last_sequence = int(records.rows["sequence"][done].max(initial=summary.last_sequence if summary else -1))
        if cursor.flaws:
            open_files = {name_of(records.files[index]) for index in (~done).nonzero()[0]}
            for name in cursor.flaws.keys() - open_files - self.reported:
                self.clear(name)
        return done

    def finish(self, segment: Segment, execution: int, size: int, failed: Sequence[int]) -> None:
        """Mark a segment as examined, all but its `failed` rows."""
        cursor = self.cursor
        self.queued -= len(segment.rows)
        if len(failed) == len(segment.rows):
            return
        good = np.delete(np.arange(len(segment.rows)), failed) if failed else slice(None)
        cursor.identities += segment.identities[good].tobytes()
        self._last_sequence = max(self._last_sequence, int(segment.rows["sequence"][good][-1]))
        cursor.size += size
        if execution not in cursor.executions:
            cursor.executions += (execution,)
        self.changed, self._done_at_ns = True, time.time_ns()
        if self.troubles or cursor.flaws:
            names = {name_of(file) for file in segment.files} - {name_of(segment.files[index]) for index in failed}
            for name in names & (self.troubles.keys() | cursor.flaws.keys()):
                self.clear(name)

    def note(self, name: bytes, problem: Problem, now: float) -> bool:
        """Start or continue waiting for a file. False if it is already known to be unreadable as it stands."""
        stamp = stamp_of(self.path_of(name))
        if (flaw := self.cursor.flaws.get(name)) and flaw.stamp == stamp:
            return False
        trouble = self.troubles.get(name)
        self.troubles[name] = Trouble(problem, stamp, trouble.since if trouble and trouble.stamp == stamp else now)
        return True

    def give_up(self, name: bytes) -> None:
        """Count a file as unreadable, until it changes."""
        trouble = self.troubles.pop(name)
        reason = printable(trouble.problem.reason)
        if name not in self.cursor.flaws:
            self._progress.unreadable_total += 1
            log.warning("%s is unreadable: %s", printable(os.fsdecode(self.path_of(name))), reason)
        self.cursor.flaws[name] = Flaw(reason, trouble.stamp)
        self.changed = True

    def clear(self, name: bytes) -> None:
        self.troubles.pop(name, None)
        if self.cursor.flaws.pop(name, None):
            self.changed = True

    def compact(self, since_ns: int) -> bool:
        """Shrink the cursor of a folder that was found idle after the time `since_ns`. False if it is too early."""
        margin_ns = int(TICK_SECONDS * 1e9) // 2
        if 0 <= since_ns - self._done_at_ns < 2 * margin_ns:
            return False
        cursor = self.cursor
        if cursor.identities and self._reader and not cursor.summary:
            identities = np.frombuffer(cursor.identities, np.uint64)
            cursor.summary = Summary(len(identities), int(identities.sum()), self._last_sequence, since_ns - margin_ns)
            cursor.identities, self.changed = b"", True
        return True


def name_of(file: str) -> bytes:
    return os.fsencode(os.path.basename(file))
