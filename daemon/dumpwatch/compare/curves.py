"""Where two curves part beyond their noise.

Rounding makes two runs drift apart slowly, and to neither side. A real difference shows as a leap of the distance
between the curves, or as one curve that stays above the other.
"""

from typing import Literal, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from dumpwatch.compare.outline import Mask
from dumpwatch.compare.precision import Numbers
from dumpwatch.compare.recording import shows
from dumpwatch.table import Points

MIN_POINTS = 3
WINDOW = 16
LEAP = 12.0
"""Times the largest distance in the window before."""
GROSS, GROSS_LEAP = 0.25, 4.0
"""For a distance of this share of the loss, it is enough to be so many times the largest of four windows."""
LEAST_LEAP = {"loss": 0.01, "gradient_norm": 0.25}
"""What the first use of a short type may do, as a share of the curve's level."""
AFTER_EQUAL = 1e-3
"""The same, for curves that were equal in every digit for a whole window."""
BIAS, LEAST_BIAS = 2.0, {"loss": 0.05, "gradient_norm": 0.5}
"""A lasting distance must be so many times the curves' jitter, and this share of their level."""
EARLY = 0.2
"""That share is so much smaller in the first window, where rounding has had no time to grow."""
SURE = 8.0
"""With equal batches the jitter cancels, and it is enough to be so many times that of the distance."""
SMALL = 0.05
"""A curve's level counts as no less than this share of where it began."""
SAME_RATE = 2e-3
"""Logs round it."""


class Pair(NamedTuple):
    """The points that both runs have of one curve. Iterations are the base run's."""

    curve: str
    iterations: np.typing.NDArray[np.int64]
    ours: Numbers
    theirs: Numbers

    def at(self, chosen: Mask | slice) -> "Pair":
        return Pair(self.curve, self.iterations[chosen], self.ours[chosen], self.theirs[chosen])


class Parting(NamedTuple):
    kind: Literal["finite", "rate", "leap", "bias"]
    pair: Pair
    at: int
    """A place in the pair."""

    @property
    def iteration(self) -> int:
        return int(self.pair.iterations[self.at])


def pair_of(ours: Points, theirs: Points, curve: str, offset: int) -> Pair:
    ours, theirs = ours[shows(ours, curve)], theirs[shows(theirs, curve)]
    iterations, a, b = np.intersect1d(ours["iteration"], theirs["iteration"] - offset, return_indices=True)
    return Pair(curve, iterations, ours[curve][a], theirs[curve][b])


def parting(loss: Pair, norm: Pair, rate: Pair, drifted: bool) -> Parting | None:
    """`drifted` says that tensors have shown rounding to grow until it could hide anything."""
    found = [_not_finite(loss)]
    for whole in (loss, norm):
        pair = whole.at(np.isfinite(whole.ours) & np.isfinite(whole.theirs))
        if len(pair.ours) >= MIN_POINTS:
            # A single hard batch makes the gradient norm of a healthy run leap.
            may_leap = drifted or (whole is norm and have_other_batches(pair))
            found += [None if may_leap else _leap(pair), _bias(pair)]
    first = min(filter(None, found), key=lambda each: each.iteration, default=None)
    other_rate = _other_rate(rate, loss, first is not None)
    return other_rate if other_rate and not (first and first.iteration < other_rate.iteration) else first


def levels(pair: Pair) -> Numbers:
    """The size of the values around each point, so that one near zero makes no distance look large."""
    sizes = np.maximum(np.abs(pair.ours), np.abs(pair.theirs))
    return np.asarray(np.maximum(_trailing(sizes).mean(axis=1), sizes).clip(SMALL * sizes[:WINDOW].mean() + 1e-300))


def distances(pair: Pair) -> Numbers:
    return np.abs(pair.theirs - pair.ours) / levels(pair)


def is_too_short(pair: Pair) -> bool:
    """A few points cannot tell noise from a difference, unless they are close."""
    pair = pair.at(np.isfinite(pair.ours) & np.isfinite(pair.theirs))
    return len(pair.ours) < MIN_POINTS or (len(pair.ours) < WINDOW and distances(pair).max() > LEAST_BIAS[pair.curve])


def have_other_batches(pair: Pair) -> bool:
    """With the same batches, the ups and downs of one curve are those of the other."""
    opening = pair.at(slice(2 * WINDOW))
    if len(opening.ours) < WINDOW:
        return False
    own = (_jitter(opening.ours) + _jitter(opening.theirs)) / 2
    return bool(_jitter(opening.theirs - opening.ours) > 0.7 * own > 0)


def _not_finite(pair: Pair) -> Parting | None:
    differs = np.isfinite(pair.ours) != np.isfinite(pair.theirs)
    return Parting("finite", pair, int(differs.argmax())) if differs.any() else None


def _other_rate(rate: Pair, loss: Pair, parted: bool) -> Parting | None:
    def differ(a: Numbers, b: Numbers) -> Mask:
        return np.asarray(np.abs(a - b) > SAME_RATE * np.maximum(np.abs(a), np.abs(b)))

    if not (differs := differ(rate.ours, rate.theirs)).any():
        return None
    # One job may log the rate that it has just used, and the other the next.
    shifts = (rate.ours[1:], rate.theirs[:-1]), (rate.ours[:-1], rate.theirs[1:])
    is_shifted = len(differs) > 2 and not all(differ(*each).any() for each in shifts)
    return None if is_shifted and not parted else Parting("rate", rate, int(differs.argmax()))


def _leap(pair: Pair) -> Parting | None:
    apart = distances(pair)
    before = np.append(np.inf, _trailing(apart).max(axis=1)[:-1])
    were_equal = (np.append(1, np.maximum.accumulate(apart)[:-1]) == 0) & (np.arange(len(apart)) >= WINDOW)
    least = np.where(were_equal, AFTER_EQUAL, LEAST_LEAP[pair.curve])
    # The first few distances say little of the later ones.
    leaps = apart > np.maximum(LEAP * before * (1 + 4 / np.arange(1, len(apart) + 1)), least)
    if pair.curve == "loss":
        longer = np.append(np.inf, _trailing(apart, 4 * WINDOW).max(axis=1)[:-1])
        leaps |= (apart > np.maximum(GROSS_LEAP * longer, GROSS)) & (np.arange(len(apart)) >= WINDOW // 2)
    return Parting("leap", pair, _onset(apart, int(leaps.argmax()))) if leaps.any() else None


def _bias(pair: Pair) -> Parting | None:
    length, level = min(WINDOW, len(pair.ours)), levels(pair)
    apart = sliding_window_view(pair.theirs - pair.ours, length)
    middle, level = np.median(apart, axis=1), level[length - 1 :]
    own = np.maximum(*(_jitter(sliding_window_view(each, length)) for each in (pair.ours, pair.theirs)))
    noise = np.minimum(BIAS * own, SURE * _jitter(apart))
    least = LEAST_BIAS[pair.curve] * level * np.where(np.arange(len(middle)), 1, EARLY)
    beyond = (np.abs(middle) > np.maximum(noise, least)) & (apart * middle[:, None] > 0).all(axis=1)
    # Runs that drift apart by rounding come together again, as one has a spike and then the other.
    lasts = np.array([False]) if not beyond.any() else beyond & _keeps_side(pair, np.sign(middle))
    if not lasts.any():
        return None
    first = int(lasts.argmax())
    shares = (pair.theirs - pair.ours) / middle[first]
    sides = np.flatnonzero(shares[: first + int((shares[first:] >= 1).argmax())] <= 0.1)
    return Parting("bias", pair, int(sides[-1]) + 1 if len(sides) else 0)


def _keeps_side(pair: Pair, sides: Numbers) -> Mask:
    """For each window: whether four in five of the points from there on, of the next eight windows, lie on its side."""
    total, starts = np.append(0, np.cumsum(np.sign(pair.theirs - pair.ours))), np.arange(len(sides))
    ends = np.minimum(starts + 8 * WINDOW, len(pair.ours))
    return np.asarray((total[ends] - total[starts]) * sides >= 0.6 * (ends - starts))


def _onset(apart: Numbers, at: int) -> int:
    """Where curves were equal until shortly before, that is where they parted."""
    equal = np.flatnonzero(np.maximum.accumulate(apart[: at + 1]) == 0)
    return int(equal[-1]) + 1 if len(equal) > 1 and at - equal[-1] <= WINDOW else at


def _trailing(values: Numbers, length: int = WINDOW) -> Numbers:
    return sliding_window_view(np.pad(values, (length - 1, 0), mode="edge"), length)


def _jitter(values: Numbers) -> Numbers:
    return np.asarray(np.median(np.abs(np.diff(values, axis=-1)), axis=-1))
