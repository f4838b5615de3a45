"""Records that were found and wait to be examined, in each rank's order of events."""

import heapq
import itertools
from collections import deque
from collections.abc import Callable

from dumpwatch.engine.discovery.folder import Folder
from dumpwatch.engine.discovery.segments import Segment
from dumpwatch.sources.source import Place

MAX_HELD = 60_000
"""Past this many records, only a folder's place in the queue is kept, and it is read again when its turn comes."""

Key = tuple[int, int, int]
LAST = 1 << 62


class Backlog:
    def __init__(self, read_again: Callable[[Folder], list[Segment]]) -> None:
        self._read_again = read_again
        self._held = 0
        self._parked: dict[Folder, int] = {}
        self._parked_records = 0
        self._segments: dict[Folder, list[Segment]] = {}
        """Each folder's, the earliest last."""
        self._begun: set[Folder] = set()
        """Those of which a part has been handed out. Reading a large one again for each part would be quadratic."""
        self._keys: dict[Folder, Key] = {}
        """Each folder's current entry in its rank's heap; other entries are stale."""
        self._heaps: dict[int, list[tuple[Key, int, Folder]]] = {}
        self._turns: deque[int] = deque()
        self._midway: Folder | None = None
        """The folder of the segment that was handed out last, if that had to be cut."""
        self._serial = itertools.count()
        self._lanes: dict[str, int] = {}
        """Numbered as they are found. A rank's lanes are handed out one after another."""

    def __len__(self) -> int:
        return self._held + self._parked_records

    @property
    def full(self) -> bool:
        return bool(self._parked) or self._held > MAX_HELD

    def is_parked(self, folder: Folder) -> bool:
        return folder in self._parked

    def has(self, rank: int) -> bool:
        return rank in self._heaps

    def add(self, folder: Folder, segments: list[Segment]) -> None:
        if segments:
            self._held += sum(len(segment.rows) for segment in segments)
            own = self._segments.setdefault(folder, [])
            own += segments
            own.sort(key=lambda segment: self._key(segment.place, segment.start))
            own.reverse()
            self._enter(folder, own[-1].place, own[-1].start)

    def relieve(self, folder: Folder) -> None:
        """Park a folder if too much is held. None of its records may be out for examination."""
        stays = folder is self._midway or (
            folder.queued >= MAX_HELD // 8 and (folder in self._begun or len(self._segments) == 1)
        )
        if self._held > MAX_HELD and folder.queued and folder in self._segments and not stays:
            count = sum(len(segment.rows) for segment in self._segments.pop(folder))
            self._held -= count
            self._park(folder, count)

    def add_unread(self, folder: Folder, place: Place, start: int, count: int) -> None:
        """Park a folder that holds about `count` records."""
        self._enter(folder, place, start)
        self._park(folder, count)

    def _park(self, folder: Folder, count: int) -> None:
        self._parked_records += count
        self._parked[folder] = count
        folder.start_over()
        folder.queued = count

    def discard(self, folder: Folder) -> None:
        self._held -= sum(len(segment.rows) for segment in self._segments.pop(folder, ()))
        self._parked_records -= self._parked.pop(folder, 0)
        self._keys.pop(folder, None)
        self._begun.discard(folder)
        folder.start_over()

    def take(self, limit: int) -> list[tuple[Folder, Segment]]:
        """At most `limit` records. Ranks take turns of a whole segment, so that they advance together."""
        taken = []
        while self._turns and limit > 0:
            rank = self._turns[0]
            if found := self._next(self._heaps[rank], limit):
                taken.append(found)
                limit -= len(found[1].rows)
            if not self._front(self._heaps[rank]):
                del self._heaps[self._turns.popleft()]
            elif not self._midway:
                self._turns.rotate(-1)
        return taken

    def _key(self, place: Place, start: int) -> Key:
        """Loose files come last, so that they join a step of the dump beside which they lie."""
        is_loose = place.iteration is None and not place.timed
        return LAST if is_loose else self._lanes.setdefault(place.worker, len(self._lanes)), start, place.iteration or 0

    def _enter(self, folder: Folder, place: Place, start: int) -> None:
        rank, key = place.rank, self._key(place, start)
        if rank not in self._heaps:
            self._heaps[rank] = []
            self._turns.append(rank)
        self._keys[folder] = key
        heapq.heappush(self._heaps[rank], (key, next(self._serial), folder))

    def _front(self, heap: list[tuple[Key, int, Folder]]) -> Folder | None:
        while heap and self._keys.get(heap[0][2]) != heap[0][0]:
            heapq.heappop(heap)
        return heap[0][2] if heap else None

    def _next(self, heap: list[tuple[Key, int, Folder]], limit: int) -> tuple[Folder, Segment] | None:
        while (folder := self._front(heap)) in self._parked:
            self.discard(folder)
            self.add(folder, self._read_again(folder))
        if folder is None:
            return None
        own = self._segments[folder]
        segment = own.pop()
        self._begun.add(folder)
        self._midway = folder if len(segment.rows) > limit and segment.asks is None else None
        if self._midway:
            own.append(segment.part(limit, None))
            self._held -= limit
            return folder, segment.part(0, limit)  # the rest keeps its place in the queue
        heapq.heappop(heap)
        self._held -= len(segment.rows)
        if own:
            self._enter(folder, own[-1].place, own[-1].start)
        else:
            del self._segments[folder], self._keys[folder]
            self._begun.remove(folder)
        return folder, segment
