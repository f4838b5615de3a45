"""Makes each tag a tensor of the catalog, and tells what each stands for."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from dumpwatch import table, tags
from dumpwatch.graph.calls import Calls
from dumpwatch.graph.declared import DeclaredGraph
from dumpwatch.graph.model_graph import Capabilities, Landmarks
from dumpwatch.model import Layout, Tensor
from dumpwatch.roles import IS_CONTESTED, IS_EVALUATION_LOSS, IS_LOGGED, IS_METRIC, IS_RATE, IS_SCALE, Declaration, Role
from dumpwatch.sources.logs.track import Steps, Track
from dumpwatch.sources.logs.values import TagTable
from dumpwatch.table import Catalog, Rows, Step

OP_TYPES = {"loss": "Loss", "gradient_norm": "GradientNorm", "learning_rate": "LearningRate", "loss_scale": "LossScale"}
"""A tag may be the loss in one launch and a part of it in another, so its role belongs to the tensor's identity."""
OTHER = "Scalar"

_ROLES = {"Loss": Role.LOSS, "GradientNorm": Role.GRADIENT_NORM}
_MARKS = {"LearningRate": IS_RATE, "LossScale": IS_SCALE, OTHER: IS_METRIC}


class Tensors:
    def __init__(self, catalog: Catalog, table: TagTable) -> None:
        self._catalog, self._table = catalog, table
        self._known: dict[tuple[int, str, bool], int] = {}

    def rows(self, steps: Steps, track: Track) -> Rows:
        op_types = {choice.tag: OP_TYPES[curve] for curve, choice in track.curves.items()}
        ids = np.zeros(len(self._table), np.int32)
        for tag in np.flatnonzero(np.bincount(steps.values["tag"])).tolist():
            key = (tag, op_types.get(self._table[tag], OTHER), track.has_episodes)
            if key not in self._known:
                self._known[key] = self._declare(*key)
            ids[tag] = self._known[key]
        rows = table.of_numbers(steps.values["value"])
        rows["tensor"], rows["sequence"] = ids[steps.values["tag"]], steps.positions
        if len(rows):
            rows["layout"] = self._catalog.layouts.id(Layout("float64", ()))
        return rows

    def _declare(self, tag: int, op_type: str, has_episodes: bool) -> int:
        name, role, marks = self._table[tag], _ROLES.get(op_type, Role.UNKNOWN), IS_LOGGED | _MARKS.get(op_type, 0)
        if role == Role.LOSS and (has_episodes or tags.is_contested(name)):
            marks |= IS_CONTESTED
        if op_type == OTHER and tags.is_evaluation_loss(name):
            marks |= IS_EVALUATION_LOSS
        number = self._catalog.tensors.id(Tensor(0, op_type, name, "output", 0))
        earlier = self._catalog.declarations.get(number)
        marks |= earlier.marks if earlier else 0
        self._catalog.declare(number, Declaration(role=role, marks=marks))
        return number


class LogGraph(DeclaredGraph):
    """Each launch may log its curves under other tags."""

    def __init__(self, calls: Calls, source: str) -> None:
        super().__init__(calls, source, Capabilities(updates_may_be_hidden=True))

    def landmarks(self) -> Landmarks:
        return self._among(np.flatnonzero(self.meanings().marks & IS_LOGGED))

    def logged_curves(self, step: Step) -> Landmarks:
        tensors = step.rows["tensor"]
        return self._among(np.append(np.unique(step.passed["tensor"]), tensors) if len(step.passed) else tensors)

    def _among(self, tensors: NDArray[Any]) -> Landmarks:
        """Of several for one curve, the last."""
        marks = self.meanings().marks
        found = {self._tensors[number].op_type: number for number in tensors[marks[tensors] & IS_METRIC == 0].tolist()}
        loss, norm, rate, scale = map(found.get, OP_TYPES.values())
        return Landmarks(
            [], loss, scale, norm, rate=rate, contested=loss is not None and bool(marks[loss] & IS_CONTESTED)
        )

    def display_name(self, tensor: int) -> str:
        return self._tensors[tensor].node
