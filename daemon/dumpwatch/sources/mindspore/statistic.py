"""MindSpore's `statistic.csv`, read as it grows."""

import os
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from dumpwatch import files, table
from dumpwatch.errors import UnreadableError
from dumpwatch.files import Problem, Stamp, open_regular, problem, stamp
from dumpwatch.sources import reported
from dumpwatch.sources.mindspore.names import identify_timed
from dumpwatch.sources.mindspore.statistic_columns import Header, Parsed, header, split
from dumpwatch.sources.records import MIX, Records, no_records, select
from dumpwatch.table import Catalog, Rows

FILE = "statistic.csv"
MAX_LINE_BYTES = 1 << 16
"""Also how much is parsed at a time: little enough to stay in the processor's cache."""
MAX_LINES_BEFORE_HEADER = 100
MAX_BAD_LINES = 10_000


class StatisticReader:
    def __init__(self, path: str, graph: int, catalog: Catalog) -> None:
        self._path = path
        self._graph = graph
        self._catalog = catalog
        self._done: tuple[Stamp, bool] | None = None
        self._returned: list[NDArray[np.uint64]] = []
        self._parsed: list[Parsed] = []
        self._fault: Problem | None = None
        self._rewind()

    def _rewind(self) -> None:
        self._offset = 0
        self._before = b""  # the bytes up to the offset, which show whether the file was saved anew
        self._inode = 0
        self._line = 0
        self._header: Header | None = None
        self._bad_lines = 0
        self._first_bad = ""
        self._keys = np.empty(0, np.uint64)
        self._latest = -1
        self._again = bool(self._returned)

    def read(self, final: bool) -> Records:
        """The new rows. A bad line is a problem of the file, and the other lines are read all the same."""
        try:
            now = stamp(self._path)
            if self._done not in ((now, final), (now, True)):
                self._fault = self._done = None
                with open_regular(self._path) as file:
                    self._done = now, final
                    self._advance(file, now, final)
        except UnreadableError as error:
            self._fault = problem(error)
        except OSError as error:
            self._fault, self._done = problem(error), None
        fault = self._fault
        if self._bad_lines and not (fault and fault.kind == "unreadable"):
            others = f" ({self._bad_lines} lines are unreadable)" if self._bad_lines > 1 else ""
            fault = Problem("unreadable", self._first_bad + others)
        return self._collect({os.path.basename(self._path): fault} if fault else {})

    def _advance(self, file: BinaryIO, now: Stamp, final: bool) -> None:
        file.seek(self._offset - len(self._before))
        grew_mid_line = now.size > self._offset and not self._before.endswith((b"\n", b"\r"))
        if now.inode != self._inode or grew_mid_line or file.read(len(self._before)) != self._before:
            self._rewind()
            self._inode = now.inode
        while self._offset < now.size:
            file.seek(self._offset)
            text = file.read(min(MAX_LINE_BYTES, now.size - self._offset))
            end = (text.rfind(b"\n") + 1) or (text.rfind(b"\r") + 1)
            if not end and len(text) == MAX_LINE_BYTES:
                raise UnreadableError(f"line {self._line + 1} is longer than {MAX_LINE_BYTES >> 10} KiB")
            if not end and not (final and self._is_whole(text)):
                self._fault = Problem("incomplete", f"line {self._line + 1} is cut off")
                return
            self._consume(text[: end or len(text)])
        if not self._header:
            if self._line:
                raise self._no_header()
            self._fault = Problem("incomplete", "the file is empty")

    def _is_whole(self, line: bytes) -> bool:
        """Whether a last line without a newline, as spreadsheets save it, has as many cells as the one before."""
        if not self._header or not line:
            return False
        previous = (self._before.splitlines() or [b""])[-1]
        cells, above = (split(_decode(text), self._header.delimiter) for text in (line, previous))
        width = self._header.width
        return not "".join(cells).strip() or (len(cells) >= max(width, len(above)) and bool(cells[width - 1]))

    def _consume(self, text: bytes) -> None:
        if self._bad_lines > MAX_BAD_LINES:
            raise UnreadableError(f"{self._first_bad}; gave up after {MAX_BAD_LINES} such lines")
        plain = text.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in text else text
        lines = _decode(plain).removesuffix("\n").split("\n")
        start = 0
        while start < len(lines) and not self._header:
            if self._line + start > MAX_LINES_BEFORE_HEADER:
                raise self._no_header()
            self._header = header(lines[start])
            start += 1
        if self._header and start < len(lines):
            self._parse(self._header, lines[start:], self._line + start + 1)
        self._line += len(lines)
        self._offset += len(text)
        self._before = text[text.rstrip(b"\r\n").rfind(b"\n") + 1 :]

    def _no_header(self) -> UnreadableError:
        return UnreadableError("found no header with Op Type, Op Name, Timestamp, IO and Slot; the text must be UTF-8")

    def _parse(self, columns: Header, lines: list[str], first: int) -> None:
        if parsed := columns.parse_regular(lines, self._graph, self._catalog):
            self._parsed.append(parsed)
            return
        mended: list[tuple[int, list[str]]] = []
        for number, line in enumerate(lines, first):
            if not line:
                continue
            try:
                row = split(line, columns.delimiter)
                if "opname" in line[:200].lower().replace(" ", "") and (repeated := header(line)):
                    self._sift(columns, mended)
                    self._header, columns, mended = repeated, repeated, []
                elif "".join(row).strip():
                    mended.append((number, columns.mend(row)))
            except UnreadableError as error:
                self._reject(number, error)
        self._sift(columns, mended)

    def _sift(self, columns: Header, lines: list[tuple[int, list[str]]]) -> None:
        """Parse the good lines among bad ones, by halving."""
        try:
            if lines:
                self._parsed.append(columns.parse_mended([cells for _, cells in lines], self._graph, self._catalog))
        except UnreadableError as error:
            if len(lines) == 1:
                self._reject(lines[0][0], error)
            else:
                self._sift(columns, lines[: len(lines) // 2])
                self._sift(columns, lines[len(lines) // 2 :])

    def _reject(self, number: int, error: UnreadableError) -> None:
        self._first_bad = self._first_bad or f"line {number}: {error}"
        self._bad_lines += 1

    def _collect(self, problems: dict[str, Problem]) -> Records:
        if not self._parsed:
            return no_records(problems)
        parsed, self._parsed = self._parsed, []
        rows = table.join(rows for rows, _ in parsed)
        said_nan = np.concatenate([said for _, said in parsed]).T
        del parsed
        reported.interpret(rows, dict(zip(reported.MOMENTS, said_nan, strict=True)), self._catalog)
        records = Records(rows, [""] * len(rows), self._identify(rows), problems)
        if self._again:
            records = select(records, ~np.isin(records.identities, np.concatenate(self._returned)))
        self._returned.append(records.identities)
        return records

    def _identify(self, rows: Rows) -> NDArray[np.uint64]:
        """Rows that agree in tensor and timestamp are told apart by their order."""
        keys = identify_timed(rows)
        self._keys = np.concatenate([self._keys, keys])
        rising = np.all(np.diff(rows["sequence"], prepend=self._latest) > 0)
        self._latest = max(self._latest, int(rows["sequence"].max()))
        if rising:
            return keys
        order = np.argsort(self._keys, kind="stable")
        ordered = self._keys[order]
        repeats = np.empty(len(order), np.uint64)
        repeats[order] = np.arange(len(order)) - np.searchsorted(ordered, ordered)
        return keys ^ (repeats[-len(keys) :] * MIX)


def glance(folder: str) -> tuple[int, int] | None:
    """The first row's timestamp and about how many rows there are, from two lines. None unless both are as usual."""
    try:
        with open_regular(os.path.join(folder, FILE)) as file:
            titles, first = (file.readline(MAX_LINE_BYTES) for _ in range(2))
            size = stamp(file.fileno()).size
        columns = header(_decode(titles).strip())
    except (OSError, UnreadableError):
        return None
    parsed = columns and columns.parse_regular([_decode(first).strip()], 0, Catalog())
    return (int(parsed[0]["sequence"][0]), (size - len(titles)) // len(first)) if parsed else None


def _decode(text: bytes) -> str:
    return files.text(text, "backslashreplace")
