"""The loss leaps out of its own noise, or the gradients or the weights far beyond the run's recent past."""

import math
from statistics import median

import numpy as np
from msgspec import Struct, field
from msgspec.structs import replace

from dumpwatch.findings import MAX_EPISODES, Finding
from dumpwatch.incidents.detectors import memory, spike_story
from dumpwatch.incidents.detectors.causes import Causes, times
from dumpwatch.incidents.detectors.curves import spikes
from dumpwatch.incidents.detectors.curves.spikes import Spikes
from dumpwatch.incidents.detectors.detector import Detector, Factor, Limits, State, Steps
from dumpwatch.incidents.detectors.frame import Frame
from dumpwatch.table import some

WINDOW = 16
RAISED = 3
"""A norm this many times its median stays out of the history until it is clear that no climb began with it."""
GRADIENT_FACTOR = 1000.0
HUGE_BATCH, RELIEF = 30, 6
"""If the batch is `HUGE_BATCH` times its usual size, the limit for a young loss is divided by `RELIEF`."""
CALM_STEPS = 3
DELAY = 3
"""A cause may come so many points before the loss shows it."""
MAX_AT_ONCE = MAX_EPISODES // 4


class SpikeLimits(Limits, frozen=True, kw_only=True):
    loss_factor: Factor | None = None
    gradient_factor: Factor | None = None
    """By default a norm that is only logged is not judged: it is taken before clipping, and leaps in sound runs."""
    weight_factor: Factor = 100.0
    history: Steps = 5


class Signal(Struct):
    """The recent past of one positive number."""

    past: list[float] = []
    raised: list[float] = []
    peak: float = 0.0
    is_spiking: bool = False

    def rise(self, value: float, factor: float, history: int, spiking: bool) -> float:
        """Take in a value. Gives its ratio to the median if that is a spike, or a spike's aftermath; else 0."""
        self.is_spiking = False
        if len(self.past) >= history and value > RAISED * (usual := median(self.past)):
            # Noisy runs have outliers of their own, and a loss that has converged may return to where it started.
            if value > self.peak and usual > 0:
                limit = math.sqrt(factor) if spiking else factor
                if value >= limit * usual and value >= min(10, math.sqrt(limit)) * max(self.past):
                    self.raised, self.is_spiking = [], True
                    return value / usual
            self.raised.append(value)
            accepted, self.raised = self.raised[:-WINDOW], self.raised[-WINDOW:]
        else:
            accepted, self.raised = [*self.raised, value], []
        self.past = (self.past + accepted)[-max(WINDOW, history) :]
        self.peak = max([self.peak, *accepted])
        return 0.0


class Told(Struct, kw_only=True):
    """What the open episode is made of."""

    origin: Finding
    ratio: float
    """The highest rise as it opened."""
    loss_onset: int | None = None
    """None while the loss has no part in it."""
    norms: tuple[str, ...] = ()
    """Sentences on the norms that leapt."""


class SpikeState(State, kw_only=True):
    loss: Spikes = field(default_factory=Spikes)
    loss_tensor: int | None = None
    loss_factor: float = 1.0
    earlier: Spikes | None = None
    """An earlier launch's loss, until this one's first point shows whether it resumes."""
    gradients: Signal = field(default_factory=Signal)
    weights: Signal = field(default_factory=Signal)
    causes: Causes = field(default_factory=Causes)
    told: Told | None = None
    calm: int = CALM_STEPS
    """Steps since a norm was raised."""
    ruined: bool = False


class Spike(Detector[SpikeLimits, SpikeState]):
    limits_type = SpikeLimits
    state_type = SpikeState

    def look(self, frame: Frame, state: SpikeState) -> None:
        growth = state.causes.growth(frame) if len(frame.flowing) else np.zeros(0)
        relief = RELIEF if len(growth) and some(growth[frame.parts.batch] >= HUGE_BATCH) else 1
        found = self._follow_loss(frame, state, spikes.Limits(self.limits.loss_factor, self.limits.history, relief))
        rises = self._follow_norms(frame, state)
        if not state.is_open:
            state.causes.note(frame, growth, is_raised=bool(found or state.loss.spike or state.gradients.is_spiking))
        if len(found) > MAX_AT_ONCE:  # more would push each other out before they had become incidents
            gravest = sorted(found[:-1], key=lambda spike: spike.is_harmless)[:MAX_AT_ONCE]
            found = [*sorted(gravest, key=lambda spike: spike.onset), found[-1]]
        for spike in found:
            self._tell_of_loss(frame, state, spike, rises if spike is found[-1] else {})
        if rises:
            self._tell_of_norms(frame, state, rises, is_told=bool(found))
        elif state.is_open and state.told and state.told.loss_onset is None and state.calm >= CALM_STEPS:
            state.close()
        if frame.ruined and not (state.ruined or state.is_open):
            _tell_what_came_first(frame, state)
        state.ruined = frame.ruined

    def bequeaths(self, state: SpikeState) -> bool:
        return bool(state.loss.baseline.count or state.earlier)

    def inherit(self, state: SpikeState, earlier: SpikeState) -> None:
        state.loss_tensor = earlier.loss_tensor
        state.earlier = memory.decode(memory.encode(earlier.earlier or earlier.loss), Spikes)

    def _follow_loss(self, frame: Frame, state: SpikeState, limits: spikes.Limits) -> list[spikes.Spike]:
        iterations, losses, _, rates = frame.lines
        if not losses:
            return []
        # The graph has learnt better, perhaps of a loss scale, or that each step is one micro-batch.
        if (state.loss_tensor, state.loss_factor) != (frame.parts.loss, frame.parts.landmarks.loss_factor):
            state.loss_factor = frame.parts.landmarks.loss_factor
            if state.loss.spike and state.loss.spike.confirmed:
                state.close()
            state.loss_tensor, state.loss, state.earlier = frame.parts.loss, Spikes(), None
        if state.earlier:
            state.loss, state.earlier = state.earlier.resume(iterations[0], limits), None
        state.loss.baseline.shape.contested |= frame.is_contested
        return state.loss.advance(iterations, losses, rates, limits)

    def _follow_norms(self, frame: Frame, state: SpikeState) -> dict[str, float]:
        """Gives a clause for each norm that spikes, and its ratio."""
        limits = self.limits
        if frame.parts.logged:
            return self._follow_logged_norm(frame, state) if limits.gradient_factor else {}
        if state.is_open and math.isfinite(frame.loss):
            state.weights = Signal()  # they stay large, and the loss tells whether that still matters
        signals = (
            ("gradient norm", state.gradients, frame.gradient_norm, limits.gradient_factor or GRADIENT_FACTOR),
            ("weight norm", state.weights, frame.weight_norm, limits.weight_factor),
        )
        rises = {
            _rose(name, value, rise): rise
            for name, signal, value, factor in signals
            if math.isfinite(value) and (rise := signal.rise(value, factor, limits.history, state.is_open))
        }
        state.calm = 0 if rises else state.calm + (not frame.ruined)
        return rises

    def _follow_logged_norm(self, frame: Frame, state: SpikeState) -> dict[str, float]:
        """Its spikes may lie among the skimmed points, so each is told at once."""
        tensor, factor = frame.parts.landmarks.gradient_norm, self.limits.gradient_factor
        for iteration, norm in frame.curve[["iteration", "gradient_norm"]].tolist():
            if tensor is None or factor is None or not math.isfinite(norm):
                continue
            rise = state.gradients.rise(norm, factor, self.limits.history, state.is_open)
            state.calm = 0 if rise else state.calm + 1
            if rise and not state.is_open:
                origin = frame.finding_of("spike", tensor, "", iteration=iteration)
                state.put(None, spike_story.of_norms(origin, {_rose("gradient norm", norm, rise): rise}, iteration))
                state.told = Told(origin=origin, ratio=rise)
            elif state.told and state.told.loss_onset is None and state.calm >= CALM_STEPS:
                state.close()
        return {}

    def _tell_of_loss(self, frame: Frame, state: SpikeState, spike: spikes.Spike, rises: dict[str, float]) -> None:
        told, at = state.told, -1 if state.is_open else None
        if not (told and state.is_open):
            ratio = max([spike.height + 1, *rises.values()])
            told = state.told = Told(origin=_origin_of_loss(frame, state, spike), ratio=ratio)
        told.loss_onset = spike.onset
        told.norms = told.norms or _sentences(rises, frame.step.iteration)
        finding = spike_story.of_loss(told.origin, spike, told.norms, told.ratio)
        if spike.is_over and state.calm < CALM_STEPS:
            told.loss_onset = None  # the norms keep it open
        elif spike.is_over:
            finding = finding.closed().revised(recovered_iteration=spike.calm_since)
        state.put(at, finding)

    def _tell_of_norms(self, frame: Frame, state: SpikeState, rises: dict[str, float], is_told: bool) -> None:
        iteration = frame.step.iteration
        if state.is_open:
            state.extend(-1, iteration, hits=not is_told)
            return
        places = np.concatenate([frame.gradients, frame.values, [frame.norm_row]])
        origin = state.causes.of(iteration, iteration - 1) or _at(
            frame, frame.loss_row if frame.loss_row >= 0 else int(places[np.nanargmax(frame.magnitudes[places])])
        )
        state.put(None, spike_story.of_norms(origin, rises, iteration))
        state.told = Told(origin=origin, ratio=max(rises.values()), norms=_sentences(rises, iteration))


def _rose(name: str, value: float, ratio: float) -> str:
    return f"the {name} rose to {value:.3g}, {times(ratio)} its recent median"


def _sentences(rises: dict[str, float], iteration: int) -> tuple[str, ...]:
    return tuple(f"In iteration {iteration}, {rise}." for rise in rises)


def _at(frame: Frame, place: int) -> Finding:
    return frame.finding("spike", place, "", evidence=frame.observe(*frame.operator(place)))


def _origin_of_loss(frame: Frame, state: SpikeState, spike: spikes.Spike) -> Finding:
    stride = 0 if spike.last_good is None else spike.onset - spike.last_good
    lead, rate = state.causes.of(spike.onset, spike.onset - DELAY * stride), _rate_of(frame)
    if spike.jump and rate is not None and not (lead and lead.rule != "operator_leapt"):
        return replace(frame.finding_of("spike", rate, "", iteration=spike.jump.iteration), rule="rate_jumped")
    if lead:
        return lead
    if frame.step.iteration == spike.onset:
        return _at(frame, frame.loss_row)
    assert frame.parts.loss is not None
    return frame.finding_of("spike", frame.parts.loss, "", iteration=spike.onset)


def _rate_of(frame: Frame) -> int | None:
    if frame.parts.landmarks.rate is not None or not (frame.rates >= 0).any():
        return frame.parts.landmarks.rate
    return int(frame.rows["tensor"][frame.rates[np.nan_to_num(frame.magnitudes[frame.rates], nan=-1).argmax()]])


def _tell_what_came_first(frame: Frame, state: SpikeState) -> None:
    """A rate that jumps may ruin a run before its loss has shown a finite spike."""
    jump, rate = state.loss.recent_jump(frame.step.iteration, frame.rate), _rate_of(frame)
    if jump and rate is not None:
        summary = spike_story.sentence(spike_story.of_jump(jump))
        details = {
            "iteration": jump.iteration,
            "last_good_iteration": jump.last_good,
            "reason": spike_story.RATE_REASON,
        }
        found = frame.finding_of("spike", rate, summary, **details).closed()
        state.put(None, replace(found, rule="rate_jumped", title=spike_story.TITLES["rate_jumped"]))
