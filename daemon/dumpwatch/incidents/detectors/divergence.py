"""The curves go wrong with no leap."""

from msgspec import field

from dumpwatch.incidents.detectors import memory
from dumpwatch.incidents.detectors.curves import drift
from dumpwatch.incidents.detectors.curves.drift import Drift
from dumpwatch.incidents.detectors.detector import Detector, Factor, Limits, State
from dumpwatch.incidents.detectors.frame import Frame

_SUMMARIES: dict[drift.Rule, str] = {
    "stalls": "The loss stalled near {loss:.3g}, while the gradient norm climbed from {before:.3g} to {now:.3g}.",
    "turns_up": "The loss turned back up, from {before:.3g} to {now:.3g}.",
    "grows": "The loss grew from {before:.3g} at the start to {now:.3g}.",
    "swings": "The loss swung by {now:.3g} about {loss:.3g}, where it used to move by {before:.3g}.",
}


class DivergenceLimits(Limits, frozen=True, kw_only=True):
    loss_factor: Factor = 1.1
    gradient_factor: Factor = 6.0


class DivergenceState(State, kw_only=True):
    curves: Drift = field(default_factory=Drift)
    loss_tensor: int | None = None
    earlier: Drift | None = None
    """An earlier launch's, until this one's first point shows whether it resumes."""


class Divergence(Detector[DivergenceLimits, DivergenceState]):
    limits_type = DivergenceLimits
    state_type = DivergenceState

    def look(self, frame: Frame, state: DivergenceState) -> None:
        lines, loss = frame.lines, frame.parts.loss
        if not lines.losses or loss is None:
            return
        if state.loss_tensor != loss:
            state.close()
            state.loss_tensor, state.curves, state.earlier = loss, Drift(), None
        if state.earlier:
            state.curves, state.earlier = state.earlier.resume(lines.iterations[0]), None
        state.curves.shape.contested |= frame.is_contested
        limits = drift.Limits(self.limits.loss_factor, self.limits.gradient_factor)
        for found in state.curves.advance(*lines, limits):
            summary = _SUMMARIES[found.rule].format(loss=found.loss, before=found.before, now=found.now)
            finding = frame.finding_of(
                "divergence",
                loss,
                summary,
                iteration=found.onset,
                last_good_iteration=found.last_good,
                last_iteration=lines.iterations[-1] if found.recovered is None else found.last,
                recovered_iteration=found.recovered,
            )
            state.put(-1 if state.is_open else None, finding if found.recovered is None else finding.closed())

    def bequeaths(self, state: DivergenceState) -> bool:
        return bool(state.curves.levels or state.earlier)

    def inherit(self, state: DivergenceState, earlier: DivergenceState) -> None:
        state.loss_tensor = earlier.loss_tensor
        state.earlier = memory.decode(memory.encode(earlier.earlier or earlier.curves), Drift)
