"""The job's modules and their names. It holds none of them, so a model that the job lets go of is freed."""

from __future__ import annotations

import abc
import functools
import itertools
import types
import weakref
from collections.abc import Iterator
from typing import Any

from .framework import Module
from .identity import ByIdentity

REGISTERED = types.SimpleNamespace(weights=0)
"""How often a module's weight has been replaced by another."""


def kinds_of(value: object) -> frozenset[str]:
    """The names of its classes, which spares importing them."""
    return _names_of(type(value))  # type: ignore[arg-type]


@functools.lru_cache(1024)
def _names_of(kind: type) -> frozenset[str]:
    return frozenset(each.__name__ for each in kind.__mro__)


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path and name else path or name


class Model(abc.ABC):
    """A module that is part of no other, with all that it holds. A framework says how its modules are built."""

    def __init__(self, root: Module, name: str) -> None:
        self.name = name
        """Empty for the first model that trains."""
        self.communicates = False
        """Whether its passes run collectives, so that no rank can run them alone."""
        self.is_sharded = False
        self.splits_data = False
        """Whether it is sharded only to save memory, so that each rank is meant to have batches of its own."""
        self.root = weakref.ref(root)
        self.refresh()

    @staticmethod
    @abc.abstractmethod
    def root_of(module: Module) -> Module: ...

    @staticmethod
    @abc.abstractmethod
    def children(module: Module) -> Iterator[tuple[str, Module]]:
        """With their names. The name of what a mere wrapper holds is empty."""

    @staticmethod
    @abc.abstractmethod
    def own(module: Module, kind: str) -> dict[str, Any]:
        """A module's `_parameters` or `_buffers`."""

    @staticmethod
    @abc.abstractmethod
    def mode_matters(module: Module) -> bool: ...

    @abc.abstractmethod
    def note_kinds(self, kinds: set[str]) -> None:
        """Learn from the classes of its modules and weights whether it is sharded, or communicates."""

    @classmethod
    def walk(cls, module: Module, path: str, seen: set[int]) -> Iterator[tuple[str, Module]]:
        seen.add(id(module))
        yield path, module
        for name, child in cls.children(module):
            if child is not None and id(child) not in seen:
                yield from cls.walk(child, join(path, name), seen)

    def refresh(self) -> None:
        modules = list(self.walk(root, self.name, set())) if (root := self.root()) is not None else []
        self.modules = [(path, weakref.ref(module)) for path, module in modules]
        self._paths = {id(module): entry for (_, module), entry in zip(modules, self.modules)}
        self._blocks: frozenset[int] | None = None
        self._modal = [weakref.ref(module) for _, module in modules if self.mode_matters(module)]
        parts = [each for _, module in modules for each in (module, *self.own(module, "_parameters").values())]
        self.note_kinds({kind.__name__ for each in set(map(type, parts)) for kind in each.__mro__})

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
            for name, tensor in self.own(reference(), kind).items():
                if tensor is not None:
                    yield join(path, name), tensor

    def in_eval_mode(self, modal: bool) -> int:
        """How many modules are, of all or of those that compute something else for it."""
        references = self._modal if modal else [reference for _, reference in self.modules]
        return [getattr(reference(), "training", True) for reference in references].count(False)


class Models:
    def __init__(self, kind: type[Model]) -> None:
        self._kind = kind
        self._by_root: ByIdentity[Model] = ByIdentity()
        self._by_module: ByIdentity[Model] = ByIdentity()

    def of(self, module: Module) -> Model:
        if model := self._by_module.get(module):
            return model
        root = self._kind.root_of(module)
        if model := self._by_root.get(root):
            model.refresh() if model.path_of(module) is None else None
        else:
            model = self._by_root.put(root, self._kind(root, self._name_for(root)))
        return self._by_module.put(module, model)

    def knows(self, module: Module) -> bool:
        return bool(self._by_module.get(module) or self._by_root.get(self._kind.root_of(module)))

    def all(self) -> list[Model]:
        return [model for _, model in self._by_root.items()]

    def _name_for(self, root: Module) -> str:
        modules = list(self._kind.walk(root, "", set()))
        kind = type([module for path, module in modules if not path][-1]).__name__
        weights = [e for _, module in modules for e in self._kind.own(module, "_parameters").values() if e is not None]
        if not weights:
            return kind  # such as a loss, which may be made anew in each step
        first = ["", kind] if any(each.requires_grad for each in weights) else [kind]
        taken = {model.name for model in self.all()}
        return next(n for n in itertools.chain(first, (f"{kind}_{n}" for n in itertools.count(2))) if n not in taken)
