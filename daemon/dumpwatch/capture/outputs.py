"""The extremes of modules' outputs, of rectifiers and of attention logits, in the steps that sample them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .framework import Measure, Module, Tensor
from .models import Model, join, kinds_of
from .records import Key, Series
from .stacks import Stacks, place

MAX_OUTPUTS = 256
"""In one step. A model with more has them sampled in turns."""
MASKED = -1e4
"""A logit that is no larger is a mask."""

_PASSING = {"_DropoutNd", "Dropout", "Identity", "Flatten", "Unflatten", "_Loss", "LossBase"}


class Outputs:
    """A module that is called several times in a step is measured the first time."""

    def __init__(self, measure: Measure, stacks: Stacks) -> None:
        self._measure, self._stacks = measure, stacks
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

    def begin(self, model: Model, surveys: bool) -> None:
        """Before an outermost call that trains."""
        self._model, self._surveys, self._modules = model, surveys, []

    def enter(self, module: Module) -> None:
        path = self._model.path_of(module) if self._model else None
        self._modules.append((join(self._path, type(module).__name__) if path is None else path, module))

    def leave(self, result: Any) -> None:
        path, module = self._modules.pop()
        is_block = id(module) in self._blocks
        if not is_block and not (self._surveys and self._is_leaf(module) and _PASSING.isdisjoint(kinds_of(module))):
            return
        tensor = self._measure.first_floating(result)
        kind = type(module).__name__.removeprefix("FSDP")
        if tensor is None or not self._is_due(path or kind, is_block):
            return
        about: dict[str, Any] = {"role": "activation", "module": path or None, "same_as": self.producers.get(path)}
        series = self._add(Key(kind, path or kind), tensor, about)
        if series and is_block:
            self._follow_backward(series, tensor)

    def add_rectifier(self, name: str, result: Any) -> None:
        """A module that does nothing else has a row of its own."""
        if self._modules and not self._is_leaf(self._modules[-1][1]) and self._measure.is_tensor(result):
            node = f"{self._path}/{name}@{place(self._stacks.here())}".lstrip("/")
            if self._is_due(node, False):
                self._add(Key(name, node), result, {"role": "activation", "module": self._path or None})

    def attends(self, weights: Any) -> bool:
        """Whether a softmax is that of attention. Self-attention's is square, whatever its module is called."""
        kinds = kinds_of(self._modules[-1][1]) if self._modules else ()
        shape = self._measure.shape_of(weights) if self._measure.is_tensor(weights) else ()
        is_square = len(shape) > 2 and shape[-1] == shape[-2]
        return is_square or any(word in name.lower() for name in kinds for word in ("attention", "attn"))

    def add_logits(self, sample: Callable[[], Tensor | None]) -> None:
        node = f"{self._path}/attention_logits".lstrip("/")
        if self._is_due(node, True) and (logits := sample()) is not None:
            about = {"role": "activation", "fact": "attention_logits", "module": self._path or None}
            self._add(Key("AttentionLogits", node), logits, about)

    def _follow_backward(self, series: Series, tensor: Tensor) -> None:
        """A framework that can also measures the gradient of a block's output."""

    def take(self) -> tuple[tuple[Series, ...], list[Tensor]]:
        """What has been measured since the last time: the series, then all minima and all maxima."""
        found, self._found, self._nodes = self._found, {}, set()
        if self._offered:
            self._turn, self._turns, self._offered = self._turn + 1, -(-self._offered // MAX_OUTPUTS), 0
        return tuple(found), [pair[side] for side in (0, 1) for pair in found.values()]

    @property
    def _path(self) -> str:
        return self._modules[-1][0] if self._modules else ""

    def _is_leaf(self, module: Module) -> bool:
        return self._model is not None and next(self._model.children(module), None) is None

    def _is_due(self, node: str, always: bool) -> bool:
        if node in self._nodes:
            return False
        self._nodes.add(node)
        self._offered += not always
        return always or (self._offered + self._turn) % self._turns == 0

    def _add(self, key: Key, tensor: Tensor, about: dict[str, Any]) -> Series | None:
        if (extremes := self._measure.extremes(tensor)) is None:
            return None
        series, shape = self._series.get(key), self._measure.shape_of(tensor)
        if series is None or series.about.get("same_as") != about.get("same_as"):
            series = Series(key, self._measure.dtype_name(tensor), shape, **{"stack": self._stacks.here(), **about})
        elif series.shape != shape:
            # A length that varies is declared once, as -1.
            merged = tuple(old if old == new else -1 for old, new in zip(series.shape, shape))
            series = series if merged == series.shape else Series(key, series.dtype, merged, **series.about)
        self._series[key] = series
        self._found[series] = extremes
        return series
