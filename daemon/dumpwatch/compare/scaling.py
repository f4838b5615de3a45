"""Takes a loss scale out of the other run's gradients, where the base run has none or another."""

import math

import numpy as np

from dumpwatch.compare import precision
from dumpwatch.compare.outline import BACKWARD, Outline
from dumpwatch.compare.precision import HALF, Numbers
from dumpwatch.compare.step import Step
from dumpwatch.compare.weights import WeightPairs

LEAST_SCALE = 8
"""Two runs that record different calls have different medians, even with one scale."""


def factors(base: Step, other: Step, weights: WeightPairs) -> Numbers:
    """For each row of the other step, and for the blank one after them."""
    found = np.ones(len(other.rows) + 1)
    if any(step.graph.is_scaled() or _has_half(step.outline) for step in (base, other)):
        sizes = [
            step.values.typical[:-1][(step.outline.phase == BACKWARD) & (step.outline.size > 1)]
            for step in (base, other)
        ]
        scale = _power_of_two(*(precision.median(each[each > 0]) for each in sizes))
        found[:-1][other.outline.phase == BACKWARD] = 1 if 1 / LEAST_SCALE < scale < LEAST_SCALE else scale
    ours, theirs = (each.gradient for each in weights.rows(base, other))
    shown = (ours >= 0) & (theirs >= 0)
    ours, theirs = ours[shown], theirs[shown]
    ratio = precision.median(base.values.typical[ours] / other.values.typical[theirs]) or 1.0
    if ((base.outline.phase[ours] == BACKWARD) != (other.outline.phase[theirs] == BACKWARD)).any():
        found[theirs] = ratio  # one run shows them before they are clipped, and the other after
    else:
        found[theirs] = _power_of_two(ratio, 1) if _may_be_scaled(base.outline) or _may_be_scaled(other.outline) else 1
    return found


def _power_of_two(ours: float, theirs: float) -> float:
    return 2.0 ** np.clip(round(math.log2(ours) - math.log2(theirs)), -64, 64) if ours and theirs else 1.0


def _has_half(outline: Outline) -> bool:
    return bool((outline.unit == HALF).any())


def _may_be_scaled(outline: Outline) -> bool:
    """Whether the weights' gradients may be those of a scaled loss."""
    landmarks = outline.landmarks
    is_unseen = landmarks.scale is None and _has_half(outline) and outline.graph.shows.calls_may_be_hidden
    return landmarks.scaled_gradients or is_unseen
