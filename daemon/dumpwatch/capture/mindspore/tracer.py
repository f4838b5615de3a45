"""Measures every operator of a pass, in the job's own step or in a replay of it.

MindSpore hands a dispatch mode new Python objects for its tensors, and overwrites some without counting a version.
So a tensor is recognised by what it holds, and by its address.
"""

from __future__ import annotations

import contextlib
import functools
import re
import struct
from collections.abc import Callable, Iterator
from typing import Any

import mindspore
from mindspore.ops.auto_generate import gen_ops_prim, pyboost_inner_prim

from .. import format
from ..framework import Module, Tensor
from ..inquiry import measured
from ..models import Models, join
from ..records import Key
from ..trace import Site, Trace, Value, scalars_among
from ..weights import weight_key
from . import measure
from .cells import is_holder
from .gate import GATE, STACKS, intercept, replaced
from .measure import TENSORS

MAX_HELD_BYTES = 64 << 20
"""Of forward inputs, in case the backward call turns out to be the origin."""

_READS_THE_SHAPE = re.compile(r".*Like(Ext)?|New[A-Z].*|Shape|TensorShape")
_TAKE_LISTS = ("Concat", "StackExt", "Meshgrid")
_STATISTICS = re.compile(r".*\b(moving|running)_\w+")


class _Mode(mindspore.MsDispatchMode):  # type: ignore[misc]
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer

    def __ms_dispatch__(self, func: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        call = functools.partial(func, *args, **(kwargs or {}))
        return self._tracer.operator(func.name, call, args, kwargs or {}) if GATE.admits() else call()


class Tracer:
    """`brief` spares the statistics that the graph and the search for a NaN do not need."""

    def __init__(self, trace: Trace, models: Models, brief: bool) -> None:
        _first_operator()
        self.trace, self.brief = trace, brief
        self.marks: tuple[str, ...] = ()
        self.is_muted = False
        self.sites: dict[int, Site] = {}
        """By the number of an autograd node: the call that made it."""
        self._models = models
        self._calls: dict[str, Site] = {}
        self._cells: list[str] = []
        self._stored: dict[str, list[tuple[Tensor, str]]] = {}
        """By MindSpore's name of a parameter, which two models may share: the parameters, with our names."""
        self._named: set[object] = set()
        self._seen: dict[object, Value] = {}
        self._held: dict[str, tuple[int, list[Tensor]]] = {}
        self._held_bytes = 0
        self._watching = contextlib.ExitStack()
        for model in models.all():
            self._learn_names(model)

    # Watching

    def start(self) -> None:
        self._watching.enter_context(replaced(self._stand_ins))
        self._watching.enter_context(_Mode(self))

    def stop(self) -> None:
        self._watching.close()

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """The compiler must find MindSpore as it is."""
        self.stop()
        try:
            yield
        finally:
            self.start()

    @functools.cached_property
    def _stand_ins(self) -> list[tuple[Any, str, Any]]:
        """For what passes by the dispatch mode: indexing, collectives, and operators that take a list of tensors."""
        places = [(mindspore.Tensor, name, name) for name in ("__getitem__", "__setitem__")]
        places += [(gen_ops_prim, name, name) for name in vars(gen_ops_prim) if name.startswith("pyboost_")]
        places += [(getattr(pyboost_inner_prim, f"_Pyboost{name}Prim"), "__call__", name) for name in _TAKE_LISTS]
        return [(o, at, intercept(getattr(o, at), functools.partial(self._wrapper, name))) for o, at, name in places]

    def _wrapper(self, name: str, original: Any, *args: Any) -> Any:
        name = getattr(args[0], "name", name) if name.startswith("pyboost_") else name
        self.before(name, args)
        rows, before = len(self.trace.rows), GATE.own(self._values_of, args) if name == "__setitem__" else None
        result = original(*args)
        if len(self.trace.rows) == rows or before:
            GATE.own(self._add_call, name, args, {}, before, args[0] if before else result)
        return result

    def before(self, name: str, arguments: Any) -> None:
        """A replay may refuse the call here. An error must not be raised inside MindSpore's own dispatch."""

    def operator(self, name: str, call: Callable[[], Any], args: Any, kwargs: dict[str, Any]) -> Any:
        inputs = GATE.own(self.inputs_of, name, (args, kwargs))
        with GATE.at(GATE.hidden + 1):
            result = call()
        GATE.own(self._add_call, name, args, kwargs, inputs, result)
        return result

    def whole(self, name: str, arguments: Any, result: Any) -> None:
        """A call whose inside was hidden."""
        self._add_call(name, arguments, {}, None, result)

    # Cells

    @property
    def path(self) -> str:
        return self._cells[-1] if self._cells else ""

    def enter(self, cell: Module) -> None:
        path = next((each for model in self._models.all() if (each := model.path_of(cell)) is not None), None)
        if path is None and is_holder(cell):
            path = self.path
        elif path is None and self.path:
            path = join(self.path, type(cell).__name__)
        elif path is None:
            self._learn_names(model := self._models.of(cell))
            path = model.path_of(cell) or ""
        self._cells.append(path)

    def leave(self, cell: Module, result: Any) -> None:
        path = self._cells[-1]
        for tensor in TENSORS.find(result)[:1] if not is_holder(cell) else ():
            if cell.has_bprop and (node := tensor._grad_node) is not None:
                self.sites[node._sequence_nr()] = self.site(f"{type(cell).__name__}.bprop")
            self.trace.name_module(path, self.value_of(tensor))
        self._cells.pop()

    def _learn_names(self, model: Any) -> None:
        if model not in self._named:
            self._named.add(model)
            self.name({name: each for kind in ("_parameters", "_buffers") for name, each in model.tensors(kind)})

    def name(self, tensors: dict[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            if tensor.param_info is not None:
                self._stored.setdefault(tensor.param_info.name, []).append((tensor, name))

    # Calls

    def site(self, name: str) -> Site:
        return self.trace.site(name, self.path, STACKS.here(), self.marks)

    def inputs_of(self, name: str, arguments: Any) -> list[tuple[Tensor, Value]]:
        """Before the call, which may overwrite them."""
        return (
            []
            if self.trace.is_full or self.is_muted or _READS_THE_SHAPE.fullmatch(name)
            else self._values_of(arguments)
        )

    def _values_of(self, arguments: Any) -> list[tuple[Tensor, Value]]:
        return [(each, self.value_of(each)) for each in TENSORS.find(arguments)]

    def _add_call(
        self, name: str, args: Any, kwargs: dict[str, Any], read: list[tuple[Tensor, Value]] | None, result: Any
    ) -> None:
        results = TENSORS.find(result)
        if not results or self.trace.is_full or self.is_muted:
            return
        read, kept = self.inputs_of(name, (args, kwargs)) if read is None else read, []
        if "Norm" in name:
            # A normalisation gives its own scratch as further results. In training it writes the running statistics.
            stored = [(each, value) for each, value in read if _STATISTICS.fullmatch(value.name or "")]
            kept = [(each, value) for each, value in stored if _content(self.measure(each)) != _content(value)]
            results, read = results[:1], [pair for pair in read if not kept or all(pair[0] is not e for e, _ in stored)]
        site, inputs = self.site(name), [value for _, value in read]
        about = {"arguments": scalars_among(args, kwargs, (int, float, bool, str)) or None}
        results += [each for each, _ in kept]
        values = [self.measure(each) for each in results]
        self._calls[site.node] = site
        self._hold(site, [each for each, _ in read])
        self.trace.add_inputs(site, inputs, **about)
        if self.trace.is_origin(inputs, values):
            self._keep(len(self.trace.rows) - len(read), [each for each, _ in read if not name.startswith("Inplace")])
            values = [self.with_samples(each, value) for each, value in zip(results, values)]
        for slot, (tensor, value) in enumerate(zip(results, values)):
            unfilled = "Empty" in name and not value.is_finite
            value = self.trace.add_result(site, slot, inputs, value._replace(marks=("leftover",) * unfilled), **about)
            self.remember(tensor, value)
            if slot >= len(results) - len(kept):
                self.trace.written[kept[slot - len(results)][1].name or ""] = site.key("output", slot)

    # Values

    def measure(self, tensor: Tensor) -> Value:
        return measured(measure, tensor, self.brief)

    def with_samples(self, tensor: Tensor, value: Value) -> Value:
        return (
            value if value.is_finite else value._replace(samples=measure.bad_samples(tensor, value.statistics[0] > 0))
        )

    def remember(self, tensor: Tensor, value: Value) -> None:
        content = _content(value)
        self._seen[content, tensor._data_ptr()] = value
        # Copies are known by their content alone, unless that says too little.
        if not value.is_finite or value.statistics[6] != value.statistics[7] or "batch" in value.marks:
            self._seen[content] = value

    def take_batch(self, arguments: Any) -> None:
        for tensor in TENSORS.find(arguments):
            if (
                measure.is_readable(tensor)
                and (value := self.value_of(tensor)).feeder in (format.CONSTANT, format.UNSEEN)
                and not value.name
            ):
                self.remember(tensor, self._as_batch(tensor, value))

    def _as_batch(self, tensor: Tensor, value: Value) -> Value:
        return self.with_samples(tensor, value)._replace(feeder=format.CONSTANT, marks=("batch",))

    def value_of(self, tensor: Tensor) -> Value:
        """As the input of a call."""
        value = self.measure(tensor)
        if not measure.is_readable(tensor):
            return value
        if stored := self._stored_as(tensor):
            weight, name = stored
            feeder = weight_key(name) if weight.requires_grad else format.CONSTANT
            return value._replace(
                feeder=feeder, marks=("weight", "trained") if weight.requires_grad else ("weight",), name=name
            )
        content, node = _content(value), tensor._grad_node
        is_computed = node is not None and not node.is_leaf()
        if seen := self._seen.get((content, tensor._data_ptr())) or self._seen.get(content):
            # A result gets its node only after the dispatch mode has seen it, so the two are joined when it is used.
            if is_computed and isinstance(seen.feeder, Key) and (site := self._calls.get(seen.feeder.node)):
                self.sites.setdefault(node._sequence_nr(), site)
            return seen._replace(shape=value.shape)
        if is_computed:
            return value
        if not self._cells and tensor.ndim and not self.marks:
            return self._as_batch(tensor, value)
        # Something bad may as well have come from code that nothing here sees.
        return value._replace(feeder=format.CONSTANT) if value.is_finite or not tensor.ndim else value

    def _stored_as(self, tensor: Tensor) -> tuple[Tensor, str] | None:
        candidates = self._stored.get(tensor.param_info.name, ()) if tensor.param_info is not None else ()
        return next((pair for pair in candidates if pair[0]._data_ptr() == tensor._data_ptr()), None)

    # Elements

    def _hold(self, site: Site, read: list[Tensor]) -> None:
        """Only a replay does, since it costs memory."""

    def keep_inputs(self, node: str) -> None:
        """Keep the elements of an earlier call's inputs, if they are still held."""
        self._keep(*self._held.get(node, (0, [])))

    def _keep(self, first: int, tensors: list[Tensor]) -> None:
        for at, tensor in enumerate(tensors, first):
            self.trace.keep(at, functools.partial(measure.as_npy, tensor))


def _content(value: Value) -> tuple[str, bytes]:
    """It is the same for a tensor in another shape."""
    numbers = [each if each == each else -1.5 for each in value.statistics]
    return value.dtype, struct.pack("13d", functools.reduce(int.__mul__, value.shape, 1), *numbers)


@functools.cache
def _first_operator() -> None:
    """Beside NumPy 2.4, the first such call in a process raises. That must not be one that the tracer has wrapped."""
    with contextlib.suppress(SystemError):
        one = mindspore.Tensor(1.0)
        one * one
