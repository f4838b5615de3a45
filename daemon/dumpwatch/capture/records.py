"""What a step is made of before it is written: sections of numbers, with a row for each series."""

from __future__ import annotations

import math
import time
from array import array
from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

from .format import STATISTICS, UNKNOWN, VALUE

Stack = tuple[tuple[str, int], ...]
"""Files and lines, the innermost first."""


class Key(NamedTuple):
    """What identifies a tensor from one step and rank to the next."""

    op_type: str
    node: str
    io: str = "output"
    slot: int = 0
    label: str = ""


class Series:
    """A tensor or a number that steps have a row for. It is never changed, so that it can be compared by identity.

    `about` holds its role, marks, stack, edges and so on, as the description of the format lists them.
    """

    __slots__ = ("about", "dtype", "key", "shape")

    def __init__(self, key: Key, dtype: str = "float64", shape: Sequence[int] = (), **about: Any) -> None:
        self.key, self.dtype, self.shape = key, dtype, tuple(shape)
        self.about = {name: value for name, value in about.items() if value is not None}

    def revised(self, **about: Any) -> Series:
        return Series(self.key, self.dtype, self.shape, **{**self.about, **about})


class Place(IntEnum):
    """Where a section stands in its step, whenever it was measured."""

    TRACE = 0
    OUTPUTS = 1
    LOSS = 2
    GRADIENTS = 3
    UPDATE = 4
    WEIGHTS = 5
    FACTS = 6


class Section(NamedTuple):
    place: Place
    series: tuple[Series, ...]
    columns: tuple[str, ...]
    values: array[float]
    """One column after the other."""
    files: dict[tuple[int, str], bytes] | None = None
    """By the row and the suffix."""


class Row(NamedTuple):
    """One tensor that was measured on its own."""

    series: Series
    statistics: Sequence[float]
    files: dict[str, bytes] | None = None
    """What is kept of its elements, by the suffix of the file."""

    @property
    def is_finite(self) -> bool:
        return is_finite(self.statistics)


def is_finite(statistics: Sequence[float]) -> bool:
    return not (statistics[0] > 0 or statistics[1] > 0 or statistics[2] > 0)


def merged(bad: Sequence[float], parts: Sequence[Sequence[float]]) -> tuple[float, ...]:
    """The statistics of a tensor, from its counts of NaN and of each infinity, and from pieces of its finite elements.

    A piece has its size, the sums of its signs and of their magnitudes, its minimum, maximum and mean, the sum of its
    magnitudes, and its norms around the mean and around zero.
    """
    if not parts:
        return (*bad, 0.0, 0.0, 0.0, *UNKNOWN[6:])
    sizes, balances, signed, lows, highs, means, magnitudes, spreads, l2s = zip(*parts)
    count, positive = sum(sizes), (sum(signed) + sum(balances)) / 2
    mean = sum(size / count * each for size, each in zip(sizes, means))
    between = (math.sqrt(size) * (each - mean) for size, each in zip(sizes, means))
    deviation = math.hypot(*spreads, *between) / math.sqrt(count)
    signs = (count - sum(signed), sum(signed) - positive, positive)
    return (*bad, *signs, min(lows), max(highs), mean, sum(magnitudes) / count, deviation, math.hypot(*l2s))


class Step:
    """One iteration of one rank."""

    def __init__(self) -> None:
        self.iteration = 0
        self.time = 0
        self.unfinished = 0
        """How many of its sections are still on their way from the device."""
        self.facts: dict[Series, float] = {}
        self._sections: list[Section] = []

    def add(self, place: Place, series: tuple[Series, ...], columns: tuple[str, ...], values: array[float]) -> None:
        if series:
            self._sections.append(Section(place, series, columns, values))

    def add_rows(self, place: Place, rows: Sequence[Row]) -> None:
        if rows:
            values = array("d", [value for column in zip(*(row.statistics for row in rows)) for value in column])
            files = {(at, end): kept for at, row in enumerate(rows) for end, kept in (row.files or {}).items()}
            self._sections.append(Section(place, tuple(row.series for row in rows), STATISTICS, values, files))

    def end(self, iteration: int) -> None:
        self.iteration, self.time = iteration, time.time_ns() // 1000

    def sections(self) -> list[Section]:
        facts = Section(Place.FACTS, tuple(self.facts), VALUE, array("d", self.facts.values()))
        return sorted([*self._sections, facts] if self.facts else self._sections, key=lambda section: section.place)


def npy(descr: str, shape: Sequence[int], elements: bytes) -> bytes:
    """A .npy file of version 1.0, whose elements begin at a multiple of 64 bytes."""
    header = repr({"descr": descr, "fortran_order": False, "shape": tuple(shape)}).encode()
    header += b" " * (-(len(header) + 11) % 64) + b"\n"
    return b"\x93NUMPY\x01\x00" + len(header).to_bytes(2, "little") + header + elements
