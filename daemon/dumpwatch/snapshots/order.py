"""The execution order of a graph, as far as a dump shows it."""

import numpy as np

from dumpwatch.graph import Graph
from dumpwatch.rdr import ExecNode
from dumpwatch.sources import known
from dumpwatch.sources.source import Operator
from dumpwatch.table import OVERFLOW_RECORD, Catalog, Rows

Orders = dict[tuple[str, int], list[Operator]]
"""By source and graph."""


def observed(rows: Rows, catalog: Catalog, graph: Graph | None) -> Orders:
    """The operators of a step in the order they ran, each once. With no `graph`, no file of the dump is read."""
    _, firsts = np.unique(rows["tensor"], return_index=True)
    firsts = np.sort(firsts[rows["flags"][firsts] & OVERFLOW_RECORD == 0])
    orders: dict[tuple[str, int], dict[str, Operator]] = {}
    for number, stream in zip(rows["tensor"][firsts].tolist(), rows["stream"][firsts].tolist(), strict=True):
        tensor, source = catalog.tensors[number], catalog.source_of(number)
        nodes = orders.setdefault((source, tensor.graph), {})
        if tensor.node not in nodes and not any(
            each.name == source and each.ends_step(tensor) for each in known.SOURCES
        ):
            # Where a slot has a label of its own, its full name is that of the tensor and not of the operator.
            name = graph.full_name(number) if graph and not tensor.label else None
            line = graph.source(number) if graph else None
            description = f"{tensor.op_type}, dumped as {tensor.node}" + (f", from {line}" if line else "")
            nodes[tensor.node] = Operator(name or tensor.node, None if stream < 0 else stream, description)
    return {key: list(nodes.values()) for key, nodes in orders.items()}


def planned(root: str, rank: int, ran: Orders) -> Orders:
    """As each source's own files give them, where it has such files."""
    sources = {source.name: source for source in known.SOURCES}
    return {
        (name, graph): sources[name].execution_order(root, rank, graph, order) if name in sources else order
        for (name, graph), order in ran.items()
    }


def by_graph(orders: Orders) -> dict[int, list[ExecNode]]:
    """In the form of MindSpore's own recorder."""
    nodes: dict[int, list[ExecNode]] = {}
    for (_, graph), order in orders.items():
        nodes.setdefault(graph, []).extend(ExecNode(name, None, stream, text) for name, stream, text in order)
    return nodes
