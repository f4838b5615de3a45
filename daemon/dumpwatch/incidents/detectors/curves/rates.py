"""Whether the learning rate explains a rise of the loss."""

from itertools import pairwise
from typing import NamedTuple

from msgspec import Struct

JUMP = 2.0
AS_BEFORE = 1.1
"""A rate that is within this factor of its earlier peak has only returned there."""


class Jump(Struct, frozen=True):
    last_good: int
    iteration: int
    before: float
    after: float


class Rise(NamedTuple):
    is_restart: bool
    """The schedule has returned to a rate that the run has been through."""
    jump: Jump | None


def rise(iterations: list[int], rates: list[float], peak: float) -> Rise:
    """Of some recent points, given the highest rate before them. NaN is a rate that is not shown."""
    shown = [(iteration, rate) for iteration, rate in zip(iterations, rates, strict=True) if rate > 0]
    lowest, restart, growth = float("inf"), False, float("inf")
    for (earlier, before), (iteration, after) in pairwise(shown):
        peak, lowest = max(peak, before), min(lowest, before)
        if after > AS_BEFORE * peak:
            restart = False
            # A warm-up doubles the rate too, but by less each time.
            if after >= JUMP * before and (after / before > growth or after >= 4 * JUMP * before):
                return Rise(False, Jump(earlier, iteration, before, after))
        elif after >= JUMP * lowest and peak >= JUMP * lowest and after > before and before < peak:
            restart = True
        growth = after / before
    return Rise(restart, None)
