"""The execution order of a graph, as far as a dump shows it."""

import os
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from dumpwatch.dumps.files import open_regular
from dumpwatch.errors import UnreadableError
from dumpwatch.graph import Graph
from dumpwatch.model import Tensor
from dumpwatch.rdr import ExecNode
from dumpwatch.table import OVERFLOW_RECORD, Rows
from dumpwatch.watchpoints.patterns import flatten

MAX_ORDER_BYTES = 64 << 20
UNKNOWN_STREAM = 65535
"""What Ascend writes for a stream that it does not know."""
_NUMBER = re.compile(r"-op\d+\Z")


def observed(rows: Rows, tensors: Sequence[Tensor], graph: Graph | None) -> dict[int, list[ExecNode]]:
    """By graph: the operators of a step in the order they ran, each once."""
    _, firsts = np.unique(rows["tensor"], return_index=True)
    firsts = np.sort(firsts[rows["flags"][firsts] & OVERFLOW_RECORD == 0])
    orders: dict[int, dict[str, ExecNode]] = {}
    for number, stream in zip(rows["tensor"][firsts].tolist(), rows["stream"][firsts].tolist(), strict=True):
        tensor = tensors[number]
        nodes = orders.setdefault(tensor.graph, {})
        if tensor.op_type != "Parameter" and tensor.node not in nodes:
            # msprobe's records have a label, and no other name than their own.
            name = graph.full_name(number) if graph and not tensor.label else None
            source = graph.source(number) if graph else None
            info = f"{tensor.op_type}, dumped as {tensor.node}" + (f", from {source}" if source else "")
            nodes[tensor.node] = ExecNode(
                name or tensor.node, None, None if stream in (-1, UNKNOWN_STREAM) else stream, info
            )
    return {number: list(nodes.values()) for number, nodes in orders.items()}


def planned(root: str, rank: int, graph: int, ran: list[ExecNode]) -> list[ExecNode]:
    """The lines of MindSpore's order file, with what `ran` shows of them. Without that file, `ran` itself."""
    path = os.path.join(root, f"rank_{rank}", "execution_order", f"ms_execution_order_graph_{graph}.csv")
    try:
        with open_regular(path) as file:
            text = file.read(min(os.fstat(file.fileno()).st_size, MAX_ORDER_BYTES))
    except (OSError, UnreadableError):
        return ran
    header, *names = [line.strip() for line in text.decode("utf-8-sig", "replace").splitlines() if line.strip()] or [""]
    if not names or not header.lower().startswith("nodeexecutionorder"):
        return ran
    by_name = {node.node_name: node for node in ran}
    # With no graph file, MindSpore 2.10's `-opN` cannot be trusted. A stream is still certain where all
    # operators of one scope and type were dumped, and share it.
    streams: dict[str, list[int | None]] = {}
    for node in ran:
        streams.setdefault(_stem(node.node_name), []).append(node.stream_id)
    listed = Counter(map(_stem, names))
    certain = {stem: ids[0] for stem, ids in streams.items() if len(ids) == listed[stem] and len(set(ids)) == 1}

    def describe(name: str) -> ExecNode:
        if node := by_name.get(name) or by_name.get(name.rpartition("/")[2]):
            return ExecNode(name, None, node.stream_id, node.node_info)
        return ExecNode(name, None, certain.get(_stem(name)), "")

    return list(map(describe, names))


def _stem(name: str) -> str:
    return flatten(_NUMBER.sub("", name))
