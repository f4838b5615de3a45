"""Finds the pipeline files at the top of a dump folder, which may be huge, or absent."""

import contextlib
import itertools
import os
import time

from dumpwatch.files import Stamp, stamp_if_there
from dumpwatch.pipeline.documents import COUNTERS, FILE_NAME

MAX_RANKS = 4096
ENTRIES_LISTED_PER_SECOND = 2000
RELIST_SECONDS = 60
"""Even if the folder looks unchanged, since a network file system caches its times."""


class Folder:
    def __init__(self, root: str, ranks: frozenset[int] | None) -> None:
        self.root = root
        self.counters: dict[int, str] = {}
        self.profiles: dict[int, str] = {}
        self.refused: str | None = None
        """A file that was left out, because there are too many ranks."""
        self._ranks = ranks
        self._guesses = itertools.cycle(sorted(ranks) if ranks else range(64))
        self._stamp: Stamp | None = None
        self._unlisted = True
        self._listed_at = float("-inf")
        self._rest_seconds = 0.0

    def look(self, now: float) -> bool:
        """Bring the names up to date, and say whether any entry may have been replaced since the last look."""
        if not (stamp := stamp_if_there(self.root)):
            return False
        # A second change within one tick of the file system's clock leaves the time as it is.
        changed = stamp != self._stamp or abs(time.time() - stamp.modified / 1e9) < 2
        self._stamp = stamp
        self._unlisted |= changed
        if now - self._listed_at >= self._rest_seconds + (0 if self._unlisted else RELIST_SECONDS):
            self._list(now)
        elif self._unlisted:
            self._guess()
        return changed

    def _list(self, now: float) -> None:
        count = 0
        with contextlib.suppress(OSError), os.scandir(self.root) as entries:
            for entry in entries:
                count += 1
                if match := FILE_NAME.fullmatch(entry.name):
                    names, rank = self.counters if match[1] == "counters" else self.profiles, int(match[2])
                    if self._ranks is not None and rank not in self._ranks:
                        continue
                    if rank in names or len(names) < MAX_RANKS:
                        names[rank] = entry.name
                    else:
                        self.refused = self.refused or entry.name
        self._unlisted = False
        self._listed_at = now
        self._rest_seconds = count // ENTRIES_LISTED_PER_SECOND

    def _guess(self) -> None:
        """Between the rare listings of a huge folder, ask for a few likely names. Ranks come in unbroken series."""
        first = min(self._ranks) if self._ranks else 0
        for rank in (first, max(self.counters, default=first) + 1, *itertools.islice(self._guesses, 4)):
            while (
                rank not in self.counters
                and (self._ranks is None or rank in self._ranks)
                and len(self.counters) < MAX_RANKS
                and os.path.lexists(os.path.join(self.root, COUNTERS.format(rank)))
            ):
                self.counters[rank] = COUNTERS.format(rank)
                rank += 1
