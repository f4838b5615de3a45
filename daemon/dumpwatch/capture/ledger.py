"""Fills the step in the making with what its passes and updates leave behind."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from . import facts
from .format import NORM
from .framework import Transfer
from .inquiry import Clip, Findings, Forward, Inquiry
from .iterations import Iterations
from .passes import Pass, all_finite, measure_groups
from .records import Place, Series
from .updates import Cause, Update
from .weights import Group, Weights


class Ledger:
    def __init__(self, forward: Forward, weights: Weights, iterations: Iterations) -> None:
        self._weights, self._iterations = weights, iterations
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

    def wait_for(self, transfer: Transfer) -> None:
        """A step's one wait for the device. All earlier transfers have then arrived too."""
        transfer.read()
        self.collect(wait=True)

    def note_initial_weights(self, are_untouched: bool) -> None:
        """An update is not to blame for a weight that was bad before it."""
        if self._knows_weights:
            return
        self._knows_weights = True
        norms, transfer = measure_groups(self._weights.measure, self._weights.groups, gradients=False)
        for group in self._weights.groups:
            found = norms.of(group, transfer)
            self._spoilt.update(name for name, norm in zip(group.names, found) if not math.isfinite(norm))
            if all_finite(found) and are_untouched:
                self._iterations.step.add(Place.FACTS, group.initial(), NORM, found)

    def record(
        self, passes: list[Pass], findings: Findings | None, clips: Sequence[Clip], groups: list[Group]
    ) -> list[Group]:
        """Examined passes, and the gradients that these groups have after them. Gives the groups that had any."""
        step = self._iterations.step
        if passes and findings:
            number = (groups[0].number or 0) if groups else 0
            self.inquiry.record(passes, findings, clips, number)
            self.last = passes[-1]
            step.facts[facts.MICRO_BATCHES] = step.facts.get(facts.MICRO_BATCHES, 0) + len(passes)
            if self.last.scale:
                step.facts[facts.LOSS_SCALE] = self.last.scale
            for each in passes:
                self._fingerprint = self._weights.measure.fingerprint(each.samples, self._fingerprint)
                each.target = None
        return [group for group in groups if self._record_gradients(group)]

    def _record_gradients(self, group: Group) -> bool:
        """Backwards, which is about the order in which they were computed."""
        if not self.last or group not in self.last.groups:
            return False
        self._recorded.add(group.number)
        self._iterations.step.add(Place.GRADIENTS, group.gradients[::-1], NORM, self.last.true_norms(group)[::-1])
        return True

    def note_modes(self, is_training: bool | None, in_eval: int = 0) -> None:
        """`in_eval` counts the outermost modules that have trainable weights, and ran in eval mode."""
        step = self._iterations.step
        if is_training is not None:
            step.facts[facts.TRAINING_MODE] = is_training
        if in_eval:
            step.facts[facts.TRAINED_IN_EVAL] = max(in_eval, step.facts.get(facts.TRAINED_IN_EVAL, 0))
        if self._iterations.is_survey and any(model.splits_data for model in self._weights.models):
            step.facts[facts.DATA_PARALLEL] = 1
        for model in self._weights.models:
            step.facts[facts.of_model("modal_modules_in_eval", model.name)] = model.in_eval_mode(modal=True)
            if self._iterations.is_survey:
                step.facts[facts.of_model("modules_in_eval", model.name)] = model.in_eval_mode(modal=False)

    def begin_update(self, group: Group, cause: Cause, last: Pass | None) -> Update:
        update = Update(self._iterations, group, cause)
        if last and group in last.groups and all_finite(norms := last.true_norms(group)):
            update.gradients = norms
        update.is_skipped = bool(last and last.is_scaled) and update.gradients is None
        return update

    def end_update(self, update: Update, has_stepped: bool) -> None:
        applied = has_stepped and not update.is_skipped
        update.gradients = update.gradients if applied else None
        self._iterations.step.facts[facts.of_optimizer("applied", update.group.number or 0)] = applied
        if update.group.tensors:
            update.finish()
            self._updates.append(update)

    def end_iteration(self, counts: Mapping[Series, int]) -> None:
        """`counts` are facts that are written unless they are 0."""
        iterations, step = self._iterations, self._iterations.step
        for group in self._weights.groups:
            unrecorded = group.number is None and None not in self._recorded
            if unrecorded and self._record_gradients(group) and iterations.shows_weights:
                self._updates.append(update := Update(iterations, group, Cause("update", ())))
                update.finish()
        counts = {facts.BATCH_FINGERPRINT: self._fingerprint, **counts}
        step.facts.update({fact: count for fact, count in counts.items() if count})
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
