"""A weight has a gradient, step after step, and does not change."""

import numpy as np
from msgspec import field

from dumpwatch import table
from dumpwatch.findings import Finding
from dumpwatch.incidents.detectors.detector import Detector, PatientLimits, State, Steps
from dumpwatch.incidents.detectors.frame import Floats, Frame, Mask
from dumpwatch.incidents.detectors.memory import Ledger, Streaks

NOISE = 1e-4
"""A gradient this far below the step's largest asks for no change."""
VISIBLE = 1e-6
"""An update that float32 would show in a weight of 1. Smaller ones are lost in any run that has converged."""
DENSE = 0.05
LOST_UPDATES = 3
LOW_RATE = 0.1
"""As a share of the highest so far."""


class StuckWeightLimits(PatientLimits, frozen=True, kw_only=True):
    patience: Steps = 7


class StuckWeightState(State, kw_only=True):
    streaks: Streaks = field(default_factory=Streaks)
    weights: Ledger = field(default_factory=Ledger)
    """Four statistics of the last value, whether there was one, the highest and last rate, and the updates lost."""
    pace: float = 0.0
    """The most that a weight's extreme has moved in one step."""
    previous: int = 0
    """The iteration of the last step."""
    skipped: bool = False
    """Whether the last step's update was skipped, where that shows only in the next step's weights."""


class StuckWeight(Detector[StuckWeightLimits, StuckWeightState]):
    limits_type = StuckWeightLimits
    state_type = StuckWeightState

    def look(self, frame: Frame, state: StuckWeightState) -> None:
        if not frame.has_values or frame.ruined:
            return
        ids = frame.parts.weights
        lines = state.weights.lines(ids, 8)
        last, (known, highest_rate, last_rate, lost) = lines[:4], lines[4:]
        now, shown = frame.weight_statistics, frame.magnitudes[frame.values] >= 0
        compared = shown & (known > 0)
        same = compared & (now == last).all(axis=0)
        moved = compared & ~same
        if not compared.any():
            # The value that the forward pass read may be a copy in a wider type, whose sums round differently.
            before = frame.statistics(frame.befores)
            same = shown & (frame.befores >= 0) & (frame.befores != frame.values)
            same &= np.isclose(now, before, rtol=1e-12, atol=0).all(axis=0)
        pace = float(np.abs(now[:2] - last[:2]).max(initial=0, where=moved))
        np.copyto(last, now, where=shown)
        known += shown

        rates = frame.magnitudes[frame.rates]
        skipped = frame.overflowed or state.skipped
        state.skipped = frame.shows.weights_before_update and _was_skipped(frame)
        wrong = same & (frame.gradients >= 0)
        if wrong.any():
            wrong &= _should_move(frame, rates, highest_rate, pace, moved.any()) & (not skipped)
            # Warm-up may yet reach a rate that moves it. Where the dump hides the rate, the other weights betray it.
            rising = np.where(rates == rates, rates > highest_rate, pace > state.pace)
            fading = (rates < last_rate) & (rates <= LOW_RATE * highest_rate)
            lost += wrong & ~rising & ~fading
        lost[moved] = 0
        np.fmax(highest_rate, rates, out=highest_rate)
        np.copyto(last_rate, rates, where=rates == rates)
        state.pace = max(state.pace, pace)

        # Steps that only accumulate gradients count towards the patience, but begin no streak.
        lengths = state.streaks.lengths(ids)
        going_on = same & (lengths > 0)
        previous, state.previous = state.previous, frame.step.iteration
        due = state.streaks.advance(frame, ids, frame.values, wrong | going_on, moved, self.limits.patience)
        if due is None:
            return
        if frame.shows.weights_before_update:
            # The weight is shown as the forward pass read it, so the update that failed is the last step's.
            state.streaks.backdate(wrong & ~going_on, previous)
        due &= (lost >= min(LOST_UPDATES, self.limits.patience)) & (shown | state.is_open)
        if state.begins(frame, due):
            state.put(None, _finding(frame, state, due))


def _was_skipped(frame: Frame) -> bool:
    """A skipped step has no applied gradients to show the overflow, but its backward pass does."""
    return bool(frame.non_finite[frame.flowing[frame.parts.backward]].any() and frame.updates.max() < 0)


def _should_move(frame: Frame, rates: Floats, highest_rate: Floats, pace: float, others_moved: bool) -> Mask:
    """The weights of which unchanged statistics mean a lost update."""
    values, gradient_rows = table.pick(frame.rows, frame.values), table.pick(frame.rows, frame.gradients)
    gradients = frame.magnitudes[frame.gradients]
    share = gradients / np.fmax.reduce(gradients)
    half, updated = frame.index.half[values["layout"]], frame.updates >= 0

    # A rate of 0 freezes a weight. In float32 so does the end of a schedule; half precision stops long before that.
    asked = (share >= NOISE) & ~(rates <= np.where(half, 0, LOW_RATE * highest_rate))
    applied = others_moved | (updated & (half | (rates > 0)))
    # Without a rate, an update that ran and changed nothing in float32 had a rate of 0.
    expected = np.where(rates == rates, rates * gradients, np.where(updated, 0, pace * share))

    # A producer's statistics are rounded, so many elements can move behind them, unless all are much alike or
    # the update reaches the extremes too.
    low, high = np.abs(values["min"]), np.abs(values["max"])
    alike = (values["min"] * values["max"] >= 0) & (np.maximum(low, high) <= 4 * np.minimum(low, high))
    density = np.abs(gradient_rows["l2"]) / np.sqrt(gradient_rows["count"]) / gradients
    in_wide = (alike | (density >= DENSE)) & (expected >= 10 * VISIBLE * np.maximum(1, np.maximum(low, high)))
    rounded = (values["flags"] & table.REPORTED) > 0
    provable = np.where(rounded, np.where(half, alike, in_wide), half | (expected >= VISIBLE))
    return asked & applied & provable  # type: ignore[no-any-return]


def _finding(frame: Frame, state: StuckWeightState, due: Mask) -> Finding:
    gradients = np.nan_to_num(frame.magnitudes[frame.gradients])
    first = state.streaks.first(due, -gradients)
    place, onset = int(frame.values[first]), state.streaks.onset(first)
    layout = frame.rows["layout"][place]
    dtype = frame.index.catalog.layouts[layout].dtype
    summary = f"{frame.name(place)} has a gradient but has not changed since iteration {onset['iteration']}"
    summary += f"; {due.sum()} weights are stuck in all." if due.sum() > 1 else "."
    if frame.index.half[layout]:
        reason = f"Rounding to {dtype} discards every update; keep the weight, or a master copy of it, in float32."
    elif frame.rates[first] >= 0:
        reason = f"The update runs, but rounding to {dtype} discards it, or its result is not stored."
    else:
        reason = "The optimizer may not have been given this weight. If it is meant to be frozen, ask for no gradient."
    evidence = frame.observe(place, int(frame.gradients[first]), int(frame.rates[first]))
    return frame.finding("stuck_weight", place, summary, reason=reason, evidence=evidence, **onset)
