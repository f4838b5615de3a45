"""Gradients are computed step after step, and no weight is updated: the optimizer does not step, or its rate is 0."""

from typing import Literal

import numpy as np
from msgspec import Struct

from dumpwatch import table
from dumpwatch.findings import Finding
from dumpwatch.incidents.detectors.detector import Detector, PatientLimits, State, Steps
from dumpwatch.incidents.detectors.frame import Frame, WeightPrint
from dumpwatch.roles import IN_OPTIMIZER, UPDATE, Fact

Sign = Literal["moving", "zero_rate", "not_stepped", "unchanged"]

LAST_STEPS = 0.02
"""A rate that has faded may stay at 0 for this share of the run, since schedules often end a little early."""
FADED = 0.2
"""Of the highest rate."""
CONVERGED = 1e-3
"""Of the highest gradient norm. Rounding may lose every update of smaller gradients."""
LONGEST_ACCUMULATION = 128
LOGGED_POINTS = 3
NOT_GROWN = 1.3

_RATE_ADVICE = "Give the scheduler the job's real number of updates, and step it once for each."
_NO_CALL = "The dump shows no call of an optimizer: `step` is not called, or it has other weights or a rate of 0."


class NoUpdateLimits(PatientLimits, frozen=True, kw_only=True):
    patience: Steps = 8

    @property
    def look_back(self) -> int:
        return self.patience


class Pause(Struct, kw_only=True):
    """The steps since the last update."""

    onset: int
    steps: int = 0
    passes: int = 0
    first_norms: list[float] = []
    last_norms: list[float] = []
    falls: int = 0

    def take(self, norm: float) -> None:
        self.falls += bool(self.last_norms) and norm <= self.last_norms[-1]
        self.first_norms, self.last_norms = [*self.first_norms, norm][:3], [*self.last_norms, norm][-3:]

    @property
    def discards_gradients(self) -> bool:
        """The norm of gradients that accumulate grows, and seldom falls."""
        return self.falls >= max(2, self.steps // 4) and sum(self.last_norms) < NOT_GROWN * sum(self.first_norms)


class NoUpdateState(State, kw_only=True):
    pause: Pause | None = None
    first: int | None = None
    previous: int = 0
    """The iterations of the first and the last step that showed the weights."""
    weights: WeightPrint | None = None
    moves: int = 0
    longest: int = 0
    """Of the pauses that were no fault."""
    rate: float = 0.0
    """The last that was not 0."""
    peak_rate: float = 0.0
    peak_norm: float = 0.0


class NoUpdate(Detector[NoUpdateLimits, NoUpdateState]):
    limits_type = NoUpdateLimits
    state_type = NoUpdateState

    def look(self, frame: Frame, state: NoUpdateState) -> None:
        if frame.parts.logged:
            self._follow_logged_rate(frame, state)
        if not len(frame.gradients) or frame.ruined or frame.overflowed:
            return
        state.first = frame.step.iteration if state.first is None else state.first
        state.peak_norm = max(state.peak_norm, frame.gradient_norm)
        if not frame.gradient_norm > 0:
            return
        sign, onset = _as_stated(frame, state), frame.step.iteration
        if sign == "moving":
            state.weights = None
        else:
            sign, onset = _by_the_weights(frame, state, sign)
        if sign == "moving":
            _move_on(state, frame.step.iteration)
        elif sign:
            self._wait(frame, state, sign, onset)

    def _wait(self, frame: Frame, state: NoUpdateState, sign: Sign, onset: int) -> None:
        iteration = frame.step.iteration
        # Two steps with equal weights are two steps of the pause.
        pause = state.pause = state.pause or Pause(onset=onset, steps=onset < iteration)
        pause.steps += 1
        pause.passes += int(frame.total(Fact.MICRO_BATCHES))
        pause.take(frame.gradient_norm)
        if state.is_open:
            state.extend(-1, iteration)
        elif self._is_due(frame, state, pause, sign):
            state.put(None, _finding(frame, state, pause, sign))

    def _is_due(self, frame: Frame, state: NoUpdateState, pause: Pause, sign: Sign) -> bool:
        patience = self.limits.patience + 2 * state.longest
        if sign == "not_stepped":
            return max(pause.steps, 0 if state.moves else pause.passes) >= patience
        if pause.steps < patience or _may_be_ending(state, pause.onset, frame.step.iteration):
            return False
        if sign == "zero_rate" or frame.facts:
            return True
        # In a dump, a step may be one micro-batch.
        holds_gradients = bool((frame.rows["flags"][frame.values] & table.REQUIRES_GRAD).any())
        return state.moves > 1 or (holds_gradients and pause.discards_gradients) or pause.steps > LONGEST_ACCUMULATION

    def _follow_logged_rate(self, frame: Frame, state: NoUpdateState) -> None:
        """A logged rate that was always 0 may be that of a frozen group of weights."""
        points, tensor = frame.curve, frame.parts.landmarks.rate
        rates = points["rate"]
        if tensor is None or not len(rates):
            return
        if not state.pause and not (rates == 0).any():
            if len(rates := rates[rates > 0]):
                state.rate, state.peak_rate, state.moves = rates.item(-1), max(state.peak_rate, rates.max().item()), 1
            return
        for iteration, rate in points[["iteration", "rate"]][rates >= 0].tolist():
            if rate > 0:
                state.rate, state.peak_rate = rate, max(rate, state.peak_rate)
                _move_on(state, iteration)
            elif state.peak_rate:
                self._wait_in_log(frame, state, tensor, iteration)

    def _wait_in_log(self, frame: Frame, state: NoUpdateState, tensor: int, iteration: int) -> None:
        pause = state.pause = state.pause or Pause(onset=iteration)
        pause.steps += 1
        is_long = (
            pause.steps >= LOGGED_POINTS + 2 * state.longest and iteration - pause.onset + 1 >= self.limits.patience
        )
        if state.is_open:
            state.extend(-1, iteration)
        elif is_long and not _may_be_ending(state, pause.onset, iteration):
            details = {"iteration": pause.onset, "last_iteration": iteration, "hits": pause.steps}
            summary = _of_zero_rate(state, pause)
            state.put(None, frame.finding_of("no_update", tensor, summary, advice=_RATE_ADVICE, **details))


def _as_stated(frame: Frame, state: NoUpdateState) -> Sign | None:
    """What the rows of the update say. One that runs at a rate above 0 and changes nothing is a stuck weight."""
    asked = frame.magnitudes[frame.gradients] > 0
    rate = float(np.fmax.reduce(frame.magnitudes[frame.rates[asked & (frame.updates >= 0)]], initial=-1))
    if rate > 0:
        state.rate, state.peak_rate = rate, max(rate, state.peak_rate)
        return "moving"
    if rate == 0:
        return "zero_rate"
    has_optimizer = frame.parts.table[4].max() >= 0
    return "not_stepped" if has_optimizer and Fact.SKIPPED in frame.facts and Fact.APPLIED not in frame.facts else None


def _by_the_weights(frame: Frame, state: NoUpdateState, stated: Sign | None) -> tuple[Sign | None, int]:
    """Weights that change overrule what was stated. Also gives the first iteration that the sign holds for."""
    iteration, now = frame.step.iteration, frame.weight_print
    if stated and not state.pause:
        state.weights = None
    if not now:
        return stated, iteration
    last, previous = state.weights, state.previous
    state.weights, state.previous = now, iteration
    if not last or last.which != now.which:
        return stated, iteration
    if last != now:
        return "moving", iteration
    if stated or not _would_show_an_update(frame, state):
        return stated, iteration
    if not state.moves and state.first is not None:
        return "unchanged", state.first
    return "unchanged", previous if frame.shows.weights_before_update else previous + 1


def _would_show_an_update(frame: Frame, state: NoUpdateState) -> bool:
    """Statistics that the producer has rounded to half precision hide small updates."""
    if frame.facts and frame.parts.table[4].max() < 0:
        return False  # the job has no optimizer, and may want its gradients for something else
    rows = table.pick(frame.rows, frame.values[frame.parts.trained & (frame.values >= 0)])
    rounded = frame.index.half[rows["layout"]] & (rows["flags"] & table.REPORTED > 0)
    return not rounded.all() and frame.gradient_norm >= CONVERGED * state.peak_norm


def _may_be_ending(state: NoUpdateState, onset: int, iteration: int) -> bool:
    return state.rate <= FADED * state.peak_rate and iteration - onset < LAST_STEPS * onset


def _move_on(state: NoUpdateState, iteration: int) -> None:
    if state.is_open:
        finding = state.episodes[-1].closed().revised(recovered_iteration=iteration)
        if not state.moves:  # a warm-up that is stepped once an epoch, or passes that only measured the gradients
            finding = finding.revised(severity="info").told(f"Updates began by iteration {iteration}.")
        state.put(-1, finding)
    if state.pause:
        state.longest, state.pause = max(state.longest, state.pause.steps if state.moves else 0), None
    state.moves += 1


def _of_zero_rate(state: NoUpdateState, pause: Pause) -> str:
    before = f", after {state.rate:.3g}" if state.rate else ""
    return f"The learning rate has been 0 since iteration {pause.onset}{before}, while the job goes on training."


def _finding(frame: Frame, state: NoUpdateState, pause: Pause, sign: Sign) -> Finding:
    advice = None
    if sign == "zero_rate":
        place, summary, advice = int(frame.rates.max()), _of_zero_rate(state, pause), _RATE_ADVICE
        reason = "Its schedule may have run out, or may count epochs where it is stepped for each batch."
        reason = reason if state.rate else "Its warm-up may be stepped only once an epoch, or not at all."
    elif sign == "not_stepped":
        place = next(iter(frame.facts[Fact.SKIPPED]))
        summary = f"The optimizer has not stepped since iteration {pause.onset}, in {pause.passes} backward passes."
        reason = "The gradients are finite, so the job's own code leaves the step out."
    else:
        place = int(frame.values[frame.parts.trained & (frame.values >= 0)][0])
        summary = f"No weight has changed since iteration {pause.onset}, although there are gradients in each step."
        reason, advice = _why_unchanged(frame)
    details = {"iteration": pause.onset, "hits": pause.steps, "evidence": frame.observe(place)}
    return frame.finding("no_update", place, summary, reason=reason, advice=advice, **details)


def _why_unchanged(frame: Frame) -> tuple[str, str | None]:
    if frame.facts:
        return "The optimizer holds none of the weights that get a gradient; it may be older than the model.", None
    if (frame.graph.marks(frame.rows) & (IN_OPTIMIZER | UPDATE)).any():
        return "The optimizer runs, so its learning rate is 0 or nearly so.", _RATE_ADVICE
    return _NO_CALL, None
