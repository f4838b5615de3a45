"""What the search and the plots are fed with, in the same form live and in a report."""

from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from dumpwatch import table
from dumpwatch.graph import Graph, Role
from dumpwatch.model import Direction
from dumpwatch.runs import RunView, extremes_of, figures
from dumpwatch.table import Catalog, Rows

MAX_POINTS = 20_000
"""Of one tensor. Past it, each stretch of the history keeps only its extremes."""
PLOTTED = ("min", "max", "mean", "abs_mean", "sd", "l2")

_ROLES = {int(role): None if role is Role.UNKNOWN else role.name.lower() for role in Role}


class Listed(Struct, frozen=True, gc=False):
    id: int
    graph: int
    op_type: str
    node: str
    io: Direction
    slot: int
    label: str
    role: str | None
    aliases: tuple[str, ...]
    """The other names by which `dumpwatch history` finds it."""


def listing(view: RunView, start: int, end: int) -> list[Listed]:
    """Part of the run's catalog, with the roles that the first rank's graph gives."""
    assert view.reader
    tensors = view.reader.catalog.tensors.values[start:end]
    graph = view.reader.graph(view.status.ranks[0].rank if view.status.ranks else 0)
    roles, titles = graph.roles()[start:end].tolist(), _titles(graph)
    listed = []
    for number, (each, role) in enumerate(zip(tensors, roles, strict=True), start):
        names = (graph.full_name(number), *titles.get(number, ()))
        aliases = tuple(name for name in names if name and name != each.node)
        listed.append(
            Listed(number, each.graph, each.op_type, each.node, each.io, each.slot, each.label, _ROLES[role], aliases)
        )
    return listed


def _titles(graph: Graph) -> dict[int, tuple[str, ...]]:
    """The names of the few tensors that are a curve."""
    titles = {
        number: figures.spellings(name)
        for name in ("loss_scale", "learning_rate")
        for number in figures.tensors_for(graph, name)
    }
    landmarks = graph.landmarks()
    for number, name in ((landmarks.gradient_norm, "gradient_norm"), (landmarks.loss, "loss")):
        if number is not None:
            titles[number] = figures.spellings(name)
    return titles


def thinned(points: Rows, rows: Rows, limit: int) -> tuple[Rows, Rows]:
    """About `limit` of one tensor's values, among them its peaks and troughs."""
    if len(rows) <= limit:
        return points, rows
    names = ("l2",) if np.isnan(rows["max"]).all() else ("max",) if (rows["count"] == 1).all() else ("min", "max")
    window, spoilt = -(-len(rows) * 2 * len(names) // limit), rows["flags"] & table.NON_FINITE > 0
    kept = extremes_of([(rows[name], spoilt) for name in names], window)
    return points[kept], table.pick(rows, kept)


def columns(catalog: Catalog, points: Rows, rows: Rows) -> dict[str, Any]:
    """Rows with their `execution` and `iteration`, as lists."""
    with np.errstate(all="ignore"):
        values = {name: rows[name] for name in PLOTTED} | {"zeros": rows["zero"] / rows["count"]}
    return {
        "tensor": rows["tensor"].tolist(),
        "execution": points["execution"].tolist(),
        "iteration": points["iteration"].tolist(),
        "nan": (rows["flags"] & table.NAN > 0).astype(int).tolist(),
        "inf": (rows["flags"] & table.INF > 0).astype(int).tolist(),
        "layout": rows["layout"].tolist(),
        "layouts": {number: catalog.layouts[number] for number in np.unique(rows["layout"]).tolist()},
        **{name: rounded(column) for name, column in values.items()},
    }


def rounded(values: NDArray[np.float64], digits: int = 7) -> list[float | None]:
    """Fit for JSON, with None for NaN. Seven digits are all that a float32 holds."""
    return [table.finite(float(f"{x:.{digits}g}")) for x in values.tolist()]
