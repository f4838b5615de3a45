"""Histories that are asked for by what the tensors are for, such as `loss` or `weights`, and not by a node's name."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dumpwatch import table
from dumpwatch.graph import Graph, Role
from dumpwatch.model import Layout
from dumpwatch.runs.reader import WHEN, RunReader
from dumpwatch.store.schema import BUCKET
from dumpwatch.table import NAN, NON_FINITE, REQUIRES_GRAD, Rows

LAYOUT = Layout("float64", ())
FIGURES = ("loss", "gradient_norm", "weight_norm")
"""One number for each step, which may have to be put together from several tensors."""

_SYNONYMS = {"grad_norm": "gradient_norm", "scale": "loss_scale", "lr": "learning_rate", "rate": "learning_rate"}
_ROLES = {role.name.lower(): role for role in Role if role is not Role.UNKNOWN}


class Figure(NamedTuple):
    points: Rows
    rows: Rows
    """By rank, and then oldest first."""


def spelt(name: str) -> str | None:
    """The role or figure that a name means, if any: `Gradient norm`, `weights` and `lr` all do."""
    word = name.strip().lower().replace("-", "_").replace(" ", "_")
    known = (*FIGURES, *_ROLES, "loss_scale", "learning_rate")
    return next((each for each in (_SYNONYMS.get(word, word), word.removesuffix("s")) if each in known), None)


def tensors_for(graph: Graph, name: str) -> list[int]:
    """The tensors that play a role, or that a figure is made of."""
    landmarks = graph.landmarks()
    weights = landmarks.weights
    choices: dict[str, Sequence[int | None]] = {
        "loss": [landmarks.loss, *landmarks.more_losses],
        "loss_scale": [landmarks.scale],
        "learning_rate": [weight.rate for weight in weights if weight.rate is not None][:1],
        "weight": [weight.value for weight in weights],
        "gradient": [weight.gradient for weight in weights],
    }
    choices["weight_norm"], choices["gradient_norm"] = choices["weight"], choices["gradient"]
    if landmarks.gradient_norm is not None:
        choices["gradient_norm"] = [landmarks.gradient_norm]
    found = sorted({tensor for tensor in choices.get(name, ()) if tensor is not None})
    return found or (np.flatnonzero(graph.roles() == _ROLES[name]).tolist() if name in _ROLES else [])


def figure(reader: RunReader, graph: Graph, name: str, tensors: list[int], rank: int | None) -> Figure:
    """The same numbers as the rank's trends."""
    landmarks = graph.landmarks()
    if name == "loss":
        points, total, shown = _summed(reader, tensors, rank, _losses)
        values = total * len(tensors) / shown * landmarks.loss_factor
    else:
        points, total, _ = _summed(reader, tensors, rank, lambda rows: (rows["l2"] ** 2, rows["count"] != 0))
        values = np.sqrt(total)
        if name == "gradient_norm" and landmarks.gradient_norm is None and landmarks.scaled_gradients:
            values /= _scales(reader, landmarks.scale, points, rank)
    rows = table.blank(len(points))
    rows["tensor"], rows["count"], rows["sequence"] = tensors[0], 1, np.arange(len(points))
    rows["flags"] = np.where(np.isnan(values), NAN, 0)
    for column in ("min", "max", "mean"):
        rows[column] = values
    return Figure(points, rows)


_Terms = Callable[[Rows], tuple[NDArray[np.float64], NDArray[np.bool_]]]
"""For each row, what it adds to its step's sum, and whether it counts."""


def _losses(rows: Rows) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    """An evaluation's loss may go by the same name as training's, but needs no gradient."""
    trains = rows["flags"] & REQUIRES_GRAD != 0
    return np.where(np.isnan(rows["mean"]), rows["max"], rows["mean"]), trains if trains.any() else ~trains


def _summed(
    reader: RunReader, tensors: list[int], rank: int | None, terms: _Terms
) -> tuple[Rows, NDArray[np.float64], NDArray[np.intp]]:
    """The steps, the sum in each, which is NaN if a term is not finite, and the number of its terms."""
    steps: dict[tuple[int, ...], dict[int, float]] = {}
    # A bucket at a time, since the store reads whole buckets into memory.
    for _, bucket in groupby(tensors, key=lambda tensor: tensor // BUCKET):
        points, rows = reader.history(list(bucket), rank)
        values, counts = terms(rows)
        values = np.where(rows["flags"] & NON_FINITE, np.nan, values)
        keys = points[["rank", "execution", "iteration"]][counts].tolist()
        for key, tensor, value in zip(keys, rows["tensor"][counts].tolist(), values[counts].tolist(), strict=True):
            steps.setdefault(key, {})[tensor] = value  # of several copies that a loop wrote, the last stays
    order = sorted(steps)
    points = np.zeros(len(order), WHEN)
    points[["rank", "execution", "iteration"]] = order
    totals = np.array([sum(steps[key].values()) for key in order], np.float64)
    return points, totals, np.array([len(steps[key]) for key in order], np.intp)


def _scales(reader: RunReader, scale: int | None, wanted: Rows, rank: int | None) -> NDArray[np.float64]:
    points, scales, _ = _summed(reader, [] if scale is None else [scale], rank, _losses)
    by_step = dict(zip(points.tolist(), scales.tolist(), strict=True))
    return np.array([by_step.get(step) or np.nan for step in wanted.tolist()], np.float64)
