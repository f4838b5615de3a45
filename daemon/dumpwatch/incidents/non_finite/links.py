"""Guesses which earlier bad row an input is, where no edge says so."""

import numpy as np
from numpy.typing import NDArray

from dumpwatch.graph.calls import signatures
from dumpwatch.incidents.non_finite.trace import KEPT, Trace
from dumpwatch.roles import BACKWARD, DERIVATIVE, HOLDS_WEIGHT, IS_PARAMETER, WRITTEN
from dumpwatch.table import NEG_INF, pick

MAX_CANDIDATES = 16


class Links:
    """An input is the latest row with equal statistics, or else comes from the latest that nothing has taken yet.

    Such a row is called loose. Statistics often say no more of a tensor with a NaN than its size. Sizes agree by
    chance, so those rows must also be the same sort of thing.
    """

    def __init__(self, trace: Trace, bad: NDArray[np.intp]) -> None:
        rows = pick(trace.rows, bad)
        self.values: dict[int, int] = dict(zip(bad.tolist(), signatures(rows).tolist(), strict=True))
        self.latest: int | None = None
        """The last row that was loose, taken since or not."""
        self._trace, self._marks = trace, trace.mark_list
        self._blank = set(bad[np.isnan(rows["min"]) & np.isnan(rows["max"])].tolist())
        self._by_value: dict[int, list[int]] = {}
        self._loose: list[int] = []

    def add(self, row: int) -> None:
        self._by_value.setdefault(self.values[row], []).append(row)

    def leave(self, row: int) -> None:
        self._loose.append(row)
        self.latest = row

    def equal(self, row: int) -> int | None:
        trace, same = self._trace, self._by_value.get(self.values[row])
        if not same or row not in self._blank:
            return same[-1] if same else None
        fitting = (earlier for earlier in same[: -MAX_CANDIDATES - 1 : -1] if self._may_be(row, earlier))
        found = next(fitting, None)
        if found is not None and trace.tracks_gradients and trace.needs_gradient(found) != trace.needs_gradient(row):
            found = next((earlier for earlier in fitting if not trace.needs_gradient(earlier)), found)
        # Two inputs of one call, such as two terms of a sum, are more likely two values than one.
        if found is not None and trace.parent.get(row - 1) == found and trace.group[row - 1] == trace.group[row]:
            found = next((other for other in fitting if self._is_loose(other)), found)
        # A value that was seen to be taken out is a worse guess than a later one that is still on its way.
        if found is not None and (root := trace.root_of[found]).absorbers and found not in root.ends:
            loose = self.loose_parent(row)
            return loose if loose is not None and loose > found else found
        return found

    def loose_parent(self, row: int) -> int | None:
        """The latest loose value that can have caused this one. Pure minus infinity comes only from its like."""
        flags = self._trace.flags
        while self._loose and not self._is_loose(self._loose[-1]):
            self._loose.pop()
        for loose in self._loose[: -MAX_CANDIDATES - 1 : -1]:
            if self._is_loose(loose) and not self._is_metric_beside(loose, row):
                return None if flags[row] == NEG_INF != flags[loose] else loose
        return None

    def stacked(self, row: int, latest: int) -> list[int]:
        """The loose single numbers that a vector may have been stacked from, given the latest; the earliest first."""
        trace, counts = self._trace, self._trace.rows["count"]
        if counts[latest] != 1 or len(trace.layout(row).shape) != 1:
            return [latest]
        phase = self._marks[latest] & (BACKWARD | DERIVATIVE)
        recent = self._loose[-int(counts[row]) :]
        alike = (at for at in recent if counts[at] == 1 and self._marks[at] & (BACKWARD | DERIVATIVE) == phase)
        return sorted({latest, *filter(self._is_loose, alike)})

    def _is_loose(self, row: int) -> bool:
        root = self._trace.root_of[row]
        return row in root.ends and root.live

    def _may_be(self, row: int, earlier: int) -> bool:
        trace, marks, earlier_marks = self._trace, self._marks[row], self._marks[earlier]
        if marks & (IS_PARAMETER | WRITTEN):
            return True
        if stored := marks & (HOLDS_WEIGHT | KEPT):
            return bool(earlier_marks & stored)
        if marks & BACKWARD and not earlier_marks & BACKWARD and trace.shows.backward_omits_saved:
            # A gradient is no value of the forward pass. What follows the backward pass may read one, as to log it.
            return not marks & DERIVATIVE and trace.layout(row).shape == trace.layout(earlier).shape
        return not trace.tracks_gradients or trace.needs_gradient(earlier) or not trace.needs_gradient(row)

    def _is_metric_beside(self, loose: int, row: int) -> bool:
        """A single number that needs no gradient spoils no tensor of the forward or backward pass unseen."""
        trace, counts = self._trace, self._trace.rows["count"]
        if not trace.tracks_gradients or counts[loose] != 1 or trace.needs_gradient(loose):
            return False
        in_a_pass = self._marks[row] & (BACKWARD | DERIVATIVE) != BACKWARD
        is_like_it = len(trace.layout(row).shape) < 2 and not (
            trace.needs_gradient(row) or self._marks[row] & DERIVATIVE
        )
        return in_a_pass and not self._marks[loose] & DERIVATIVE and not is_like_it
