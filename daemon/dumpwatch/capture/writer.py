"""Appends a launch's steps to its files, on a thread of its own, so that no disk can hold up the job."""

from __future__ import annotations

import contextlib
import os
import queue
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from . import format, launch
from .encoder import Encoder, frame
from .records import Step

PART_BYTES = 8 << 20
"""A part of about this size is what pruning deletes at a time."""
MAX_QUEUED_BYTES = 64 << 20
HUNG_SECONDS = 60.0


class _Piece(NamedTuple):
    part: str
    frames: bytes
    files: dict[str, bytes]

    @property
    def size(self) -> int:
        return len(self.frames) + sum(map(len, self.files.values()))


class Writer:
    """The job's thread encodes and queues. The writing thread calls `on_failure` once, and drops all that follows."""

    def __init__(self, root: str, rank: int, mark: str, on_failure: Callable[[OSError], None]) -> None:
        self._place = root, rank, mark
        self._on_failure = on_failure
        self._queue: queue.SimpleQueue[_Piece | threading.Event | None] = queue.SimpleQueue()
        self._encoder = Encoder()
        self._part = ""
        self._iteration = self._part_bytes = self._queued = 0
        # From here on, only the thread writes.
        self._written = 0
        self._busy_since: float | None = None
        self._folder = self._open_part = ""
        self._identity = b""
        self._descriptor = -1
        threading.Thread(target=self._run, name="dumpwatch-capture", daemon=True).start()

    def write(self, step: Step) -> None:
        """Raises TimeoutError if the folder has stopped taking what is written."""
        since = self._busy_since
        if self._queued - self._written > MAX_QUEUED_BYTES or (since and time.monotonic() - since > HUNG_SECONDS):
            raise TimeoutError("the folder does not answer")
        # What is added to an iteration afterwards stays in that iteration's part.
        if not self._part or (self._part_bytes >= PART_BYTES and step.iteration > self._iteration):
            self._part, self._part_bytes, self._encoder = f"from_{step.iteration}", 0, Encoder()
        piece = _Piece(self._part, *self._encoder.encode(step))
        self._iteration = step.iteration
        self._put(piece)

    def switch_off(self, reason: str) -> None:
        """Say in the files that the steps end here, although the job goes on."""
        self._put(_Piece(self._part or "from_0", frame(format.OFF, reason.encode(errors="replace")), {}))

    def flush(self, seconds: float) -> bool:
        """Wait until all that is queued has been written, or lost to an error. Tells whether that took no longer."""
        self._queue.put(done := threading.Event())
        return done.wait(seconds)

    def close(self) -> None:
        self._queue.put(None)

    def _put(self, piece: _Piece) -> None:
        size = piece.size
        self._part_bytes += size
        self._queued += size
        self._queue.put(piece)

    def _run(self) -> None:
        failed = False
        while (piece := self._queue.get()) is not None:
            if isinstance(piece, threading.Event):
                piece.set()
            elif not failed:
                self._busy_since = time.monotonic()
                try:
                    self._append(piece)
                except OSError as error:
                    failed = True
                    self._on_failure(error)
                    self._mark_off()
                self._busy_since = None
                self._written += piece.size
        self._close_file()

    def _append(self, piece: _Piece) -> None:
        frames = piece.frames
        if not self._folder:
            self._folder, self._identity = launch.claim(*self._place)
        folder = os.path.join(self._folder, piece.part)
        if piece.part != self._open_part:
            self._close_file()
            os.mkdir(folder, launch.PRIVATE)
            self._open_part, self._descriptor = piece.part, launch.create(os.path.join(folder, format.FILE))
            frames = format.HEAD + self._identity + b"\n" + frames
        # A reader that sees the step finds its tensor files whole.
        for name, content in piece.files.items():
            descriptor = launch.create(os.path.join(folder, name))
            try:
                _write(descriptor, content)
            finally:
                os.close(descriptor)
        _write(self._descriptor, frames)

    def _mark_off(self) -> None:
        if self._open_part:
            with contextlib.suppress(OSError):
                os.close(launch.create(os.path.join(self._folder, self._open_part, format.OFF_FILE)))

    def _close_file(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        with contextlib.suppress(OSError):
            os.close(descriptor)


def _write(descriptor: int, content: bytes) -> None:
    left = memoryview(content)
    while left:
        left = left[os.write(descriptor, left) :]
