"""Follows the non-finite values of one step from where each began to where it ended, in one pass."""

from collections.abc import Mapping
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from dumpwatch.graph import operators
from dumpwatch.graph.operators import ADDS, CHECKS, COLLECTIVE, FILLS, MIXES, OVERWRITES, PLACES, SOFTMAX, VIEW
from dumpwatch.incidents.non_finite.links import Links
from dumpwatch.incidents.non_finite.origins import ARRIVAL_RULES, RESULT_RULES, Arrival, Result
from dumpwatch.incidents.non_finite.trace import FEW_ELEMENTS, KEPT, Provenance, Root, Trace
from dumpwatch.incidents.rules import decide
from dumpwatch.roles import (
    BACKWARD,
    CONSTANT,
    DERIVATIVE,
    FROM_GRAPH,
    HOLDS_BATCH,
    HOLDS_WEIGHT,
    IS_PARAMETER,
    LEFTOVER,
    TRAINED,
    UNDUMPED,
    WRITTEN,
)
from dumpwatch.table import LENGTH_UNKNOWN, NEG_INF, NON_FINITE

MAX_LOOK_BACK = 20_000
"""Rows within which to search for the operator before an input."""


def follow(trace: Trace, usual: Mapping[int, tuple[int, str]], until: int | None = None) -> Trace:
    """Fill a new trace. Operators after the row `until` are left out.

    `usual` has, by tensor, the flags of values that are known to be harmless.
    """
    wanted = trace.group <= (len(trace.ids) if until is None else trace.group[until])
    bad = np.flatnonzero((trace.rows["flags"] & NON_FINITE != 0) & (wanted | (trace.marks & IS_PARAMETER != 0)))
    # A call whose inputs are not dumped has no bad row if it absorbs one. Edges tell what it took; without them, it is
    # only known that a softmax takes a mask.
    may_absorb = trace.group > trace.group[bad].min(initial=0) if trace.shows.has_edges else trace.traits & SOFTMAX != 0
    blind = may_absorb & ~trace.has_input[trace.group] & (trace.marks & IS_PARAMETER == 0) & wanted
    visited = np.union1d(bad, np.flatnonzero(blind))
    visited = visited[np.argsort(trace.group[visited], kind="stable")]
    tracer = _Tracer(trace, usual, bad)
    is_result = (trace.output | (trace.marks & WRITTEN != 0)).tolist()
    for start, members in groupby(visited.tolist(), trace.group.tolist().__getitem__):
        own = [row for row in members if trace.flags[row]]
        tracer.visit(start, [row for row in own if not is_result[row]], [row for row in own if is_result[row]])
    return trace


class _Tracer:
    """Visits the calls in the order they ran. Each bad row descends from an earlier one, or else begins a root.

    An input is linked to the output that it was by an edge of the graph, or else as `Links` guesses.
    """

    def __init__(self, trace: Trace, usual: Mapping[int, tuple[int, str]], bad: NDArray[np.intp]) -> None:
        self._trace, self._graph, self._usual = trace, trace.graph, usual
        self._flags, self._marks, self._traits, self._ids = (
            trace.flags,
            trace.mark_list,
            trace.trait_list,
            trace.id_list,
        )
        self._root_of = trace.root_of
        self._links = Links(trace, bad)
        self._values = self._links.values
        trace.parameters = {self._ids[row]: row for row in self._values if self._marks[row] & IS_PARAMETER}
        self._stored_by_value = {self._values[row]: row for row in trace.parameters.values()}
        self._by_tensor: dict[int, int] = {}
        self._by_call: dict[int | None, list[int]] = {}
        self._masks: list[int] = []
        """Rows of minus infinity that wait for a softmax whose inputs are not dumped."""

    def visit(self, start: int, inputs: list[int], results: list[int]) -> None:
        """Take in the bad rows of the call that begins at `start`."""
        if self._marks[start] & IS_PARAMETER:
            for row in (*inputs, *results):
                self._store(row)
            return
        for row in inputs:
            self._link(row)
        feeders = None
        if not self._trace.has_input[start]:
            feeders = self._graph.feeders(self._ids[start])
            inputs = self._unseen_inputs(start, feeders)
        self._by_call[int(self._trace.calls.call[self._ids[start]])] = [*inputs, *results]
        if inputs:
            self._consume(start, inputs, bool(results))
        for row in results:
            self._derive(row, start, inputs, feeders)
            self._note_use(row, row)
            self._by_tensor[self._ids[row]] = row
            self._links.add(row)
            self._leave(row)
            if self._flags[row] == NEG_INF:
                self._masks.append(row)

    # Inputs

    def _unseen_inputs(self, start: int, feeders: list[int] | None) -> list[int]:
        """The bad rows that stand for the inputs of a call whose own are not dumped."""
        if feeders is not None:
            return [self._by_tensor[feeder] for feeder in feeders if feeder in self._by_tensor]
        counts = self._trace.rows["count"]
        if self._traits[start] & SOFTMAX and any(counts[row] == counts[start] for row in self._masks[-4:]):
            taken, self._masks = self._masks, []
            return taken
        return []

    def _link(self, row: int) -> None:
        """Find what an input came from."""
        feeders, slot = self._graph.feeders(self._ids[row]), self._trace.tensor(row).slot
        feeder = feeders[slot] if feeders and slot < len(feeders) else UNDUMPED
        parent = self._by_tensor[feeder] if feeder in self._by_tensor else self._links.equal(row)
        if parent is None and feeder >= 0 and not self._trace.calls.output[feeder] and self._through(row, feeder):
            return
        marks = self._marks[row]
        if not marks & FROM_GRAPH and (copy := self._stored_by_value.get(self._values[row])) is not None:
            marks |= self._marks[copy] & ~TRAINED
        if parent is None and feeder != CONSTANT and not self._predates_the_step(marks):
            parent = self._from_a_hidden_call(row)
        if parent is not None:
            self._descend(row, parent)
            return
        value = Arrival(self._trace, row, marks, feeder)
        source, rule = decide(ARRIVAL_RULES, value)
        placed = source == "constant" or value.writer is not None
        mask = placed or value.is_mask or self._graph.ends_in_softmax(self._ids[row])
        root = self._begin(row, source, rule, value.writer if source == "computed" else None, mask)
        root.placed = placed
        self._links.add(row)

    def _from_a_hidden_call(self, row: int) -> int | None:
        """The loose value that an input came from. Others that went into it, as into a stack, end in that one."""
        if (latest := self._links.loose_parent(row)) is None:
            return None
        parent, *others = self._links.stacked(row, latest)
        for other in others:
            root = self._root_of[other]
            root.ends.discard(other)
            root.joined = self._root_of[parent] if root is not self._root_of[parent] else root.joined
        return parent

    def _predates_the_step(self, marks: int) -> bool:
        """An inferred batch is only an input that nothing was seen to make, so a loose value may still explain it."""
        is_batch = marks & HOLDS_BATCH and not self._trace.shows.roles_are_inferred
        return bool(marks & (HOLDS_WEIGHT | KEPT | LEFTOVER) or is_batch)

    def _through(self, row: int, feeder: int) -> bool:
        """In a dump of inputs only, an input stands for the output of the operator before it."""
        trace, floor = self._trace, max(0, row - MAX_LOOK_BACK)
        earlier = np.flatnonzero(trace.ids[floor:row] == feeder)
        if not len(earlier):
            return False
        start = int(trace.group[floor + earlier[-1]])
        self._derive(row, start, self._by_call.get(int(trace.calls.call[feeder]), []), None)
        self._note_use(row, start)
        self._by_tensor[feeder] = row
        return True

    def _consume(self, start: int, inputs: list[int], spoilt: bool) -> None:
        """Note what a call did with its bad inputs. `spoilt` says that it has a bad result."""
        traits = self._traits[start]
        absorbs = not spoilt and (self._trace.has_output[start] or traits & (OVERWRITES | CHECKS | SOFTMAX | FILLS))
        # A softmax that is written out turns its mask into zeros at the exp.
        weighs = bool(traits & SOFTMAX or (absorbs and operators.plain(self._trace.tensor(start).op_type) == "exp"))
        for row in inputs:
            root = self._root_of[row]
            root.softmaxed |= weighs and self._flags[row] == NEG_INF
            root.checked |= bool(traits & CHECKS) and (root.in_gradients or not self._marks[row] & FROM_GRAPH)
            # What is written into another tensor lives on there, although the call may have no result to show it.
            stored = traits & PLACES and not self._trace.has_output[start] and row != start
            # A softmax whose result is not shown is known to take only a mask.
            passes = traits & SOFTMAX and not self._trace.has_output[start] and self._flags[row] != NEG_INF
            if (absorbs and not (stored or passes)) or (not spoilt and self._marks[row] & LEFTOVER):
                root.absorbers.setdefault(start, row)
            elif not spoilt:
                self._leave(row)  # the results are not dumped, so it may go on
                self._note_use(row, row)
                continue
            root.ends.discard(row)

    # Results

    def _derive(self, row: int, start: int, inputs: list[int], feeders: list[int] | None) -> None:
        """Find what a result of the call at `start` came from: one of its inputs, or the operator itself."""
        if self._marks[row] & LEFTOVER or (not inputs and self._trace.rows["flags"][row] & LENGTH_UNKNOWN):
            self._begin(row, "buffer", "result_is_leftover")
            return
        container = self._graph.is_container(self._ids[start])
        if container:
            inputs = self._repeated_from_inside(row, inputs) or inputs
        causes = (
            self._spoilt_inputs(start, inputs) or self._saved_by_forward(row, start) or self._passed_on(row, inputs)
        )
        if causes:
            self._inherit(row, causes, inputs)
            return
        shown = bool(self._trace.has_input[start]) or self._feeders_are_shown(start, feeders)
        # What happened inside a module, or before a call whose inputs are unknown, may be a loose value's doing.
        if (container or not (shown or inputs)) and (loose := self._links.loose_parent(row)) is not None:
            self._descend(row, loose)
            return
        root = self._originate(Result(self._trace, row, start, shown or bool(inputs), feeders), container)
        root.inputs_shown = shown
        for other in inputs:  # what went in and is no cause can only be a mask
            self._root_of[other].mask |= self._flags[other] == NEG_INF
        self._blame_the_backward_call(root, start)

    def _feeders_are_shown(self, start: int, feeders: list[int] | None) -> bool:
        return feeders is not None and UNDUMPED not in feeders and not self._trace.is_fed_unseen(start)

    def _repeated_from_inside(self, row: int, inputs: list[int]) -> list[int]:
        """A module's record repeats the result of an operator inside it, so an equal earlier row is the same value."""
        same = self._links.equal(row)
        return [] if same is None or same in inputs else [same]

    def _spoilt_inputs(self, start: int, inputs: list[int]) -> list[int]:
        """A bad input explains a bad result, unless it is a mask or the buffer that a collective fills."""
        traits = self._traits[start]
        causes = [row for row in inputs if not self._is_mask(row, traits)]
        return [row for row in causes if self._root_of[row].source != "buffer"] if traits & COLLECTIVE else causes

    def _saved_by_forward(self, row: int, start: int) -> list[int]:
        """A backward call also reads what its forward call saved. Those of sums, copies and fills save no values."""
        traits = self._traits[start]
        if not self._marks[row] & BACKWARD or traits & (FILLS | ADDS | VIEW):
            return []
        saved = self._by_call.get(self._trace.forward_call(start), [])
        return [
            other for other in saved if other != row and other in self._root_of and not self._is_mask(other, traits)
        ]

    def _passed_on(self, row: int, inputs: list[int]) -> list[int]:
        """Where a mask goes in and only minus infinity comes out, it is still the mask."""
        return inputs if self._flags[row] == NEG_INF else []

    def _is_mask(self, row: int, traits: int) -> bool:
        """Minus infinity in and something else out is the operator's doing, if minus infinity was meant."""
        return self._flags[row] == NEG_INF and (self._root_of[row].mask or bool(traits & SOFTMAX))

    def _inherit(self, row: int, causes: list[int], inputs: list[int]) -> None:
        """Of several causes, the result descends from the earliest that may be a fault. The others end in it."""
        root_of = self._root_of
        parent = causes[0] if len(causes) == 1 else min(causes, key=lambda at: (not root_of[at].live, root_of[at].row))
        self._descend(row, parent)
        for other in inputs:
            if root_of[other] is not root_of[parent]:
                root_of[other].joined = root_of[parent]

    def _originate(self, value: Result, container: bool) -> Root:
        trace, row, start = self._trace, value.row, value.start
        source, rule = decide(RESULT_RULES, value)
        mask = self._flags[row] == NEG_INF and self._makes_a_mask(row, start, container)
        root = self._begin(row, source, rule, row if trace.group[row] == start else start, mask)
        root.placed = bool(self._traits[start] & FILLS)
        if held := {"batch": HOLDS_BATCH, "weights": HOLDS_WEIGHT}.get(source):
            # Other users of the same stored value are not origins of their own.
            for feeder in value.feeders or ():
                if feeder in trace.parameters and self._marks[trace.parameters[feeder]] & held:
                    self._by_tensor.setdefault(feeder, row)
        return root

    def _makes_a_mask(self, row: int, start: int, container: bool) -> bool:
        """It is filled in, or goes to a softmax without being a product, or is a module's mix of zeros and itself."""
        traits = self._traits[start]
        for_softmax = not traits & MIXES and self._graph.ends_in_softmax(self._ids[start])
        return bool(traits & FILLS or for_softmax or (container and self._trace.rows["max"][row] == 0))

    def _blame_the_backward_call(self, root: Root, start: int) -> None:
        """A module's gradients may be recorded before the gradient that reached it, which then tells who made them."""
        trace = self._trace
        call = trace.call_named(start, self._graph.computed_in(self._ids[start]))
        if incoming := [row for row in trace.rows_named(call) if not trace.output[row]]:
            spoilt = [row for row in incoming if self._flags[row]]
            root.named, root.inputs_shown, root.computed_with = (spoilt or incoming)[0], True, True
            root.source, root.rule = ("unknown" if spoilt else "computed"), "gradient_of_its_backward_call"

    # Stored values

    def _store(self, row: int) -> None:
        """A value that is recorded on its own: a copy of something seen before, or else the end of what went before."""
        marks = self._marks[row]
        parent = self._links.equal(row)
        # A trained weight that merely equals a mask or a buffer is no copy of it.
        copied = parent is not None and not (marks & TRAINED and not self._root_of[parent].live)
        if not copied:
            parent = self._stored_from(row)
        if parent is None:
            self._begin_stored(row)
        else:
            self._trace.parent[row] = parent
            self._add(row, self._root_of[parent])
        if not copied and not marks & HOLDS_BATCH:
            self._root_of[row].ends.add(row)

    def _stored_from(self, row: int) -> int | None:
        """The batch is the one that was seen to arrive. Anything else took in the latest fault, unless it is a mask."""
        marks = self._marks[row]
        if marks & HOLDS_BATCH:
            return next((root.row for root in self._trace.roots if root.source == "batch"), None)
        is_mask = self._flags[row] == NEG_INF and not marks & TRAINED
        latest = self._links.latest
        return latest if not is_mask and latest is not None and self._root_of[latest].live else None

    def _begin_stored(self, row: int) -> None:
        trace, marks = self._trace, self._marks[row]
        ruined = marks & HOLDS_WEIGHT and not trace.intact
        source: Provenance = "batch" if marks & HOLDS_BATCH else "weights" if ruined else "unknown"
        source = "kept" if marks & KEPT else source
        like_a_mask = (trace.traits & SOFTMAX).any() or trace.rows["max"][row] == 0
        root = self._begin(row, source, "stored_value", mask=like_a_mask or self._graph.ends_in_softmax(self._ids[row]))
        root.softmaxed = root.mask

    # The trees

    def _begin(self, row: int, source: Provenance, rule: str, named: int | None = None, mask: bool = False) -> Root:
        known = self._usual.get(self._ids[row])
        usual = known is not None and not self._flags[row] & ~known[0]
        mask = self._flags[row] == NEG_INF and bool(mask or usual)
        root = Root(row, source, row if named is None else named, rule, mask=mask, usual=usual)
        self._trace.roots.append(root)
        self._add(row, root)
        return root

    def _add(self, row: int, root: Root) -> None:
        self._root_of[row] = root
        root.rows.append(row)
        root.in_gradients = root.in_gradients or self._is_gradient(row, root)

    def _is_gradient(self, row: int, root: Root) -> bool:
        """Not all that follows the backward pass is one: a job also takes its metrics then."""
        trace, marks = self._trace, self._marks[row]
        if not marks & BACKWARD:
            return False
        if not trace.shows.roles_are_inferred:  # a backward operator's input may be a value that was saved for it
            return bool(
                trace.output[row] or marks & WRITTEN or row == root.row or not trace.has_output[trace.group[row]]
            )
        bucket = self._traits[row] & COLLECTIVE and trace.rows["count"][row] > FEW_ELEMENTS
        shaped = trace.rows["count"][row] > 1 and trace.layout(row).shape in trace.weight_shapes
        return bool(marks & DERIVATIVE or bucket or shaped)

    def _descend(self, row: int, parent: int) -> None:
        self._trace.parent[row] = parent
        self._add(row, self._root_of[parent])
        # An input whose call's result is not dumped stands for that result, which a mere check does not take.
        if self._trace.output[parent] or not self._traits[row] & CHECKS:
            self._root_of[parent].ends.discard(parent)

    def _note_use(self, result: int, operator: int) -> None:
        """A value that arrived is named for the first operator that it spoils."""
        root = self._root_of[result]
        if not self._traits[operator] & (VIEW | OVERWRITES | PLACES) and not root.computed_with:
            root.computed_with = True
            if not self._trace.output[root.named] and root.source != "computed":
                root.named = operator

    def _leave(self, row: int) -> None:
        root = self._root_of[row]
        root.ends.add(row)
        if root.live:
            self._links.leave(row)
