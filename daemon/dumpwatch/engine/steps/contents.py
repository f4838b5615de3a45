"""The rows of one rank's steps, in memory until they have been judged and filed."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from dumpwatch import table
from dumpwatch.store import RunStore
from dumpwatch.store.schema import StepHeader
from dumpwatch.table import NO_SCALARS, Points, Rows, Scalars


class Contents:
    """All dictionaries are by the id of a step."""

    def __init__(self, rank: int, store: RunStore) -> None:
        self.changed: dict[int, StepHeader] = {}
        """The headers that need storing."""
        self._rank = rank
        self._store = store
        self._rows: dict[int, list[Rows]] = {}
        """All rows of the steps that are not settled, or have just grown."""
        self._placed: dict[int, list[NDArray[Any]]] = {}
        """The tensors that are being measured."""
        self._unstored: dict[int, list[Rows]] = {}
        self._passed: dict[int, Scalars] = {}

    def expect(self, head: StepHeader, tensors: NDArray[Any], new: bool) -> None:
        self._placed.setdefault(head.id, []).append(tensors)
        self.changed[head.id] = head
        if new:
            self._rows[head.id] = []

    def add(self, head: StepHeader, rows: Rows) -> None:
        self._pieces(head).append(rows)
        self._unstored.setdefault(head.id, []).append(rows)
        head.rows += len(rows)

    def add_skimmed(self, head: StepHeader, scalars: Scalars) -> None:
        self._passed[head.id], head.skimmed = scalars, len(scalars)
        self._store.put_skimmed(head, scalars)

    def skimmed(self, head: StepHeader) -> Scalars:
        if not head.skimmed:
            return NO_SCALARS
        return self._passed[head.id] if head.id in self._passed else self._store.skimmed(head.id)

    def plot(self, head: StepHeader, points: Points) -> None:
        """Add a step to the curves, unless it is there already as it stands."""
        if head.plotted != (head.execution, head.rows):
            head.plotted, self.changed[head.id] = (head.execution, head.rows), head
            self._store.curves.add(self._rank, head.execution, head.ordinal, points)

    def rows(self, head: StepHeader) -> Rows:
        pieces = self._pieces(head)
        if len(pieces) != 1:
            pieces[:] = [table.in_sequence(table.join(pieces))]
        return pieces[0]

    def tensors(self, head: StepHeader) -> NDArray[Any]:
        """Those of a step's rows, and those that are about to be."""
        pieces = self._rows.get(head.id) if head.id in self._rows else [self._store.rows(head.id)]
        tensors = [rows["tensor"] for rows in pieces or ()]
        return np.concatenate([np.empty(0, np.int32), *tensors, *self._placed.get(head.id, ())])

    def file(self, head: StepHeader) -> Rows:
        """The rows of a step that is over, which now leave memory."""
        rows = self.rows(head)
        if self._unstored.pop(head.id, None) or not head.settled:
            head.settled = True
            self._store.file_rows(head, rows)
            self.changed[head.id] = head
        del self._rows[head.id]
        return rows

    def save(self) -> bool:
        """Queue all that has changed. False if nothing has."""
        for step, pieces in self._unstored.items():
            self._store.append_rows(self.changed[step], table.join(pieces))
        for head in self.changed.values():
            self._store.put_head(self._rank, head)
        changed = bool(self.changed)
        self.changed, self._unstored, self._placed, self._passed = {}, {}, {}, {}
        return changed

    @property
    def held(self) -> int:
        """How many rows are in memory."""
        return sum(len(rows) for pieces in self._rows.values() for rows in pieces)

    def release(self) -> None:
        """Call once all that was saved has been committed. Rows are read back when they are needed."""
        self._rows = {}

    def _pieces(self, head: StepHeader) -> list[Rows]:
        if head.id not in self._rows:
            self._rows[head.id] = [self._store.rows(head.id)]
        return self._rows[head.id]
