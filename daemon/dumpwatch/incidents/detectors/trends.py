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
    fullest = 0 if frame.parts.logged else _fullest(frame)
    headroom = _finite(1 / fullest) if fullest else last.overflow_headroom
    has_norm = frame.norm_row >= 0 or (frame.parts.landmarks.gradient_norm is None and frame.has_gradients)
    has_loss = frame.loss_row >= 0 and frame.training
    non_finite = last.non_finite
    if non_finite or not frame.is_finite:
        shown = {"loss": has_loss, "gradient_norm": has_norm}
        signs = {name: _sign(frame, name) if now else non_finite.get(name) for name, now in shown.items()}
        non_finite = {name: sign for name, sign in signs.items() if sign}
    return Trends(
        _finite(frame.loss) if has_loss else last.loss,
        _finite(frame.gradient_norm) if has_norm else last.gradient_norm,
        _finite(frame.weight_norm) if frame.has_values else last.weight_norm,
        headroom,
        non_finite,
        _latest(frame, "rate", last.learning_rate),
        _latest(frame, "scale", last.loss_scale),
    )


def _fullest(frame: Frame) -> float:
    """The greatest share of its type's range that a tensor takes."""
    # Other tensors, such as the outputs of fused optimizers, can be leftover memory.
    places = frame.flowing if len(frame.flowing) else np.arange(len(frame.rows))
    sizes = frame.magnitudes[places]
    shares = sizes / frame.index.largest.take(frame.rows["layout"][places])
    if (fullest := np.fmax.reduce(shares)) > MASK:
        shares[(shares > MASK) & (frame.rows["max"][places] < sizes)] = 0
        fullest = np.fmax.reduce(shares)
    return float(fullest) if fullest > 0 else 0


def _latest(frame: Frame, curve: str, last: float | None) -> float | None:
    """A log may show a curve less often than the loss, and so only in the steps that were skimmed."""
    return next(filter(math.isfinite, reversed(frame.curve[curve].tolist())), last) if len(frame.curve) else last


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
