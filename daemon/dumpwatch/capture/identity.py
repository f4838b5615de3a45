"""Notes on the job's objects, which do not keep them alive."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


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
