"""Steps whose update is compiled into them. Python sees only what goes in and comes out, and the weights."""

from __future__ import annotations

import functools
import math
import resource
from array import array
from collections.abc import Callable
from typing import Any, NamedTuple

from .. import facts
from ..format import NOT_MEASURED
from ..framework import Tensor
from ..inquiry import Findings
from ..passes import Pass, all_finite
from ..session import SESSION
from ..trace import Trace
from . import measure
from .calls import Call
from .cells import Optimizer
from .dumping import Runs
from .loop import MAX_PASSES, Loop
from .measure import TENSORS
from .replay import SMALL

KEPT_SHARE = 0.015
"""Of the process's peak memory. Weights that need no more are copied before every step, so that it can be replayed."""

TOO_LARGE = "its update is compiled into it, and its weights are copied beforehand only in the steps of `--trace`"
SEVERAL = "one call ran several steps, and Python saw only the end of the last"
HIDDEN = "gradients and cells' outputs, except in replayed steps, since the update is compiled into the step."
NOT_AGAIN = "a second run of it did not go wrong"

_SCALES = ("scale_sense", "scale_value", "loss_scale")


class Graph(NamedTuple):
    """What a compiled function has to do with training, as its parameters tell."""

    optimizers: list[Optimizer]
    """Those whose updates it makes."""
    changing: list[Tensor]
    """The other parameters that it may change."""
    changing_bytes: int
    scale: Tensor | None

    @staticmethod
    def of(parameters: list[Tensor], optimizers: list[Optimizer]) -> Graph:
        ids = set(map(id, parameters))
        inside = [e for e in optimizers if not ids.isdisjoint(e.own) and not ids.isdisjoint(map(id, e.weights))]
        others = [each for each in parameters if all(id(each) not in optimizer.own for optimizer in inside)]
        scale = next((each for each in others if each.name.endswith(_SCALES) and each.size == 1), None)
        changing = [each for each in others if each.requires_grad or each.size <= SMALL]
        return Graph(inside, changing, sum(each._nbytes for each in changing), scale)


def loss_in(result: Any) -> list[Tensor]:
    """The first single number that a step returns, or else the tensor that is all it returns."""
    floats = [each for each in TENSORS.find(result) if measure.is_ordinary(each)]
    return [each for each in floats if each.size == 1][:1] or [each for each in floats if each is result]


def follow(loop: Loop, call: Call, graph: Graph, runs: Runs) -> Callable[[Any], None]:
    """Just before a graph runs that has weights. Gives what is to be done with its result."""
    call.has_compiled = True
    if not graph.optimizers:
        return functools.partial(_look_for_gradients, loop, call, graph)
    if not any(each.groups for each in loop.passes):
        return CompiledStep(loop, call, graph, runs).end
    # Only the update is compiled, and Python has seen its gradients being made.
    begun = [(e, loop.before_update(e, next(filter(e.fits, call.args), None))) for e in graph.optimizers]

    def end(_: object) -> None:
        for optimizer, update in begun:
            if update:
                loop.after_update(optimizer, update)

    return end


def _look_for_gradients(loop: Loop, call: Call, graph: Graph, result: Any) -> None:
    """The graph makes no update. It may be the forward and the backward pass of one, or only evaluate."""
    parts = [result, *result] if isinstance(result, (tuple, list)) else []
    inside = set(map(id, graph.changing))
    for optimizer in loop.weights.optimizers:
        gradients = next(filter(optimizer.fits, parts), None)
        if gradients is not None and not inside.isdisjoint(map(id, optimizer.weights)):
            loop.end_if_abandoned()
            # A bare gradient function returns what the scaler has scaled. A job's own function has undone that.
            if graph.scale is not None and getattr(call.function, "__name__", "") == "after_grad":
                call.scale = next(iter(measure.means([graph.scale])), None)
            others = [] if gradients is result else [each for each in result if each is not gradients]
            loop.add_pass(call, loss_in(others), optimizer.weights, gradients)
            return
    # A call of the model itself was counted as it began.
    is_model = getattr(call.function, "__name__", "") == "construct" or loop.is_model(call.function)
    loop.evaluations += not is_model and loop.models_in_eval() > 0


class _Outcome(NamedTuple):
    applied: list[bool]
    """For each optimizer."""
    steps: int
    """How many updates the call made, but at least 1. With a dataset that sinks, they are many."""
    scale: float | None
    scale_fell: bool


class CompiledStep:
    """Made when the graph is ready, just before it runs."""

    def __init__(self, loop: Loop, call: Call, graph: Graph, runs: Runs) -> None:
        self._runs, runs.training = runs, runs.training + 1
        self._loop, self._call, self._graph, self._inquiry = loop, call, graph, loop.ledger.inquiry
        loop.weights.update()
        if any(id(each) in loop.rounds.stepped for each in graph.optimizers):
            loop.end_iteration()
        is_first = not loop.iterations.has_begun
        loop.begin_launch()
        if is_first:
            loop.iterations.step.facts[facts.not_evaluated(HIDDEN)] = 1
        loop.ledger.collect(wait=True)
        loop.note_modes()
        loop.ledger.note_initial_weights(True)
        self._inquiry.needs_graph = False
        if loop.iterations.is_chosen or (not self._inquiry.is_ruined and _is_cheap(graph.changing_bytes)):
            readable = list(filter(measure.is_readable, graph.changing))
            call.kept = list(zip(readable, measure.copies_of(readable)))
        groups = [(each, loop.weights.group_of(each)) for each in graph.optimizers]
        self._updates = [(each, loop.begin_update(each, group)) for each, group in groups if group and group.names]
        self._before = self._numbers("before")

    def end(self, result: Any) -> None:
        loop, call = self._loop, self._call
        each = loop.measure_pass(call, loss_in(result), (), ())
        for _, update in self._updates:
            update.measure()
        outcome = self._outcome()
        if outcome.steps > 1:
            call.excuse = SEVERAL
            loop.iterations.number += outcome.steps - 1
            self._runs.sunk += outcome.steps - 1
        elif any(outcome.applied) and not call.kept:
            call.excuse = TOO_LARGE
        if outcome.scale is not None:
            loop.iterations.step.facts[facts.LOSS_SCALE] = outcome.scale
        loop.passes.append(each)
        # A call that makes no update may only add up gradients, and is then one micro-batch of its iteration.
        is_due = loop.iterations.done > 0 and len(loop.passes) >= loop.usual_passes
        is_skipped = not any(outcome.applied) and (outcome.scale_fell or (is_due and outcome.scale is not None))
        persists = self._inquiry.budget.skips_persist(is_skipped and not each.has_bad_loss)
        if not (loop.findings and loop.findings.is_fault):
            spoilt = not all(all_finite(update.norms) for _, update in self._updates)
            loop.findings, loop.replayed = self._examine(each, spoilt or persists)
            if loop.findings.excuse:
                loop.iterations.step.facts[facts.rerun(self._runs.advice(SESSION.folder, loop.ranks))] = 1
        is_dropped = loop.findings.is_fault and len(loop.passes) >= loop.usual_passes
        each.target, call.kept = None, []
        if any(outcome.applied) or is_skipped or is_dropped or len(loop.passes) >= MAX_PASSES:
            self._end_updates(outcome.applied)

    def _outcome(self) -> _Outcome:
        counters = [each.counter for each, _ in self._updates if each.counter is not None]
        read = measure.transfer({**self._before, **self._numbers("after")}).read()
        counted = zip(counters, read["before", "counts"], read["after", "counts"])
        advances = {id(counter): int(after - before) for counter, before, after in counted}
        applied = [advances.get(id(each.counter), 1) > 0 or not each.always_counts for each, _ in self._updates]
        scales = [*read["before", "scale"], *read["after", "scale"]]
        return _Outcome(applied, max([*advances.values(), 1]), next(iter(scales), None), scales[1:] < scales[:1])

    def _numbers(self, when: str) -> dict[tuple[str, str], list[Tensor]]:
        counters = [each.counter for each, _ in self._updates if each.counter is not None]
        scale = [] if self._graph.scale is None else [self._graph.scale]
        return {(when, "counts"): measure.means(counters), (when, "scale"): measure.means(scale)}

    def _end_updates(self, applied: list[bool]) -> None:
        loop, again = self._loop, self._loop.replayed
        loop.usual_passes = len(loop.passes) if any(applied) else loop.usual_passes
        loop.record([])
        if again:
            loop.ledger.last = again
            loop.ledger.record([], None, (), [update.group for _, update in self._updates])
        for (optimizer, update), moved in zip(self._updates, applied):
            if again and update.group in again.groups and all_finite(norms := again.true_norms(update.group)):
                update.gradients = None if self._call.has_guessed else norms
            loop.ledger.end_update(update, moved)
            loop.rounds.stepped.append(id(optimizer))
        if loop.rounds.is_complete(loop.weights.optimizers):
            loop.end_iteration()

    def _examine(self, each: Pass, is_spoilt: bool) -> tuple[Findings, Pass | None]:
        """Also gives the pass as a replay made it, which has the gradients."""
        inquiry, loop, call = self._inquiry, self._loop, self._call
        is_fault = is_spoilt or not inquiry.is_sound(each)
        if not loop.iterations.is_chosen and (not is_fault or inquiry.is_ruined):
            return Findings(None, is_fault), None
        inquiry.note_statistics(each)
        trace: Trace | None = None
        excuse = call.excuse
        if not excuse and not (is_spoilt or loop.iterations.is_chosen or inquiry.budget.allows()):
            excuse = "the job has had many replays lately"
        if not excuse:
            trace, excuse = inquiry.replay([each], brief=False)
        if trace:
            weights = [each for group in loop.weights.groups for each in group.tensors if id(each) in call.replayed]
            again = loop.measure_pass(call, [], weights, [call.replayed[id(each)] for each in weights])
            call.replayed.clear()
            shows = again.has_bad_gradients or not all(value.is_finite for value in trace.losses)
            if shows or not is_fault or not (each.has_bad_loss or call.has_guessed):
                return Findings(self._with_other_ranks(trace, again, is_spoilt and not shows), is_fault), again
            excuse = NOT_AGAIN
        return Findings(inquiry.what_is_known(each) if is_fault else None, is_fault, excuse if is_fault else None), None

    def _with_other_ranks(self, trace: Trace, again: Pass, is_unexplained: bool) -> Trace:
        """This rank's own gradients were finite, so those of the weights that were hit came bad out of the average."""
        if is_unexplained and again.is_reduced:
            for update in (update for _, update in self._updates if update.group in again.groups):
                norms = (NOT_MEASURED if math.isfinite(each) else each for each in update.norms)
                again.gradient_norms(update.group)[:] = array("f", norms)
            self._inquiry.with_reduction(trace, again)
        return trace


def _is_cheap(copied_bytes: int) -> bool:
    """From an accelerator, the copy would also be a transfer in every step."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
    return measure.is_on_host() and copied_bytes <= KEPT_SHARE * peak
