"""Infers the structure of a step from msprobe's records, which store no edges: by order, names and equal values."""

import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dumpwatch.graph import operators
from dumpwatch.graph.calls import Calls, signatures
from dumpwatch.graph.model_graph import Landmarks
from dumpwatch.roles import (
    BACKWARD,
    DERIVATIVE,
    FROM_GRAPH,
    HOLDS_BATCH,
    HOLDS_WEIGHT,
    IS_LOSS,
    IS_SCALE,
    LEFTOVER,
    TRAINED,
    UPDATE,
    Marks,
    Role,
    Weight,
)
from dumpwatch.sources.msprobe.names import forward_name, is_backward, is_module, parameter_name
from dumpwatch.table import NAN, REQUIRES_GRAD, Rows

_RECEIVES = re.compile(r"i?recv|broadcast|scatter|(all)?gather.*|reducescatter.*|alltoall.*")


@dataclass
class Inference:
    """One step's structure. `roles` and `marks` line up with its rows, whose tensors are `ids`."""

    ids: NDArray[np.int32]
    roles: NDArray[np.uint8]
    marks: Marks
    landmarks: Landmarks
    legible: bool
    """Its values were known, and few were NaN."""
    certain: bool
    """False if another step with the same calls may tell more."""
    tries: int = 1

    @property
    def completeness(self) -> tuple[bool, bool]:
        """Whether it has a backward pass, and an update."""
        seen = int(np.bitwise_or.reduce(self.marks))
        return bool(seen & DERIVATIVE), bool(seen & UPDATE)


def infer(rows: Rows, calls: Calls) -> Inference:
    step = _Step(rows, calls)
    legible = bool(rows["layout"].all() and np.count_nonzero(rows["flags"] & NAN) * 20 <= len(rows))
    return Inference(step.ids, step.roles, step.marks, step.landmarks, legible, legible and step.certain)


class _Step:
    def __init__(self, rows: Rows, calls: Calls) -> None:
        self.ids = ids = rows["tensor"].copy()
        self.certain = True
        self._calls = calls
        self._tensors = tensors = [calls.catalog.tensors[i] for i in ids.tolist()]
        self._call, self._output, self._traits = calls.call[ids], calls.output[ids], calls.traits[ids]
        self._module = np.array([is_module(tensor.node) for tensor in tensors], bool)
        self._needs_grad = rows["flags"] & REQUIRES_GRAD != 0
        self._real = np.array(["float" in layout.dtype for layout in calls.catalog.layouts.values])[rows["layout"]]
        derivative = np.array([is_backward(t.node) for t in tensors], bool)
        # A step may hold several forward and backward passes. What follows the last one belongs to the optimizer.
        after = np.zeros(len(ids), bool)
        if derivative.any():
            after[np.flatnonzero(derivative)[-1] + 1 :] = True
            later_pass = np.flatnonzero(after & (self._module | (self._traits & operators.WEIGHTED != 0)))
            after[later_pass[0] if len(later_pass) else len(ids) :] = False
        forward = ~derivative & ~after
        self.roles = np.zeros(len(ids), np.uint8)
        self.roles[forward & self._output & self._real] = Role.ACTIVATION
        self.roles[derivative] = Role.GRADIENT
        self.marks = np.where(forward, FROM_GRAPH, FROM_GRAPH | BACKWARD).astype(np.uint32)
        self.marks[derivative] |= DERIVATIVE

        values = signatures(rows)
        producer = self._link(values)
        self._mark_buffers()
        unproduced = forward & ~self._output & (producer < 0) & (self.marks & LEFTOVER == 0)
        weights = self._find_weights(rows, unproduced & self._real, forward, after)
        self._mark_batch(values, unproduced & ~self._needs_grad & (self.marks & HOLDS_WEIGHT == 0))
        loss, scale = self._find_loss(rows, forward, derivative, producer)
        self.landmarks = Landmarks([self._weight(*each, scaled=scale is not None) for each in weights], loss, scale)

    def _link(self, values: NDArray[np.uint64]) -> NDArray[np.intp]:
        """For each input, the first output before it with the same values, or -1."""
        outputs = np.flatnonzero(self._output)
        if not len(outputs):
            return np.full(len(values), -1)
        distinct, first = np.unique(values[outputs], return_index=True)
        place = np.searchsorted(distinct, values).clip(max=len(distinct) - 1)
        source = outputs[first[place]]
        return np.where((distinct[place] == values) & (source < np.arange(len(values))), source, -1)

    def _mark_buffers(self) -> None:
        self.marks[self._output & (self._traits & operators.ALLOCATES != 0)] |= LEFTOVER
        for at, tensor in enumerate(self._tensors):
            label = tensor.label
            if tensor.node.startswith("Distributed."):
                name = operators.plain(tensor.op_type)
                first = label.startswith(("input_args.0", "input_kwargs.output", "input_kwargs.tensor_list"))
                into = first or (label == "input_kwargs.tensor" and "gather" not in name)
                if name == "gather":
                    into = label.startswith(("input_args.1", "input_kwargs.gather_list"))
                if name == "irecv" or (tensor.io == "input" and into and _RECEIVES.fullmatch(name)):
                    self.marks[at] |= LEFTOVER
            elif label == "input_kwargs.out" or (label == "input_args.0" and self._traits[at] & operators.OVERWRITES):
                self.marks[at] |= LEFTOVER

    def _find_weights(
        self, rows: Rows, unproduced: NDArray[np.bool_], forward: NDArray[np.bool_], after: NDArray[np.bool_]
    ) -> list[tuple[int, int | None, int | None, int | None]]:
        """For each weight, the rows of its value, its module's gradient, its applied gradient and its update."""
        tensors = self._tensors
        values = signatures(rows, ("mean", "l2", "layout")).tolist()
        named: dict[str, int] = {}
        gradients: dict[str, int] = {}
        for at in np.flatnonzero(self._module & self._real).tolist():
            if name := parameter_name(tensors[at]):
                (named if forward[at] else gradients).setdefault(name, at)
                if forward[at]:
                    self.roles[at] = Role.WEIGHT
        written = {values[at] for at, _ in self._writes(after)}
        known = {values[at] for at in named.values()}
        found = list(named.values())
        pytorch = self._needs_grad.any()
        for at in np.flatnonzero(unproduced & ~self._module).tolist():
            label = tensors[at].label
            data = 3 if self._traits[at] & operators.SOFTMAX else 1  # attention takes query, key and value
            by_place = self._traits[at] & operators.WEIGHTED and tensors[at].slot >= data and "mask" not in label
            by_update = self._needs_grad[at] and values[at] in written
            if by_place or by_update or values[at] in known:
                self.marks[at] |= HOLDS_WEIGHT
                if values[at] not in known and (self._needs_grad[at] or not pytorch):
                    self.roles[at] = Role.WEIGHT
                    found.append(at)
        self.marks[self.roles == Role.WEIGHT] |= HOLDS_WEIGHT
        self.marks[(self.marks & HOLDS_WEIGHT != 0) & (self._needs_grad | (not pytorch))] |= TRAINED

        updates = self._find_updates(rows, values, sorted(found), after)
        # A weight that the forward pass took through an unrecorded call, such as a cast, shows only in its update.
        unseen = sorted(updates.keys() - set(found))
        self.roles[unseen] = Role.WEIGHT
        found += unseen
        # An operator's argument is the same weight as an earlier one if it has its values and no update of its own.
        seen: set[int] = set()
        results: dict[str, list[int]] = {}  # of the backward calls, by their forward calls
        for at in np.flatnonzero(~forward & ~after & ~self._module & self._output).tolist():
            results.setdefault(forward_name(tensors[at].node), []).append(at)
        names = {at: name for name, at in named.items()}
        weights: list[tuple[int, int | None, int | None, int | None]] = []
        for at in sorted(found):
            if at in names or at in updates or values[at] not in seen:
                applied, update = updates.get(at, (None, None))
                raw = gradients.get(names.get(at, ""))
                if raw is None and applied is None and not self._module[at]:
                    raw = self._derivative_by(rows, at, results.get(tensors[at].node, []))
                weights.append((at, raw, applied, update))
            else:
                self.certain = False
            seen.add(values[at])
        return weights

    def _derivative_by(self, rows: Rows, weight: int, results: list[int]) -> int | None:
        """The one result of a backward call that has the weight's shape. They come in any order, some transposed."""
        layouts = self._calls.catalog.layouts
        shape = sorted(layouts[rows["layout"][weight]].shape)
        fitting = [at for at in results if sorted(layouts[rows["layout"][at]].shape) == shape]
        return fitting[0] if len(fitting) == 1 else None

    def _writes(self, after: NDArray[np.bool_]) -> Iterator[tuple[int, int]]:
        """The target and the result of each call that the optimizer makes in place."""
        first: dict[int, int] = {}
        for at in np.flatnonzero(after & self._real).tolist():
            start = first.setdefault(self._call[at], at)
            name = self._tensors[at].op_type
            in_place = name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
            if in_place and self._output[at] and not self._output[start] and self._tensors[at].slot == 0:
                yield start, at

    def _find_updates(
        self, rows: Rows, values: list[int], weights: list[int], after: NDArray[np.bool_]
    ) -> dict[int, tuple[int | None, int]]:
        """By a weight's row, those of its applied gradient and of its last update."""
        waiting: dict[int, deque[int]] = {}
        for at in weights:
            waiting.setdefault(values[at], deque()).append(at)
        writes = list(self._writes(after))
        targets = {target for target, _ in writes}
        last: dict[int, int] = {}
        for target, result in writes:
            queue = waiting.get(values[target])
            # A write through `.data` needs no gradient, so only its values tell; zeros may be the optimizer's own.
            if not (self._needs_grad[target] or (queue and rows["min"][target] < rows["max"][target])):
                continue
            self.marks[target : result + 1] |= UPDATE
            self.marks[[target, result]] |= HOLDS_WEIGHT | TRAINED
            self.certain &= not queue or len(queue) == 1
            weight = queue.popleft() if queue else target
            waiting.setdefault(values[result], deque()).appendleft(weight)
            last[weight] = result
        updates: dict[int, tuple[int | None, int]] = {}
        start, layouts = int(after.argmax()), rows["layout"].tolist()
        for weight, end in sorted(last.items(), key=lambda item: item[1]):
            # The first tensor of its shape that the optimizer reads without writing, since the previous weight.
            reads = (at for at in range(start, end) if layouts[at] == layouts[weight] and not self._output[at])
            gradient = next((at for at in reads if at not in targets and not self._needs_grad[at]), None)
            updates[weight], start = (gradient, end), end
            if gradient is not None:
                self.roles[gradient] = Role.GRADIENT
        return updates

    def _weight(self, value: int, raw: int | None, applied: int | None, update: int | None, scaled: bool) -> Weight:
        # A module's gradient has a name that every step shares, but still carries the loss scale.
        gradient = applied if raw is None or (scaled and applied is not None) else raw
        ids = [None if at is None else int(self.ids[at]) for at in (gradient, update)]
        return Weight(int(self.ids[value]), None, ids[0], None, ids[1])

    def _mark_batch(self, values: NDArray[np.uint64], candidates: NDArray[np.bool_]) -> None:
        """Data that no recorded call made. Between modules, it may be from an operator that was not recorded."""
        if self._module.all():
            entry = (self._call == self._call[0]) | (self._traits & operators.LOSS != 0)
            candidates &= np.isin(values, values[candidates & entry])
        else:
            candidates &= np.isin(values, values[candidates & ~self._module]) | (self._call == self._call[0])
        self.marks[candidates] |= HOLDS_BATCH
        rows = np.flatnonzero(candidates)
        self.roles[rows[np.unique(values[rows], return_index=True)[1]]] = Role.BATCH

    def _find_loss(
        self, rows: Rows, forward: NDArray[np.bool_], derivative: NDArray[np.bool_], producer: NDArray[np.intp]
    ) -> tuple[int | None, int | None]:
        """The numbers of the loss, which is where the backward pass starts, and of the scale applied to it."""
        scalar = self._real & (rows["count"] == 1)
        loss, scale = self._start_of_backward(rows, scalar, np.flatnonzero(scalar & forward & self._output), derivative)
        for _ in range(4):
            if loss is None or not (factors := self._scaling(rows, scalar, loss, producer)):
                break
            self.marks[self._call == self._call[loss]] |= BACKWARD
            unscaled, given = factors
            # A scale that is no tensor shows as the first gradient that the backward pass gives.
            seeded = np.flatnonzero(derivative & self._output & scalar)[:1].tolist()
            loss, scale = int(producer[unscaled]), next(iter(given or seeded), None)
        if loss is not None:
            self.roles[loss] = Role.LOSS
            self.marks[loss] |= IS_LOSS
        if scale is not None:
            self.marks[scale] |= IS_SCALE
            self.roles[scale], self.marks[scale] = Role.UNKNOWN, self.marks[scale] & ~np.uint32(HOLDS_BATCH)
        return (None if loss is None else int(self.ids[loss])), (None if scale is None else int(self.ids[scale]))

    def _start_of_backward(
        self, rows: Rows, scalar: NDArray[np.bool_], results: NDArray[np.intp], derivative: NDArray[np.bool_]
    ) -> tuple[int | None, int | None]:
        """Among the forward pass's single numbers, the row of the one that is differentiated; and its seed, if scaled.

        With no backward pass, or one that starts from many numbers, the last loss operator's result stands for it.
        """
        named = results[self._traits[results] & operators.LOSS != 0]
        if not derivative.any():
            return _last(named), None
        seeds = np.flatnonzero(derivative & ~self._output & ~self._module)
        seed = int(seeds[0] if len(seeds) else np.argmax(derivative & ~self._output))
        own = results[self._call[results] == self._calls.named(0, forward_name(self._tensors[seed].node))]
        before = results[(results < seed) & self._needs_grad[results]]
        if not scalar[seed]:
            return _last(named, before), None
        return _last(own, before, named), seed if _is_scale(rows["max"][seed]) else None

    def _scaling(
        self, rows: Rows, scalar: NDArray[np.bool_], product: int, producer: NDArray[np.intp]
    ) -> tuple[int, list[int]] | None:
        """If a row is a loss times a loss scale: the input that is the loss, and the other inputs."""
        if not self._traits[product] & operators.SCALES or "mul" not in self._tensors[product].op_type:
            return None
        inputs = np.flatnonzero((self._call == self._call[product]) & ~self._output & scalar).tolist()
        made = [at for at in inputs if producer[at] >= 0 and self._needs_grad[at] == self._needs_grad[product]]
        given = [at for at in inputs if at not in made]
        if len(made) != 1:
            return None
        with np.errstate(all="ignore"):
            factor = rows["max"][given[0]] if given else rows["max"][product] / rows["max"][made[0]]
        # A scaler passes its scale as a tensor, which may have fallen to any power of two.
        is_scale = _is_scale(factor) or (given and (factor >= 16 or np.frexp(factor)[0] == 0.5))
        return (made[0], given) if is_scale else None


def _is_scale(factor: float) -> bool:
    return bool(factor >= 16 and np.isfinite(factor) and abs(np.log2(factor) - round(np.log2(factor))) < 0.01)


def _last(*choices: NDArray[np.intp]) -> int | None:
    """The last row of the first choice that has any."""
    return next((int(rows[-1]) for rows in choices if len(rows)), None)
