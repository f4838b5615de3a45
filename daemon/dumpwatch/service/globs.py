"""Turns a run whose path is a glob into one run per folder."""

import glob
import logging
import os
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence

from msgspec.structs import replace

from dumpwatch.config import Run
from dumpwatch.errors import printable
from dumpwatch.model import RunStatus
from dumpwatch.runs import RunView
from dumpwatch.sources import layouts

log = logging.getLogger(__name__)

MAX_MATCHES = 100
"""Of more folders than this, every live one is watched, and those that were written last fill the room that is left."""
LIVE_SECONDS = 600.0
"""A folder is live for so long after it was seen to change."""
LOOK_SECONDS = 0.03
"""What one match may spend on each of its two ways of looking at too many folders."""

Matches = Mapping[str, list[str]]


class _Candidate:
    """A folder that matches. It is live if a sign of it changes, which needs no agreement between clocks."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.written: float | None = None
        """The latest time of a file or folder in it; None until it has been looked at."""
        self.live_until = float("-inf")
        self._signs: dict[str, float] = {}

    def note(self, sign: str, value: float, now: float) -> None:
        if self._signs.setdefault(sign, value) != value:
            self._signs[sign], self.live_until = value, now + LIVE_SECONDS

    def look(self, thorough: bool) -> Iterator[None]:
        """A glance finds a job that adds steps or appends. One that overwrites old steps takes a thorough look."""
        latest = 0.0
        for written in layouts.write_times(self.path, thorough):
            latest = max(latest, written)
            yield
        self.written = max(latest, self.written or 0.0)
        self.note("thorough look" if thorough else "glance", latest, time.monotonic())


class Matcher:
    """Chooses the folders to watch. It blocks, and one thread at a time may use it."""

    def __init__(self) -> None:
        self._candidates: dict[str, _Candidate] = {}
        self._rounds: dict[bool, Iterator[None]] = {}

    def match(self, patterns: Iterable[str], watched: Mapping[str, RunStatus]) -> dict[str, list[str]]:
        """The folders for each pattern. `watched` has the runs that are being checked, by their folders."""
        found = {each: [*map(os.path.normpath, glob.iglob(os.path.join(each, "")))] for each in patterns}
        known, now = self._candidates, time.monotonic()
        self._candidates = {path: known.get(path) or _Candidate(path) for paths in found.values() for path in paths}
        unfinished = {path for path, status in watched.items() if status.backlog}
        for path in watched.keys() & self._candidates.keys() - unfinished:
            if watched[path].scanned_at:
                self._candidates[path].note("tensors", watched[path].checked.tensors, now)
        self._look_at([self._candidates[path] for paths in found.values() if paths[MAX_MATCHES:] for path in paths])

        def choose(paths: list[str]) -> list[str]:
            live = {path for path in paths if path in unfinished or self._candidates[path].live_until > now}
            by_age = sorted(set(paths) - live, key=lambda path: (self._candidates[path].written or 0.0, path))
            return sorted([*live, *by_age[::-1][: max(MAX_MATCHES - len(live), 0)]])

        return {pattern: choose(paths) for pattern, paths in found.items()}

    def _look_at(self, candidates: list[_Candidate]) -> None:
        """New folders get a glance at once. All others take turns, so the cost does not grow with the dumps."""
        for candidate in candidates:
            if candidate.written is None:
                deque(candidate.look(thorough=False), 0)
        for thorough in (False, True):
            deadline = time.monotonic() + LOOK_SECONDS
            work = self._rounds.pop(thorough, None) or _round(candidates, thorough)
            if any(time.monotonic() >= deadline for _ in work):
                self._rounds[thorough] = work


def _round(candidates: list[_Candidate], thorough: bool) -> Iterator[None]:
    for candidate in candidates:
        yield from candidate.look(thorough)


def announce(before: Matches, matches: Matches) -> None:
    for pattern, found in matches.items():
        if not found and before.get(pattern, True):
            log.warning("%s matches no folder yet", printable(pattern))
        elif len(found) >= MAX_MATCHES > len(before.get(pattern, ())):
            log.warning("%s: past %d folders, finished jobs give way to newer ones", printable(pattern), MAX_MATCHES)


def unmatched(configured: Sequence[Run], matches: Matches) -> Iterator[RunView]:
    """A glob with no match stands in for its runs, so that a slip in it does not look like peace."""
    for path in {run.path for run in configured if matches.get(run.path) == []}:
        shown = printable(path)
        status = RunStatus(name=shown, path=shown, problem=f"{shown} matches no folder yet", awaited=True)
        yield RunView(status=status, root=path)


def resolve(configured: Sequence[Run], matches: Matches) -> list[Run]:
    """The runs to watch. A folder that has a `[[run]]` of its own keeps it."""
    runs = {run.name: run for run in configured if not run.is_glob}
    paths = {run.path for run in runs.values()}
    for pattern in configured:
        fixed = pattern.path
        while glob.has_magic(fixed):
            fixed = os.path.dirname(fixed)
        for path in matches.get(pattern.path, ()):
            if path not in paths:
                paths.add(path)
                name = os.path.join(pattern.name, printable(os.path.relpath(path, fixed)))
                name = printable(path) if name in runs else name
                runs[name] = replace(pattern, path=path, name=name)
    return list(runs.values())
