"""The extremes of modules' outputs, of rectifiers and of attention logits, in the steps that sample them."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch

from ..records import Key, Series
from ..stacks import place
from .gate import GATE, NOTHING, Interest
from .measure import TENSORS, Tensor, dtype_name, elements_of, shape_of
from .models import Model, Module, join, kinds_of
from .tracer import STACKS

MAX_OUTPUTS = 256
"""In one step. A model with more has them sampled in turns."""
MAX_BLOCKS = 64
"""Of a model that cannot be replayed, so many modules are measured in every step, forward and backward."""
MAX_QUERIES, MAX_KEYS = 32, 512

RECTIFIERS = frozenset(("relu", "relu_", "relu6", "gelu", "silu", "hardswish"))
ATTENTION = frozenset(("scaled_dot_product_attention", "softmax", "multi_head_attention_forward"))

_PASSING = {"_DropoutNd", "Identity", "Flatten", "Unflatten", "_Loss"}
_SURVEY = Interest(RECTIFIERS | ATTENTION, None)


class Outputs:
    """A module that is called several times in a step is measured the first time."""

    def __init__(self) -> None:
        self.producers: dict[str, Key] = {}
        """By module: the operator's result that a trace showed it to return."""
        self._series: dict[Key, Series] = {}
        self._modules: list[tuple[str, Module]] = []
        self._model: Model | None = None
        self._surveys = False
        self._blocks: frozenset[int] = frozenset()
        self._found: dict[Series, tuple[Tensor, Tensor]] = {}
        self._nodes: set[str] = set()
        self._turn = self._offered = 0
        self._turns = 1

    def begin(self, model: Model, surveys: bool) -> Interest:
        """Before an outermost call that trains."""
        self._model, self._surveys, self._modules = model, surveys, []
        self._blocks = model.blocks(MAX_BLOCKS) if model.communicates else frozenset()
        return _SURVEY if surveys else Interest(frozenset(), self._blocks) if self._blocks else NOTHING

    def enter(self, module: Module) -> None:
        path = self._model.path_of(module) if self._model else None
        self._modules.append((join(self._path, type(module).__name__) if path is None else path, module))

    def leave(self, result: Any) -> None:
        path, module = self._modules.pop()
        is_block = id(module) in self._blocks
        if not is_block and not (self._surveys and not module._modules and not _passes_on(module.__class__)):
            return
        tensor = next((each for each in TENSORS.find(result) if each.is_floating_point()), None)
        kind = type(module).__name__.removeprefix("FSDP")
        if tensor is None or not self._is_due(path or kind, is_block):
            return
        about: dict[str, Any] = {"role": "activation", "module": path or None, "same_as": self.producers.get(path)}
        series = self._add(Key(kind, path or kind), tensor, about)
        if series and is_block and tensor.requires_grad and not tensor.is_leaf:
            key = Key(kind, f"{series.key.node}.backward")
            about = {"role": "gradient", "marks": ("backward",), "module": path or None, "forward": series.key.node}
            tensor.register_hook(functools.partial(self._gradient, key, {**about, "stack": series.about["stack"]}))

    def operator(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        path, module = self._modules[-1] if self._modules else ("", None)
        if name in RECTIFIERS:
            # A module that does nothing else has a row of its own.
            if module is not None and module._modules and isinstance(result, torch.Tensor):
                node = f"{path}/{name}@{place(STACKS.here())}".lstrip("/")
                if self._is_due(node, False):
                    self._add(Key(name, node), result, {"role": "activation", "module": path or None})
        elif name in ATTENTION and (name != "softmax" or _attends(module)):
            node = f"{path}/attention_logits".lstrip("/")
            if self._is_due(node, True) and (logits := _logits(name, args, kwargs)) is not None:
                about = {"role": "activation", "fact": "attention_logits", "module": path or None}
                self._add(Key("AttentionLogits", node), logits, about)

    def take(self) -> tuple[tuple[Series, ...], list[Tensor]]:
        """What has been measured since the last time: the series, then all minima and all maxima."""
        found, self._found, self._nodes = self._found, {}, set()
        if self._offered:
            self._turn, self._turns, self._offered = self._turn + 1, -(-self._offered // MAX_OUTPUTS), 0
        return tuple(found), [pair[side] for side in (0, 1) for pair in found.values()]

    @property
    def _path(self) -> str:
        return self._modules[-1][0] if self._modules else ""

    def _is_due(self, node: str, always: bool) -> bool:
        if node in self._nodes:
            return False
        self._nodes.add(node)
        self._offered += not always
        return always or (self._offered + self._turn) % self._turns == 0

    def _gradient(self, key: Key, about: dict[str, Any], gradient: Tensor | None) -> None:
        if gradient is not None:
            GATE.own(self._add, key, gradient, about)

    def _add(self, key: Key, tensor: Tensor, about: dict[str, Any]) -> Series | None:
        values = elements_of(tensor)
        if values is None or not values.numel() or values.element_size() < 2:
            return None
        series, shape = self._series.get(key), shape_of(tensor)
        if series is None or series.about.get("same_as") != about.get("same_as"):
            series = Series(key, dtype_name(tensor), shape, **{"stack": STACKS.here(), **about})
        elif series.shape != shape:
            # A length that varies is declared once, as -1.
            merged = tuple(old if old == new else -1 for old, new in zip(series.shape, shape))
            series = series if merged == series.shape else Series(key, series.dtype, merged, **series.about)
        self._series[key] = series
        # Of a tensor that is not contiguous, `aminmax` would make a copy.
        self._found[series] = torch.aminmax(values) if values.is_contiguous() else (values.amin(), values.amax())
        return series


@functools.lru_cache(1024)
def _passes_on(kind: type) -> bool:
    return any(each.__name__ in _PASSING for each in kind.__mro__)


def _attends(module: Module | None) -> bool:
    return any(word in name.lower() for name in kinds_of(module) for word in ("attention", "attn"))


def _logits(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """A sample of the logits of the batch's first element. Where a kernel hides them, they are worked out."""
    given = [elements_of(each) for each in TENSORS.find((args, kwargs))[: 1 if name == "softmax" else 4]]
    if not given or any(each is None or not each.numel() for each in given) or given[0].dim() < 3:  # type: ignore[union-attr]
        return None
    tensors: list[Tensor] = given
    if name == "softmax":
        scores = _spread(tensors[0][0], MAX_QUERIES)
        # A mask is minus infinity, or a number near the least of its type.
        return scores.masked_fill(scores <= -1e4, 0)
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
