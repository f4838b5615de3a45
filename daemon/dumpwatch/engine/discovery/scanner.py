"""Finds what is new in a dump, at a cost that does not grow with the run.

Listing is the truth; file events only bring a scan forward. A scan looks at the *hot* folders: the trunk of the
tree, those with work left, and those where the job writes now or may write next. All others are *cold*. They exist
only as cursors in the database, and a slow sweep looks at them in turn.
"""

import contextlib
import errno
import logging
import os
from collections.abc import Container

from dumpwatch.clock import Clock
from dumpwatch.engine.discovery.backlog import Backlog
from dumpwatch.engine.discovery.folder import ITSELF, Folder
from dumpwatch.engine.discovery.frontier import Frontier, is_trunk
from dumpwatch.engine.discovery.segments import Segment
from dumpwatch.engine.discovery.skimming import HitsIn
from dumpwatch.engine.discovery.sweep import Sweep
from dumpwatch.errors import printable
from dumpwatch.files import Problem, dangling_link, stamp_if_there
from dumpwatch.sources import layouts
from dumpwatch.sources.paths import Parts, key_of, parts_of
from dumpwatch.store import RunStore
from dumpwatch.store.schema import Cursor, Flaw

log = logging.getLogger(__name__)

GRACE_SECONDS = 1.0
"""How long a short file may stand still after the writer has moved on. Copying tools write several at once."""


class Scanner:
    """Lists a run's folders, and puts the records that their cursors do not know into the backlog."""

    def __init__(
        self, root: str, store: RunStore, clock: Clock, ranks: Container[int] | None, within: Parts, finished: bool
    ) -> None:
        self.root = root
        self.settle_seconds = 5.0
        self.backlog = Backlog(self._read_again)
        self.hot: dict[Parts, Folder] = {}
        self.flaws: dict[bytes, dict[bytes, Flaw]] = {key: cursor.flaws for key, cursor in store.troubled_cursors()}
        """The unreadable files, by folder and name."""
        self.problem: str | None = None
        """Why the root cannot be read."""
        self.blocked = False
        """True if the root exists but cannot be listed."""
        self.gaps: dict[str, str | None] = {}
        """By source: why its streams cannot show the job to be healthy."""
        self.scans = 0
        """How many have ended."""
        self.ends: dict[int, tuple[int, int]] = {}
        """By rank: the time and position of the last record found."""
        self.found_at: dict[int, float] = {}
        self._store = store
        self._ranks = ranks
        self._within = within
        self._finished = finished
        self._todo: list[Parts] = []
        self.frontier = Frontier()
        self._sweep = Sweep(root, store)
        self._forgotten: set[Parts] = set()
        self._touched: set[Folder] = set()
        self._streaming: set[Folder] = set()
        self._now = 0.0
        self._clock = clock
        self._began = (0.0, 0)
        """When the latest scan began, by the waiting clock and by the wall."""

    @property
    def scanning(self) -> bool:
        return bool(self._todo)

    @property
    def waiting(self) -> int:
        return sum(len(folder.troubles) for folder in self.hot.values())

    @property
    def expecting(self) -> bool:
        """Whether another scan is due soon, even if no file event comes."""
        return any(
            # The pipeline's counter files change the root all the time.
            folder.waiting or (folder.confirm_at is not None and (folder.parts or folder.cursor.identities))
            for folder in self.hot.values()
        )

    def scan(self, now: float, seconds: float) -> None:
        """Begin or continue a scan, for about `seconds`."""
        self._now = now
        deadline = self._clock.now() + seconds
        if not self._todo:
            self._begin()
        while self._todo and self._clock.now() < deadline:
            self._visit(self._todo.pop())
        self.scans += not self._todo

    @property
    def queued(self) -> int:
        """About how many records have been found and wait to be examined."""
        return len(self.backlog) + sum(left for folder in self._streaming for left in folder.streams.values())

    def has_queued(self, rank: int) -> bool:
        return self.backlog.has(rank) or any(layouts.rank_of(each.parts) in (rank, None) for each in self._streaming)

    def take(self, limit: int, hits_in: HitsIn) -> list[tuple[Folder, Segment]]:
        """The next batch, of about `limit` records from the backlog and as many from streams."""
        batch = self.backlog.take(limit)
        # Each of a rank's folders is read to its end before the next, since a resumed launch is judged against the one
        # before it. Ranks share the batch.
        firsts: dict[object, Folder] = {}
        for folder in sorted(self._streaming, key=lambda folder: _by_number(folder.parts)):
            if folder.place and folder.streams and self.hot.get(folder.parts) is folder:
                firsts.setdefault(folder.place.rank, folder)
        for folder in firsts.values():
            segments = folder.read_stream(max(limit // len(firsts), 1), self._now, hits_in)
            self.touch(folder)
            self.gaps |= folder.gaps
            if segments and self._is_ours(segments[0].place.rank):
                self._note_find(folder, segments[-1])
                batch += [(folder, segment) for segment in segments]
            else:
                folder.queued -= sum(len(segment.rows) for segment in segments)
            self._give_up_on_settled(folder)
        self._streaming = {each for each in self._streaming if each.streams and self.hot.get(each.parts) is each}
        return batch

    def is_done(self, key: bytes) -> bool:
        """Whether all that a folder holds at this very moment has been examined."""
        folder = self.hot.get(parts_of(key))
        return folder is None or (not (folder.queued or folder.troubles) and folder.is_as_seen())

    def count_missing(self, key: bytes) -> int:
        """How many of a folder's files are unreadable or still being written."""
        if (folder := self.hot.get(parts_of(key))) is None:
            return len(self.flaws.get(key, ()))
        return len(folder.troubles.keys() | folder.cursor.flaws.keys()) if folder.troubles else len(folder.cursor.flaws)

    def exists(self, key: bytes) -> bool:
        return os.path.exists(os.path.join(os.fsencode(self.root), key))

    def relabel(self, key: bytes, old: int, new: int) -> None:
        """A step in this folder has turned out to belong to another execution."""
        folder = self.hot.get(parts_of(key))
        cursor = folder.cursor if folder else None if self._finished else self._store.cursor(key)
        if cursor and old in cursor.executions:
            cursor.executions = tuple(new if each == old else each for each in cursor.executions)
            self._store.put_cursor(key, cursor)

    def has_moved_on(self, segment: Segment) -> bool:
        """Whether a record later than the segment's last has been found."""
        return segment.streamed or self.ends[segment.place.rank] > (segment.written, segment.end)

    def is_settled(self, since: float) -> bool:
        return self._finished or self._now - since >= self.settle_seconds

    def report(self, folder: Folder, name: bytes, problem: Problem, again: Segment) -> None:
        """A file could not be measured. `again` is what to queue for another try."""
        if problem.kind == "gone":
            folder.clear(name)
            folder.stale = True
            log.info("%s was deleted before it was checked", printable(again.files[0]))
        elif folder.note(name, problem, self._now):
            since = folder.troubles[name].since
            if self.is_settled(since) or (self.has_moved_on(again) and self._now - since >= GRACE_SECONDS):
                folder.give_up(name)
            else:
                folder.waiting.append(again)

    def touch(self, folder: Folder) -> None:
        self._touched.add(folder)

    def save(self, cool: bool) -> None:
        """Queue the cursors that changed. Straight after a scan, idle folders may go cold."""
        keep = self.frontier.folders if cool else set()
        for folder in [*self.hot.values()] if cool else self._touched:
            if self.hot.get(folder.parts) is not folder:
                continue
            self.backlog.relieve(folder)
            cursor = folder.cursor
            idle = not folder.busy and (folder.final or folder.parts not in keep)
            if cool and idle and folder.parts not in keep and self._cools(folder):
                del self.hot[folder.parts]
            elif cool and idle and folder.is_bulky and folder.compact(*self._began):
                folder.start_over()  # it is still looked at, but holds no more than if it had gone cold
            elif idle and folder.is_spent and self.backlog.full:
                folder.start_over()  # the next scan, which would let it go cold, may be far off
            stamp = folder.seen if idle and folder.final else ()
            if folder.changed or stamp != cursor.stamp:
                cursor.stamp, folder.changed = stamp, False
                if not self._finished:
                    self._store.put_cursor(folder.key, cursor)
            if cursor.flaws:
                self.flaws[folder.key] = cursor.flaws
            else:
                self.flaws.pop(folder.key, None)
            if self._finished and idle:
                self.hot.pop(folder.parts, None)
        self._touched.clear()
        self._forgotten.clear()

    def _cools(self, folder: Folder) -> bool:
        if is_trunk(folder.parts):
            return False
        if not folder.final:
            self._list(folder, final=True)
        return not folder.busy and folder.compact(*self._began)

    def _begin(self) -> None:
        self._began = self._now, self._clock.wall_ns()
        due = {(), *self.hot, *self.frontier.folders}
        if self.scans and not self.problem:
            due.update(self._sweep.due(self._now, self.flaws, self.found_at))
        # The stack is emptied from its end: parents come before their children, and old iterations before new.
        self._todo = sorted(due, key=_by_number, reverse=True)

    def _visit(self, parts: Parts) -> None:
        folder = self.hot.get(parts) or self._wake(parts)
        if folder is None:
            return None
        try:
            changed = folder.has_changed(self._now, exact=self._finished)
        except OSError as error:
            return self._fail(folder, error)
        self.hot[parts] = folder
        if self.backlog.is_parked(folder):
            return None
        if folder.cursor.flaws and not folder.queued and (parts in self._sweep.retry or folder.mended()):
            self._sweep.retry.discard(parts)
            folder.stale = True
        settled = self.is_settled(folder.seen_at)
        if (
            changed
            or (folder.stale and not folder.queued)
            or (settled and not folder.final)
            or ITSELF in folder.troubles
            or folder.unlisted
        ):
            self._list(folder, final=settled)
        if folder.waiting:
            folder.queued += sum(len(segment.rows) for segment in folder.waiting)
            self.backlog.add(folder, folder.waiting)
            folder.waiting = []
        self._give_up_on_settled(folder)
        self.backlog.relieve(folder)
        self.touch(folder)
        return None

    def _give_up_on_settled(self, folder: Folder) -> None:
        for name in folder.reported:
            if name in folder.troubles and self.is_settled(folder.waits_since(name)):
                # `check` may have been pointed at the folder above a run, and will then go on to that run.
                folder.give_up(name, quietly=self._finished and name in folder.strays)

    def _wake(self, parts: Parts) -> Folder | None:
        if parts in self._forgotten or parts[: len(self._within)] != self._within[: len(parts)]:
            return None
        if self._ranks is not None and not self._is_ours(layouts.rank_of(parts)):
            return None
        cursor = None if self._finished else self._store.cursor(key_of(parts))
        folder = Folder(self.root, parts, cursor or Cursor(), self._store.catalog, self._store.progress)
        folder.known = cursor is not None
        folder.unlisted = is_trunk(parts) or (not self.scans and layouts.leads_on(parts))
        return folder

    def _is_ours(self, rank: int | None) -> bool:
        return rank is None or self._ranks is None or rank in self._ranks

    def _list(self, folder: Folder, final: bool) -> None:
        if segments := self._read(folder, final, may_wait=True):
            folder.found_in = self.scans + 1
            self.backlog.add(folder, segments)

    def _read_again(self, folder: Folder) -> list[Segment]:
        if self._finished:
            return self._read(folder, final=True, may_wait=False)
        # This listing is as good as a scan's, and spares the next scan its second look.
        now = self._clock.now()
        with contextlib.suppress(OSError):
            folder.has_changed(now, exact=False)
        return self._read(folder, now - folder.seen_at >= self.settle_seconds, may_wait=False)

    def _read(self, folder: Folder, final: bool, may_wait: bool) -> list[Segment]:
        self.touch(folder)
        try:
            names = folder.list_names(self._now, final)
        except OSError as error:
            self._fail(folder, error)
            return []
        folder.clear(ITSELF)
        folder.unlisted, folder.final = False, final
        if not folder.parts:
            self.problem, self.blocked = None, False
        if layouts.leads_on(folder.parts):
            below, names = folder.branches.take(names)
            self._branch(folder, below)
        segments = []
        is_inside = len(folder.parts) >= len(self._within)
        if is_inside and not folder.place:
            folder.look_for_strays(names, self._now, final)
        elif is_inside and folder.place and self._is_ours(folder.place.rank):
            if may_wait and self.backlog.full and not folder.known and (unread := folder.glance(names)):
                folder.found_in = self.scans + 1
                self.backlog.add_unread(folder, folder.place, *unread)
            else:
                segments = folder.read(names, self._now, final)
        if segments:
            self._note_find(folder, segments[-1])
        elif not folder.known:
            self._keep_hot(folder)
        if folder.streams:
            self._streaming.add(folder)
        if self._finished:
            folder.drop_reader()
        return segments

    def _note_find(self, folder: Folder, last: Segment) -> None:
        rank, end = last.place.rank, (last.written, last.end)
        self.ends[rank] = max(self.ends.get(rank, end), end)
        self.found_at[rank], folder.found = self._now, self._began[1] // 1000
        self._keep_hot(folder)

    def _keep_hot(self, folder: Folder) -> None:
        if not is_trunk(folder.parts):
            folder.known = True
            self.frontier.note_change(folder.parts)

    def _branch(self, folder: Folder, below: list[Parts]) -> None:
        below.sort(key=lambda parts: (len(parts[-1]), parts[-1]), reverse=True)
        if 1 < len(below) < 1000 and any((place := layouts.locate(parts)) and place.worker for parts in below):
            # Process ids wrap round, so only the time tells which start of the job came first.
            below.sort(key=lambda parts: (stamp_if_there(os.path.join(self.root, *parts)) or ())[2:3], reverse=True)
        self._todo += below

    def _fail(self, folder: Folder, error: OSError) -> None:
        missing = error.errno in (errno.ENOENT, errno.ENOTDIR)
        why = f"{error.strerror}; {_REMEDY}" if isinstance(error, PermissionError) else str(error.strerror)
        link = dangling_link(folder.path) if missing else None
        folder.seen, folder.confirm_at = (), None
        if not folder.parts:
            if missing and not self.problem:
                self._note_vanishing()
            self.problem = f"{printable(self.root)}: {why}{'; waiting for the job to create it' if missing else ''}"
            self.blocked = not missing
            self._todo.clear()
            for each in self.hot.values():
                self.backlog.discard(each)
                each.seen = ()
        elif missing and not link:
            self._forget(folder)
        elif folder.note(ITSELF, link or Problem("unreadable", f"cannot list it: {why}"), self._now):
            if self.is_settled(folder.troubles[ITSELF].since):
                folder.give_up(ITSELF)
            self.hot[folder.parts] = folder
            self.touch(folder)

    def _note_vanishing(self) -> None:
        self._store.progress.vanished_at = self._clock.wall_ns() // 1000
        self._store.touch()

    def _forget(self, folder: Folder) -> None:
        self.backlog.discard(folder)
        was_hot = self.hot.pop(folder.parts, None) is not None
        if parent := self.hot.get(folder.parts[:-1]):
            parent.branches.forget(folder.parts[-1])
        # A run or rank that was moved away or unmounted may come back, and must not be counted twice.
        anchor = folder.parts[:1] if is_trunk(folder.parts[:1]) else ()
        if folder.known and _holds_something(os.path.join(self.root, *anchor)):
            self._store.drop_cursors(folder.key)
            self._forgotten.add(folder.parts)
        elif was_hot:
            self._note_vanishing()
        for key in [key for key in self.flaws if (key + b"/").startswith(folder.key + b"/")]:
            del self.flaws[key]


_REMEDY = "a run's files are often private to the job's user, so run dumpwatch as that user"


def _holds_something(folder: str) -> bool:
    try:
        with os.scandir(folder) as entries:
            return any(entries)
    except OSError:
        return False


def _by_number(parts: Parts) -> list[tuple[int, str]]:
    return [(len(part), part) for part in parts]
