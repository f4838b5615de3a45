"""Looks at the passes before an update, while the weights are still those that they used, and replays one if need be.

It decides only what is worth recording. What any of it means is the daemon's to say.
"""

from __future__ import annotations

import collections
import math
import time
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from . import facts
from .format import EXTREMES, NORM, SOME, UNKNOWN, VALUE
from .framework import Measure, Tensor
from .iterations import Iterations, ReplayBudget
from .passes import Pass, all_finite, rule_out_overflow
from .records import Key, Place, Series, Stack, Step
from .trace import Site, Trace, Value
from .weights import Weights

VANISHED = 1e-6
"""A gradient norm that is this share of the last step's."""
LARGE_NORM = 6e4
"""Nearly the most that float16 holds."""
MAX_BATCH_ROWS = 16


class Clip(NamedTuple):
    """The norm that clipping took of all the gradients."""

    norm: Tensor
    stack: Stack


class Findings(NamedTuple):
    trace: Trace | None = None
    is_fault: bool = False
    excuse: str | None = None
    """Why a fault has no trace."""


class Forward(Protocol):
    """The part of a framework's hooks that has seen the passes' calls."""

    def play(self, targets: list[Any], trace: Trace, weights: Weights, brief: bool) -> str | None:
        """Run the passes again, into the trace. Returns why it could not be done, or not to its end."""

    def batch_of(self, target: Any) -> list[tuple[Stack, Tensor]]:
        """The floating tensors that the pass was given, and that are still as they were."""

    def name_producers(self, outputs: dict[str, Key]) -> None:
        """By module: the operator's result that a trace showed it to return."""


class Inquiry:
    def __init__(self, forward: Forward, weights: Weights, iterations: Iterations) -> None:
        self._forward, self._weights, self._iterations = forward, weights, iterations
        self.budget = ReplayBudget()
        self.counts: collections.Counter[str] = collections.Counter()
        """Of the calls that the step's earlier traces hold."""
        self.needs_graph = True
        self.wants_live_trace = False
        """Something was seen that no replay explains. If it lasts, the next step shows it."""
        self.is_ruined = False
        """Whether an update has left a weight that is not finite. Every later step is then bad for that reason."""
        self._wants_trace_next = self._was_traced = False
        self._bad_statistics = 0
        self._odd_outputs: set[object] = set()
        self._most_zeros: dict[int | None, int] = {}
        self._last_norm = self._last_total = 0.0
        self._losses: dict[int, Series] = {}

    @property
    def may_replay(self) -> bool:
        return not self.is_ruined and self.budget.allows()

    def is_sound(self, each: Pass) -> bool:
        return not (each.has_bad_loss or each.has_bad_gradients or self._spoils_statistics(each))

    def examine(self, passes: list[Pass], live: Trace | None, is_final: bool, began_earlier: bool) -> Findings:
        """`is_final` says that the gradients are about to be applied, whatever they hold.

        `began_earlier` says that a taped call made a bad value before the live trace began.
        """
        last = passes[-1]
        for group in last.groups if last.has_bad_gradients else ():
            rule_out_overflow(group.measure, last.gradient_norms(group), group.grads())
        faulty = next((each for each in passes if self._is_faulty(each, last)), None)
        overflowed = faulty is not None and last.is_scaled and not any(each.has_bad_loss for each in passes)
        persists = self.budget.skips_persist(overflowed)
        if faulty is None:
            return Findings(self._trace_of_sound_step(passes, live))
        self.note_statistics(last)
        if live and faulty.is_traced and not faulty.has_compiled and not began_earlier:
            return Findings(self.with_reduction(live, faulty), True)
        if self.is_ruined or (overflowed and not persists):
            return Findings(live, True)
        harms = is_final and last.has_bad_gradients and not last.is_scaled
        if not (harms or persists or self.budget.allows()):
            return Findings(live, True, "the job has had many replays lately")
        trace, excuse = self.replay([faulty], brief=False)
        if trace and not _shows_the_fault(trace, faulty):
            trace, excuse = None, "a second run of it did not go wrong"
        if trace or (live and faulty.is_traced):
            return Findings(self.with_reduction(trace or live, faulty), True)
        self._wants_trace_next = not harms and self.budget.allows()
        return Findings(self.what_is_known(faulty), True, excuse)

    def note_statistics(self, last: Pass) -> None:
        """Running statistics that are bad stay so, and are no new fault in the next step."""
        self._bad_statistics = sum(not math.isfinite(norm) for norm in last.statistic_norms())

    def examine_crash(self, last: Pass, live: Trace | None) -> Findings:
        """The job has died in a forward pass, of an error that speaks of a bad value. A replay may die there too."""
        trace = live if last.is_traced else self.replay([last], brief=False, may_fail=True)[0]
        return Findings(
            trace, bool(trace and any(row.statistics[0] > 0 or row.statistics[1] > 0 for row in trace.rows))
        )

    def end_iteration(self) -> None:
        self.counts = collections.Counter()
        self.needs_graph &= not self._was_traced and self._iterations.done < 2
        self.wants_live_trace, self._wants_trace_next = self._wants_trace_next, False

    def _is_faulty(self, each: Pass, last: Pass) -> bool:
        return each.has_bad_loss or (last.has_bad_gradients and each.has_bad_gradients) or self._spoils_statistics(each)

    def _spoils_statistics(self, each: Pass) -> bool:
        norms = each.statistic_norms()
        return not all_finite(norms) and sum(not math.isfinite(norm) for norm in norms) > self._bad_statistics

    def _trace_of_sound_step(self, passes: list[Pass], live: Trace | None) -> Trace | None:
        chosen, vanished = self._iterations.is_chosen, self._has_vanished(passes[-1])
        wanted = passes if chosen else passes[:1] if self.needs_graph else passes[-1:] if vanished else []
        if all(each.is_traced and not each.has_compiled for each in wanted):
            return live
        # Without an optimizer, nothing had shown that the job trains. Its next step is traced as it runs.
        if not (chosen or vanished or any(each.has_compiled for each in wanted)) or (
            not self.budget.allows() and not chosen
        ):
            return live
        trace, _ = self.replay(wanted, brief=not (chosen or vanished))
        self._wants_trace_next = vanished and not trace
        return trace or live

    def _has_vanished(self, last: Pass) -> bool:
        """Whether more gradients are zero than ever before, or even the largest has collapsed."""
        vanished, largest, self._last_total = False, 0.0, 0.0
        for group in last.groups:
            norms = last.gradient_norms(group)
            zeros = norms.count(0.0)
            vanished |= zeros > self._most_zeros.setdefault(group.number, zeros)
            self._most_zeros[group.number] = max(zeros, self._most_zeros[group.number])
            largest, self._last_total = max(largest, max(norms)), math.hypot(self._last_total, *norms)
        before, self._last_norm = self._last_norm, largest / (last.scale or 1)
        return vanished or 0 < self._last_norm < VANISHED * before

    def replay(self, passes: list[Pass], brief: bool, may_fail: bool = False) -> tuple[Trace | None, str | None]:
        targets = [each.target for each in passes if each.target]
        if any(model.communicates for model in self._weights.models):
            return None, "the model runs collectives, for which the other ranks would have to join"
        if len(targets) < len(passes):
            return None, "its batch had been let go"
        trace, began = Trace(self.counts.copy()), time.monotonic()
        excuse = self._forward.play(targets, trace, self._weights, brief)
        self.budget.spend(time.monotonic() - began)
        return (None, excuse) if excuse and not may_fail else (trace, None)

    def what_is_known(self, faulty: Pass) -> Trace:
        """Without a replay: whether the batch was bad, and whether this rank had anything bad of its own."""
        trace = Trace(self.counts.copy())
        measure = self._weights.measure
        for stack, tensor in self._forward.batch_of(faulty.target)[:MAX_BATCH_ROWS] if faulty.target else ():
            value = measured(measure, tensor)
            if not value.is_finite:
                value = value._replace(samples=measure.bad_samples(tensor, value.statistics[0] > 0))
            trace.add_result(trace.site("batch", "", stack), 0, [], value, role="batch")
        if all_finite(faulty.transfer.read()["outputs"]) and faulty.outputs and not faulty.has_bad_loss:
            return self.with_reduction(trace, faulty) or trace
        return trace

    def with_reduction(self, trace: Trace | None, faulty: Pass) -> Trace | None:
        """Gradients that this rank computed finite, and that are not, came so out of the average over the ranks."""
        sharded = self._weights.is_sharded
        local = [value for values in trace.gradients.values() for value in values] if trace else []
        if trace and faulty.is_reduced and faulty.target and all(value.is_finite for value in local):
            for group in faulty.groups:
                for series, name, norm in zip(group.gradients, group.names, faulty.gradient_norms(group)):
                    if not math.isfinite(norm):
                        site = trace.site(
                            "reduce_scatter" if sharded else "all_reduce", "", faulty.target.stack, ("backward",)
                        )
                        sent = trace.gradients.get(name, [])
                        trace.gradients[name] = [trace.add_result(site, 0, sent, value_of_norm(series, norm))]
        return trace

    # Writing

    def record(self, passes: list[Pass], findings: Findings, clips: Sequence[Clip], number: int) -> None:
        """Put all but the gradients into the step."""
        step, trace, last = self._iterations.step, findings.trace, passes[-1]
        self._iterations.is_urgent |= findings.is_fault
        # Its number is fetched only where it can have overflowed.
        large = clips and not findings.is_fault and self._last_total > LARGE_NORM
        if large and (clip := next((each for each in clips if not math.isfinite(each.norm.item())), None)):
            trace = _with_clipping(
                trace or Trace(self.counts.copy()), clip, self._weights.measure.dtype_name(clip.norm)
            )
        if trace:
            self.counts, self._was_traced = trace.counts, True
            self._weights.connect(trace)
            self._forward.name_producers(trace.outputs)
            rows = trace.finished_rows()
            keeps = findings.is_fault or self._iterations.is_chosen
            step.add_rows(Place.TRACE, rows if keeps else [row._replace(files=None) for row in rows])
        if findings.excuse:
            step.facts[facts.untraced(findings.excuse)] = 1
        faulty = next((each for each in passes if findings.is_fault and not self.is_sound(each)), passes[0])
        self._record_outputs(step, faulty, whole=bool(findings.excuse))
        if losses := [each.loss for each in passes if each.loss is not None]:
            feeders = [value.feeder for value in trace.losses] if trace and trace.losses else None
            step.add(Place.LOSS, (self._loss(number, feeders),), VALUE, array("d", [sum(losses)]))
        if self._iterations.shows_weights or not all_finite(last.statistic_norms()):
            step.add(Place.WEIGHTS, last.statistics.values, NORM, last.statistic_norms())

    def _loss(self, number: int, feeders: Sequence[object] | None) -> Series:
        if feeders or number not in self._losses:
            self._losses[number] = facts.loss(number).revised(feeders=feeders)
        return self._losses[number]

    def _record_outputs(self, step: Step, each: Pass, whole: bool) -> None:
        """An output that is not finite says nothing on its own, since it may be a mask. A trace is needed for that."""
        series, values = each.outputs, each.transfer.read()["outputs"]
        if not whole and not self._iterations.is_survey:
            return
        count = len(series)
        sound = [at for at in range(count) if math.isfinite(values[at] + values[count + at])]
        if not whole and len(sound) < count and self.is_sound(each):
            odd = {series[at].key for at in set(range(count)).difference(sound)}
            self._wants_trace_next |= not each.is_traced and not odd <= self._odd_outputs
            self._odd_outputs |= odd
        for place, role in ((Place.OUTPUTS, "activation"), (Place.GRADIENTS, "gradient")):
            own = [at for at in (range(count) if whole else sound) if series[at].about["role"] == role]
            extremes = array("f", [values[at + side] for side in (0, count) for at in own])
            step.add(place, tuple(series[at] for at in own), EXTREMES, extremes)


def value_of_norm(series: Series, norm: float) -> Value:
    """All that a norm says of its tensor. An infinity's sign is not known, and the norm's is given."""
    counts = (SOME, math.nan, math.nan) if math.isnan(norm) else (0.0, SOME if norm == math.inf else 0.0, 0.0)
    return Value(series.dtype, series.shape, (*counts, *UNKNOWN[3:-1], norm if math.isfinite(norm) else math.nan))


def measured(measure: Measure, tensor: Tensor, brief: bool = False) -> Value:
    return Value(measure.dtype_name(tensor), measure.shape_of(tensor), measure.statistics(tensor, brief))


def _shows_the_fault(trace: Trace, faulty: Pass) -> bool:
    if faulty.has_bad_loss:
        return not all(value.is_finite for value in trace.losses)
    if faulty.has_bad_gradients and not faulty.is_reduced:
        return not all(value.is_finite for values in trace.gradients.values() for value in values)
    return True


def _with_clipping(trace: Trace, clip: Clip, dtype: str) -> Trace:
    """The norm of finite gradients has overflowed, so clipping has multiplied them all by zero."""
    zeros = (0.0, 0.0, 0.0, 1.0, *[0.0] * 8)
    norm = Value(dtype, (), (0.0, 1.0, *[0.0] * 4, *UNKNOWN[6:]))
    site: Site = trace.site("norm", "clip_grad_norm_", clip.stack)
    norm = trace.add_result(site, 0, [], norm)
    site = trace.site("reciprocal", "clip_grad_norm_", clip.stack)
    trace.add_inputs(site, [norm])
    trace.add_result(site, 0, [norm], Value(dtype, (), zeros))
    return trace
