"""Pairs the members of two lists by the likeness of their values, their names and their order."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dumpwatch.compare.outline import Places
from dumpwatch.compare.precision import HIGH, LOW, Numbers, Values

ALIKE = 0.03
"""Two values that are as near as this are evidence that their calls are one."""
NEAREST, FARTHEST = 1e-5, 0.3
"""Beyond these, a distance says nothing more."""
NAME, ORDER, SECTION = 1.0, 0.5, 3.0
"""What an equal name, an equal place and an equal section are worth, in powers of ten of distance."""
MAX_GROUP = 1024
"""A longer list is paired piece by piece."""


class Candidates(NamedTuple):
    traits: Numbers
    """By candidate, by aspect (such as inputs and results), a few positive numbers."""
    names: Places
    """Equal numbers for equal names."""
    sections: Places | None = None
    """Equal numbers for candidates that follow the same layer."""


def traits_of(values: Values) -> Numbers:
    """Numbers that survive rounding and any change of order."""
    return np.stack([values.peak, values.moments[:, HIGH] - values.moments[:, LOW], values.moments[:, -1]], axis=1)


def distances(a: Numbers, b: Numbers) -> Numbers:
    """Along the last axis. It is NaN if no number is known to both."""
    return np.asarray(np.fmax.reduce(np.abs(a - b) / (a + b + 1e-300), axis=-1))


def groups(ours: Iterable[tuple[int, Hashable]], theirs: Iterable[tuple[int, Hashable]]) -> Iterator[list[list[int]]]:
    """For each key that both sides have: the members of each."""
    found: dict[Hashable, list[list[int]]] = {}
    for side, members in enumerate((ours, theirs)):
        for member, key in members:
            found.setdefault(key, [[], []])[side].append(member)
    return (group for group in found.values() if all(group))


def assign(
    ours: Sequence[int], theirs: Sequence[int], a: Candidates, b: Candidates, by_values_alone: bool = False
) -> Iterator[tuple[int, int]]:
    """A pair needs evidence: values that are alike, an equal name, or that each side has as many members."""
    pieces = -(-max(len(ours), len(theirs)) // MAX_GROUP)
    for left, right in zip(np.array_split(ours, pieces), np.array_split(theirs, pieces), strict=True):
        apart = distances(a.traits[left][:, None], b.traits[right][None])
        named = a.names[left][:, None] == b.names[right][None]
        shift = np.abs(np.arange(len(left))[:, None] - np.arange(len(right))[None])
        cost = np.log10(np.fmin(apart, FARTHEST).clip(NEAREST)).sum(axis=2) - NAME * named - ORDER / (1 + shift)
        if a.sections is not None and b.sections is not None:
            cost -= SECTION * (a.sections[left][:, None] == b.sections[right][None])
        if by_values_alone:
            cost[~(apart[:, :, -1] < ALIKE)] = np.inf
        elif len(ours) != len(theirs):
            cost[~(named | (apart < ALIKE).any(axis=2))] = np.inf
        while cost.size and np.isfinite(cost).any():
            rows, best = np.arange(len(left)), cost.argmin(axis=1)
            mutual = (cost.argmin(axis=0)[best] == rows) & np.isfinite(cost[rows, best])
            yield from zip(left[mutual].tolist(), right[best[mutual]].tolist(), strict=True)
            free = np.delete(np.arange(len(right)), best[mutual])
            left, right, cost = left[~mutual], right[free], cost[~mutual][:, free]
