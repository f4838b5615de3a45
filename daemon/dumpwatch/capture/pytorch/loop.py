"""Follows the job's training loop: its backward passes, its updates, and where one iteration ends."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from typing import Any

import torch

from ... import probe
from .. import facts
from ..checkpoints import Checkpoints
from ..framework import Module, Optimizer
from ..inquiry import Clip
from ..iterations import Iterations
from ..passes import Pass, measure_groups
from ..records import Stack, Step
from ..rounds import Rounds
from ..session import SESSION, Unsupported
from ..trace import Trace
from ..updates import Cause, Update, steps_taken
from ..weights import Group, Weights
from . import measure
from .backward import differentiate
from .circumstances import devices_in_use
from .forward import MAX_FINGERPRINTS, Forward
from .gate import GATE, Steps
from .measure import TENSORS, Tensor, Transfer
from .phase import Phase, Write
from .phase_ledger import PhaseLedger
from .replay import Target
from .tracer import STACKS, Tracer
from .upcoming import Upcoming

MAX_PASSES = 4096
"""After so many with no update, an iteration ends anyway."""
MAX_LINES = 64

_OF_ANOMALY_MODE = "returned nan values in its"
_OF_A_BAD_VALUE = re.compile(
    r"(?i)\b(nan|inf|infinit\w+|(non-?)?finite|invalid values|between 0 and 1|positive-definite|failed to converge)\b"
)


class Loop:
    """One launch. `count` gives the job's own number of the step, where its trainer keeps one."""

    def __init__(self, count: Callable[[], int | None]) -> None:
        self.forward = Forward(self)
        self.weights, self.iterations, self.checkpoints = (
            Weights(measure, self._let_go, lambda: GATE.is_busy),
            Iterations(SESSION),
            Checkpoints(),
        )
        self.upcoming = Upcoming(self.forward, self.weights)
        self.is_updating = self.is_differentiating = False
        self._count = count
        self._ledger = PhaseLedger(self.forward, self.weights, self.iterations)
        self._rounds = Rounds()
        self._phase = Phase(self.forward.tape.mark())
        self._updates_show = self._has_optimized = False
        """Whether the last iteration's update was seen coming, and whether an optimizer made it."""
        self._lines: set[Stack] = set()
        """Where the backward passes were called that led to an optimizer's update."""
        self._may_trace = True

    @property
    def updates_made(self) -> int:
        return self.iterations.number + bool(self._rounds.stepped or self._phase.by_hand)

    def _let_go(self) -> None:
        """The job has dropped a model or an optimizer. Passes that were waiting for an update must not keep it."""
        for each in self._phase.passes:
            each.target, each.witnesses = None, []
            self.forward.tape.clear()

    # What the forward pass reports

    def before_training_call(self, module: Module | None) -> bool:
        if self.upcoming.begins_anew(module):
            self._drop_loss()
        if self._phase.by_hand and not self.is_updating and not self.weights.has_wrapped_optimizer:
            self._end_without_optimizer()
        if module is not None:
            self.upcoming.note_call(module)
        if self._may_trace:
            self._ledger.collect(wait=False)
            self._take_number()
            self._begin_trace()
        return self.iterations.is_survey and not self._phase.passes

    def before_writing(self, name: str, targets: list[Tensor]) -> None:
        phase = self._phase
        if not phase.passes or phase.by_hand or "requires_grad" in name:
            return
        write = Write(name, STACKS.here())
        if name != "set.grad" and phase.is_weight(targets[0], self.weights):
            self._ledger.examine(phase, is_final=True)
            cause = Cause(name, write.stack)
            phase.by_hand = [self._ledger.begin_update(each, cause, phase.passes[-1]) for each in self.weights.groups]
        else:
            phase.note_write(write, targets[name == "set.grad" :])

    def asked_about(self, loss: Tensor) -> None:
        self.upcoming.note_question(loss)

    def took_gradients(self, loss: Tensor) -> None:
        self.upcoming.note_gradients(loss)

    def filled_by_collective(self, name: str, tensors: list[Tensor]) -> None:
        if self._phase.passes:
            self._phase.note_write(Write(name, STACKS.here()), tensors)

    def _drop_loss(self) -> None:
        question, self.upcoming.question = self.upcoming.question, None
        if question and question.is_bad:
            alone = not self._phase.passes and not self._rounds.stepped
            self._add_pass(question.target, [question.loss], differentiated=False)
            if alone:
                self._end_without_optimizer()

    # The backward pass

    def backward(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Steps:
        roots = TENSORS.find(args[0] if args else kwargs["tensors"])
        gradients = args[1] if len(args) > 1 else kwargs.get("grad_tensors")
        forward = self.forward
        if forward.replay:
            yield from forward.replay.backward(roots, gradients)
        elif self.is_differentiating:  # a re-entrant checkpoint has a backward pass of its own
            yield from differentiate(forward.live if forward.live and forward.live.marks else None, roots)
        else:
            self._before_backward(roots)
            target = self.upcoming.target(roots, gradients)
            if forward.live:
                forward.live.trace.losses += map(forward.live.value_of, roots)
            self.is_differentiating = True
            try:
                yield from differentiate(forward.live, roots)
            except GeneratorExit as closing:
                if _OF_ANOMALY_MODE in str(closing.__context__):
                    self._broken_off(target, roots)
                raise
            finally:
                self.is_differentiating = False
            self._add_pass(target, roots, differentiated=True)
            # The update may come without a warning, or the job may stop at what it sees.
            if (self.iterations.done and not self._updates_show) or self._ledger.is_known_bad(self._phase):
                self._ledger.examine(self._phase, is_final=False)

    def _broken_off(self, target: Target, roots: list[Tensor]) -> None:
        """`detect_anomaly` has stopped the pass at a NaN. Only a replay shows what that would have reached."""
        self.is_differentiating = False
        self._add_pass(target, roots, differentiated=True)
        last = self._phase.passes[-1]
        self._ledger.wait_for(last.transfer)
        last.is_traced = False
        self._phase.findings = findings = self._ledger.inquiry.examine_crash(last, None)
        last.take_gradients_from(findings.trace or Trace())
        self._end_without_optimizer()

    def _before_backward(self, roots: list[Tensor]) -> None:
        if "cuda" in devices_in_use() and torch.cuda.is_current_stream_capturing():
            raise Unsupported("the job records its steps as CUDA graphs")
        self.upcoming.question = None
        self._end_if_abandoned(zeroed=False)
        phase = self._phase
        if self.iterations.done < 2 and not phase.passes:
            self.upcoming.find_weights(roots)
        if self.iterations.is_survey and not phase.passes:
            phase.carried = measure_groups(measure, self.weights.groups, gradients=True)
        # The batch of a pass that has turned out sound is let go, unless a trace of that pass may still be wanted.
        inquiry = self._ledger.inquiry
        for each in phase.passes[inquiry.needs_graph :] if not self.iterations.is_chosen else ():
            if each.target and each.transfer.has_arrived and inquiry.is_sound(each):
                each.target = None

    def _add_pass(self, target: Target, roots: list[Tensor], differentiated: bool) -> None:
        forward, phase, weights = self.forward, self._phase, self.weights
        if not self.iterations.has_begun:
            self._take_number()
            self.iterations.begin_launch(*_rank_and_ranks())
        if not phase.passes:
            weights.update()
            self._ledger.note_modes(self.upcoming.is_training, len(forward.in_eval))
        groups = weights.groups if differentiated else []
        each = Pass(target, roots, groups, weights.statistics, forward.outputs.take(), self.upcoming.scale)
        each.is_traced, each.has_compiled, each.samples = (
            forward.live is not None,
            forward.has_compiled,
            forward.samples,
        )
        each.is_reduced = forward.is_reduced or weights.is_sharded
        phase.add(each, None if self._updates_show else weights.versions())
        self.upcoming.clear()
        if forward.live:
            phase.arrivals = forward.live.arrivals
            forward.trace(forward.live if self.iterations.is_chosen else None)  # one micro-batch shows the graph
        forward.rest(may_sleep=self._has_optimized)

    def clip(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Steps:
        with GATE.hiding():
            norm = yield None
        if self._phase.passes and not GATE.replays and type(norm) is torch.Tensor and norm.dim() == 0:
            self._phase.clips.append(Clip(norm, STACKS.here()))

    def zero_grad(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Steps:
        with GATE.hiding():
            yield (lambda *_, **__: None) if GATE.replays else None
        if self._phase.passes and not GATE.replays:
            if group := self.weights.group_of(args[0]):
                self._phase.cleared.add(group)
            self._end_if_abandoned(zeroed=True)

    # The update

    def update(self, optimizer: Optimizer, has_closure: bool, has_stepped: Callable[[], bool]) -> Steps:
        """Around `optimizer.step`, or a loss scaler's. It yields the hook for the step's closure."""
        if self.is_differentiating:
            raise Unsupported("the job updates its weights inside the backward pass")
        self.weights.add_optimizer(optimizer)
        if id(optimizer) in self._rounds.stepped:
            self._end_iteration(self._phase.mark)
        outside, cause = (GATE.depth, GATE.hidden), Cause(f"{type(optimizer).__name__}.step", STACKS.here(), optimizer)
        update: Update | None = None

        def around_closure(*_: object) -> Steps:
            nonlocal update
            self.is_updating = False
            with GATE.at(*outside):
                yield None
            self.is_updating = True
            update = self._after_a_trial(cause, update) if update else self._commit(cause)

        self.is_updating = True
        try:
            update = None if has_closure else self._commit(cause)
            with GATE.hiding():
                yield around_closure
        finally:
            self.is_updating = False
        if update:
            self._rounds.stepped.append(id(optimizer))
            self._has_optimized = self._updates_show = self._may_trace = True
            self._ledger.end_update(update, has_stepped())
            if self._rounds.is_complete(self.weights.optimizers):
                self._end_iteration()

    def _commit(self, cause: Cause) -> Update | None:
        """Record the passes that lead to an optimizer's update."""
        phase, ledger = self._phase, self._ledger
        self.weights.update()
        group, last = self.weights.group_of(cause.optimizer), phase.passes[-1] if phase.passes else ledger.last
        if group is None or not group.names or not (self.iterations.has_begun or _has_gradients(group)):
            return None  # a step before training, as to create the optimizer's state
        if last is None or not last.has_measured(group):  # the gradients were put there by hand, or by `torch.func`
            roots, losses = ([each[side] for each in self.upcoming.taken] for side in (0, 1))
            self._add_pass(Target((roots, None), cause.stack), losses, differentiated=True)
            phase.passes[-1].is_traced &= not roots  # a live trace has seen only the forward pass
        if self.iterations.held_lines:
            self._settle_held_steps(phase)
        self._lines = {*list(self._lines)[:MAX_LINES], *phase.lines}
        ledger.examine_again(phase, group)
        ledger.examine(phase, is_final=True)
        ledger.record_phase(phase, [group])
        self._next_phase()
        return ledger.begin_update(group, cause, ledger.last)

    def _after_a_trial(self, cause: Cause, update: Update) -> Update:
        """L-BFGS calls its closure again and again, with other weights. Such a call is recorded if it goes wrong."""
        findings = self._ledger.examine(self._phase, is_final=True)
        if findings and findings.is_fault and update.gradients:
            update.gradients = None
            self._commit(cause)
        self._next_phase()
        return update

    def _next_phase(self) -> None:
        self._phase = Phase(self.forward.tape.mark())
        self.forward.trace(None)

    # The end of an iteration

    def _end_if_abandoned(self, zeroed: bool) -> None:
        """Gradients that are thrown away were meant for an update, unless the job's updates come from other lines."""
        phase = self._phase
        if not phase.passes or self.is_updating or (phase.by_hand and self.weights.has_wrapped_optimizer):
            return
        if phase.by_hand or len(phase.passes) >= MAX_PASSES:
            self._end_without_optimizer()
        elif phase.is_abandoned(len(self.weights.optimizers), zeroed):
            findings = self._ledger.examine(phase, is_final=False)
            in_vain = (
                findings
                and (not findings.is_fault or self._ledger.inquiry.is_ruined)
                and not phase.was_updated_unseen(self.weights)
            )
            if in_vain and self._lines and self._lines.isdisjoint(phase.lines):
                self._phase = Phase(phase.mark)  # such as an adversarial attack's, which wants the input's gradient
                self._may_trace = not self.forward.live
                self._phase.live = phase.live if self.forward.live else None
            else:
                self.iterations.hold(phase.lines if in_vain and not self._lines and self.weights.optimizers else None)
                self._end_without_optimizer()

    def _settle_held_steps(self, phase: Phase) -> None:
        """Only the first update shows whether the passes that were thrown away before it were iterations."""
        self._ledger.collect(wait=True)
        if self.iterations.held_lines.isdisjoint(phase.lines):
            self.iterations.discard()
            self._ledger.inquiry.needs_graph = True
        self.iterations.hold(None)

    def _end_without_optimizer(self) -> None:
        """The job has updated its weights by hand or unseen, or has dropped its gradients."""
        phase, ledger, weights = self._phase, self._ledger, self.weights
        unseen = phase.was_updated_unseen(weights)
        ledger.examine(phase, is_final=False)
        groups = weights.groups or (phase.passes[-1].groups if phase.passes else [])
        ledger.record_phase(phase, groups)
        self._next_phase()
        if ledger.last and ledger.last.groups:
            self._has_optimized, self._updates_show = False, bool(phase.by_hand)
        owners = {weights.group_of(each): each for each in weights.optimizers}
        causes = {group: Cause("update", (), owners.get(group), is_past=unseen) for group in groups}
        for update in phase.by_hand or [ledger.begin_update(*pair, ledger.last) for pair in causes.items()]:
            ledger.end_update(update, bool(phase.by_hand) or unseen)
        self._end_iteration(phase.mark if self.upcoming.called else None)

    def _end_iteration(self, keep_since: int | None = None) -> None:
        """The calls after the tape's mark `keep_since` belong to the next iteration."""
        iterations = self.iterations
        if (count := self._count()) is not None:
            iterations.step.facts[facts.JOB_STEP] = count
        self.checkpoints.add_to(iterations.step)
        forward = self.forward
        self._ledger.end_iteration({facts.BATCH_RECEIVED: forward.has_received, facts.EVALUATIONS: forward.evaluations})
        forward.evaluations, forward.has_received, forward.wanted_fingerprints = 0, False, MAX_FINGERPRINTS
        self._rounds.end(self.weights.optimizers)
        self.forward.tape.clear(keep_since)
        self._may_trace = True
        # At ever longer intervals, look for what the job has changed in its models.
        if not iterations.done & (iterations.done - 1) or not iterations.done % 1024:
            self.forward.look_again()
            self.weights.update(anyway=True)
        if iterations.is_chosen:
            self._begin_trace()

    def _take_number(self) -> None:
        """After a resume, the job's own count is its trainer's, or else its optimizer's."""
        if not self.iterations.has_begun:
            counts = (int(steps_taken(each) or 0) for each in self.weights.optimizers)
            self.iterations.number = max(counts, default=0) if (count := self._count()) is None else count

    def _begin_trace(self) -> None:
        self._may_trace, inquiry = False, self._ledger.inquiry
        in_full = self.iterations.is_chosen or inquiry.wants_live_trace
        # A process that has no optimizer may never train.
        first = inquiry.needs_graph and (self.iterations.has_begun or bool(self.weights.optimizers))
        if not self.forward.live and (in_full or first):
            self._phase.live = Trace(inquiry.counts.copy())
            self.forward.trace(Tracer(self._phase.live, self.forward.models, self.weights.names(), not in_full))

    def new_optimizer(self, optimizer: Optimizer) -> None:
        self.weights.add_optimizer(optimizer)
        GATE.tapes = True
        if not self.iterations.has_begun:
            self._next_phase()  # whatever ran so far, such as a call that found a shape, was no training
            self._may_trace = True

    def finish(self) -> None:
        """The process is ending, or is about to train something else."""
        error = sys.exc_info()[1] or getattr(sys, "last_value", None)
        self.iterations.hold(None)
        self._drop_loss()
        latest, ledger = self.forward.tape.latest, self._ledger
        if not self._phase.passes and latest and self.upcoming.called and _OF_A_BAD_VALUE.search(str(error or "")):
            self._add_pass(Target(([], None), latest.stack, False, latest), [], differentiated=False)
            ledger.wait_for(self._phase.passes[0].transfer)
            self._phase.findings = ledger.inquiry.examine_crash(self._phase.passes[0], self._phase.live)
        findings = ledger.examine(self._phase, is_final=False)
        if findings and (findings.is_fault or not self._has_optimized):
            self._end_without_optimizer()
        elif self._rounds.stepped:
            self._end_iteration()
        ledger.collect(wait=True)
        if self.checkpoints and self.iterations.done:
            self.checkpoints.add_to(step := Step())
            self.iterations.append(step)
        self.forward.trace(None)


def _has_gradients(group: Group) -> bool:
    return any(Transfer({0: measure.norms([each for each in group.grads() if each is not None])}).read()[0])


def _rank_and_ranks() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return probe.own_rank(), probe.rank_count()
