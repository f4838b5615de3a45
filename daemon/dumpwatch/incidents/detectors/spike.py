"""The loss, the gradients or the weights leap far beyond anything in the run's recent past."""

import math
from statistics import median

import numpy as np
from msgspec import Struct, field
from msgspec.structs import replace

from dumpwatch.findings import Finding
from dumpwatch.incidents.detectors.detector import Detector, Factor, Limits, State, Steps
from dumpwatch.incidents.detectors.frame import Floats, Frame
from dumpwatch.incidents.detectors.memory import Ledger

WINDOW = 16
RAISED = 3
"""A value this many times the median stays out of the history until it is clear that no climb began with it."""
LEAP = 8
"""A tensor this many times its usual size may be where a spike began."""
BATCH_LEAP, RELIEF = 30, 6
"""If the batch is `BATCH_LEAP` times its usual size, the limit for the loss is divided by `RELIEF`."""
CALM_STEPS = 3
VIOLENT = 1000
"""A spike that opens with a smaller rise may be just the first sign of another fault."""
_REASONS = {
    "batch_leapt": "The large values arrived in the batch; look at its scaling.",
    "weight_leapt": "The weights changed by too much; look at the learning rate and at the gradients of that update.",
}


class SpikeLimits(Limits, frozen=True, kw_only=True):
    loss_factor: Factor = 300.0
    gradient_factor: Factor = 1000.0
    weight_factor: Factor = 100.0
    history: Steps = 5


class Signal(Struct):
    """The recent past of one positive number."""

    past: list[float] = []
    raised: list[float] = []
    peak: float = 0.0

    def rise(self, value: float, factor: float, history: int, spiking: bool) -> float:
        """Take in a value. Gives its ratio to the median if that is a spike, or a spike's aftermath; else 0."""
        if len(self.past) >= history and value > RAISED * (usual := median(self.past)):
            # Noisy runs have outliers of their own, and a loss that has converged may return to where it started.
            if value > self.peak and usual > 0:
                limit = math.sqrt(factor) if spiking else factor
                if value >= limit * usual and value >= min(10, math.sqrt(limit)) * max(self.past):
                    self.raised.clear()
                    return value / usual
            self.raised.append(value)
            accepted, self.raised = self.raised[:-WINDOW], self.raised[-WINDOW:]
        else:
            accepted, self.raised = [*self.raised, value], []
        self.past = (self.past + accepted)[-max(WINDOW, history) :]
        self.peak = max([self.peak, *accepted])
        return 0.0


class SpikeState(State, kw_only=True):
    loss: Signal = field(default_factory=Signal)
    loss_tensor: int | None = None
    gradients: Signal = field(default_factory=Signal)
    weights: Signal = field(default_factory=Signal)
    sizes: Ledger = field(default_factory=Ledger)
    """The usual magnitude of every tensor, to tell where a spike began."""
    lead: Finding | None = None
    """Where the climb that is under way began, in case it turns into a spike."""
    calm: int = 0


class Spike(Detector[SpikeLimits, SpikeState]):
    limits_type = SpikeLimits
    state_type = SpikeState

    def look(self, frame: Frame, state: SpikeState) -> None:
        if not len(frame.flowing):
            return
        if state.loss_tensor != frame.parts.loss:  # the graph has learnt better, perhaps of a loss scale
            state.loss_tensor, state.loss = frame.parts.loss, Signal()
        if state.is_open:
            self._follow(frame, state)
            return

        growth = _growth(frame, state)
        corroborated = (growth[frame.parts.batch] >= BATCH_LEAP).any()
        ratios = self._rises(frame, state, self.limits.loss_factor / (RELIEF if corroborated else 1))
        if ratios:
            origin = (not corroborated and state.lead) or _origin(frame, growth) or _unexplained(frame)
            state.put(None, _spike(origin, ratios, frame.step.iteration))
            state.lead, state.calm = None, 0
        elif state.loss.raised and (
            state.lead or abs(frame.loss) > max(RAISED * max(state.loss.past), state.loss.peak)
        ):
            state.lead = state.lead or _origin(frame, growth) or _unexplained(frame)
        elif (growth[frame.parts.stored] >= LEAP).any():
            # An update shows in the weights of one step, and in the loss of the next.
            state.lead = _origin(frame, growth, weights_only=True)
        else:
            state.lead = None

    def _follow(self, frame: Frame, state: SpikeState) -> None:
        if math.isfinite(frame.loss):
            state.weights = Signal()  # they stay large, and the loss tells whether that still matters
        if self._rises(frame, state, self.limits.loss_factor):
            state.calm = 0
            state.extend(-1, frame.step.iteration)
        elif not frame.ruined:
            state.calm += 1
            if state.calm >= CALM_STEPS:
                state.close()

    def _rises(self, frame: Frame, state: SpikeState, loss_factor: float) -> dict[str, float]:
        """Take in the signals. Gives a clause for each that spikes, and its ratio."""
        signals = (
            ("loss", state.loss, abs(frame.loss), loss_factor),
            ("gradient norm", state.gradients, frame.gradient_norm, self.limits.gradient_factor),
            ("weight norm", state.weights, frame.weight_norm, self.limits.weight_factor),
        )
        return {
            f"the {name} rose to {value:.3g}, {_times(rise)} its recent median": rise
            for name, signal, value, factor in signals
            if math.isfinite(value) and (rise := signal.rise(value, factor, self.limits.history, state.is_open))
        }


def _spike(origin: Finding, ratios: dict[str, float], iteration: int) -> Finding:
    """Only a spike that the batch brought is certain to have begun on its own rank."""
    rises, from_batch = list(ratios), origin.rule == "batch_leapt"
    untold = rises[1:] if origin.incident.iteration == iteration else rises
    found = origin.revised(
        summary=f"{rises[0].capitalize()}; {origin.incident.summary}.",
        story=tuple(f"In iteration {iteration}, {rise}." for rise in untold),
        last_iteration=iteration,
    )
    return replace(found, certain=from_batch, mild=max(ratios.values()) < VIOLENT and not from_batch)


def _growth(frame: Frame, state: SpikeState) -> Floats:
    """Per flowing tensor: its magnitude over its usual one, which then takes a bounded step towards it."""
    (usual,) = state.sizes.lines(frame.parts.flowing, 1, np.float32)
    now = frame.magnitudes[frame.flowing]
    known = usual > 0
    growth = np.where(known, now / usual, 0.0)
    np.copyto(usual, np.where(known, usual * np.minimum(np.maximum(growth, 0.9), 2), now), where=now > 0)
    return growth


def _origin(frame: Frame, growth: Floats, weights_only: bool = False) -> Finding | None:
    """The first tensor that leapt. The summary is a clause."""
    leapt = np.zeros(len(frame.rows) + 1)
    leapt[frame.flowing] = np.where(growth >= LEAP, growth, 0)
    # A weight that starts at zero grows many times over in healthy training, until it is as large as the others.
    sizes = frame.magnitudes[frame.values]
    if (sizes > 0).any():
        leapt[frame.values[~(sizes >= np.median(sizes[sizes > 0]))]] = 0
    places = np.flatnonzero(leapt)
    batch = sorted(place for place in frame.flowing[frame.parts.batch].tolist() if leapt[place])
    weights = leapt[frame.values] > 0
    if not (weights_only or frame.shows.weights_before_update):
        weights &= frame.magnitudes[frame.befores] > sizes / 2  # or else this step's update did it, as a consequence

    # The batch and the weights were there before any operator ran, wherever the dump puts their rows.
    if batch and not weights_only:
        place = next(
            (place for place in batch if not frame.graph.is_operator(int(frame.rows["tensor"][place]))), batch[0]
        )
        rule = "batch_leapt"
    elif weights.any():
        place = int(frame.values[np.where(weights, leapt[frame.values], 0).argmax()])
        rule = "weight_leapt"
    elif len(places) and not weights_only:
        place, rule = int(places[0]), "operator_leapt"
    else:
        return None
    size, times = frame.magnitudes[place], leapt[place]
    clause = f"it began at {frame.name(place)}, which reached {size:.3g}, {_times(times)} its usual size"
    evidence = frame.observe(*frame.operator(place))
    return replace(frame.finding("spike", place, clause, reason=_REASONS.get(rule), evidence=evidence), rule=rule)


def _unexplained(frame: Frame) -> Finding:
    places = np.concatenate([frame.gradients, frame.values])
    place = frame.loss_row if frame.loss_row >= 0 else int(places[np.nanargmax(frame.magnitudes[places])])
    clause = f"it shows at {frame.name(place)}, and no tensor of the dump leapt before"
    return frame.finding("spike", place, clause, evidence=frame.observe(*frame.operator(place)))


def _times(ratio: float) -> str:
    return f"{ratio:,.0f} times" if ratio < 1e6 else f"{ratio:.2g} times"
