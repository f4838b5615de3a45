"""Finds PyTorch's rectifiers and attention logits, and follows the blocks of a model that cannot be replayed."""

from __future__ import annotations

import functools
import math
from typing import Any

from ..models import Model
from ..outputs import MASKED, Outputs
from ..records import Key, Series
from .gate import GATE, NOTHING, Interest
from .measure import TENSORS, Tensor, elements_of

MAX_BLOCKS = 64
"""Of a model that cannot be replayed, so many modules are measured in every step, forward and backward."""
MAX_QUERIES, MAX_KEYS = 32, 512

RECTIFIERS = frozenset(("relu", "relu_", "relu6", "gelu", "silu", "hardswish"))
ATTENTION = frozenset(("scaled_dot_product_attention", "softmax", "multi_head_attention_forward"))

_SURVEY = Interest(RECTIFIERS | ATTENTION, None)


class TorchOutputs(Outputs):
    def watch(self, model: Model, surveys: bool) -> Interest:
        """Before an outermost call that trains."""
        self.begin(model, surveys)
        self._blocks = model.blocks(MAX_BLOCKS) if model.communicates else frozenset()
        return _SURVEY if surveys else Interest(frozenset(), self._blocks) if self._blocks else NOTHING

    def operator(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        if name in RECTIFIERS:
            self.add_rectifier(name, result)
        elif name in ATTENTION and (name != "softmax" or self.attends(result)):
            self.add_logits(functools.partial(_logits, name, args, kwargs))

    def _follow_backward(self, series: Series, tensor: Tensor) -> None:
        if tensor.requires_grad and not tensor.is_leaf:
            key = Key(series.key.op_type, f"{series.key.node}.backward")
            about = {
                "role": "gradient",
                "marks": ("backward",),
                "module": series.about.get("module"),
                "forward": series.key.node,
            }
            tensor.register_hook(functools.partial(self._gradient, key, {**about, "stack": series.about["stack"]}))

    def _gradient(self, key: Key, about: dict[str, Any], gradient: Tensor | None) -> None:
        if gradient is not None:
            GATE.own(self._add, key, gradient, about)


def _logits(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """A sample of the logits of the batch's first element. Where a kernel hides them, they are worked out."""
    given = [elements_of(each) for each in TENSORS.find((args, kwargs))[: 1 if name == "softmax" else 4]]
    if not given or any(each is None or not each.numel() for each in given) or given[0].dim() < 3:  # type: ignore[union-attr]
        return None
    tensors: list[Tensor] = given
    if name == "softmax":
        scores = _spread(tensors[0][0], MAX_QUERIES)
        # A mask is minus infinity, or a number near the least of its type.
        return scores.masked_fill(scores <= MASKED, 0)
    if name == "multi_head_attention_forward":
        if kwargs.get("use_separate_proj_weight") or len(args) < 6:
            return None
        query, key = (
            (_spread(each[:, 0], most).float() @ weight.float().T).unflatten(-1, (args[4], -1)).transpose(0, 1)
            for each, weight, most in zip(tensors[:2], tensors[3].chunk(3), (MAX_QUERIES, MAX_KEYS))
        )
    else:
        query, key = _spread(tensors[0][0], MAX_QUERIES).float(), _spread(tensors[1][0], MAX_KEYS).float()
    if query.dim() != key.dim():
        return None
    if query.dim() > 2 and query.size(-3) != key.size(-3):  # several heads share one key
        query, key = query.unflatten(-3, (key.size(-3), -1)), key.unsqueeze(-3)
    return query @ key.mT * (kwargs.get("scale") or 1 / math.sqrt(query.size(-1)))


def _spread(tensor: Tensor, most: int) -> Tensor:
    return tensor[..., :: -(-tensor.size(-2) // most), :]
