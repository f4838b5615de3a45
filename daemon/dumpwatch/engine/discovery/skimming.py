"""Which steps of a long run of single numbers the judge must see one by one.

A step costs Python, and a log may hold a million. Most are like the one before: the same tensors are finite, and the
same watchpoints hit. Such steps are *skimmed*. Their rows are checked and kept, and the curves get all their points,
but they travel in bulk with the next step that is shown.
"""

from collections.abc import Callable, Mapping

import numpy as np
from numpy.typing import NDArray

from dumpwatch.sources.records import Stretch
from dumpwatch.table import NON_FINITE

HitsIn = Callable[[int, Stretch], Mapping[str, NDArray[np.intp]]]
"""Given a rank's stretch: each watchpoint's hits, as places among the rows."""

AFTER_A_CHANGE = 24
"""So many of a tensor's values are shown once it has changed. No rule for NaN or for hits counts further."""
LATEST = 48
"""So many steps are shown at the end of a stream, for the page."""


class Skimmer:
    """For one stream. A new one knows nothing, and so shows more at first."""

    def __init__(self) -> None:
        self._launch = ""
        self._latest: dict[int, tuple[int, int]] = {}
        """By tensor: its state, and for how many values it has had it."""

    def shown(self, stretch: Stretch, hits: Mapping[str, NDArray[np.intp]]) -> NDArray[np.bool_]:
        """Marks the rows of the steps to show."""
        rows, iterations = stretch.rows, stretch.iterations
        if stretch.launch != self._launch:
            self._launch, self._latest = stretch.launch, {}
        states = (rows["flags"] & NON_FINITE).astype(np.int64)
        for watchpoint, places in hits.items():
            states[places] ^= hash(watchpoint)
        order = rows["tensor"].argsort(kind="stable")
        steps = np.concatenate([[0], np.cumsum(iterations[1:] != iterations[:-1])])
        wanted = np.zeros(steps[-1] + 1, bool)
        wanted[steps[order[self._near_a_change(rows["tensor"][order], states[order])]]] = True
        wanted[0] = True
        wanted[-1 if stretch.left else -LATEST :] = True
        return wanted.take(steps)

    def _near_a_change(self, tensors: NDArray[np.int32], states: NDArray[np.int64]) -> NDArray[np.bool_]:
        """For values in order of tensor and then of time. Each tensor's last counts too, as a change may follow."""
        others = np.flatnonzero(tensors[1:] != tensors[:-1])
        firsts, lasts = np.append(0, others + 1), np.append(others, len(tensors) - 1)
        changes = np.concatenate([[True], states[1:] != states[:-1], [True]])
        changes[firsts] = True
        runs, starts = np.cumsum(changes[:-1]) - 1, np.flatnonzero(changes[:-1])
        for first in firsts.tolist():
            state, age = self._latest.get(tensors.item(first), (None, 0))
            starts[runs[first]] -= age if state == states[first] else 0
        ages = np.arange(1, len(tensors) + 1) - starts[runs]
        self._latest |= {tensors.item(last): (states.item(last), ages.item(last)) for last in lasts.tolist()}
        near: NDArray[np.bool_] = (ages <= AFTER_A_CHANGE) | changes[1:]
        return near
