"""Finds a step's losses, which are where its backward passes start, and the loss scale."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dumpwatch.graph import operators
from dumpwatch.roles import BACKWARD, HOLDS_BATCH, IS_LOSS, IS_SCALE, Role
from dumpwatch.sources.msprobe.names import forward_name
from dumpwatch.sources.msprobe.step import RecordedStep

MAX_PASSES = 256


class Losses(NamedTuple):
    rows: list[int]
    """One for each micro-batch whose loss is shown."""
    scale: int | None
    factor: float = 1.0
    """The job's loss is this times their sum."""
    divisor: int = 1


def find(step: RecordedStep, passes: int) -> Losses:
    """`passes` is the number of backward passes that the modules' gradients show, or 0."""
    results = np.flatnonzero(step.scalar & step.forward & step.output)
    first, seed = (
        _start_of_backward(step, results) if step.derivative.any() else (_without_backward(step, results), None)
    )
    first, scale = _before_scaling(step, first, seed)
    if first is None:
        return Losses([], _marked_as_scale(step, scale))
    later = {_before_scaling(step, row, None)[0] for row in _starts_of_later_passes(step, results)}
    every = sorted({first, *(row for row in later if row is not None)})
    step.roles[every] = Role.LOSS
    step.marks[every] |= IS_LOSS
    # Another sort of loss in the same step, as a GAN has, is no micro-batch of the first.
    rows = [first, *(row for row in every if row > first and step.name(row) == step.name(first))]
    # Each micro-batch's loss is either its share of the whole, or a mean of its own.
    are_shares = bool(step.traits[first] & operators.SCALES)
    factor = (max(passes, len(rows)) if are_shares and rows == every else 1) / len(rows)
    single = len(every) == 1 and passes <= 1
    return Losses(rows, _marked_as_scale(step, scale), factor, _divisor(step, first) if single else 1)


def _marked_as_scale(step: RecordedStep, scale: int | None) -> int | None:
    if scale is not None:
        step.roles[scale], step.marks[scale] = Role.UNKNOWN, step.marks[scale] & ~np.uint32(HOLDS_BATCH) | IS_SCALE
    return scale


def _without_backward(step: RecordedStep, results: NDArray[np.intp]) -> int | None:
    """The last loss operator's result stands for it, with whatever is then added to it or replaces it."""
    loss = _last(results[step.traits[results] & operators.LOSS != 0])
    for at in results[results > loss].tolist()[:32] if loss is not None else ():
        same_kind = step.needs_grad[at] == step.needs_grad[loss]
        follows = step.traits[at] & operators.FILLS or (step.needs_grad[at] and not step.module[at])
        if same_kind and follows and step.values[loss] in step.values[step.inputs_of(at)]:
            loss = at
    if loss is None and step.after.any():
        loss = _last(results[step.needs_grad[results]])
    return loss


def _start_of_backward(step: RecordedStep, results: NDArray[np.intp]) -> tuple[int | None, int | None]:
    """Among the forward pass's single numbers, the row of the one that is differentiated; and its seed, if scaled.

    Where the backward pass starts from many numbers, the last loss operator's result stands for it.
    """
    named = results[step.traits[results] & operators.LOSS != 0]
    seeds = np.flatnonzero(step.derivative & ~step.output & ~step.module)
    seed = int(seeds[0] if len(seeds) else np.argmax(step.derivative & ~step.output))
    before = results[(results < seed) & step.needs_grad[results]]
    if not step.scalar[seed]:
        return _last(named[named < seed], named, before), None
    return _last(_own(step, results, seed), before, named), seed if _is_scale(step.rows["max"][seed]) else None


def _starts_of_later_passes(step: RecordedStep, results: NDArray[np.intp]) -> list[int]:
    """A backward pass that follows forward calls, and begins with one number, begins at a loss."""
    starts = np.flatnonzero(step.derivative[1:] & ~step.derivative[:-1]) + 1
    seeds = [seed for seed in starts[1:].tolist() if step.scalar[seed] and not step.output[seed]][:MAX_PASSES]
    return [loss for seed in seeds if (loss := _last(_own(step, results, seed))) is not None]


def _own(step: RecordedStep, results: NDArray[np.intp], seed: int) -> NDArray[np.intp]:
    """The results of the forward call that a backward call's input belongs to."""
    own: NDArray[np.intp] = results[step.call[results] == step.calls.named(0, forward_name(step.tensors[seed].node))]
    return own


def _before_scaling(step: RecordedStep, loss: int | None, scale: int | None) -> tuple[int | None, int | None]:
    for _ in range(4):
        if loss is None or not (factors := _scaling(step, loss)):
            break
        step.marks[step.call == step.call[loss]] |= BACKWARD
        unscaled, given = factors
        step.marks[given] &= ~np.uint32(HOLDS_BATCH)
        # A scale that is no tensor shows as the first gradient that the backward pass gives.
        seeded = np.flatnonzero(step.derivative & step.output & step.scalar)[:1].tolist()
        # One NaN looks like another, so the loss is the latest of the equal results.
        equal = np.flatnonzero((step.output & (step.values == step.values[unscaled]))[:unscaled])
        is_finite = not np.isnan(step.rows["max"][unscaled])
        loss, scale = int(step.producer[unscaled] if is_finite else equal[-1]), next(iter(given or seeded), None)
    return loss, scale


def _scaling(step: RecordedStep, product: int) -> tuple[int, list[int]] | None:
    """If a row is a loss times a loss scale: the input that is the loss, and the other inputs."""
    if not step.traits[product] & operators.SCALES or "mul" not in step.tensors[product].op_type:
        return None
    most, inputs = step.rows["max"], [at for at in step.inputs_of(product) if step.scalar[at]]
    made = [at for at in inputs if step.producer[at] >= 0 and step.needs_grad[at] == step.needs_grad[product]]
    given = [at for at in inputs if at not in made]
    if len(made) != 1:
        return None
    with np.errstate(all="ignore"):
        factor = most[given[0]] if given else most[product] / most[made[0]]
    # A scaler passes its scale as a tensor, which may have fallen to any power of two.
    is_scale = _is_scale(factor) or (given and (factor >= 16 or np.frexp(factor)[0] == 0.5))
    return (made[0], given) if is_scale else None


def _divisor(step: RecordedStep, loss: int) -> int:
    inputs = step.inputs_of(loss)
    if not step.traits[loss] & operators.SCALES or len(inputs) != 1:
        return 1
    with np.errstate(all="ignore"):
        ratio = float(step.rows["max"][inputs[0]] / step.rows["max"][loss])
    return round(ratio) if 1 < ratio <= MAX_PASSES and abs(ratio - round(ratio)) < 0.02 else 1


def _is_scale(factor: float) -> bool:
    return bool(factor >= 16 and np.isfinite(factor) and abs(np.log2(factor) - round(np.log2(factor))) < 0.01)


def _last(*choices: NDArray[np.intp]) -> int | None:
    """The last row of the first choice that has any."""
    return next((int(rows[-1]) for rows in choices if len(rows)), None)
