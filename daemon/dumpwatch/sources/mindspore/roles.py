"""The meaning of a MindSpore dump's tensors: from the graph files, and from operator types where there are none."""

import re

import numpy as np

from dumpwatch.graph import operators
from dumpwatch.graph.calls import Calls, signatures
from dumpwatch.graph.code_lines import code_lines
from dumpwatch.graph.model_graph import Landmarks, Meanings
from dumpwatch.graph.operators import traits
from dumpwatch.model import Tensor
from dumpwatch.roles import (
    BACKWARD,
    CONSTANT,
    DERIVATIVE,
    FROM_GRAPH,
    HOLDS_BATCH,
    HOLDS_STATE,
    HOLDS_STATISTICS,
    HOLDS_WEIGHT,
    IN_OPTIMIZER,
    IS_LOSS,
    IS_PARAMETER,
    IS_SCALE,
    LEFTOVER,
    TRAINED,
    UNDUMPED,
    UPDATE,
    WRITTEN,
    Frame,
    Role,
    Weight,
)
from dumpwatch.sources.mindspore import ir
from dumpwatch.sources.mindspore.dataflow import Flow
from dumpwatch.sources.mindspore.kernels import MOMENT, Meaning, by_type, has_no_result, of_update
from dumpwatch.sources.mindspore.optimizers import UPDATES, assigns
from dumpwatch.sources.mindspore.program import Program
from dumpwatch.table import Rows, pick, some

_CASTS = re.compile(r"[Cc]ast|astype|\.(to|half)\(")
_GUESSES = 3
"""Steps in which to try linking weights by value. At first, many are alike: all zeros or all ones."""


class GraphMeanings(Meanings):
    """Shared by the ranks whose graph files describe the same program."""

    def __init__(self, program: Program, calls: Calls) -> None:
        super().__init__()
        self.program = program
        self.version = 0
        self._calls = calls
        self._tensors = calls.catalog.tensors.values
        self._nodes: list[int | None] = []
        self._ids: dict[tuple[int, int, bool, int], int] = {}  # by graph, node, whether an output, and slot
        self._any: dict[tuple[int, int], int] = {}
        self._uncharted = np.zeros(0, np.uint8)  # how many more times to guess from each tensor's values
        self._guessed: dict[int, Weight] = {}
        self._guessed_losses: dict[int, int] = {}
        self._as_read: dict[int, int] = {}
        self._landmarks: Landmarks | None = None

    def catch_up(self) -> None:
        start = len(self._nodes)
        if not (new := self._tensors[start:]):
            return
        meanings = []
        found: dict[tuple[int, str, str], int | None] = {}
        for tensor_id, tensor in enumerate(new, start):
            key = (tensor.graph, tensor.op_type, tensor.node)
            index = found[key] = found[key] if key in found else self.program.find(tensor)
            self._nodes.append(index)
            if index is None:
                meanings.append(by_type(tensor))
            else:
                self._ids[tensor.graph, index, tensor.io == "output", tensor.slot] = tensor_id
                self._any.setdefault((tensor.graph, index), tensor_id)
                meanings.append(self._by_flow(tensor, self.program.flows[tensor.graph], index))
        self.cover(len(self._nodes))
        self.roles[start:], self.marks[start:] = zip(*meanings, strict=True)
        guesses = [0 if tensor.graph in self.program.flows else _GUESSES for tensor in new]
        self._uncharted = np.append(self._uncharted, np.array(guesses, np.uint8))
        self._changed()

    def _changed(self) -> None:
        self.version += 1
        self._landmarks = None

    def _holds(self, flow: Flow, index: int) -> int:
        node = flow.nodes[index]
        if node.stored and node.name in self.program.statistics:
            return HOLDS_STATISTICS
        if node.stored and node.name in self.program.weights:
            return HOLDS_WEIGHT | (TRAINED if node.name in self.program.trained else 0)
        if node.stored and (node.name in self.program.moments or MOMENT.fullmatch(node.name)):
            return HOLDS_STATE
        if node.op_type == "Parameter" and (index == flow.scale or node.name in self.program.scales):
            return IS_SCALE
        return HOLDS_BATCH if flow.batch[index] else 0

    def _by_flow(self, tensor: Tensor, flow: Flow, index: int) -> Meaning:
        """The meaning of a tensor whose node is in a graph file."""
        node = flow.nodes[index]
        if node.op_type == "Parameter":
            role, marks = self._of_parameter(flow, index)
        elif node.arguments and assigns(node.op_type):
            role, marks = self._of_assignment(tensor, flow, index)
        elif tensor.io == "input":
            role, marks = Role.UNKNOWN, self._of_input(tensor, flow, index)
        else:
            role, marks = _of_output(tensor, flow, index)
        if node.op_type != "Parameter":
            marks |= (DERIVATIVE if flow.differentiating[index] else 0) | (IN_OPTIMIZER if flow.optimizes(index) else 0)
        return role, marks | FROM_GRAPH | (BACKWARD if flow.backward[index] else 0)

    def _of_parameter(self, flow: Flow, index: int) -> Meaning:
        """What is neither a weight nor the batch is a gradient that another graph made, or the optimizer's own."""
        marks = IS_PARAMETER | self._holds(flow, index)
        if flow.only_differentiates:
            return Role.UNKNOWN, IS_PARAMETER
        if marks & HOLDS_STATISTICS:
            return Role.RUNNING_STATISTICS, marks
        if marks & (HOLDS_WEIGHT | HOLDS_BATCH):
            return (Role.WEIGHT if marks & HOLDS_WEIGHT else Role.BATCH), marks
        return (Role.GRADIENT if flow.backward[index] else Role.OPTIMIZER_STATE), marks

    def _of_assignment(self, tensor: Tensor, flow: Flow, index: int) -> Meaning:
        """An operator that stores into its first input is an update if that is a trained weight."""
        node = flow.nodes[index]
        target = flow.origin(node.arguments[0])
        held = self._holds(flow, target) & ~HOLDS_BATCH if target >= 0 else 0
        marks = UPDATE if held & TRAINED and flow.backward[index] else 0
        if node.op_type in UPDATES:
            role, more = of_update(tensor, node.op_type)
            return role, marks | (more if held & HOLDS_WEIGHT else more & (WRITTEN | LEFTOVER | HOLDS_STATE))
        if tensor.slot == 0 and target >= 0 and flow.nodes[target].stored:
            return Role.UNKNOWN, marks | (held | WRITTEN if tensor.io == "input" else 0)
        if tensor.io == "input":
            return Role.UNKNOWN, marks | self._of_input(tensor, flow, index)
        role, more = _of_output(tensor, flow, index)
        return (role if role in (Role.LOSS, Role.BATCH) else Role.UNKNOWN), marks | more

    def _of_input(self, tensor: Tensor, flow: Flow, index: int) -> int:
        """An input has no role, but its marks say whether it is a weight, the batch, or the terms of the loss."""
        node, marks = flow.nodes[index], 0
        source = node.arguments[tensor.slot].node if tensor.slot < len(node.arguments) else CONSTANT
        if source >= 0 and (flow.nodes[source].op_type == "Parameter" or flow.batch[source]):
            marks |= self._holds(flow, source) & ~(IS_SCALE | (HOLDS_STATISTICS if flow.backward[index] else 0))
            if tensor.slot > 2 and node.op_type.startswith("BatchNorm") and not flow.backward[index]:
                marks |= WRITTEN  # the moving mean and variance
        if flow.loss and flow.loss.node == index and tensor.slot == 0 and traits(node.op_type) & operators.REDUCES:
            marks |= IS_LOSS  # its terms, which stand for it in a dump of inputs only
        return marks

    def observe(self, rows: Rows, whole: bool) -> None:
        """Where a graph has no file, find its loss by shape and order, and link weights to updates by value."""
        self.catch_up()
        if not some(self._uncharted.take(rows["tensor"])):
            return
        rows = pick(rows, np.array([self._tensors[i].graph not in self.program.flows for i in rows["tensor"]]))
        ids = rows["tensor"]
        if whole:
            self._uncharted[ids] = np.maximum(self._uncharted[ids], 1) - 1
        before = dict(self._guessed), dict(self._guessed_losses)
        self._guess_losses(rows)
        self._guess_weights(rows)
        if (whole and self._guess_batch(rows)) or before != (self._guessed, self._guessed_losses):
            self._changed()

    def _guess_batch(self, rows: Rows) -> bool:
        """A `Parameter` that is new in each step, and ends the step as the forward pass read it, is no weight."""
        calls, ids = self._calls.catch_up(), rows["tensor"]
        marks, values = self.marks[ids], signatures(rows, ("mean", "l2"))
        backward = marks & BACKWARD != 0
        read = ~calls.output[ids] & (marks & IS_PARAMETER == 0) & (np.arange(len(ids)) < backward.argmax())
        # A norm writes its running statistics before they are dumped, so they look just the same.
        read &= np.array(["Norm" not in self._tensors[i].op_type for i in ids.tolist()])
        as_read = (self.roles[ids] == Role.WEIGHT) & (rows["count"] > 1) & np.isin(values, values[read])
        # Only where a graph's files are known to follow its updates. Another graph may update its weights later.
        as_read &= np.isin(calls.graph[ids], calls.graph[list(self._guessed)])
        now = dict(zip(ids[as_read].tolist(), values[as_read].tolist(), strict=True))
        batch = [i for i, value in now.items() if self._as_read.get(i, value) != value and i not in self._guessed]
        self._as_read = now
        self.roles[batch], self.marks[batch] = Role.BATCH, IS_PARAMETER | HOLDS_BATCH
        return bool(batch)

    def _guess_losses(self, rows: Rows) -> None:
        """In each graph, the last single number that a loss or a reduction gives before the backward pass."""
        calls, ids = self._calls.catch_up(), rows["tensor"]
        backward = self.marks[ids] & BACKWARD != 0
        reduces = calls.traits[ids] & (operators.LOSS | operators.REDUCES) != 0
        typed = backward & (calls.traits[ids] & operators.GRADIENT != 0)
        start = int(typed.argmax()) if typed.any() else len(rows)
        losses: dict[int, int] = {}
        for at in np.flatnonzero(reduces & calls.output[ids] & (rows["count"] == 1) & ~backward).tolist():
            tensor = self._tensors[ids[at]]
            real = "float" in calls.catalog.layouts[rows["layout"][at]].dtype
            # Independent operators run in any order, but a sum that comes late is more likely a gradient's norm.
            in_time = at < start or (tensor.graph not in losses and "Sum" not in tensor.op_type)
            if real and tensor.slot == 0 and in_time:
                losses[tensor.graph] = int(ids[at])
        for graph, loss in losses.items():
            if (old := self._guessed_losses.get(graph, loss)) != loss:
                self.roles[old], self.marks[old] = by_type(self._tensors[old])
            self._guessed_losses[graph] = loss
            self.roles[loss], self.marks[loss] = Role.LOSS, IS_LOSS

    def _guess_weights(self, rows: Rows) -> None:
        ids, marks = rows["tensor"].tolist(), self.marks[rows["tensor"]]
        if not (marks & UPDATE).any():
            return
        values = signatures(rows, ("mean", "l2")).tolist()
        stored: dict[int, list[int]] = {}
        for at in np.flatnonzero(marks & IS_PARAMETER).tolist():
            stored.setdefault(values[at], []).append(ids[at])
        updates = np.flatnonzero(marks & UPDATE).tolist()
        inputs = {(t.node, t.slot): ids[at] for at in updates if (t := self._tensors[ids[at]]).io == "input"}
        for at in updates:
            tensor, same = self._tensors[ids[at]], stored.get(values[at], [])
            same = [value for value in same if self.roles[value] == Role.WEIGHT] or same
            if marks[at] & HOLDS_WEIGHT and len(same) == 1:
                gradient, rate = (inputs.get((tensor.node, slot or -1)) for slot in UPDATES[tensor.op_type])
                self._guessed[same[0]] = Weight(same[0], None, gradient, rate, ids[at])
                self.roles[same[0]], self.marks[same[0]] = Role.WEIGHT, IS_PARAMETER | HOLDS_WEIGHT | TRAINED

    def landmarks(self) -> Landmarks:
        self.catch_up()
        if self._landmarks is None:
            flows = sorted(self.program.flows.items(), key=lambda item: not item[1].differentiates)
            losses = [self._output(graph, flow.loss) for graph, flow in flows]
            losses += [loss for _, loss in sorted(self._guessed_losses.items())]
            scales = np.flatnonzero(self.marks & (IS_SCALE | IS_PARAMETER) == IS_SCALE | IS_PARAMETER).tolist()
            loss = next((loss for loss in losses if loss is not None), None)
            self._landmarks = Landmarks(self._weights(flows), loss, scales[0] if scales else None)
        return self._landmarks

    def _weights(self, flows: list[tuple[int, Flow]]) -> list[Weight]:
        """One for each name. Graphs that train come first, so an evaluation graph's copy is passed over."""
        order = {graph: at for at, (graph, _) in enumerate(flows)}
        values = np.flatnonzero(self.roles == Role.WEIGHT).tolist()
        weights: dict[str, Weight] = {}
        for value in sorted(values, key=lambda value: order.get(self._tensors[value].graph, len(order))):
            graph, index = self._tensors[value].graph, self._nodes[value]
            if index is not None:
                name = self.program.flows[graph].nodes[index].name
                if name not in weights:
                    weights[name] = self._weight(value, graph, index, flows)
            elif graph not in order:
                weights.setdefault(self._tensors[value].node, self._guessed.get(value, Weight(value)))
        return list(weights.values())

    def _weight(self, value: int, graph: int, index: int, flows: list[tuple[int, Flow]]) -> Weight:
        flow = self.program.flows[graph]
        name = flow.nodes[index].name
        uses = [
            self._ids.get((graph, user, False, slot))
            for user in flow.users[index]
            if flow.forward[user] and not assigns(flow.nodes[user].op_type)
            for slot, argument in enumerate(flow.nodes[user].arguments)
            if argument.node == index
        ]
        before = _first(*(use for use in uses if use is not None and not self.marks[use] & WRITTEN))
        for other, updating in flows:
            if update := updating.updates.get(name):
                node = updating.nodes[update.node]
                gradient_slot, rate_slot = UPDATES.get(node.op_type, (-1, None))
                applied = updating.nodes[update.gradient.node] if update.gradient else None
                gradient = _first(
                    self._ids.get((other, update.node, False, gradient_slot)),
                    self._output(other, update.gradient),
                    self._output(graph, flow.handed_on.get(name)) if other != graph else None,
                    self._output(graph, flow.accumulated(applied.name)) if applied and applied.stored else None,
                )
                rate = None
                if rate_slot is not None and rate_slot < len(node.arguments):
                    given = self._ids.get((other, update.node, False, rate_slot))
                    rate = _first(given, self._output(other, node.arguments[rate_slot]))
                return Weight(value, before, gradient, rate, self._any.get((other, update.node)))
        return Weight(value, before, self._output(graph, flow.handed_on.get(name)))

    def _output(self, graph: int, value: ir.Value | None) -> int | None:
        return None if value is None else self._ids.get((graph, value.node, True, value.slot))

    def _locate(self, tensor_id: int) -> tuple[int, Flow, int] | None:
        self.catch_up()
        graph, index = self._tensors[tensor_id].graph, self._nodes[tensor_id]
        return None if index is None else (graph, self.program.flows[graph], index)

    def full_name(self, tensor_id: int) -> str | None:
        found = self._locate(tensor_id)
        return found[1].nodes[found[2]].name if found else None

    def feeders(self, tensor_id: int) -> list[int] | None:
        if not (found := self._locate(tensor_id)):
            return None
        graph, flow, index = found
        return [
            self._ids.get((graph, value.node, True, value.slot), self._any.get((graph, value.node), UNDUMPED))
            if value.node >= 0
            else CONSTANT
            for value in flow.nodes[index].arguments
        ]

    def is_taken(self, tensor_id: int) -> bool:
        found = self._locate(tensor_id)
        if not found or not (users := found[1].users[found[2]]):
            return False
        # What is stored lives on in its parameter, whose own row tells what becomes of it.
        return not all(assigns(found[1].nodes[user].op_type) for user in users)

    def is_inserted(self, tensor_id: int) -> bool:
        """The compiler's own casts have no lines, and those of mixed precision end in MindSpore's."""
        found = self._locate(tensor_id)
        if not found or found[1].nodes[found[2]].op_type != "Cast":
            return False
        line = code_lines(ir.frames(self.program.files[found[0]], found[2])).innermost
        return not (line and _CASTS.search(line.code))

    def forward_of(self, tensor_id: int) -> str | None:
        found = self._locate(tensor_id)
        forward = found[1].forward_of(found[2]) if found else None
        own = self._any.get((found[0], forward)) if found and forward is not None else None
        return None if own is None else self._tensors[own].node

    def ends_in_softmax(self, tensor_id: int) -> bool:
        found = self._locate(tensor_id)
        return found is not None and found[1].ends_in_softmax(found[2])

    def frames(self, tensor_id: int) -> list[Frame]:
        if not (found := self._locate(tensor_id)):
            return []
        graph, flow, index = found
        for _ in range(4):
            if frames := ir.frames(self.program.files[graph], index):
                return frames
            # An operator that the compiler put in has no lines. It serves the one that takes its result.
            if not flow.users[index]:
                break
            index = flow.users[index][0]
        return []


def _first(*choices: int | None) -> int | None:
    return next((choice for choice in choices if choice is not None), None)


def _of_output(tensor: Tensor, flow: Flow, index: int) -> Meaning:
    if flow.loss == ir.Value(index, tensor.slot):
        return Role.LOSS, IS_LOSS
    if flow.batch[index]:
        return Role.BATCH, HOLDS_BATCH
    if has_no_result(tensor):
        return Role.UNKNOWN, LEFTOVER
    if not flow.nodes[index].real:
        return Role.UNKNOWN, 0
    if flow.derivative[index] or index in flow.gradients:
        return Role.GRADIENT, 0
    return (Role.ACTIVATION if flow.forward[index] and flow.from_batch[index] else Role.UNKNOWN), 0
