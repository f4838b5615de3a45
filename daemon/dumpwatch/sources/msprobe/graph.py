"""One rank's graph, inferred from the records of its steps and worked out only when asked."""

from collections import OrderedDict

import numpy as np

from dumpwatch.graph.calls import Calls
from dumpwatch.graph.model_graph import Capabilities, Landmarks, Meanings, ModelGraph
from dumpwatch.roles import Frame, Marks
from dumpwatch.sources.msprobe import names, stacks
from dumpwatch.sources.msprobe.inference import Inference, infer
from dumpwatch.table import Rows, join

KINDS_OF_STEP = 8
TRIES = 4
"""Steps from which to infer the same calls again while their values leave doubt."""
MANY_ROWS = 4096
_SHOWS = Capabilities(
    weights_before_update=True,
    roles_are_inferred=True,
    backward_omits_saved=True,
    calls_may_be_hidden=True,
    updates_may_be_hidden=True,
    how_to_see_more='Record more calls, with "level": "mix" and "risk_level": "ALL", and run this step again.',
)


class Inferences:
    """One run's latest inferences. Steps that make the same calls have the same structure, on any rank."""

    def __init__(self, calls: Calls) -> None:
        self._calls = calls
        self.learner: InferredGraph | None = None
        """The one rank that may hold many rows of unfinished steps."""
        self._by_calls: OrderedDict[bytes, Inference] = OrderedDict()

    def of(self, rows: Rows, again: bool = False) -> Inference:
        key = rows["tensor"].tobytes()
        known = self._by_calls.get(key)
        if known is None or (again and _is_worth_another_try(known)):
            fresh = infer(rows, self._calls.catch_up())
            if known:
                known.tries = fresh.tries = known.tries + 1
            if known is None or fresh.legible or not known.legible:
                known = self._by_calls[key] = fresh
            if len(self._by_calls) > KINDS_OF_STEP:
                self._by_calls.popitem(last=False)
        self._by_calls.move_to_end(key)
        return known


def _is_worth_another_try(inference: Inference) -> bool:
    return not inference.certain and inference.tries < TRIES


class InferredGraph(ModelGraph):
    def __init__(self, calls: Calls, inferences: Inferences) -> None:
        super().__init__(calls)
        self._inferences = inferences
        self._leading: Inference | None = None
        """Of the most complete step of this execution."""
        self._known = np.zeros(0, bool)
        """By tensor: whether a whole step that holds it has been inferred."""
        self._pending: list[tuple[str, Rows]] = []
        """Pieces of unfinished steps that hold other tensors, with their folders."""
        self._stale = False
        self._folder = ""
        self._execution = -1
        self._version = 0
        self._weights = 0.0, 0
        """A sum that changes when the weights do, and the number of steps that have shown it."""
        self._accumulates = False
        """Whether each step is one micro-batch, whose loss is divided by the steps from one update to the next."""

    def shows(self) -> Capabilities:
        return _SHOWS

    def version(self) -> int:
        self.meanings()
        return self._version

    def learn(self, rows: Rows, folder: str, execution: int) -> None:
        if execution != self._execution:
            self._execution, self._stale = execution, True
            self._known, self._leading = np.zeros(0, bool), None
        if self._is_new(rows) and len({folder for folder, _ in self._pending}) < TRIES:
            self._pending.append((folder, rows))
            self._stale = True
            if sum(len(piece) for _, piece in self._pending) > MANY_ROWS:
                self._take_turn()
        self._folder = folder

    def _take_turn(self) -> None:
        """The rank that had the turn learns what it can from its pieces, and the rest once its step is whole."""
        other, self._inferences.learner = self._inferences.learner, self
        if other and other is not self:
            other.meanings()
            other._pending = []

    def observe(self, rows: Rows, whole: bool) -> None:
        if not whole:
            return
        leading = self._leading
        if self._is_new(rows) or (leading and _is_worth_another_try(leading) and len(rows) == len(leading.ids)):
            self._adopt(self._inferences.of(rows, again=True))
            self._known[rows["tensor"]] = True
        self._pending = [(folder, piece) for folder, piece in self._pending if self._is_new(piece)]
        if self._leading and self._leading.divisor > 1 and not self._accumulates:
            self._count_steps_to_an_update(rows, self._leading)

    def _count_steps_to_an_update(self, rows: Rows, leading: Inference) -> None:
        shown = np.isin(rows["tensor"], [weight.value for weight in leading.landmarks.weights])
        (last, steps), total = self._weights, float(np.nansum(rows["l2"][shown]))
        self._weights = total, steps + 1 if total == last else 1
        if total != last and steps == leading.divisor:
            self._accumulates = True
            self._version += 1

    def _is_new(self, rows: Rows) -> bool:
        if len(self._known) < len(self._tensors):
            self._known = np.append(self._known, np.zeros(len(self._tensors) - len(self._known), bool))
        return not self._known[rows["tensor"]].all()

    def _adopt(self, inference: Inference) -> None:
        """Calls are numbered within a step, so a name may mean something else in an evaluation step."""
        meanings = super().meanings()
        leads = self._leading is None or inference.completeness >= self._leading.completeness
        chosen = slice(None) if leads else meanings.marks[inference.ids] == 0
        meanings.roles[inference.ids[chosen]] = inference.roles[chosen]
        meanings.marks[inference.ids[chosen]] = inference.marks[chosen]
        if leads:
            self._leading = inference
        self._version += 1

    def meanings(self) -> Meanings:
        pending, self._stale = (self._pending if self._stale else []), False
        for folder in dict.fromkeys(folder for folder, _ in pending):
            rows = join(piece for other, piece in pending if other == folder)
            if self._leading is None or len(rows) >= len(self._leading.ids):
                self._adopt(self._inferences.of(rows))
        return super().meanings()

    def marks_in(self, step: Rows) -> Marks:
        return self._inferences.of(step).marks

    def landmarks(self) -> Landmarks:
        self.meanings()
        if not self._leading:
            return super().landmarks()
        landmarks = self._leading.landmarks
        return landmarks._replace(loss_factor=self._leading.divisor) if self._accumulates else landmarks

    def frames(self, tensor: int, folder: str) -> list[Frame]:
        return stacks.frames(folder or self._folder, self._tensors[tensor].node)

    def enclosing(self, tensor: int, folder: str) -> str | None:
        return stacks.enclosing(folder or self._folder, self._tensors[tensor].node)

    def returned_by(self, tensor: int) -> tuple[str, ...]:
        return names.returned_by(self._tensors[tensor])

    def arguments(self, tensor: int, folder: str) -> dict[str, str]:
        return stacks.arguments(folder or self._folder, self._tensors[tensor].node)

    def full_name(self, tensor: int) -> str | None:
        return names.parameter_name(self._tensors[tensor])

    weight_name = full_name

    def display_name(self, tensor: int) -> str:
        return names.display_name(self._tensors[tensor])

    def forward_of(self, tensor: int) -> str | None:
        node = self._tensors[tensor].node
        return names.forward_name(node) if names.is_backward(node) else None

    def computed_in(self, tensor: int) -> str | None:
        node = self._tensors[tensor].node
        return names.forward_name(node).replace(".forward.", ".backward.") if ".parameters_grad" in node else None

    def is_container(self, tensor: int) -> bool:
        return names.is_module(self._tensors[tensor].node)

    def is_operator(self, tensor: int) -> bool:
        return not self._tensors[tensor].node.endswith(".debug")
