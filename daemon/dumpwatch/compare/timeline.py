"""Finds which iterations of two runs belong together. A resumed job may count from 0 again."""

import numpy as np

from dumpwatch.compare import precision
from dumpwatch.compare.recording import Recording
from dumpwatch.compare.weights import rows_of, shown_in
from dumpwatch.table import Points

MAX_TRIED = 2000
"""Steps of one run that are tried as the beginning of the other."""
CLEARLY = 0.1
"""An offset must fit this much better than any other."""
SAME_WEIGHTS = 1e-6
OPENING = 8
"""Points of a curve that are looked for in the other."""


def offset(base: Recording, other: Recording, ranks: tuple[int, int]) -> int:
    """What to add to an iteration of the base run."""
    found = _by_weights(base, other, ranks)
    return _by_losses(base.curve(None), other.curve(None)) if found is None else found


def _by_weights(base: Recording, other: Recording, ranks: tuple[int, int]) -> int | None:
    ours, theirs = sorted(base.heads[ranks[0]]), sorted(other.heads[ranks[1]])
    a, b = _norms(base, ranks[0], ours[0]), _norms(other, ranks[1], theirs[0])
    if not len(a) or len(a) != len(b):
        return None
    fits = {theirs[0] - ours[0]: _apart(a, b)}
    for recording, rank, iterations, first, sign in ((base, ranks[0], ours, b, -1), (other, ranks[1], theirs, a, 1)):
        start, nearest = (theirs[0] if sign < 0 else ours[0]), np.inf
        # The same number is tried first, so that runs which count alike cost nothing.
        for iteration in sorted(iterations[1:], key=lambda each: each != start)[:MAX_TRIED]:
            if min(fits.values()) < SAME_WEIGHTS:
                break
            fits[sign * (iteration - start)] = apart = _apart(_norms(recording, rank, iteration), first)
            nearest = min(nearest, apart)
    ranked = sorted(fits, key=fits.__getitem__)
    best = ranked[0]
    if fits.get(0, np.inf) < SAME_WEIGHTS:
        return 0
    is_clear = fits[best] < SAME_WEIGHTS or (len(ranked) > 1 and fits[best] < CLEARLY * fits[ranked[1]])
    return best if is_clear else None


def _norms(recording: Recording, rank: int, iteration: int) -> precision.Numbers:
    """Of the weights with which the step began, in an order that does not depend on their names."""
    step = recording.step(rank, iteration)
    rows = rows_of(step.outline, shown_in(step))
    before = step.rows["l2"][rows.before[rows.before >= 0]]
    if 2 * len(before) <= len(rows.before) and iteration - 1 in recording.heads[rank]:
        step = recording.step(rank, iteration - 1)
        rows = rows_of(step.outline, shown_in(step))
        before = step.rows["l2"][rows.after[rows.after >= 0]]
    return np.sort(before)


def _apart(a: precision.Numbers, b: precision.Numbers) -> float:
    if len(a) != len(b) or not np.isfinite(total := a.sum() + b.sum()) or not total:
        return np.inf
    return float(np.abs(a - b).sum() / total)


def _by_losses(ours: Points, theirs: Points) -> int:
    """The batches give a curve its own pattern of ups and downs, which is looked for in the other."""
    ours, theirs = (each[np.isfinite(each["loss"])] for each in (ours, theirs))
    length = min(OPENING, len(ours), len(theirs))
    if length < 3:
        return 0
    fits: dict[int, float] = {}
    for within, sought, sign in ((ours, theirs, -1), (theirs, ours, 1)):
        windows = np.lib.stride_tricks.sliding_window_view(within["loss"], length)
        apart = np.abs(windows - sought["loss"][:length]).mean(axis=1)
        offsets = sign * (within["iteration"][: len(apart)] - sought["iteration"][0])
        chosen = [*apart.argsort()[:2], *np.flatnonzero(offsets == 0)]
        fits |= dict(zip(offsets[chosen].tolist(), apart[chosen].tolist(), strict=True))
    best, *others = sorted(fits, key=fits.__getitem__)
    jitter = np.abs(np.diff(theirs["loss"][:length])).mean()
    return best if fits[best] < CLEARLY * min([jitter, *(fits[each] for each in others)]) else 0
