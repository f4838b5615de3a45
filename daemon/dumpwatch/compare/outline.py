"""What stays the same in all steps that make the same calls: each row's call, pass, type and purpose."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from dumpwatch import roles, table
from dumpwatch.compare import names, precision
from dumpwatch.graph import Graph, Role, operators
from dumpwatch.graph.calls import signatures
from dumpwatch.roles import Fact
from dumpwatch.table import Catalog, Rows

Mask = NDArray[np.bool_]
Places = NDArray[np.intp]
"""Places of rows in a step, with -1 for none."""

FORWARD, BACKWARD, UPDATE, STORED = range(4)
PHASES = ("forward", "backward", "update", "stored")
MAX_CASTS = 3


class Outline:
    """Arrays line up with the rows, unless they are said to be by call."""

    def __init__(self, rows: Rows, graph: Graph, catalog: Catalog) -> None:
        self.graph, self.landmarks = graph, graph.landmarks()
        self.ids = ids = rows["tensor"].copy()
        self.tensors = [catalog.tensors[each] for each in ids.tolist()]
        self.layouts = [catalog.layouts[each] for each in rows["layout"].tolist()]
        self.unit = precision.units(catalog.layouts.values)[rows["layout"]]
        self.real: Mask = self.unit > 0
        self.size: NDArray[np.int64] = np.nan_to_num(rows["count"], nan=-1).astype(np.int64)
        self.marks, self.roles = graph.marks(rows, closely=True), graph.roles()[ids]
        calls = graph.calls
        self.output: Mask = calls.output[ids]
        self.traits = calls.traits[ids]
        products = self.output & self.real & (self.traits & operators.MIXES != 0) & (rows["size"] > 0)
        products &= ~self.has(roles.BACKWARD) & (self.size >= 16)  # a sum that cancels has few digits in any type
        self.unit = np.maximum(self.unit, precision.units_by_digits(rows) * products)
        self.call = _numbered(calls.call[ids], ids)
        self.starts: Places = np.unique(self.call, return_index=True)[1]
        """By call: its first row."""
        self._places = dict(zip(ids.tolist(), range(len(ids)), strict=True))

        firsts = ids[self.starts].tolist()
        self.families = [names.family(self.tensors[row].op_type) for row in self.starts.tolist()]
        self.container: Mask = np.array([graph.is_container(each) for each in firsts], bool)[self.call]
        self.operator: Mask = np.array([graph.is_operator(each) for each in firsts], bool)[self.call]
        self.phase = np.select(
            [self.has(roles.IS_PARAMETER), self.has(roles.DERIVATIVE), self.has(roles.BACKWARD | roles.IN_OPTIMIZER)],
            [STORED, BACKWARD, UPDATE],
            FORWARD,
        )
        facts = [each for fact in Fact for each in graph.facts(fact)]
        self.counts: Mask = ~np.isin(ids, facts) & ~self.has(roles.LEFTOVER) & (self.size != 0)
        """Whether the row is a tensor of the job's, and holds something."""
        self.counts &= rows["flags"] & (table.OVERFLOW_RECORD | table.LENGTH_UNKNOWN) == 0
        self.holds_weight = self._weights_through_casts(rows)
        results = np.flatnonzero(self.output & self.real & self.counts & (self.phase == FORWARD)).tolist()
        self.modules = {row: paths for row in results if (paths := graph.returned_by(int(ids[row])))}
        """By row: the modules whose result it is."""

    def has(self, marks: int) -> Mask:
        return np.asarray(self.marks & marks != 0)

    def place(self, tensor: int | None) -> int:
        return self._places.get(-1 if tensor is None else tensor, -1)

    def in_call_with(self, chosen: Mask) -> Mask:
        """For each row: whether its call has one of the chosen rows."""
        return np.asarray(np.bincount(self.call, chosen, len(self.starts))[self.call] > 0)

    def inputs_of(self, row: int) -> list[int]:
        return self._inputs.get(int(self.call[row]), [])

    def module_input(self, result: int) -> int:
        """For a module's result: the first data that the module takes."""
        if self.container[result]:
            return next((row for row in self.inputs_of(result) if not self.holds_weight[row]), -1)
        return self._first_inputs.get(self.modules[result][0], -1) if self.operator[result] else -1

    @cached_property
    def _first_inputs(self) -> dict[str | None, int]:
        """Only a source that states its edges can tell each call's module at no cost."""
        data = (
            ~self.output & ~self.holds_weight & (self.size > 1) & (self.phase == FORWARD) & self.graph.shows.has_edges
        )
        return {self.graph.enclosing(int(self.ids[row])): row for row in np.flatnonzero(data)[::-1].tolist()}

    @cached_property
    def _inputs(self) -> dict[int, list[int]]:
        inputs: dict[int, list[int]] = {}
        chosen = np.flatnonzero(~self.output & self.counts)
        for row, call in zip(chosen.tolist(), self.call[chosen].tolist(), strict=True):
            inputs.setdefault(call, []).append(row)
        return inputs

    @cached_property
    def weighted(self) -> NDArray[np.float64]:
        """How many elements of weights the row's call takes. A layer may be applied in parts, or its bias apart."""
        taken = ~self.output & self.holds_weight & self.counts
        return np.asarray(np.bincount(self.call, taken * self.size, len(self.starts))[self.call])

    @cached_property
    def of_operator(self) -> Mask:
        """The rows of calls that are neither modules nor summaries of the step."""
        is_summary = np.isin(self.ids, [each.gradient for each in self.landmarks.weights if each.gradient is not None])
        is_summary = (is_summary | self.has(roles.IS_LOSS)) & ~self.in_call_with(~self.output)
        return np.asarray(self.operator & ~self.container & (self.phase != STORED) & ~is_summary)

    @cached_property
    def shows_operators(self) -> bool:
        return bool((self.of_operator & (self.phase == FORWARD)).any())

    @cached_property
    def coarsest(self) -> float:
        """The unit of its shortest type."""
        return precision.largest(self.unit[self.counts])

    @cached_property
    def of_module(self) -> Mask:
        return np.isin(np.arange(len(self.ids)), list(self.modules))

    @cached_property
    def of_layer(self) -> Mask:
        """The main results of the operators that apply a weight. However a model is written, it computes those."""
        shows_inputs = self.in_call_with(~self.output)
        applies = self.in_call_with(self.holds_weight & ~self.output) | (self.traits & operators.WEIGHTED != 0)
        applies |= ~shows_inputs & (self.traits & operators.MIXES != 0)
        # A function of weights alone, such as a cast or a product of two, may be folded into the next one.
        has_data = ~shows_inputs | self.in_call_with(~self.holds_weight & ~self.output & (self.size > 1))
        results = self.output & self.real & self.counts & (self.phase == FORWARD)
        first = np.zeros(len(self.ids), bool)
        first[np.flatnonzero(results)[np.unique(self.call[results], return_index=True)[1]]] = True
        return np.asarray(first & applies & has_data & (self.traits & operators.VIEW == 0))

    @cached_property
    def batch(self) -> Mask:
        return np.asarray((self.has(roles.HOLDS_BATCH) | (self.roles == Role.BATCH)) & self.counts)

    def _weights_through_casts(self, rows: Rows) -> Mask:
        holds = self.has(roles.HOLDS_WEIGHT) & self.real
        values, casts = signatures(rows, ("l2",)), self.output & (self.traits & operators.VIEW != 0)
        for _ in range(MAX_CASTS):
            holds |= np.isin(values, values[casts & self.in_call_with(holds & ~self.output)])
        return holds


def occurrences(keys: NDArray[np.integer]) -> Places:
    """For each key: how many equal ones come before it."""
    order = keys.argsort(kind="stable")
    ranks = np.empty(len(keys), np.intp)
    ranks[order] = np.arange(len(keys)) - keys[order].searchsorted(keys[order])
    return ranks


def _numbered(calls: NDArray[np.int32], tensors: NDArray[np.int32]) -> Places:
    """Calls from 0, in the order in which they ran. Each turn of a loop is a call of its own."""
    _, firsts, which = np.unique(occurrences(tensors) << 32 | calls, return_index=True, return_inverse=True)
    return np.asarray(firsts.argsort().argsort()[which])
