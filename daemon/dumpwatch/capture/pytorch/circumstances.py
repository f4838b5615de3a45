"""All that a call depends on beside its arguments and the weights, as it was when the call began."""

from __future__ import annotations

import contextlib
import functools
import operator
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..framework import Module
from ..rewind import GlobalGenerators, Undo, container_state, generator_state
from .measure import Tensor, version
from .modules import TorchModel

MAX_KEPT_BYTES = 1 << 20
"""Of the tensors that a module changes as it runs. Past this, a replay sees what the call left behind."""
MAX_KEPT_ITEMS = 64
CHECKED_CALLS = 8

_OWN_ATTRIBUTES = frozenset(vars(torch.nn.Module()))
_BOOKKEEPING = _OWN_ATTRIBUTES - {"training"}
_ACCELERATORS = ("cuda", "xpu", "npu", "mps")
_IN_TORCH = vars(torch)


def devices_in_use() -> list[str]:
    """The kinds of accelerator that the job has started. Asking about any other would start it."""
    return [kind for kind in _ACCELERATORS if getattr(_IN_TORCH.get(kind), "is_initialized", bool)()]


def torch_generator_state(value: object) -> Undo | None:
    if isinstance(value, torch.Generator):
        return functools.partial(value.set_state, value.get_state())
    return generator_state(value)


def default_generators(devices: list[str]) -> list[Undo]:
    undo: list[Undo] = [functools.partial(torch.default_generator.set_state, torch.default_generator.get_state())]
    for kind in devices:
        backend = getattr(torch, kind)
        undo.append(functools.partial(backend.set_rng_state, backend.get_rng_state()))
    return undo


class _Attributes:
    """Notes the mode of some modules and the attributes that the job gave them, which is quicker than to copy all."""

    def __init__(self, modules: list[Module], left_out: set[tuple[int, str]]) -> None:
        """`left_out` has places in `modules`, each with the name of an attribute."""
        self._modules, self._left_out = [weakref.ref(module) for module in modules], left_out
        self._choose([module.__dict__ for module in modules])

    def _choose(self, spaces: list[dict[str, Any]]) -> None:
        self._sizes = list(map(len, spaces))
        self._names = [
            tuple(name for name in space if name not in _BOOKKEEPING and (at, name) not in self._left_out)
            for at, space in enumerate(spaces)
        ]
        self._getters = list(map(_getter, self._names))

    def note(self) -> Undo:
        modules = [reference() for reference in self._modules]
        spaces: list[dict[str, Any]] = [{} if module is None else module.__dict__ for module in modules]
        if list(map(len, spaces)) != self._sizes:
            self._choose(spaces)
        try:
            values = [get(space) for get, space in zip(self._getters, spaces)]
        except KeyError:  # one attribute has gone, and another has come
            self._choose(spaces)
            values = [get(space) for get, space in zip(self._getters, spaces)]
        return functools.partial(_set_attributes, modules, self._names, values)


class Scope:
    """What must be noted of one module, and of all inside it, whenever the job calls it. It holds none of them."""

    def __init__(self, module: Module) -> None:
        self._versions: dict[tuple[int, str], tuple[int, int]] = {}
        self._changing: dict[tuple[int, str], weakref.ref[Module]] = {}
        """The buffers and other tensors that were seen to change in place."""
        self._draws = False
        """Whether it was seen to draw from Python's or NumPy's generator, whose states are slow to note."""
        self._generators: GlobalGenerators | None = None
        self.refresh(module)

    def refresh(self, outermost: Module) -> None:
        modules = [each for each in outermost.modules() if not isinstance(each, torch.jit.ScriptModule)]
        self.modules = [weakref.ref(module) for module in modules]
        self.has_weights = next(outermost.parameters(), None) is not None
        self.trains = any(each.requires_grad for each in outermost.parameters())
        self._unchecked_calls = CHECKED_CALLS * any(map(_is_custom, modules))
        modules = [module for module in modules if _is_custom(module) or TorchModel.mode_matters(module)]
        large: set[tuple[int, str]] = set()
        self._mutable: list[tuple[weakref.ref[Module], str]] = []
        room = MAX_KEPT_BYTES
        for at, module in enumerate(modules):
            for name, value in _state_of(module):
                if isinstance(value, torch.Tensor) and not isinstance(value, torch.nn.Parameter):
                    size = value.nbytes if type(value) is torch.Tensor and value.layout == torch.strided else room + 1
                    if size > room:
                        large.add((at, name))
                    elif self._changes(module, name, value) or name not in module._buffers:
                        room -= size
                elif _is_small_state(value):
                    self._mutable.append((weakref.ref(module), name))
        self._attributes = _Attributes(modules, large)

    def _changes(self, module: Module, name: str, tensor: Tensor) -> bool:
        key, now = (id(module), name), (id(tensor), version(tensor))
        if self._versions.setdefault(key, now) != now:
            self._changing[key] = weakref.ref(module)
        return key in self._changing

    def global_generators(self) -> list[Undo]:
        if not self._draws and not self._unchecked_calls:
            return []
        self._generators = GlobalGenerators()
        return [self._generators.restore]

    def after_call(self) -> None:
        if self._unchecked_calls and self._generators:
            self._unchecked_calls -= 1
            self._draws |= self._generators.have_moved()

    def note(self) -> list[Undo]:
        """What brings the modules back to their present state. Every step pays for this."""
        undo: list[Undo | None] = [self._attributes.note()]
        for reference, name in self._mutable:
            value: Any = getattr(reference(), "__dict__", {}).get(name)
            if type(value) in (list, dict) and not value:  # libraries give their modules many that stay empty
                undo.append(value.clear)
            elif _is_small_state(value):
                undo.append(torch_generator_state(value) or container_state(value))
        for (_, name), reference in self._changing.items():
            if (module := reference()) is not None:
                space: Any = module._buffers if name in module._buffers else vars(module)
                if isinstance(tensor := space.get(name), torch.Tensor) and tensor.nbytes <= MAX_KEPT_BYTES:
                    undo.append(functools.partial(space.__setitem__, name, tensor.detach().clone()))
        return [each for each in undo if each]

    def present(self) -> list[Undo]:
        """The same for the end of a replay, when nothing may differ, and cost does not count."""
        modules = [module for reference in self.modules if (module := reference()) is not None]
        values = [each for module in modules for each in (vars(module), *vars(module).values())]
        return [undo for value in values if (undo := torch_generator_state(value) or container_state(value))]


def _is_custom(module: Module) -> bool:
    """Whether any code but that of PyTorch's own layers runs for it."""
    return not type(module).__module__.startswith("torch.nn.modules.") or bool(
        module._forward_pre_hooks or module._forward_hooks
    )


def _state_of(module: Module) -> list[tuple[str, Any]]:
    own = vars(module)
    attributes = [(name, own[name]) for name in own.keys() - _OWN_ATTRIBUTES]
    # In training, a batch norm writes its buffers and never reads them.
    return (
        attributes
        if isinstance(module, torch.nn.modules.batchnorm._NormBase)
        else [*attributes, *module._buffers.items()]
    )


def _is_small_state(value: object) -> bool:
    if type(value) in (list, dict):
        items: Any = value.values() if isinstance(value, dict) else value
        return len(items) <= MAX_KEPT_ITEMS and all(type(item) in (int, float, bool) for item in items)
    return type(value).__name__ in ("Generator", "RandomState", "Random")


def _getter(names: tuple[str, ...]) -> Callable[[dict[str, Any]], Any]:
    """An `itemgetter` is quicker, but gives a sequence only for several names."""
    return operator.itemgetter(*names) if len(names) > 1 else lambda space: [space[name] for name in names]


def _set_attributes(modules: list[Module], names: list[tuple[str, ...]], values: list[Any]) -> None:
    for module, own, noted in zip(modules, names, values):
        if module is not None:
            vars(module).update(zip(own, noted))


class Circumstances:
    __slots__ = ("_autocast", "_grad", "_restore")

    def __init__(self, random: bool, scope: Scope | None = None, arguments: Any = ()) -> None:
        devices = devices_in_use() if random or torch._C._is_any_autocast_enabled() else []
        self._grad = torch.is_grad_enabled()
        self._autocast = [(d, torch.get_autocast_dtype(d)) for d in ("cpu", *devices) if torch.is_autocast_enabled(d)]
        self._restore: list[Undo] = []
        if random:
            given = (torch_generator_state(each) for each in arguments if isinstance(each, torch.Generator))
            self._restore = [*default_generators(devices), *filter(None, given)]
            self._restore += scope.global_generators() if scope else []
        if scope and self._grad:
            self._restore += scope.note()

    @contextlib.contextmanager
    def again(self) -> Iterator[None]:
        """The caller puts back the generators and the modules afterwards."""
        for action in self._restore:
            action()
        dtypes = dict(self._autocast)
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self._grad))
            for device in {"cpu", *devices_in_use()}:
                stack.enter_context(torch.autocast(device, dtypes.get(device), device in dtypes, cache_enabled=False))
            yield
