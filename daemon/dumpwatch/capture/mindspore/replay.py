"""Runs a pass again as Python, under the tracer, and puts back all that this changes."""

from __future__ import annotations

import collections
import contextlib
import functools
import os
import re
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import mindspore
import numpy as np
from mindspore import context, nn
from mindspore._c_expression import MSContext, jit_mode_pi_disable, jit_mode_pi_enable
from mindspore.common.seed import _KERNEL_SEED
from mindspore.graph._utils.pijit_context import PIJitCaptureContext
from mindspore.graph.api import _PyNativeExecutor
from mindspore.ops.composite import base

from ..framework import Tensor
from ..models import Models
from ..rewind import Irreversible, Rewind, Undo, container_state
from ..trace import Site, Trace
from . import measure
from .calls import RANDOM, Call
from .gate import GATE, STACKS, JobsError, intercept, replaced, uncompiled
from .measure import TENSORS
from .tracer import MAX_HELD_BYTES, Tracer

SMALL = 1 << 16
"""A tensor with no more elements is copied before any operator reads it, in case that writes it too."""

COLLECTIVE = re.compile(
    r".*Comm[A-Z].*|All(Reduce|Gather|[tT]oAll).*|ReduceScatter.*|Broadcast|Send|Receive|Barrier|Neighbor.*|Collective.*|Reduce|SyncBatchNorm|BatchISendIRecv"
)
_WRITES = re.compile(r"Inplace.*|Assign.*|Scatter.*|.*Apply.*|Embedding|__setitem__|set_data|assign_value")
_SPEAKS = re.compile(r"Print|TensorDump|.*Summary")
_NUMPY = os.path.dirname(np.__file__) + os.sep


class Reached(BaseException):
    """The replay of a compiled step has come to its update."""


class Replay(Tracer):
    def __init__(self, trace: Trace, models: Models, brief: bool) -> None:
        super().__init__(trace, models, brief)
        self.call: Call | None = None
        self._undo: list[Undo] = []
        self._saved: set[object] = set()
        self._draws: dict[str, collections.deque[Any]] = {}

    def run(self, calls: Sequence[Call]) -> str | None:
        """Returns why it could not be done, or not to its end."""
        try:
            with Rewind(_is_the_jobs, _members) as rewind, warnings.catch_warnings(), _eagerly():
                warnings.simplefilter("ignore")
                self._undo = rewind.undo
                self._undo += filter(None, [container_state(_KERNEL_SEED)])
                for call in calls:
                    self._replay(call, rewind)
        except Irreversible as error:
            return str(error)
        except (Exception, JobsError) as error:  # the job's code may fail the second time, as for want of memory
            return f"it failed with {type(error).__name__}"
        finally:
            STACKS.boundary, STACKS.beyond = None, ()
        return None

    def _replay(self, call: Call, rewind: Rewind) -> None:
        if call.excuse:
            raise Irreversible(call.excuse)
        if any(tensor._version != version for tensor, version in call.given):
            raise Irreversible("its batch was changed in place")
        for tensor, copy in call.kept:
            self._save(tensor)
            measure.overwrite(tensor, copy)
        self.call, self.marks, self._cells = call, (), []
        self._draws = {name: collections.deque(draws) for name, draws in call.draws.items()}
        self.take_batch((call.args, call.kwargs))
        STACKS.boundary, STACKS.beyond = sys._getframe(), call.stack
        writers = [(mindspore.Parameter, "set_data"), (mindspore.Tensor, "assign_value")]
        guards = [
            (kind, name, intercept(getattr(kind, name), functools.partial(self._guard, name))) for kind, name in writers
        ]
        self.start()
        try:
            with replaced(guards), contextlib.suppress(Reached), GATE.at(0), rewind.watching():
                self._differentiate(call) if call.derivative else call.function(*call.args, **call.kwargs)
        finally:
            self.stop()

    def _differentiate(self, call: Call) -> None:
        """MindSpore keeps a graph under the identity of its function, so the job's own is never the one it is given."""
        assert call.derivative
        function, (operation, weights, position, has_aux, sense) = call.function, call.derivative

        def again(*args: Any, **kwargs: Any) -> Any:
            return function(*args, **kwargs)

        with replaced([(function, "requires_grad", False)] if isinstance(function, nn.Cell) else []):
            base._pynative_func_grad_forward(again, *call.args, **call.kwargs)
        base._pynative_func_grad_backward(
            again, operation, weights, position, has_aux, *call.args, *call.kwargs.values(), *sense
        )

    @contextlib.contextmanager
    def differentiating(self) -> Iterator[None]:
        """The operators of a backward pass are guarded too, but its rows come from its nodes."""
        self.is_muted = True
        try:
            yield
        finally:
            self.is_muted = False

    def hand_over(self, weights: dict[str, Tensor], gradients: Sequence[Any], are_final: bool) -> None:
        """The gradients have come out of the backward pass, or have come to the optimizer."""
        assert self.call
        self.marks = ("backward",)
        for (name, weight), gradient in zip(weights.items(), gradients):
            if measure.is_tensor(gradient):
                # A parameter that gathers gradients is put back after the replay.
                self.call.replayed[id(weight)] = gradient if gradient.param_info is None else gradient * 1
                parts = self.trace.gradients.get(name, [])
                if are_final and not isinstance((value := self.value_of(gradient)).feeder, str):
                    self.trace.gradients[name] = [value]
                elif parts and not are_final:
                    value = self.measure(gradient)
                    bad = (each for each in parts if not each.is_finite)
                    self.remember(gradient, value._replace(feeder=next(bad, parts[-1]).feeder))

    # Operators

    def before(self, name: str, arguments: Any) -> None:
        if COLLECTIVE.fullmatch(name):
            if self.marks and self.call and self.call.replayed:
                raise Reached  # the ranks would now average their gradients
            raise Irreversible("it runs a collective, for which the other ranks would have to join")
        if name == "__setitem__":
            GATE.own(self._save_inputs, name, arguments[:1])

    def primitive(self, name: str, call: Callable[[], Any], args: tuple[Any, ...]) -> Callable[[], Any]:
        """What to run in its place."""
        self.before(name, args)
        if _SPEAKS.fullmatch(name):
            return lambda: None
        if name not in RANDOM:
            return call
        assert self.call
        draws = self._draws.get(name)
        drawn = draws.popleft() if draws else None
        if name in ("Dropout", "Dropout2D", "Dropout3D"):
            is_mask = drawn is not None and drawn.shape == args[0].shape and name == "Dropout"
            self.call.has_guessed |= not is_mask
            return functools.partial(_drop, args[0], drawn if is_mask else None, args[1] if is_mask else 1)
        if drawn is None:
            self.call.has_guessed = True
            drawn = _guess(name, args)
        return lambda: drawn

    def inputs_of(self, name: str, arguments: Any) -> Any:
        self._save_inputs(name, arguments)
        return super().inputs_of(name, arguments)

    def _guard(self, name: str, original: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        GATE.own(self._save_inputs, name, [tensor])
        return original(tensor, *args, **kwargs)

    def _save_inputs(self, name: str, arguments: Any) -> None:
        for at, tensor in enumerate(TENSORS.find(arguments)):
            if tensor.size <= SMALL or (not at and _WRITES.fullmatch(name)):
                node = tensor._grad_node
                if measure.is_readable(tensor) and (node is None or node.is_leaf()):
                    self._save(tensor)

    def _save(self, tensor: Tensor) -> None:
        # The copy's entry holds the tensor, so no other one gets its address.
        if (key := (tensor._data_ptr(), tensor.shape, tuple(tensor.stride()))) not in self._saved:
            self._saved.add(key)
            self._undo.append(functools.partial(measure.overwrite, tensor, *measure.copies_of([tensor])))

    def _hold(self, site: Site, read: list[Tensor]) -> None:
        size = sum(each.nbytes for each in read)
        if self._held_bytes + size <= MAX_HELD_BYTES:
            self._held_bytes += size
            self._held[site.node] = (len(self.trace.rows), read)


def _drop(tensor: Tensor, mask: Tensor | None, keep: float) -> tuple[Tensor, Tensor]:
    mask = mindspore.ops.ones_like(tensor) if mask is None else mask
    return tensor * mindspore.Tensor((mask.asnumpy() != 0) / keep, tensor.dtype), mask


def _guess(name: str, args: tuple[Any, ...]) -> Any:
    """Compiled code does not show what it drew, so the commonest draws are made anew."""
    generator = np.random.default_rng(0)
    if name in ("StandardNormal", "UniformReal"):
        draw = generator.standard_normal if name == "StandardNormal" else generator.random
        return mindspore.Tensor(draw(tuple(map(int, args[0])), np.float32))
    if name == "Generator":
        return mindspore.Tensor(0), mindspore.Tensor(0), None
    raise Irreversible(f"the random numbers of its {name} cannot be drawn again")


@contextlib.contextmanager
def _eagerly() -> Iterator[None]:
    mode = context._get_mode()
    # The switch does not reach what `jit` captures from bytecode or by a trace.
    others: list[tuple[Any, str, Any]] = [
        (PIJitCaptureContext, at, lambda *_: None) for at in ("__enter__", "__exit__")
    ]
    others += [
        (sys.modules["mindspore.graph.jit_trace"], "jit_context", lambda: True),
        (_PyNativeExecutor, "grad_jit", _refuse),
    ]
    with uncompiled(), replaced(others), contextlib.ExitStack() as stack:
        if _is_inside_bytecode_capture():
            stack.callback(jit_mode_pi_enable)
            jit_mode_pi_disable()
        if mode == context.GRAPH_MODE:
            stack.callback(MSContext.get_instance()._set_not_convert_jit, False)
            stack.callback(context._context().set_mode, mode)
            context._context().set_mode(context.PYNATIVE_MODE)
        yield


def _refuse(*_: object) -> None:
    raise Irreversible("a part of it can only run compiled")


def _is_inside_bytecode_capture() -> bool:
    path = PIJitCaptureContext.__call__.__code__.co_filename
    return any(frame.f_code.co_filename == path for frame, _ in traceback.walk_stack(None))


def _is_the_jobs(path: str) -> bool:
    return STACKS.is_the_jobs(path) and not path.startswith(_NUMPY)


def _members(value: Any) -> dict[str, Any]:
    own = vars(value) if type(value).__dictoffset__ else {}
    return {**own, **own.get("_cells", {})} if isinstance(value, nn.Cell) else own
