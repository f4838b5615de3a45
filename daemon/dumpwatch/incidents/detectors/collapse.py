"""The gradients are exactly 0 from some step on."""

import math

from msgspec import field
from msgspec.structs import replace

from dumpwatch.incidents.detectors.curves import zeros
from dumpwatch.incidents.detectors.curves.zeros import Zeros
from dumpwatch.incidents.detectors.detector import Detector, PatientLimits, State, Steps
from dumpwatch.incidents.detectors.frame import Frame

_HIDDEN_NAN = (
    "Some trainers, such as Hugging Face's, log a loss that is not finite as 0. Else every label may be masked."
)


class CollapseLimits(PatientLimits, frozen=True, kw_only=True):
    patience: Steps = 5


class CollapseState(State, kw_only=True):
    curves: Zeros = field(default_factory=Zeros)
    resumes_after: int | None = None
    """With `curves` from an earlier launch: they hold only if this one begins later than that one did."""


class Collapse(Detector[CollapseLimits, CollapseState]):
    limits_type = CollapseLimits
    state_type = CollapseState

    def look(self, frame: Frame, state: CollapseState) -> None:
        if not len(frame.curve):
            return
        iterations, losses, norms = (frame.curve[name].tolist() for name in ("iteration", "loss", "gradient_norm"))
        if state.resumes_after is not None and iterations[0] <= state.resumes_after:
            state.curves = Zeros()
        state.resumes_after = None
        for found in state.curves.advance(iterations, losses, norms, self.limits.patience):
            # Any other source would show a NaN as what it is.
            if (tensor := _subject(frame, found)) is None or not (found.confirmed or frame.parts.logged):
                continue
            finding = frame.finding_of(
                "collapse",
                tensor,
                _summary(found),
                iteration=found.onset,
                last_good_iteration=found.last_good,
                last_iteration=found.last,
                recovered_iteration=found.recovered,
                hits=found.points,
                severity="info" if found.has_converged or not found.confirmed else "warning",
                reason=_reason(frame, found),
            )
            state.put(-1 if state.is_open else None, finding if found.recovered is None else finding.closed())

    def bequeaths(self, state: CollapseState) -> bool:
        return state.curves.first is not None

    def inherit(self, state: CollapseState, earlier: CollapseState) -> None:
        state.curves = replace(earlier.curves, zeros=None, last_good=None)
        state.resumes_after = earlier.curves.first


def _subject(frame: Frame, found: zeros.Collapse) -> int | None:
    norm, loss = frame.parts.landmarks.gradient_norm, frame.parts.loss
    gradients = frame.parts.gradients[frame.parts.gradients >= 0][-1:].tolist()
    return next((each for each in (norm if found.of_gradients else None, loss, *gradients) if each is not None), None)


def _reason(frame: Frame, found: zeros.Collapse) -> str | None:
    if found.has_converged:
        return "The loss had fallen nearly to 0 before, so the model may just have learnt all its data."
    return _HIDDEN_NAN if frame.parts.logged and not (found.of_gradients and found.confirmed) else None


def _summary(found: zeros.Collapse) -> str:
    before = "" if math.isnan(found.before) else f", after {found.before:.3g}"
    subject = "gradient norm" if found.of_gradients else "loss"
    when = f"from iteration {found.onset} to {found.last}" if found.last > found.onset else f"in iteration {found.last}"
    too = ", and so was the loss" if found.of_gradients and not found.confirmed else ""
    hint = "" if found.confirmed else " Some trainers log a NaN loss that way."
    return f"The {subject} was exactly 0 {when}{before}{too}.{hint}"
