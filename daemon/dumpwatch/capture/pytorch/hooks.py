"""Puts the hooks into PyTorch, and sends each to the loop of the present launch."""

from __future__ import annotations

import functools
import sys
import threading
import weakref
from collections.abc import Callable
from types import CodeType, FrameType, ModuleType
from typing import Any

import torch
from torch.compiler import is_compiling
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ... import probe
from ..framework import Optimizer
from ..identity import ByIdentity
from ..imports import when_imported
from ..iterations import FIRST_SURVEYS
from ..rewind import Irreversible
from ..session import Session
from ..stacks import is_running
from ..weights import parameters_of
from . import forward, gate, modules, operators
from .gate import GATE, Hook, Steps, intercept
from .loop import Loop
from .measure import TENSORS
from .saving import holds_weights
from .tracer import STACKS
from .trainers import SAVERS, TRAINERS, Saver, Trainer

MAX_LAUNCHES = 64
"""In one process. A job that makes a new model again and again, as in meta-learning, is one training."""

_COLLECTIVES = {
    "all_reduce": ("allreduce", "allreduce_coalesced", "reduce"),
    "all_gather": ("allgather", "_allgather_base", "all_gather_single", "gather"),
    "reduce_scatter": ("reduce_scatter", "_reduce_scatter_base", "reduce_scatter_single"),
    "all_to_all": ("alltoall", "alltoall_base", "all_to_all_single"),
    "broadcast": ("broadcast", "scatter"),
    "recv": ("recv", "recv_anysource"),
}
"""The methods of a process group that fill their first argument."""


class Hooks:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._trainer: Callable[[], int | None] = lambda: None
        self._launches = 0
        self._stepping: tuple[FrameType, Steps] | None = None
        self._has_stepped = False
        self._owner: int | None = None
        """The thread that has run a backward pass."""
        self._newcomer: weakref.ref[Optimizer] | None = None
        """An optimizer of other weights than those that have trained so far."""
        self._inherited: list[Loop] = []
        self.loop = Loop(self._count)

    def _count(self) -> int | None:
        return self._trainer()

    def install(self) -> None:
        session, nn = self._session, torch.nn
        session.on_begin.append(self._forget)
        session.on_exit.append(self._finish)
        STACKS.name_the_job_in_warnings()
        GATE.operator = lambda *call: self.loop.forward.operator(*call)
        nn.Module.__call__ = gate.intercept_modules(nn.Module.__call__, self._module)
        nn.modules.module.register_module_module_registration_hook(_note_part)
        nn.modules.module.register_module_parameter_registration_hook(_note_part)
        apply = intercept(
            torch.autograd.Function.apply.__func__, lambda *call: self.loop.forward.custom_function(*call)
        )
        torch.autograd.Function.apply = classmethod(apply)
        _patch(torch._C.ScriptFunction, "__call__", lambda *call: self.loop.forward.script_function(*call))
        _patch(torch.Tensor, "backward", None)
        torch.autograd.backward = self._adopting(intercept(torch.autograd.backward, self._backward), trains=True)
        torch.compile = self._compiler(torch.compile)
        for owner in (nn.Module, torch.optim.Optimizer):
            _patch(owner, "zero_grad", lambda *call: self.loop.zero_grad(*call))
        _patch(nn.utils, "clip_grad_norm_", lambda *call: self.loop.clip(*call))
        _patch(nn.utils, "clip_grad_value_", None)
        constructor = intercept(torch.optim.Optimizer.__init__, self._new_optimizer)
        torch.optim.Optimizer.__init__ = self._adopting(constructor, trains=False)
        register_optimizer_step_pre_hook(self._before_step)
        register_optimizer_step_post_hook(self._after_step)
        self._patch_scaler(torch.amp.GradScaler)
        self._patch_loaders(torch.utils.data.dataloader._BaseDataLoaderIter)
        if torch.distributed.is_available():
            for name, methods in _COLLECTIVES.items():
                for method in filter(vars(torch.distributed.ProcessGroup).__contains__, methods):
                    _patch(torch.distributed.ProcessGroup, method, functools.partial(self._collective, name))
        _patch(torch, "load", self._load)
        for saver in SAVERS:
            when_imported(saver.module, session.guarded(functools.partial(self._patch_saver, saver)))
        for trainer in TRAINERS:
            when_imported(trainer.module, session.guarded(functools.partial(self._patch_trainer, trainer)))
        when_imported("torch._dynamo", session.guarded(self._exempt_from_compiling))

    # Launches

    def _forget(self) -> None:
        # A forked process must not free its parent's tensors: on an accelerator, that would crash it.
        self._inherited.append(self.loop)
        self.loop, self._stepping, self._owner = Loop(self._count), None, None
        GATE.reset()
        GATE.settle()

    def _finish(self) -> None:
        GATE.thread = threading.get_ident()
        GATE.depth = GATE.hidden = 0
        GATE.own(self.loop.finish)
        self.loop = Loop(self._count)

    def _relaunch(self, optimizers: list[Optimizer]) -> None:
        if self._launches < MAX_LAUNCHES:
            self._launches += 1
            self.loop.finish()
            self.loop = Loop(self._count)
            for optimizer in optimizers:
                self.loop.new_optimizer(optimizer)

    def _module(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Steps:
        return (
            self._after_a_new_optimizer(function, args, kwargs)
            if self._newcomer
            else self.loop.forward.module(function, args, kwargs)
        )

    def _after_a_new_optimizer(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Steps:
        """A new model with a new optimizer, as in the next fold of a cross-validation, is a new launch."""
        weights = {id(each) for each in args[0].parameters() if each.requires_grad}
        if weights and torch.is_grad_enabled() and not GATE.depth and not GATE.replays:
            newcomer, self._newcomer = self._newcomer and self._newcomer(), None
            if newcomer and not weights.isdisjoint(map(id, parameters_of(newcomer))):
                known = self.loop.weights.trained_ids()
                self._relaunch([o for o in self.loop.weights.optimizers if known.isdisjoint(map(id, parameters_of(o)))])
        yield from self.loop.forward.module(function, args, kwargs)

    def _new_optimizer(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Steps:
        yield from forward.hidden()
        if not GATE.replays:
            optimizer, loop = args[0], self.loop
            if loop.iterations.done >= FIRST_SURVEYS:
                known = loop.weights.trained_ids()
                self._newcomer = weakref.ref(optimizer) if known.isdisjoint(map(id, parameters_of(optimizer))) else None
            loop.new_optimizer(optimizer)

    def _patch_trainer(self, trainer: Trainer, module: Any) -> None:
        def train(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Steps:
            if self.loop.iterations.done:
                self._relaunch([])
            outer, self._trainer = self._trainer, functools.partial(trainer.steps, args[0])
            try:
                yield None
            finally:
                self._trainer = outer

        _patch(module.Trainer, trainer.method, train)

    # The backward pass and the update

    def _adopting(self, function: Any, trains: bool) -> Any:
        """The thread that trains need not be the one that imported PyTorch."""

        @functools.wraps(function)
        def adopting(*args: Any, **kwargs: Any) -> Any:
            if not is_compiling() and self._owner != threading.get_ident():
                self._adopt(trains)
            return function(*args, **kwargs)

        return adopting

    def _adopt(self, trains: bool) -> None:
        if self._owner not in sys._current_frames() and not GATE.is_busy:
            GATE.thread = threading.get_ident()
            self._owner = GATE.thread if trains else None

    def _backward(self, *call: Any) -> Steps:
        self._drop_failed_step()
        return self.loop.backward(*call)

    def _drop_failed_step(self) -> None:
        """PyTorch calls no hook after a step that raised."""
        if self._stepping and not is_running(self._stepping[0]):
            self._stepping[1].close()
            self._stepping = None

    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_compiling() or not GATE.admits():
            return None
        return GATE.own(self._begin_step, sys._getframe(1), optimizer, args, kwargs)

    def _begin_step(self, frame: FrameType, optimizer: Optimizer, args: tuple[Any, ...], kwargs: Any) -> Any:
        """Gives the step's arguments, if its closure must be replaced."""
        if GATE.replays:
            raise Irreversible("an optimizer steps in the middle of it")
        self._has_stepped = True
        self._drop_failed_step()
        if self._stepping or self.loop.is_updating:
            return None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        self._stepping = frame, self.loop.update(optimizer, callable(closure), lambda: True)
        around = next(self._stepping[1])
        if not callable(closure):
            return None
        closure = intercept(closure, around)
        return ((args[0], closure, *args[2:]), kwargs) if len(args) > 1 else (args, {**kwargs, "closure": closure})

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        if not is_compiling() and self._stepping and self._stepping[0] is sys._getframe(1):
            steps, self._stepping = self._stepping[1], None
            GATE.own(steps.send, None)

    def _patch_scaler(self, scaler: Any) -> None:
        def scale(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Steps:
            yield None
            if args[0].is_enabled() and not GATE.replays:
                self.loop.upcoming.scale = args[0]._scale.reshape(())

        def step(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Steps:
            if GATE.replays:
                raise Irreversible("an optimizer steps in the middle of it")
            if not args[0].is_enabled() or self.loop.is_updating:
                yield None
                return
            self._has_stepped = False
            steps = self.loop.update(
                args[1] if len(args) > 1 else kwargs["optimizer"], False, lambda: self._has_stepped
            )
            try:
                next(steps)
                yield None
                next(steps, None)
            finally:
                steps.close()

        _patch(scaler, "scale", scale)
        _patch(scaler, "step", step)
        _patch(scaler, "unscale_", None)
        _patch(scaler, "update", None)

    def _collective(self, name: str, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Steps:
        if GATE.replays:
            raise Irreversible("it runs a collective, for which the other ranks would have to join")
        if not GATE.hidden and not self.loop.is_differentiating:
            self.loop.forward.collective(name, tensors := TENSORS.find(args[1:2]))
            self.loop.filled_by_collective(name, tensors)
        yield from forward.hidden()

    # Compiling

    def _compiler(self, original: Any) -> Any:
        """Dynamo must never find the mode on the stack, or it would compile again whenever the mode comes or goes."""

        @functools.wraps(original)
        def compile(model: Any = None, *args: Any, **kwargs: Any) -> Any:
            compiled = original(model, *args, **kwargs)
            if is_compiling() or model is None or compiled is model or isinstance(compiled, (torch.nn.Module, type)):
                return compiled
            return intercept(compiled, lambda *call: self.loop.forward.compiled_function(model, *call))

        return compile

    def _exempt_from_compiling(self, dynamo: Any) -> None:
        """These run while Dynamo is waiting for a frame. It is to take the job's, as it does without them."""
        own = [intercept(len, None), torch.nn.Module.__call__, torch.autograd.backward]
        own += [
            _note_part,
            operators.of,
            *(each for kind in (gate.Gate, gate._Level, gate.Mode, Hooks) for each in vars(kind).values()),
        ]
        codes = [function.__code__ for function in own if hasattr(function, "__code__")]
        for code in codes:
            dynamo.eval_frame.skip_code(code)
            codes += [each for each in code.co_consts if isinstance(each, CodeType)]

    # Data and checkpoints

    def _patch_loaders(self, iterator: Any) -> None:
        """On the class of the iterators, since a library such as Accelerate builds its own loaders."""
        stages: ByIdentity[Any] = ByIdentity()

        def begin(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Steps:
            if self.loop.weights.optimizers or self.loop.iterations.has_begun:
                stages.put(args[0], probe.stage_of_loader(args[1], self._session.folder))
            yield from forward.hidden()

        def fetch(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Steps:
            if GATE.replays:
                raise Irreversible("its code reads from a loader")
            stage = stages.get(args[0])
            with GATE.hiding():
                yield stage and functools.partial(stage.fetch, function)

        _patch(iterator, "__init__", begin)
        _patch(iterator, "__next__", fetch)

    def _patch_saver(self, saver: Saver, module: Any) -> None:
        def save(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Steps:
            if GATE.replays:
                raise Irreversible("its code saves a file")
            with probe.pause():
                yield from forward.hidden()
            loop = self.loop
            if loop.iterations.has_begun and (
                saver.content is None or holds_weights(loop.weights, list(args[saver.content :][:1]))
            ):
                path = args[saver.place] if len(args) > saver.place else kwargs.get(saver.keyword)
                loop.checkpoints.saved(path, loop.updates_made)

        owner, _, name = saver.function.rpartition(".")
        _patch(getattr(module, owner) if owner else module, name, save)

    def _load(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Steps:
        yield from forward.hidden()
        if not self.loop.iterations.has_begun and not GATE.hidden:
            self.loop.checkpoints.loaded(args[0] if args else kwargs.get("f"))


def _patch(owner: Any, name: str, hook: Hook | None) -> None:
    _replace(owner, name, intercept(getattr(owner, name), hook))


def _replace(owner: Any, name: str, new: Any) -> None:
    """Also in the module that defines it, where pickle looks for it."""
    home = sys.modules.get(new.__module__ or "")
    if isinstance(owner, ModuleType) and getattr(home, name, None) is getattr(owner, name):
        setattr(home, name, new)
    setattr(owner, name, new)


def _note_part(*registration: Any) -> None:
    if not is_compiling():
        modules.note_part(*registration)
