"""The outermost calls of a step, noted so that they can be made again. No result is held.

A call refers to the calls that made its arguments, and only a living tensor or a backward pass refers to a call. So
whatever leads to neither is freed at once, with the batch that it holds.
"""

from __future__ import annotations

import collections
import itertools
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from ..identity import ByIdentity
from ..nesting import Nesting
from ..records import Stack
from .circumstances import Circumstances, Scope
from .measure import TENSORS, Tensor, version

MAX_HELD_BYTES = 8 << 20
MAX_MODULE_CALLS = 8
MAX_CALLS = 20_000
"""Past both of the first two, or past this, the tape forgets whence the tensors without a gradient came."""

_next_node = torch.autograd._get_sequence_nr


class Made:
    """Stands for a result of an earlier call. `writer` is a later one that changed it through a view."""

    __slots__ = ("call", "index", "is_leaf", "version", "writer")

    def __init__(self, call: Call, index: int, version: int, writer: Call | None = None) -> None:
        self.call, self.index, self.version, self.writer = call, index, version, writer
        self.is_leaf = False
        """Whether the job has since asked for a gradient by it, with `requires_grad_`."""


class Given:
    """Stands for a tensor that no taped call returned, such as the batch. It is held.

    `maker` is the module's call that computed it and left it in an attribute or gave it to a hook, if there is one.
    """

    __slots__ = ("is_copy", "maker", "tensor", "version")

    def __init__(self, tensor: Tensor, is_copy: bool = False, maker: Call | None = None) -> None:
        self.tensor = tensor.detach().clone() if is_copy else tensor
        self.version, self.is_copy, self.maker = version(self.tensor), is_copy, maker


STAND_INS = Nesting((Made, Given), (torch.nn.Module, torch.optim.Optimizer, torch.Tensor))


class Call:
    __slots__ = (
        "__weakref__",
        "arguments",
        "changed",
        "circumstances",
        "function",
        "module",
        "needs_grad",
        "nodes",
        "number",
        "passes",
        "scope",
        "stack",
    )

    def __init__(self, number: int, function: Any, arguments: Any, circumstances: Circumstances, stack: Stack) -> None:
        self.number, self.function, self.arguments = number, function, arguments
        self.circumstances, self.stack = circumstances, stack
        self.module: Any = None
        """What gives the module whose call this is. A result that the job keeps must not keep a whole model."""
        self.scope: Scope | None = None
        self.needs_grad = False
        self.nodes = range(0)
        """The numbers of the autograd nodes that a module's call made."""
        self.passes = 0
        """The backward passes that have begun inside it."""
        self.changed: list[int] = []
        """The arguments that it overwrote. They count as further results."""


class Open(NamedTuple):
    """A call that has begun."""

    call: Call
    inputs: list[Tensor]
    versions: list[int]


class Tape:
    def __init__(self) -> None:
        self._origins: ByIdentity[Made] = ByIdentity()
        self._numbers = itertools.count()
        self._calls = self._module_calls = self._held_bytes = 0
        self._recent: collections.deque[weakref.ref[Call]] = collections.deque(maxlen=MAX_MODULE_CALLS)
        """The modules' calls that made autograd nodes."""
        self.latest: Call | None = None
        """Of those that lead to a gradient. If the job dies in its forward pass, this is what can be replayed."""

    def origin(self, tensor: Tensor) -> Made | None:
        """None also if something has changed the tensor unseen."""
        made = self._origins.get(tensor)
        if made is None or made.version == (now := version(tensor)):
            return made
        base = self._origins.get(tensor._base) if tensor._base is not None else None
        return Made(made.call, made.index, now, base.writer or base.call) if base and base.version == now else None

    def maker_of(self, tensor: Tensor) -> Call | None:
        """For a tensor without an origin: the module's call in which its autograd node was made."""
        if not tensor.requires_grad or (node := tensor.grad_fn) is None:
            return None
        calls = (each() for each in self._recent)
        return next((call for call in calls if call and node._sequence_nr() in call.nodes), None)

    def begin(
        self,
        function: Any,
        arguments: Any,
        circumstances: Circumstances,
        stack: Stack,
        copied: Iterable[Tensor] = (),
    ) -> Open:
        """Of the `copied` tensors, which the call is about to overwrite, a copy is held in their place."""
        inputs: list[Tensor] = []
        copies = set(map(id, copied))

        def stand_in(tensor: Tensor) -> Made | Given:
            inputs.append(tensor)
            if made := self.origin(tensor):
                made.is_leaf = tensor.is_leaf and tensor.requires_grad
            return made or self._hold(tensor, bool(copies) and not copies.isdisjoint((id(tensor), id(tensor._base))))

        self._calls += 1
        if self._calls > MAX_CALLS:
            self._forget_constants()
        call = Call(next(self._numbers), function, TENSORS.replace(arguments, stand_in), circumstances, stack)
        return Open(call, inputs, [version(each) for each in inputs])

    def begin_module(self, module: Any, scope: Scope, arguments: Any, stack: Stack, copied: Iterable[Tensor]) -> Open:
        self._module_calls += 1
        if self._module_calls > MAX_MODULE_CALLS and self._held_bytes > MAX_HELD_BYTES:
            self._forget_constants()
        circumstances = Circumstances(True, scope, (*arguments[0], *arguments[1].values()))
        begun = self.begin(None, arguments, circumstances, stack, copied)
        begun.call.module, begun.call.scope = weakref.ref(module) if scope.has_weights else lambda: module, scope
        begun.call.nodes = range(first := _next_node(), first)
        if scope.trains and torch.is_grad_enabled():
            self.latest = begun.call
        return begun

    def end(self, begun: Open, result: Any) -> None:
        call, inputs, versions = begun
        call.changed = [at for at, each in enumerate(inputs) if version(each) != versions[at]]
        untouched = {id(each) for at, each in enumerate(inputs) if at not in call.changed}
        for index, tensor in enumerate(results_of(call, inputs, result)):
            if id(tensor) in untouched or isinstance(tensor, torch.nn.Parameter):
                continue
            self._origins.put(tensor, Made(call, index, version(tensor)))
            call.needs_grad |= tensor.requires_grad
        for at in call.changed:
            base = inputs[at]._base
            if base is not None and (made := self._origins.get(base)) and made.version == versions[at]:
                self._origins.put(base, Made(made.call, made.index, version(base), call))
        if call.module:
            call.nodes = range(call.nodes.start, _next_node())
        if call.nodes:
            self._recent.append(weakref.ref(call))
        if call.needs_grad:
            self.latest = call

    def same_as(self, new: Tensor, old: Tensor) -> None:
        if new is not old and (made := self.origin(old)):
            self._origins.put(new, Made(made.call, made.index, version(new), made.writer))

    def forget(self, tensor: Tensor) -> None:
        """From now on it counts as given."""
        self._origins.forget(tensor)
        if tensor._base is not None:
            self._origins.forget(tensor._base)

    def mark(self) -> int:
        return next(self._numbers)

    def clear(self, since: int | None = None) -> None:
        """Forget the calls, or those before a mark: the weights that they used are gone."""
        self._origins.clear() if since is None else self._origins.keep(lambda made: made.call.number > since)
        self._calls = self._module_calls = self._held_bytes = 0
        self._recent.clear()
        self.latest = None

    def _hold(self, tensor: Tensor, copy: bool) -> Given:
        if not isinstance(tensor, torch.nn.Parameter) and not tensor.is_nested:
            self._held_bytes += tensor.numel() * tensor.element_size()
        return Given(tensor, copy, self.maker_of(tensor))

    def _forget_constants(self) -> None:
        """An evaluation or a rollout that keeps its results would otherwise keep all its batches too."""
        self._origins.keep(lambda made: made.call.needs_grad)
        self._calls = self._module_calls = self._held_bytes = 0


def results_of(call: Call, inputs: list[Tensor], result: Any) -> list[Tensor]:
    return [*(inputs[at] for at in call.changed), *TENSORS.find(result)]


def leading_to(calls: Iterable[Call], arguments: Any = ()) -> list[Call]:
    """These calls, those that made the `arguments`, and all that they depend on, in the order in which they ran."""
    found: dict[int, Call] = {}
    waiting = [*calls, *_makers(arguments)]
    while waiting:
        call = waiting.pop()
        if call.number not in found:
            found[call.number] = call
            waiting += _makers(call.arguments)
    return [found[number] for number in sorted(found)]


def _makers(arguments: Any) -> list[Call]:
    found = STAND_INS.find(arguments)
    calls = [(each.call, each.writer) if isinstance(each, Made) else (each.maker,) for each in found]
    return [call for own in calls for call in own if call]
