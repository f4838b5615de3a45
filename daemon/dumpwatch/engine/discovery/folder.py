"""One folder of a dump, and which of its records have been examined."""

import logging
import os
from collections.abc import Sequence

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from dumpwatch.clock import Clock
from dumpwatch.engine.discovery import cursors
from dumpwatch.engine.discovery.branches import Branches
from dumpwatch.engine.discovery.listing import Listing
from dumpwatch.engine.discovery.segments import Segment, cut, cut_stretch, position
from dumpwatch.engine.discovery.skimming import HitsIn, Skimmer
from dumpwatch.errors import printable
from dumpwatch.files import Problem, folder_stamp, stamp_if_there
from dumpwatch.sources import layouts
from dumpwatch.sources.folder import FolderReader
from dumpwatch.sources.paths import Parts, key_of, path_of
from dumpwatch.sources.records import Records
from dumpwatch.sources.source import Place
from dumpwatch.sources.strays import Strays
from dumpwatch.store.schema import Cursor, Flaw, Progress, Stamp
from dumpwatch.table import Catalog

log = logging.getLogger(__name__)

TICK_SECONDS = 0.05
COARSE_TICK_SECONDS = 2.0
"""A change within one tick of the file system's clock leaves a folder's time as it was, so we look twice."""
BULKY = 10_000

_NO_FILES: frozenset[bytes] = frozenset()
ITSELF = b""
"""The name under which a folder that cannot be listed is its own flaw."""


class Trouble(Struct):
    """A file that cannot be read yet."""

    problem: Problem
    stamp: Stamp
    since: float


class Folder:
    """What is known of one folder while it is hot. Its cursor is the part that is stored.

    A record is in exactly one place: queued, waiting for its file, flawed, or done.
    """

    # A backlog has thousands of folders, and a dictionary of so many attributes takes 1.6 kB.
    __slots__ = (
        "_catalog", "_done_at", "_done_at_ns", "_listing", "_names", "_problems", "_progress", "_reader", "_resumed",
        "_skimmers", "_strays", "branches", "changed", "confirm_at", "cursor", "final", "found", "found_in", "gaps",
        "key", "known", "parts", "path", "place", "queued", "reported", "seen", "seen_at", "stale", "strays", "streams",
        "troubles", "unlisted", "waiting",
    )  # fmt: skip

    def __init__(self, root: str, parts: Parts, cursor: Cursor, catalog: Catalog, progress: Progress) -> None:
        self.parts = parts
        self.key = key_of(parts)
        self.path = path_of(root, self.key)
        self.place = layouts.locate(parts)
        self.cursor = cursor
        self.known = False
        """Whether it has ever been listed."""
        self.unlisted = False
        """Whether its `branches` have yet to be found."""
        self.queued = 0
        """Records that were handed out and have not been reported on."""
        self.waiting: list[Segment] = []
        self.troubles: dict[bytes, Trouble] = {}
        self.stale = False
        """Whether files have vanished. They may come back, so a new reader takes over once nothing is queued."""
        self.changed = False
        """Whether the cursor needs storing."""
        self.seen = cursor.stamp
        self.seen_at = 0.0
        self.streams: dict[str, int] = {}
        """By source: about how many rows its stream has to give, for those that may have any."""
        self.gaps: dict[str, str | None] = {}
        """By source: as its stream last gave it."""
        self._strays = Strays(self.path, parts)
        self._problems: dict[str, dict[str, Problem]] = {}
        """As each stream last gave them, and under "" as the other readers did."""
        self._skimmers: dict[str, Skimmer] = {}
        self.found = 0
        """When the scan that last found records here began, in microseconds since 1970."""
        self.found_in = 0
        """The number of that scan."""
        self.confirm_at: float | None = None
        self.final = True
        """Whether the reader has been told that the folder has settled."""
        self._catalog = catalog
        self._progress = progress
        self._reader: FolderReader | None = None
        self._listing = Listing(self.path)
        self.branches = Branches(parts, self._listing)
        self._names: set[str] = set()
        self.reported: frozenset[bytes] = _NO_FILES
        """The files that the reader itself finds fault with, and the `strays`."""
        self.strays: frozenset[bytes] = _NO_FILES
        """The files at and below it that look like tensors, and that no reader takes."""
        self._done_at, self._done_at_ns = float("-inf"), 0
        """When a record was last examined, by the waiting clock and by the wall."""
        self._resumed = False
        """Whether the reader may return records that an earlier one did."""

    @property
    def busy(self) -> bool:
        return (
            bool(self.queued or self.streams or self.waiting or self.troubles or self.stale)
            or self.confirm_at is not None
        )

    @property
    def is_spent(self) -> bool:
        """Whether it is one step's and has settled, so that its reader is unlikely to be needed again."""
        is_step = self.place is not None and self.place.iteration is not None
        return is_step and self.final and bool(self.cursor.identities) and not self.cursor.flaws

    @property
    def is_bulky(self) -> bool:
        """Whether it is spent, and has so many records that remembering each is a burden."""
        return self.is_spent and len(cursors.listed(self.cursor)) > BULKY

    def has_changed(self, now: float, exact: bool) -> bool:
        """Whether the folder needs listing; `exact` says that nobody is writing. Raises OSError."""
        stamp = folder_stamp(os.fsencode(self.path), self.cursor.growing)
        if stamp != self.seen:
            self.seen, self.seen_at, self.final = stamp, now, False
            self.confirm_at = None if exact else now + (TICK_SECONDS if stamp[1] % 10**9 else COARSE_TICK_SECONDS)
            return True
        if self.confirm_at is not None and now >= self.confirm_at:
            self.confirm_at = None
            return True
        return False

    def is_as_seen(self) -> bool:
        try:
            return folder_stamp(os.fsencode(self.path), self.cursor.growing) == self.seen
        except OSError:
            return True

    def path_of(self, name: bytes) -> bytes:
        return os.path.join(os.fsencode(self.path), name)

    def _stamp_of(self, name: bytes) -> Stamp:
        """A stray is one whatever it holds, so writing to it mends nothing."""
        return () if name in self.strays else stamp_if_there(self.path_of(name)) or ()

    def mended(self) -> bool:
        """Whether an unreadable file has changed."""
        return any(self._stamp_of(name) != flaw.stamp for name, flaw in self.cursor.flaws.items())

    def start_over(self) -> None:
        """Make the next `read` return all that is not done. The caller discards what is queued."""
        self._reader, self._names, self.queued, self.waiting, self.stale = None, set(), 0, [], False
        self.streams = {}
        self._listing.start_over()

    def drop_reader(self) -> None:
        """For a folder that will not be listed again. Thousands may be waiting for their turn."""
        if not self.streams:
            self._reader, self._names = None, set()

    def list_names(self, now: float, final: bool) -> list[str]:
        """What to give to `read`. It may leave out files whose records that has returned. Raises OSError."""
        names = self._listing.names(now, surely=final)
        if self._reader and (self._listing.has_lost or any(name[0] != "." for name in self._names.difference(names))):
            self.stale = True
        if self._reader and self.stale and not self.queued:
            self.start_over()
            return self._listing.names(now, surely=True)
        return names

    def name_of(self, file: str) -> bytes:
        return os.fsencode(file.removeprefix(self.path).lstrip("/"))

    def glance(self, names: list[str]) -> tuple[int, int] | None:
        """The position of the first record and about how many there are, if reading them can be put off."""
        assert self.place
        glances = (source.glance(self.path, self.place, names) for source in self.place.sources)
        sequence, count = next(filter(None, glances), (0, 0))
        return (position(self.place, sequence), count) if count else None

    def look_for_strays(self, names: list[str], now: float, final: bool) -> None:
        """In a folder that has no records of its own."""
        self._strays.look_among(names, afresh=final or self.stale)
        self.stale = False
        self._note_state("", {}, now)
        for name in self.cursor.flaws.keys() - self.reported:  # those of an earlier daemon
            self.clear(name)

    def read(self, names: list[str], now: float, final: bool) -> list[Segment]:
        """The records of this listing that are new, but for those of streams."""
        place, cursor = self.place, self.cursor
        assert place
        if self.stale and not self.queued:
            self.start_over()
        anew = self._reader is None
        self._reader = self._reader or FolderReader(self.path, place, self._catalog)
        records = self._reader.read_files(names, final)
        self._strays.look_among(self._reader.left, afresh=final or anew)
        self._names = set(names)
        if place.iteration is None and self._listing.is_worth_omitting(len(names)):
            done = self._names.intersection(records.files_within(self.path))
            self._listing.omit(done)
            self._names -= done
        self.streams = dict.fromkeys(self._reader.streams, 1)
        self._note_state("", records.problems, now)
        self._resumed = bool(cursor.identities or cursor.summary) if anew else self._resumed
        rewritten = self._catch_up(place, records, anew)
        if not place.timed and (records.files or rewritten):
            self._note_birth(records, rewritten)
        wanted = np.empty(len(records.files), bool)
        wanted[:] = ~np.isin(records.identities, cursors.listed(cursor)) if self._resumed else True
        segments = []
        troubled = anew and not self.streams and (self.troubles or cursor.flaws)
        if troubled and (again := self._second_tries(place, records, wanted)).any():
            segments = [replace(each, asks={}) for each in cut(records, again, place)]
            wanted &= ~again
        segments += cut(records, wanted, place)
        for segment in segments:
            segment.born = cursor.born
            segment.written = segment.start if place.timed else max(self._written(segment.files), cursor.born)
            self.queued += len(segment.rows)
        if segments:
            segments[0].rewritten = rewritten and place.iteration is None
        return segments

    def read_stream(self, limit: int, now: float, hits_in: HitsIn) -> list[Segment]:
        """The next stretch of one of the streams. It must be examined before the cursor is stored."""
        assert self._reader and self.place
        source, cursor = next(iter(self.streams)), self.cursor
        before = cursor.bookmarks.get(source, b"")
        stretch = self._reader.read_stream(source, before, limit, self.final)
        del self.streams[source]
        if stretch.bookmark != before:
            cursor.bookmarks[source], self.changed = stretch.bookmark, True
            self.streams |= {source: stretch.left} if stretch.left else {}
        self._note_state(source, stretch.problems, now)
        rank = self.place.rank if stretch.rank is None else stretch.rank
        shown = np.ones(len(stretch.rows), bool)
        if self._reader.is_skimmable(source) and len(shown):
            shown = self._skimmers.setdefault(source, Skimmer()).shown(stretch, hits_in(rank, stretch))
        self.queued += int(np.count_nonzero(shown))
        self.gaps[source] = stretch.gap
        place = replace(self.place, rank=rank, timed=False, worker=stretch.launch, series=stretch.series)
        return cut_stretch(stretch, shown, place)

    def _note_birth(self, records: Records, rewritten: bool) -> None:
        cursor = self.cursor
        cursor.generation = records.generation or (0 if rewritten else cursor.generation)
        if rewritten or not (cursor.born or self._resumed):
            # Two versions within one tick of the file system's clock must still differ.
            cursor.born, self.changed = max(self._written(records.files[:1]), cursor.born + 1), True

    def _written(self, files: list[str]) -> int:
        """When records with no timestamps were written: by their file of statistics, or else by most of their files."""
        assert self.place
        names = (name for source in self.place.sources for name in source.statistics_files if name in self._names)
        name = next(names, None)
        file = os.path.join(self.path, name) if name else files[len(files) // 2] if files else ""
        stamp = stamp_if_there(file or self.path)
        return stamp.modified // 1000 if stamp else 0

    def _second_tries(self, place: Place, records: Records, wanted: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Forget the troubles of files that are gone, and mark the unreadable ones that must not begin an iteration."""
        present = {self.name_of(records.files[index]): index for index in wanted.nonzero()[0].tolist()}
        for name in (self.troubles.keys() | self.cursor.flaws.keys()) - present.keys() - self.reported:
            self.clear(name)
        again = np.zeros_like(wanted)
        if place.iteration is None:  # elsewhere the folder tells the iteration
            again[[present[name] for name in self.cursor.flaws.keys() & present.keys()]] = True
        return again

    def _catch_up(self, place: Place, records: Records, anew: bool) -> bool:
        """Bring the cursor up to date with what the folder holds. True if a restarted job has rewritten it."""
        cursor = self.cursor
        other = bool(records.generation and cursor.generation and records.generation != cursor.generation)
        faulty = self.reported - self.strays
        if faulty and not records.files:  # a file that is being rewritten shows nothing
            return False
        exact = True
        if cursor.summary:
            exact, self.changed = cursors.expand(cursor, records, place.timed), True
        elif anew and cursor.identities:
            present = np.isin(records.identities, cursors.listed(cursor))
            exact = bool(present.any())
            if place.iteration is None and not faulty:  # such a folder never finishes, so its list is pruned
                cursor.identities, self.changed = records.identities[present].tobytes(), True
        if place.iteration is None:
            return other
        rewritten = other or records.rewritten or (bool(cursor.generation) and not exact) or self._has_returned(records)
        if rewritten:
            cursors.forget(cursor)
        return rewritten

    def _has_returned(self, records: Records) -> bool:
        """Whether it was deleted and written anew. One seed gives the same values, so only the times tell."""
        vanished_at = self._progress.vanished_at
        return bool(records.files) and 0 < self.cursor.born < vanished_at < self._written(records.files)

    def _note_state(self, stream: str, problems: dict[str, Problem], now: float) -> None:
        """Take note of which files grow and which are faulty, after a read."""
        growing = tuple(map(os.fsencode, (*(self._reader.growing if self._reader else ()), *self._strays.growing)))
        if growing != self.cursor.growing:
            self.cursor.growing, self.changed = growing, True
        self._problems[stream] = problems
        if any(source not in self._problems for source in self.streams):
            return  # a flaw that only a stream knows of must not be taken for mended
        if not (self.reported or self._strays.found or any(self._problems.values())):
            return
        self.strays = frozenset(map(os.fsencode, self._strays.found))
        every = (each for own in (self._strays.found, *self._problems.values()) for each in own.items())
        current = {os.fsencode(name): problem for name, problem in every if problem.kind != "gone"}
        for name in self.reported - current.keys():
            self.clear(name)
        self.reported = frozenset(current)
        for name, problem in current.items():
            self.note(name, problem, now)

    def finish(self, segment: Segment, execution: int, size: int, failed: Sequence[int], clock: Clock) -> None:
        """Mark a segment as examined, all but its `failed` rows."""
        cursor = self.cursor
        self.queued -= len(segment.rows)
        if len(failed) == len(segment.rows):
            return
        good = np.delete(np.arange(len(segment.rows)), failed) if failed else slice(None)
        if segment.streamed:
            cursor.streamed += len(segment.rows) + (len(segment.skimmed.rows) if segment.skimmed else 0)
        else:
            cursors.add(
                cursor, segment.identities[good], int(segment.rows["sequence"][good][-1]), segment.files.count("")
            )
        cursor.size += size
        if execution not in cursor.executions:
            cursor.executions += (execution,)
        self.changed, self._done_at, self._done_at_ns = True, clock.now(), clock.wall_ns()
        if self.troubles or cursor.flaws:
            names = set(map(self.name_of, segment.files)) - {self.name_of(segment.files[index]) for index in failed}
            for name in names & (self.troubles.keys() | cursor.flaws.keys()):
                self.clear(name)

    def note(self, name: bytes, problem: Problem, now: float) -> bool:
        """Start or continue waiting for a file. False if it is already known to be unreadable as it stands."""
        stamp = self._stamp_of(name)
        if (flaw := self.cursor.flaws.get(name)) and flaw.stamp == stamp:
            return False
        trouble = self.troubles.get(name)
        self.troubles[name] = Trouble(problem, stamp, trouble.since if trouble and trouble.stamp == stamp else now)
        return True

    def waits_since(self, name: bytes) -> float:
        """For a file that is `reported`: the time from which it must stand still to count as unreadable."""
        trouble = self.troubles[name]
        if name in self.strays:  # the rest of the folder may never settle
            return trouble.since
        if trouble.problem.stands_alone:
            return trouble.since + trouble.problem.patience if trouble.problem.patience else float("-inf")
        if trouble.problem.patience is not None:
            return self.seen_at + trouble.problem.patience
        return max(trouble.since, self.seen_at)

    def give_up(self, name: bytes, quietly: bool = False) -> None:
        """Count a file as unreadable, until it changes."""
        trouble = self.troubles.pop(name)
        reason = printable(trouble.problem.reason)
        if name not in self.cursor.flaws:
            self._progress.unreadable_total += 1
            if not quietly:
                log.warning("%s is unreadable: %s", printable(os.fsdecode(self.path_of(name))), reason)
        self.cursor.flaws[name] = Flaw(reason, trouble.stamp, cut=trouble.problem.kind == "incomplete")
        self.changed = True

    def clear(self, name: bytes) -> None:
        self.troubles.pop(name, None)
        if self.cursor.flaws.pop(name, None):
            self.changed = True

    def compact(self, since: float, since_ns: int) -> bool:
        """Shrink the cursor of a folder that a scan found idle. False if that scan began too soon after the last work.

        The summary's time must lie after every file that it counts and before every other, although the file system's
        clock lags by up to a tick.
        """
        if since - self._done_at < TICK_SECONDS:
            return False
        between = since_ns - int(TICK_SECONDS * 1e9) // 2
        self.changed |= cursors.compact(self.cursor, max(between, min(self._done_at_ns + 1, since_ns)))
        return True
