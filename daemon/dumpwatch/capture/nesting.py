"""Finds and replaces the tensors inside arguments and results, however they are packed."""

from __future__ import annotations

import contextlib
import copy
import types
from collections.abc import Callable
from typing import Any

MAX_DEPTH = 6
MAX_ITEMS = 4096
"""A longer sequence holds data, and is not searched."""

_PLAIN = frozenset((int, float, bool, str, bytes, type(None), slice, type(...), complex, range))
_CODE = (type, types.ModuleType, types.FunctionType, types.MethodType)


class Nesting:
    """Looks into lists, tuples, dictionaries and the attributes of objects, except those of the `closed` types."""

    def __init__(self, leaves: tuple[type, ...], closed: tuple[type, ...]) -> None:
        self._leaves, self._closed = leaves, closed + _CODE

    def find(self, value: Any) -> list[Any]:
        """In an order that depends only on how the value was built."""
        found: list[Any] = []
        self._find(value, found, 0)
        return found

    def _find(self, value: Any, found: list[Any], depth: int) -> None:
        if isinstance(value, self._leaves):
            found.append(value)
        elif depth < MAX_DEPTH:
            parts, depth = self._parts(value, depth)
            for each in parts:
                if type(each) not in _PLAIN:
                    self._find(each, found, depth)

    def replace(self, value: Any, function: Callable[[Any], Any], depth: int = 0) -> Any:
        """A copy with `function(leaf)` for each leaf. Objects that hold no leaf are shared."""
        if isinstance(value, self._leaves):
            return function(value)
        if depth >= MAX_DEPTH:
            return value
        old, depth = self._parts(value, depth)
        if not old:
            return value
        new = [each if type(each) in _PLAIN else self.replace(each, function, depth) for each in old]
        kind = type(value)
        if kind is list or kind is tuple:
            return kind(new)
        if kind is dict:
            return dict(zip(value, new))
        # An object that cannot be copied is taken as it is, with its leaves inside.
        with contextlib.suppress(Exception):
            return _rebuilt(value, new) if self.find(value) else value
        return value

    def _parts(self, value: Any, depth: int) -> tuple[list[Any], int]:
        """With their depth. Objects may refer to the whole program, so fewer levels of them are followed."""
        if isinstance(value, (list, tuple)):
            return list(value) if len(value) <= MAX_ITEMS else [], depth + 1
        if isinstance(value, dict):
            return list(dict.values(value)) if len(value) <= MAX_ITEMS else [], depth + 1
        if isinstance(value, self._closed) or not type(value).__dictoffset__:
            return [], depth
        return list(vars(value).values()), depth + 2


def _rebuilt(value: Any, parts: list[Any]) -> Any:
    if isinstance(value, tuple):
        return value._make(parts) if hasattr(value, "_make") else type(value)(parts)
    if isinstance(value, (list, dict)):
        twin = copy.copy(value)
        for key, part in zip(list(value) if isinstance(value, dict) else range(len(value)), parts):
            twin[key] = part
        return twin
    other = types.SimpleNamespace() if type(value) is types.SimpleNamespace else object.__new__(type(value))
    vars(other).update(zip(vars(value), parts))
    return other
