"""Infers the structure of a step from msprobe's records, which store no edges: by order, names and equal values."""

import re
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dumpwatch.graph import operators
from dumpwatch.graph.calls import Calls
from dumpwatch.graph.model_graph import Landmarks
from dumpwatch.roles import (
    DERIVATIVE,
    HOLDS_BATCH,
    HOLDS_STATISTICS,
    HOLDS_WEIGHT,
    LEFTOVER,
    UPDATE,
    Marks,
    Role,
    Weight,
)
from dumpwatch.sources.msprobe import losses, optimizers, weights
from dumpwatch.sources.msprobe.names import is_distributed, is_in_place
from dumpwatch.sources.msprobe.step import Mask, RecordedStep
from dumpwatch.table import NAN, Rows

_RECEIVES = re.compile(r"i?recv|broadcast|scatter|(all)?gather.*|reducescatter.*|alltoall.*")
_ADD_TO_FIRST = ("addmm", "addbmm", "baddbmm")
"""With a factor of 0 for their first argument, these are given fresh memory."""


@dataclass
class Inference:
    """One step's structure. `roles` and `marks` line up with its rows, whose tensors are `ids`."""

    ids: NDArray[np.int32]
    roles: NDArray[np.uint8]
    marks: Marks
    landmarks: Landmarks
    divisor: int
    """The whole number by which its only loss is divided last of all, as for accumulating gradients; or else 1."""
    legible: bool
    """Its values were known, and few were NaN."""
    certain: bool
    """False if another step with the same calls may tell more."""
    tries: int = 1

    @property
    def completeness(self) -> tuple[bool, bool, bool]:
        """Whether it has a backward pass, an update, and the norm by which the gradients are clipped."""
        seen = int(np.bitwise_or.reduce(self.marks))
        return bool(seen & DERIVATIVE), bool(seen & UPDATE), self.landmarks.gradient_norm is not None


def infer(rows: Rows, calls: Calls) -> Inference:
    step = RecordedStep(rows, calls)
    _mark_buffers(step)
    _mark_statistics(step)
    unproduced = step.forward & ~step.output & (step.producer < 0) & (step.marks & (LEFTOVER | HOLDS_STATISTICS) == 0)
    found, passes = weights.find(step, unproduced & step.real)
    _mark_batch(step, unproduced & ~step.needs_grad & (step.marks & HOLDS_WEIGHT == 0))
    loss = losses.find(step, passes)
    norm = optimizers.find_gradient_norm(step, sum(each.raw is not None for each in found))

    def number(row: int | None) -> int | None:
        return None if row is None else int(step.ids[row])

    # A module's gradient has a name that every step shares, but still carries the loss scale.
    unscaled = loss.scale is not None and any(each.applied is not None for each in found)
    gradients = [each.applied if each.raw is None or (unscaled and each.applied) else each.raw for each in found]
    landmarks = Landmarks(
        [
            Weight(int(step.ids[each.value]), None, number(gradient), None, number(each.update))
            for each, gradient in zip(found, gradients, strict=True)
        ],
        number(loss.rows[0] if loss.rows else None),
        number(loss.scale),
        number(norm),
        tuple(step.ids[loss.rows[1:]].tolist()),
        loss.factor,
        loss.scale is not None and not unscaled,
    )
    legible = bool(rows["layout"].all() and np.count_nonzero(rows["flags"] & NAN) * 20 <= len(rows))
    return Inference(step.ids, step.roles, step.marks, landmarks, loss.divisor, legible, legible and step.certain)


def _mark_buffers(step: RecordedStep) -> None:
    step.marks[step.output & (step.traits & operators.ALLOCATES != 0)] |= LEFTOVER
    distributed = step.named(is_distributed)
    for at in np.flatnonzero(distributed).tolist():
        tensor, name = step.tensors[at], step.name(at)
        first = tensor.label.startswith(("input_args.0", "input_kwargs.output", "input_kwargs.tensor_list"))
        into = first or (tensor.label == "input_kwargs.tensor" and "gather" not in name)
        if name == "gather":
            into = tensor.label.startswith(("input_args.1", "input_kwargs.gather_list"))
        if name == "irecv" or (tensor.io == "input" and into and _RECEIVES.fullmatch(name)):
            step.marks[at] |= LEFTOVER
    labels = np.fromiter((tensor.label for tensor in step.tensors), object)
    overwritten = (labels == "input_args.0") & (step.traits & operators.OVERWRITES != 0)
    step.marks[~distributed & (overwritten | (labels == "input_kwargs.out"))] |= LEFTOVER


def _mark_statistics(step: RecordedStep) -> None:
    """The functions take a norm's running mean and variance before its gain and bias, and the kernels after them."""
    for at in np.flatnonzero((step.traits & operators.KEEPS_STATISTICS != 0) & step.forward & ~step.output).tolist():
        tensor = step.tensors[at]
        places = (".1", ".2") if tensor.node.startswith(("Functional.", "MintFunctional.")) else (".3", ".4")
        by_place = not step.module[at] and tensor.label in [f"input_args{place}" for place in places]
        if by_place or re.search(r"\.(running|moving)_(mean|var)", tensor.label):
            step.marks[at] |= HOLDS_STATISTICS
            step.roles[at] = Role.RUNNING_STATISTICS


def _mark_batch(step: RecordedStep, candidates: Mask) -> None:
    """Data that no recorded call made. Between modules, it may be from an operator that was not recorded."""
    values, opening = step.values, step.call == step.call[0]
    for at in np.flatnonzero(candidates).tolist():
        # What the step writes into is fresh memory or a counter, as likely as not.
        tensor = step.tensors[at]
        is_target = step.traits[at] & operators.PLACES or (step.rows["count"][at] == 1 and is_in_place(tensor.op_type))
        candidates[at] = not ((is_target or step.name(at) in _ADD_TO_FIRST) and tensor.slot == 0)
    if not (step.output & step.forward).any():  # with inputs alone, nothing is seen to be made
        candidates &= opening | ~step.real
    elif step.module.all():
        candidates &= np.isin(values, values[candidates & (opening | (step.traits & operators.LOSS != 0))])
    else:
        candidates &= np.isin(values, values[candidates & ~step.module]) | opening
    step.marks[candidates] |= HOLDS_BATCH
    rows = np.flatnonzero(candidates)
    step.roles[rows[np.unique(values[rows], return_index=True)[1]]] = Role.BATCH
