"""What an update did to the weights. Its numbers are fetched without waiting, and join their step when they arrive."""

from __future__ import annotations

import math
import operator
from array import array
from typing import Any, NamedTuple

from . import facts, format
from .format import NORM
from .framework import Optimizer, Tensor
from .inquiry import measured, value_of_norm
from .iterations import Iterations
from .passes import Norms, all_finite, rule_out_overflow
from .records import Place, Series, Stack
from .trace import Site, Trace
from .weights import Group

SAMPLED_ELEMENTS = 2048
"""Of each weight, for the size of its update."""
LEAP = 0.02
"""The weights' norms are also written in a step that changes them by this share, taken together."""
MAX_BLAMED = 4
SWELLING = 1.25
"""A matrix that has grown so much calls for a survey, since what it computes may run away before the next is due."""


class Cause(NamedTuple):
    """The call that made an update."""

    name: str
    stack: Stack
    optimizer: Optimizer | None = None
    is_past: bool = False
    """It was not seen coming, so the weights as they were before it are gone."""


def steps_taken(optimizer: Optimizer) -> Any:
    """The optimizer's own count, as a number or a tensor. 0 if it has no state, and None if that has no count."""
    state = next(iter(getattr(optimizer, "state", {}).values()), {"step": 0})
    count = state.get("step") if isinstance(state, dict) else None
    return count if hasattr(count, "__float__") else None


class Update:
    """Made just before one group's weights change."""

    def __init__(self, iterations: Iterations, group: Group, cause: Cause) -> None:
        self._iterations, self._step, self.group, self._cause = iterations, iterations.step, group, cause
        self._shows_weights, surveys = iterations.shows_weights, iterations.is_survey
        self._measure = group.measure
        self._before: list[Tensor | None] = []
        if surveys and not cause.is_past:
            self._before = self._measure.samples_of(group.tensors, SAMPLED_ELEMENTS, group.dtypes is not None)
        self._numbers: dict[Series, Tensor] = {}
        self._is_measured = self.is_skipped = False
        """Whether a loss scaler has found its gradients bad."""
        self.gradients: array[float] | None = None
        """Their norms, if they were finite and were applied."""
        if cause.optimizer and group.number is not None:
            for number, settings in enumerate(cause.optimizer.param_groups):
                self._note(facts.rate(group.number, number), settings.get("lr"))
            if surveys:
                self._note(facts.of_optimizer("optimizer_steps", group.number), steps_taken(cause.optimizer))

    def _note(self, series: Series, number: Any) -> None:
        if self._measure.is_tensor(number):
            self._numbers.update((series, each) for each in self._measure.numbers_among([number], True))
        elif hasattr(number, "__float__"):
            self._step.facts[series] = float(number)

    def measure(self) -> None:
        """Just after the weights have changed."""
        self._is_measured = True
        self._norms, self._changes, self._shares = Norms("weights"), Norms("changes"), []
        parts = {**self._norms.take(self.group, self.group.tensors), "numbers": [*self._numbers.values()]}
        if self._before:
            changes = self._measure.changes(
                self._before, self.group.tensors, SAMPLED_ELEMENTS, self.group.dtypes is not None
            )
            self._shares, self._before = [0 if each is None else each.shape[0] for each in changes], []
            parts.update(self._changes.take(self.group, changes))
        self.transfer = self._measure.transfer(parts)

    @property
    def norms(self) -> array[float]:
        """Of the weights afterwards. This waits for the device."""
        return self._norms.of(self.group, self.transfer)

    def finish(self) -> None:
        if not self._is_measured:
            self.measure()
        self._step.unfinished += 1

    def record(self, spoilt: set[str]) -> bool:
        """Add the numbers to the step, and tell whether a weight is newly bad. `spoilt` has those that were before.

        This must come before the next update, so that the weights and the optimizer's state can still be looked at.
        """
        step, group = self._step, self.group
        step.unfinished -= 1
        step.facts.update(zip(self._numbers, self.transfer.read()["numbers"]))
        norms, values, new = self.norms, group.values, []
        if not all_finite(norms):
            rule_out_overflow(self._measure, norms, group.tensors)
            new = [at for at, name in enumerate(group.names) if not math.isfinite(norms[at]) and name not in spoilt]
        if spoilt or new:
            spoilt.difference_update(group.names)
            spoilt.update(name for name, norm in zip(group.names, norms) if not math.isfinite(norm))
        if new and self.gradients and group.tensors:
            values = self._blame(new[:MAX_BLAMED], self._cause, self.gradients)
        earlier, group.norms = group.norms or norms, norms
        if self._shows_weights or not math.dist(norms, earlier) <= LEAP * math.hypot(*earlier):
            step.add(Place.WEIGHTS, values, NORM, norms)
        self._watch_for_swelling(norms)
        if self._shares:
            step.add(Place.FACTS, group.changes, NORM, self._sizes())
        return bool(new)

    def _watch_for_swelling(self, norms: array[float]) -> None:
        """The limits only rise, so that weights which start near zero cause few surveys, and soon none."""
        group = self.group
        if not group.limits:
            group.limits = [SWELLING * n if len(each.shape) > 1 else math.inf for each, n in zip(group.values, norms)]
        elif any(map(operator.gt, norms, group.limits)):
            group.limits = [max(limit, SWELLING * norm) for limit, norm in zip(group.limits, norms)]
            self._iterations.survey_soon()

    def _sizes(self) -> array[float]:
        """The norm of each weight's update, as its sample suggests."""
        sizes = self._changes.of(self.group, self.transfer)
        for at, (series, sampled) in enumerate(zip(self.group.changes, self._shares)):
            known = sampled and 0 <= sizes[at] < math.inf
            sizes[at] = sizes[at] * math.sqrt(math.prod(series.shape) / sampled) if known else format.NOT_MEASURED
        return sizes

    def _blame(self, spoilt: list[int], cause: Cause, gradients: array[float]) -> tuple[Series, ...]:
        """Finite gradients went in and bad weights came out, so the update is recorded as a call."""
        trace, group, values = Trace(), self.group, list(self.group.values)
        for at in spoilt:
            weight, name = group.tensors[at], group.names[at]
            site = Site(cause.name, f"{name}/{cause.name}", name.rpartition(".")[0], cause.stack, ("update",))
            gradient = value_of_norm(group.gradients[at], gradients[at])._replace(feeder=group.gradients[at].key)
            inputs = [gradient] if gradients[at] >= 0 else []
            state = getattr(cause.optimizer, "state", {}).get(weight, {})
            kept = [
                measured(self._measure, each)._replace(name=f"{name}.{key}", marks=("state",))
                for key, each in state.items()
                if self._measure.is_tensor(each) and each.ndim
            ]
            about = {"arguments": _settings(cause.optimizer, weight)}
            trace.add_inputs(site, inputs, **about)
            result = trace.add_result(
                site, 0, inputs, measured(self._measure, weight)._replace(name=name), role=None, **about
            )
            for slot, value in enumerate(kept, 1):
                trace.add_result(site, slot, inputs, value, role=None, **about)
            values[at] = values[at].revised(feeders=[result.feeder])
        self._step.add_rows(Place.UPDATE, trace.rows)
        return tuple(values)


def _settings(optimizer: Optimizer | None, weight: Tensor) -> dict[str, str] | None:
    groups = getattr(optimizer, "param_groups", ())
    settings: dict[str, Any] = next((group for group in groups if any(each is weight for each in group["params"])), {})
    return {name: repr(value) for name, value in settings.items() if type(value) in (int, float, tuple)} or None
