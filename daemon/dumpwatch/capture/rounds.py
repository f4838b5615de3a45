"""Tells when a round of several optimizers is over, which ends an iteration."""

from __future__ import annotations

from .framework import Optimizer
from .weights import parameters_of

IDLE_ROUNDS = 100
"""An optimizer that has sat out so many is no longer waited for."""


class Rounds:
    """Optimizers go by their ids. A round is also over, if late, when one of them steps again."""

    def __init__(self) -> None:
        self.stepped: list[int] = []
        self._round = 0
        self._last: dict[int, int] = {}
        """The round in which each last stepped."""
        self._first_seen: dict[int, int] = {}

    def is_complete(self, optimizers: list[Optimizer]) -> bool:
        waiting = [each for each in optimizers if id(each) not in self.stepped and not self._is_idle(id(each))]
        if not waiting:
            return True
        if any(self._last.get(id(each)) == self._round - 1 for each in waiting):
            return False
        # One that has no weights of its own wraps another, or was replaced by it.
        moved = {id(weight) for each in optimizers if id(each) in self.stepped for weight in parameters_of(each)}
        return all(id(weight) in moved for each in waiting for weight in parameters_of(each))

    def end(self, optimizers: list[Optimizer]) -> None:
        self._last.update(dict.fromkeys(self.stepped, self._round))
        if len(self._last) + len(self._first_seen) > 4 * len(optimizers):
            alive = set(map(id, optimizers))
            self._last, self._first_seen = (
                {k: v for k, v in d.items() if k in alive} for d in (self._last, self._first_seen)
            )
        self.stepped = []
        self._round += 1

    def _is_idle(self, key: int) -> bool:
        return self._round - self._last.get(key, self._first_seen.setdefault(key, self._round)) > IDLE_ROUNDS
