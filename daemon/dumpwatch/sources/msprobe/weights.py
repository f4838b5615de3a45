"""Finds a step's weights and their gradients."""

import functools
from collections import Counter
from typing import NamedTuple

import numpy as np

from dumpwatch.graph import operators
from dumpwatch.graph.calls import signatures
from dumpwatch.roles import HOLDS_STATISTICS, HOLDS_WEIGHT, TRAINED, Role
from dumpwatch.sources.msprobe import optimizers
from dumpwatch.sources.msprobe.names import forward_name, parameter_name
from dumpwatch.sources.msprobe.step import Mask, RecordedStep


class WeightRows(NamedTuple):
    value: int
    raw: int | None
    """Its gradient as the last backward pass left it, with that of the earlier ones added in."""
    applied: int | None
    update: int | None


def find(step: RecordedStep, unproduced: Mask) -> tuple[list[WeightRows], int]:
    """The weights, and how many backward passes the modules' gradients show. `unproduced` has the candidates."""
    values = signatures(step.rows, ("mean", "l2", "layout")).tolist()
    named, gradients, passes = _of_modules(step)
    found = [*named.values(), *_of_operators(step, unproduced, values, {values[at] for at in named.values()})]
    step.marks[step.roles == Role.WEIGHT] |= HOLDS_WEIGHT
    step.marks[(step.marks & HOLDS_WEIGHT != 0) & (step.needs_grad | (not step.needs_grad.any()))] |= TRAINED

    updates = optimizers.find_updates(step, values, sorted(found))
    # A weight that the forward pass took through an unrecorded call, such as a cast, shows only in its update.
    unseen = sorted(updates.keys() - set(found))
    step.roles[unseen] = Role.WEIGHT
    results = functools.cache(lambda: _results_of_backward_calls(step))
    names = {at: name for name, at in named.items()}
    weights: list[WeightRows] = []
    seen: dict[int, int | None] = {}  # by a weight's values, those of its gradient
    for at in sorted([*found, *unseen]):
        applied, update = updates.get(at, (None, None))
        raw = gradients.get(names.get(at, ""))
        gradient = None if raw is None else values[raw]
        if at not in updates and values[at] in seen:
            # An operator's argument is an earlier weight again. A module's is one only if it is tied to that, and then
            # they share their gradient too. Copies of one layer begin alike, but get gradients of their own.
            tied = raw is not None and gradient == seen[values[at]] and step.rows["min"][raw] < step.rows["max"][raw]
            step.certain &= at in names
            if tied or at not in names:
                continue
        if raw is None and applied is None and not step.module[at]:
            raw = _derivative_by(step, at, results().get(step.tensors[at].node, []))
        weights.append(WeightRows(at, raw, applied, update))
        seen[values[at]] = gradient
    return weights, passes


def _of_modules(step: RecordedStep) -> tuple[dict[str, int], dict[str, int], int]:
    """By name, the rows of the modules' parameters and of their last gradients; and how many gradients most have."""
    named: dict[str, int] = {}
    gradients: dict[str, int] = {}
    counts: Counter[str] = Counter()
    for at in np.flatnonzero(step.module & step.real & (step.marks & HOLDS_STATISTICS == 0)).tolist():
        if not (name := parameter_name(step.tensors[at])):
            continue
        if step.forward[at]:
            named.setdefault(name, at)
            step.roles[at] = Role.WEIGHT
        else:
            gradients[name] = at
            counts[name] += 1
    return named, gradients, Counter(counts.values()).most_common(1)[0][0] if counts else 0


def _of_operators(step: RecordedStep, unproduced: Mask, values: list[int], known: set[int]) -> list[int]:
    """Arguments that are weights by their place, or because the optimizer writes them, and that no module has."""
    written = {values[at] for at, _ in optimizers.writes(step)}
    written.update(values[at] for at in optimizers.fused_weights(step))
    pytorch, found = step.needs_grad.any(), []
    for at in np.flatnonzero(unproduced & ~step.module).tolist():
        tensor = step.tensors[at]
        data = 3 if step.traits[at] & operators.SOFTMAX else 1  # attention takes query, key and value
        by_place = step.traits[at] & operators.WEIGHTED and tensor.slot >= data and "mask" not in tensor.label
        by_update = step.needs_grad[at] and values[at] in written
        if by_place or by_update or values[at] in known:
            step.marks[at] |= HOLDS_WEIGHT
            if values[at] not in known and (step.needs_grad[at] or not pytorch):
                step.roles[at] = Role.WEIGHT
                found.append(at)
    return found


def _results_of_backward_calls(step: RecordedStep) -> dict[str, list[int]]:
    """Their rows, by the names of their forward calls."""
    results: dict[str, list[int]] = {}
    for at in np.flatnonzero(step.derivative & ~step.module & step.output).tolist():
        results.setdefault(forward_name(step.tensors[at].node), []).append(at)
    return results


def _derivative_by(step: RecordedStep, weight: int, results: list[int]) -> int | None:
    """The one result of a backward call that has the weight's shape. They come in any order, some transposed."""
    layouts, ids = step.calls.catalog.layouts, step.rows["layout"]
    shape = sorted(layouts[ids[weight]].shape)
    fitting = [at for at in results if sorted(layouts[ids[at]].shape) == shape]
    return fitting[0] if len(fitting) == 1 else None
