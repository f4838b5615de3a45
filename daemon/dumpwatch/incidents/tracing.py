"""Follows the non-finite values of one step from where each began to where it ended, in one pass."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import groupby
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from dumpwatch.graph import Graph, msprobe, operators
from dumpwatch.graph.calls import signatures
from dumpwatch.graph.operators import (
    ADDS,
    CHECKS,
    COLLECTIVE,
    FILLS,
    LOSS,
    MIXES,
    OVERWRITES,
    SOFTMAX,
    VIEW,
    WEIGHTED,
)
from dumpwatch.graph.roles import (
    APPLIED,
    BACKWARD,
    CHARTED,
    CONSTANT,
    HOLDS_BATCH,
    HOLDS_WEIGHT,
    IS_LOSS,
    IS_PARAMETER,
    LEFTOVER,
    TRAINED,
    UNDUMPED,
    WRITTEN,
)
from dumpwatch.model import Tensor
from dumpwatch.table import LENGTH_UNKNOWN, NAN, NEG_INF, NON_FINITE, Rows, pick

Source = Literal["computed", "batch", "weights", "unknown", "received", "constant", "buffer"]


@dataclass(slots=True, eq=False)
class Root:
    """Where a non-finite value began. Rows are positions in the step."""

    row: int
    source: Source
    named: int
    """A row of the operator to name."""
    mask: bool = False
    """Minus infinity that was put there on purpose."""
    usual: bool = False
    inputs_shown: bool = True
    rows: list[int] = field(default_factory=list)
    ends: set[int] = field(default_factory=set)
    """Its rows that nothing was seen to take."""
    absorbers: list[int] = field(default_factory=list)
    """Its rows that went into an operator whose results are all finite."""
    softmaxed: bool = False
    checked: bool = False
    computed_with: bool = False
    backward: bool = False
    joined: "Root | None" = None
    """The earlier value that it met."""

    @property
    def live(self) -> bool:
        return not (self.mask or self.usual or self.source == "buffer")


def harmful(rows: Rows, marks: NDArray[np.uint16], graph: Graph) -> NDArray[np.intp]:
    """The rows that are a non-finite loss, applied gradient or weight."""
    flags = rows["flags"] & NON_FINITE
    # A buffer may store a mask or a bound. Without a graph only its zeros, or a softmax, tell it from a weight.
    trained = marks & TRAINED != 0
    masks = (flags == NEG_INF) & (marks & (IS_PARAMETER | CHARTED) == IS_PARAMETER)
    if masks.any():
        trained &= ~(masks & ((rows["max"] == 0) | (graph.calls.traits[rows["tensor"]] & SOFTMAX).any()))
    weights = (marks & HOLDS_WEIGHT != 0) & (trained | (flags & NAN != 0))
    return np.flatnonzero((flags != 0) & (marks & LEFTOVER == 0) & (weights | (marks & (IS_LOSS | APPLIED) != 0)))


class Trace:
    def __init__(
        self,
        rows: Rows,
        marks: NDArray[np.uint16],
        graph: Graph,
        usual: Mapping[int, tuple[int, str]],
        intact: bool,
        until: int | None,
    ) -> None:
        """`usual` has, by tensor, the flags of values that are known to be harmless. `intact` says that the weights
        were finite just before this step. Operators after the row `until` are left out.
        """
        self.rows, self.marks, self.graph = rows, marks, graph
        self.roots: list[Root] = []
        self.root_of: dict[int, Root] = {}
        self.parent: dict[int, int] = {}
        self._usual, self._intact = usual, intact
        calls = graph.calls
        self._tensors = calls.catalog.tensors
        self.ids = ids = rows["tensor"]
        self.output, self.traits = calls.output[ids], calls.traits[ids]
        self.group = _groups(ids, calls.call[ids])
        """For each row, the first row of the same call. A loop calls an operator several times."""
        self._has_input = np.bincount(self.group[~self.output], minlength=len(ids)) > 0
        self._has_output = np.bincount(self.group[self.output], minlength=len(ids)) > 0
        flags = rows["flags"] & NON_FINITE
        wanted = self.group <= (len(ids) if until is None else self.group[until])
        bad = np.flatnonzero((flags != 0) & (wanted | (marks & IS_PARAMETER != 0)))
        self._values = dict(zip(bad.tolist(), signatures(pick(rows, bad)).tolist(), strict=True))
        self._flags: list[int] = flags.tolist()
        self._marks: list[int] = marks.tolist()
        self._traits: list[int] = self.traits.tolist()
        self._ids: list[int] = ids.tolist()
        self._parameters = {self._ids[row]: row for row in self._values if self._marks[row] & IS_PARAMETER}
        self._stored = {self._values[row]: row for row in self._parameters.values()}
        self._by_value: dict[int, int] = {}
        self._by_tensor: dict[int, int] = {}
        self._by_call: dict[int, list[int]] = {}
        self._loose: list[int] = []
        self._waiting: list[int] = []  # for a softmax whose inputs are not dumped
        self._latest = -1

        blind = (self.traits & SOFTMAX != 0) & ~self._has_input[self.group] & wanted
        visited = np.union1d(bad, np.flatnonzero(blind))
        visited = visited[np.argsort(self.group[visited], kind="stable")]
        starts, results = self.group.tolist(), (self.output | (marks & WRITTEN != 0)).tolist()
        for start, members in groupby(visited.tolist(), starts.__getitem__):
            own = [row for row in members if self._flags[row]]
            self._follow(start, [row for row in own if not results[row]], [row for row in own if results[row]])

    def tensor(self, row: int) -> Tensor:
        return self._tensors[self._ids[row]]

    def call(self, row: int) -> list[int]:
        """All rows of the call that this one belongs to."""
        return np.flatnonzero(self.group == self.group[row]).tolist()

    def rows_named(self, node: str, graph: int = 0) -> list[int]:
        calls = self.graph.calls
        return np.flatnonzero(calls.call[self.ids] == calls.named(graph, node)).tolist()

    def path(self, row: int) -> list[int]:
        """The rows from a root to this one."""
        rows = [row]
        while rows[-1] in self.parent:
            rows.append(self.parent[rows[-1]])
        return rows[::-1]

    def _follow(self, start: int, inputs: list[int], results: list[int]) -> None:
        if self._marks[start] & IS_PARAMETER:
            for row in (*inputs, *results):
                self._store(row)
            return
        traits = self._traits[start]
        for row in inputs:
            self._link(row)
        shown, feeders = bool(self._has_input[start]), None
        if not shown:
            feeders = self.graph.feeders(self._ids[start])
            if feeders is not None:
                inputs = [self._by_tensor[feeder] for feeder in feeders if feeder in self._by_tensor]
            elif traits & SOFTMAX:
                inputs = self._masks_for(start)
        self._by_call[int(self.graph.calls.call[self._ids[start]])] = [*inputs, *results]
        absorbs = not results and (self._has_output[start] or traits & (OVERWRITES | CHECKS | SOFTMAX | FILLS))
        # A softmax that is written out turns its mask into zeros at the exp.
        weighs = bool(traits & SOFTMAX or (absorbs and operators.plain(self.tensor(start).op_type) == "exp"))
        for row in inputs:
            root = self.root_of[row]
            root.softmaxed |= weighs and self._flags[row] == NEG_INF
            root.checked |= bool(traits & CHECKS)
            if absorbs or (not results and self._marks[row] & LEFTOVER):
                root.absorbers.append(row)
            elif not results:
                self._leave(row)
                continue
            root.ends.discard(row)
        for row in results:
            self._derive(row, start, inputs, feeders)
            self._note_use(row, row)
            self._by_value[self._values[row]] = self._by_tensor[self._ids[row]] = row
            self._leave(row)
            if self._flags[row] == NEG_INF:
                self._waiting.append(row)

    def _note_use(self, result: int, operator: int) -> None:
        """A value that arrived is named for the first operator that it spoils."""
        root = self.root_of[result]
        if not self._traits[operator] & (VIEW | OVERWRITES) and not root.computed_with:
            root.computed_with = True
            if not self.output[root.named] and root.source != "computed":
                root.named = operator

    def _leave(self, row: int) -> None:
        root = self.root_of[row]
        root.ends.add(row)
        if root.live:
            self._loose.append(row)
            self._latest = row

    def _begin(self, row: int, source: Source, named: int | None = None, mask: bool = False) -> Root:
        known = self._usual.get(self._ids[row])
        usual = known is not None and not self._flags[row] & ~known[0]
        root = Root(
            row, source, row if named is None else named, self._flags[row] == NEG_INF and (mask or usual), usual
        )
        self.roots.append(root)
        self._add(row, root)
        return root

    def _add(self, row: int, root: Root) -> None:
        self.root_of[row] = root
        root.rows.append(row)
        root.backward |= bool(self._marks[row] & BACKWARD)

    def _descend(self, row: int, parent: int) -> None:
        self.parent[row] = parent
        self._add(row, self.root_of[parent])
        self.root_of[parent].ends.discard(parent)

    def _last_loose(self) -> int | None:
        """Where edges are unknown, a value is taken to come from the latest one that nothing has taken."""
        while self._loose:
            row = self._loose[-1]
            if row in self.root_of[row].ends and self.root_of[row].live:
                return row
            self._loose.pop()
        return None

    def _masks_for(self, softmax: int) -> list[int]:
        counts = self.rows["count"]
        if not any(counts[row] == counts[softmax] for row in self._waiting[-4:]):
            return []
        taken, self._waiting = self._waiting, []
        return taken

    def _link(self, row: int) -> None:
        """Find what an input came from."""
        marks, traits, tensor = self._marks[row], self._traits[row], self.tensor(row)
        feeders = self.graph.feeders(self._ids[row])
        feeder = feeders[tensor.slot] if feeders and tensor.slot < len(feeders) else UNDUMPED
        parent = self._by_tensor.get(feeder, self._by_value.get(self._values[row]))
        if parent is None and feeder >= 0 and not self.graph.calls.output[feeder] and self._through(row, feeder):
            return
        if not marks & CHARTED and self._values[row] in self._stored:
            marks |= self._marks[self._stored[self._values[row]]] & ~TRAINED
        stored = marks & (HOLDS_WEIGHT | LEFTOVER) or (marks & HOLDS_BATCH and not self.graph.recorded)
        if parent is None and not stored and feeder != CONSTANT:
            parent = self._last_loose()
            if parent is not None and self._flags[row] == NEG_INF != self._flags[parent]:
                parent = None
        if parent is not None:
            self._descend(row, parent)
            return
        source: Source = "unknown"
        if marks & LEFTOVER or self.rows["flags"][row] & LENGTH_UNKNOWN:
            source = "buffer"
        elif marks & HOLDS_WEIGHT:
            source = "weights"
        elif marks & HOLDS_BATCH or (not marks & (CHARTED | BACKWARD) and row == 0 == tensor.slot):
            source = "batch"
        elif feeder == CONSTANT:
            source = "constant"
        elif not marks & (CHARTED | BACKWARD) and traits & MIXES and tensor.slot == 1 and self._stored:
            source = "weights"
        as_data = _takes_data(tensor)
        masks = traits & (ADDS | SOFTMAX | FILLS) or (tensor.slot > 0 and not as_data and not traits & WEIGHTED)
        mask = source == "constant" or (bool(masks) and not marks & (TRAINED | BACKWARD))
        self._begin(row, source, mask=mask or self.graph.ends_in_softmax(self._ids[row]))
        self._by_value[self._values[row]] = row

    def _through(self, row: int, feeder: int) -> bool:
        """In a dump of inputs only, an input stands for the output of the operator before it."""
        earlier = np.flatnonzero(self.ids[max(0, row - 20_000) : row] == feeder)
        if not len(earlier):
            return False
        start = int(self.group[earlier[-1] + max(0, row - 20_000)])
        self._derive(row, start, self._by_call.get(int(self.graph.calls.call[feeder]), []), None)
        self._note_use(row, start)
        self._by_tensor[feeder] = row
        return True

    def _derive(self, row: int, start: int, inputs: list[int], feeders: list[int] | None) -> None:
        """Find what a result of the call at `start` came from: one of its inputs, or the operator itself."""
        marks, traits, node = self._marks[row], self._traits[start], self.tensor(start).node
        if marks & LEFTOVER or (not inputs and self.rows["flags"][row] & LENGTH_UNKNOWN):
            self._begin(row, "buffer")
            return
        # A module's record repeats the results of the operators inside it.
        module = self.graph.recorded and msprobe.is_module(node)
        if module and (same := self._by_value.get(self._values[row])) is not None and same not in inputs:
            inputs = [same]
        causes = [i for i in inputs if not self._is_mask(i, traits)]
        if traits & COLLECTIVE:
            causes = [i for i in causes if self.root_of[i].source != "buffer"]
        if not causes and marks & BACKWARD and self.graph.recorded and not traits & (FILLS | ADDS | VIEW):
            # A backward record leaves out what its forward call saved.
            forward = self.graph.calls.named(0, msprobe.forward_name(node))
            saved = self._by_call.get(-1 if forward is None else forward, [])
            causes = [i for i in saved if i != row and i in self.root_of and not self._is_mask(i, traits)]
        if not causes and self._flags[row] == NEG_INF:
            causes = inputs  # a mask passes on
        if causes:
            parent = causes[0] if len(causes) == 1 else min(causes, key=self._suspicion)
            self._descend(row, parent)
            for other in inputs:
                if self.root_of[other] is not self.root_of[parent]:
                    self.root_of[other].joined = self.root_of[parent]
            return
        shown = bool(self._has_input[start]) or (feeders is not None and UNDUMPED not in feeders)
        if module or not (shown or inputs):
            loose = self._last_loose()
            if loose is not None and not (self._flags[row] == NEG_INF != self._flags[loose]):
                self._descend(row, loose)
                return
        source = self._source(row, start, shown or bool(inputs), feeders)
        mask = bool(traits & FILLS) or (not traits & MIXES and self.graph.ends_in_softmax(self._ids[start]))
        mask |= bool(module and self.rows["max"][row] == 0)
        root = self._begin(row, source, row if self.group[row] == start else start, mask)
        root.inputs_shown = shown
        if source in ("batch", "weights"):  # other users of the same `Parameter` are not origins of their own
            held = HOLDS_BATCH if source == "batch" else HOLDS_WEIGHT
            for feeder in feeders or ():
                if feeder in self._parameters and self._marks[self._parameters[feeder]] & held:
                    self._by_tensor.setdefault(feeder, row)
        for other in inputs:
            self.root_of[other].mask |= self._flags[other] == NEG_INF
        if ".parameters_grad" in node and self.graph.recorded:
            self._blame_backward(root, node)

    def _is_mask(self, row: int, traits: int) -> bool:
        """Minus infinity in and something else out is the operator's doing, if minus infinity was meant."""
        root = self.root_of[row]
        return self._flags[row] == NEG_INF and (root.mask or bool(traits & SOFTMAX))

    def _suspicion(self, row: int) -> tuple[bool, int]:
        root = self.root_of[row]
        return not root.live, root.row

    def _source(self, row: int, start: int, shown: bool, feeders: list[int] | None) -> Source:
        marks = self._marks[row]
        if marks & HOLDS_BATCH:
            return "batch"
        if self._traits[start] & COLLECTIVE:
            return "received"
        if self._has_input[start]:
            return "computed"
        # Parameter files are written at the end of the step, so a weight may have been ruined after its use.
        stored = self._parameters.values() if feeders is None else map(self._parameters.get, feeders)
        as_data = feeders is not None and _takes_data(self.tensor(start))  # else minus infinity may be a mask
        held = [self._marks[at] for at in stored if at is not None and (as_data or self._flags[at] != NEG_INF)]
        first = not any(root.live for root in self.roots[:100])
        if any(other & HOLDS_BATCH for other in held) and (feeders is not None or first):
            return "batch"
        # If it was finite a step ago, it takes a NaN that no overflow explains to blame it.
        unexplained = self._flags[row] == NAN and self._traits[start] & (MIXES | WEIGHTED)
        if (
            feeders is not None
            and (unexplained or not self._intact)
            and self._flags[row] & NAN
            and not marks & BACKWARD
        ):
            return "weights" if any(other & HOLDS_WEIGHT for other in held) else "computed" if shown else "unknown"
        return "computed" if shown or (feeders is None and start > 0 and not self.graph.recorded) else "unknown"

    def _blame_backward(self, root: Root, node: str) -> None:
        """A module's gradients are recorded before the gradient that reached it."""
        backward = msprobe.forward_name(node).replace(".forward.", ".backward.")
        incoming = [row for row in self.rows_named(backward) if not self.output[row]]
        if incoming:
            spoilt = [row for row in incoming if self._flags[row]]
            root.named, root.inputs_shown = (spoilt or incoming)[0], True
            root.source, root.computed_with = ("unknown" if spoilt else "computed"), True

    def _store(self, row: int) -> None:
        """A `Parameter` file: a copy of something seen before, or else the end of whatever went before."""
        marks = self._marks[row]
        parent = self._by_value.get(self._values[row])
        copied = parent is not None and not (marks & TRAINED and not self.root_of[parent].live)
        if not copied and marks & HOLDS_BATCH:
            parent = next((root.row for root in self.roots if root.source == "batch"), None)
        elif not copied:
            meant = self._flags[row] == NEG_INF and not marks & TRAINED
            parent = None if meant or self._latest < 0 or not self.root_of[self._latest].live else self._latest
        if parent is None:
            ruined = marks & HOLDS_WEIGHT and not self._intact
            source: Source = "batch" if marks & HOLDS_BATCH else "weights" if ruined else "unknown"
            nearby = bool((self.traits & SOFTMAX).any() or self.rows["max"][row] == 0) or self.graph.ends_in_softmax(
                self._ids[row]
            )
            root = self._begin(row, source, mask=nearby)
            root.softmaxed = root.mask
        else:
            self.parent[row] = parent
            self._add(row, self.root_of[parent])
        if not copied and not marks & HOLDS_BATCH:
            self.root_of[row].ends.add(row)


def _takes_data(tensor: Tensor) -> bool:
    """Whether its operator is one that no mask is given to."""
    return bool(operators.traits(tensor.op_type) & (MIXES | LOSS)) or operators.plain(tensor.op_type) in ("sub", "rsub")


def _groups(ids: NDArray[np.int32], calls: NDArray[np.int32]) -> NDArray[np.intp]:
    order = np.argsort(ids, kind="stable")
    places = np.arange(len(ids))
    fresh = np.append(True, ids[order][1:] != ids[order][:-1])
    repeat = np.empty(len(ids), np.int64)
    repeat[order] = places - np.maximum.accumulate(np.where(fresh, places, 0))
    _, first, inverse = np.unique(repeat << 32 | calls, return_index=True, return_inverse=True)
    return first[inverse]
