"""Traces of small made-up steps, as each sort of source would give them."""

import io
import json

import numpy as np

from dumpwatch import table
from dumpwatch.graph import Graphs
from dumpwatch.graph.declared import DeclaredGraph
from dumpwatch.graph.model_graph import Capabilities
from dumpwatch.incidents.non_finite.trace import Trace
from dumpwatch.incidents.non_finite.tracing import follow
from dumpwatch.model import Tensor
from dumpwatch.roles import Declaration, Role
from dumpwatch.sources import known
from dumpwatch.sources.msprobe import dump_json
from tests.support.court import row


def guessed(*operators, flags=0):
    """A MindSpore step that has no graph file."""
    catalog = table.Catalog()
    rows = table.join(row(catalog, *each) for tensors in operators for each in tensors)
    rows["flags"] |= flags
    return traced(rows, known.graphs("/nonexistent", catalog).of(0))


def declared(*operators, intact=False, marks=None, forward=None, inserted=(), sampled=False, **meanings):
    """A step with edges. `meanings` gives a node's role and feeders, which are nodes or constants."""
    catalog = table.Catalog()
    rows = table.join(row(catalog, *each) for tensors in operators for each in tensors)
    numbers = {tensor.node: number for number, tensor in enumerate(catalog.tensors.values)}
    for number, tensor in enumerate(catalog.tensors.values):
        role, *feeders = meanings.get(tensor.node, [Role.UNKNOWN])
        more = {"marks": (marks or {}).get(tensor.node, 0), "forward": (forward or {}).get(tensor.node)}
        catalog.declare(number, Declaration(role=role, feeders=tuple(numbers.get(f, f) for f in feeders), **more))

    class Model(DeclaredGraph):
        def is_inserted(self, tensor):
            return catalog.tensors[tensor].node in inserted

    shows = Capabilities(has_edges=True, traces_some_steps=sampled)
    makers = {"mindspore": lambda _, calls: lambda _: Model(calls, "mindspore", shows)}
    return traced(rows, Graphs("/nonexistent", catalog, makers).of(0), intact)


def recorded(calls):
    """An msprobe step. A name that ends in its number is that of a forward call."""
    catalog = table.Catalog()
    catalog.expect("msprobe")
    data = {name + ".forward" * (name[-1].isdigit() and "Module" not in name): call for name, call in calls.items()}
    rows = dump_json.parse(dump_json.load(io.BytesIO(json.dumps({"data": data}).encode())), catalog).rows
    return traced(rows, known.graphs("/nonexistent", catalog).of(0))


def saved(**tensors):
    """A step of a plain folder."""
    catalog = table.Catalog()
    catalog.expect("plain")
    named = [(Tensor(0, "Tensor", name, "output", 0), np.array(values, np.float32)) for name, values in tensors.items()]
    for tensor, _ in named:
        catalog.tensors.id(tensor)
    return traced(table.join(row(catalog, *each) for each in named), known.graphs("/nonexistent", catalog).of(0))


def traced(rows, graph, intact=False):
    graph.observe(rows)
    return follow(Trace(rows, graph.marks(rows, closely=True), graph, intact), {})
