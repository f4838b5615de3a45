"""Measures a backward pass, by hooks on its nodes. Each node is the derivative of one forward call."""

from __future__ import annotations

import collections
import functools
from typing import Any

from .. import format
from ..framework import Tensor
from ..trace import Site, Value
from . import measure
from .gate import GATE
from .tracer import Tracer

Node = Any


class Backward:
    """Make it between a traced forward pass and its backward pass. The hooks end with the graph."""

    def __init__(self, tracer: Tracer, roots: list[Tensor], weights: dict[str, Tensor]) -> None:
        self._tracer, self._trace = tracer, tracer.trace
        self._weights = {n._unique_id(): name for name, e in weights.items() if (n := e._grad_node) is not None}
        self._arriving: dict[tuple[int, int], list[Value]] = collections.defaultdict(list)
        """By a node and the slot of its forward result: the gradients that are on their way there."""
        waiting: list[tuple[Node, Site | None]] = [(e._grad_node, None) for e in roots if e._grad_node is not None]
        self._roots = {(e._grad_node._unique_id(), e._output_index) for e in roots if e._grad_node is not None}
        self.has_compiled = False
        """Whether a node is the derivative of a whole graph."""
        seen = set()
        while waiting:
            node, near = waiting.pop()
            if node is None or node.is_leaf() or node._unique_id() in seen:
                continue
            seen.add(node._unique_id())
            self.has_compiled |= "bprop_builder" in node.name()
            site = tracer.sites.get(node._sequence_nr()) or self._trace.site(
                node.name(), near.module if near else "", near.stack if near else ()
            )
            # The hook must not hold a node, or the graph would never be freed.
            edges = [(None if each is None else each._unique_id(), slot) for each, slot in node.next_functions]
            node.register_hook(functools.partial(GATE.own, self._after, node._unique_id(), site, edges))
            waiting += [(each, site) for each, _ in node.next_functions]

    def _after(self, node: int, forward: Site, edges: list[tuple[int | None, int]], results: Any, given: Any) -> None:
        tracer, trace = self._tracer, self._trace
        if trace.is_full:
            return
        inputs = [
            self._sum(forward, gradient, self._arriving.pop((node, slot), []))
            for slot, gradient in enumerate(given)
            if measure.is_tensor(gradient) and ((node, slot) in self._arriving or (node, slot) in self._roots)
        ]
        made = [(each, edge) for each, edge in zip(results, edges) if measure.is_tensor(each) and edge[0] is not None]
        site = trace.backward_site(forward)
        trace.add_inputs(site, inputs if made else [])
        for slot, (gradient, (following, at)) in enumerate(made):
            value = tracer.measure(gradient)
            if trace.is_origin(inputs, [value]):
                tracer.keep_inputs(forward.node)
                value = tracer.with_samples(gradient, value)
            value = trace.add_result(site, slot, inputs, value)
            if following in self._weights:
                trace.gradients.setdefault(self._weights[following], []).append(value)
            else:
                self._arriving[following or 0, at].append(value)

    def _sum(self, forward: Site, gradient: Tensor, parts: list[Value]) -> Value:
        """The gradients of a tensor that was used several times are added up."""
        if len(parts) == 1:
            return parts[0]
        value = self._tracer.measure(gradient)
        if not parts:
            return value._replace(feeder=format.CONSTANT)
        site = self._trace.site("Add", forward.node, forward.stack, ("backward",))._replace(module=forward.module)
        return self._trace.add_result(site, 0, parts, value)
