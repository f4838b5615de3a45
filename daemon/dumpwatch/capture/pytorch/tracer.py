"""Measures every torch function that a forward pass calls, in the job's own step or in a replay of it.

It calls each function just as the job did, so a traced step computes the same bits. A `TorchDispatchMode` would not:
under one, PyTorch takes other paths through `matmul`, `cumprod` and more.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .. import format
from ..framework import Module
from ..identity import ByIdentity
from ..models import Models, join
from ..records import Key
from ..stacks import Stacks
from ..trace import Site, Trace, Value, scalars_among
from ..weights import UNNAMED, weight_key
from . import measure
from .gate import GATE, Steps
from .measure import TENSORS, Tensor, address_of, version
from .operators import Operator

SITE = "dumpwatch"
"""In the metadata of an autograd node: the call that made it."""
STACKS = Stacks(str(torch.__path__[0]))

MAX_HELD_BYTES = 64 << 20
"""Of forward inputs, in case the backward call turns out to be the origin."""

_SCALARS = (int, float, bool, str, torch.dtype)


class _Seen(NamedTuple):
    value: Value | None
    """None for memory that was allocated and is yet to be filled."""
    version: int
    is_new: bool
    """Whether a traced call made it."""
    received: Site | None = None
    """The collective that is filling it."""


class Tracer:
    """`brief` spares the statistics that the graph and the search for a NaN do not need."""

    def __init__(self, trace: Trace, models: Models, names: dict[int, str], brief: bool) -> None:
        self.trace, self.brief = trace, brief
        self.arrivals: list[Tensor] = []
        """Non-finite tensors that were made before the trace began."""
        self.marks: tuple[str, ...] = ()
        self._models, self._names = models, dict(names)
        self._modules: list[tuple[str, Module]] = []
        self._seen: ByIdentity[_Seen] = ByIdentity()
        self._batch: ByIdentity[bool] = ByIdentity()
        self._writers: dict[int, Key | str] = {}
        """By the address of a storage: the last result that was written into it."""
        self._held: dict[str, tuple[int, list[tuple[Tensor, int]]]] = {}
        self._held_bytes = 0

    # What a replay overrides

    def stand_in(self, tensor: Tensor) -> Tensor:
        return tensor

    def original(self, tensor: Tensor) -> Tensor:
        return tensor

    def calling(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[..., Any] | None:
        return None

    # Modules

    @property
    def path(self) -> str:
        return self._modules[-1][0] if self._modules else ""

    def enter(self, module: Module, arguments: Any) -> None:
        if self._modules:
            known = (model.path_of(module) for model in self._models.all())
            path = next((each for each in known if each is not None), join(self.path, type(module).__name__))
        else:
            path = self._models.of(module).path_of(module) or ""
            for tensor in TENSORS.find(arguments) if not self.marks else ():
                self._batch.put(tensor, True)
        self._modules.append((path, module))

    def leave(self, result: Any) -> None:
        path, _ = self._modules.pop()
        for tensor in TENSORS.find(result)[:1]:
            if (seen := self._seen.get(tensor)) and seen.value:
                self.trace.name_module(path, seen.value)

    # Calls

    def operator(self, operator: Operator, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Steps:
        targets = operator.targets(args, kwargs)
        tensors = [] if operator.loads else TENSORS.find((args, kwargs))
        if operator.name == "set.data":
            tensors = tensors[1:]
        before = {id(each): self.value_of(each) for each in targets if not self._is_unfilled(each)}
        versions = [version(each) for each in tensors]
        result = yield self.calling(function, args, kwargs)
        results = TENSORS.find(result) or (targets if operator.name != "set.grad" else [])
        # A call such as `contiguous` often has nothing to do, and returns its argument.
        idle = not targets and {id(self.original(each)) for each in results} <= set(map(id, tensors))
        if results and operator.allocates:
            self._seen.put(results[0], _Seen(None, version(results[0]), True))
        elif results and not (idle or self.trace.is_full or self._prepares_the_batch(operator, tensors, results)):
            reads_only_the_shape = operator.name.endswith("_like") or operator.name.startswith("new_")
            read = [] if reads_only_the_shape else list(zip(tensors, versions))
            self._add_call(operator, args, kwargs, read, before, results)
        return result

    def _add_call(
        self,
        operator: Operator,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        read: list[tuple[Tensor, int]],
        before: dict[int, Value],
        results: list[Tensor],
    ) -> None:
        """`before` has what the tensors held that it has overwritten."""
        targets = operator.targets(args, kwargs)
        overwritten = {id(each) for each in targets if id(each) not in before or "out" in kwargs}
        kept = _running_statistics(operator, args, kwargs)
        skipped = overwritten | set(map(id, kept))
        read = [(each, old) for each, old in read if id(each) not in skipped]
        inputs = [before.get(id(each)) or self.value_of(each) for each, _ in read]
        # Memory that is only partly filled may still hold anything.
        leftover = "out" not in kwargs and overwritten and all(each.is_finite for each in inputs)
        site = self.site(operator.name)
        about = {"arguments": scalars_among(args, kwargs, _SCALARS) or None}
        values = self.record(site, read, inputs, [*results, *kept], about, bool(leftover))
        for tensor, value in zip(kept, values[len(results) :]):
            if (name := self._name_of(tensor)) and isinstance(value.feeder, Key):
                self.trace.written[name] = value.feeder
        for tensor, value in zip(targets, values):
            if (address := address_of(tensor)) is not None:
                self._writers[address] = value.feeder

    def whole(self, name: str, arguments: Any, result: Any) -> None:
        """A call whose inside may have been hidden. Results that no traced operator made are its own."""
        results, site = TENSORS.find(result), self.site(name)
        unseen = [each for each in results if not self._is_current(each)]
        if unseen and not self.trace.is_full:
            read = [(each, version(each)) for each in TENSORS.find(arguments)]
            self.record(site, read, [self.value_of(each) for each, _ in read], unseen, {}, False)
        for tensor in results:
            self.tag(tensor, site)

    def site(self, name: str) -> Site:
        return self.trace.site(name, self.path, STACKS.here(), self.marks)

    def record(
        self,
        site: Site,
        read: list[tuple[Tensor, int]],
        inputs: list[Value],
        results: list[Tensor],
        about: dict[str, Any],
        leftover: bool,
    ) -> list[Value]:
        values = [self._measure_result(each, read, inputs) for each in results]
        self._hold(site, read)
        self.trace.add_inputs(site, inputs, **about)
        if not leftover and self.trace.is_origin(inputs, values):
            self.keep_inputs(site.node, read)
            values = [self.with_samples(each, value) for each, value in zip(results, values)]
        for slot, tensor in enumerate(results):
            unfilled = leftover and not values[slot].is_finite
            value = values[slot]._replace(marks=("leftover",)) if unfilled else values[slot]
            values[slot] = self.trace.add_result(site, slot, inputs, value, **about)
            if self.weight_name(tensor) is None and not isinstance(tensor, torch.nn.Parameter):
                self._seen.put(tensor, _Seen(None if unfilled else values[slot], version(tensor), True))
            self.tag(tensor, site)
        return values

    def tag(self, tensor: Tensor, site: Site) -> None:
        if tensor.requires_grad and (node := tensor.grad_fn) is not None:
            node.metadata.setdefault(SITE, site)
            # An operator that writes into a view gives the base a new node too.
            if tensor._base is not None and (node := tensor._base.grad_fn) is not None:
                node.metadata.setdefault(SITE, site)

    def receive(self, name: str, tensors: list[Tensor]) -> None:
        """A collective may still be at work when it returns, so its results are measured when they are next used."""
        site = self.site(name)
        for tensor in tensors:
            seen = self._seen.get(tensor)
            sent = seen.value if seen and seen.version == version(tensor) and "reduce" in name else None
            self._seen.put(tensor, _Seen(sent, -2, True, site))

    def adopt(self, tensor: Tensor, value: Value) -> None:
        """The tensor is another handle on a value that has its row."""
        self._seen.put(tensor, _Seen(value, version(tensor), True))

    def known(self, tensor: Tensor) -> Value | None:
        seen = self._seen.get(tensor)
        return seen.value if seen and seen.is_new and seen.version == version(tensor) else None

    def is_new(self, tensor: Tensor) -> bool:
        seen = self._seen.get(tensor)
        return bool(seen and seen.is_new)

    # Values

    def measure(self, tensor: Tensor) -> Value:
        return Value(measure.dtype_name(tensor), measure.shape_of(tensor), measure.statistics(tensor, self.brief))

    def with_samples(self, tensor: Tensor, value: Value) -> Value:
        return (
            value if value.is_finite else value._replace(samples=measure.bad_samples(tensor, value.statistics[0] > 0))
        )

    def value_of(self, tensor: Tensor) -> Value:
        """As the input of a call."""
        tensor = self.original(tensor)
        seen = self._seen.get(tensor)
        if seen and seen.value and seen.version == version(tensor):
            return seen.value
        value = self.measure(tensor)
        if seen and seen.received:
            sent = [seen.value] if seen.value else []
            site = self.trace.site(seen.received.op_type, seen.received.module, seen.received.stack, self.marks)
            value = self.trace.add_result(site, 0, sent, value)
        elif seen and seen.is_new:
            earlier = seen.value.feeder if seen.value else format.UNSEEN
            value = value._replace(feeder=self._writers.get(address_of(tensor) or 0, earlier))
        elif (name := self._name_of(tensor)) is not None:
            trained = ("trained",) if isinstance(tensor, torch.nn.Parameter) or tensor.requires_grad else ()
            feeder = weight_key(name) if tensor.requires_grad else format.CONSTANT
            # PyTorch cannot swap the contents of a weight that has a weak reference, so weights are not remembered.
            return value._replace(feeder=feeder, marks=("weight", *trained), name=name)
        else:
            value = self._arrival(tensor, value)
        if not isinstance(tensor, torch.nn.Parameter):
            self._seen.put(tensor, _Seen(value, version(tensor), bool(seen and seen.is_new)))
        return value

    def _arrival(self, tensor: Tensor, value: Value) -> Value:
        if not value.is_finite:
            self.arrivals.append(tensor)
        if tensor.grad_fn is not None:
            self.tag(tensor, self.trace.site("unseen", "", ()))
            return value
        is_batch = self._batch.get(tensor) or (not GATE.depth and tensor.dim())
        if is_batch:
            return self.with_samples(tensor, value)._replace(feeder=format.CONSTANT, marks=("batch",))
        # Something bad may as well have come from code that no mode sees, such as an extension's kernel.
        return value._replace(feeder=format.CONSTANT) if value.is_finite or not tensor.dim() else value

    def weight_name(self, tensor: Tensor) -> str | None:
        return self._name_of(self.original(tensor))

    def _name_of(self, tensor: Tensor) -> str | None:
        if (name := self._names.get(id(tensor))) is None or name.startswith(UNNAMED):
            # A sharded model gives its modules other weights for the time of a call. And a trace may begin before
            # the first module has run, when only the optimizer knows the weights.
            for path, module in reversed(self._modules):
                for own, each in (*module._parameters.items(), *module._buffers.items()):
                    if each is tensor:
                        name = join(path, own)
                        if type(each) is torch.nn.Parameter:
                            self._names[id(each)] = name
                        return name
        return name

    def _measure_result(self, tensor: Tensor, read: list[tuple[Tensor, int]], inputs: list[Value]) -> Value:
        """A view of the whole of an input has that input's statistics."""
        if read and tensor._base is not None and (address := address_of(tensor)) is not None:
            first, old = read[0]
            whole = not first.is_nested and first.numel() == tensor.numel() and first.dtype == tensor.dtype
            if whole and address == address_of(first) and old == version(first):
                return Value(inputs[0].dtype, measure.shape_of(tensor), inputs[0].statistics)
        return self.measure(tensor)

    def _is_current(self, tensor: Tensor) -> bool:
        return self.known(tensor) is not None or self._name_of(tensor) is not None

    def _is_unfilled(self, tensor: Tensor) -> bool:
        seen = self._seen.get(tensor) or (self._seen.get(tensor._base) if tensor._base is not None else None)
        return bool(seen and not seen.value and not seen.received)

    def _prepares_the_batch(self, operator: Operator, tensors: list[Tensor], results: list[Tensor]) -> bool:
        """What is picked out of the data counts as the batch, so that the data as a whole is never read."""
        if operator.moves and tensors and self._is_unfilled(tensors[0]) and results[0]._base is not None:
            return True  # a view of memory that is yet to be filled
        if GATE.depth or any(each.requires_grad for each in results):
            return False
        floats = [each for each in tensors if each.is_floating_point()]
        picks = operator.moves and not any(map(self.is_new, floats)) and not narrows(floats, results)
        return picks or operator.loads

    # Elements

    def _hold(self, site: Site, read: list[tuple[Tensor, int]]) -> None:
        size = sum(math.prod(measure.shape_of(each)) * each.element_size() for each, _ in read)
        if GATE.replays and self._held_bytes + size <= MAX_HELD_BYTES:
            self._held_bytes += size
            self._held[site.node] = (len(self.trace.rows), read)

    def keep_inputs(self, node: str, read: list[tuple[Tensor, int]] | None = None) -> None:
        """Keep the elements of the call that was just added, or else of an earlier one that is still held."""
        first, read = self._held.get(node, (0, [])) if read is None else (len(self.trace.rows) - len(read), read)
        for at, (tensor, old) in enumerate(read, first):
            if version(tensor) == old:
                self.trace.keep(at, lambda room, tensor=tensor: measure.as_npy(tensor, room))  # type: ignore[misc]


def narrows(inputs: list[Tensor], results: list[Tensor]) -> bool:
    """Whether it is a cast that can overflow."""
    return bool(inputs) and results[0].dtype == torch.float16 != inputs[0].dtype


def _running_statistics(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """A normalisation in training writes these, and does not use them."""
    if operator.name not in ("batch_norm", "instance_norm") or not kwargs.get(
        "training", kwargs.get("use_input_stats")
    ):
        return []
    return TENSORS.find((args[1:3], kwargs.get("running_mean"), kwargs.get("running_var")))
