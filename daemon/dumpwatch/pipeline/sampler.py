"""Samples the counter files of one run, and writes its profiling files."""

import contextlib
import logging
import os
import re
import tempfile
import threading
import time
from pathlib import Path

from dumpwatch.errors import UnreadableError, printable
from dumpwatch.files import Stamp, read_bytes, stamp_if_there
from dumpwatch.model import Unreadable
from dumpwatch.pipeline import counters, documents, history, profiling
from dumpwatch.pipeline.documents import PROFILING
from dumpwatch.pipeline.folder import MAX_RANKS, Folder
from dumpwatch.pipeline.history import History
from dumpwatch.pipeline.status import PipelineStatus, RankPipeline, Ring, Settings

log = logging.getLogger(__name__)

FLUSH_SECONDS = 5
PROFILE_BYTES_PER_SECOND = 100_000
"""Large profiling files are read and written this much less often."""
QUIET_SECONDS = 10
QUIET_FILES_PER_SAMPLE = 2
MAX_CAUSES_LOGGED = 1000


class Sampler:
    """`sample` and `flush` take turns by a lock; `status`, `profiling` and `rings` never wait for them."""

    def __init__(self, root: str, output: Path, settings: Settings, ranks: frozenset[int] | None = None) -> None:
        self.status = PipelineStatus()
        self._folder = Folder(root, ranks)
        self._output = output
        self._settings = settings
        self._lock = threading.Lock()
        self._histories: dict[int, History] = {}
        self._contents: dict[int, tuple[int | str, float]] = {}
        """By rank: the hash of its file or why that cannot be read, and since when."""
        self._profiles: dict[int, RankPipeline] = {}
        self._profile_stamps: dict[int, tuple[Stamp, float]] = {}
        self._unflushed: set[int] = set()
        self._flush_at: dict[int, float] = {}
        self._turn = 0
        self._errors = 0
        self._unreadable: dict[str, str] = {}
        self._logged: set[tuple[str, str]] = set()
        for pattern in (PROFILING.format("*"), f".{PROFILING.format('*')}*"):
            for earlier in output.glob(pattern):
                with contextlib.suppress(OSError):
                    earlier.unlink()

    def sample(self, now: float) -> None:
        """Read what has changed. `now` is a monotonic time in seconds. Never raises on account of a file."""
        with self._lock:
            changed = self._folder.look(now)
            if (refused := self._folder.refused) and refused not in self._unreadable:
                cause = f"the run has more than the limit of {MAX_RANKS:,} ranks; share them out with `ranks`"
                self._skip(refused, UnreadableError(cause))
            self._turn += 1
            quiet = []
            for rank in self._folder.counters:
                if changed or rank not in self._contents or now - self._contents[rank][1] < QUIET_SECONDS:
                    self._read_counters(rank, now)
                else:
                    quiet.append(rank)
            # A rename would have changed the folder, but someone may write in place.
            for rank in self._in_turn(quiet):
                self._read_counters(rank, now)
            for rank in self._in_turn(list(self._folder.profiles)):
                self._read_profile(rank, now)
            self._publish(now)
            if self._unflushed:
                rank = min(self._unflushed, key=lambda rank: self._flush_at.get(rank, float("-inf")))
                if now >= self._flush_at.get(rank, now):
                    self._flush_at[rank] = now + FLUSH_SECONDS + self._write(rank) / PROFILE_BYTES_PER_SECOND

    def flush(self) -> None:
        """Write every profiling file. A failure is logged, not raised."""
        with self._lock:
            for rank in list(self._histories):
                self._write(rank)

    def profiling(self, rank: int) -> bytes:
        """The profiling file of a rank of `status`; empty if there is nothing to put in one."""
        name = self._folder.profiles.get(rank, PROFILING.format(rank))
        past = self._histories.get(rank)
        ours = (past.window[-1], history.rings(rank, list(past.ring)), self._settings.sample_seconds) if past else None
        try:
            own = read_bytes(os.path.join(self._folder.root, name), profiling.MAX_BYTES)
            return profiling.render(*ours, own) if ours else own
        except (OSError, UnreadableError):
            # If the job's file is there and bad, `_read_profile` reports it.
            return profiling.render(*ours, None) if ours else b""

    def rings(self) -> list[Ring]:
        return [ring for rank, past in sorted(self._histories.items()) for ring in history.rings(rank, list(past.ring))]

    def _in_turn(self, ranks: list[int]) -> list[int]:
        start = self._turn * QUIET_FILES_PER_SAMPLE
        return [ranks[(start + step) % len(ranks)] for step in range(min(QUIET_FILES_PER_SAMPLE, len(ranks)))]

    def _read_counters(self, rank: int, now: float) -> None:
        name = self._folder.counters[rank]
        path = os.path.join(self._folder.root, name)
        try:
            content = read_bytes(path, counters.MAX_BYTES)
        except FileNotFoundError:
            self._is_news(rank, "absent", now)
            self._unreadable.pop(name, None)
            return
        except (OSError, UnreadableError) as error:
            if self._is_news(rank, documents.reason(error), now):
                self._skip(name, error)
            return
        if not self._is_news(rank, hash(content), now):
            return
        past = self._histories.get(rank)
        if past is None:
            past = History(rank, name, self._settings.history_samples)
            now -= age_seconds(path, least=QUIET_SECONDS)
        try:
            past.add(counters.parse(content), now)
        except UnreadableError as error:
            self._skip(name, error)
            return
        self._histories[rank] = past
        self._unreadable.pop(name, None)
        self._unflushed.add(rank)

    def _is_news(self, rank: int, content: int | str, now: float) -> bool:
        if rank in self._contents and self._contents[rank][0] == content:
            return False
        self._contents[rank] = (content, now)
        return True

    def _read_profile(self, rank: int, now: float) -> None:
        name = self._folder.profiles[rank]
        known, due = self._profile_stamps.get(rank, (None, now))
        if now < due:
            return
        if not (stamp := stamp_if_there(os.path.join(self._folder.root, name))):
            self._unreadable.pop(name, None)
            return
        if stamp == known:
            return
        self._profile_stamps[rank] = (stamp, now + min(stamp.size, profiling.MAX_BYTES) // PROFILE_BYTES_PER_SECOND)
        try:
            self._profiles[rank] = profiling.describe(self._folder.root, name, rank)
        except (OSError, UnreadableError) as error:
            self._skip(name, error)
            return
        self._unreadable.pop(name, None)
        if rank in self._histories:
            self._unflushed.add(rank)

    def _publish(self, now: float) -> None:
        ranks = self._profiles | {rank: now_ for rank, past in self._histories.items() if (now_ := past.status(now))}
        self.status = PipelineStatus(
            tuple(ranks[rank] for rank in sorted(ranks)),
            self._errors,
            tuple(Unreadable(name, cause) for name, cause in sorted(self._unreadable.items())),
        )

    def _skip(self, name: str, error: Exception) -> None:
        self._errors += 1
        self._unreadable[name] = documents.reason(error)
        self._log_once("skipped", os.path.join(self._folder.root, name), error)

    def _log_once(self, outcome: str, path: str, error: Exception) -> None:
        # Offsets and amounts differ each time, while the cause stays the same.
        cause = (path, re.sub(r"[-+.\d]+", "", documents.reason(error)))
        if cause not in self._logged and len(self._logged) < MAX_CAUSES_LOGGED:
            self._logged.add(cause)
            log.warning("%s %s: %s", outcome, printable(path), documents.reason(error))

    def _write(self, rank: int) -> int:
        """Replace the rank's profiling file, and return its size."""
        content, path = self.profiling(rank), self._output / PROFILING.format(rank)
        temporary = None
        try:
            self._output.mkdir(mode=0o700, parents=True, exist_ok=True)
            descriptor, temporary = tempfile.mkstemp(prefix=f".{path.name}", dir=self._output)
            with open(descriptor, "wb") as file:
                file.write(content)
            os.replace(temporary, path)
            self._unflushed.discard(rank)
        except OSError as error:
            self._log_once("cannot write", str(path), error)
            if temporary:
                with contextlib.suppress(OSError):
                    os.unlink(temporary)
        return len(content)


def age_seconds(path: str, least: float) -> float:
    """How long ago a file was written, or 0 if less than `least`, as the clocks of two hosts may differ."""
    try:
        age = time.time() - os.stat(path).st_mtime
    except OSError:
        return 0.0
    return age if age >= least else 0.0
