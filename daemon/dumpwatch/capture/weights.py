"""The weights that train, in groups by their optimizers. It lets go of them when the job does."""

from __future__ import annotations

import itertools
import operator
import sys
import weakref
from array import array
from collections.abc import Callable, Iterator
from typing import Any

from . import facts
from .framework import Measure, Module, Optimizer, Tensor
from .models import REGISTERED, Model
from .records import Key, Series
from .trace import Trace

UNNAMED = "parameter_"
"""Begins the name of a weight that no known module has."""

_REQUIRES_GRAD = operator.attrgetter("requires_grad")


def weight_key(name: str) -> Key:
    return Key("Parameter", name)


def _initial_key(name: str) -> Key:
    return Key("Parameter", f"{name}.initial")


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in getattr(optimizer, "param_groups", ()) for parameter in group["params"]]


class Group:
    """The weights of one optimizer, or with the number None those of none. Its lists run in parallel."""

    def __init__(self, number: int | None, measure: Measure) -> None:
        self.number, self.measure = number, measure
        self.names: list[str] = []
        self.tensors: list[Tensor] = []
        self.dtypes: set[Any] | None = set()
        """None unless all the tensors are ordinary ones."""
        self.norms: array[float] | None = None
        """After the last update."""
        self.limits: list[float] = []
        """The norms past which a weight has grown markedly."""
        self.values: tuple[Series, ...] = ()
        self.gradients: tuple[Series, ...] = ()
        self.changes: tuple[Series, ...] = ()

    def add(self, name: str, tensor: Tensor) -> None:
        self.names.append(name)
        self.tensors.append(tensor)
        self.dtypes = (
            self.dtypes | {tensor.dtype} if self.dtypes is not None and self.measure.is_ordinary(tensor) else None
        )

    def initial(self) -> tuple[Series, ...]:
        """For the weights as the launch found them."""
        return tuple(Series(_initial_key(e.key.node), e.dtype, e.shape, fact="initial") for e in self.values)

    def grads(self) -> list[Tensor | None]:
        return self.measure.gradients_of(self.tensors)


class Weights:
    """A weight is listed from the first backward pass at which it asks for a gradient."""

    _is_exiting = staticmethod(sys.is_finalizing)
    """It is kept here because Python empties the modules as it exits, and only then frees the job's models."""

    def __init__(self, measure: Measure, on_letting_go: Callable[[], None], is_busy: Callable[[], bool]) -> None:
        """`is_busy` tells whether the capture's own code is running."""
        self.measure, self._on_letting_go, self._is_busy = measure, on_letting_go, is_busy
        self.groups: list[Group] = []
        self.statistics = Group(None, self.measure)
        """The running statistics of normalisations, which have only `values`."""
        self.models: list[Model] = []
        self._optimizers: list[weakref.ref[Optimizer]] = []
        self._roots: list[weakref.ref[Module]] = []
        self._loose: list[weakref.ref[Tensor]] = []
        self._frozen: list[Tensor] = []
        self._trained: set[str] = set()
        self._feeders: dict[Key, list[Key | str]] = {}
        self._basis: object = None
        self._by_optimizer: dict[int, Group] = {}

    @property
    def optimizers(self) -> list[Optimizer]:
        return [optimizer for reference in self._optimizers if (optimizer := reference()) is not None]

    @property
    def has_wrapped_optimizer(self) -> bool:
        """One that wraps another, as SAM does, may change the weights by hand as a part of its own update."""
        return len(self.optimizers) > sum(group.number is not None for group in self.groups)

    @property
    def is_sharded(self) -> bool:
        return any(model.is_sharded for model in self.models)

    def versions(self) -> list[int]:
        return [each._version for group in self.groups for each in group.tensors]

    def add_optimizer(self, optimizer: Optimizer) -> None:
        if not any(each() is optimizer for each in self._optimizers):
            self._optimizers = [weakref.ref(each, self._let_go) for each in (*self.optimizers, optimizer)]

    def add_model(self, model: Model) -> None:
        if model not in self.models:
            self.models = [*(each for each in self.models if each.root() is not None), model]
            self._roots = [weakref.ref(root, self._let_go) for each in self.models if (root := each.root()) is not None]

    def add_loose(self, tensors: list[Tensor]) -> None:
        """For a job that has neither modules nor an optimizer."""
        self._loose, self._basis = [weakref.ref(each) for each in tensors], None

    def _let_go(self, _: object) -> None:
        """The job has dropped a model or an optimizer, so its weights must be freed too."""
        self._basis = None
        if self._is_exiting():
            return
        if self._is_busy():
            return  # the garbage collector has interrupted the capture, and the next `update` will do
        self._on_letting_go()
        for group in (*self.groups, self.statistics):
            group.tensors = []
        self.groups, self.statistics, self._frozen, self._by_optimizer = [], Group(None, self.measure), [], {}

    def group_of(self, optimizer: Optimizer) -> Group | None:
        return self._by_optimizer.get(id(optimizer))

    def names(self) -> dict[int, str]:
        """Of all the models' weights and buffers, by the ids of the tensors."""
        buffers = [each for model in self.models for each in model.tensors("_buffers")]
        return {id(tensor): name for name, tensor in reversed([*self._named(), *buffers])}

    def trained_ids(self) -> set[int]:
        return {id(each) for model in self.models for _, each in model.tensors("_parameters")}

    def update(self, anyway: bool = False) -> None:
        """Notice new models and optimizers, and weights that have thawed."""
        sizes = [(id(each), [len(group["params"]) for group in each.param_groups]) for each in self.optimizers]
        basis = (sizes, self.models, REGISTERED.weights)
        if anyway or basis != self._basis or any(map(_REQUIRES_GRAD, self._frozen)):
            self._basis = basis
            self._build()

    def connect(self, trace: Trace) -> None:
        """Take from a trace what feeds each gradient and running statistic."""
        for name, values in trace.gradients.items():
            self._feeders[Key("Gradient", f"{name}.grad")] = [value.feeder for value in values]
        self._feeders.update({Key("Statistic", name): [key] for name, key in trace.written.items()})
        for group in self.groups:
            group.gradients = tuple(each.revised(feeders=self._feeders.get(each.key)) for each in group.gradients)
        self.statistics.values = tuple(e.revised(feeders=self._feeders.get(e.key)) for e in self.statistics.values)

    def _named(self) -> Iterator[tuple[str, Tensor]]:
        """A tied weight comes several times, and keeps its first name."""
        for model in self.models:
            yield from model.tensors("_parameters")
        others = [*itertools.chain(*map(parameters_of, self.optimizers)), *(each() for each in self._loose)]
        yield from ((f"{UNNAMED}{at}", each) for at, each in enumerate(others) if each is not None)

    def _build(self) -> None:
        # Of two optimizers with the same weights, the later one replaces the earlier, or is wrapped by it.
        optimizers = self.optimizers
        owners = {
            id(parameter): (id(optimizer), number)
            for optimizer in optimizers
            for number, group in enumerate(optimizer.param_groups)
            for parameter in group["params"]
        }
        owning = {owner for owner, _ in owners.values()}
        groups = {
            key: Group(at, self.measure) for at, key in enumerate(id(each) for each in optimizers if id(each) in owning)
        }
        orphans, seen, self._frozen = Group(None, self.measure), set(), []
        rows: dict[Group, list[tuple[Series, Series, Series]]] = {}
        for name, tensor in self._named():
            if id(tensor) in seen:
                continue
            seen.add(id(tensor))
            if not (
                tensor.requires_grad or name in self._trained or self.measure.gradients_of([tensor])[0] is not None
            ):
                self._frozen.append(tensor)
                continue
            self._trained.add(name)
            owner, number = owners.get(id(tensor), (0, 0))
            group = groups.get(owner, orphans)
            group.add(name, tensor)
            rows.setdefault(group, []).append(self._series(name, tensor, group.number, number))
        for group, own in rows.items():
            group.values, group.gradients, group.changes = zip(*own)
        self.groups = [group for group in (*groups.values(), orphans) if group.names]
        self._by_optimizer = {
            id(optimizer): groups.get(id(optimizer)) or groups[owners[id(first)][0]]
            for optimizer in optimizers
            for first in parameters_of(optimizer)[:1]
        }
        self._build_statistics()

    def _series(self, name: str, tensor: Tensor, optimizer: int | None, group: int) -> tuple[Series, Series, Series]:
        layout = self.measure.dtype_name(tensor), self.measure.shape_of(tensor)
        module = name.rpartition(".")[0] or None
        key = Key("Gradient", f"{name}.grad")
        gradient = Series(key, *layout, role="weight_gradient", module=module, feeders=self._feeders.get(key))
        change = Series(Key("Update", f"{name}.update"), *layout, fact="change", module=module)
        shard = self.is_sharded or None
        about: dict[str, Any] = {
            "gradient": gradient.key,
            "change": change.key,
            "before": _initial_key(name),
            "module": module,
            "shard": shard,
        }
        if optimizer is not None:
            about.update(rate=facts.rate(optimizer, group).key, applied=facts.of_optimizer("applied", optimizer).key)
        return Series(weight_key(name), *layout, role="weight", **about), gradient, change

    def _build_statistics(self) -> None:
        self.statistics = group = Group(None, self.measure)
        for name, tensor in (each for model in self.models for each in model.tensors("_buffers")):
            module, _, own = name.rpartition(".")
            if own.startswith(("running_", "moving_")) and self.measure.is_ordinary(tensor):
                key = Key("Statistic", name)
                about = {"role": "statistic", "module": module or None, "feeders": self._feeders.get(key)}
                group.add(name, tensor)
                group.values += (Series(key, self.measure.dtype_name(tensor), self.measure.shape_of(tensor), **about),)
