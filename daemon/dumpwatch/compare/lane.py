"""Follows one rank of both runs from step to step, until something differs by more than rounding."""

import math
from typing import Literal, NamedTuple

import numpy as np

from dumpwatch import roles, table
from dumpwatch.compare import precision, rounding, scaling, sites, updates
from dumpwatch.compare.inspection import STORED_UNITS, Inspection
from dumpwatch.compare.matching import Matching
from dumpwatch.compare.outline import FORWARD, Mask, Outline
from dumpwatch.compare.precision import Values
from dumpwatch.compare.recording import KINDS_OF_STEP
from dumpwatch.compare.result import Stage
from dumpwatch.compare.step import Step
from dumpwatch.compare.updates import Disagreement, Movement
from dumpwatch.compare.weights import WeightPairs, name_of
from dumpwatch.roles import Fact

HARMLESS = 30.0
"""A result that is this many tolerances off would show in the gradients, if anything depended on it."""
SMALL_LOSS = 0.2
"""A loss counts as no smaller than this share of the largest so far."""
SUM_OF_WEIGHTS = 10.0
"""About how much larger a layer's result is than one element of its weight."""
SKIPPING = 0.5
"""The tolerance of the weights' movement over iterations that were not recorded."""
TRUSTED_BATCHES = 3
"""Runs that had the very same batch so many times in a row are meant to have it always."""


class Lead(NamedTuple):
    """The first sign of a real difference, from which its origin is traced."""

    kind: Literal["weight", "batch", "result", "argument", "loss", "gradient", "no_gradient", "update"]
    stage: Stage
    seen: Inspection
    row: int
    """Of the base step."""
    weight: int = -1
    update: Disagreement | None = None
    until: int | None = None
    """For an update that shows only in a later step: that step's iteration."""


class Losses(NamedTuple):
    ours: float | None
    theirs: float | None


class Lane:
    def __init__(self, other_ranks: bool, workers: int) -> None:
        """`other_ranks` says that the runs have different numbers of ranks."""
        self.carried = rounding.Carried()
        self.other_ranks = other_ranks
        self.latest: Inspection | None = None
        self.harmless: Lead | None = None
        """The first result that differed without any consequence."""
        self.same_batches = 0
        """The steps so far if all had equal fingerprints, and else -1."""
        self.had_same_batches = False
        """Whether that held up to the latest step, for one step at least."""
        self._workers = workers
        self._weights: WeightPairs | None = None
        self._matchings: dict[tuple[Outline, Outline], Matching] = {}
        self._entering: tuple[Values, Values] | None = None
        """The weights with which the latest step began."""
        self._largest_loss = 0.0
        self._excused = np.zeros(0, np.int32)
        """The tensors that have differed without any consequence."""
        self._own_noise = np.zeros(0)

    @property
    def weights(self) -> WeightPairs:
        assert self._weights is not None
        return self._weights

    def advance(self, base: Step, other: Step, losses: Losses, is_last: bool) -> Lead | None:
        if not self._weights:
            self._weights, self._entering = WeightPairs(base, other, self.other_ranks), None
            self._matchings.clear()
        previous, earlier = self.latest, self._entering
        self._entering = entering = self._entering_weights(base, other)
        lead = None
        if previous and earlier:
            lead = self._earlier_update(previous, earlier, entering, base.iteration)
            self._note_drift(*entering)
        seen = self.latest = Inspection(
            base, other, self._matching(base, other), self.weights, self.carried, self._workers
        )
        lead = lead or (None if earlier else self._initial_weight(seen, *entering))
        lead = lead or self._batch(seen) or self._passes(seen, losses) or self._argument(seen)
        if lead:
            return lead
        drifted = self.carried.has_drifted
        self._carry(seen)
        return self._update(seen, entering, is_last, drifted)

    def _matching(self, base: Step, other: Step) -> Matching:
        key = base.outline, other.outline
        if key not in self._matchings:
            if len(self._matchings) >= KINDS_OF_STEP:
                self._matchings.clear()
            values = other.values.times(scaling.factors(base, other, self.weights))
            self._matchings[key] = Matching(base, other, values, self.weights)
        return self._matchings[key]

    def _entering_weights(self, base: Step, other: Step) -> tuple[Values, Values]:
        """As a step shows them, or else as the step before it left them."""
        rows, last = self.weights.rows(base, other), self.latest
        ours, theirs = (step.values.at(own.before) for step, own in zip((base, other), rows, strict=True))
        if last and last.base.iteration + 1 == base.iteration and len(last.weights.after) == len(self.weights):
            ours = ours.where(ours.known, last.base.values.at(last.weights.after))
            theirs = theirs.where(theirs.known, last.other.values.at(last.other_weights.after))
        if self._entering and self.carried.exact:  # while they are equal, it matters little how long ago that was
            is_shown = ours.known | theirs.known
            return ours.where(is_shown, self._entering[0]), theirs.where(is_shown, self._entering[1])
        return ours, theirs

    def _initial_weight(self, seen: Inspection, ours: Values, theirs: Values) -> Lead | None:
        rows, known = seen.weights.before, ours.known & theirs.known & (seen.weights.before >= 0)
        beyond = precision.gaps(ours, theirs) > STORED_UNITS * np.maximum(ours.unit, theirs.unit)
        beyond |= (ours.sizes != theirs.sizes) | (seen.differs | (seen.strays & ~seen.reordered))[rows]
        self.carried.exact &= bool(precision.are_equal(ours, theirs).all())
        weight = _first(known & beyond)
        return Lead("weight", Stage.WEIGHTS, seen, int(rows[weight]), weight) if weight >= 0 else None

    def _batch(self, seen: Inspection) -> Lead | None:
        """Weights that have drifted apart hide much, but they have no bearing on the batch."""
        prints = seen.base.fact(Fact.BATCH_FINGERPRINT), seen.other.fact(Fact.BATCH_FINGERPRINT)
        trusted, outline = self.same_batches >= TRUSTED_BATCHES, seen.base.outline
        self.had_same_batches = self.same_batches > 0
        if None not in prints:
            self.same_batches = self.same_batches + 1 if prints[0] == prints[1] and self.same_batches >= 0 else -1
        if not self.carried.has_drifted or seen.matching.divided:
            return None
        row = seen.matching.portions[0]
        is_shown = row >= 0 and outline.batch[row] and seen.partners[row] == seen.matching.portions[1]
        if is_shown and not seen.resized[row] and seen.gaps[row] > rounding.OWN * seen.unit * outline.real[row]:
            return Lead("batch", Stage.BATCH, seen, row)
        return Lead("batch", Stage.BATCH, seen, -1) if trusted and self.same_batches < 0 else None

    def _passes(self, seen: Inspection, losses: Losses) -> Lead | None:
        outline = seen.base.outline
        # Where the ranks divide the batch otherwise, a gradient may be recorded before they have averaged it.
        gradients = seen.gradients & (not (self.other_ranks and seen.base.graph.shows.roles_are_inferred))
        gradient = _first(gradients & seen.differs)
        loss_differs = self._loss_differs(seen, losses)
        differing, is_statistic = seen.anchors & seen.differs, outline.has(roles.HOLDS_STATISTICS)
        if not gradients.any():
            # Elements in another order are harmless only if a later layer's are in the same order again.
            last = np.flatnonzero(seen.anchors & (outline.phase == FORWARD) & (outline.size > 1))[-1:]
            differing |= seen.anchors & seen.reordered & (seen.loss < 0 or bool(seen.reordered[last].any()))
        if len(self._excused):
            differing &= ~np.isin(outline.ids, self._excused)
        for statistics in (False, True):
            if (row := _first(differing & (is_statistic == statistics))) < 0:
                continue
            lead = Lead("result", Stage.FORWARD, seen, row)
            # Minus infinity is a mask, but plus infinity and NaN are never another way to write something.
            is_spoilt = (seen.ours.signs[row] ^ seen.theirs.signs[row]) & (table.NAN | table.POS_INF)
            is_gross = seen.gaps[row] > HARMLESS * seen.forward_tolerance and not is_spoilt
            is_felt = precision.median(seen.gaps[gradients]) > rounding.BACKWARD_SPREAD * seen.forward_tolerance
            if statistics or loss_differs or gradient >= 0 or is_felt or not (is_gross and gradients.any()):
                return lead
            self.harmless = self.harmless or lead
            self._excused = np.union1d(self._excused, outline.ids[differing & ~is_statistic])
        # A loss that is only guessed to be the loss needs the gradients to bear it out.
        other_loss = seen.other.outline.place(seen.other.outline.landmarks.loss)
        is_sure = seen.loss >= 0 and seen.partners[seen.loss] == other_loss
        if loss_differs and (is_sure or gradient >= 0 or not gradients.any()):
            return Lead("loss", Stage.FORWARD, seen, seen.loss)
        if (weight := self._without_gradient(seen)) >= 0:
            return Lead("no_gradient", Stage.BACKWARD, seen, int(seen.weights.value[weight]), weight)
        if gradient < 0:
            return None
        return Lead("gradient", Stage.BACKWARD, seen, gradient, int((seen.weights.gradient == gradient).argmax()))

    def _argument(self, seen: Inspection) -> Lead | None:
        """A short type may hide the effect of another epsilon. Sources that state their edges state arguments too."""
        if self.carried.steps or not (seen.base.graph.shows.has_edges and seen.other.graph.shows.has_edges):
            return None
        layers = np.flatnonzero(seen.anchors & seen.base.outline.of_layer).tolist()
        row = next((row for row in layers if sites.other_arguments(seen, row, fractions_only=True)), -1)
        return Lead("argument", Stage.FORWARD, seen, row) if row >= 0 else None

    def _loss_differs(self, seen: Inspection, losses: Losses) -> bool:
        ours, theirs = losses
        if ours is None or theirs is None:
            return False
        if not (math.isfinite(ours) and math.isfinite(theirs)):
            return math.isfinite(ours) or math.isfinite(theirs)
        self._largest_loss = max(self._largest_loss, abs(ours))
        size = max(abs(ours), abs(theirs), SMALL_LOSS * self._largest_loss)
        tolerance = max(seen.forward_tolerance, seen.tolerances[seen.loss] if seen.loss >= 0 else 0)
        self.carried.exact &= ours == theirs
        # A single loss that has a row in both runs has been judged there, with its inputs in view.
        is_judged = seen.loss >= 0 and seen.paired[seen.loss] and not seen.base.outline.landmarks.more_losses
        return abs(ours - theirs) > tolerance * size and bool(not is_judged or seen.differs[seen.loss])

    def _without_gradient(self, seen: Inspection) -> int:
        """The first named weight that has a gradient in one run, and none in the other although others have."""
        sides = (seen.base, seen.weights), (seen.other, seen.other_weights)
        ours, theirs = (step.values.typical[rows.gradient] > 0 for step, rows in sides)
        lacking = (ours & (seen.other_weights.gradient < 0)) | (theirs & (seen.weights.gradient < 0))
        lacking &= (seen.weights.value >= 0) & (seen.other_weights.value >= 0) & (ours & theirs).any()
        pairs = self.weights
        if self.other_ranks or not lacking.any() or seen.matching.is_partial:
            return -1
        named = (
            at
            for at in np.flatnonzero(lacking).tolist()
            if name_of(seen.base, pairs.base[at]) and name_of(seen.other, pairs.other[at])
        )
        return next(named, -1)

    def _carry(self, seen: Inspection) -> None:
        carried, gaps = self.carried, seen.gaps[seen.gradients]
        is_shown = bool(seen.gradients.any()) and not self.other_ranks
        carried.exact &= (is_shown and bool(seen.equal[seen.gradients].all())) if len(gaps) else seen.is_exact
        carried.steps += 1
        carried.unit = max(carried.unit, seen.unit)
        carried.forward = max(carried.forward, seen.level)
        carried.backward = max(carried.backward, precision.largest(gaps) * is_shown)
        usual = precision.median(gaps) if is_shown else rounding.BACKWARD_SPREAD * seen.forward_tolerance
        carried.usual_backward = max(carried.usual_backward, usual)
        # Parts of a bias may have no true gradient, as that of a key has not, and then its update is all rounding.
        rows = seen.weights.gradient
        own = np.where((rows >= 0) & seen.paired[rows] & self.weights.is_matrix & is_shown, seen.gaps[rows], np.nan)
        self._own_noise = np.fmax(own, self._own_noise) if len(own) == len(self._own_noise) else own

    def _note_drift(self, ours: Values, theirs: Values) -> None:
        """A bias may begin at zero, so it is judged by the size of the sums that it is added to."""
        is_matrix = self.weights.is_matrix
        usual = precision.median(ours.typical[is_matrix]) or precision.median(ours.typical)
        gaps = precision.gaps(ours, theirs, usual * np.where(is_matrix, 1, SUM_OF_WEIGHTS))[ours.known & theirs.known]
        self.carried.weights = max(self.carried.weights, precision.largest(gaps))
        self.carried.exact &= bool(precision.are_equal(ours, theirs).all())

    def _earlier_update(
        self, last: Inspection, start: tuple[Values, Values], end: tuple[Values, Values], iteration: int
    ) -> Lead | None:
        nothing = last.base.values.at(np.full(len(self.weights), -1))
        tolerance = rounding.update_tolerance(self.carried, self.carried.steps > 1 and not self.carried.exact)
        if iteration > last.base.iteration + 1 and not self.carried.exact:
            tolerance = max(tolerance, SKIPPING)
        elif (
            (last.weights.after >= 0).any()
            and (last.other_weights.after >= 0).any()
            and iteration == last.base.iteration + 1
        ):
            return None  # that step showed its own update
        ours, theirs = (Movement(a, b, nothing) for a, b in zip(start, end, strict=True))
        lead = self._lead_of(last, ours, theirs, tolerance)
        return lead and lead._replace(until=iteration)

    def _update(self, seen: Inspection, start: tuple[Values, Values], is_last: bool, drifted: bool) -> Lead | None:
        ours, theirs = seen.weights, seen.other_weights
        ends = [ours.after, theirs.after]
        if is_last:  # no later step will show the weights, so the optimizer's results must do
            alike = (
                (ours.written >= 0) & (seen.partners[ours.written] == theirs.written) & seen.matching.kin[ours.written]
            )
            ends = [np.where((each.after < 0) & alike, each.written, each.after) for each in (ours, theirs)]
        movements = [
            Movement(begun, step.values.at(end), step.values.at(rows.change))
            for begun, step, end, rows in zip(start, (seen.base, seen.other), ends, (ours, theirs), strict=True)
        ]
        return self._lead_of(seen, movements[0], movements[1], rounding.update_tolerance(self.carried, drifted))

    def _lead_of(self, seen: Inspection, ours: Movement, theirs: Movement, tolerance: float) -> Lead | None:
        if len(self._own_noise) != len(self.weights) or not len(self.weights):
            return None
        found = updates.disagreement(ours, theirs, tolerance, self.carried.exact, self._own_noise)
        return found and Lead("update", Stage.UPDATE, seen, int(seen.weights.value[found.weight]), found.weight, found)


def _first(chosen: Mask) -> int:
    return int(chosen.argmax()) if chosen.any() else -1
