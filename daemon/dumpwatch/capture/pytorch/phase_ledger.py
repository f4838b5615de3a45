"""Has the passes of a phase examined and recorded."""

from __future__ import annotations

from .. import facts
from ..inquiry import Findings
from ..iterations import Iterations
from ..ledger import Ledger
from ..passes import measure_groups
from ..trace import Trace
from ..weights import Group, Weights
from . import measure
from .forward import Forward
from .phase import Phase


class PhaseLedger(Ledger):
    def __init__(self, forward: Forward, weights: Weights, iterations: Iterations) -> None:
        super().__init__(forward, weights, iterations)
        self._forward = forward

    def examine(self, phase: Phase, is_final: bool) -> Findings | None:
        """`is_final` says that the gradients are about to be applied."""
        if phase.passes and phase.findings is None:
            self.wait_for(phase.passes[-1].transfer)
            if not self._knows_weights:
                self.note_initial_weights(not phase.was_updated_unseen(self._weights))
            for each in phase.passes if phase.was_updated_unseen(self._weights) else ():
                each.target = None
            began_earlier = any(self._forward.tape.origin(each) for each in phase.arrivals)
            phase.findings = self.inquiry.examine(phase.passes, phase.live, is_final, began_earlier)
        return phase.findings

    def is_known_bad(self, phase: Phase) -> bool:
        """Without waiting for the device. What a loss scaler will skip can wait."""
        last = phase.passes[-1]
        if last.is_scaled or not last.transfer.has_arrived or self.inquiry.is_sound(last):
            return False
        return self.inquiry.may_replay

    def examine_again(self, phase: Phase, group: Group) -> None:
        """The job's own code may have scaled, averaged or replaced the gradients since they were measured."""
        if not phase.has_written_to(group):
            return
        norms, transfer = measure_groups(measure, [group], gradients=True)
        self.wait_for(transfer)
        findings = self.examine(phase, is_final=True)
        trace = (findings and findings.trace) or Trace(self.inquiry.counts.copy())
        if phase.spoilt_by_hand(group, phase.passes[-1].gradient_norms(group), norms.of(group, transfer), trace):
            phase.findings = Findings(trace, True)

    def record_phase(self, phase: Phase, groups: list[Group]) -> None:
        for group in self.record(phase.passes, phase.findings, phase.clips, groups):
            if (carried := phase.carried_norm(group)) is not None:
                self._iterations.step.facts[facts.of_optimizer("carried_gradient", group.number or 0)] = carried
