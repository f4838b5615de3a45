"""A rectifier gives nothing but zeros, from the start or from some step on."""

import math

import numpy as np
from msgspec import field

from dumpwatch.findings import Finding
from dumpwatch.graph import operators
from dumpwatch.graph.operators import plain
from dumpwatch.incidents.detectors.detector import Detector, PatientLimits, State, Steps
from dumpwatch.incidents.detectors.frame import RECTIFIERS, Frame, Ids, Mask, shows_any
from dumpwatch.incidents.detectors.memory import Streaks
from dumpwatch.incidents.detectors.wiring import LAYERS, Wiring

FAINT = 1e-6
"""Smooth rectifiers such as GELU approach zero from below."""
REDUCTIONS = frozenset(["mean", "sum", "reducemean", "reducesum", "square", "pow"])
NARROW = 8
"""A bottleneck of fewer units, as in a squeeze-and-excitation block, is dead by chance in many a sound network."""
_ON_THE_WAY = operators.VIEW | operators.SCALES | operators.ADDS
_FROM_START = "Check how the weights and the bias before it are initialised, and how its input is scaled."


class DeadActivationLimits(PatientLimits, frozen=True, kw_only=True):
    patience: Steps = 5
    history: Steps = 3


class DeadActivationState(State, kw_only=True):
    streaks: Streaks = field(default_factory=Streaks)
    excused: set[int] = field(default_factory=set)
    """The rectifiers whose zeros were found to be no fault."""


class DeadActivation(Detector[DeadActivationLimits, DeadActivationState]):
    limits_type = DeadActivationLimits
    state_type = DeadActivationState

    def look(self, frame: Frame, state: DeadActivationState) -> None:
        # ReLU turns NaN into 0, and a loss of 0 is a margin that has been met.
        if not shows_any(frame.rectifiers) or frame.ruined or frame.loss == 0:
            return
        ids, places, rows = frame.index.rectifiers, frame.rectifiers, frame.rows
        sizes = frame.magnitudes[places]
        dead = (sizes < FAINT) & ~(rows["max"][places] > 0)
        if dead.any():
            dead &= ~np.isin(ids, rows["tensor"][rows["max"] > 0])  # alive in another turn of a loop
        alive = (sizes >= 0) & ~dead
        due = state.streaks.advance(frame, ids, places, dead, alive, self.limits.patience)
        if due is None:
            return
        lived = state.streaks.sound_steps() >= self.limits.history
        if not state.is_open and (due := due & dead).any():
            # Without a past to depart from, it takes a weight that has lost its gradient to it.
            due &= lived | _has_starved_a_weight(frame)
            _excuse(frame, state, ids[due], places[due], lived[due])
        if state.excused:
            due &= ~np.isin(ids, list(state.excused))
        if state.begins(frame, due):
            first = state.streaks.first(due, places)
            state.put(None, _finding(frame, int(places[first]), state.streaks.onset(first), lived[first]))


def _has_starved_a_weight(frame: Frame) -> bool:
    sizes = frame.magnitudes[frame.gradients]
    return bool((sizes <= FAINT * np.fmax.reduce(sizes, initial=0)).any())


def _excuse(frame: Frame, state: DeadActivationState, ids: Ids, places: Ids, lived: Mask) -> None:
    wiring = None
    for tensor, place, has_lived in zip(ids.tolist(), places.tolist(), lived.tolist(), strict=True):
        if tensor not in state.excused:
            wiring = wiring or Wiring(frame)
            if not _is_a_fault(frame, wiring, place, has_lived):
                state.excused.add(tensor)


def _is_a_fault(frame: Frame, wiring: Wiring, place: int, has_lived: bool) -> bool:
    """What takes the result tells. If it is only summed, as in a hinge loss or a penalty, zero is the aim."""
    own = _calls_of(frame, wiring, int(frame.rows["tensor"][place]))
    later = wiring.reach(own).keys() - own
    shape = frame.index.catalog.layouts[frame.rows["layout"][place]].shape
    if not later:
        return has_lived and (len(shape) > 2 or not _is_summed_next(frame, place))
    if any(wiring.has(call, LAYERS) for call in later):
        return has_lived or abs(math.prod(shape[1:] or shape)) >= NARROW or -1 in shape[1:]

    def hands_on(call: int) -> bool:
        return wiring.has(call, _ON_THE_WAY) or wiring.name(call) in RECTIFIERS

    takers = [call for call in wiring.reach(own, hands_on).keys() - own if not hands_on(call)]
    return any(wiring.name(call) not in REDUCTIONS for call in takers)


def _calls_of(frame: Frame, wiring: Wiring, tensor: int) -> set[int]:
    """A source that traces only some steps samples a rectifier in the others under a name that has no edges."""
    declarations = frame.index.catalog.declarations
    if not (own := declarations.get(tensor)) or own.feeders is not None:
        return {wiring.maker(tensor)}
    if own.concerns is not None:
        return {wiring.call(own.concerns)}
    others = ((other, declarations.get(other)) for other in frame.index.rectifiers.tolist())
    return {wiring.call(other) for other, its in others if its and (its.module, its.frames) == (own.module, own.frames)}


def _is_summed_next(frame: Frame, place: int) -> bool:
    """Where nothing is seen to take it, the order of execution is all that there is to go by."""
    later = (plain(frame.tensor(other).op_type) for other in range(place, len(frame.rows)))
    return next((name for name in later if name not in RECTIFIERS), "") in REDUCTIONS


def _finding(frame: Frame, place: int, onset: dict[str, int], has_lived: bool) -> Finding:
    summary = (
        f"{frame.called(place)} has let nothing through since iteration {onset['iteration']}, "
        "so no gradient passes it either."
    )
    own, reason = frame.operator(place), None
    if frame.tensor(own[0]).io == "input" and (highest := frame.rows["max"][own[0]]) < 0:
        cause = "a large update or a shifted bias" if has_lived else "a bias that starts too low"
        reason = f"Its input is at most {highest:.3g}; {cause} is the usual cause."
    details = {"reason": reason, "advice": None if has_lived else _FROM_START, "evidence": frame.observe(*own)}
    return frame.finding("dead_activation", place, summary, **details, **onset)
