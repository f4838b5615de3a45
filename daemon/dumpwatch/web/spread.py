"""The map of operators by iteration, on which a fault can be seen to grow and spread."""

from collections.abc import Sequence
from enum import IntEnum
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dumpwatch import table
from dumpwatch.graph import Graph
from dumpwatch.model import Incident, Tensor
from dumpwatch.roles import LEFTOVER, WRITTEN
from dumpwatch.runs import RunReader, StepHeader, step_of

MAX_BANDS = 32
MAX_COLUMNS, MIN_COLUMNS = 48, 4
MAX_ROWS = 300_000
"""Of the table, read for one map. A large model gets fewer columns."""


class State(IntEnum):
    """Of an operator's results in one step. A band of operators shows the last of these that any has."""

    ABSENT = 0
    STEADY = 1
    MASK = 2
    UNKNOWN = 3
    SHRUNK = 4
    TENFOLD = 5
    THOUSANDFOLD = 6
    MILLIONFOLD = 7
    INF = 8
    NAN = 9


class Cell(NamedTuple):
    state: State
    operators: int
    """How many of the band are in that state."""


class Band(NamedTuple):
    tensor: Tensor
    """Of its most troubled operator."""
    operators: int
    is_origin: bool
    cells: list[Cell]


class Map(NamedTuple):
    rank: int
    iterations: list[int]
    onset: int | None
    """The column in which the incident began."""
    operators: int
    bands: list[Band]


def draw(reader: RunReader, graph: Graph | None, rank: int, incident: Incident | None) -> Map | None:
    """The steps around the incident's beginning, or else the latest. None if history holds no step of the rank."""
    heads, onset = _window(reader, rank, incident)
    steps = [_results(reader, graph, head) for head in heads]
    if not any(len(step.tensor) for step in steps):
        return None
    # A whole step gives the order in which operators run; those that it lacks come after.
    leading = max(steps, key=lambda step: len(step.tensor))
    ids = np.concatenate([step.tensor for step in (leading, *steps)])
    operator_of, tensors = _operators(reader, ids[np.sort(np.unique(ids, return_index=True)[1])])

    peaks = np.full((len(tensors), len(steps)), np.nan)
    flags = np.zeros(peaks.shape, np.uint16)
    present = np.zeros(peaks.shape, bool)
    for column, step in enumerate(steps):
        owners = operator_of[step.tensor]
        shown = (owners >= 0) | step.written
        owners = np.where(owners < 0, ~owners, owners)[shown]
        present[owners, column] = True
        np.fmax.at(peaks[:, column], owners, step.peak[shown])
        np.bitwise_or.at(flags[:, column], owners, step.flags[shown])
    before = len(steps)
    if incident and onset is not None:  # an earlier fault that led to this one is not what is usual, either
        before = next((column for column in range(onset) if heads[column].iteration == incident.onset), onset)
    states = _states(present, peaks, flags, before)
    origin = next(
        (
            n
            for n, each in enumerate(tensors)
            if incident and (each.graph, each.node) == (incident.graph, incident.node)
        ),
        None,
    )
    return Map(rank, [head.iteration for head in heads], onset, len(tensors), _bands(states, tensors, origin))


def _window(reader: RunReader, rank: int, incident: Incident | None) -> tuple[list[StepHeader], int | None]:
    onset = None
    for last in (2 * MAX_COLUMNS, 2000, -1):  # a long run has many steps, and the wanted ones are mostly recent
        heads = [head for _, head in reader.steps(rank, last)]
        onset = step_of(incident, heads) if incident else None
        if not incident or len(heads) < last or (onset is not None and onset >= MAX_COLUMNS):
            break
    if not heads:
        return [], None
    anchor = heads[-1 if onset is None else onset]
    heads = [head for head in heads if head.execution == anchor.execution]
    at = next(index for index, head in enumerate(heads) if head is anchor)
    size = max(head.rows for head in heads[max(0, at - MAX_COLUMNS) : at + MAX_COLUMNS])
    width = max(MIN_COLUMNS, min(MAX_ROWS // max(size, 1), MAX_COLUMNS))
    start = max(0, min(at - width * 2 // 3, len(heads) - width))
    return heads[start : start + width], None if onset is None else at - start


class _Results(NamedTuple):
    tensor: NDArray[np.int32]
    peak: NDArray[np.float64]
    """The largest finite magnitude."""
    flags: NDArray[np.uint16]
    written: NDArray[np.bool_]
    """An input that its operator overwrote, so really a result."""


def _results(reader: RunReader, graph: Graph | None, head: StepHeader) -> _Results:
    rows = reader.rows(head.id)
    marks = graph.marks(rows) if graph and len(rows) else np.zeros(len(rows), np.uint16)
    kept = (rows["flags"] & table.OVERFLOW_RECORD == 0) & (marks & LEFTOVER == 0)
    peak = np.fmax(np.abs(rows["min"]), np.abs(rows["max"]))
    return _Results(rows["tensor"][kept], peak[kept], rows["flags"][kept], marks[kept] & WRITTEN > 0)


def _operators(reader: RunReader, ids: NDArray[np.int32]) -> tuple[NDArray[np.int64], list[Tensor]]:
    """By tensor id, its operator's number; and each operator's first result, in the order of `ids`.

    An operator is judged by its inputs only if none of its outputs was dumped. Other inputs get `~number`.
    """
    known = reader.catalog.tensors.values
    tensors = [known[number] for number in ids.tolist()]
    with_output = {(each.graph, each.node) for each in tensors if each.io == "output"}
    counted = [each.io == "output" or (each.graph, each.node) not in with_output for each in tensors]
    first: dict[tuple[int, str], Tensor] = {}
    for each, counts in zip(tensors, counted, strict=True):
        if counts:
            first.setdefault((each.graph, each.node), each)
    numbers = {key: number for number, key in enumerate(first)}
    owners = np.array([numbers[each.graph, each.node] for each in tensors])
    operator_of = np.zeros(int(ids.max()) + 1, np.int64)
    operator_of[ids] = np.where(counted, owners, ~owners)
    return operator_of, list(first.values())


def _states(
    present: NDArray[np.bool_], peaks: NDArray[np.float64], flags: NDArray[np.uint16], before: int
) -> NDArray[np.int64]:
    """Each operator is compared with its own median over the first half of the `before` columns."""
    early = slice(max(1, (before + 1) // 2))
    # np.nanmedian warns of an operator with no value. Sorting puts NaN last.
    ordered = np.sort(peaks[:, early], axis=1)
    usual = ordered[np.arange(len(ordered)), (~np.isnan(ordered)).sum(axis=1) // 2]
    with np.errstate(all="ignore"):
        growth = peaks / np.where(usual > 0, usual, np.nan)[:, None]
    only_minus_inf = flags & table.NON_FINITE == table.NEG_INF
    masking = (only_minus_inf | ~present)[:, early].all(axis=1) & present[:, early].any(axis=1) & (before > 0)
    tests = {
        State.ABSENT: ~present,
        State.NAN: flags & table.NAN > 0,
        State.MASK: only_minus_inf & masking[:, None],
        State.INF: flags & table.INF > 0,
        State.MILLIONFOLD: growth >= 1e6,
        State.THOUSANDFOLD: growth >= 1e3,
        State.TENFOLD: growth >= 10,
        State.SHRUNK: growth <= 1e-3,
        State.UNKNOWN: flags & table.FINITENESS_UNKNOWN > 0,
    }
    return np.select(list(tests.values()), [int(state) for state in tests], int(State.STEADY))


def _bands(states: NDArray[np.int64], tensors: Sequence[Tensor], origin: int | None) -> list[Band]:
    """A small model has a band for each operator. The origin always has its own."""
    count = len(tensors) if len(tensors) <= 2 * MAX_BANDS else MAX_BANDS
    edges = {len(tensors) * band // count for band in range(count + 1)}
    bands = []
    for start, end in pairwise(sorted(edges if origin is None else edges | {origin, origin + 1})):
        block = states[start:end]
        worst = block.max(axis=0)
        shares = (block == worst).sum(axis=0)
        cells = [Cell(State(state), share) for state, share in zip(worst.tolist(), shares.tolist(), strict=True)]
        troubled = start + int(np.where(block >= State.SHRUNK, block, 0).sum(axis=1).argmax())
        bands.append(Band(tensors[troubled], end - start, start == origin, cells))
    return bands
