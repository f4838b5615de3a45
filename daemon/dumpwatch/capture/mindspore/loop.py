"""Follows the job's training loop: its passes, its updates, and where one iteration ends."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from mindspore import communication

from ... import probe
from .. import facts
from ..checkpoints import Checkpoints
from ..format import NO_GRADIENT
from ..framework import Module, Tensor
from ..identity import ByIdentity
from ..inquiry import Findings
from ..iterations import FIRST_SURVEYS, Iterations
from ..ledger import Ledger
from ..passes import Pass, all_finite, measure_groups, rule_out_overflow
from ..records import Step
from ..rounds import Rounds
from ..session import SESSION
from ..trace import Trace
from ..updates import Cause, Update
from ..weights import Group, Weights
from . import cells, measure
from .calls import Call
from .cells import OPTIMIZERS, Optimizer
from .forward import Forward
from .gate import GATE, STACKS
from .tracer import Tracer

MAX_PASSES = 4096
"""After so many with no update, an iteration ends anyway."""

SPOILT_LATER = "its gradients went bad only on their way from the backward pass to the optimizer"


class Loop:
    """One launch. `count` gives the job's own number of the step, where `Model.train` keeps one."""

    def __init__(self, count: Callable[[], int | None], earlier: ByIdentity[bool]) -> None:
        """`earlier` has the optimizers that this launch, or one before it, has found."""
        self.forward, self.iterations, self.checkpoints = Forward(), Iterations(SESSION), Checkpoints()
        self.weights = Weights(measure, self._let_go, lambda: GATE.hidden > 0)
        self.ledger = Ledger(self.forward, self.weights, self.iterations)
        self.passes: list[Pass] = []
        """Since the last update."""
        self.evaluations = 0
        self.count = count
        self.rounds = Rounds()
        self._earlier, self._optimizers = earlier, ByIdentity[Optimizer]()
        self._known: set[int] = set()
        """The ids of the weights whose cells and optimizers have been looked for."""
        self.findings: Findings | None = None
        """Set once the passes so far have been examined. The first fault is the one to tell."""
        self.replayed: Pass | None = None
        """A compiled step's pass as a replay made it, which has the gradients."""
        self._live: Trace | None = None
        self._gradients: Sequence[Any] = ()
        """As the last backward pass gave them."""
        self._unclipped: Sequence[Any] = ()
        self.usual_passes = 1
        """How many led to the last update."""
        self._unreached: set[str] = set()
        """The weights to which the last trace showed no way from the loss."""
        self._by_hand: list[Update] = []
        self.ranks = 1

    @property
    def updates_made(self) -> int:
        return self.iterations.number + bool(self.rounds.stepped or self._by_hand)

    def _let_go(self) -> None:
        self._known.clear()
        for each in self.passes:
            each.target = None

    # Models and optimizers

    def is_other_training(self, weights: Sequence[Tensor]) -> bool:
        """A new model with a new optimizer, as in the next fold of a cross-validation, is a new launch."""
        if self.iterations.done < FIRST_SURVEYS or not self._known.isdisjoint(map(id, weights)):
            return False
        ids = set(map(id, weights))
        new = (each for each in cells.search() if isinstance(each, OPTIMIZERS) and not self._earlier.get(each))
        return any(not ids.isdisjoint(map(id, each.parameters)) for each in new) and ids.isdisjoint(
            self.weights.trained_ids()
        )

    def find(self, weights: Sequence[Tensor] = (), anyway: bool = False) -> None:
        """Look for the cells and optimizers of these weights, and for any new optimizer."""
        if not anyway and self._known.issuperset(map(id, weights)):
            return
        found = cells.search()
        for cell in found:
            if isinstance(cell, OPTIMIZERS) and not self._earlier.get(cell) and hasattr(cell, "parameters"):
                self.optimizer(cell)
        groups = [*(each.weights for each in self.weights.optimizers), list(weights)]
        for owner in (owner for group in groups for owner in cells.owners_of(group, found)):
            self.weights.add_model(self.forward.models.of(owner))
        if weights and not self.weights.optimizers:
            self.weights.add_loose(list(weights))
        self._known.update(id(each) for group in groups for each in group)
        self.weights.update(anyway=True)

    def optimizer(self, cell: Module) -> Optimizer:
        if (optimizer := self._optimizers.get(cell)) is None:
            optimizer = self._optimizers.put(cell, Optimizer(cell))
            self._earlier.put(cell, True)
            self.weights.add_optimizer(optimizer)
        return optimizer

    def names_of(self, weights: Sequence[Tensor]) -> dict[str, Tensor]:
        names = self.weights.names()
        return {names.get(id(each), f"unnamed_{at}"): each for at, each in enumerate(weights)}

    def take_number(self) -> None:
        """After a resume, the job's own count is that of `Model.train`, or else the optimizer's."""
        if not self.iterations.has_begun:
            self.iterations.number = self.count() or max((e.steps_taken() for e in self.weights.optimizers), default=0)

    def begin_launch(self) -> None:
        if not self.iterations.has_begun:
            self.take_number()
            joined = communication.GlobalComm.INITED
            rank, self.ranks = (
                (communication.get_rank(), communication.get_group_size())
                if joined
                else (probe.own_rank(), probe.rank_count())
            )
            self.iterations.begin_launch(rank, self.ranks)

    # Passes

    def before_forward(self, call: Call, has_optimizer: bool) -> None:
        forward, inquiry = self.forward, self.ledger.inquiry
        self.end_if_abandoned()
        if has_optimizer and not self.weights.optimizers and not self.iterations.has_begun:
            self.find(anyway=True)
        self.take_number()
        forward.outputs.take()
        trains = self.iterations.has_begun or bool(self.weights.optimizers)
        in_full = self.iterations.is_chosen or inquiry.wants_live_trace
        forward.call, forward.live = call, None
        forward.surveys = trains and self.iterations.is_survey and not self.passes
        if in_full or (trains and inquiry.needs_graph and not self.passes):
            # A forward pass that is never differentiated leaves no rows.
            trace = Trace(self._live.counts.copy() if self._live else inquiry.counts.copy())
            forward.live = Tracer(trace, forward.models, not in_full)
            forward.live.name(self.names_of([each for group in self.weights.groups for each in group.tensors]))
            forward.live.take_batch((call.args, call.kwargs))

    def add_pass(self, call: Call, roots: list[Tensor], weights: Sequence[Tensor], gradients: Sequence[Any]) -> None:
        forward, inquiry = self.forward, self.ledger.inquiry
        self.begin_launch()
        self._release_sound_passes()
        if not self.passes:
            self.weights.update()
            self.note_modes()
            self.ledger.note_initial_weights(True)
        each = self.measure_pass(call, roots, weights, gradients)
        if live := forward.live:
            self._live = self._live.extended(live.trace) if self._live else live.trace
            each.is_traced = True
            reached = live.trace.gradients.keys()
            self._unreached = (self._unreached | {name for group in each.groups for name in group.names}) - reached
        inquiry.needs_graph &= not call.has_compiled  # a sound step is not run twice for its graph alone
        forward.call, forward.live, call.result = None, None, None
        self.passes.append(each)
        self._gradients, self._unclipped = gradients, ()
        if not (self.findings and self.findings.is_fault):
            self.findings = None
        # The job may stop at what it sees. What a loss scaler will skip can wait.
        if each.transfer.has_arrived and not inquiry.is_sound(each) and (each.has_bad_loss or not each.is_scaled):
            self._examine(is_final=not each.has_bad_loss)
        if not self.weights.optimizers:
            self._examine(is_final=True)
            self.record(each.groups)
            self._by_hand = [
                self.ledger.begin_update(group, Cause("update", call.stack), each) for group in each.groups
            ]

    def measure_pass(
        self, call: Call, roots: list[Tensor], weights: Sequence[Tensor], gradients: Sequence[Any]
    ) -> Pass:
        self._offer(weights, gradients)
        groups = [
            each for each in self.weights.groups if not measure.GRADIENTS.keys().isdisjoint(map(id, each.tensors))
        ]
        losses, scale = measure.means(roots), call.scale
        if call.derivative and (sense := measure.first_floating(call.derivative.sense)) is not None:
            # Here the gradients are scaled, and the loss is not.
            scale = next(iter(measure.means([sense])), None) if sense.size == 1 else None
            scale = None if isinstance(scale, float) and not 1 < scale < math.inf else scale
            losses = losses if scale is None else [each * scale for each in losses]
        each = Pass(call, losses, groups, self.weights.statistics, self.forward.outputs.take(), scale)
        each.has_compiled, each.samples, each.is_reduced = call.has_compiled, call.samples, self.ranks > 1
        return each

    @staticmethod
    def _offer(weights: Sequence[Tensor], gradients: Sequence[Any]) -> None:
        """A sparse gradient is measured by its values."""
        measure.GRADIENTS.clear()
        for weight, given in zip(weights, gradients):
            if measure.is_tensor(each := given) or measure.is_tensor(each := getattr(given, "values", None)):
                measure.GRADIENTS[id(weight)] = each

    def is_model(self, cell: Module) -> bool:
        return any(each.root() is cell for each in self.weights.models)

    def models_in_eval(self) -> int:
        return sum(not root.training for model in self.weights.models if (root := model.root()) is not None)

    def note_modes(self) -> None:
        count, in_eval = len(self.weights.models), self.models_in_eval()
        self.ledger.note_modes(in_eval < count if count else None, in_eval if count > 1 else 0)

    def _release_sound_passes(self) -> None:
        """With them go their batches and dropout masks, unless a trace of them may still be wanted."""
        for each in self.passes[-1:] if not self.iterations.is_chosen else ():
            if each.transfer.has_arrived and self.ledger.inquiry.is_sound(each):
                each.target = None

    def _examine(self, is_final: bool) -> Findings | None:
        if self.passes and self.findings is None:
            self.ledger.wait_for(self.passes[-1].transfer)
            self.findings = self.ledger.inquiry.examine(self.passes, self._live, is_final, began_earlier=False)
        return self.findings

    def record(self, groups: list[Group]) -> None:
        self._mark_unreached()
        self.ledger.record(self.passes, self.findings, (), groups)
        self.passes, self.findings, self._live, self._gradients, self._unclipped = [], None, None, (), ()
        self.replayed = None
        measure.GRADIENTS.clear()

    def _mark_unreached(self) -> None:
        """MindSpore gives zeros where PyTorch gives no gradient. Only a trace tells them from a gradient of zero."""
        for last in self.passes[-1:] if self._unreached else ():
            for group in last.groups:
                norms = last.gradient_norms(group)
                for at in (at for at, name in enumerate(group.names) if name in self._unreached and norms[at] == 0):
                    norms[at] = NO_GRADIENT

    # The update

    def before_clipping(self, gradients: Sequence[Any]) -> None:
        self._unclipped = self._unclipped or gradients

    def before_update(self, optimizer: Optimizer, gradients: Sequence[Any] | None) -> Update | None:
        """`gradients` is None if compiled code hands them to the optimizer."""
        self.find(optimizer.weights)
        self.weights.update()
        if id(optimizer) in self.rounds.stepped:
            self.end_iteration()
        group = self.weights.group_of(optimizer)
        if group is None or not group.names:
            return None
        last = self.passes[-1] if self.passes else self.ledger.last
        if gradients is not None and (last is None or group not in last.groups):
            call = Call(None, (), {})
            call.excuse = "the call that made its gradients was not seen"
            self.add_pass(call, [], optimizer.weights, gradients)
        elif gradients is not None and self.passes and any(map(operator.is_not, gradients, self._gradients)):
            self._compare(optimizer, group, gradients)
        if self.passes:
            self.passes[-1].is_scaled = False  # whatever the gradients hold, no scaler has held them back
            self.usual_passes = len(self.passes)
            if self.findings and self.findings.is_fault and self.findings.trace:
                self.ledger.inquiry.with_reduction(self.findings.trace, self.passes[-1])
        self._examine(is_final=True)
        self.record([group])
        return self.begin_update(optimizer, group)

    def _compare(self, optimizer: Optimizer, group: Group, gradients: Sequence[Any]) -> None:
        """The job's own code has added up, averaged, scaled or clipped the gradients since they were measured."""
        last, is_sum = self.passes[-1], len(self.passes) > 1 or self.ranks > 1
        if group not in last.groups:
            return
        own = dict(measure.GRADIENTS)
        self._offer(optimizer.weights, self._unclipped if is_sum and optimizer.fits(self._unclipped) else gradients)
        norms, transfer = measure_groups(measure, [group], gradients=True)
        self.ledger.wait_for(transfer)
        before, after = last.gradient_norms(group), norms.of(group, transfer)
        rule_out_overflow(measure, after, group.grads())
        was_sound = all(map(self.ledger.inquiry.is_sound, self.passes))
        if is_sum or (was_sound and not all_finite(after)):
            for at, norm in enumerate(after):
                before[at] = norm * (last.scale or 1) / optimizer.loss_scale if not norm < 0 else norm
        else:
            measure.GRADIENTS.update(own)
        if was_sound and not all_finite(after) and self.ranks == 1:
            self.findings = Findings(self._live, True, SPOILT_LATER)

    def begin_update(self, optimizer: Optimizer, group: Group) -> Update:
        optimizer.look_up_rates()
        return self.ledger.begin_update(group, Cause(optimizer.name, STACKS.here(), optimizer), self.ledger.last)

    def after_update(self, optimizer: Optimizer, update: Update, applied: bool = True) -> None:
        self.ledger.end_update(update, applied)
        self.rounds.stepped.append(id(optimizer))
        if self.rounds.is_complete(self.weights.optimizers):
            self.end_iteration()

    # The end of an iteration

    def end_if_abandoned(self) -> None:
        """Before the next pass. A job skips an update by not calling its optimizer, which it does for a bad value."""
        inquiry = self.ledger.inquiry
        if self._by_hand:
            updates, self._by_hand = self._by_hand, []
            for update in updates:
                self.ledger.end_update(update, True)
            self.end_iteration()
        elif len(self.passes) >= MAX_PASSES or (
            len(self.passes) >= self.usual_passes and not all(map(inquiry.is_sound, self.passes))
        ):
            self._end_without_update()

    def _end_without_update(self) -> None:
        self._examine(is_final=False)
        groups = self.passes[-1].groups
        self.record(groups)
        for optimizer in self.weights.optimizers:
            if (group := self.weights.group_of(optimizer)) in groups and id(optimizer) not in self.rounds.stepped:
                self.after_update(optimizer, self.begin_update(optimizer, group), applied=False)
        if self.ledger.last:
            self.end_iteration()

    def end_iteration(self) -> None:
        iterations = self.iterations
        if (count := self.count()) is not None:
            iterations.step.facts[facts.JOB_STEP] = count
        self.checkpoints.add_to(iterations.step)
        self.ledger.end_iteration({facts.EVALUATIONS: self.evaluations})
        self.evaluations = 0
        self.rounds.end(self.weights.optimizers)
        # At ever longer intervals, look for what the job has changed in its models.
        if not iterations.done & (iterations.done - 1) or not iterations.done % 1024:
            for model in self.forward.models.all():
                model.refresh()
            self.weights.update(anyway=True)

    def finish(self) -> None:
        """The process is ending, or is about to train something else."""
        if self._by_hand:
            self.end_if_abandoned()
        findings = self._examine(is_final=False)
        if findings and (findings.is_fault or not self.iterations.done):
            self._end_without_update()
        elif self.rounds.stepped:
            self.end_iteration()
        self.ledger.collect(wait=True)
        if self.checkpoints and self.iterations.done:
            self.checkpoints.add_to(step := Step())
            self.iterations.append(step)
