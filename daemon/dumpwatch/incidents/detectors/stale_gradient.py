"""Gradients are not cleared after an update, so each backward pass adds to those of earlier steps."""

import math

import numpy as np
from msgspec import field

from dumpwatch.graph import Role
from dumpwatch.graph.calls import signatures
from dumpwatch.incidents.detectors.detector import Detector, PatientLimits, State, Steps
from dumpwatch.incidents.detectors.frame import NO_IDS, Frame, Ids, Mask, WeightPrint
from dumpwatch.incidents.detectors.memory import Array
from dumpwatch.roles import Fact

CLEAN_STEPS = 8
"""A job that clears its gradients only now and then has not recovered each time."""
LARGER = 1.02
SAME = 1e-4


class StaleGradientLimits(PatientLimits, frozen=True, kw_only=True):
    patience: Steps = 3


class StaleGradientState(State, kw_only=True):
    onset: int = 0
    stale: int = 0
    clean: int = 0
    """Both count the steps that showed one or the other."""
    previous: int | None = None
    """The iteration of the last step."""
    updates: int = 0
    """How many optimizers made an update in it."""
    norms: list[float] = field(default_factory=list)
    """Of each optimizer's gradients in it, if there were several."""
    weights: WeightPrint | None = None
    witnesses: Array = NO_IDS
    """Two lines: gradients as weights hold them, and the backward calls' results that they were in the first step."""


class StaleGradient(Detector[StaleGradientLimits, StaleGradientState]):
    limits_type = StaleGradientLimits
    state_type = StaleGradientState

    def look(self, frame: Frame, state: StaleGradientState) -> None:
        if not len(frame.gradients):
            return
        place = _as_stated(frame, state) if frame.facts else _by_values(frame, state)
        state.previous = iteration = frame.step.iteration
        if place is None or frame.ruined or frame.overflowed:
            return
        if place < 0:
            state.clean += 1
            if state.clean >= CLEAN_STEPS:
                state.stale = 0
                state.close()
            return
        state.onset, state.stale, state.clean = state.onset if state.stale else iteration, state.stale + 1, 0
        if state.stale < self.limits.patience:
            return
        if state.episodes:
            state.extend(-1, iteration)
            return
        summary = (
            f"The gradients are not cleared after an update: from iteration {state.onset} on, backward passes have "
            "added to gradients that were already applied."
        )
        reason = "`zero_grad` is not called after every update, so an update applies old gradients again."
        details = {"iteration": state.onset, "hits": state.stale, "evidence": frame.observe(place)}
        state.put(None, frame.finding("stale_gradient", place, summary, reason=reason, **details))


def _as_stated(frame: Frame, state: StaleGradientState) -> int | None:
    """The row that shows a stale gradient, -1 if the step began clean, or None if it does not tell."""
    updates, norms = state.updates, state.norms
    state.updates = len(frame.facts.get(Fact.APPLIED, ()))
    state.norms = _norms_by_optimizer(frame) if state.updates > 1 else []
    # An optimizer that sat the last step out has been accumulating.
    if not (carried := frame.facts.get(Fact.CARRIED_GRADIENT)) or not updates or updates != state.updates:
        return None
    for turn, (place, norm) in enumerate(carried.items()):
        # A later optimizer may be meant to apply what an earlier pass of the same step has left.
        if norm > 0 and (not turn or any(math.isclose(norm, last, rel_tol=SAME) for last in norms)):
            return place
    return -1


def _norms_by_optimizer(frame: Frame) -> list[float]:
    shown = (frame.updates >= 0) & (frame.gradients >= 0)
    _, owners = np.unique(frame.updates[shown], return_inverse=True)
    norms: list[float] = np.sqrt(np.bincount(owners, frame.rows["l2"][frame.gradients[shown]] ** 2)).tolist()
    return norms


def _by_values(frame: Frame, state: StaleGradientState) -> int | None:
    """The same from a dump, in which a gradient that was cleared ends up equal to the result of a backward call."""
    if state.previous is None:
        state.witnesses = _witnesses(frame)
    if not state.witnesses.size:
        return None
    last, state.weights = state.weights, frame.weight_print
    follows = state.previous == frame.step.iteration - 1
    # While the weights stay as they are, the job is accumulating.
    if not (follows and last and state.weights and last.which == state.weights.which and last != state.weights):
        return None
    stored, results = frame.places(state.witnesses)
    shown = (frame.magnitudes[stored] > 0) & (frame.magnitudes[results] > 0)
    shown &= frame.rows["count"][stored] == frame.rows["count"][results]
    if not shown.any():
        return None
    stored, results, values = stored[shown], results[shown], signatures(frame.rows)
    # A step with other calls numbers them otherwise, so the result may have another name.
    others = np.delete(values, stored)[np.delete(_is_result(frame), stored)]
    if np.isin(values[stored], others).any():
        return -1
    return int(stored[0]) if np.median(frame.rows["l2"][stored] / frame.rows["l2"][results]) > LARGER else None


def _is_result(frame: Frame) -> Mask:
    tensors = frame.rows["tensor"]
    return (frame.graph.roles()[tensors] == Role.GRADIENT) & frame.graph.calls.output[tensors]  # type: ignore[no-any-return]


def _witnesses(frame: Frame) -> Ids:
    """A weight that is used twice, or is not in the step's first backward pass, has no such pair and is left out."""
    computed_in = frame.graph.computed_in
    if frame.shows.has_edges:  # a static graph computes each gradient anew
        return NO_IDS
    places = np.flatnonzero(_is_result(frame) & (frame.rows["min"] < frame.rows["max"]))
    rows = list(zip(frame.rows["tensor"][places].tolist(), signatures(frame.rows)[places].tolist(), strict=True))
    results = {value: tensor for tensor, value in rows if not computed_in(tensor)}
    pairs = [(tensor, results[value]) for tensor, value in rows if value in results and computed_in(tensor)]
    return np.array(pairs, np.intp).T.copy()
