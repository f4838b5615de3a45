"""One rank's pass through one iteration of one run."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dumpwatch import table
from dumpwatch.compare import precision
from dumpwatch.compare.outline import Outline, Places
from dumpwatch.compare.precision import Values
from dumpwatch.graph import Graph
from dumpwatch.graph.calls import signatures
from dumpwatch.roles import Fact
from dumpwatch.runs import RunReader, StepHeader, elements
from dumpwatch.table import Rows


@dataclass(eq=False)
class Step:
    reader: RunReader
    rank: int
    head: StepHeader
    folder: str
    rows: Rows
    outline: Outline

    @property
    def iteration(self) -> int:
        return self.head.iteration

    @property
    def graph(self) -> Graph:
        return self.outline.graph

    @cached_property
    def values(self) -> Values:
        """Of all rows, and of a blank one at the place -1."""
        return precision.values_of(table.join([self.rows, table.blank(1)]), np.append(self.outline.unit, 0))

    @cached_property
    def files(self) -> list[elements.File]:
        return elements.files_of(self.reader, self.head, self.rows)

    @cached_property
    def producers(self) -> Places:
        """For each row: the first result before it that has the same values."""
        outputs, found = np.flatnonzero(self.outline.output & self.outline.counts), np.full(len(self.rows), -1)
        known = ~np.isnan(self.rows["max"]) | (self.rows["flags"] & table.NON_FINITE != 0)
        # The extremes alone survive a transposition, which changes the last digits of a sum.
        for more in ((), ("l2",)) if len(outputs) else ():
            values = signatures(self.rows, more)
            distinct, first = np.unique(values[outputs], return_index=True)
            at = distinct.searchsorted(values).clip(max=len(distinct) - 1)
            source = outputs[first[at]]
            is_linked = known & (distinct[at] == values)
            found = np.where(is_linked, np.where(source < np.arange(len(values)), source, -1), found)
        return found

    def tensor(self, row: int) -> int:
        return int(self.outline.ids[row])

    def node(self, row: int) -> str:
        return self.outline.tensors[row].node

    def fact(self, fact: Fact) -> float | None:
        rows = [row for each in self.graph.facts(fact) if (row := self.outline.place(each)) >= 0]
        return float(self.rows["max"][rows[0]]) if rows else None
