"""Follows the Trainer's states from one checkpoint to the next, so that each logged value counts once."""

import heapq
import os
from collections.abc import Iterable, Mapping

import numpy as np
from msgspec import Struct

from dumpwatch import files
from dumpwatch.errors import UnreadableError
from dumpwatch.files import Problem, Stamp
from dumpwatch.sources.logs import trainer_state
from dumpwatch.sources.logs.track import Track
from dumpwatch.sources.logs.trainer_state import History
from dumpwatch.sources.logs.values import TagTable

NEWEST = 4
"""Each state repeats the earlier ones, so only so many of the latest, and of the furthest, are read."""
MAX_MARKS = 64
EVENTS_LAG_SECONDS = 600


class Mark(Struct, array_like=True):
    """The beginning of a history that has been read."""

    count: int
    digest: int
    writer: str


class Output(Struct, kw_only=True):
    """What is remembered of one output folder."""

    seen: dict[str, tuple[int, int]] = {}
    """The size and time of the states that are done."""
    marks: list[Mark] = []
    launches: int = 0

    def pending(self, stamps: Mapping[str, Stamp]) -> list[str]:
        """The states to read, the oldest first."""
        latest = heapq.nlargest(NEWEST, stamps, key=lambda path: stamps[path].modified)
        wanted = {*latest, *heapq.nlargest(NEWEST, stamps, key=trainer_state.saved_at)}
        versions = {path: (stamp.size, stamp.modified) for path, stamp in stamps.items()}
        self.seen = {path: each for path, each in versions.items() if path not in wanted or self.seen.get(path) == each}
        return sorted(stamps.keys() - self.seen.keys(), key=lambda path: (stamps[path].modified, path))

    def resume(self, folder: str, history: History) -> Mark:
        """Where the history's new values begin, and whose they are. One that forks from another is a new launch."""
        marks = sorted(self.marks, key=lambda mark: -mark.count)
        known = next((mark for mark in marks if history.goes_on_from(mark.count, mark.digest)), None)
        if known and (known.count == len(history) or known is next(m for m in marks if m.writer == known.writer)):
            return known
        self.launches += 1
        return Mark(known.count if known else 0, 0, os.path.join(folder, f"{trainer_state.NAME}:{self.launches}"))

    def advance(self, path: str, history: History, mark: Mark, count: int) -> None:
        self.marks = [*self.marks, Mark(count, history.digest(count), mark.writer)][-MAX_MARKS:]
        if count == len(history):
            self.finish(path, history)

    def finish(self, path: str, history: History) -> None:
        self.seen[path] = history.stamp.size, history.stamp.modified


class Histories:
    """The states that are being read, each parsed once."""

    def __init__(self, root: str, tags: TagTable) -> None:
        self._root, self._tags = root, tags
        self._parsed: dict[str, tuple[Stamp, History | Problem]] = {}

    def next(self, pending: Mapping[str, Stamp], errors: dict[str, Problem]) -> tuple[str, History] | None:
        """The oldest, or the shortest that it goes on from, since a copy may have changed their times."""
        histories = {}
        for path, stamp in pending.items():
            if isinstance(parsed := self._parse(path, stamp), Problem):
                errors[path] = parsed
            else:
                histories[path] = parsed
        if not histories:
            return None
        oldest = next(iter(histories.values()))
        earlier = (
            each for each in histories.items() if oldest.goes_on_from(len(each[1]), each[1].digest(len(each[1])))
        )
        return min(earlier, key=lambda each: len(each[1]))

    def release(self, path: str) -> None:
        del self._parsed[path]

    def _parse(self, path: str, stamp: Stamp) -> History | Problem:
        if path not in self._parsed or self._parsed[path][0] != stamp:
            try:
                self._parsed[path] = stamp, History(os.path.join(self._root, path), stamp, self._tags)
            except OSError as error:
                return files.problem(error)
            except UnreadableError as error:
                self._parsed[path] = stamp, files.problem(error)
        return self._parsed[path][1]


def is_in_events(history: History, tracks: Iterable[Track], tags: TagTable) -> bool:
    """Whether the same job wrote all of this to event files too, which hold it sooner and with its times."""
    losses = history.values[history.values["tag"] == tags.id("loss")]
    with np.errstate(over="ignore"):
        logged = dict(zip(losses["step"].tolist(), losses["value"].astype(np.float32).tolist(), strict=True))
    own = [track for track in tracks if track.opening and logged.get(track.opening[0]) == track.opening[1]]
    if not any(track.opening and track.opening[0] == losses["step"][0] for track in own):
        return False
    lags = history.stamp.modified / 1e9 < max(track.last_time for track in own) + EVENTS_LAG_SECONDS
    return lags or bool(max(track.reached for track in own) >= losses["step"][-1])
