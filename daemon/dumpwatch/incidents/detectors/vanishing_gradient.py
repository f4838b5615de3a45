"""The gradient of a weight falls by orders of magnitude and stays there, and convergence does not explain it."""

import math

import numpy as np
from msgspec import field

from dumpwatch.graph.operators import plain
from dumpwatch.incidents.detectors.detector import Detector, Factor, PatientLimits, State, Steps
from dumpwatch.incidents.detectors.frame import Floats, Frame, is_result, shows_any
from dumpwatch.incidents.detectors.memory import Ledger, Streaks
from dumpwatch.roles import Fact

NOISE = 1e-5
"""A gradient this far below the largest is rounding noise, like that of a bias which a normalisation cancels."""
ADAPTATION = 0.2
SATURATED = 1e-6
PROPORTIONAL = 2e-5
"""Allows for statistics of six digits."""


class VanishingGradientLimits(PatientLimits, frozen=True, kw_only=True):
    factor: Factor = 1e5
    patience: Steps = 4
    history: Steps = 3


class VanishingGradientState(State, kw_only=True):
    streaks: Streaks = field(default_factory=Streaks)
    sizes: Ledger = field(default_factory=Ledger)
    """A moving geometric mean of each gradient's magnitude, and the tensor it is taken from."""
    loss: float = 0.0
    """A moving geometric mean of the loss."""
    layers_in_eval: float = 0


class VanishingGradient(Detector[VanishingGradientLimits, VanishingGradientState]):
    limits_type = VanishingGradientLimits
    state_type = VanishingGradientState

    def look(self, frame: Frame, state: VanishingGradientState) -> None:
        if not len(frame.gradients) or frame.ruined or frame.overflowed or frame.loss == 0:
            return
        ids, limits = frame.parts.weights, self.limits
        usual, source = state.sizes.lines(ids, 2)
        now = _without_decay(frame)
        # The graph may find a better tensor for a gradient, such as one without the loss scale.
        usual[source != frame.parts.gradients] = 0
        source[:] = frame.parts.gradients
        if (in_eval := frame.total(Fact.MODAL_MODULES_IN_EVAL)) < state.layers_in_eval:
            usual[:] = 0  # a batch norm that is back in train mode cancels the gradient of the bias before it
        state.layers_in_eval = in_eval
        if not state.is_open:
            # A long fall that never became deep enough is the new normal.
            usual[(state.streaks.lengths(ids) > 4 * limits.patience) & (now > 0)] = 0
        known = usual > 0
        share = np.where(known, now / usual, math.nan)
        # Convergence lowers the loss and all gradients together.
        loss_share = abs(frame.loss) / state.loss if state.loss and frame.loss == frame.loss else 1.0
        common = min(1.0, float(np.fmax.reduce(share, initial=loss_share)))
        # The streak has the milder limit, so that one step less deep neither ends it nor shifts its onset.
        low = share < common * limits.factor**-0.6
        sound = (now > 0) & ~low
        np.copyto(usual, np.where(known, usual * share**ADAPTATION, now), where=sound)
        if frame.loss == frame.loss:
            state.loss = state.loss * loss_share**ADAPTATION or abs(frame.loss)

        due = state.streaks.advance(frame, ids, frame.gradients, low, sound, limits.patience, limits.history)
        if due is None:
            return
        due &= usual >= NOISE * usual.max()
        saturated = -1
        if due.any() and not state.is_open:
            due &= (share < common / limits.factor) & (frame.values >= 0)
            saturated = _saturated(frame) if due.any() else -1
            # Exact zeros in a lesser part of the model are a head or an expert that these batches do not use.
            if saturated < 0 and 2 * low.sum() <= known.sum():
                due &= now > 0
        if state.begins(frame, due):
            # Gradients flow backwards, so it began at the weight that the forward pass used last.
            uses = frame.values if frame.shows.weights_before_update else frame.befores
            first = state.streaks.first(due, np.where(uses >= 0, -uses, frame.gradients))
            place, onset = int(frame.values[first]), state.streaks.onset(first)
            summary = (
                f"The gradient of {frame.name(place)} fell from about {usual[first]:.2g} to {now[first]:.2g} "
                f"in iteration {onset['iteration']} and has stayed low; {due.sum()} of {known.sum()} weights "
                "have stopped learning."
            )
            reason = f"{frame.tensor(saturated).node} is saturated." if saturated >= 0 else None
            evidence = frame.observe(int(frame.gradients[first]), place, saturated)
            finding = frame.finding("vanishing_gradient", place, summary, reason=reason, evidence=evidence, **onset)
            state.put(None, finding)


def _without_decay(frame: Frame) -> Floats:
    """The gradients' magnitudes, with 0 for one that is a multiple of its weight, and so nothing but weight decay."""
    sizes, norms = frame.magnitudes[frame.gradients], frame.rows["l2"]
    weights = frame.values if frame.shows.weights_before_update else frame.befores
    if not shows_any(weights):
        return sizes
    decay = sizes / frame.magnitudes[weights]
    alike = np.abs(norms[frame.gradients] / norms[weights] / decay - 1) < PROPORTIONAL
    alike &= np.abs(norms[weights]) > frame.magnitudes[weights] * (1 + PROPORTIONAL)  # one element proves nothing
    if alike.any():
        gradient, weight = frame.statistics(frame.gradients)[:3], frame.statistics(weights)[:3]
        alike &= (np.abs(gradient - decay * weight) < PROPORTIONAL * sizes).all(axis=0) & (weight[0] < weight[1])
        sizes[alike] = 0
    return sizes


def _saturated(frame: Frame) -> int:
    """The last row of a sigmoid or tanh whose output touches a bound, where its slope is nothing; or -1."""
    rows = frame.rows
    highest = np.abs(frame.magnitudes[:-1] - 1) <= SATURATED
    for place in np.flatnonzero(highest | (np.abs(rows["min"]) <= SATURATED))[::-1].tolist():
        tensor = frame.tensor(place)
        squashes = plain(tensor.op_type) == "sigmoid" or (plain(tensor.op_type) == "tanh" and highest[place])
        if squashes and is_result(frame.graph, int(rows["tensor"][place])):
            return int(place)
    return -1
