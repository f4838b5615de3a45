"""The map of operators by iteration, on which a fault can be seen to grow and spread."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dumpwatch import table
from dumpwatch.graph import Graph
from dumpwatch.model import Incident, Tensor
from dumpwatch.roles import LEFTOVER, WRITTEN
from dumpwatch.runs import RunReader, StepHeader, step_of
from dumpwatch.web import grids
from dumpwatch.web.grids import MAX_ROWS, Grid, Grids, Line

MAX_COLUMNS, MIN_COLUMNS = 48, 4
NOTHING = Grids([], "There is no iteration to show.")


class State(IntEnum):
    """Of an operator's results in one step."""

    ABSENT = 0
    FINITE = 1
    STEADY = 2
    MASK = 3
    UNKNOWN = 4
    SHRUNK = 5
    TENFOLD = 6
    THOUSANDFOLD = 7
    MILLIONFOLD = 8
    INF = 9
    NAN = 10


MEANINGS = {
    State.ABSENT: "no record",
    State.FINITE: "finite, with nothing to compare",
    State.STEADY: "as usual",
    State.MASK: "-inf all along, as in a mask",
    State.UNKNOWN: "finiteness unknown",
    State.SHRUNK: "under 1/1,000 of usual",
    State.TENFOLD: "over 10 times usual",
    State.THOUSANDFOLD: "over 1,000 times",
    State.MILLIONFOLD: "over a million times",
    State.INF: "infinity",
    State.NAN: "NaN",
}


def draw(reader: RunReader, rank: int, incident: Incident | None) -> Grids:
    """The steps around the incident's beginning, or else the latest."""
    heads, onset = _window(reader, rank, incident)
    facts = [number for number, each in reader.catalog.declarations.copy().items() if each.fact]
    steps = [_results(reader, reader.graph(rank), head, facts) for head in heads]
    if not any(len(step.tensor) for step in steps):
        return NOTHING
    # A whole step gives the order in which operators run; those that it lacks come after.
    leading = max(steps, key=lambda step: len(step.tensor))
    ids = np.concatenate([step.tensor for step in (leading, *steps)])
    operator_of, tensors = _operators(reader, ids[np.sort(np.unique(ids, return_index=True)[1])])
    cells = _cells(steps, operator_of, len(tensors))
    before = len(steps)
    if incident and onset is not None:  # an earlier fault that led to this one is not what is usual, either
        before = next((column for column in range(onset) if heads[column].iteration == incident.onset), onset)
    places = {(each.graph, each.node): number for number, each in enumerate(tensors)}
    grid = Grid(
        title="In the order they ran",
        noun="operator",
        spans=[(head.iteration, head.iteration) for head in heads],
        onset=onset,
        origin=places.get((incident.graph, incident.node)) if incident else None,
        states=grids.legend(MEANINGS),
        usual=State.STEADY,
        lines=_lines(tensors, _states(cells, before), cells.worst),
    )
    note = (
        "A cell is the largest magnitude in an operator's results; usual is its median over the first iterations shown."
    )
    if incident and onset is None:
        note += f" History does not hold iteration {incident.iteration}, so these are the latest."
    return Grids([grid], note)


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
    """The largest finite magnitude, or the norm where the source gives no extremes."""
    flags: NDArray[np.uint16]
    written: NDArray[np.bool_]
    """An input that its operator overwrote, so really a result."""


def _results(reader: RunReader, graph: Graph, head: StepHeader, facts: list[int]) -> _Results:
    """`facts` are the tensors that tell of a step, and are no part of the model."""
    rows = reader.rows(head.id)
    marks = graph.marks(rows)
    kept = (rows["flags"] & table.OVERFLOW_RECORD == 0) & (marks & LEFTOVER == 0) & ~np.isin(rows["tensor"], facts)
    peak = np.fmax(np.abs(rows["min"]), np.abs(rows["max"]))
    peak = np.where(np.isnan(peak), rows["l2"], peak)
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


class _Cells(NamedTuple):
    """Each is by operator and step."""

    peaks: NDArray[np.float64]
    flags: NDArray[np.uint16]
    worst: NDArray[np.int32]
    """The result that decides the cell's state, or -1 if there is none."""


def _cells(steps: list[_Results], operator_of: NDArray[np.int64], operators: int) -> _Cells:
    shape = (operators, len(steps))
    cells = _Cells(np.full(shape, np.nan), np.zeros(shape, np.uint16), np.full(shape, -1, np.int32))
    for column, step in enumerate(steps):
        owners = operator_of[step.tensor]
        order = np.lexsort((np.nan_to_num(step.peak), step.flags & table.INF > 0, step.flags & table.NAN))
        shown = order[((owners >= 0) | step.written)[order]]
        owners = np.where(owners < 0, ~owners, owners)[shown]
        cells.worst[owners, column] = step.tensor[shown]  # of an operator's results, the last stays
        np.fmax.at(cells.peaks[:, column], owners, step.peak[shown])
        np.bitwise_or.at(cells.flags[:, column], owners, step.flags[shown])
    return cells


def _states(cells: _Cells, before: int) -> NDArray[np.int64]:
    """Each operator is compared with its own median over the first half of the `before` columns."""
    present, peaks, flags = cells.worst >= 0, cells.peaks, cells.flags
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
        State.FINITE: np.isnan(growth) & (peaks != usual[:, None]),
    }
    return np.select(list(tests.values()), [int(state) for state in tests], int(State.STEADY))


def _lines(tensors: list[Tensor], states: NDArray[np.int64], worst: NDArray[np.int32]) -> list[Line]:
    chief = worst[np.arange(len(worst)), states.argmax(axis=1)]
    others: list[dict[int, int]] = [{} for _ in tensors]
    for line, column in np.argwhere((states > State.STEADY) & (worst != chief[:, None])).tolist():
        others[line][column] = int(worst[line, column])
    return list(map(Line, [each.node for each in tensors], chief.tolist(), grids.spelt(states), others))
