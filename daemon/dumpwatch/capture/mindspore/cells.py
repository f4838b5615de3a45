"""How MindSpore's cells and optimizers are built, and which of them the job has."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Iterator
from typing import Any

import mindspore
from mindspore import nn
from mindspore.experimental import optim

from ..framework import Module, Tensor
from ..identity import ByIdentity
from ..models import Model, kinds_of
from . import measure
from .gate import uncompiled

OPTIMIZERS = (nn.Optimizer, optim.Optimizer)

_HOLDERS = {"TrainOneStepCell", "WithLossCell", "WithEvalCell", "WithGradCell", "ForwardValueAndGrad", "_DataWrapper"}
_HOLDERS |= {"_VirtualDatasetCell", "PipelineCell", "GradAccumulationCell", "MicroBatchInterleaved"}
"""They hold a model in order to train it, and are no part of it."""
_CASTS = {"_OutputTo16", "_OutputTo32", "AmpDecorator"}
_MODAL = {"Dropout", "Dropout1d", "Dropout2d", "Dropout3d", "DropoutExt", "_BatchNorm", "MultiheadAttention"}
_SETTINGS = ("eps", "epsilon", "beta1", "beta2", "momentum", "weight_decay")

_PARENTS: ByIdentity[weakref.ref[Module]] = ByIdentity()


def is_holder(cell: Module) -> bool:
    """A job's own step is a cell that holds an optimizer."""
    return bool(kinds_of(cell) & _HOLDERS) or any(isinstance(each, OPTIMIZERS) for each in cell._cells.values())


def search() -> list[Module]:
    """All the cells of the process, the oldest first. Of those that run compiled, no call is ever seen."""
    everything = gc.get_objects()
    kinds = {kind for kind in set(map(type, everything)) if issubclass(kind, nn.Cell)}
    built = (each for each in everything if type(each) in kinds and "_create_time" in vars(each))
    cells = sorted(built, key=lambda cell: cell.create_time)
    _PARENTS.clear()
    for cell in cells:
        if not is_holder(cell) and not isinstance(cell, OPTIMIZERS):
            for child in cell._cells.values():
                if child is not None and _PARENTS.get(child) is None:
                    _PARENTS.put(child, weakref.ref(cell))
    return cells


def owners_of(weights: list[Tensor], cells: list[Module]) -> list[Module]:
    wanted = set(map(id, weights))
    return [
        cell
        for cell in cells
        if not wanted.isdisjoint(map(id, cell._params.values()))
        and not is_holder(cell)
        and not isinstance(cell, OPTIMIZERS)
    ]


class CellModel(Model):
    @staticmethod
    def root_of(module: Module) -> Module:
        for _ in range(100):
            if (parent := (_PARENTS.get(module) or (lambda: None))()) is None:
                break
            module = parent
        return module

    @staticmethod
    def children(module: Module) -> Iterator[tuple[str, Module]]:
        wraps = kinds_of(module) & _CASTS
        return (("" if wraps else name, child) for name, child in module._cells.items())

    @staticmethod
    def own(module: Module, kind: str) -> dict[str, Any]:
        """A normalisation keeps its running statistics in parameters that ask for no gradient."""
        parameters = getattr(module, "_params", {})
        if kind == "_parameters":
            return {name: each for name, each in parameters.items() if not name.startswith(("moving_", "running_"))}
        statistics = {name: each for name, each in parameters.items() if name.startswith(("moving_", "running_"))}
        return {**getattr(module, "_buffers", {}), **statistics}

    @staticmethod
    def mode_matters(module: Module) -> bool:
        if not kinds_of(module) & _MODAL or getattr(module, "use_batch_statistics", None) is not None:
            return False
        rate = getattr(module, "p", getattr(module, "dropout", 1))
        return bool(1 - module.keep_prob if rate is None else rate)

    def note_kinds(self, kinds: set[str]) -> None:
        self.is_sharded = mindspore.get_auto_parallel_context("parallel_mode") in (
            "semi_auto_parallel",
            "auto_parallel",
        )
        self.communicates |= self.is_sharded or "SyncBatchNorm" in kinds


class Optimizer:
    """One of MindSpore's, with the `param_groups` and `state` that the shared code reads. It lives as long as that."""

    def __init__(self, cell: Module) -> None:
        self.name = type(cell).__name__
        self.weights: list[Tensor] = list(cell.parameters)
        self.loss_scale: float = getattr(cell, "loss_scale", 1.0)
        """It divides the gradients by this."""
        self.counter: Tensor | None = cell._params.get("global_step", cell._params.get("state_step"))
        self.always_counts = self.counter is not None and type(cell).construct.__module__.startswith("mindspore.")
        lists = {name: e for name, e in vars(cell).items() if isinstance(e, mindspore.ParameterTuple)}
        kept = {name: e for name, e in lists.items() if len(e) == len(self.weights) and e[0] is not self.weights[0]}
        self.state = {
            weight: {"step": self.counter, **{name: each[at] for name, each in kept.items()}}
            for at, weight in enumerate(self.weights)
        }
        rates = [each for each in cell.get_parameters() if "learning_rate" in each.name or each is self.counter]
        own = [*rates, *(each for tensors in lists.values() for each in tensors), *cell._params.values()]
        self.own = {id(each) for each in own} - set(map(id, self.weights))
        """Its parameters other than the weights. A graph that has one of them makes its update."""
        self.param_groups: list[dict[str, Any]] = vars(cell).get("param_groups") or self._groups(cell)

    def _groups(self, cell: Module) -> list[dict[str, Any]]:
        """An `nn.Optimizer` has one rate, or one for each weight."""
        rates = list(cell.learning_rate) if cell.is_group_lr else [cell.learning_rate] * len(self.weights)
        numbers: dict[str, Any] = {name: getattr(cell, name, None) for name in _SETTINGS}
        settings = {
            name: float(e)
            for name, e in numbers.items()
            if isinstance(e, float) or (measure.is_readable(e) and e.size == 1)
        }
        groups: dict[object, dict[str, Any]] = {}
        for weight, rate in zip(self.weights, rates):
            group = groups.setdefault(
                id(rate),
                {"params": [], "lr": rate, "schedule": rate if isinstance(rate, nn.Cell) else None, **settings},
            )
            group["params"].append(weight)
        return list(groups.values())

    def look_up_rates(self) -> None:
        """A schedule is a cell that the optimizer calls inside its own graph, so it is asked once more."""
        for group in self.param_groups:
            if group.get("schedule") is not None:
                with uncompiled():
                    group["lr"] = group["schedule"].construct(self.counter)

    def steps_taken(self) -> int:
        return (
            int(self.counter.asnumpy().flat[0]) if self.counter is not None and measure.is_readable(self.counter) else 0
        )

    def fits(self, value: object) -> bool:
        """Whether these can be its gradients."""
        if not isinstance(value, (tuple, list)) or len(value) != len(self.weights):
            return False
        return all(
            measure.is_tensor(value[at]) and value[at].shape == self.weights[at].shape
            for at in (0, len(value) // 2, -1)
        )
