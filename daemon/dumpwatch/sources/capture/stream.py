"""Reads one part of a capture, frame by frame, as it grows."""

import os
import re
import struct
import zlib
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np
from msgspec.structs import replace

from dumpwatch import table
from dumpwatch.capture import format
from dumpwatch.errors import UnreadableError
from dumpwatch.files import Problem, open_regular
from dumpwatch.sources.capture.names import Names
from dumpwatch.sources.capture.rows import Alike
from dumpwatch.sources.records import Stretch
from dumpwatch.table import Catalog

BLOCK_BYTES = 1 << 18
BYTES_A_ROW = 5
"""About, in ordinary steps."""
LATEST = 1 << 62

KEPT = re.compile(r"[0-9]+\.[0-9]+(\.samples)?\.npy")
"""The files of elements. Their rows have their statistics already."""

_FIRST_LINE = re.compile(format.HEAD + b"([0-9a-f]+)\n")
_SWITCHED_OFF = "the capture switched itself off, so the job's later steps were not recorded"


class _Cut(Exception):
    """The file ends in the middle of something, which may still be being written."""


def _frames(file: BinaryIO, offset: int, size: int) -> Iterator[tuple[bytes, memoryview, int]]:
    """Each frame's kind and content from `offset` on, and where the next begins. Raises _Cut or UnreadableError."""
    block, start = memoryview(b""), offset

    def take(begin: int, end: int) -> memoryview:
        nonlocal block, start
        if end > start + len(block):
            start, block = (
                begin,
                memoryview(os.pread(file.fileno(), min(max(end - begin, BLOCK_BYTES), size - begin), begin)),
            )
            if end > start + len(block):
                raise _Cut
        return block[begin - start : end - start]

    while offset < size:
        kind, length, checksum = format.FRAME.unpack(take(offset, begin := offset + format.FRAME.size))
        if length > format.MAX_FRAME_BYTES or not kind.isupper():
            raise UnreadableError("a frame's header is damaged")
        content = take(begin, offset := begin + length)
        if zlib.crc32(content) != checksum:
            raise UnreadableError("a frame fails its checksum")
        yield kind, content, offset


def _launch_of(file: BinaryIO) -> bytes:
    line = os.pread(file.fileno(), format.FIRST_LINE_BYTES, 0)
    if match := _FIRST_LINE.fullmatch(line):
        return match[1]
    if len(line) < format.FIRST_LINE_BYTES and format.HEAD.startswith(line[: len(format.HEAD)]):
        raise _Cut
    if line.startswith(format.SIGNATURE) and not line.startswith(format.HEAD):
        raise UnreadableError(f"its format is not version {format.VERSION}; read it with the dumpwatch that wrote it")
    raise UnreadableError("it does not begin as a capture does")


class _Steps:
    """Those of one stretch."""

    def __init__(self) -> None:
        self.length = 0
        self._alike: dict[bytes, Alike] = {}
        self._heads: list[tuple[int, int, int]] = []

    def add(self, content: memoryview, names: Names, earliest: int) -> int:
        """Gives the step's iteration. Raises UnreadableError."""
        try:
            iteration, time, sections = format.STEP_HEAD.unpack_from(content)
        except struct.error as error:
            raise UnreadableError("a step is too short") from error
        start = format.STEP_HEAD.size + 4 * sections
        forms = bytes(content[format.STEP_HEAD.size : start])
        alike = self._alike.get(forms) or Alike(names, forms)
        if len(content) != start + alike.size or not earliest <= iteration < LATEST or not 0 <= time < LATEST:
            raise UnreadableError("a step's length, number or time is impossible")
        self._alike[forms] = alike
        alike.starts.append(self.length)
        alike.contents.append(content[start:])
        self._heads.append((iteration, time, alike.length))
        self.length += alike.length
        return int(iteration)

    def stretch(self, names: Names) -> Stretch:
        rows = np.empty(self.length, table.ROW)
        for alike in self._alike.values():
            alike.fill(rows, names)
        heads = np.array(self._heads, np.int64).reshape(-1, 3)
        iterations, times = heads[:, 0].repeat(heads[:, 2]), heads[:, 1].repeat(heads[:, 2])
        if not (measured := rows["tensor"] >= 0).all():
            rows, iterations, times = table.pick(rows, measured), iterations[measured], times[measured]
        return Stretch(rows=rows, iterations=iterations, times=times, launch="", bookmark=b"")


class CaptureStream:
    """The bookmark has the launch and an offset. A new stream reads the names before it again, and not the steps."""

    growing = (format.FILE,)

    def __init__(self, folder: str, catalog: Catalog) -> None:
        self._path, self._catalog = os.path.join(folder, format.FILE), catalog
        self._start_over(b"")

    def _start_over(self, launch: bytes) -> None:
        self._launch = launch
        self._names = Names(self._catalog)
        self._offset = format.FIRST_LINE_BYTES
        """Up to which the file has been taken in."""
        self._iteration = 0
        self._off: str | None = None
        self._is_damaged = False

    def claim(self, names: list[str]) -> list[str]:
        return [name for name in names if name in (format.FILE, format.OFF_FILE) or KEPT.fullmatch(name)]

    def read(self, names: list[str], bookmark: bytes, limit: int, final: bool) -> Stretch:
        steps, left, problem = _Steps(), 0, None
        launch, _, offset = bookmark.partition(b" ")
        done = int(offset or 0)
        try:
            with open_regular(self._path) as file:
                # The folder may have been deleted, and written anew by another launch.
                if (found := _launch_of(file)) != launch:
                    launch, done = found, format.FIRST_LINE_BYTES
                if launch != self._launch or done < self._offset or self._is_damaged:
                    self._start_over(launch)
                left = self._take(file, steps, done, limit)
        except _Cut:
            problem = Problem("incomplete", "it ends in the middle of a step; all before that was read")
        except UnreadableError as error:
            self._is_damaged = True
            problem = Problem("unreadable", f"{error}; the steps before that were read")
        except OSError as error:
            problem = Problem("gone" if isinstance(error, FileNotFoundError) else "unreadable", error.strerror or "")
        if self._off is not None or format.OFF_FILE in names:
            problem = Problem("unreadable", f"{_SWITCHED_OFF}: {self._off or 'it could not write here'}")
        if launch and launch == self._launch:
            bookmark = b"%s %d" % (launch, max(done, self._offset))
        problems = {format.FILE: problem} if problem else {}
        return replace(
            steps.stretch(self._names), launch=launch.decode(), bookmark=bookmark, left=left, problems=problems
        )

    def _take(self, file: BinaryIO, steps: _Steps, done: int, limit: int) -> int:
        """Gives about how many rows are left."""
        if (size := os.fstat(file.fileno()).st_size) < done:
            raise UnreadableError("it has become shorter")
        for kind, content, end in _frames(file, self._offset, size):
            if kind == format.NAMES:
                self._names.add(content)
            elif kind == format.OFF:
                self._off = bytes(content[:1000]).decode(errors="replace")
            elif kind == format.STEP and end > done:
                self._iteration = steps.add(content, self._names, self._iteration)
            self._offset = end
            if steps.length >= limit:
                return -((end - size) // BYTES_A_ROW)
        return 0
