"""Fills the step in the making with what its passes and updates leave behind."""

from __future__ import annotations

import math

from .. import facts
from ..format import NORM
from ..iterations import Iterations
from ..records import Place
from ..trace import Trace
from . import measure
from .forward import MAX_FINGERPRINTS, Forward
from .inquiry import Findings, Inquiry
from .measure import Transfer
from .passes import Pass, all_finite, measure_groups
from .phase import Phase
from .updates import Cause, Update
from .weights import Group, Weights


class Ledger:
    def __init__(self, forward: Forward, weights: Weights, iterations: Iterations) -> None:
        self._forward, self._weights, self._iterations = forward, weights, iterations
        self.inquiry = Inquiry(forward, weights, iterations)
        self.last: Pass | None = None
        """The latest that the step has recorded."""
        self._updates: list[Update] = []
        """Those whose numbers are still on their way."""
        self._spoilt: set[str] = set()
        """The weights that are not finite."""
        self._knows_weights = False
        self._recorded: set[int | None] = set()
        """The groups that the step has gradients of."""
        self._fingerprint = 0

    def examine(self, phase: Phase, is_final: bool) -> Findings | None:
        """`is_final` says that the gradients are about to be applied."""
        if phase.passes and phase.findings is None:
            self.wait_for(phase.passes[-1].transfer)
            if not self._knows_weights:
                self._note_initial_weights(phase)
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
        norms, transfer = measure_groups([group], gradients=True)
        self.wait_for(transfer)
        findings = self.examine(phase, is_final=True)
        trace = (findings and findings.trace) or Trace(self.inquiry.counts.copy())
        if phase.spoilt_by_hand(group, phase.passes[-1].gradient_norms(group), norms.of(group, transfer), trace):
            phase.findings = Findings(trace, True)

    def wait_for(self, transfer: Transfer) -> None:
        """A step's one wait for the device. All earlier transfers have then arrived too."""
        transfer.read()
        self.collect(wait=True)

    def _note_initial_weights(self, phase: Phase) -> None:
        """An update is not to blame for a weight that was bad before it."""
        self._knows_weights = True
        norms, transfer = measure_groups(self._weights.groups, gradients=False)
        for group in self._weights.groups:
            found = norms.of(group, transfer)
            self._spoilt.update(name for name, norm in zip(group.names, found) if not math.isfinite(norm))
            if all_finite(found) and not phase.was_updated_unseen(self._weights):
                self._iterations.step.add(Place.FACTS, group.initial(), NORM, found)

    def record(self, phase: Phase, groups: list[Group]) -> None:
        """The passes of an examined phase, and the gradients that these groups have after them."""
        step = self._iterations.step
        if phase.passes and phase.findings:
            number = (groups[0].number or 0) if groups else 0
            self.inquiry.record(phase.passes, phase.findings, phase.clips, number)
            self.last = phase.passes[-1]
            step.facts[facts.MICRO_BATCHES] = step.facts.get(facts.MICRO_BATCHES, 0) + len(phase.passes)
            if self.last.scale:
                step.facts[facts.LOSS_SCALE] = self.last.scale
            for each in phase.passes:
                self._fingerprint = measure.fingerprint(each.samples, self._fingerprint)
                each.target = None
        for group in groups:
            if self._record_gradients(group) and (carried := phase.carried_norm(group)) is not None:
                step.facts[facts.of_optimizer("carried_gradient", group.number or 0)] = carried

    def _record_gradients(self, group: Group) -> bool:
        """Backwards, which is about the order in which they were computed."""
        if not self.last or group not in self.last.groups:
            return False
        self._recorded.add(group.number)
        self._iterations.step.add(Place.GRADIENTS, group.gradients[::-1], NORM, self.last.true_norms(group)[::-1])
        return True

    def note_modes(self, is_training: bool | None) -> None:
        step = self._iterations.step
        if is_training is not None:
            step.facts[facts.TRAINING_MODE] = is_training
        for model in self._weights.models:
            step.facts[facts.of_model("modal_modules_in_eval", model.name)] = model.in_eval_mode(modal=True)
            if self._iterations.is_survey:
                step.facts[facts.of_model("modules_in_eval", model.name)] = model.in_eval_mode(modal=False)

    def begin_update(self, group: Group, cause: Cause, last: Pass | None) -> Update:
        update = Update(self._iterations, group, cause)
        if last and group in last.groups and all_finite(norms := last.true_norms(group)):
            update.gradients = norms
        update.is_skipped = bool(last and last.scale) and update.gradients is None
        return update

    def end_update(self, update: Update, has_stepped: bool) -> None:
        applied = has_stepped and not update.is_skipped
        update.gradients = update.gradients if applied else None
        self._iterations.step.facts[facts.of_optimizer("applied", update.group.number or 0)] = applied
        if update.group.tensors:
            update.finish()
            self._updates.append(update)

    def end_iteration(self) -> None:
        iterations, forward, step = self._iterations, self._forward, self._iterations.step
        for group in self._weights.groups:
            unrecorded = group.number is None and None not in self._recorded
            if unrecorded and self._record_gradients(group) and iterations.shows_weights:
                self._updates.append(update := Update(iterations, group, Cause("update", ())))
                update.finish()
        counts = {
            facts.BATCH_FINGERPRINT: self._fingerprint,
            facts.BATCH_RECEIVED: forward.has_received,
            facts.EVALUATIONS: forward.evaluations,
        }
        step.facts.update({fact: count for fact, count in counts.items() if count})
        forward.evaluations, forward.has_received, forward.wanted_fingerprints = 0, False, MAX_FINGERPRINTS
        self._recorded, self._fingerprint, self.last = set(), 0, None
        urgent = iterations.is_urgent
        iterations.end()
        self.collect(wait=urgent)
        self.inquiry.end_iteration()

    def collect(self, wait: bool) -> None:
        """Finish the steps whose updates' numbers have arrived."""
        while self._updates and (wait or self._updates[0].transfer.has_arrived):
            spoils = self._updates.pop(0).record(self._spoilt)
            self.inquiry.is_ruined = bool(self._spoilt)
            self._iterations.write(urgent=spoils)
