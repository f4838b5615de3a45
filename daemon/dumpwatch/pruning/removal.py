"""Deletes the folder of one iteration, whole or not at all.

One rename takes it out of the dump, and only then is it emptied. So a daemon that is killed leaves no half
iteration for itself or another tool to misread. Every change goes through descriptors that were opened
without following links.
"""

import contextlib
import errno
import os
import secrets
import shutil
import threading
from collections import deque
from collections.abc import Iterator

from dumpwatch.files import folder_stamp
from dumpwatch.runs.reader import Cursor
from dumpwatch.sources import layouts
from dumpwatch.sources.folder import FolderReader
from dumpwatch.sources.paths import Parts
from dumpwatch.sources.records import combine
from dumpwatch.table import Catalog

DISCARDED = ".dumpwatch-pruned-"
MAX_THREADS = 16

CHANGED = "unfinished, unchecked or unreadable"
LINKED = "behind a link"
FOREIGN = "holding files that are not the run's"

_FOLDER = os.O_RDONLY | os.O_DIRECTORY


class Obstacle(Exception):
    """The folder must stay. The message says why."""


@contextlib.contextmanager
def opened(root: str, parts: Parts) -> Iterator[int]:
    """A folder below `root`, reached through no link. Raises OSError."""
    descriptor = os.open(root, _FOLDER)
    try:
        for part in parts:
            parent, descriptor = descriptor, os.open(part, _FOLDER | os.O_NOFOLLOW, dir_fd=descriptor)
            os.close(parent)
        yield descriptor
    finally:
        os.close(descriptor)


def count_records(cursor: Cursor) -> int:
    """How many were examined."""
    return cursor.streamed + len(cursor.identities) // 8 + (cursor.summary.count if cursor.summary else 0)


def inspect(root: str, parts: Parts, cursor: Cursor, catalog: Catalog) -> int:
    """How many files the folder holds, all of them the dump's and checked. Raises Obstacle or OSError."""
    path, place = os.path.join(root, *parts), layouts.locate(parts)
    assert place
    try:
        with opened(root, parts) as folder:
            listing = _listing(folder)
    except OSError as error:
        if error.errno in (errno.ELOOP, errno.ENOTDIR):
            raise Obstacle(LINKED) from error
        raise
    subfolders = listing.keys() & {name for source in place.sources for name in source.subfolders}
    files = {name: regular for name, regular in listing.items() if name not in subfolders}
    for below in subfolders:
        try:
            with opened(root, (*parts, below)) as folder:
                files |= {f"{below}/{name}": regular for name, regular in _listing(folder).items()}
        except NotADirectoryError as error:
            raise Obstacle(FOREIGN) from error
    found = FolderReader(path, place, catalog).read_each(list(listing), True, cursor.bookmarks)
    records = combine([records for _, records in found])
    unexamined = len(records.rows) > count_records(cursor) - cursor.streamed
    if records.problems or unexamined or not _is_unchanged(path, cursor):
        raise Obstacle(CHANGED)
    own = {name for source, records in found for name in source.own_files(path, set(files), records, catalog)}
    if not all(files.values()) or not files.keys() <= own:
        raise Obstacle(FOREIGN)
    return len(files)


def discard(root: str, parts: Parts, cursor: Cursor) -> Parts:
    """Take a folder that passed `inspect` out of the dump, and say where it went. Raises Obstacle or OSError."""
    # A rank's folder may be a disk of its own, and a rename cannot leave that.
    anchor = parts[:1] if layouts.rank_of(parts[:1]) is not None else ()
    name = DISCARDED + secrets.token_hex(8)
    with opened(root, parts[:-1]) as parent, opened(root, anchor) as target:
        if not _is_unchanged(os.path.join(root, *parts), cursor):
            raise Obstacle(CHANGED)
        os.rename(parts[-1], name, src_dir_fd=parent, dst_dir_fd=target)
        # A restarted job may have written there in the last moment. The rename itself sets the change time.
        after = folder_stamp(os.fsencode(os.path.join(root, *anchor, name)), cursor.growing)
        if (after[:2], after[3:]) != (cursor.stamp[:2], cursor.stamp[3:]):
            os.rename(name, parts[-1], src_dir_fd=target, dst_dir_fd=parent)
            raise Obstacle(CHANGED)
    if not anchor:  # here the folders above belong to the iteration too
        with contextlib.suppress(OSError):
            for depth in range(len(parts) - 1, 0, -1):
                with opened(root, parts[: depth - 1]) as parent:
                    os.rmdir(parts[depth - 1], dir_fd=parent)
    return (*anchor, name)


class Shredder:
    """Empties discarded folders in the background.

    On a file server, or a disk that trims as it deletes, each file takes milliseconds. One thread would fall
    behind the job, and the engine's own thread would stop checking.
    """

    def __init__(self, root: str) -> None:
        self.failure: tuple[Parts, OSError] | None = None
        """The latest, until its reader clears it."""
        self._root = root
        self._lock = threading.Lock()
        self._sizes: dict[Parts, int] = {}
        self._queue: deque[Parts] = deque()
        self._threads = 0

    @property
    def pending(self) -> dict[Parts, int]:
        """The folders that are still there, with their sizes."""
        return self._sizes.copy()

    def add(self, parts: Parts, size: int = 0) -> None:
        with self._lock:
            if parts in self._sizes:
                return
            self._sizes[parts] = size
            self._queue.append(parts)
            if self._threads < MAX_THREADS:
                threading.Thread(target=self._work, name="pruning", daemon=True).start()
                self._threads += 1

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._queue:
                    self._threads -= 1
                    return
                parts = self._queue.popleft()
            try:
                # The daemons of several hosts may share the folder, and another may be at the same work.
                with contextlib.suppress(FileNotFoundError), opened(self._root, parts[:-1]) as parent:
                    shutil.rmtree(parts[-1], dir_fd=parent)
            except OSError as error:
                self.failure = parts, error
            finally:
                del self._sizes[parts]


def _listing(folder: int) -> dict[str, bool]:
    """By name: whether it is a regular file."""
    with os.scandir(folder) as entries:
        return {entry.name: entry.is_file(follow_symlinks=False) for entry in entries}


def _is_unchanged(path: str, cursor: Cursor) -> bool:
    return not cursor.flaws and folder_stamp(os.fsencode(path), cursor.growing) == cursor.stamp
