"""Finds what follows a step's backward pass: the clipping of the gradients, and the optimizer's calls."""

import re
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Iterator

import numpy as np

from dumpwatch.roles import HOLDS_STATE, HOLDS_WEIGHT, IN_OPTIMIZER, TRAINED, UPDATE, Role
from dumpwatch.sources.msprobe.names import is_in_place
from dumpwatch.sources.msprobe.step import RecordedStep

_ACCUMULATES = ("lerp", "addcmul", "add")
_FUSED = re.compile(r"fused(adamw?|sgd|adagrad)")
_STATE_LISTS = re.compile(r"input_args\.[234]\.")
"""A fused optimizer takes the weights, the gradients, and then a list for each kind of state."""
_NORMS = ("norm", "vectornorm", "foreachnorm")
_BEFORE_THE_UPDATE = (*_NORMS, "foreachmul", "ampforeachnonfinitecheckandunscale")
"""They unscale and clip the gradients, so what they read is not yet what is applied."""


def writes(step: RecordedStep) -> Iterator[tuple[int, int]]:
    """The target and the result of each call that is made in place after the backward pass."""
    first: dict[int, int] = {}
    for at in np.flatnonzero(step.after & step.real).tolist():
        start, tensor = first.setdefault(step.call[at], at), step.tensors[at]
        if is_in_place(tensor.op_type) and step.output[at] and not step.output[start] and tensor.slot == 0:
            yield start, at


def fused_weights(step: RecordedStep) -> list[int]:
    """The rows of the weights that a fused optimizer takes, which records no result."""
    return [at for at in np.flatnonzero(step.after & step.needs_grad).tolist() if _FUSED.fullmatch(step.name(at))]


def find_updates(step: RecordedStep, values: list[int], weights: list[int]) -> dict[int, tuple[int | None, int]]:
    """By a weight's row, those of its applied gradient and of its last update."""
    rows, written = step.rows, list(writes(step))
    targets, results = {target for target, _ in written}, [result for _, result in written]
    updates: dict[int, tuple[int | None, int]] = {}
    start, layouts = int(step.after.argmax()), rows["layout"].tolist()
    for weight, end in sorted(_last_writes(step, values, weights, written).items(), key=lambda item: item[1]):
        # The first tensor of its shape that the optimizer reads without writing, since the previous weight.
        reads = (at for at in range(start, end) if layouts[at] == layouts[weight] and not step.output[at])
        reads = (at for at in reads if step.name(at) not in _BEFORE_THE_UPDATE)
        gradient = next((at for at in reads if at not in targets and not step.needs_grad[at]), None)
        if gradient is not None:
            step.roles[gradient] = Role.GRADIENT
            _mark_optimizer(step, written[bisect_left(results, start) : bisect_right(results, end)], layouts[weight])
        updates[weight], start = (gradient, end), end
    for at in np.flatnonzero(step.after & step.real).tolist():
        if _FUSED.fullmatch(step.name(at)):
            is_state = _STATE_LISTS.match(step.tensors[at].label) and rows["count"][at] > 1
            step.marks[at] |= IN_OPTIMIZER | (HOLDS_STATE if is_state else 0)
            step.roles[at] = Role.OPTIMIZER_STATE if is_state else step.roles[at]
    return updates


def _last_writes(
    step: RecordedStep, values: list[int], weights: list[int], written: list[tuple[int, int]]
) -> dict[int, int]:
    """By a weight's row, that of the last result that was written into it."""
    waiting: dict[int, deque[int]] = {}
    for at in weights:
        waiting.setdefault(values[at], deque()).append(at)
    last: dict[int, int] = {}
    for target, result in written:
        queue = waiting.get(values[target])
        # A write through `.data` needs no gradient, so only its values tell; zeros may be the optimizer's own.
        if not (step.needs_grad[target] or (queue and step.rows["min"][target] < step.rows["max"][target])):
            continue
        step.marks[target : result + 1] |= UPDATE
        step.marks[[target, result]] |= HOLDS_WEIGHT | TRAINED
        step.certain &= not queue or len(queue) == 1
        weight = queue.popleft() if queue else target
        waiting.setdefault(values[result], deque()).appendleft(weight)
        last[weight] = result
    return last


def _mark_optimizer(step: RecordedStep, written: list[tuple[int, int]], layout: int) -> None:
    """Of the writes up to one weight's update, those that add a tensor of its shape to another keep its state."""
    sums = [
        (target, result)
        for target, result in written
        if step.name(result) in _ACCUMULATES and step.rows["layout"][result] == layout
        if result - target > 1 and not (step.marks[target] & UPDATE or step.needs_grad[target + 1])
    ]
    # A moment may be decayed in a call of its own, just before.
    decays = {result + 1: [target, result] for target, result in written if step.name(result) == "mul"}
    for target, result in sums:
        decayed = decays.get(target, []) if step.values[target - 1] == step.values[target] else []
        step.marks[[*decayed, target, result]] |= HOLDS_STATE
        step.roles[result] = Role.OPTIMIZER_STATE
    if sums:
        step.marks[sums[0][0] : written[-1][1] + 1] |= IN_OPTIMIZER


def find_gradient_norm(step: RecordedStep, gradients: int) -> int | None:
    """The norm of a vector of norms, one for each of at least so many gradients, as clipping takes it."""
    parts = 0
    for at in np.flatnonzero(step.after & step.output & step.scalar).tolist():
        if step.name(at) not in _NORMS or not (inputs := step.inputs_of(at)):
            continue
        if parts >= max(gradients, 1) and step.rows["count"][inputs[0]] == parts and len(inputs) == 1:
            step.roles[at] = Role.GRADIENT_NORM
            return at
        of_a_weight = step.values[inputs[0]] in step.values[step.marks & HOLDS_WEIGHT != 0]
        parts += not of_a_weight
    return None
