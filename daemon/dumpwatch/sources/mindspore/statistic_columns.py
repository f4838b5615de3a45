"""The lines of MindSpore's `statistic.csv`, in every variant, as rows of the table."""

import csv
import re
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dumpwatch import table
from dumpwatch.errors import UnreadableError
from dumpwatch.model import Direction, Tensor
from dumpwatch.sources import reported
from dumpwatch.table import Catalog, Rows

MAX_COLUMNS = 256

_TITLES = {
    "op_type": ("Op Type",),
    "node": ("Op Name",),
    "task": ("Task ID",),
    "stream": ("Stream ID",),
    "sequence": ("Timestamp",),
    "io": ("IO", "Input/Output"),
    "slot": ("Slot",),
    "dtype": ("Data Type",),
    "shape": ("Shape",),
    "max": ("Max Value",),
    "min": ("Min Value",),
    "mean": ("Avg Value",),
    "l2": ("L2Norm Value", "L2 Value"),
    "count": ("Count",),
    "negative": ("Negative Zero Count",),  # despite the name, the values below zero
    "positive": ("Positive Zero Count",),
    "nan": ("NaN Count",),
    "neg_inf": ("Negative Inf Count",),
    "pos_inf": ("Positive Inf Count",),
    "zero": ("Zero Count",),
}
_REQUIRED = ("op_type", "node", "sequence", "io", "slot")
_DIRECTIONS: dict[str, Direction] = {"input": "input", "output": "output"}
_ABSENT = ("", "null", "none", "n/a")
_WORDS = {"true": 1.0, "false": 0.0}
_SHAPE = re.compile(r"[\[(][-\d,\s]*[\])]|\d+(?:x\d+)*|")
_SPELT_AS_FLOAT = re.compile(r"-1|\d{1,19}([.,]\d{1,19})?([eE]\+?\d\d?)?")
_MOST_ZEROS_DROPPED = 4
_SPREADSHEET = "; a spreadsheet may have changed it, so import the columns as text or use the original file"


_TYPES = dict.fromkeys(("task", "stream", "slot"), "i8") | dict.fromkeys(table.STATISTICS, "f8")

Parsed = tuple[Rows, NDArray[np.bool_]]
"""Rows with the numbers as given, and per row and moment whether that was NaN as opposed to nothing."""


def _plain(title: str) -> str:
    return re.sub("[^a-z0-9]", "", title.lower())


_COLUMNS = {_plain(title): column for column, titles in _TITLES.items() for title in titles}


@lru_cache(maxsize=16)
def header(line: str) -> "Header | None":
    """None for a line that is no header. Raises UnreadableError for a header that lacks a column."""
    if "opname" not in _plain(line):
        return None
    delimiter = max(",;\t|", key=line.count)
    titles = split(line, delimiter)
    while titles and not titles[-1].strip():
        titles.pop()
    places = {_COLUMNS[plain]: index for index, plain in enumerate(map(_plain, titles)) if plain in _COLUMNS}
    if "node" not in places:
        return None
    if len(titles) > MAX_COLUMNS:
        raise UnreadableError(f"the header has more than {MAX_COLUMNS} columns")
    if missing := [_TITLES[column][0] for column in _REQUIRED if column not in places]:
        raise UnreadableError(f"the header lacks {', '.join(missing)}, or the text is not UTF-8")
    if len(places) < sum(_plain(title) in _COLUMNS for title in titles):
        raise UnreadableError("the header names a column twice")
    return Header(delimiter, len(titles), places)


def split(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True, strict=False), [])
    except csv.Error as error:
        raise UnreadableError(str(error)) from None


class Header:
    def __init__(self, delimiter: str, width: int, places: dict[str, int]) -> None:
        self.delimiter = delimiter
        self.width = width
        self._places = places

    def mend(self, cells: list[str]) -> list[str]:
        """One line's cells at the header's width. MindSpore 2.0 does not quote a name that holds commas."""
        node, io = self._places["node"], self._places["io"]
        extra = next((n for n, cell in enumerate(cells[io:]) if cell.strip().lower() in _DIRECTIONS), 0)
        if extra and node < io:
            cells = [*cells[:node], self.delimiter.join(cells[node : node + extra + 1]), *cells[node + extra + 1 :]]
        if len(cells) < self.width or "".join(cells[self.width :]).strip():
            raise UnreadableError(f"it has {len(cells)} cells, and the header has {self.width}")
        return cells[: self.width]

    def parse_regular(self, lines: list[str], graph: int, catalog: Catalog) -> Parsed | None:
        """The fast way, for lines that are all good and equally long; otherwise None."""
        if not (lines := list(filter(None, lines))):
            return None
        with suppress(UnreadableError):
            width = max(self.width, min(len(split(lines[0], self.delimiter)), MAX_COLUMNS))  # rows may end in commas
            for types in (_TYPES, {}):  # as text, `null` and decimal commas are read too
                kinds = {at: types.get(name, "O") for name, at in self._places.items()}
                dtype = [(str(at), kinds.get(at, "U1")) for at in range(width)]
                with suppress(ValueError):
                    cells = np.loadtxt(lines, dtype, delimiter=self.delimiter, quotechar='"', comments=None, ndmin=1)
                    # Fewer rows than lines mean that an open quote swallowed some.
                    if len(cells) < len(lines) or any((cells[str(at)] != "").any() for at in range(self.width, width)):
                        break
                    return self._parse({name: cells[str(at)] for name, at in self._places.items()}, graph, catalog)
        return None

    def parse_mended(self, lines: list[list[str]], graph: int, catalog: Catalog) -> Parsed:
        """Any bad line raises UnreadableError."""
        cells = np.array(lines, object)
        return self._parse({name: cells[:, at] for name, at in self._places.items()}, graph, catalog)

    def _parse(self, cells: dict[str, NDArray[Any]], graph: int, catalog: Catalog) -> Parsed:
        length = len(cells["node"])
        rows = table.blank(length)
        said_nan = np.zeros((length, len(reported.MOMENTS)), bool)
        for name in ("sequence", "task", "stream"):
            if name in cells:
                rows[name] = _whole_numbers(name, cells[name])
        for name in table.COUNTS:
            if name in cells:
                rows[name] = counts = self._numbers(name, cells[name])[0]
                if (wrong := (counts < 0) | (counts > 2**63) | (np.floor(counts) < counts)).any():
                    raise _bad_cell(name, cells[name][wrong.argmax()], "a count")
        for index, name in enumerate(reported.MOMENTS):
            if name in cells:
                rows[name], said_nan[:, index] = self._numbers(name, cells[name])

        directions = {cell: _direction(cell) for cell in set(cells["io"])}
        slots = _whole_numbers("slot", cells["slot"]).tolist()
        layouts = list(zip(cells.get("dtype", repeat("", length)), cells.get("shape", repeat(None)), strict=False))
        ids = {key: reported.layout_id(catalog, key[0], _shape(key[1])) for key in dict.fromkeys(layouts)}
        rows["layout"] = list(map(ids.__getitem__, layouts))
        op_types, nodes = map(str.strip, cells["op_type"]), map(str.strip, cells["node"])
        tensors = map(Tensor, repeat(graph), op_types, nodes, map(directions.__getitem__, cells["io"]), slots)
        rows["tensor"] = catalog.tensors.ids(list(tensors))
        return rows, said_nan

    def _numbers(self, column: str, cells: NDArray[Any]) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
        try:
            values = cells.astype(np.float64)
        except ValueError:
            given = [self._number(column, cell) for cell in cells]
            values = np.array(given, np.float64)
            return values, np.isnan(values) & np.array([value is not None for value in given])
        return values, np.isnan(values)

    def _number(self, column: str, cell: str) -> float | None:
        try:
            # Where commas separate the cells, one inside a number could as well group thousands.
            return float(cell if self.delimiter == "," else cell.replace(",", "."))
        except ValueError:
            word = cell.strip().lower()
        if word not in _WORDS and word not in _ABSENT:
            raise _bad_cell(column, cell, "a number")
        return _WORDS.get(word)


def _bad_cell(column: str, cell: object, expected: str) -> UnreadableError:
    return UnreadableError(f"{_TITLES[column][0]} is {str(cell)[:40]!r}, not {expected}{_SPREADSHEET}")


def _whole_numbers(column: str, cells: NDArray[Any]) -> NDArray[np.int64]:
    try:
        values = cells.astype(np.int64)
    except (ValueError, OverflowError):
        values = np.array([_whole_number(column, cell) for cell in cells], np.int64)
    if values.min() < (0 if column in ("sequence", "slot") else -1):
        raise _bad_cell(column, values.min(), "a whole number")
    return values


def _whole_number(column: str, cell: str) -> int:
    """A timestamp that a spreadsheet rounded to `1.79888E+15` is refused: the order of operators went with it."""
    if _SPELT_AS_FLOAT.fullmatch(cell.strip()):
        value = Decimal(cell.replace(",", "."))
        if int(value.as_tuple().exponent) <= _MOST_ZEROS_DROPPED and value == int(value) < 2**63:
            return int(value)
    raise _bad_cell(column, cell, "a whole number with all its digits")


def _direction(cell: str) -> Direction:
    if direction := _DIRECTIONS.get(cell.strip().lower()):
        return direction
    raise _bad_cell("io", cell, "input or output")


@lru_cache(maxsize=4096)
def _shape(cell: str | None) -> tuple[int, ...]:
    if cell is None:
        return (-1,)
    if len(cell) > 1000 or not _SHAPE.fullmatch(cell.strip()):
        raise _bad_cell("shape", cell, "a shape")
    return tuple(map(int, re.findall(r"-?\d+", cell)))
