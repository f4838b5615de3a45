"""A grid of names by iteration, in which each cell has one of a few states. The browser groups and draws its lines."""

from collections.abc import Mapping
from enum import IntEnum
from typing import TypeVar

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

MAX_ROWS = 300_000
"""Of the table, read for one grid. A large model gets fewer steps."""

S = TypeVar("S", bound=IntEnum)


class Line(Struct, frozen=True, omit_defaults=True, gc=False):
    name: str
    tensor: int
    """The one that a click plots."""
    cells: str
    """A letter for each column: `a` for the first of the grid's states."""
    others: dict[int, int] = {}
    """By column: the tensor that is in that state, where it is another."""
    values: list[float | None] = []


class Grid(Struct, frozen=True, kw_only=True):
    title: str
    noun: str
    """What a line stands for."""
    spans: list[tuple[int, int]]
    """The first and last iteration of each column."""
    onset: int | None
    """The column in which the incident began."""
    origin: int | None = None
    """The line in which it did."""
    states: list[tuple[str, str]]
    """Each one's name and meaning. A group of lines shows the last of these that any has."""
    usual: int
    """The last state that is nothing to look at."""
    lines: list[Line]


class Grids(Struct, frozen=True):
    grids: list[Grid]
    note: str
    """How to read them, or why there is none."""


def legend(meanings: Mapping[S, str]) -> list[tuple[str, str]]:
    return [(state.name.lower(), meanings[state]) for state in sorted(meanings)]


def spelt(states: NDArray[np.int64]) -> list[str]:
    """The `cells` of each line."""
    return [line.tobytes().decode() for line in (states + ord("a")).astype(np.uint8)]
