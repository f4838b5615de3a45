"""Histories that are asked for by what the tensors are for, such as `loss` or `weights`, and not by a node's name."""

import math
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dumpwatch import table
from dumpwatch.graph import Graph, Role
from dumpwatch.model import Layout
from dumpwatch.runs.reader import WHEN, RunReader
from dumpwatch.store.schema import BUCKET
from dumpwatch.table import NON_FINITE, Rows

LAYOUT = Layout("float64", ())
FIGURES = ("loss", "gradient_norm", "weight_norm")
"""One number for each step, which may have to be put together from several tensors."""

_SYNONYMS = {"grad_norm": "gradient_norm", "scale": "loss_scale", "lr": "learning_rate", "rate": "learning_rate"}
_ROLES = {role.name.lower(): role for role in Role if role is not Role.UNKNOWN}


class Figure(NamedTuple):
    points: Rows
    rows: Rows
    """Oldest first."""


def spelt(name: str) -> str | None:
    """The role or figure that a name means, if any: `Gradient norm`, `weights` and `lr` all do."""
    word = name.strip().lower().replace("-", "_").replace(" ", "_")
    known = (*FIGURES, *_ROLES, "loss_scale", "learning_rate")
    return next((each for each in (_SYNONYMS.get(word, word), word.removesuffix("s")) if each in known), None)


def spellings(name: str) -> tuple[str, ...]:
    return (name, *(word for word, meant in _SYNONYMS.items() if meant == name))


def tensors_for(graph: Graph, name: str) -> list[int]:
    """The tensors that play a role, or that a figure is made of."""
    landmarks = graph.landmarks()
    weights = landmarks.weights
    choices: dict[str, Sequence[int | None]] = {
        "loss": [landmarks.loss, *landmarks.more_losses],
        "loss_scale": [landmarks.scale],
        "learning_rate": [rate for rate in (landmarks.rate, *(each.rate for each in weights)) if rate is not None][:1],
        "weight": [weight.value for weight in weights],
        "gradient": [weight.gradient for weight in weights],
    }
    choices["weight_norm"], choices["gradient_norm"] = choices["weight"], choices["gradient"]
    if landmarks.gradient_norm is not None:
        choices["gradient_norm"] = [landmarks.gradient_norm]
    found = sorted({tensor for tensor in choices.get(name, ()) if tensor is not None})
    return found or (np.flatnonzero(graph.roles() == _ROLES[name]).tolist() if name in _ROLES else [])


def figure(reader: RunReader, name: str, tensors: list[int], rank: int) -> Figure:
    """The same numbers as the rank's trends."""
    points, values = _curve(reader, name, rank) if name in table.CURVES else _norm(reader, tensors, rank)
    rows = table.of_numbers(values)
    rows["tensor"], rows["sequence"] = tensors[0], np.arange(len(rows))
    return Figure(points, rows)


def _curve(reader: RunReader, name: str, rank: int) -> tuple[Rows, NDArray[np.float64]]:
    """The steps that show it, over the whole run."""
    launches = reader.curves(rank)
    curves = np.concatenate([np.zeros(0, table.POINT), *launches.values()])
    points = np.zeros(len(curves), WHEN)
    points["rank"], points["iteration"] = rank, curves["iteration"]
    points["execution"] = np.repeat(list(launches), [len(each) for each in launches.values()])
    shown = ~np.isnan(curves[name]) | (curves["nan"] >> table.CURVES.index(name) & 1 > 0)
    return points[shown], curves[name][shown]


def _norm(reader: RunReader, tensors: list[int], rank: int) -> tuple[Rows, NDArray[np.float64]]:
    """The steps that history holds, and the norm of all these tensors in each. It is NaN if one is not finite."""
    steps: dict[tuple[int, ...], dict[int, float]] = {}
    # A bucket at a time, since the store reads whole buckets into memory.
    for _, bucket in groupby(tensors, key=lambda tensor: tensor // BUCKET):
        points, rows = reader.history(list(bucket), rank)
        norms, counts = np.where(rows["flags"] & NON_FINITE, np.nan, rows["l2"]), rows["count"] != 0
        keys = points[["rank", "execution", "iteration"]][counts].tolist()
        for key, tensor, norm in zip(keys, rows["tensor"][counts].tolist(), norms[counts].tolist(), strict=True):
            steps.setdefault(key, {})[tensor] = norm  # of several copies that a loop wrote, the last stays
    order = sorted(steps)
    points = np.zeros(len(order), WHEN)
    points[["rank", "execution", "iteration"]] = order
    return points, np.array([math.hypot(*steps[key].values()) for key in order], np.float64)
