"""What is known of the forward pass in the making, and of the cells that it calls."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

from mindspore.ops.auto_generate import gen_ops_prim, pyboost_inner_prim

from ..framework import Module, Tensor
from ..models import Models
from ..outputs import MASKED, Outputs
from ..records import Key, Stack
from ..trace import Trace
from ..weights import Weights
from . import measure
from .calls import Call
from .cells import CellModel, is_holder
from .gate import GATE, STACKS, intercept, replaced
from .replay import Replay
from .tracer import Tracer

RECTIFIERS = ("relu", "gelu", "gelu_ext", "silu", "hswish")


class Forward:
    def __init__(self) -> None:
        self.models, self.outputs = Models(CellModel), Outputs(measure, STACKS)
        self.call: Call | None = None
        """The latest, until its backward pass."""
        self.depth = 0
        """Above 0 inside a forward pass that will be differentiated, and inside a backward pass."""
        self.live: Tracer | None = None
        self.replay: Replay | None = None
        self.tracer: Tracer | None = None
        """The one of the two that is watching just now."""
        self.surveys = False
        self._surveyed = 0
        """How many of the running cells the survey has entered."""

    def enter(self, cell: Module) -> None:
        if self.tracer:
            self.tracer.enter(cell)
        if self.surveys and not self.replay and (self._surveyed or not is_holder(cell)):
            if not self._surveyed:
                self.outputs.begin(self.models.of(cell), True)
            self._surveyed += 1
            self.outputs.enter(cell)

    def leave(self, cell: Module, result: Any) -> None:
        if self.tracer:
            self.tracer.leave(cell, result)
        if self._surveyed and not self.replay:
            self._surveyed -= 1
            self.outputs.leave(result)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Around the job's own forward pass."""
        # The threads of a dataset may call operators too.
        thread, GATE.thread = GATE.thread, threading.get_ident()
        try:
            with self._measuring() if self.surveys or self.live else contextlib.nullcontext():
                yield
        finally:
            self.tracer, self.surveys, GATE.thread = None, False, thread

    @contextlib.contextmanager
    def _measuring(self) -> Iterator[None]:
        sampled = [(gen_ops_prim, f"pyboost_{name}", name) for name in (*RECTIFIERS, "softmax")]
        sampled.append((pyboost_inner_prim._PyboostSoftmaxPrim, "__call__", "softmax"))
        hooks = [
            (o, at, intercept(getattr(o, at), functools.partial(self._sample, name)))
            for o, at, name in sampled
            if self.surveys
        ]
        with replaced(hooks), contextlib.ExitStack() as stack:
            if self.live:
                stack.callback(self.live.stop)
                self.tracer = self.live
                GATE.own(self.live.start)
            yield

    def _sample(self, name: str, original: Any, primitive: Any, *args: Any) -> Any:
        result = original(primitive, *args)
        if self._surveyed and name != "softmax":
            GATE.own(self.outputs.add_rectifier, name.removesuffix("_ext"), result)
        elif self._surveyed and GATE.own(self.outputs.attends, result):
            GATE.own(
                self.outputs.add_logits, functools.partial(measure.logits_of, measure.first_floating(args), MASKED)
            )
        return result

    # What an inquiry asks for

    def play(self, targets: list[Call], trace: Trace, weights: Weights, brief: bool) -> str | None:
        outside = self.tracer, self.depth
        self.tracer = self.replay = Replay(trace, self.models, brief)
        self.replay.name({name: each for group in weights.groups for name, each in zip(group.names, group.tensors)})
        self.depth = 0
        try:
            return self.replay.run(targets)
        finally:
            self.replay, (self.tracer, self.depth) = None, outside

    def batch_of(self, target: Call) -> list[tuple[Stack, Tensor]]:
        return [(target.stack, each) for each in target.batch()]

    def name_producers(self, outputs: dict[str, Key]) -> None:
        self.outputs.producers.update(outputs)
