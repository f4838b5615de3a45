"""Measures a backward pass, by hooks on its nodes. The nodes that one forward call made are one backward call."""

from __future__ import annotations

import collections
import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import torch

from .. import format
from ..trace import Site, Value
from .gate import GATE, Steps
from .measure import Tensor
from .tracer import SITE, Tracer

Node = Any


def graph_of(roots: list[Tensor]) -> list[Node]:
    """Each node comes after one of those that lead to it."""
    found = dict.fromkeys(root.grad_fn for root in roots if root.grad_fn is not None)
    waiting = list(found)
    while waiting:
        for node, _ in waiting.pop().next_functions:
            if node is not None and node not in found:
                found[node] = None
                waiting.append(node)
    return list(found)


def leaves_of(nodes: list[Node]) -> list[Tensor]:
    return [node.variable for node in nodes if _is_leaf(node)]


def _is_leaf(node: Node) -> bool:
    return type(node).__name__ == "AccumulateGrad"


def _runs_python(node: Node) -> bool:
    """Whether it is the job's own function, or a re-entrant checkpoint, which runs the job's modules again."""
    module = getattr(getattr(node, "_forward_cls", None), "__module__", "torch.")
    return not module.startswith("torch.") or module == "torch.utils.checkpoint"


def differentiate(tracer: Tracer | None, roots: list[Tensor]) -> Steps:
    """Around the job's own `backward`."""
    with Backward(tracer, roots).watching() if tracer else contextlib.nullcontext(), GATE.hiding():
        yield None


class Backward:
    def __init__(self, tracer: Tracer, roots: list[Tensor]) -> None:
        self._tracer, self._trace = tracer, tracer.trace
        self._nodes = graph_of(roots)
        self._sites: dict[Node, Site] = {}
        self._arriving: dict[tuple[Node, int], list[tuple[Value, int]]] = collections.defaultdict(list)
        """The gradients that are on their way to a node's input, each with the identity of its tensor."""
        self._roots = {(root.grad_fn, root.output_nr) for root in roots}
        self._forward: Site | None = None
        self._site: Site | None = None
        self._inputs: list[Value] = []
        self._results = 0
        self._outside: list[tuple[int, int, tuple[str, ...]]] = []

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        self._assign_sites()
        handles, thread, marks = [], GATE.thread, self._tracer.marks
        try:
            for node in self._sites:
                handles.append(node.register_prehook(functools.partial(self._hook, self._before, node)))
                handles.append(node.register_hook(functools.partial(self._hook, self._after, node)))
            yield
            self._hand_to_leaves()
        finally:
            GATE.thread, self._tracer.marks = thread, marks
            for handle in handles:
                handle.remove()

    def _assign_sites(self) -> None:
        """A function such as `linear` makes several nodes, of which only the last is tagged."""
        for node in self._nodes:
            if _is_leaf(node):
                continue
            site = self._sites[node] = node.metadata.get(SITE) or self._sites.get(node) or self._own_site(node, None)
            for following, _ in node.next_functions:
                untagged = following is not None and not _is_leaf(following) and SITE not in following.metadata
                # Autocast casts a weight once for all its users.
                if untagged and self._sites.setdefault(following, site) is not site:
                    following.metadata[SITE] = self._sites[following] = self._own_site(following, site)

    def _own_site(self, node: Node, near: Site | None) -> Site:
        name = node.name().partition("Backward")[0].rpartition(":")[2]
        return self._trace.site(name, near.module if near else "", near.stack if near else ())

    @staticmethod
    def _hook(method: Any, node: Node, *gradients: Any) -> None:
        GATE.own(method, node, *gradients)

    def _before(self, node: Node, gradients: tuple[Tensor | None, ...]) -> None:
        forward = self._sites[node]
        arrived = [
            (gradient, self._sum(forward, gradient, self._arriving.pop((node, at), [])))
            for at, gradient in enumerate(gradients)
            if gradient is not None and ((node, at) in self._arriving or (node, at) in self._roots)
        ]
        if arrived or forward is not self._forward:
            # The inner results of a call have no rows, so a call with several nodes keeps its first inputs.
            earlier = self._inputs if forward is self._forward else []
            self._forward, self._site, self._results = forward, None, 0
            self._inputs = [*earlier, *(value for _, value in arrived)]
        if _runs_python(node):
            for gradient, value in arrived:
                self._tracer.adopt(gradient, value)
            # On an accelerator this is one of autograd's threads, and the job's thread waits for it.
            self._outside.append((GATE.thread, GATE.hidden, self._tracer.marks))
            GATE.thread, GATE.hidden, self._tracer.marks = threading.get_ident(), 0, ("backward",)

    def _after(self, node: Node, results: tuple[Tensor | None, ...], _: object) -> None:
        if runs_python := _runs_python(node):
            GATE.thread, GATE.hidden, self._tracer.marks = self._outside.pop()
        for gradient, (following, at) in zip(results, node.next_functions):
            if gradient is None or following is None or self._sites.get(following) is self._sites[node]:
                continue
            value = (runs_python and self._tracer.known(gradient)) or self._result(node, gradient)
            if not _is_leaf(following):
                self._arriving[following, at].append((value, gradient._cdata))
            elif (name := self._tracer.weight_name(following.variable)) is not None:
                self._trace.gradients.setdefault(name, []).append(value)
            else:
                self._arriving[following, 0].append((value, 0))

    def _result(self, node: Node, gradient: Tensor) -> Value:
        tracer, forward = self._tracer, self._sites[node]
        value = tracer.measure(gradient)
        if self._trace.is_full:
            return value
        if self._site is None or forward is not self._forward:
            self._forward, self._site, self._results = forward, self._trace.backward_site(forward), 0
            self._trace.add_inputs(self._site, self._inputs)
        if self._trace.is_origin(self._inputs, [value]):
            tracer.keep_inputs(forward.node)
            value = tracer.with_samples(gradient, value)
        self._results += 1
        return self._trace.add_result(self._site, self._results - 1, self._inputs, value)

    def _sum(self, forward: Site, gradient: Tensor, parts: list[tuple[Value, int]]) -> Value:
        """Autograd adds up the gradients of a tensor that was used several times, and then runs its hooks."""
        if len(parts) == 1 and parts[0][1] == gradient._cdata:
            return parts[0][0]
        value = self._tracer.measure(gradient)
        if not parts or self._trace.is_full:
            return value._replace(feeder=format.UNSEEN if parts else format.CONSTANT)
        name = "add" if len(parts) > 1 else "hook"
        site = self._trace.site(name, forward.node, forward.stack, ("backward",))._replace(module=forward.module)
        return self._trace.add_result(site, 0, [part for part, _ in parts], value)

    def _hand_to_leaves(self) -> None:
        """A re-entrant checkpoint returns the gradients of its inputs' copies."""
        for (node, _), parts in self._arriving.items():
            if _is_leaf(node) and self._tracer.marks and isinstance(gradient := node.variable.grad, torch.Tensor):
                site = self._trace.site("add", self._tracer.path, (), ("backward",))
                inputs = [part for part, _ in parts]
                self._tracer.adopt(gradient, self._trace.add_result(site, 0, inputs, self._tracer.measure(gradient)))
