"""What the job has shown of its next backward pass: the modules that it called, and what it did with the loss."""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

from ..framework import Module
from ..passes import all_finite
from ..weights import Weights
from . import measure
from .backward import graph_of, leaves_of
from .forward import Forward
from .measure import TENSORS, Tensor, Transfer
from .modules import owners_of
from .replay import Target
from .tape import Given, Made
from .tracer import STACKS

MAX_NOTED = 64
"""Of the modules, and of the losses."""


class Question(NamedTuple):
    """A loss that the job has looked at. If it is bad, the job may skip the backward pass, or stop."""

    target: Target
    loss: Tensor
    transfer: Transfer
    models: list[Module]
    """A job that stops would free them before the replay."""

    @property
    def is_bad(self) -> bool:
        return self.transfer.has_arrived and not all_finite(self.transfer.read()[0])


class Upcoming:
    def __init__(self, forward: Forward, weights: Weights) -> None:
        self._forward, self._weights = forward, weights
        self.question: Question | None = None
        self.scale: Tensor | None = None
        """Of the loss that is about to be differentiated."""
        self.called: list[weakref.ref[Module]] = []
        """The outermost modules that have weights."""
        self.taken: list[tuple[Made, Tensor]] = []
        """The losses whose gradients the job has taken with `autograd.grad`, with their values."""

    def clear(self) -> None:
        """The pass has been made."""
        self.scale, self.called, self.taken = None, [], []

    @property
    def is_training(self) -> bool | None:
        """Whether any of the modules is in training mode. None if there are none."""
        return any(getattr(each(), "training", False) for each in self.called) if self.called else None

    def begins_anew(self, module: Module | None) -> bool:
        """Whether the job calls its first module again, having looked at a loss that it has not differentiated."""
        return bool(self.question and module is not None and self.called and self.called[0]() is module)

    def note_call(self, module: Module) -> None:
        if all(each() is not module for each in self.called):
            self._weights.add_model(self._forward.models.of(module))
            self.called = [*self.called[:MAX_NOTED], weakref.ref(module)]

    def note_question(self, loss: Tensor) -> None:
        """The first bad loss is kept, and one whose value has yet to arrive."""
        made, value = self._forward.tape.origin(loss), measure.elements_of(loss)
        if not made or value is None or (self.question and self.question.is_bad) or self.is_training is False:
            return
        target = Target(([made], None), STACKS.here(), differentiates=False)
        question = Question(target, value, Transfer({0: [value]}), [each.root() for each in self._weights.models])
        self.question = question if question.is_bad or not question.transfer.has_arrived else None

    def note_gradients(self, loss: Tensor) -> None:
        if made := self._forward.tape.origin(loss):
            self.taken = [*self.taken[-MAX_NOTED:], (made, loss.detach())]

    def target(self, roots: list[Tensor], gradients: Any) -> Target:
        """For a `backward` that is being called with these."""
        if within := self._forward.open:
            within.passes += 1
            return Target(([], None), STACKS.here(), True, within, within.passes)
        tape = self._forward.tape
        stand_ins = TENSORS.replace((roots, gradients), lambda t: tape.origin(t) or Given(t, maker=tape.maker_of(t)))
        return Target(stand_ins, STACKS.here())

    def find_weights(self, roots: list[Tensor]) -> None:
        """Those of modules that ran inside a compiled function, or of no module."""
        leaves = leaves_of(graph_of(roots))
        for module in owners_of(leaves):
            self._weights.add_model(self._forward.models.of(module))
        if not self._weights.models and not self._weights.optimizers:
            self._weights.add_loose(leaves)
