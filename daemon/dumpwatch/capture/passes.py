"""What one backward pass leaves behind: its loss and the norms of the gradients, before anything has clipped them."""

from __future__ import annotations

import math
from array import array
from collections.abc import Sequence
from typing import Any

from . import format
from .framework import Measure, Target, Tensor, Transfer
from .records import Series
from .trace import Trace
from .weights import Group

OVERFLOWED_NORM = 2.0**64
"""The least norm whose square float32 cannot hold."""


def all_finite(numbers: array[float]) -> bool:
    return math.isfinite(sum(numbers))


class Norms:
    """Of tensors of which some may be absent, by group. `take` gives a transfer's parts, and `of` reads them back."""

    def __init__(self, name: str, absent: float = format.NOT_MEASURED) -> None:
        self._name, self._absent = name, absent
        self.missing: dict[Group, list[int]] = {}
        self._found: dict[Group, array[float]] = {}

    def take(self, group: Group, tensors: list[Tensor | None]) -> dict[Any, Sequence[Tensor]]:
        present = [each for each in tensors if each is not None]
        whole = len(present) == len(tensors)
        self.missing[group] = [] if whole else [at for at, each in enumerate(tensors) if each is None]
        return {(self._name, group): group.measure.norms(present, group.dtypes)}

    def of(self, group: Group, transfer: Transfer) -> array[float]:
        if group not in self._found:
            norms = self._found[group] = transfer.read()[self._name, group]
            for at in self.missing[group]:
                norms.insert(at, self._absent)
        return self._found[group]


def measure_groups(measure: Measure, groups: list[Group], gradients: bool) -> tuple[Norms, Transfer]:
    norms, parts = Norms("", format.NO_GRADIENT), {}
    for group in groups:
        parts.update(norms.take(group, group.grads() if gradients else group.tensors))
    return norms, measure.transfer(parts)


def rule_out_overflow(measure: Measure, norms: array[float], tensors: list[Tensor | None]) -> None:
    """An infinite norm may be only that of large, finite elements. Afterwards it means that one of them is infinite."""
    for at, (norm, tensor) in enumerate(zip(norms, tensors)):
        if norm == math.inf and tensor is not None and not any((found := measure.statistics(tensor))[:3]):
            norms[at] = min(max(found[-1], OVERFLOWED_NORM), 3e38)


class Pass:
    """Nothing here waits for the device until a number is asked for."""

    def __init__(
        self,
        target: Target,
        roots: list[Tensor],
        groups: list[Group],
        statistics: Group,
        outputs: tuple[tuple[Series, ...], list[Tensor]],
        scale: Tensor | None,
    ) -> None:
        """`groups` is empty for a loss that the job dropped."""
        self.target: Target | None = target
        """None once the pass is known to be sound, so that its batch is let go."""
        self.is_traced = self.is_reduced = self.has_compiled = False
        self.is_scaled = scale is not None
        self.groups, self.statistics, self.outputs = groups, statistics, outputs[0]
        self.samples: list[Tensor] = []
        """Of the batch, for its fingerprint."""
        self.witnesses: list[tuple[Tensor, int]] = []
        """A few weights, with the versions of their gradients. They tell whether the gradients are still there."""
        self._gradients, self._statistics = Norms("gradients", format.NO_GRADIENT), Norms("statistics")
        self._frozen: dict[Group, list[int]] = {}
        losses = statistics.measure.numbers_among(roots, False)
        parts: dict[Any, Sequence[Tensor]] = {
            "loss": losses,
            "outputs": outputs[1],
            "scale": [] if scale is None else [scale],
        }
        for group in groups:
            parts.update(self._gradients.take(group, group.grads()))
            self._frozen[group] = [at for at in self._gradients.missing[group] if not group.tensors[at].requires_grad]
        parts.update(self._statistics.take(statistics, statistics.tensors))
        self.transfer = statistics.measure.transfer(parts)

    @property
    def scale(self) -> float | None:
        return next(iter(self.transfer.read()["scale"]), None)

    @property
    def loss(self) -> float | None:
        """Without the loss scale. None if what was differentiated is no single number."""
        losses = self.transfer.read()["loss"]
        return sum(losses) / (self.scale or 1) if losses else None

    @property
    def has_bad_loss(self) -> bool:
        return not math.isfinite(self.loss or 0)

    @property
    def has_bad_gradients(self) -> bool:
        return not all(all_finite(self.gradient_norms(group)) for group in self.groups)

    def has_measured(self, group: Group) -> bool:
        """Whether it knows of every gradient that the group has now."""
        missing = self._gradients.missing.get(group)
        return missing is not None and all(
            each is None for each in group.measure.gradients_of([group.tensors[at] for at in missing])
        )

    def gradient_norms(self, group: Group) -> array[float]:
        """With the loss scale."""
        return self._gradients.of(group, self.transfer)

    def take_gradients_from(self, trace: Trace) -> None:
        """For a pass that was broken off. All that is known of a gradient is that a replay made it non-finite."""
        for group in self.groups:
            norms = self.gradient_norms(group)
            for at, name in enumerate(group.names):
                bad = [value for value in trace.gradients.get(name, ()) if not value.is_finite]
                has_nan = any(value.statistics[0] > 0 for value in bad)
                norms[at] = math.nan if has_nan else math.inf if bad else format.NOT_MEASURED

    def true_norms(self, group: Group) -> array[float]:
        """As they are written: without the loss scale, and with no row for a weight that is frozen just now."""
        norms, scale = self.gradient_norms(group), self.scale
        norms = array("f", [norm if norm < 0 else norm / scale for norm in norms]) if scale else norms[:]
        for at in self._frozen.get(group, ()):
            norms[at] = format.NOT_MEASURED
        return norms

    def statistic_norms(self) -> array[float]:
        return self._statistics.of(self.statistics, self.transfer)
