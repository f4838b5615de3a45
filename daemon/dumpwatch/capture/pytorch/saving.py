"""Tells a checkpoint from whatever else the job saves."""

from __future__ import annotations

import itertools
from typing import Any

import torch

from ..weights import Weights
from .measure import address_of

_PACKS = (dict, list, tuple)


def holds_weights(weights: Weights, content: Any) -> bool:
    """Whether what the job saves holds a model's weights, which makes it a checkpoint."""
    weights.update()
    ends = {".".join(name.split(".")[-2:]) for group in weights.groups for name in group.names}
    own = {address_of(each) for group in weights.groups for each in group.tensors} - {None}
    values = [content]
    for _ in range(4):
        tables = [each for each in values if isinstance(each, dict)]
        if any(isinstance(each, torch.nn.Module) for each in values):
            return True
        if any(".".join(str(key).split(".")[-2:]) in ends for each in tables for key in each):
            return True
        parts = [each.values() if isinstance(each, dict) else each for each in values if isinstance(each, _PACKS)]
        values = list(itertools.islice(itertools.chain.from_iterable(parts), 100_000))
        if any(isinstance(each, torch.Tensor) and address_of(each) in own for each in values):
            return True
    return False
