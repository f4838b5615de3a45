"""Training goes on in eval mode after a validation."""

import re
from collections import defaultdict

import numpy as np

from dumpwatch.findings import Finding
from dumpwatch.graph.operators import plain
from dumpwatch.incidents.detectors.detector import Detector, PatientLimits, State, Steps
from dumpwatch.incidents.detectors.frame import Frame, Ids
from dumpwatch.roles import Declaration, Fact

Modes = tuple[float, float]
"""How many trained models are in eval mode, and how many layers that compute something else for it."""

_DROPOUT = re.compile(r"dropout(\dd)?")


class EvalModeLimits(PatientLimits, frozen=True, kw_only=True):
    patience: Steps = 3


class EvalModeState(State, kw_only=True):
    usual: Modes | None = None
    """Before the lapse."""
    onset: int = 0
    length: int = 0


class EvalMode(Detector[EvalModeLimits, EvalModeState]):
    limits_type = EvalModeLimits
    state_type = EvalModeState

    def look(self, frame: Frame, state: EvalModeState) -> None:
        is_stated = Fact.TRAINING_MODE in frame.facts
        if not (modes := _as_stated(frame) if is_stated else _by_dropout(frame)):
            return
        (models, layers), iteration = modes, frame.step.iteration
        # A job that starts in eval mode, or is seen to change to it with no validation, means to.
        is_meant = is_stated and not (state.length or frame.total(Fact.EVALUATIONS))
        if not state.usual or models <= state.usual[0] or is_meant:
            state.usual, state.length = modes, 0
            state.close()
            return
        state.onset, state.length = state.onset if state.length else iteration, state.length + 1
        if state.length < self.limits.patience:
            return
        if state.episodes:  # a job that calls `train` once an epoch has one bug, however often it shows
            state.extend(-1, iteration)
        elif not is_stated:
            state.put(None, _of_dropout(frame, state))
        elif state.length == self.limits.patience and (reason := _consequence(frame, layers - state.usual[1])):
            state.put(None, _of_mode(frame, state, reason))


def _as_stated(frame: Frame) -> Modes:
    models = frame.total(Fact.TRAINED_IN_EVAL) or float(not frame.total(Fact.TRAINING_MODE))
    return models, frame.total(Fact.MODAL_MODULES_IN_EVAL)


def _by_dropout(frame: Frame) -> Modes | None:
    """A dump has no modes. It shows eval mode when every call of dropout returns just what it was given."""
    if frame.facts or frame.ruined or not len(frame.gradients) or not (pairs := frame.once(_dropouts)).size:
        return None
    places = frame.places(pairs)
    given, returned = np.abs(frame.rows["l2"][places[:, (frame.magnitudes[places] > 0).all(axis=0)]])
    return (float((given == returned).all()), 0) if len(given) and (given > 0).all() else None


def _dropouts(frame: Frame) -> Ids:
    """Two lines: the input and the output of each forward call."""
    ends: dict[int, dict[str, int]] = defaultdict(dict)
    calls = frame.graph.calls.call
    for number, tensor in enumerate(frame.index.catalog.tensors.values[: len(calls)]):
        if not tensor.slot and _DROPOUT.fullmatch(plain(tensor.op_type)) and not frame.graph.forward_of(number):
            ends[calls[number]][tensor.io] = number
    return np.array([(own["input"], own["output"]) for own in ends.values() if len(own) == 2], np.intp).T


def _consequence(frame: Frame, layers: float) -> str | None:
    """None for a model that computes the same in both modes."""
    if layers > 0:
        count = "1 layer computes" if layers == 1 else f"{layers:.0f} layers compute"
        return f"{count} something else in eval mode: dropout drops nothing, and batch norm keeps its old statistics."
    catalog = frame.index.catalog
    drops = any(_drops(catalog.tensors[tensor].op_type, own) for tensor, own in catalog.declarations.items())
    return "The model calls dropout, which drops nothing in eval mode." if drops else None


def _drops(op_type: str, call: Declaration) -> bool:
    """Whether a traced call was one of dropout, or of attention with dropout, at a rate above 0."""
    arguments = dict(call.arguments)
    rate = arguments.get("p", arguments.get("1")) if _DROPOUT.fullmatch(plain(op_type)) else arguments.get("dropout_p")
    return rate not in (None, "0", "0.0") and arguments.get("training", arguments.get("2")) != "False"


def _of_mode(frame: Frame, state: EvalModeState, reason: str) -> Finding:
    place = next(iter(frame.facts.get(Fact.TRAINED_IN_EVAL) or frame.facts[Fact.TRAINING_MODE]))
    summary = f"The model was left in eval mode by a validation, and has trained in it since iteration {state.onset}."
    details = {"iteration": state.onset, "hits": state.length, "evidence": frame.observe(place)}
    return frame.finding("eval_mode", place, summary, reason=reason, **details)


def _of_dropout(frame: Frame, state: EvalModeState) -> Finding:
    places = frame.places(frame.once(_dropouts)[1])
    place = int(places[places >= 0].min())
    summary = f"No dropout has dropped anything since iteration {state.onset}, while training goes on."
    reason = "A validation that leaves the model in eval mode is the usual cause."
    details = {"iteration": state.onset, "hits": state.length, "evidence": frame.observe(*frame.operator(place))}
    return frame.finding("eval_mode", place, summary, reason=reason, **details)
