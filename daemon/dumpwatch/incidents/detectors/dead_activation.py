"""A rectifier that used to let values through now gives nothing but zeros."""

import numpy as np
from msgspec import field

from dumpwatch.graph.operators import plain
from dumpwatch.incidents.detectors.detector import Detector, PatientLimits, State, Steps
from dumpwatch.incidents.detectors.frame import RECTIFIERS, Frame
from dumpwatch.incidents.detectors.memory import Streaks

FAINT = 1e-6
"""Smooth rectifiers such as GELU approach zero from below."""
REDUCTIONS = frozenset(["mean", "sum", "reducemean", "reducesum", "square", "pow"])


class DeadActivationLimits(PatientLimits, frozen=True, kw_only=True):
    patience: Steps = 5
    history: Steps = 3


class DeadActivationState(State, kw_only=True):
    streaks: Streaks = field(default_factory=Streaks)


class DeadActivation(Detector[DeadActivationLimits, DeadActivationState]):
    limits_type = DeadActivationLimits
    state_type = DeadActivationState

    def look(self, frame: Frame, state: DeadActivationState) -> None:
        # ReLU turns NaN into 0, and a loss of 0 is a margin that has been met.
        if not len(frame.rectifiers) or frame.ruined or frame.loss == 0:
            return
        ids, places, rows = frame.index.rectifiers, frame.rectifiers, frame.rows
        sizes = frame.magnitudes[places]
        dead = (sizes < FAINT) & ~(rows["max"][places] > 0)
        if dead.any():
            dead &= ~np.isin(ids, rows["tensor"][rows["max"] > 0])  # alive in another turn of a loop
        alive = (sizes >= 0) & ~dead
        due = state.streaks.advance(frame, ids, places, dead, alive, self.limits.patience, self.limits.history)
        if due is None:
            return
        if not state.is_open:
            due &= dead
            due[due] = [not _is_penalty(frame, place) for place in places[due]]
        if state.begins(frame, due):
            first = state.streaks.first(due, places)
            place, onset = int(places[first]), state.streaks.onset(first)
            summary = (
                f"{frame.tensor(place).node} has let nothing through since iteration {onset['iteration']}, "
                "so no gradient passes it either."
            )
            own = frame.operator(place)
            reason = None
            if frame.tensor(own[0]).io == "input" and (highest := rows["max"][own[0]]) < 0:
                reason = f"Its input is at most {highest:.3g}; a large update or a shifted bias is the usual cause."
            evidence = frame.observe(*own)
            state.put(None, frame.finding("dead_activation", place, summary, reason=reason, evidence=evidence, **onset))


def _is_penalty(frame: Frame, place: int) -> bool:
    """Whether the output is summed at once, as in a hinge loss, where zero is the aim. Pooling has more dimensions."""
    if len(frame.index.catalog.layouts[frame.rows["layout"][place]].shape) > 2:
        return False
    later = (plain(frame.tensor(other).op_type) for other in range(place, len(frame.rows)))
    return next((name for name in later if name not in RECTIFIERS), "") in REDUCTIONS
