"""What is known of the non-finite values of one step: where each began, and which rows descend from it."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from dumpwatch.graph import Graph
from dumpwatch.model import Tensor
from dumpwatch.roles import Marks
from dumpwatch.table import NON_FINITE, Rows

Provenance = Literal["computed", "batch", "weights", "unknown", "received", "constant", "buffer"]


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
    usual: bool = False
    """It did no harm in earlier steps."""
    inputs_shown: bool = True
    rows: list[int] = field(default_factory=list)
    ends: set[int] = field(default_factory=set)
    """Its rows that nothing was seen to take."""
    absorbers: list[int] = field(default_factory=list)
    """Its rows that went into an operator whose results are all finite."""
    softmaxed: bool = False
    """Its minus infinity went into a softmax."""
    checked: bool = False
    """The job asked whether it is finite."""
    computed_with: bool = False
    """It spoilt a result, and was not merely copied."""
    backward: bool = False
    """It reached the backward pass."""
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
