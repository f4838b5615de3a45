"""Which forward call feeds which. It costs Python for every tensor, so it is built only to test a suspicion."""

from collections import defaultdict
from collections.abc import Callable, Iterable

import numpy as np

from dumpwatch import table
from dumpwatch.graph import operators
from dumpwatch.graph.calls import signatures
from dumpwatch.incidents.detectors.frame import Frame
from dumpwatch.roles import BACKWARD

LAYERS = operators.MIXES | operators.WEIGHTED
_SUMS = ("mean", "l2")


class Wiring:
    """Calls go by the numbers of their first tensors. Edges are the graph's, or else follow from equal values.

    Only floats make an edge: a count or an index carries no gradient. Nor does an empty tensor, as an idle expert gets.
    """

    def __init__(self, frame: Frame) -> None:
        self._frame, self._graph, self._calls = frame, frame.graph, frame.graph.calls
        self.takers: dict[int, set[int]] = defaultdict(set)
        self._repeated: dict[int, int] = {}
        """By the call of a module: that of the operator whose result it returns."""
        rows = frame.rows
        self._tensors: list[int] = rows["tensor"].tolist()
        self._forward = frame.graph.marks(rows) & BACKWARD == 0
        layouts = frame.index.catalog.layouts.values
        whole = np.array([any(word in each.dtype for word in ("int", "bool")) for each in layouts])
        self._carries = ~whole[rows["layout"]] & (rows["count"] != 0)
        if frame.shows.has_edges:
            self._follow_edges()
        self._match_values()

    def call(self, tensor: int) -> int:
        return int(self._calls.call[tensor])

    def maker(self, tensor: int) -> int:
        """The call that computed an output, which for a module's is an operator inside it."""
        return self._repeated.get(self.call(tensor), self.call(tensor))

    def has(self, call: int, traits: int) -> bool:
        return bool(self._calls.traits[call] & traits)

    def name(self, call: int) -> str:
        return operators.plain(self._calls.catalog.tensors[call].op_type)

    def reach(self, starts: Iterable[int], passes: Callable[[int], bool] = lambda _: True) -> dict[int, None]:
        """The calls that these feed, the nearest first, and themselves. It ends where one does not pass."""
        found: dict[int, None] = dict.fromkeys(starts)
        waiting = list(found)
        for call in waiting:
            for taker in sorted(self.takers.get(call, set()).difference(found)):
                found[taker] = None
                if passes(taker):
                    waiting.append(taker)
        return found

    def users(self, weight: int) -> set[int]:
        """The calls that take a weight."""
        call = self.call(weight)
        if self._calls.output[weight]:
            return self.takers.get(call, set())
        if not self._graph.is_container(weight) or self.has(call, operators.WEIGHTED):
            return {self.maker(weight)}
        # A module lists all its weights, used or not. Equal values tell which operator took one, unless it is constant.
        places = np.flatnonzero(self._frame.rows["tensor"] == weight)
        if not len(places) or not self._frame.rows["min"][places[0]] < self._frame.rows["max"][places[0]]:
            return set()
        values = signatures(self._frame.rows, _SUMS)
        equal = (self._tensors[at] for at in np.flatnonzero((values == values[places[0]]) & self._forward).tolist())
        return {self.call(tensor) for tensor in equal if not self._graph.is_container(tensor)}

    def _follow_edges(self) -> None:
        """Of all the catalog's tensors, since this step need not show any operator."""
        barren = set(self._frame.rows["tensor"][~self._carries].tolist())
        everything = table.blank(len(self._calls.call))
        everything["tensor"] = np.arange(len(everything))
        forward = self._graph.marks(everything) & BACKWARD == 0
        for call in np.unique(self._calls.call[forward]).tolist():
            for feeder in self._graph.feeders(call) or ():
                if feeder >= 0 and feeder not in barren:
                    self.takers[self.call(feeder)].add(call)

    def _match_values(self) -> None:
        """An input is the latest output with its statistics. A module's output may only repeat an operator's."""
        values = signatures(self._frame.rows).tolist()
        makers: dict[int, int] = {}
        feeders: dict[int, list[int]] = defaultdict(list)
        for at in np.flatnonzero(self._forward & self._carries).tolist():
            tensor, maker = self._tensors[at], makers.get(values[at])
            call, is_module = self.call(tensor), self._graph.is_container(tensor)
            if not self._calls.output[tensor]:
                feeders[call] += [maker] if maker is not None and self._may_be_guessed(at) else []
            elif is_module and maker is not None:
                self._repeated.setdefault(call, maker)
            else:
                makers[values[at]] = call
        # The operators inside a module tell better which of its inputs make which output.
        for call in feeders.keys() - self._repeated.keys():
            for feeder in feeders[call]:
                self.takers[feeder].add(call)

    def _may_be_guessed(self, place: int) -> bool:
        """Where there are edges, only for a value that they lose sight of, as they do in `torch.tensor(loss)`."""
        if not self._frame.shows.has_edges:
            return True
        known = self._graph.feeders(self._tensors[place]) or ()
        slot = self._frame.tensor(place).slot
        return slot < len(known) and known[slot] < 0 and bool(self._frame.magnitudes[place] > 0)
