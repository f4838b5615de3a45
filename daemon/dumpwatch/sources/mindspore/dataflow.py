"""What the data flow of a job's kernel graphs says about each node: forward or backward, weight, gradient, loss."""

import re
from collections import deque
from collections.abc import Iterator
from functools import cached_property

from msgspec import Struct

from dumpwatch.graph import operators
from dumpwatch.graph.operators import traits
from dumpwatch.sources.mindspore.ir import Ir, Node, Value
from dumpwatch.sources.mindspore.optimizers import UPDATES, assigns

_SCALAR = (b"", b"1")
_OPTIMIZER = re.compile(r"[Oo]ptim|-(\w*Adam\w*|A?SGD|Lamb|LARS|Momentum|Ada[a-z]+|RMSProp|Rprop|FTRL)/")
_REACH = 200
"""Nodes to look at in a search around one weight or mask."""


class Update(Struct, frozen=True):
    node: int
    gradient: Value | None


class Flow:
    """One graph. Lists are indexed like its nodes."""

    def __init__(self, ir: Ir) -> None:
        self.nodes = nodes = ir.nodes
        self.results = ir.results
        self.inputs = [[argument.node for argument in node.arguments if argument.node >= 0] for node in nodes]
        self._link_through_state()
        self.derivative = [node.name.startswith("Gradients/") for node in nodes]
        self.differentiates = any(self.derivative)
        # An optimizer under a condition, or compiled apart, is a graph whose inputs are gradients.
        self.only_updates = not self.differentiates and any(
            node.op_type in UPDATES or (assigns(node.op_type) and _OPTIMIZER.search(node.name)) for node in nodes
        )
        fed = [not node.stored if node.op_type == "Parameter" else _is(node, operators.FETCHES) for node in nodes]
        gradients = [not node.stored for node in nodes] if self.only_updates else self.derivative
        self.backward = self._downstream(gradients)
        # A backward pass that is compiled apart is given gradients, and the values that its forward pass saved.
        self.only_differentiates = self.differentiates and all(
            backward or node.op_type == "Parameter" or node.name.startswith("Expand/") or _is(node, operators.VIEW)
            for node, backward in zip(nodes, self.backward, strict=True)
        )
        if self.only_differentiates:
            self.backward = [not node.stored for node in nodes]
        self.batch = [False] * len(nodes) if self.only_updates or self.only_differentiates else fed
        self.from_batch = self._downstream(self.batch)
        self.loss, scaling = self._find_loss()
        self.forward = self._find_forward(scaling)
        # The compiler expands some backward formulas into operators with no scope.
        helpers = self._upstream(self.derivative)
        for index, node in enumerate(nodes):
            if helpers[index] and not self.forward[index] and node.name.startswith("Expand/"):
                self.backward[index] = True
        self.differentiating = [
            self.derivative[index] or (helpers[index] and self.backward[index] and node.name.startswith("Expand/"))
            for index, node in enumerate(nodes)
        ]
        """The backward pass itself, without what is done with its gradients."""
        self.scale = None if self.only_differentiates else self._find_scale(helpers)
        self.updates = self._find_updates()

    def _link_through_state(self) -> None:
        """An optimizer may store a moment and read it back, which the arguments alone do not show."""
        writers: dict[int, int] = {}
        for index, node in enumerate(self.nodes):
            inputs = self.inputs[index]
            if node.op_type.startswith("Assign") and inputs:
                writers[inputs[0]] = index
            elif writers and (node.op_type == "TensorMove" or _OPTIMIZER.search(node.name)):
                inputs += [writers[source] for source in inputs if source in writers]

    def _downstream(self, seeds: list[bool]) -> list[bool]:
        marked = list(seeds)
        for index, inputs in enumerate(self.inputs):
            for source in inputs:
                if marked[source]:
                    marked[index] = True
                    break
        return marked

    def _upstream(self, seeds: list[bool]) -> list[bool]:
        marked = list(seeds)
        for index in range(len(marked) - 1, -1, -1):
            if marked[index]:
                for source in self.inputs[index]:
                    marked[source] = True
        return marked

    @cached_property
    def users(self) -> list[list[int]]:
        users: list[list[int]] = [[] for _ in self.nodes]
        for index, inputs in enumerate(self.inputs):
            for source in inputs:
                users[source].append(index)
        return users

    def _find_loss(self) -> tuple[Value | None, set[int]]:
        """The loss, and the nodes that only scale it or undo that.

        It is the number that the graph returns, or else the result of its last loss operator, or else whatever a
        training graph returns from its forward pass.
        """
        returned = [value for value in self.results if self._is_forward_result(value.node)]
        candidates = self._whole_numbers(returned) or self._last_loss_operator()
        loss = next(iter(candidates or (returned if self.differentiates else [])), None)
        return self._before_scaling(loss) if loss else (None, set())

    def _is_forward_result(self, index: int) -> bool:
        """Whether a node computes real numbers from the batch, and not from gradients."""
        if index < 0 or not self.from_batch[index] or self.backward[index]:
            return False
        return self.nodes[index].real and bool(self.nodes[index].arguments)

    def _whole_numbers(self, returned: list[Value]) -> list[Value]:
        """The single numbers among the results, without those that are only parts of another."""
        if not self.differentiates and not any(node.stored for node in self.nodes):
            return []  # a fragment of control flow, or no model at all
        scalars = [value for value in returned if self.nodes[value.node].shape in _SCALAR]
        if len(scalars) < 2:
            return scalars
        sources = {source for value in scalars for source in self.inputs[value.node]}
        parts = self._upstream([index in sources for index in range(len(self.nodes))])
        return [value for value in scalars if not parts[value.node]]

    def _last_loss_operator(self) -> list[Value]:
        return [
            Value(index)
            for index, node in enumerate(self.nodes)
            if _is(node, operators.LOSS) and not self.backward[index] and node.shape in _SCALAR
        ][-1:]

    def _before_scaling(self, loss: Value) -> tuple[Value, set[int]]:
        """A scaled step returns loss * scale, or that divided by the scale again."""
        chain = [loss]
        while len(chain) < 8 and _is(node := self.nodes[chain[-1].node], operators.SCALES | operators.VIEW):
            data = [value for value in node.arguments if value.node >= 0 and self.from_batch[value.node]]
            if len(data) != 1 or self.nodes[data[0].node].shape not in _SCALAR:
                break
            chain.append(data[0])
        factors = [at for at, value in enumerate(chain[:-1]) if len(self.inputs[value.node]) > 1]
        cut = factors[-1] + 1 if factors else 0
        return chain[cut], {value.node for value in chain[:cut]}

    def _find_forward(self, scaling: set[int]) -> list[bool]:
        if self.only_updates or self.only_differentiates:
            return [False] * len(self.nodes)
        if not self.differentiates:
            return [True] * len(self.nodes)
        seeds = [
            self.from_batch[index] and not self.backward[index] and not node.name.startswith("Expand/")
            for index, node in enumerate(self.nodes)
        ]
        for index in scaling:
            seeds[index], self.backward[index] = False, True
        if self.loss:
            seeds[self.loss.node] = True
        return self._upstream(seeds)

    def _find_scale(self, helpers: list[bool]) -> int | None:
        """The loss scale: a single number that the backward pass uses and the forward pass does not."""
        for index, node in enumerate(self.nodes):
            if node.op_type == "Parameter" and node.real and node.shape in _SCALAR and helpers[index]:
                used = any(self.forward[user] for user in self.users[index])
                if not used:
                    return index
        return None

    def origin(self, value: Value) -> int:
        """The node whose values these are, behind casts and copies."""
        index = value.node
        for _ in range(8):
            if index < 0 or self.nodes[index].op_type not in ("Cast", "TransData", "TensorMove", "Identity"):
                break
            index = self.nodes[index].arguments[0].node if self.nodes[index].arguments else -1
        return index

    def _find_updates(self) -> dict[str, Update]:
        """By the name of the stored parameter that is written from gradients."""
        updates: dict[str, Update] = {}
        for index, node in enumerate(self.nodes):
            if not (self.backward[index] and node.arguments and assigns(node.op_type)):
                continue
            target = self.origin(node.arguments[0])
            if target < 0 or not self.nodes[target].stored or not self.nodes[target].real:
                continue
            slot = UPDATES[node.op_type][0] if node.op_type in UPDATES else len(node.arguments)
            if slot < len(node.arguments):
                updates[self.nodes[target].name] = Update(index, node.arguments[slot])
            elif self.nodes[target].name not in updates:
                updates[self.nodes[target].name] = Update(index, self._gradient_behind(index, self.nodes[target]))
        return updates

    def _around(self, start: int, edges: list[list[int]], shape: bytes | None) -> Iterator[int]:
        """Nodes of one shape that are joined to `start`, nearest first."""
        queue, seen = deque([start]), {start}
        while queue and len(seen) < _REACH:
            for index in edges[queue.popleft()]:
                if index not in seen and self.backward[index] and self.nodes[index].shape in (shape, None):
                    seen.add(index)
                    queue.append(index)
                    yield index

    def _gradient_behind(self, update: int, weight: Node) -> Value | None:
        """For an optimizer that is spelt out in small operators: the last value that all its formulas share."""
        behind = list(self._around(update, self.inputs, weight.shape))
        raw = [i for i in behind if self.derivative[i] or not any(j in behind for j in self.inputs[i])]
        if not raw:
            return None
        index = raw[0]
        if self.nodes[index].shape is None:  # one of several results
            taken = (value for user in (*behind, update) for value in self.nodes[user].arguments if value.node == index)
            return next(taken, None)
        while len(users := {user for user in self.users[index] if user in behind}) == 1:
            (user,) = users
            keeps = operators.SCALES | operators.VIEW | operators.COLLECTIVE
            constant = any(value.node < 0 for value in self.nodes[user].arguments)
            if not _is(self.nodes[user], keeps) or (constant and _is(self.nodes[user], operators.SCALES)):
                break
            index = user
        return Value(index)

    @cached_property
    def gradients(self) -> set[int]:
        """Gradients outside the backward pass's own scope: expanded formulas, and what is applied or handed on."""
        found = {index for index, inside in enumerate(self.differentiating) if inside and not self.derivative[index]}
        found.update(update.gradient.node for update in self.updates.values() if update.gradient)
        return found | {value.node for value in self.handed_on.values()}

    @cached_property
    def handed_on(self) -> dict[str, Value]:
        """By weight, the gradients that this graph returns for another graph to apply."""
        gradients = [v for v in self.results if v.node >= 0 and self.backward[v.node] and self.nodes[v.node].real]
        weights: dict[bytes, list[Node]] = {}  # by the identity of the operators that use them
        for index, node in enumerate(self.nodes):
            if node.identity and self.forward[index]:
                sources = [self.origin(value) for value in node.arguments]
                weights.setdefault(node.identity, []).extend(self.nodes[i] for i in sources if i >= 0)
        found: dict[str, Value] = {}
        for value in gradients:
            for index, slot in self._trunk(value):
                fitting = [
                    node.name
                    for node in weights.get(self.nodes[index].identity, ())
                    if node.stored and node.shape == self.nodes[value.node].shape
                ]
                if fitting:
                    # A norm's backward operator gives the data's gradient, then those of gain and bias.
                    found.setdefault(fitting[min(max(slot - 1, 0), len(fitting) - 1)], value)
                    break
        return found

    def optimizes(self, index: int) -> bool:
        return self.backward[index] and bool(_OPTIMIZER.search(self.nodes[index].name))

    def forward_of(self, index: int) -> int | None:
        """The forward operator that a backward one was derived from."""
        return self._forward_by_identity.get(self.nodes[index].identity) if self.derivative[index] else None

    @cached_property
    def _forward_by_identity(self) -> dict[bytes, int]:
        """The casts that are inserted around an operator share its identity."""
        forward = [(node, index) for index, node in enumerate(self.nodes) if node.identity and self.forward[index]]
        return {node.identity: index for node, index in sorted(forward, key=lambda each: each[0].op_type != "Cast")}

    def stored_arguments(self, index: int, slots: slice) -> set[str]:
        """The names of the stored parameters among some of an operator's arguments."""
        sources = [self.origin(value) for value in self.nodes[index].arguments[slots]]
        return {self.nodes[source].name for source in sources if source >= 0 and self.nodes[source].stored}

    def accumulated(self, name: str) -> Value | None:
        """The gradient that is added to a stored sum of gradients."""
        update = self.updates.get(name)
        return update.gradient if update else None

    def _trunk(self, value: Value) -> Iterator[tuple[int, int]]:
        for _ in range(12):
            yield value.node, value.slot
            earlier = [v for v in self.nodes[value.node].arguments if v.node >= 0 and self.backward[v.node]]
            if not earlier:
                return
            value = earlier[0]

    def ends_in_softmax(self, index: int) -> bool:
        """Whether a node's values go to a softmax with nothing but arithmetic and copies on the way."""
        queue, seen = deque([index]), {index}
        passing = operators.ADDS | operators.SCALES | operators.VIEW | operators.FILLS
        while queue and len(seen) < _REACH:
            for user in self.users[queue.popleft()]:
                if _is(self.nodes[user], operators.SOFTMAX):
                    return True
                if self.nodes[user].op_type == "Sub" and any(self.nodes[i].op_type == "Exp" for i in self.users[user]):
                    return True  # a softmax that is written out
                if user not in seen and _is(self.nodes[user], passing):
                    seen.add(user)
                    queue.append(user)
        return False


def _is(node: Node, trait: int) -> bool:
    return bool(traits(node.op_type) & trait)
