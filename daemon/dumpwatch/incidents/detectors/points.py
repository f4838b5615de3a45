"""A step's points on the curves, after those of the steps that were skimmed before it."""

import math
from typing import NamedTuple

import numpy as np

from dumpwatch import table
from dumpwatch.graph.model_graph import Landmarks
from dumpwatch.table import POINT, Points, Scalars

_INFINITIES = {table.POS_INF: math.inf, table.NEG_INF: -math.inf}
_NONE: Points = np.zeros(0, POINT)


def of_skimmed(passed: Scalars, landmarks: Landmarks) -> Points:
    iterations = passed["iteration"]
    begins = np.concatenate([[True], iterations[1:] != iterations[:-1]])
    places = np.cumsum(begins) - 1
    points = np.zeros(places[-1] + 1, POINT)
    points["iteration"] = iterations[begins]
    tensors = (landmarks.loss, landmarks.gradient_norm, landmarks.rate, landmarks.scale)
    for bit, (name, tensor) in enumerate(zip(table.CURVES, tensors, strict=True)):
        own = np.flatnonzero(passed["tensor"] == tensor)
        points[name] = math.nan
        points[name][places[own]] = values = passed["value"][own]
        points["nan"][places[own[np.isnan(values)]]] |= 1 << bit
    shows = np.logical_or.reduce([points["nan"] > 0, *(~np.isnan(points[name]) for name in table.CURVES)])
    return points if shows.all() else points[shows]


def of_step(iteration: int, values: tuple[float, ...], signs: tuple[int, ...]) -> Points:
    """One point, or none. `values` are NaN where they are not finite, and `signs` then has their rows' flags."""
    nan = 0
    if any(signs):
        values = tuple(_INFINITIES.get(sign, value) for value, sign in zip(values, signs, strict=True))
        nan = sum(1 << bit for bit, sign in enumerate(signs) if sign and sign not in _INFINITIES)
    elif all(map(math.isnan, values)):
        return _NONE
    return np.array([(iteration, *values, nan)], POINT)


class Lines(NamedTuple):
    """The points that have a finite loss, as the rules for curves take them."""

    iterations: list[int]
    losses: list[float]
    norms: list[float]
    rates: list[float]


def lines(points: Points) -> Lines:
    if not len(points):
        return Lines([], [], [], [])
    if len(points) == 1:
        iteration, loss, norm, rate, *_ = points.item()
        return Lines([iteration], [loss], [norm], [rate]) if math.isfinite(loss) else Lines([], [], [], [])
    finite = np.isfinite(points["loss"])
    return Lines(*(points[name][finite].tolist() for name in ("iteration", "loss", "gradient_norm", "rate")))
