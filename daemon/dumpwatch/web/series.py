"""What the search and the plots are fed with, in the same form live and in a report."""

from typing import Any

import numpy as np
from msgspec import Struct

from dumpwatch import table
from dumpwatch.graph import Role
from dumpwatch.model import Direction
from dumpwatch.runs import RunView
from dumpwatch.table import Catalog, Rows

MAX_POINTS = 20_000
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


def listing(view: RunView, start: int, end: int) -> list[Listed]:
    """Part of the run's catalog, with the roles that the first rank's graph gives."""
    assert view.reader
    tensors = view.reader.catalog.tensors.values[start:end]
    ranks = view.status.ranks
    roles = view.reader.graph(ranks[0].rank).roles()[start:end].tolist() if ranks and tensors else []
    roles += [Role.UNKNOWN] * (len(tensors) - len(roles))
    return [
        Listed(number, each.graph, each.op_type, each.node, each.io, each.slot, each.label, _ROLES[role])
        for number, (each, role) in enumerate(zip(tensors, roles, strict=False), start)
    ]


def columns(catalog: Catalog, points: Rows, rows: Rows) -> dict[str, Any]:
    """Rows with their `execution` and `iteration`, as lists. Seven digits are all that a float32 holds."""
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
        **{name: [table.finite(float(f"{x:.7g}")) for x in column.tolist()] for name, column in values.items()},
    }
