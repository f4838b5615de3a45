"""Looks at the cold folders in turn, and tries unreadable files again."""

import os
from collections.abc import Collection, Iterator, Mapping

from dumpwatch.files import folder_stamp
from dumpwatch.sources import layouts
from dumpwatch.sources.paths import Parts, parts_of
from dumpwatch.store import RunStore
from dumpwatch.store.schema import Cursor

SWEEP_FOLDERS = 50
SWEEP_SECONDS = 0.5
RETRY_FOLDERS = 8
RETRY_SECONDS = 15.0
"""How often unreadable files are tried again although they look the same, since the fault may have been ours."""
ACTIVE_SECONDS = 120.0


class Sweep:
    def __init__(self, root: str, store: RunStore) -> None:
        self.retry: set[Parts] = set()
        """The folders whose unreadable files have their turn."""
        self._root = root
        self._store = store
        self._swept = b""
        self._sweep_at = self._retry_at = 0.0
        self._retries = 0

    def due(self, now: float, flawed: Collection[bytes], found_at: Mapping[int, float]) -> Iterator[Parts]:
        """The folders that a scan should visit beside the hot ones. `found_at` is by rank."""
        if now < self._sweep_at:
            return
        self._sweep_at = now + SWEEP_SECONDS
        cursors = self._store.cursors(self._swept, SWEEP_FOLDERS)
        self._swept = cursors[-1][0] if len(cursors) == SWEEP_FOLDERS else b""
        yield from (parts_of(key) for key, cursor in cursors if self._is_stale(key, cursor))
        troubled = list(flawed)
        yield from map(parts_of, troubled[-RETRY_FOLDERS:])
        if troubled and now >= self._retry_at:
            self._retry_at = now + RETRY_SECONDS
            self._retries += RETRY_FOLDERS
            self.retry = {parts_of(troubled[(self._retries + n) % len(troubled)]) for n in range(RETRY_FOLDERS)}
            yield from self.retry
        for rank, found in found_at.items():
            if now - found < ACTIVE_SECONDS:
                yield from layouts.announced(self._root, rank)

    def _is_stale(self, key: bytes, cursor: Cursor) -> bool:
        path = os.path.join(os.fsencode(self._root), key)
        try:
            return bool(cursor.flaws) or folder_stamp(path, cursor.growing) != cursor.stamp
        except OSError:
            return True
