"""How large a dump is. The work comes as generators, so that the caller can stop after any small piece."""

import contextlib
import os
from collections.abc import Iterator

from msgspec import Struct

from dumpwatch.pruning.removal import DISCARDED, count_records, opened
from dumpwatch.runs import RunReader
from dumpwatch.runs.reader import Cursor
from dumpwatch.sources import known, layouts
from dumpwatch.sources.paths import Parts, parts_of

PAGE = 256
MAX_DEPTH = 32
MAX_MEASURED = 50_000
"""Files of iterations that one census looks at. The others are estimated until the next."""
LOOKS_PER_SECOND = 50
"""The mean rate at which files outside the iterations' folders are looked at."""
SAMPLE_SECONDS = 60
MAX_OVERHEAD = 16_384


class IterationFolder(Struct, gc=False):
    """The folder of one iteration of one graph on one rank."""

    key: bytes
    rank: int
    iteration: int
    executions: tuple[int, ...]
    stamp: int
    """A hash of the folder's stamp."""
    checked: bool
    streamed: bool = False
    """It holds many iterations, of which `iteration` is the first."""
    size: int = 0
    measured: bool = False
    gone: bool = False
    """Deleted, really or in a dry run."""
    obstacle: str | None = None
    """Why it could not be deleted."""
    retry_at: float = 0.0


class Census:
    """An iteration's size is estimated from its cursor, at no cost to the file system, unless it must be exact."""

    def __init__(self, reader: RunReader, ranks: frozenset[int] | None) -> None:
        self.total = 0
        self.folders: dict[bytes, IterationFolder] = {}
        self.leftovers: list[Parts] = []
        """Folders that were discarded and not yet emptied when a daemon ended."""
        self._reader = reader
        self._root = reader.root
        self._ranks = ranks
        self._overhead = 128.0
        """Bytes on disk for each record beyond its elements: a header, or a line of statistics."""
        self._rest = 0
        self._rest_at = self._sample_at = float("-inf")
        self._rest_seconds = 0.0

    def take(self, now: float, *, listed: bool, exact: bool, eager: bool) -> Iterator[None]:
        """Bring `total` up to date, and `folders` too if `listed`."""
        if now >= self._rest_at + max(self._rest_seconds, 1 if eager else 5 if exact else 60):
            yield from self._measure_rest(now)
        folders: dict[bytes, IterationFolder] = {}
        total, room, sample = self._rest, MAX_MEASURED if exact else 0, None
        after = b""
        while cursors := self._reader.cursors(after, PAGE):
            after = cursors[-1][0]
            for key, cursor in cursors:
                if (folder := self._iteration_folder(key, cursor)) is None:
                    continue
                records = count_records(cursor)
                if folder.checked and records and not folder.gone:
                    sample = key, cursor
                if cursor.stamp and room > 0 and not folder.measured:
                    folder.size, folder.measured = 0, True
                    for _, size in self._walk(parts_of(key)):
                        folder.size += size
                        room -= 1
                        yield
                elif not folder.measured:
                    folder.size = cursor.size + int(records * self._overhead)
                total += folder.size
                if listed:
                    folders[key] = folder
            yield
        self.total, self.folders = total, folders
        if sample and (eager or self._sample_at < 0) and now >= self._sample_at + SAMPLE_SECONDS:
            self._sample_at = now
            yield from self._learn_overhead(*sample)

    def _iteration_folder(self, key: bytes, cursor: Cursor) -> IterationFolder | None:
        earlier, stamp = self.folders.get(key), hash(cursor.stamp)
        if earlier and cursor.stamp and earlier.stamp == stamp:
            earlier.checked, earlier.executions = not cursor.flaws, cursor.executions
            return earlier
        place = layouts.locate(parts_of(key))
        if not place or place.iteration is None or not self._is_ours(place.rank):
            return None
        checked = bool(cursor.stamp) and not cursor.flaws
        return IterationFolder(
            key, place.rank, place.iteration, cursor.executions, stamp, checked, bool(cursor.streamed)
        )

    def _is_ours(self, rank: int | None) -> bool:
        return self._ranks is None or rank is None or rank in self._ranks

    def _measure_rest(self, now: float) -> Iterator[None]:
        """Graphs, constants, folders that have no iterations, and whatever else the user keeps there."""
        total, looks = 0, 0.0
        for name, size in self._walk(()):
            total += size
            looks += 1 if name else 0.1
            yield
        self._rest, self._rest_at, self._rest_seconds = total, now, looks / LOOKS_PER_SECOND

    def _learn_overhead(self, key: bytes, cursor: Cursor) -> Iterator[None]:
        total = 0
        for name, size in self._walk(parts_of(key)):
            total += size if known.recognises(name) else 0
            yield
        if total >= cursor.size and total:
            self._overhead = min((total - cursor.size) / count_records(cursor), MAX_OVERHEAD)

    def _walk(self, top: Parts) -> Iterator[tuple[str, int]]:
        """The names and sizes of the files below a folder, but not behind links or in the folders of iterations.

        What is passed over comes as an empty name.
        """
        todo = [top]
        while todo:
            parts = todo.pop()
            with (
                contextlib.suppress(OSError),
                opened(self._root, parts) as descriptor,
                os.scandir(descriptor) as entries,
            ):
                for entry in entries:
                    if entry.is_dir(follow_symlinks=False):
                        below = (*parts, entry.name)
                        if entry.name.startswith(DISCARDED):
                            self.leftovers += [below] if len(below) <= 2 and below not in self.leftovers else []
                        elif (
                            len(below) < MAX_DEPTH
                            and not layouts.is_iteration(below)
                            and self._is_ours(layouts.rank_of(below))
                        ):
                            todo.append(below)
                        yield "", 0
                    else:
                        with contextlib.suppress(FileNotFoundError):
                            yield entry.name, entry.stat(follow_symlinks=False).st_size
