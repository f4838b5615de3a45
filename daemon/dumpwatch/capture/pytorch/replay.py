"""Runs the taped calls of a step again, under a tracer, and leaves no mark on the job."""

from __future__ import annotations

import contextlib
import functools
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from ..models import Models
from ..records import Stack
from ..rewind import Irreversible, Rewind, Undo
from ..trace import Site, Trace
from . import circumstances
from .backward import Backward, graph_of, leaves_of
from .gate import GATE, Steps
from .measure import TENSORS, Tensor, is_plain, unnoticed, version
from .tape import STAND_INS, Call, Given, Made, leading_to, results_of
from .tracer import STACKS, Tracer

_COLLECTIVES = ("c10d", "_c10d_functional", "c10d_functional", "_c10d_functional_autograd", "_dtensor", "symm_mem")


class Target(NamedTuple):
    """What leads to one backward pass, or to a loss that the job looked at and dropped."""

    roots: Any
    """Stand-ins for the tensors, and for the gradients that were given for them."""
    stack: Stack
    differentiates: bool = True
    within: Call | None = None
    """A call that had not returned, such as a compiled training step."""
    turn: int = 1
    """Which of the backward passes within that call this is."""

    def calls(self) -> list[Call]:
        return leading_to([self.within] if self.within else [], self.roots)


class _Reached(BaseException):
    """Ends a call that would go on to update the weights."""


class Replay(Tracer):
    """Every tensor that needs a gradient is swapped for a twin, so no `.grad` changes and no hook of DDP's fires."""

    def __init__(self, trace: Trace, models: Models, names: dict[int, str], brief: bool) -> None:
        super().__init__(trace, models, names, brief)
        self._twins: dict[int, Tensor] = {}
        self._originals: dict[int, Tensor] = {}
        self._results: dict[int, list[Tensor]] = {}
        self._sought: list[Tensor] = []
        """The tensors that left the running call by a side door, such as a forward hook."""
        self._remade: dict[int, Tensor] = {}
        """By their ids: what the replay has computed in their place."""
        self._undo: list[Undo] = []
        self._passes_left = 0

    def run(self, targets: Sequence[Target]) -> str | None:
        """Returns why it could not be done, or not to its end."""
        try:
            with Rewind(STACKS.is_the_jobs, _members) as rewind, warnings.catch_warnings():
                warnings.simplefilter("ignore")
                self._undo = rewind.undo
                self._undo += circumstances.default_generators(circumstances.devices_in_use())
                for target in targets:
                    self._replay(target, rewind)
        except Irreversible as error:
            return str(error)
        except Exception as error:  # the job's code may fail the second time, as for want of memory
            return f"it failed with {type(error).__name__}"
        finally:
            STACKS.boundary, STACKS.beyond = None, ()
        return None

    def _replay(self, target: Target, rewind: Rewind) -> None:
        calls = target.calls()
        stand_ins = [each for call in calls for each in STAND_INS.find(call.arguments)]
        _refuse_what_has_changed(stand_ins)
        escaped = [
            each for each in (*stand_ins, *STAND_INS.find(target.roots)) if isinstance(each, Given) and each.maker
        ]
        if not calls:
            raise Irreversible("the calls that made the loss were not seen")
        for scope in {call.scope for call in calls if call.scope}:
            self._undo += scope.present()
        self._passes_left = target.turn if target.within else 0
        with contextlib.suppress(_Reached):
            for call in calls:
                self._sought = [each.tensor for each in escaped if each.maker is call]
                self._call(call, rewind)
            roots, gradients = STAND_INS.replace(target.roots, self._resolve)
            self._results, self._remade, self._sought = {}, {}, []
            if target.differentiates:
                with self._as_the_job(target.stack, rewind):
                    torch.autograd.backward(roots, gradients)
            else:
                self.trace.losses += map(self.value_of, roots)

    def _call(self, call: Call, rewind: Rewind) -> None:
        args, kwargs = STAND_INS.replace(call.arguments, self._resolve)
        function = functools.partial(torch.nn.Module.__call__, call.module()) if call.module else call.function
        inputs = TENSORS.find((args, kwargs))
        self._undo += filter(None, map(circumstances.torch_generator_state, (*args, *kwargs.values())))
        with self._as_the_job(call.stack, rewind), call.circumstances.again():
            result = function(*args, **kwargs)
        self._results[call.number] = results_of(call, inputs, result)

    def _resolve(self, stand_in: Made | Given) -> Tensor:
        if isinstance(stand_in, Made):
            result = self._results[stand_in.call.number][stand_in.index]
            return result.requires_grad_() if stand_in.is_leaf else result
        tensor = self._remade.get(id(stand_in.tensor), stand_in.tensor)
        return tensor.clone() if stand_in.is_copy else tensor

    def tag(self, tensor: Tensor, site: Site) -> None:
        super().tag(tensor, site)
        self._remade.update({id(each): tensor for each in self._sought if _is_the_same_result(each, tensor)})

    @contextlib.contextmanager
    def _as_the_job(self, stack: Stack, rewind: Rewind) -> Iterator[None]:
        STACKS.boundary, STACKS.beyond = sys._getframe(2), stack
        # Anomaly mode would stop at the very value that is looked for. It is switched off at once, and put back after.
        lenient = torch.autograd.set_detect_anomaly(False)
        with lenient, GATE.replaying(), _disable_current_modes(), _eagerly(), _Guard(self._undo), rewind.watching():
            yield

    # Twins

    def stand_in(self, tensor: Tensor) -> Tensor:
        if not tensor.requires_grad or id(tensor) in self._originals or self.is_new(tensor):
            return tensor
        if tensor.grad_fn is not None and tensor.grad_fn._sequence_nr() >= self._first_node:
            return tensor
        if not is_plain(tensor):
            raise Irreversible(f"it uses a {type(tensor).__name__}")
        if id(tensor) not in self._twins:
            twin = self._twins[id(tensor)] = tensor.detach().requires_grad_()
            self._originals[id(twin)] = tensor
            if self.weight_name(twin):
                twin.register_post_accumulate_grad_hook(_drop_gradient)
        return self._twins[id(tensor)]

    @functools.cached_property
    def _first_node(self) -> int:
        return int(torch.autograd._get_sequence_nr())

    def original(self, tensor: Tensor) -> Tensor:
        return self._originals.get(id(tensor), tensor)

    def calling(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[..., Any]:
        _ = self._first_node
        args, kwargs = TENSORS.replace((args, kwargs), self.stand_in)
        if getattr(function, "__name__", "") == "__set__" and not self.is_new(args[0]):
            self._undo.append(functools.partial(function, args[0], function.__self__.__get__(args[0])))
        return lambda *_, **__: function(*args, **kwargs)

    def backward(self, roots: list[Tensor], gradients: Any) -> Steps:
        """In the place of the job's `backward`."""
        leaves = leaves_of(graph_of(roots))
        nested = bool(self.marks)
        if not nested:
            self.trace.losses += map(self.value_of, roots)
        # Code that no mode sees, such as TorchScript, has used the weights themselves.
        safe = all(id(leaf) in self._originals or self.is_new(leaf) for leaf in leaves)
        with Backward(self, roots).watching(), GATE.hiding():
            if safe:
                yield lambda *_, **__: _engine_backward(roots, gradients, retain_graph=bool(self._passes_left > 1))
            else:
                yield lambda *_, **__: torch.autograd.grad(roots, leaves, gradients, allow_unused=True) and None
        self._passes_left -= not nested
        if self._passes_left == 0 and not nested:
            raise _Reached


_engine_backward = torch.autograd.backward


def _drop_gradient(twin: Tensor) -> None:
    """It has been measured, and the job's own gradients still take their room."""
    with unnoticed():
        twin.grad = None


def _is_the_same_result(old: Tensor, new: Tensor) -> bool:
    """It goes by the values, since a replay's autograd nodes are numbered otherwise under autocast."""
    if not (new.requires_grad and all(is_plain(each) and each.layout == torch.strided for each in (old, new))):
        return False
    alike = (old.shape, old.dtype, old.device) == (new.shape, new.dtype, new.device)
    return alike and torch.allclose(old.detach(), new.detach(), rtol=0, atol=0, equal_nan=True)


def _refuse_what_has_changed(stand_ins: list[Made | Given]) -> None:
    if any(isinstance(each, Given) and version(each.tensor) != each.version for each in stand_ins):
        raise Irreversible("the job had changed one of its inputs in place")


def _members(value: Any) -> dict[str, Any]:
    own = dict(vars(value)) if type(value).__dictoffset__ else {}
    inherited = {} if isinstance(value, type) else vars(type(value))
    return (
        {**inherited, **own.get("_modules", {}), **own} if isinstance(value, torch.nn.Module) else {**inherited, **own}
    )


def _eagerly() -> contextlib.AbstractContextManager[Any]:
    """The hooks call compiled functions' originals. This is for those that were compiled before the capture began."""
    if "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance"):
        return torch.compiler.set_stance("force_eager")  # type: ignore[no-any-return]
    return contextlib.nullcontext()


class _Guard(TorchDispatchMode):  # type: ignore[misc]
    """Sees every kernel of a replay. It refuses collectives, and notes how to undo each write to the job's memory."""

    def __init__(self, undo: list[Undo]) -> None:
        super().__init__()
        self._undo = undo
        self._own: set[int] = set()
        self._saved: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace in _COLLECTIVES:
            raise Irreversible("it runs a collective, for which the other ranks would have to join")
        with torch._C.DisableTorchFunction():
            for at, declared in enumerate(func._schema.arguments):
                value = args[at] if at < len(args) else kwargs.get(declared.name)
                if undo := circumstances.torch_generator_state(value):
                    self._undo.append(undo)
                # The schema of batch norm does not admit that it writes its running statistics.
                elif (declared.alias_info and declared.alias_info.is_write) or declared.name.startswith("running_"):
                    for tensor in TENSORS.find(value):
                        self._save(tensor)
            result = func(*args, **kwargs)
            self._own |= _storages(result) - _storages((args, kwargs))
        return result

    def _save(self, tensor: Tensor) -> None:
        if not _storages(tensor) & self._own and id(tensor) not in self._saved:
            self._saved.add(id(tensor))
            self._undo.append(functools.partial(_restore, tensor, tensor.detach().clone(), _version_keeper(tensor)))


def _storages(value: Any) -> set[int]:
    tensors = [each for each in TENSORS.find(value) if each.layout == torch.strided]
    return {each.untyped_storage()._cdata for each in tensors}


def _version_keeper(tensor: Tensor) -> Any:
    return (
        contextlib.nullcontext() if tensor.is_inference() else torch.autograd._unsafe_preserve_version_counter(tensor)
    )


def _restore(tensor: Tensor, before: Tensor, keeper: Any) -> None:
    """With its version, since a graph that the job has yet to differentiate may have saved the tensor."""
    with keeper:
        if tensor.shape == before.shape:
            tensor.data.copy_(before)
        else:
            tensor.data = before
