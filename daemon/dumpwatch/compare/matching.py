"""Pairs the rows of two steps, with no help from the user.

Calls are paired first, among those of one kind and size, since counters and numbers shift whenever a call is added.
What is left is paired by the module that returned it, and then by its values alone.
"""

from collections.abc import Hashable, Iterator

import numpy as np
from numpy.typing import NDArray

from dumpwatch import roles
from dumpwatch.compare import assignment, names, wording
from dumpwatch.compare.assignment import Candidates
from dumpwatch.compare.outline import FORWARD, STORED, Mask, Outline, Places, occurrences
from dumpwatch.compare.precision import Values
from dumpwatch.compare.step import Step
from dumpwatch.compare.weights import WeightPairs
from dumpwatch.graph import operators
from dumpwatch.table import Interned


class Matching:
    """Holds for all pairs of steps with the same two outlines."""

    def __init__(self, base: Step, other: Step, other_values: Values, weights: WeightPairs) -> None:
        """`other_values` are without a loss scale that the base run lacks."""
        self.base, self.other = a, b = base.outline, other.outline
        self.portions = portion(a), portion(b)
        self.divided = divided = is_divided(a, b)
        self.partners: Places = np.full(len(a.ids), -1)
        """For each row of the base step."""
        self.kin: Mask = np.zeros(len(a.ids), bool)
        """Whether its call and its partner's are of one kind."""
        ours, theirs = weights.rows(base, other)
        self._add(ours.before, theirs.before)
        self._add(ours.after, theirs.after)
        self._add(ours.gradient, theirs.gradient)
        self._values = base.values, other_values
        if not divided:
            self._pair_calls()
            self._pair_modules(weights.modules)
            self._pair_by_values()
            self._pair_resized()
        self.anchors = self._anchors()
        """The pairs that must agree however the two runs are written: the results of layers and modules."""
        shapes = zip(a.layouts, self.partners.tolist(), strict=True)
        self.same_shape: Mask = np.array([own.shape == b.layouts[row].shape for own, row in shapes], bool)
        nodes = zip(a.tensors, self.partners.tolist(), strict=True)
        self.same_node: Mask = np.array([own.node == b.tensors[row].node for own, row in nodes], bool)

    @property
    def is_one_sided(self) -> bool:
        """Whether only one of the steps shows its operators."""
        return self.base.shows_operators != self.other.shows_operators

    def unmatched(self) -> tuple[Mask, Mask]:
        """The rows that have no partner, though the other step could have shown one."""
        ours, theirs = self.free()
        for own, outline in ((ours, self.base), (theirs, self.other)):
            own &= ~(outline.of_operator & self.is_one_sided)
            own &= ~((outline.phase == STORED) & outline.graph.shows.traces_some_steps)  # it takes them in turns
        return ours, theirs

    @property
    def is_partial(self) -> bool:
        """Whether one run records far fewer layers than the other, as a dump with a filter does."""
        counts = [len(np.unique(each.call[each.of_layer & each.operator])) for each in (self.base, self.other)]
        return 2 * min(counts) < max(counts) and not (self.base.modules and self.other.modules)

    def portion_shapes(self) -> tuple[str, str]:
        return wording.shape(self.base.layouts[self.portions[0]]), wording.shape(self.other.layouts[self.portions[1]])

    def _add(self, ours: Places, theirs: Places, kin: bool = True) -> None:
        free = (ours >= 0) & (theirs >= 0) & (self.partners[ours] < 0) & ~np.isin(theirs, self.partners)
        self.partners[ours[free]], self.kin[ours[free]] = theirs[free], kin

    def free(self) -> tuple[Mask, Mask]:
        """The rows of each step that have no partner."""
        taken = np.zeros(len(self.other.ids), bool)
        taken[self.partners[self.partners >= 0]] = True
        return self.base.counts & (self.partners < 0), self.other.counts & ~taken

    def _pair_calls(self) -> None:
        numbers: Interned[str] = Interned()
        outlines = self.base, self.other
        a, b = (_calls(each, values, numbers) for each, values in zip(outlines, self._values, strict=True))
        by_weights = [each._replace(traits=each.traits[:, :1]) for each in (a, b)]
        pairs: list[tuple[int, int]] = []
        others = []
        for ours, theirs in assignment.groups(*map(_kinds, outlines)):
            if len(ours) == len(theirs) == 1:
                pairs.append((ours[0], theirs[0]))
            elif np.array_equal(a.names[ours], b.names[theirs]):
                # Only their weights can show that calls with equal names are not the same. Activations that differ
                # may well be like those of another layer.
                is_plain = not (assignment.distances(a.traits[ours, 0], b.traits[theirs, 0]) > assignment.NEAREST).any()
                pairs += (
                    zip(ours, theirs, strict=True)
                    if is_plain
                    else assignment.assign(ours, theirs, by_weights[0], by_weights[1])
                )
            elif (
                not np.isnan(a.traits[ours, 0]).all() and self.base.traits[self.base.starts[ours[0]]] & operators.MIXES
            ):
                pairs += assignment.assign(ours, theirs, a, b)
            else:
                others.append((ours, theirs))
        layers = [pair for pair in pairs if not np.isnan(a.traits[pair[0], 0]).all()]
        a, b = (
            each._replace(sections=_sections(len(each.names), [pair[side] for pair in layers]))
            for side, each in enumerate((a, b))
        )
        self._pair_rows_of(pairs + [pair for ours, theirs in others for pair in assignment.assign(ours, theirs, a, b)])

    def _pair_rows_of(self, pairs: list[tuple[int, int]]) -> None:
        """Within two calls, rows go together by their direction and size, and then by their direction alone."""
        numbers = [np.full(len(each.starts), -1) for each in (self.base, self.other)]
        for side, own in enumerate(numbers):
            own[[pair[side] for pair in pairs]] = range(len(pairs))
        sizes = np.unique(np.concatenate([self.base.size, self.other.size]))
        for by_size in (True, False):
            places, keys = [], []
            for outline, own, free in zip((self.base, self.other), numbers, self.free(), strict=True):
                rows = np.flatnonzero(free & (own[outline.call] >= 0) & (by_size | (outline.phase == FORWARD)))
                key = (own[outline.call[rows]] * 2 + outline.output[rows]) * 2 + outline.real[rows]
                key = key * len(sizes) + sizes.searchsorted(outline.size[rows]) * by_size
                places.append(rows)
                keys.append(key << 20 | occurrences(key))
            _, ours, theirs = np.intersect1d(*keys, return_indices=True)
            self._add(places[0][ours], places[1][theirs])

    def _pair_by_values(self) -> None:
        """Results of different operators that are equal show where two ways of computing meet again."""
        sides, members = [], []
        for side, (outline, free) in enumerate(zip((self.base, self.other), self.free(), strict=True)):
            rows = np.flatnonzero(free & outline.output & outline.real & (outline.phase != STORED))
            members.append([(row, (outline.phase[row], outline.size[row])) for row in rows.tolist()])
            sides.append(Candidates(assignment.traits_of(self._values[side])[:, None], np.full(len(free), side)))
        pairs = [
            pair
            for ours, theirs in assignment.groups(*members)
            for pair in assignment.assign(ours, theirs, sides[0], sides[1], by_values_alone=True)
        ]
        paired = np.array(pairs, np.intp).reshape(-1, 2)
        self._add(paired[:, 0], paired[:, 1], kin=False)

    def _pair_modules(self, renamed: dict[str, str]) -> None:
        def paths(outline: Outline, renamed: dict[str, str]) -> list[tuple[int, Hashable]]:
            own = outline.modules.items()
            return [
                (row, (names.unwrapped(renamed.get(path, path)), _is_traced(outline, row)))
                for row, paths in own
                for path in paths
            ]

        for ours, theirs in assignment.groups(paths(self.base, renamed), paths(self.other, {})):
            if len(ours) == len(theirs):
                self._add(np.array(ours), np.array(theirs))
                self.kin[ours] |= self.partners[ours] == theirs
        # Where a module is one operator in one run and several in the other, its input shows whether it is to blame.
        results = [row for row in self.base.modules if self.kin[row] and self.partners[row] in self.other.modules]
        inputs = [(self.base.module_input(row), self.other.module_input(int(self.partners[row]))) for row in results]
        for own, partner in dict(inputs).items():
            if self.partners[own] < 0 and self.base.size[own] == self.other.size[partner]:
                self._add(np.array([own]), np.array([partner]), kin=False)

    def _pair_resized(self) -> None:
        """Layers whose results have another size, if each run has as many of their kind left over."""
        members = []
        for outline, free in zip((self.base, self.other), self.free(), strict=True):
            calls = outline.call[free & outline.of_layer].tolist()
            members.append([(call, outline.families[call]) for call in calls])
        groups = (group for group in assignment.groups(*members) if len(group[0]) == len(group[1]))
        self._pair_rows_of([pair for ours, theirs in groups for pair in zip(ours, theirs, strict=True)])

    def _anchors(self) -> Mask:
        a, b, theirs = self.base, self.other, self.partners
        layers = a.of_layer & b.of_layer[theirs] & (a.weighted == b.weighted[theirs])
        modules = a.of_module & b.of_module[theirs]
        sampled = ~a.operator & a.output & (a.phase == FORWARD) & ~a.has(roles.IS_LOSS)
        statistics = a.has(roles.HOLDS_STATISTICS) & b.has(roles.HOLDS_STATISTICS)[theirs]
        return np.asarray(self.kin & a.real & (layers | modules | sampled | statistics))


def _is_traced(outline: Outline, row: int) -> bool:
    return bool(outline.operator[row])


def is_divided(base: Outline, other: Outline) -> bool:
    """Whether the runs take the batch in portions of different sizes, so that no activation has a counterpart."""
    rows = portion(base), portion(other)
    if min(rows) < 0 or base.output[rows[0]] != other.output[rows[1]] or base.size[rows[0]] == other.size[rows[1]]:
        return False
    ours, theirs = (each.size[each.of_layer | each.of_module].max(initial=0) for each in (base, other))
    return bool(ours != theirs)


def portion(outline: Outline) -> int:
    """The row of what the first layer takes, or else gives. Tables of positions are passed over."""
    layers = np.flatnonzero(outline.of_layer | outline.of_module).tolist()
    rows = (next((row for row in outline.inputs_of(layer) if not outline.holds_weight[row]), layer) for layer in layers)
    candidates = rows if layers else np.flatnonzero(outline.batch).tolist()
    batched = (row for row in candidates if len(shape := outline.layouts[row].shape) > 1 and shape[0] > 1)
    return next(batched, layers[0] if layers else -1)


def _kinds(outline: Outline) -> Iterator[tuple[int, Hashable]]:
    """Each call that may be paired, with its pass, its kind and the size of its largest result."""
    sizes = np.full(len(outline.starts), -2)
    shown = outline.counts & (outline.output | ~outline.in_call_with(outline.output))
    np.maximum.at(sizes, outline.call[shown], outline.size[shown])
    starts = outline.starts
    phases = np.where(outline.in_call_with(outline.phase == FORWARD), FORWARD, outline.phase)[starts]
    keys = zip(
        phases.tolist(),
        (outline.container + 2 * outline.operator)[starts].tolist(),
        outline.families,
        sizes.tolist(),
        strict=True,
    )
    return ((call, key) for call, key in enumerate(keys) if key[-1] > -2)


def _calls(outline: Outline, values: Values, numbers: Interned[str]) -> Candidates:
    """Sums over a call's weights, inputs and results, which do not depend on the order of the arguments."""
    traits, calls = assignment.traits_of(values)[:-1], len(outline.starts)
    sums: NDArray[np.float64] = np.full((calls, 3, traits.shape[1]), np.nan)
    for aspect, chosen in enumerate(
        (outline.holds_weight & ~outline.output, ~outline.holds_weight & ~outline.output, outline.output)
    ):
        for column in range(traits.shape[1]):
            known = chosen & outline.counts & ~np.isnan(traits[:, column])
            present = np.bincount(outline.call[known], minlength=calls) > 0
            sums[present, aspect, column] = np.bincount(outline.call[known], traits[known, column], calls)[present]
    nodes = [names.unwrapped(outline.tensors[row].node) for row in outline.starts.tolist()]
    return Candidates(sums, np.array(numbers.ids(nodes), np.intp))


def _sections(calls: int, layers: list[int]) -> Places:
    """For each call: the place in `layers` of the last one before it."""
    numbers, latest = np.full(calls, -1), np.zeros(calls, np.intp)
    numbers[layers], latest[layers] = range(len(layers)), layers
    return np.asarray(numbers[np.maximum.accumulate(latest)])
