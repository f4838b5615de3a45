"""Puts the hooks into MindSpore, and sends each to the loop of the present launch.

None of them is on a function that the graph compiler reads, so it compiles just what it would without them.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import threading
from collections.abc import Callable
from typing import Any

import mindspore
from mindspore import Parameter, context, nn
from mindspore.dataset.engine.iterators import Iterator
from mindspore.graph import api
from mindspore.ops.composite import base
from mindspore.train import Model, serialization

from ... import probe
from ..checkpoints import MAX_WAITING
from ..framework import Module, Tensor
from ..identity import ByIdentity
from ..rewind import Irreversible
from ..session import Session
from . import cells, measure
from .backward import Backward
from .calls import RANDOM, Call, Derivative
from .cells import OPTIMIZERS
from .compiled import Graph, follow
from .dumping import Runs
from .gate import GATE, JobsError, intercept, wait
from .loop import Loop
from .measure import TENSORS
from .replay import Reached

MAX_LAUNCHES = 64
MAX_GRAPHS = 256


class Hooks:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._trainer: Callable[[], int | None] = lambda: None
        self._optimizers: ByIdentity[bool] = ByIdentity()
        self._has_optimizer = False
        self._launches = 0
        self._inherited: list[Loop] = []
        self._saving: dict[str, int] = {}
        """The checkpoints that are still being written, with the iterations that lie behind each."""
        self._runs = Runs()
        self._compiling: _Compiled | None = None
        self._begin_loop()

    def _begin_loop(self) -> None:
        self.loop = Loop(lambda: self._trainer(), self._optimizers)
        self._graphs: dict[str, Graph] = {}

    def install(self) -> None:
        self._session.on_begin.append(self._forget)
        self._session.on_exit.append(self._finish)
        atexit.register(self._session.finish)  # MindSpore's own handler frees the tensors, so this one must be later
        self._has_optimizer = any(isinstance(each, OPTIMIZERS) for each in cells.search())
        self._patch_cells()
        self._patch_primitives()
        for owner, name, hook in (
            (base, "_pynative_func_grad_forward", self._differentiated_function),
            (base, "_pynative_func_grad_backward", self._backward),
            (api._JitExecutor, "__call__", self._jit),
            (nn.Cell, "compile_and_run", self._graph_cell),
            (Model, "_train_process", self._train),
            (Model, "_train_dataset_sink_process", self._train),
            (Iterator, "__init__", self._iterator),
            (serialization, "_check_save_obj_and_ckpt_file_name", self._save),
            (serialization, "_load_into_param_dict", self._load),
            *((kind, "__init__", self._new_optimizer) for kind in OPTIMIZERS),
        ):
            setattr(owner, name, intercept(getattr(owner, name), hook))
        self._patch_graphs()

    # Launches

    def _forget(self) -> None:
        # A forked process must not free its parent's tensors: on an accelerator, that would crash it.
        self._inherited.append(self.loop)
        self._optimizers, GATE.thread, GATE.hidden = ByIdentity(), None, 0
        self._begin_loop()

    def _finish(self) -> None:
        GATE.thread = threading.get_ident()
        with contextlib.suppress(JobsError):  # the job may have died of it
            wait()
        GATE.own(self._note_saved)
        GATE.own(self.loop.finish)
        self._begin_loop()

    def _meet(self, weights: list[Tensor]) -> None:
        """These weights are being trained."""
        GATE.thread = threading.get_ident()
        if self._launches < MAX_LAUNCHES and self.loop.is_other_training(weights):
            self._launches += 1
            self.loop.forward.live = None
            self.loop.finish()
            self._begin_loop()
        self.loop.find(weights)
        self._note_saved()

    def _new_optimizer(self, original: Any, *args: Any, **kwargs: Any) -> None:
        self._has_optimizer = True
        self._graphs.clear()
        original(*args, **kwargs)

    def _train(
        self, original: Any, model: Any, epoch: int, dataset: Any, callbacks: Any, state: Any, *more: Any
    ) -> Any:
        def count() -> int:
            """`cur_step_num` counts from 1 in every call, also in one that begins at a later epoch."""
            return int(state.cur_step_num - 1 + (epoch - state.epoch_num) * state.batch_num)

        outer, self._trainer = self._trainer, count
        try:
            return original(model, epoch, dataset, callbacks, state, *more)
        finally:
            self._trainer = outer

    # Cells and operators

    def _patch_cells(self) -> None:
        original = nn.Cell.__call__

        @functools.wraps(original)
        def call(cell: Module, /, *args: Any, **kwargs: Any) -> Any:
            forward = self.loop.forward
            # Nearly every call takes this way.
            if (forward.depth and not (forward.tracer or forward.surveys)) or not GATE.admits():
                return original(cell, *args, **kwargs)
            return self._cell(original, cell, args, kwargs)

        nn.Cell.__call__ = call

    def _cell(self, original: Any, cell: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        forward = self.loop.forward
        if isinstance(cell, OPTIMIZERS) and (forward.replay or not forward.depth):
            return self._update(functools.partial(original, cell, *args, **kwargs), cell, [*args, *kwargs.values()])
        if not forward.depth and cell.requires_grad and (context._get_mode() or os.getenv("MS_JIT") == "0"):
            return self._forward(cell, args, kwargs, functools.partial(self._cell, original, cell, args, kwargs))
        if not forward.depth and not forward.replay:
            if type(cell).__name__ == "_ClipByGlobalNorm" and args:
                self.loop.before_clipping(args[0])
            elif not cell.training:
                self.loop.evaluations += self.loop.is_model(cell)
            return original(cell, *args, **kwargs)
        if not (forward.tracer or forward.surveys):
            return original(cell, *args, **kwargs)
        GATE.own(forward.enter, cell)
        result = None
        try:
            result = original(cell, *args, **kwargs)
        except BaseException:
            if forward.replay and api._pynative_executor.grad_flag():
                cell._call_post_process(
                    mindspore.Tensor(0.0), *args, **kwargs
                )  # MindSpore does so only when a cell returns
            raise
        finally:
            GATE.own(forward.leave, cell, result)
        return result

    def _patch_primitives(self) -> None:
        def run_op_async(executor: Any, primitive: Any, name: str, args: Any) -> Any:
            forward, run = self.loop.forward, executor._executor.run_op_async
            if (forward.tracer or name in RANDOM) and GATE.admits():
                return self._primitive(functools.partial(run, primitive, name, args), name, args)
            return run(primitive, name, args)

        api._PyNativeExecutor.run_op_async = run_op_async

    def _primitive(self, run: Callable[[], Any], name: str, args: Any) -> Any:
        forward = self.loop.forward
        run = forward.replay.primitive(name, run, args) if forward.replay else run
        result = forward.tracer.operator(name, run, args, {}) if forward.tracer else run()
        if name in RANDOM and forward.depth and forward.call and not forward.replay:
            forward.call.note_draw(name, result)
        return result

    # Passes that run as Python

    def _differentiated_function(self, original: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A cell may have made its pass already, so it is seen when it is called."""
        run = functools.partial(original, function, *args, **kwargs)
        if self.loop.forward.depth or isinstance(function, nn.Cell):
            return run()
        try:
            return self._forward(function, args, kwargs, run)
        except BaseException:
            if self.loop.forward.replay and api._pynative_executor.grad_flag():
                api._pynative_executor.end_graph(function, mindspore.Tensor(0.0), *args, **kwargs)
            raise

    def _forward(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], run: Callable[[], Any]) -> Any:
        forward = self.loop.forward
        call = forward.replay.call if forward.replay else GATE.own(self._begin_forward, function, args, kwargs)
        forward.depth += 1
        try:
            with contextlib.nullcontext() if forward.replay else forward.watching():
                result = run()
        finally:
            forward.depth -= 1
        if call:
            call.result = result
        return result

    def _begin_forward(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        self.loop.before_forward(call := Call(function, args, kwargs), self._has_optimizer)
        return call

    def _backward(
        self, original: Any, function: Any, operation: Any, weights: Any, position: Any, has_aux: bool, *given: Any
    ) -> Any:
        forward = self.loop.forward
        run = functools.partial(original, function, operation, weights, position, has_aux, *given)
        trained = list(weights) if isinstance(weights, (tuple, list)) else [weights]
        if forward.depth or not trained or not isinstance(trained[0], Parameter):
            return run()  # a derivative by the input is a part of the model, or no training at all
        call = forward.replay.call if forward.replay else forward.call
        if not forward.replay and (call is None or call.function is not function):
            call, forward.live = GATE.own(Call, function, (), {}), None
            if call:
                call.excuse = "the call that made its loss was not seen"
        if call is None:
            return run()
        roots = TENSORS.find(call.result[0] if has_aux and call.result is not None else call.result)
        GATE.own(self._begin_backward, call, roots, trained)
        forward.depth += 1
        try:
            with forward.replay.differentiating() if forward.replay else contextlib.nullcontext():
                result = run()
        finally:
            forward.depth -= 1
        gradients = _gradients_in(result, operation, weights)
        if forward.replay:
            GATE.own(forward.replay.hand_over, self.loop.names_of(trained), gradients, False)
        else:
            call.derivative = Derivative(
                operation, weights, position, has_aux, given[-1:] if operation.sens_param else ()
            )
            GATE.own(self.loop.add_pass, call, roots, trained, gradients)
        return result

    def _begin_backward(self, call: Call, roots: list[Tensor], weights: list[Tensor]) -> None:
        if not self.loop.forward.replay:
            self._meet(weights)
        if tracer := self.loop.forward.replay or self.loop.forward.live:
            tracer.trace.losses += map(tracer.value_of, roots)
            call.has_compiled |= Backward(tracer, roots, self.loop.names_of(weights)).has_compiled

    def _update(self, run: Callable[[], Any], cell: Module, arguments: list[Any]) -> Any:
        replay, gradients = self.loop.forward.replay, next((e for e in arguments if isinstance(e, (tuple, list))), ())
        if replay and (self.loop.forward.depth or (replay.call and replay.call.derivative)):
            raise Irreversible("an optimizer steps in the middle of it")
        if replay:
            GATE.own(replay.hand_over, self.loop.names_of(cell.parameters), gradients, True)
            raise Reached
        begun = GATE.own(self._begin_update, cell, gradients)
        with GATE.at(1):
            result = run()
        if begun:
            GATE.own(self.loop.after_update, *begun)
        return result

    def _begin_update(self, cell: Module, gradients: Any) -> Any:
        self._meet(list(cell.parameters))
        optimizer = self.loop.optimizer(cell)
        update = self.loop.before_update(optimizer, gradients)
        return update and (optimizer, update)

    # Compiled code

    def _jit(self, original: Any, executor: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._compiled(executor.fn, args, kwargs, functools.partial(original, executor, *args, **kwargs))

    def _graph_cell(self, original: Any, cell: Module, /, *args: Any, **kwargs: Any) -> Any:
        return self._compiled(cell, args, kwargs, functools.partial(original, cell, *args, **kwargs))

    def _compiled(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], run: Callable[[], Any]) -> Any:
        forward = self.loop.forward
        compiled = self._compiling = None if forward.depth else _Compiled(function, args, kwargs)
        try:
            with forward.tracer.suspended() if forward.tracer else contextlib.nullcontext(), GATE.at(1):
                result = run()
        finally:
            self._compiling = None
        if compiled is None:
            GATE.own(self._after_a_part, function, args, result)
        elif compiled.after:
            GATE.own(compiled.after, result)
        return result

    def _after_a_part(self, function: Any, args: tuple[Any, ...], result: Any) -> None:
        """Compiled code has run inside a pass that is otherwise Python."""
        forward, name = self.loop.forward, getattr(function, "__name__", type(function).__name__)
        if forward.call and name == "_grad_scale_map":  # the `scale` of a loss scaler
            forward.call.scale = next(iter(measure.means(args[:1])), None)
        elif forward.call:
            forward.call.has_compiled = True
        if forward.tracer:
            forward.tracer.whole(name, args, result)

    def _patch_graphs(self) -> None:
        """Between compiling and running, the graph shows its parameters, and they have their first values."""
        compile_jit, run_cell = api._JitExecutor.compile, api._CellGraphExecutor.run

        @functools.wraps(compile_jit)
        def compile(executor: Any, *args: Any, **kwargs: Any) -> Any:
            compiled = self._compiling if self._compiling and self._compiling.function is executor.fn else None
            phase = compile_jit(executor, *args, **kwargs)
            self._offer(compiled, executor._graph_executor, phase)
            return phase

        @functools.wraps(run_cell)
        def run(executor: Any, cell: Module, *args: Any, phase: str = "predict") -> Any:
            if self._compiling and self._compiling.function is cell:
                self._offer(self._compiling, executor._graph_executor, api._real_phase(phase, cell))
            return run_cell(executor, cell, *args, phase=phase)

        api._JitExecutor.compile, api._CellGraphExecutor.run = compile, run

    def _offer(self, compiled: _Compiled | None, executor: Any, phase: str) -> None:
        if compiled:
            compiled.after = GATE.own(self._before_graph, compiled, executor, phase)

    def _before_graph(self, compiled: _Compiled, executor: Any, phase: str) -> Callable[[Any], None] | None:
        """Gives what is to be done with the result."""
        self._runs.graphs += 1
        if not self._has_optimizer:
            return None
        if (graph := self._graphs.get(phase)) is None:
            parameters = [each for each in executor.get_params(phase).values() if isinstance(each, Parameter)]
            if weights := [each for each in parameters if each.requires_grad]:
                self._meet(weights)
            if len(self._graphs) >= MAX_GRAPHS:
                self._graphs.clear()
            graph = self._graphs[phase] = Graph.of(parameters, self.loop.weights.optimizers)
        if not graph.optimizers and not any(each.requires_grad for each in graph.changing):
            return None
        self._note_saved()
        return follow(self.loop, Call(compiled.function, compiled.args, compiled.kwargs), graph, self._runs)

    # Data and checkpoints

    def _iterator(self, original: Any, iterator: Any, dataset: Any, *args: Any, **kwargs: Any) -> None:
        if self.loop.forward.replay:
            raise Irreversible("its code reads from a dataset")
        if self._has_optimizer:
            GATE.own(probe.watch_dataset, dataset, self._session.folder)
        original(iterator, dataset, *args, **kwargs)

    def _save(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """This gives the file's full name. The file itself may be written later, by another thread or process."""
        if self.loop.forward.replay:
            raise Irreversible("its code saves a file")
        path = original(*args, **kwargs)
        if self.loop.iterations.has_begun and len(self._saving) < MAX_WAITING:
            self._saving[path] = self.loop.updates_made
        return path

    def _note_saved(self) -> None:
        for path in [each for each in self._saving if os.path.exists(each)]:
            self.loop.checkpoints.saved(path, self._saving.pop(path))

    def _load(self, original: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        if not self.loop.iterations.has_begun:
            GATE.own(self.loop.checkpoints.loaded, path)
        return original(path, *args, **kwargs)


class _Compiled:
    """An outermost call of compiled code."""

    def __init__(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs
        self.after: Callable[[Any], None] | None = None


def _gradients_in(result: Any, operation: Any, weights: Any) -> Any:
    """Those by the inputs come first, if they were asked for."""
    gradients = result[1] if operation.get_all or getattr(operation, "get_by_position", False) else result
    return gradients if isinstance(weights, (tuple, list)) else (gradients,)
