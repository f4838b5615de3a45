"""What lies between two updates: the backward passes, and what the job then did to their gradients."""

from __future__ import annotations

import collections
import itertools
import math
import operator
from array import array
from typing import NamedTuple

from ..framework import Transfer
from ..inquiry import Clip, Findings, value_of_norm
from ..passes import Norms, Pass, all_finite, rule_out_overflow
from ..records import Stack
from ..trace import Trace
from ..updates import Update
from ..weights import Group, Weights
from .measure import Tensor, address_of

MAX_WRITES = 4096
WITNESSES = 5


class Write(NamedTuple):
    name: str
    stack: Stack


class Phase:
    def __init__(self, mark: int) -> None:
        self.mark = mark
        """Where the tape stood when it began."""
        self.passes: list[Pass] = []
        self.clips: collections.deque[Clip] = collections.deque(maxlen=16)
        self.live: Trace | None = None
        self.arrivals: list[Tensor] = []
        """The bad values that the live trace found made before it began."""
        self._weight_versions: list[int] | None = None
        """Only of a job whose updates may not be seen."""
        self.findings: Findings | None = None
        """Set once the passes so far have been examined."""
        self.writes: dict[int | None, Write] = {}
        """By address: the first operator that overwrote it since the last pass."""
        self.lines: set[Stack] = set()
        """Where its backward passes were called."""
        self.by_hand: list[Update] = []
        """Begun when the job's own code first overwrote a weight."""
        self._weight_addresses: set[int | None] | None = None
        self.carried: tuple[Norms, Transfer] | None = None
        """The gradients that were there before the first pass."""
        self.cleared: set[Group] = set()

    def add(self, each: Pass, weight_versions: list[int] | None) -> None:
        self.passes.append(each)
        for group in each.groups:
            some = (weight for weight in reversed(group.tensors) if weight.grad is not None)
            each.witnesses += [(weight, weight.grad._version) for weight in itertools.islice(some, WITNESSES)]
        self.lines.update([each.target.stack] if each.target else [])
        self.writes, self._weight_versions = {}, weight_versions
        if not (self.findings and self.findings.is_fault and self.findings.trace):  # the first fault is the one to tell
            self.findings = None

    def was_updated_unseen(self, weights: Weights) -> bool:
        before = self._weight_versions
        return bool(before and not self.by_hand and any(map(operator.ne, before, weights.versions())))

    def is_weight(self, tensor: Tensor, weights: Weights) -> bool:
        if self._weight_addresses is None:
            self._weight_addresses = {address_of(each) for group in weights.groups for each in group.tensors} - {None}
        return address_of(tensor) in self._weight_addresses

    def note_write(self, write: Write, tensors: list[Tensor]) -> None:
        if len(self.writes) < MAX_WRITES:
            for tensor in tensors:
                self.writes.setdefault(address_of(tensor), write)

    def is_abandoned(self, optimizers: int, zeroed: bool) -> bool:
        """Whether the gradients have been thrown away. With several optimizers, each may clear its own at any time.

        `zeroed` says that `zero_grad` has just run. Otherwise a gradient that has changed may only have been scaled.
        """
        witnesses = self.passes[-1].witnesses
        cleared = sum(each.grad is None or (zeroed and each.grad._version != before) for each, before in witnesses)
        return cleared > 0 and (cleared == len(witnesses) or optimizers < 2)

    def carried_norm(self, group: Group) -> float | None:
        if self.carried is None:
            return None
        norms, transfer = self.carried
        if group in self.cleared or group not in norms.missing:
            return 0.0
        return math.hypot(*(norm for norm in norms.of(group, transfer) if norm >= 0))

    def has_written_to(self, group: Group) -> bool:
        return bool(self.writes) and not self.writes.keys().isdisjoint(filter(None, map(address_of, group.grads())))

    def spoilt_by_hand(self, group: Group, before: array[float], after: array[float], trace: Trace) -> bool:
        """If the job's own code has made a finite gradient bad, add that call to the trace and mend `before`."""
        if not all_finite(before) or all_finite(after):
            return False
        gradients = group.grads()
        rule_out_overflow(group.measure, after, gradients)
        for at, (series, gradient) in enumerate(zip(group.gradients, gradients)):
            if not math.isfinite(after[at]) and (write := self.writes.get(address_of(gradient))):
                site = trace.site(write.name, "", write.stack, ("backward",))
                inputs = [value_of_norm(series, max(before[at], 0.0))]
                trace.add_inputs(site, inputs)
                trace.gradients[group.names[at]] = [trace.add_result(site, 0, inputs, value_of_norm(series, after[at]))]
            before[at] = before[at] if math.isfinite(after[at]) else after[at]
        return not all_finite(before)
