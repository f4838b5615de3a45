"""The few numbers of a rank that are worth a chart."""

import math

import numpy as np

from dumpwatch.incidents.detectors.frame import Frame
from dumpwatch.model import Sign, Trends
from dumpwatch.table import CURVES

MASK = 0.99
"""Attention masks are often filled with their type's lowest value, which is no sign of an overflow to come."""


def advance(last: Trends, frame: Frame) -> Trends:
    """The trends after this step. One that it does not show keeps its value, as gradients do while they accumulate."""
    shares = frame.magnitudes[:-1] / frame.index.largest[frame.rows["layout"]]
    shares[(shares > MASK) & (frame.rows["max"] < frame.magnitudes[:-1])] = 0
    if len(frame.flowing):
        # Other tensors, such as the outputs of fused optimizers, can be leftover memory.
        shares = shares[frame.flowing[frame.flowing >= 0]]
    fullest = float(np.fmax.reduce(shares, initial=0))
    headroom = _finite(1 / fullest) if fullest and not frame.parts.logged else last.overflow_headroom
    has_norm = frame.norm_row >= 0 or (
        frame.parts.landmarks.gradient_norm is None and frame.gradients.max(initial=-1) >= 0
    )
    has_loss = frame.loss_row >= 0 and frame.training
    non_finite = last.non_finite
    if non_finite or frame.non_finite.any():
        shown = {"loss": has_loss, "gradient_norm": has_norm}
        signs = {name: _sign(frame, name) if now else non_finite.get(name) for name, now in shown.items()}
        non_finite = {name: sign for name, sign in signs.items() if sign}
    return Trends(
        _finite(frame.loss) if has_loss else last.loss,
        _finite(frame.gradient_norm) if has_norm else last.gradient_norm,
        _finite(frame.weight_norm) if frame.values.max(initial=-1) >= 0 else last.weight_norm,
        headroom,
        non_finite,
        _latest(frame, "rate", last.learning_rate),
        _latest(frame, "scale", last.loss_scale),
    )


def _latest(frame: Frame, curve: str, last: float | None) -> float | None:
    """A log may show a curve less often than the loss, and so only in the steps that were skimmed."""
    return next(filter(math.isfinite, reversed(frame.curve[curve].tolist())), last)


def _sign(frame: Frame, curve: str) -> Sign | None:
    """What a curve is in this step, if it is not finite."""
    if not len(frame.curve):
        return None
    point = frame.curve[-1]
    if point["nan"] >> CURVES.index(curve) & 1:
        return "nan"
    return None if not math.isinf(point[curve]) else "+inf" if point[curve] > 0 else "-inf"


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
