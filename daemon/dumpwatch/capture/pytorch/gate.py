"""The one way by which the job's calls reach the capture, and by which nothing of the capture reaches the job.

A hook is a generator, as in pytest. It runs up to its `yield` before the job's call, and is sent the result after it.
It may yield another function to be called in its place. If the call raises, the generator is closed.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple

import torch
from torch._C import _len_torch_function_stack, _pop_torch_function_stack, _push_on_torch_function_stack
from torch.compiler import is_compiling
from torch.utils._device import DeviceContext

from ..rewind import Irreversible
from ..session import SESSION
from . import operators
from .measure import unnoticed

set_eval_frame = torch._C._dynamo.eval_frame.set_eval_frame

Steps = Generator[Any, Any, Any]
Hook = Callable[[Any, "tuple[Any, ...]", "dict[str, Any]"], Steps]


class Interest(NamedTuple):
    """None stands for all."""

    operators: frozenset[str] | None = None
    modules: frozenset[int] | None = None
    """By their ids."""


_NONE: frozenset[Any] = frozenset()
NOTHING, EVERYTHING = Interest(_NONE, _NONE), Interest()


class Mode(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Shows the gate the torch functions that the job calls, while it is on this thread's stack of modes."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_compiling() or not GATE.wants(func):
            return func(*args, **kwargs)
        return GATE.run_operator(func, args, kwargs)


class _Level:
    __slots__ = ("_other",)

    def __init__(self, depth: int, hidden: int) -> None:
        self._other = depth, hidden

    def __enter__(self) -> None:
        self._other, (GATE.depth, GATE.hidden) = (GATE.depth, GATE.hidden), self._other

    def __exit__(self, *_: object) -> None:
        GATE.depth, GATE.hidden = self._other


class Gate:
    def __init__(self) -> None:
        self._mode = Mode()
        self.operator: Hook
        self.reset()

    def reset(self) -> None:
        self.thread = threading.get_ident()
        """The one that trains. All others pass untouched."""
        self.is_busy = False
        """The capture's own code is running, or one single operator."""
        self.depth = 0
        """How many modules, custom functions and the like the job is inside."""
        self.hidden = 0
        """Above 0 where no operator may be looked at: in compiled code, a loader, an update."""
        self.tapes = False
        """Whether operators outside all modules are wanted."""
        self.inside = NOTHING
        """What is wanted inside the outermost calls."""
        self.replays = False
        self.is_passive = False
        """Whether a module's call is of no interest. This is all that most of them cost."""

    def wants(self, function: Any) -> bool:
        operator, names = operators.of(function), self.inside.operators
        wanted = not operator.is_inert and (not self.depth or names is None or operator.name in names)
        return wanted and (SESSION.active or self.replays) and self.admits()

    def wants_module(self, module: Any) -> bool:
        return (not self.depth or self.inside.modules is None or id(module) in self.inside.modules) and self.admits()

    def admits(self) -> bool:
        if threading.get_ident() != self.thread:
            self._place(False)  # it may have been the one that trains
            return False
        if self.is_busy:
            return False
        if not SESSION.active and not self.replays:
            self.settle()  # another thread may have switched the capture off, and could not take the mode away
            return False
        # Under `vmap` and `jit.trace` the tensors are not the job's values.
        return not (torch._C._are_functorch_transforms_active() or torch._C._get_tracing_state())

    def run(self, hook: Hook, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        steps, other = self.own(_begin, hook, function, args, kwargs) or _FAILED
        try:
            result = (other or function)(*args, **kwargs)
        except BaseException:
            self.own(steps.close)
            raise
        self.own(steps.send, result)
        return result

    def run_operator(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """PyTorch has taken the mode off the stack for the time of this call, and puts it back afterwards."""
        self.is_busy = True
        try:
            steps, other = self._guarded(_begin, self.operator, function, args, kwargs) or _FAILED
            result = (other or function)(*args, **kwargs)
            self._guarded(steps.send, result)
            return result
        finally:
            self.is_busy = False

    def own(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Run the capture's code, and then give the job the mode or not, as the new state asks."""
        self.is_busy = True
        try:
            return self._guarded(function, *arguments)
        finally:
            self.is_busy = False
            self.settle()

    def _guarded(self, function: Callable[..., Any], *arguments: Any) -> Any:
        compiler = set_eval_frame(None)  # between the graphs of a compiled function, Dynamo would compile us too
        try:
            with unnoticed():
                return function(*arguments)
        except StopIteration:
            return None
        except Exception as error:
            if self.replays:
                raise Irreversible(f"it failed with {type(error).__name__}") from error
            SESSION.switch_off(error)
            return None
        finally:
            set_eval_frame(compiler)

    def settle(self) -> None:
        on = (SESSION.active or self.replays) and not self.hidden
        self.is_passive = not on or bool(self.depth and self.inside is NOTHING)
        self._place(on and (self.inside.operators != _NONE or (self.tapes and not self.depth)))

    def _place(self, wanted: bool) -> None:
        """The mode lies below the job's own, so that they leave in their own order, but above the default device's."""
        if not _len_torch_function_stack():
            if wanted:
                _push_on_torch_function_stack(self._mode)
            return
        modes: list[Any] = []
        while _len_torch_function_stack():
            if (mode := _pop_torch_function_stack()) is not self._mode:
                modes.insert(0, mode)
        if wanted:
            modes.insert(bool(modes) and _stays_at_the_bottom(modes[0]), self._mode)
        for mode in modes:
            _push_on_torch_function_stack(mode)

    def at(self, depth: int, hidden: int) -> _Level:
        return _Level(depth, hidden)

    def hiding(self) -> _Level:
        return _Level(self.depth + 1, self.hidden + 1)

    def run_hidden(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            with self.hiding():
                self.settle()
                return function(*args, **kwargs)
        finally:
            self.settle()

    @contextlib.contextmanager
    def replaying(self) -> Iterator[None]:
        """From within the capture's own code, run the job's as if at its top level."""
        before = self.inside, self.tapes
        modes = [_pop_torch_function_stack() for _ in range(_len_torch_function_stack())]
        for mode in reversed(modes):
            _push_on_torch_function_stack(mode)
        self.inside, self.tapes, self.replays, self.is_busy = EVERYTHING, False, True, False
        try:
            with self.at(0, 0), unnoticed.lifted():
                self.settle()
                yield
        finally:
            (self.inside, self.tapes), self.replays, self.is_busy = before, False, True
            self._place(any(mode is self._mode for mode in modes))


def _stays_at_the_bottom(mode: object) -> bool:
    """That of `set_default_device` does, from PyTorch 2.5 on. That of `with torch.device` was never entered as one."""
    return isinstance(mode, DeviceContext) and hasattr(mode, "old_device") and torch.__version__ >= "2.5"


def _begin(hook: Hook, *call: Any) -> tuple[Steps, Any]:
    steps = hook(*call)
    return steps, next(steps)


def _nothing() -> Steps:
    yield None


_FAILED = _nothing(), None
"""In the place of a hook that has failed. It is spent, so sending to it does nothing."""
_FAILED[0].close()

GATE = Gate()


def intercept(original: Any, hook: Hook | None) -> Any:
    """`original`, with the hook around it. With none, it only runs without the mode, which would slow it."""

    @functools.wraps(original)
    def intercepted(*args: Any, **kwargs: Any) -> Any:
        # Dynamo reads this function when it compiles a caller. It must find the plain call and nothing else.
        if is_compiling() or not GATE.admits():
            return original(*args, **kwargs)
        return GATE.run(hook, original, args, kwargs) if hook else GATE.run_hidden(original, args, kwargs)

    return intercepted


def intercept_modules(original: Any, hook: Hook) -> Any:
    @functools.wraps(original)
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or GATE.is_passive or not GATE.wants_module(self):
            return original(self, *args, **kwargs)
        return GATE.run(hook, original, (self, *args), kwargs)

    return call
