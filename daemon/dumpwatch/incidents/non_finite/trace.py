"""What is known of the non-finite values of one step: where each began, and which rows descend from it."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from dumpwatch.graph import Graph
from dumpwatch.graph.calls import signatures
from dumpwatch.graph.operators import PLACES
from dumpwatch.model import Layout, Tensor
from dumpwatch.roles import (
    BACKWARD,
    DERIVATIVE,
    HOLDS_STATE,
    HOLDS_STATISTICS,
    HOLDS_WEIGHT,
    IS_PARAMETER,
    WRITTEN,
    Marks,
)
from dumpwatch.table import NON_FINITE, REQUIRES_GRAD, Rows

Provenance = Literal["computed", "batch", "weights", "kept", "unknown", "received", "constant", "buffer"]
"""What is kept is running statistics or optimizer state."""

KEPT = HOLDS_STATISTICS | HOLDS_STATE
FEW_ELEMENTS = 16
"""A collective of no more than this is taken for a signal or a metric, and not for a bucket of gradients."""


@dataclass(slots=True, eq=False)
class Root:
    """Where a non-finite value began. Rows are positions in the step."""

    row: int
    source: Provenance
    named: int
    """A row of the operator to name."""
    rule: str
    """The name of the rule that decided `source`."""
    mask: bool = False
    """Minus infinity that was put there on purpose."""
    placed: bool = False
    """It was filled in or is a constant, so somebody meant it, whatever its sign."""
    usual: bool = False
    """It did no harm in earlier steps."""
    inputs_shown: bool = True
    rows: list[int] = field(default_factory=list)
    ends: set[int] = field(default_factory=set)
    """Its rows that nothing was seen to take."""
    absorbers: dict[int, int] = field(default_factory=dict)
    """By the first row of a call whose results are all finite: its row that went in."""
    softmaxed: bool = False
    """Its minus infinity went into a softmax."""
    checked: bool = False
    """The job asked whether the gradients that it is in are finite."""
    computed_with: bool = False
    """It spoilt a result, and was not merely copied."""
    in_gradients: bool = False
    joined: "Root | None" = None
    """The earlier value that it met."""

    @property
    def live(self) -> bool:
        """Whether it may be a fault."""
        return not (self.mask or self.usual or self.source == "buffer")


class Trace:
    """One step's rows with their meanings, and the tree of each non-finite value. `tracing.follow` fills it.

    A `row` is always a position in the step. The lists repeat the arrays, since single elements of a list are read
    many times faster.
    """

    def __init__(self, rows: Rows, marks: Marks, graph: Graph, intact: bool) -> None:
        self.rows, self.marks, self.graph = rows, marks, graph
        self.intact = intact
        """Whether the weights were finite just before this step."""
        self.shows, self.calls = graph.shows, graph.calls
        self.ids = ids = rows["tensor"]
        self.output, self.traits = self.calls.output[ids], self.calls.traits[ids]
        self.group = _groups(ids, self.calls.call[ids])
        """For each row, the first row of the same call. A loop calls an operator several times."""
        self.has_input = np.bincount(self.group[~self.output], minlength=len(ids)) > 0
        self.has_output = np.bincount(self.group[self.output], minlength=len(ids)) > 0
        """Both are by the first row of a call."""
        self.flags: list[int] = (rows["flags"] & NON_FINITE).tolist()
        self.mark_list: list[int] = marks.tolist()
        self.trait_list: list[int] = self.traits.tolist()
        self.id_list: list[int] = ids.tolist()
        self.parameters: dict[int, int] = {}
        """By tensor: the rows of the stored values that are not finite."""
        self.roots: list[Root] = []
        self.root_of: dict[int, Root] = {}
        self.parent: dict[int, int] = {}

    def tensor(self, row: int) -> Tensor:
        return self.calls.catalog.tensors[self.id_list[row]]

    def layout(self, row: int) -> Layout:
        return self.calls.catalog.layouts[self.rows["layout"][row]]

    def needs_gradient(self, row: int) -> bool:
        return bool(self.rows["flags"][row] & REQUIRES_GRAD)

    @cached_property
    def values(self) -> NDArray[np.uint64]:
        """By row: a number that is equal for equal statistics."""
        return signatures(self.rows)

    @cached_property
    def magnitudes(self) -> NDArray[np.float64]:
        found: NDArray[np.float64] = np.fmax(-self.rows["min"], self.rows["max"])
        return found

    @cached_property
    def tracks_gradients(self) -> bool:
        """Whether the rows say which tensors need a gradient."""
        return bool((self.rows["flags"] & REQUIRES_GRAD).any())

    @cached_property
    def has_forward_pass(self) -> bool:
        """Updates come with a little arithmetic on counters, which is no forward pass."""
        return bool(((self.marks & (BACKWARD | IS_PARAMETER) == 0) & (self.rows["count"] != 1)).any())

    @cached_property
    def assignments(self) -> NDArray[np.intp]:
        """The first rows of the calls that write into their first argument and show no result."""
        return np.flatnonzero((self.traits & PLACES != 0) & self.has_input & ~self.has_output)

    @cached_property
    def present(self) -> set[int]:
        return set(self.id_list)

    def is_fed_unseen(self, row: int) -> bool:
        """Whether its edges lead only to operators that this step has no rows of, since it was not traced."""
        feeders = [each for each in self.graph.feeders(self.id_list[row]) or () if each >= 0]
        return self.shows.traces_some_steps and bool(feeders) and self.present.isdisjoint(feeders)

    @cached_property
    def weight_shapes(self) -> set[tuple[int, ...]]:
        layouts = np.unique(self.rows["layout"][self.marks & HOLDS_WEIGHT != 0])
        return {self.calls.catalog.layouts[layout].shape for layout in layouts.tolist()}

    def producer(self, row: int) -> int | None:
        """The output that a finite input was, by an edge or else by equal statistics."""
        if self.output[row]:
            return row
        feeders, slot = self.graph.feeders(self.id_list[row]), self.tensor(row).slot
        same = self.ids == feeders[slot] if feeders and slot < len(feeders) else self.values == self.values[row]
        earlier = np.flatnonzero((same & self.output)[:row])
        # A module's record repeats the result of the operator inside it.
        return next((at for at in earlier[::-1].tolist() if not self.graph.is_container(self.id_list[at])), None)

    def takers(self, row: int) -> list[int]:
        """The later inputs of the forward pass that have a finite output's statistics."""
        same = (self.values == self.values[row]) & ~self.output & (self.marks & DERIVATIVE == 0)
        return [at for at in np.flatnonzero(same).tolist() if at > row]

    def inputs(self, row: int) -> list[int]:
        """The inputs of the row's call, or where they are not dumped, the outputs that the graph says they were."""
        call = self.call(row)
        if own := [at for at in call if not self.output[at] and not self.marks[at] & WRITTEN]:
            return own
        places = [np.flatnonzero(self.ids == feeder) for feeder in self.graph.feeders(self.id_list[row]) or ()]
        rows = [int(found[max(int(found.searchsorted(call[0])) - 1, 0)]) for found in places if len(found)]
        return [at for at in rows if self.output[at] and not self.marks[at] & HOLDS_WEIGHT]

    def call(self, row: int) -> list[int]:
        """All rows of the call that this one belongs to."""
        return np.flatnonzero(self.group == self.group[row]).tolist()

    def call_named(self, row: int, node: str | None) -> int | None:
        """The number of the call at a node of the row's own graph."""
        return None if node is None else self.calls.named(self.tensor(row).graph, node)

    def forward_call(self, row: int) -> int | None:
        """For a backward call whose inputs leave out what was saved for it: the number of its forward call."""
        omits = self.shows.backward_omits_saved
        return self.call_named(row, self.graph.forward_of(self.id_list[row])) if omits else None

    def rows_named(self, call: int | None) -> list[int]:
        return [] if call is None else np.flatnonzero(self.calls.call[self.ids] == call).tolist()

    def path(self, row: int) -> list[int]:
        """The rows from a root to this one."""
        rows = [row]
        while rows[-1] in self.parent:
            rows.append(self.parent[rows[-1]])
        return rows[::-1]


def _groups(ids: NDArray[np.int32], calls: NDArray[np.int32]) -> NDArray[np.intp]:
    order = np.argsort(ids, kind="stable")
    places = np.arange(len(ids))
    fresh = np.append(True, ids[order][1:] != ids[order][:-1])
    repeat = np.empty(len(ids), np.int64)
    repeat[order] = places - np.maximum.accumulate(np.where(fresh, places, 0))
    _, first, inverse = np.unique(repeat << 32 | calls, return_index=True, return_inverse=True)
    return first[inverse]
