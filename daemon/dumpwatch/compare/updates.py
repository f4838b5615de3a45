"""Whether two runs moved their weights alike.

An update is far smaller than its weight, so the two movements are compared, and not the weights.
"""

from typing import NamedTuple

import numpy as np

from dumpwatch.compare import precision, rounding
from dumpwatch.compare.precision import MEAN, RMS, Numbers, Values

ROUNDINGS = 3
"""How often an optimizer may round a weight in one update."""
OTHER_NORM, OTHER_SPEED = 1.4, 3.0
"""A ratio of two movements that no noise explains: by the norms of the updates, and by the weights' statistics."""
SAMPLING = 0.05
"""The norm of an update is estimated from a sample of its elements, which two runs need not share."""


class Movement(NamedTuple):
    """Of each paired weight in one run."""

    start: Values
    end: Values
    change: Values


class Disagreement(NamedTuple):
    weight: int
    share: float
    tolerance: float
    """Both as a share of the movement."""
    weights: int
    """How many are beyond the tolerance."""
    ratio: float
    """The other run's movement over the base run's."""


def shares(ours: Movement, theirs: Movement) -> tuple[Numbers, Numbers]:
    """For each weight: how much of its movement the runs disagree on, or NaN; and the ratio of the two movements."""
    # Where each element moves by a random d, the extremes move by about d, and the other moments by d over this root.
    root = np.ones_like(ours.start.moments)
    root[:, [MEAN, RMS]] = np.sqrt(ours.start.sizes)[:, None]
    a, b = ((each.end.moments - each.start.moments) * root for each in (ours, theirs))
    unit = np.maximum(ours.end.unit, theirs.end.unit)
    sizes = np.stack([ours.end.peak, ours.end.peak, ours.end.typical, ours.end.typical], axis=1)
    measuring = ours.start.slack + ours.end.slack + theirs.start.slack + theirs.end.slack
    excess = np.fmax.reduce(np.abs(a - b) - (ROUNDINGS * unit[:, None] * sizes + measuring) * root, axis=1)
    steps = ours.change.moments[:, RMS], theirs.change.moments[:, RMS]
    moved = [np.fmax(np.fmax.reduce(np.abs(each), axis=1), step) for each, step in zip((a, b), steps, strict=True)]
    larger = np.fmax(*moved)
    by_moments = excess.clip(0) / np.fmax(larger, precision.median(larger) / 2)
    by_norm = (np.abs(steps[0] - steps[1]) - ROUNDINGS * unit * ours.end.typical) / np.fmax(*steps) - SAMPLING
    spoilt = (ours.end.signs != theirs.end.signs) & ours.end.known & theirs.end.known
    ratios = np.where(np.isnan(steps[0] + steps[1]), moved[1] / moved[0], steps[1] / steps[0])
    return np.where(spoilt, np.inf, np.fmax(by_moments, by_norm.clip(0))), ratios


def disagreement(
    ours: Movement, theirs: Movement, tolerance: float, is_exact: bool, own_noise: Numbers
) -> Disagreement | None:
    """`own_noise` is the gap of each weight's gradient, and NaN where it may be all rounding."""
    share, ratios = shares(ours, theirs)
    shown = ~np.isnan(share)
    if not shown.any():
        return None
    lone = rounding.LONE_UPDATE * np.maximum(tolerance, rounding.UPDATE_SPREAD * np.sqrt(own_noise))
    # Noise gives a weight another direction, but about the same speed.
    limit = np.where(np.isnan(ours.change.typical + theirs.change.typical), OTHER_SPEED, OTHER_NORM)
    other_speed = (share > 1 - 1 / OTHER_NORM) & (np.fmax(ratios, 1 / ratios) > limit + rounding.DRIFT * own_noise)
    beyond = share > tolerance
    if not (is_exact or 2 * beyond.sum() > shown.sum()):
        beyond = (share > lone) | other_speed | np.isinf(share)
    if not beyond.any():
        return None
    first = int(beyond.argmax())
    return Disagreement(first, float(share[first]), tolerance, int(beyond.sum()), precision.median(ratios[beyond]))
