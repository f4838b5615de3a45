"""All the logs below one run's folder, as one stream of steps."""

import heapq
import json
import os
import re
import time
from typing import NamedTuple

import numpy as np
from msgspec import Struct, convert, to_builtins
from msgspec.structs import replace

from dumpwatch import files, table
from dumpwatch.errors import UnreadableError, printable
from dumpwatch.files import Problem, Stamp
from dumpwatch.sources.logs import checkpoints, event_file, job_files, trainer_state, writers
from dumpwatch.sources.logs.checkpoints import Histories, Output
from dumpwatch.sources.logs.gaps import gap
from dumpwatch.sources.logs.search import RANK, Search
from dumpwatch.sources.logs.tensors import Tensors
from dumpwatch.sources.logs.track import MAX_RESTARTS, Steps, Track
from dumpwatch.sources.logs.trainer_state import History
from dumpwatch.sources.logs.values import MAX_TAGS, TagTable
from dumpwatch.sources.logs.writers import EventFile, Writers, name_of
from dumpwatch.sources.records import Stretch
from dumpwatch.table import Catalog

MAX_FILES = 2000
WATCHED_FILES = 64
CUT_SECONDS = 300.0
"""tensorboardX writes whole buffers, and may leave a record cut off for two minutes."""

_TOO_MANY_RESTARTS = (
    f"its steps fall back more than {MAX_RESTARTS} times, so the rest is not read; "
    "log with a step that counts on through the whole job"
)
_TOO_MANY_TAGS = f"the run's logs have more than {MAX_TAGS:,} tags, so the rest is not read; log fewer"


class Bookmark(Struct, kw_only=True):
    """Paths start from the run's folder."""

    files: dict[str, EventFile] = {}
    outputs: dict[str, Output] = {}
    tracks: dict[str, Track] = {}


class _Found(NamedTuple):
    writer: str
    steps: Steps
    more: bool


class LogStream:
    def __init__(self, root: str, catalog: Catalog) -> None:
        self.growing: tuple[str, ...] = ()
        self._root, self._catalog = root, catalog
        self._search = Search(root)
        self._tags = TagTable()
        self._tensors = Tensors(catalog, self._tags)
        self._histories = Histories(root, self._tags)
        self._stamps: dict[str, Stamp] = {}
        """Of the logs, at the latest listing."""
        self._errors: dict[str, Problem] = {}
        """The files that could not be read since then."""
        self._is_new = False
        self._state, self._packed = Bookmark(), b""

    def claim(self, names: list[str]) -> list[str]:
        self._search.look(names)
        self._stamps, self._is_new = {}, True
        self._errors = {path: files.problem(error) for path, error in self._search.closed.items()}
        for path in sorted(self._search.logs):
            if len(self._stamps) == MAX_FILES:
                reason = f"the run has more than {MAX_FILES:,} logs; point dumpwatch at the folder of one job"
                self._errors[path] = Problem("unreadable", reason)
                break
            try:
                self._stamps[path] = files.stamp(os.path.join(self._root, path))
            except OSError as error:
                self._errors[path] = files.problem(error)
        latest = heapq.nlargest(WATCHED_FILES, self._stamps, key=lambda path: self._stamps[path].modified)
        self.growing = (*self._search.watched, *sorted(latest))
        own = [path for path in self._search.logs if "/" not in path]
        return [*own, *job_files.among(self._root, names, self._search.folders)] if self._stamps else own

    def read(self, names: list[str], bookmark: bytes, limit: int, final: bool) -> Stretch:
        if bookmark != self._packed:
            self._state = _unpack(bookmark)
        if self._is_new:
            self._admit_files()
            self._is_new = False
        found = self._read_events(limit) or self._read_states(limit)
        state = self._state
        self._packed = _pack(state) if state.files or state.outputs else b""
        nothing = np.zeros(0, np.int64)
        stretch = Stretch(
            rows=table.blank(0),
            iterations=nothing,
            times=nothing,
            launch="",
            bookmark=self._packed,
            left=self._left() if found else 0,
            problems=self._problems(),
            gap=gap(state.tracks, self._catalog.tags),
        )
        if not found:
            return stretch
        track, values = state.tracks[found.writer], found.steps.values
        return replace(
            stretch,
            rows=self._tensors.rows(found.steps, track),
            iterations=values["step"].copy(),
            times=(values["time"] * 1e6).astype(np.int64),
            launch=printable(found.writer) + (f", restart {track.restarts}" if track.restarts else ""),
            series=printable(track.series) if track.loss else "no loss",
            rank=track.rank,
            whole=final or found.more,
        )

    def _left(self) -> int:
        seen = {path for output in self._state.outputs.values() for path in output.seen}
        states = self._stamps.keys() - self._state.files.keys() - seen - self._errors.keys()
        return len(states) + sum(writers.estimate(file, stamp) for _, file, stamp in self._unread())

    # Event files

    def _admit_files(self) -> None:
        """Give each new file its writer. One that was begun again in place is new too."""
        state = self._state
        paths = [path for path in self._stamps if os.path.basename(path) != trainer_state.NAME]
        for path in paths:
            if (file := state.files.get(path)) is None or file.size != self._stamps[path].size:
                self._notice_rewriting(path, file)
        if any(path not in state.files for path in paths):
            known = Writers(paths)
            for path in sorted(paths, key=lambda path: (name_of(path).begun, name_of(path).number, path.count("/"))):
                file = state.files.get(path)
                writer, prefix = known.admit(path, file.writer if file else None)
                if not file:
                    state.files[path] = EventFile(writer, prefix, 0)
                    state.tracks.setdefault(writer, _track_in(known.home(path), name_of(path).rank))
                    self._notice_rewriting(path, state.files[path])
        if len(state.files) > 2 * MAX_FILES:  # a file that has gone may come back, so it is remembered while it can be
            state.files = {path: file for path, file in state.files.items() if path in self._stamps}

    def _notice_rewriting(self, path: str, file: EventFile | None) -> None:
        try:
            fingerprint = event_file.fingerprint(os.path.join(self._root, path)) if file else 0
        except (OSError, UnreadableError) as error:
            self._errors[path] = files.problem(error)
            return
        if file and fingerprint and file.fingerprint not in (0, fingerprint):
            self._state.files[path] = EventFile(file.writer, file.prefix, fingerprint)
            self._state.tracks[file.writer].restart()
        elif file and fingerprint:
            file.fingerprint = fingerprint

    def _unread(self) -> list[tuple[str, EventFile, Stamp]]:
        files, tracks = self._state.files, self._state.tracks
        return [
            (path, file, stamp)
            for path, file in files.items()
            if (stamp := self._stamps.get(path)) and stamp.size != file.size and path not in self._errors
            if not self._refusal(tracks[file.writer])
        ]

    def _refusal(self, track: Track) -> str | None:
        if track.restarts >= MAX_RESTARTS:
            return _TOO_MANY_RESTARTS
        return _TOO_MANY_TAGS if len(self._tags) > MAX_TAGS else None

    def _read_events(self, limit: int) -> _Found | None:
        """From the first writer that has anything new."""
        unread = self._unread()
        for writer in dict.fromkeys(file.writer for _, file, _ in unread):
            own = [each for each in unread if each[1].writer == writer]
            before = [file.offset for _, file, _ in own]
            batch = writers.read(self._root, own, limit, self._tags, self._errors)
            steps = self._state.tracks[writer].advance(batch.values, self._tags, self._catalog.tags, batch.more)
            batch.commit(steps.taken)
            if before != [file.offset for _, file, _ in own]:
                return _Found(writer, steps, batch.more or steps.taken < len(batch.values))
        return None

    # The Trainer's states

    def _read_states(self, limit: int) -> _Found | None:
        state, by_folder = self._state, dict[str, dict[str, Stamp]]()
        for path, stamp in self._stamps.items():
            if os.path.basename(path) == trainer_state.NAME:
                by_folder.setdefault(trainer_state.output_folder(path), {})[path] = stamp
        for folder, stamps in by_folder.items():
            output = state.outputs.setdefault(folder, Output())
            pending = {path: stamps[path] for path in output.pending(stamps) if path not in self._errors}
            while len(self._tags) <= MAX_TAGS and (chosen := self._histories.next(pending, self._errors)):
                path, history = chosen
                found = self._read_state(folder, path, history, limit, set(by_folder))
                if path in output.seen:
                    self._histories.release(path)
                if found:
                    return found
                del pending[path]
        return None

    def _read_state(self, folder: str, path: str, history: History, limit: int, folders: set[str]) -> _Found | None:
        state, output = self._state, self._state.outputs[folder]
        writers = {file.writer for file in state.files.values() if _owner(file.writer, folders) in (folder, None)}
        if checkpoints.is_in_events(history, map(state.tracks.__getitem__, writers), self._tags) or not len(history):
            output.finish(path, history)
            return None
        mark = output.resume(folder, history)
        track = state.tracks.setdefault(mark.writer, _track_in(os.path.join(folder, trainer_state.NAME, "")))
        if mark.count == len(history):
            output.finish(path, history)
            return None
        if refusal := self._refusal(track):
            self._errors[path] = Problem("unreadable", refusal)
            return None
        end = min(mark.count + max(limit, 256), len(history))
        steps = track.advance(history.values[mark.count : end], self._tags, self._catalog.tags, end < len(history))
        output.advance(path, history, mark, mark.count + steps.taken)
        return _Found(mark.writer, steps, True)

    def _problems(self) -> dict[str, Problem]:
        problems = {}
        for path, file in self._state.files.items():
            if path not in self._stamps:
                continue
            refusal = self._stamps[path].size != file.size and self._refusal(self._state.tracks[file.writer])
            if lasting := refusal or (file.fault and f"{file.fault}; it was passed over, and the rest is checked"):
                problems[path] = Problem("unreadable", lasting, stands_alone=True)
            elif file.tail:
                patience = min(max(self._stamps[path].modified / 1e9 + CUT_SECONDS - time.time(), 0), CUT_SECONDS)
                problems[path] = Problem("incomplete", f"{file.tail}; all before it is checked", patience, True)
        return problems | {path: _alone(problem) for path, problem in self._errors.items()}


def _alone(problem: Problem) -> Problem:
    """The other logs may never stand still. A state that is cut off is most likely being written."""
    return replace(problem, stands_alone=True, patience=None if problem.kind == "unreadable" else 1.0)


def _pack(state: Bookmark) -> bytes:
    """The standard library's JSON takes a NaN, and paths that are not UTF-8."""
    return json.dumps(to_builtins(state), separators=(",", ":")).encode()


def _unpack(bookmark: bytes) -> Bookmark:
    return convert(json.loads(bookmark), Bookmark) if bookmark else Bookmark()


def _track_in(home: str, rank: int | None = None) -> Track:
    """Starts of one job log side by side, in folders that differ by a time or a number."""
    parts = home.split("/")
    ranks = [int(match[1]) for part in parts if (match := RANK.fullmatch(part))]
    above = [part for part in parts if not RANK.fullmatch(part)][:-1]
    return Track(rank=ranks[-1] if ranks else rank or 0, series="logs in " + re.sub("[0-9]+", "", "/".join(above)))


def _owner(path: str, folders: set[str]) -> str | None:
    """The innermost of the folders that holds the path."""
    return max((each for each in folders if path.startswith(os.path.join(each, ""))), key=len, default=None)
