"""The job's modules and their names. It holds none of them, so a model that the job lets go of is freed."""

from __future__ import annotations

import itertools
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

import torch

from ..session import Unsupported

Module = Any
T = TypeVar("T")

_WRAPPERS = {"DistributedDataParallel", "DataParallel", "OptimizedModule", "FullyShardedDataParallel"}
_WRAPPERS |= {"CheckpointWrapper", "OffloadWrapper", "_FabricModule"}
_SHARDED = {"FSDPModule", "FullyShardedDataParallel", "DTensor", "ShardedTensor"}
_COMMUNICATING = _SHARDED | {"SyncBatchNorm", "DDP"}
_MODAL = {"_DropoutNd", "_BatchNorm", "MultiheadAttention", "RNNBase"}


def kinds_of(value: object) -> set[str]:
    """The names of its classes, which spares importing them."""
    return {kind.__name__ for kind in type(value).__mro__}


class ByIdentity(Generic[T]):
    """Values for objects, whatever their `__eq__` says. An entry lasts as long as its object."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[Any], T]] = {}

    def get(self, owner: object) -> T | None:
        entry = self._entries.get(id(owner))
        return entry[1] if entry and entry[0]() is owner else None

    def put(self, owner: object, value: T) -> T:
        key, entries = id(owner), self._entries
        entries[key] = (weakref.ref(owner, lambda _: entries.pop(key, None)), value)
        return value

    def forget(self, owner: object) -> None:
        self._entries.pop(id(owner), None)

    def keep(self, wanted: Callable[[T], bool]) -> None:
        for key, (_, value) in list(self._entries.items()):
            if not wanted(value):
                self._entries.pop(key, None)

    def clear(self) -> None:
        self._entries.clear()

    def items(self) -> list[tuple[Any, T]]:
        pairs = [(reference(), value) for reference, value in list(self._entries.values())]
        return [pair for pair in pairs if pair[0] is not None]


PARENTS: ByIdentity[weakref.ref[Module]] = ByIdentity()
"""Under Lightning, the module that names the layers is never called itself."""
OWNERS: ByIdentity[bool] = ByIdentity()
"""The modules that have weights of their own. Of those that run inside compiled code, no call is ever seen."""
REGISTERED = types.SimpleNamespace(weights=0)
"""How often a module's weight has been replaced by another."""


def note_part(module: Module, name: str, part: Any) -> None:
    """A module is given a submodule or a weight."""
    if isinstance(part, torch.Tensor):
        REGISTERED.weights += OWNERS.get(module) is not None and name in module._parameters
        OWNERS.put(module, True)
    elif part is not None and ((known := PARENTS.get(part)) is None or known() is None):
        PARENTS.put(part, weakref.ref(module))


def owners_of(weights: list[Any]) -> list[Module]:
    wanted = set(map(id, weights))
    return [module for module, _ in OWNERS.items() if not wanted.isdisjoint(map(id, module._parameters.values()))]


def _root_of(module: Module) -> Module:
    for _ in range(100):
        parent = (PARENTS.get(module) or (lambda: None))()
        if parent is None or not any(module is child for child in parent._modules.values()):
            break
        module = parent
    return module


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path and name else path or name


def _walk(module: Module, path: str, seen: set[int]) -> Iterator[tuple[str, Module]]:
    """As `named_modules`, but a wrapper such as DDP adds nothing to the names."""
    seen.add(id(module))
    yield path, module
    wraps = kinds_of(module) & _WRAPPERS
    for name, child in module._modules.items():
        if child is not None and id(child) not in seen:
            yield from _walk(child, path if wraps else join(path, name), seen)


class Model:
    """A module that is part of no other, with all that it holds."""

    def __init__(self, root: Module, name: str) -> None:
        self.name = name
        """Empty for the first model that trains."""
        self.communicates = False
        """Whether its passes run collectives, so that no rank can run them alone."""
        self.root = weakref.ref(root)
        self.refresh()

    def refresh(self) -> None:
        modules = list(_walk(root, self.name, set())) if (root := self.root()) is not None else []
        self.modules = [(path, weakref.ref(module)) for path, module in modules]
        self._paths = {id(module): entry for (_, module), entry in zip(modules, self.modules)}
        self._blocks: frozenset[int] | None = None
        self._modal = [weakref.ref(module) for _, module in modules if mode_matters(module)]
        parts = [each for _, module in modules for each in (module, *module._parameters.values())]
        kinds = {kind.__name__ for each in set(map(type, parts)) for kind in each.__mro__}
        if "DeepSpeedEngine" in kinds:
            raise Unsupported("DeepSpeed keeps the gradients to itself")
        self.is_sharded = bool(kinds & _SHARDED)
        self.communicates |= bool(kinds & _COMMUNICATING) and torch.distributed.is_initialized()

    def blocks(self, most: int) -> frozenset[int]:
        """The ids of the modules down to the deepest level at which they are no more than `most`, but at least two."""
        if self._blocks is None:
            depths = sorted(path.count(".") for path, _ in self.modules)
            limit = max(2, depths[most]) if len(depths) > most else depths[-1] + 1
            self._blocks = frozenset(key for key, (path, _) in self._paths.items() if path.count(".") < limit)
        return self._blocks

    def path_of(self, module: Module) -> str | None:
        path, reference = self._paths.get(id(module), (None, None))
        return path if reference and reference() is module else None

    def tensors(self, kind: str) -> Iterator[tuple[str, Any]]:
        """Its `_parameters` or `_buffers`, with their full names."""
        for path, reference in self.modules:
            for name, tensor in getattr(reference(), kind, {}).items():
                if tensor is not None:
                    yield join(path, name), tensor

    def in_eval_mode(self, modal: bool) -> int:
        """How many modules are, of all or of those that compute something else for it."""
        references = self._modal if modal else [reference for _, reference in self.modules]
        return [getattr(reference(), "training", True) for reference in references].count(False)


def mode_matters(module: Module) -> bool:
    rate = getattr(module, "p", getattr(module, "dropout", 1)) if kinds_of(module) & _MODAL else 0
    return bool(rate)


class Models:
    def __init__(self) -> None:
        self._by_root: ByIdentity[Model] = ByIdentity()
        self._by_module: ByIdentity[Model] = ByIdentity()

    def of(self, module: Module) -> Model:
        if model := self._by_module.get(module):
            return model
        root = _root_of(module)
        if model := self._by_root.get(root):
            model.refresh() if model.path_of(module) is None else None
        else:
            model = self._by_root.put(root, Model(root, self._name_for(root)))
        return self._by_module.put(module, model)

    def knows(self, module: Module) -> bool:
        return bool(self._by_module.get(module) or self._by_root.get(_root_of(module)))

    def all(self) -> list[Model]:
        return [model for _, model in self._by_root.items()]

    def _name_for(self, root: Module) -> str:
        inner = [module for path, module in _walk(root, "", set()) if not path][-1]
        kind = type(inner).__name__
        if next(root.parameters(), None) is None:
            return kind  # such as a loss, which may be made anew in each step
        first = ["", kind] if any(each.requires_grad for each in root.parameters()) else [kind]
        taken = {model.name for model in self.all()}
        return next(n for n in itertools.chain(first, (f"{kind}_{n}" for n in itertools.count(2))) if n not in taken)
