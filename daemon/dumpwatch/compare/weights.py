"""Pairs the weights of two runs, and finds each one's rows in a step."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from dumpwatch.compare import assignment, names
from dumpwatch.compare.outline import STORED, UPDATE, Outline, Places
from dumpwatch.compare.precision import Values
from dumpwatch.compare.step import Step
from dumpwatch.graph import Weight
from dumpwatch.table import Interned


class WeightRows(NamedTuple):
    """For some weights: their rows in one step."""

    value: Places
    before: Places
    after: Places
    written: Places
    """The result of the optimizer's last call."""
    gradient: Places
    change: Places

    def nearest_to_start(self, step: Step) -> Values:
        return step.values.at(np.where(self.before >= 0, self.before, self.after))


def rows_of(outline: Outline, weights: list[Weight]) -> WeightRows:
    def places(tensor_of: Callable[[Weight], int | None]) -> Places:
        return np.array([outline.place(tensor_of(each)) for each in weights], np.intp)

    value, update = places(lambda each: each.value), places(lambda each: each.update)
    before, after = places(lambda each: each.before), value
    if outline.graph.shows.weights_before_update:
        before, after = value, np.full(len(value), -1)
    written = np.where(
        (update >= 0) & outline.output[update] & (outline.size[update] == outline.size[value]), update, -1
    )
    gradient = places(lambda each: each.gradient)
    if outline.graph.shows.roles_are_inferred:  # any single number that an optimizer reads may pass for a gradient
        gradient[(outline.size[gradient] == 1) & (outline.phase[gradient] == UPDATE)] = -1
    return WeightRows(value, before, after, written, gradient, places(lambda each: each.change))


def shown_in(step: Step) -> list[Weight]:
    return [each for each in step.outline.landmarks.weights if step.outline.place(each.value) >= 0]


def name_of(step: Step, weight: Weight) -> str | None:
    stands_alone = step.graph.shows.has_edges and step.outline.phase[step.outline.place(weight.value)] == STORED
    return step.graph.full_name(weight.value) or (
        step.reader.catalog.tensors[weight.value].node if stands_alone else None
    )


class WeightPairs:
    """Of one rank. The lists `base` and `other` line up."""

    def __init__(self, base: Step, other: Step, may_be_sharded: bool) -> None:
        own = shown_in(base), shown_in(other)
        pairs = _pairs(base, other, *own, may_be_sharded)
        self.base, self.other = ([weights[pair[side]] for pair in pairs] for side, weights in enumerate(own))
        shapes = (base.outline.layouts[base.outline.place(each.value)].shape for each in self.base)
        self.is_matrix = np.array([len(shape) > 1 for shape in shapes], bool)
        self.share = len(pairs) / max(*map(len, own), 1)
        """Of the weights of the run that has more."""
        self.share_of_fewer = len(pairs) / max(min(map(len, own)), 1)
        self.modules = {
            ours.rpartition(".")[0]: theirs.rpartition(".")[0]
            for a, b in zip(self.base, self.other, strict=True)
            if (ours := name_of(base, a)) and (theirs := name_of(other, b))
        }
        """The other run's name for each module that has a weight."""
        self._rows: dict[Outline, WeightRows] = {}

    def __len__(self) -> int:
        return len(self.base)

    def rows(self, base: Step, other: Step) -> tuple[WeightRows, WeightRows]:
        sides = (base.outline, self.base), (other.outline, self.other)
        self._rows = {outline: self._rows.get(outline) or rows_of(outline, weights) for outline, weights in sides}
        return self._rows[base.outline], self._rows[other.outline]


def _pairs(base: Step, other: Step, ours: list[Weight], theirs: list[Weight], sharded: bool) -> list[tuple[int, int]]:
    """By name if the runs have the same names, and else by size and value."""
    numbers: Interned[object] = Interned()
    sides, sizes = [], []
    for step, weights in ((base, ours), (other, theirs)):
        rows = rows_of(step.outline, weights)
        spelt = [names.unwrapped(name) if (name := name_of(step, each)) else object() for each in weights]
        traits = assignment.traits_of(rows.nearest_to_start(step))[:, None]
        sides.append(assignment.Candidates(traits, np.array(numbers.ids(spelt), np.intp)))
        sizes.append(step.outline.size[rows.value].tolist())
    a, b = (side.names.tolist() for side in sides)
    pairs: dict[int, int] = {}
    if sorted(a) != sorted(b):
        for group in assignment.groups(enumerate(sizes[0]), enumerate(sizes[1])):
            pairs.update(assignment.assign(group[0], group[1], sides[0], sides[1]))
    taken = set(pairs.values())
    left = ((at, name) for at, name in enumerate(a) if at not in pairs)
    right = ((at, name) for at, name in enumerate(b) if at not in taken)
    for group in list(assignment.groups(left, right)):
        pairs.update((x, y) for x, y in zip(*group, strict=False) if not sharded or sizes[0][x] == sizes[1][y])
    return sorted(pairs.items())
