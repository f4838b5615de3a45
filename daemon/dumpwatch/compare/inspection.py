"""Two steps side by side: how far each pair of tensors is apart, and how far rounding could have taken it."""

import copy
import math
from functools import cached_property

import numpy as np

from dumpwatch import roles
from dumpwatch.compare import precision, rounding, scaling
from dumpwatch.compare.matching import Matching
from dumpwatch.compare.outline import BACKWARD, FORWARD, UPDATE, Mask, Places
from dumpwatch.compare.precision import HALF, RMS, Numbers, Values
from dumpwatch.compare.rounding import Carried
from dumpwatch.compare.step import Step
from dumpwatch.compare.weights import WeightPairs
from dumpwatch.graph.calls import signatures
from dumpwatch.runs import elements

REORDERED, UNLIKE = 0.2, 1e4
"""Elements that are this far apart, or this many times as far as their statistics, may only be in another order."""
SMALL_GRADIENT = 0.3
"""A gradient that should be zero is all rounding, so none counts as smaller than this share of the median one."""
SMALL_STATISTIC = 0.05
"""The same for running statistics, whose mean may be zero."""
STORED_UNITS = 1.5
"""A value that was only stored in another type is within so many units of it."""


class Inspection:
    """Arrays line up with the rows of the base step. A row without a partner has a gap of 0."""

    def __init__(
        self, base: Step, other: Step, matching: Matching, weights: WeightPairs, carried: Carried, workers: int
    ) -> None:
        self.base, self.other, self.matching = base, other, matching
        self.partners = partners = matching.partners
        self.weights, self.other_weights = weights.rows(base, other)
        self._carried, self._workers = copy.copy(carried), workers
        outline = base.outline
        self.unit = max(outline.coarsest, other.outline.coarsest)
        self.factors = scaling.factors(base, other, weights)
        self.ours: Values = base.values.at(np.arange(len(partners)))
        self.theirs: Values = other.values.times(self.factors).at(partners)
        self.paired: Mask = (partners >= 0) & self.ours.known & self.theirs.known
        self.gradients = self._chosen(self.weights.gradient)
        self.stored = self._chosen(self.weights.before) | (outline.holds_weight & (outline.phase == FORWARD))
        self.equal: Mask = precision.are_equal(self.ours, self.theirs) | ~self.paired
        self.loss = outline.place(outline.landmarks.loss)
        self.shows_outcome = bool(self.gradients.any() or self.loss >= 0)
        self.anchors = self._anchors()
        sizes = self.ours.sizes, self.theirs.sizes
        self.resized: Mask = self.paired & (np.abs(sizes[0] - sizes[1]) > 0)
        self._floors = self._smallest()
        self._by_statistics = np.where(self.resized, np.inf, precision.gaps(self.ours, self.theirs, self._floors))
        self._by_statistics[~self.paired] = 0
        self._by_elements: Numbers = np.full(len(partners), np.nan)
        self.strays: Mask = np.zeros(len(partners), bool)
        """Whether some element is further from its partner than storing it in another type explains."""
        self.is_shuffled = False
        """Whether the runs take the same samples in another order."""
        if self.shows_outcome and self.equal.all():
            self._judge()
        else:
            self.is_shuffled = self._is_shuffled()
            first = self._chosen(np.array([matching.portions[0]]))
            self.read_elements(self.anchors | self.gradients | first | (self.stored & (not carried.steps)))

    def _anchors(self) -> Mask:
        """The less a step shows of its outcome, the less can tell that a difference is harmless."""
        outline, anchors = self.base.outline, self.paired & self.matching.anchors
        if self.gradients.any():
            return anchors
        shown = (
            self.paired & self.matching.kin & ~self.stored & (outline.output | ~outline.in_call_with(outline.output))
        )
        shown &= outline.real | (self.unit <= precision.SINGLE)  # a short type may turn a choice
        if self.loss < 0:
            anchors |= shown & (outline.phase == FORWARD)
        shown &= self.matching.same_node
        anchors |= shown & outline.real & (outline.phase == BACKWARD)
        if self._carried.exact and self.equal[outline.phase <= BACKWARD].all():
            anchors |= shown & (outline.phase > BACKWARD)
        return anchors

    @property
    def used_elements(self) -> bool:
        return bool((self.paired & (self.base.rows["size"] > 0) & (self.other.rows["size"][self.partners] > 0)).any())

    def knows_elements(self, row: int) -> bool:
        return not math.isnan(self._by_elements[row])

    def read_elements(self, wanted: Mask) -> None:
        """Most rows matter only once a difference has been found, so they are not read before."""
        base, other, partners = self.base, self.other, self.partners
        wanted = wanted & self.paired & (base.rows["size"] > 0) & (other.rows["size"][partners] > 0)
        wanted &= np.isnan(self._by_elements) & (self.factors[partners] == 1) & self.matching.same_shape
        wanted &= self.stored | self.gradients | (not self.is_shuffled)
        if len(rows := np.flatnonzero(wanted & (self.ours.sizes > 1))):
            # A tensor is recorded again by each call that takes it or hands it on.
            more = ("mean", "l2", "layout")
            keys = signatures(base.rows, more)[rows] * np.uint64(3) + signatures(other.rows, more)[partners[rows]]
            _, firsts, which = np.unique(keys, return_index=True, return_inverse=True)
            files = [(base.files[row], other.files[partners[row]]) for row in rows[firsts].tolist()]
            size = np.fmax(base.rows["abs_mean"][rows], other.rows["abs_mean"][partners[rows]])
            unit = np.maximum(self.ours.unit, self.theirs.unit)[rows]
            spacing = precision.HALF_SPACING * (unit == HALF)
            limits = np.stack([rounding.OWN * unit, unit * size + spacing], axis=1)[firsts].tolist()
            means, beyond = elements.differences(files, limits, self._workers)
            apart, self.strays[rows] = means[which] - spacing, beyond[which]
            self._by_elements[rows] = apart.clip(0) / np.fmax(size, self._floors[rows] + 1e-300)
            self.equal[rows] &= ~(apart > 0)
        self._judge()

    def _judge(self) -> None:
        outline, carried = self.base.outline, self._carried
        unit = np.maximum(self.ours.unit, self.theirs.unit * self.paired)
        unlike = UNLIKE * np.maximum(self._by_statistics, self.unit)
        scattered = self._by_elements > np.minimum(unlike, np.maximum(REORDERED, 2 * self._by_statistics))
        self.gaps: Numbers = np.fmax(self._by_statistics, np.where(scattered & ~self.gradients, 0, self._by_elements))
        along = rounding.forward_tolerances(self.base, unit, self.gaps, self.paired, self.anchors, carried)
        layers = np.flatnonzero(self.anchors & (outline.phase == FORWARD))
        beyond = layers[self.gaps[layers] > along[layers]]
        self.sound = sound = layers[layers < beyond[0]] if len(beyond) else layers
        """The layers before the first that differs."""
        self.level = precision.largest(self.gaps[sound])
        """The largest gap among them."""
        self.forward_tolerance = max(
            rounding.OWN * self.unit + rounding.SPREAD * self.level + carried.floor,
            precision.largest(along[sound[-1:]]),
            rounding.LEAST,
        )
        """At the end of the forward pass, if nothing in it differed."""
        if len(beyond):  # what follows a real difference must not be excused by it
            capped = np.where(np.arange(len(unit)) < beyond[0], self.gaps, 0)
            along = rounding.forward_tolerances(self.base, unit, capped, self.paired, self.anchors, carried)
        outcome = layers if self.loss < 0 else np.append(layers, self.loss)
        self.is_exact = bool(carried.exact and len(layers) and self.equal[outcome].all())
        self.backward_tolerance = rounding.backward_tolerance(self.forward_tolerance, self.is_exact, carried)
        later = np.isin(outline.phase, (BACKWARD, UPDATE)) | self.gradients | outline.has(roles.HOLDS_STATE)
        self.tolerances: Numbers = np.select(
            [~outline.real & (unit == 0), self.stored, later],
            [
                0,
                STORED_UNITS * np.where(self._chosen(self.weights.before), unit, self.unit) + carried.floor,
                np.maximum(self.backward_tolerance, rounding.OWN * unit),
            ],
            along,
        )
        self.differs: Mask = self.gaps > self.tolerances
        self.reordered: Mask = scattered & ~self.differs & (self._by_elements > self.tolerances)

    def _is_shuffled(self) -> bool:
        row = self.matching.portions[0]
        partner = self.partners[row]
        if row < 0 or not (self.paired[row] and self.base.rows["size"][row] and self.other.rows["size"][partner]):
            return False
        is_alike = self._by_statistics[row] <= rounding.OWN * self.unit + self._carried.floor
        return bool(is_alike and elements.are_shuffled(self.base.files[row], self.other.files[partner]))

    def apart(self, row: int) -> float:
        """The plain relative difference, for people."""
        return float(self._plain[0][row])

    def allowed(self, row: int) -> float:
        """The tolerance in the same terms."""
        return float(self._plain[1][row])

    @cached_property
    def _plain(self) -> tuple[Numbers, Numbers]:
        by_statistics = precision.gaps(self.ours, self.theirs, self._floors, averaging=1)
        # People are shown the larger of the two measures, unless only the other is beyond its tolerance.
        is_decisive = (self._by_elements > self.tolerances) | ~self.differs
        is_larger = (by_statistics <= self._by_elements) & (self._by_elements <= self.gaps)
        by_elements = self.reordered | (is_larger & is_decisive)
        is_narrowed = ~by_elements & (by_statistics > 0) & np.isfinite(self.gaps)
        narrowing = np.where(is_narrowed, by_statistics / self._by_statistics, 1)
        apart = np.where(by_elements, self._by_elements, self._by_statistics * narrowing)
        return apart, self.tolerances * narrowing

    def _chosen(self, places: Places) -> Mask:
        chosen = np.zeros(len(self.partners), bool)
        chosen[places[places >= 0]] = True
        return chosen & self.paired

    def _smallest(self) -> Numbers:
        """For each row: the size below which its elements are judged as if they were that large."""
        outline, norms = self.base.outline, self.ours.moments[:, RMS] * np.sqrt(self.ours.sizes)
        floors = SMALL_STATISTIC * outline.has(roles.HOLDS_STATISTICS)
        gradients = self.gradients | (self.anchors & (outline.phase == BACKWARD))
        floors = np.where(
            gradients, SMALL_GRADIENT * precision.median(norms[gradients]) / np.sqrt(self.ours.sizes), floors
        )
        # A single number, such as a loss, may be what is left of much larger ones.
        taken = ~outline.output & outline.real & (outline.size > 1)
        inputs = np.zeros(len(outline.starts))
        np.fmax.at(inputs, outline.call[taken], self.ours.typical[taken].clip(max=1))
        return np.asarray(np.fmax(floors, inputs[outline.call] * (outline.output & (outline.size == 1))))
