"""What a step's non-finite values have harmed, and which of them is to blame."""

import numpy as np
from numpy.typing import NDArray

from dumpwatch.graph import Graph
from dumpwatch.graph.operators import KEEPS_STATISTICS, SOFTMAX
from dumpwatch.incidents.non_finite.outcomes import is_guarded, turned_to_zeros
from dumpwatch.incidents.non_finite.trace import KEPT, Root, Trace
from dumpwatch.roles import (
    APPLIED,
    BACKWARD,
    FROM_GRAPH,
    HOLDS_STATE,
    HOLDS_STATISTICS,
    HOLDS_WEIGHT,
    IS_LOSS,
    IS_PARAMETER,
    LEFTOVER,
    TRAINED,
    WRITTEN,
    Marks,
)
from dumpwatch.table import NAN, NEG_INF, NON_FINITE, REQUIRES_GRAD, Rows

RUIN = HOLDS_WEIGHT | APPLIED
"""After this, all that is not finite follows from it."""
LASTING = RUIN | KEPT
HARM = LASTING | IS_LOSS


def harmful(rows: Rows, marks: Marks, graph: Graph) -> NDArray[np.intp]:
    """The rows that are a non-finite loss, applied gradient, weight, optimizer state or running statistic."""
    flags = rows["flags"] & NON_FINITE
    # A buffer may store a mask or a bound. Without a graph only its zeros, or a softmax, tell it from a weight.
    trained = marks & TRAINED != 0
    masks = (flags == NEG_INF) & (marks & (IS_PARAMETER | FROM_GRAPH) == IS_PARAMETER)
    if masks.any():
        trained &= ~(masks & ((rows["max"] == 0) | (graph.calls.traits[rows["tensor"]] & SOFTMAX).any()))
    weights = (marks & HOLDS_WEIGHT != 0) & (trained | (flags & NAN != 0))
    others = marks & (HARM & ~HOLDS_WEIGHT) != 0
    return np.flatnonzero((flags != 0) & (marks & LEFTOVER == 0) & (weights | others))


def is_training(rows: Rows, marks: Marks) -> bool:
    """Whether the step has a backward pass, or a loss that was meant for one."""
    return bool((marks & BACKWARD).any() or (rows["flags"][marks & IS_LOSS != 0] & REQUIRES_GRAD).any())


def is_inherited(trace: Trace, root: Root) -> bool:
    """Whether the value may be left from an earlier step, in a weight or in something else that is stored."""
    if root.source in ("weights", "kept", "unknown") or trace.graph.computed_in(trace.id_list[root.row]):
        return True  # a weight's recorded gradient has those of earlier steps added in, until they are cleared
    return bool(trace.marks[root.row] & WRITTEN) and not trace.marks[root.row] & HOLDS_WEIGHT


def with_hidden_statistics(rows: Rows, marks: Marks, graph: Graph) -> Marks:
    """Where running statistics are not dumped, the result of a norm that makes NaN of finite data stands for them."""
    calls, ids = graph.calls, rows["tensor"]
    norms, bad = calls.traits[ids] & KEEPS_STATISTICS != 0, rows["flags"] & NON_FINITE != 0
    if not (norms & bad).any() or (marks & HOLDS_STATISTICS).any() or is_training(rows, marks):
        return marks
    first = int(np.argmax(norms & bad))
    has_inputs = (~calls.output[ids] & (calls.call[ids] == calls.call[ids[first]]) & (marks & HOLDS_WEIGHT == 0)).any()
    if calls.output[ids[first]] and rows["flags"][first] & NAN and has_inputs:
        marks = marks.copy()
        marks[first] |= HOLDS_STATISTICS
    return marks


def gravest(marks: Marks, harm: list[int]) -> int:
    """Of the harmed rows, the one whose return to normal would show that the run has recovered."""
    for mark in (HOLDS_WEIGHT, HOLDS_STATE, HOLDS_STATISTICS):
        if (row := next((row for row in harm if marks[row] & mark), None)) is not None:
            return row
    return harm[0]


def suspects(trace: Trace, reaching: set[Root]) -> list[Root]:
    """The values that reached the harm, and those that cannot be followed there but may have led to it.

    The likeliest comes first. A compiler may run a gradient's kernel before the forward operator that it belongs to, so
    the forward pass goes before the backward one whatever their order.
    """
    loss_is_shown = (trace.marks & (IS_LOSS | FROM_GRAPH) == IS_LOSS | FROM_GRAPH).any()
    unexplained = any(root.source == "unknown" for root in reaching)

    def may_have_led_to_it(root: Root) -> bool:
        if not root.live or is_guarded(trace, root):
            return False
        lost = any(trace.rows["count"][row] != 1 for row in root.ends) and unexplained
        return turned_to_zeros(trace, root) is not None or lost or (bool(root.ends) and not loss_is_shown)

    found = [root for root in trace.roots if root in reaching or may_have_led_to_it(root)]
    return sorted(found, key=lambda root: (not root.live, bool(trace.marks[root.row] & BACKWARD), root.row))
