"""The size of each weight's gradient and update over a whole run, on which a dead or exploding layer stands out."""

from collections.abc import Sequence
from enum import IntEnum
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dumpwatch import table
from dumpwatch.graph import Graph, Weight
from dumpwatch.model import Incident
from dumpwatch.roles import Fact
from dumpwatch.runs import RunReader, StepHeader, step_of
from dumpwatch.table import Rows
from dumpwatch.web import grids, series, wording
from dumpwatch.web.grids import MAX_ROWS, Grid, Grids, Line

COLUMNS = 32
MAX_STEPS = 32
"""That are read for one column."""

Sizes = NDArray[np.float64]
"""Root mean squares. NaN is absent, and infinity stands for all that is not finite."""

NOTHING = Grids([], "This run shows no trained weights. `dumpwatch capture DIR -- COMMAND` records them.")


class State(IntEnum):
    """Of a size, against the median of all the model's."""

    ABSENT = 0
    STEADY = 1
    LESS = 2
    MORE = 3
    SMALL = 4
    LARGE = 5
    TINY = 6
    HUGE = 7
    ZERO = 8
    NAN = 9


MEANINGS = {
    State.ABSENT: "no record",
    State.STEADY: "near the median",
    State.LESS: "under 1/10 of it",
    State.MORE: "over 10 times",
    State.SMALL: "under 1/100",
    State.LARGE: "over 100 times",
    State.TINY: "under 1/10,000",
    State.HUGE: "over 10,000 times",
    State.ZERO: "zero, or none at all",
    State.NAN: "NaN or infinity",
}


class _Measure(NamedTuple):
    title: str
    tensors: list[int]
    """For each weight, the one to plot."""
    sizes: Sizes
    """By step and weight."""


def draw(reader: RunReader, rank: int, incident: Incident | None) -> Grids:
    heads = [head for _, head in reader.steps(rank)]
    if not heads:
        return NOTHING
    graph = reader.graph(rank)
    trained = [each for each in graph.weights() if each.gradient is not None or each.update is not None]
    names = {each: graph.weight_name(each.value) or reader.catalog.tensors[each.value].node for each in trained}
    weights = sorted(trained, key=lambda each: wording.in_natural_order(names[each]))
    if not weights:
        return NOTHING
    onset = step_of(incident, heads) if incident else None
    edges = sorted({len(heads) * column // COLUMNS for column in range(COLUMNS + 1)} | {onset or 0})
    columns = [_sample(heads[start:end]) for start, end in pairwise(edges)]
    read = [head for column in columns for head in column]
    firsts = np.cumsum([0, *map(len, columns[:-1])])
    drawn, medians = [], []
    for measure in _measures(reader, graph, weights, read):
        sizes = np.fmax.reduceat(measure.sizes, firsts).T
        if np.isnan(sizes).all():
            continue
        column = None if onset is None else edges.index(onset)
        median = _median(sizes[:, : column or None]) or _median(sizes)
        values = [series.rounded(line, 3) for line in np.where(np.isinf(sizes), np.nan, sizes)]
        lines = zip(weights, measure.tensors, grids.spelt(_states(sizes, median)), values, strict=True)
        grid = Grid(
            title=measure.title,
            noun="weight",
            spans=[(heads[start].iteration, heads[end - 1].iteration) for start, end in pairwise(edges)],
            onset=column,
            states=grids.legend(MEANINGS),
            usual=State.STEADY,
            lines=[Line(names[each], tensor, cells, values=own) for each, tensor, cells, own in lines],
        )
        drawn.append(grid)
        medians.append(f"{median:.2g}")
    if not drawn:
        return NOTHING
    note = f"A cell is the largest root mean square in its span, against the model's median: {' and '.join(medians)}."
    if len(read) < len(heads):
        note += f" {len(read):,} of the history's {len(heads):,} steps were read, so a brief leap may be missing."
    return Grids(drawn, note)


def _sample(heads: Sequence[StepHeader]) -> list[StepHeader]:
    """Some steps of a column, in order: its first, and those with the most rows, since some sources skip weights."""
    size = sum(head.rows for head in heads) // len(heads)
    count = max(2, min(MAX_ROWS // COLUMNS // max(size, 1), MAX_STEPS))
    fullest = sorted(range(1, len(heads)), key=lambda at: -heads[at].rows)
    return [heads[at] for at in sorted([0, *fullest[: count - 1]])]


def _measures(reader: RunReader, graph: Graph, weights: list[Weight], heads: list[StepHeader]) -> list[_Measure]:
    landmarks, declarations = graph.landmarks(), reader.catalog.declarations
    values = [each.value for each in weights]
    gradients, changes = [each.gradient for each in weights], [each.change for each in weights]
    denials = {declarations[fact].concerns: fact for fact in graph.facts(Fact.NO_GRADIENT)}
    denied = [None if each is None else denials.get(each) for each in gradients]
    scale = landmarks.scale if landmarks.scaled_gradients else None
    wanted = [*values, *gradients, *changes, *denied, scale]
    ids = np.array([-1 if each is None else each for each in wanted])
    rows = np.stack([_located(reader.rows(head.id), ids) for head in heads])
    value, gradient, change, denial, scales = np.split(rows, np.arange(1, 5) * len(weights), axis=1)
    with np.errstate(all="ignore"):
        sizes = _size(gradient) / np.where(scales["max"] > 0, scales["max"], 1)
        sizes[denial["tensor"] >= 0] = 0
        if any(each is not None for each in changes):
            update = _Measure("Size of the update", _or_else(changes, values), _size(change))
        else:
            update = _Measure(
                "Update: at least this, as the weight's statistics show", values, _least_change(value, heads)
            )
    return [_Measure("Size of the gradient", _or_else(gradients, values), sizes), update]


def _or_else(tensors: Sequence[int | None], others: Sequence[int]) -> list[int]:
    return [other if each is None else each for each, other in zip(tensors, others, strict=True)]


def _located(rows: Rows, ids: NDArray[np.int64]) -> Rows:
    """The last row of each of these tensors, or else a blank one of the tensor -1."""
    absent = table.blank(1)
    absent["tensor"] = -1
    places = np.full(max(rows["tensor"].max(initial=0), ids.max()) + 2, -1)
    places[rows["tensor"]] = np.arange(len(rows))
    return table.pick(table.join([rows, absent]), places[ids])


def _root_of_count(rows: Rows) -> Sizes:
    return np.sqrt(np.where(rows["count"] > 0, rows["count"], 1))


def _size(rows: Rows) -> Sizes:
    return np.where(rows["flags"] & table.NON_FINITE, np.inf, rows["l2"] / _root_of_count(rows))


def _least_change(values: Rows, heads: list[StepHeader]) -> Sizes:
    """No update is smaller than the change that it makes to the weight's mean, or to its root mean square."""
    moved = np.fmax(np.abs(np.diff(_size(values), axis=0)), np.abs(np.diff(values["mean"], axis=0)))
    apart = [b.ordinal - a.ordinal if a.execution == b.execution else np.nan for a, b in pairwise(heads)]
    sizes = np.vstack([np.full(values.shape[1], np.nan), moved / np.array(apart, np.float64)[:, None]])
    return np.where(values["flags"] & table.NON_FINITE, np.inf, sizes)


def _median(sizes: Sizes) -> float:
    known = sizes[np.isfinite(sizes) & (sizes > 0)]
    return float(np.median(known)) if len(known) else 0.0


def _states(sizes: Sizes, median: float) -> NDArray[np.int64]:
    tests = {
        State.ABSENT: np.isnan(sizes),
        State.NAN: np.isinf(sizes),
        State.ZERO: sizes == 0,
        State.HUGE: sizes >= 1e4 * median,
        State.TINY: sizes <= 1e-4 * median,
        State.LARGE: sizes >= 100 * median,
        State.SMALL: sizes <= median / 100,
        State.MORE: sizes >= 10 * median,
        State.LESS: sizes <= median / 10,
    }
    return np.select(list(tests.values()), [int(state) for state in tests], int(State.STEADY))
