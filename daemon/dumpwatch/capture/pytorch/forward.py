"""The hooks of the forward pass: on modules, operators, custom functions and compiled code."""

from __future__ import annotations

import sys
import time
from types import FrameType
from typing import Any, Protocol

import torch

from ..framework import Module
from ..identity import ByIdentity
from ..models import Models, kinds_of
from ..records import Key, Stack
from ..trace import Trace
from ..weights import Weights
from . import measure, operators
from .activations import TorchOutputs
from .circumstances import Circumstances, Scope
from .gate import EVERYTHING, GATE, NOTHING, Steps
from .measure import TENSORS, Tensor
from .modules import TorchModel
from .operators import Operator
from .replay import Replay, Target
from .tape import STAND_INS, Call, Given, Open, Tape
from .tracer import STACKS, Tracer, narrows

MAX_FINGERPRINTS = 3
MAX_COUNTED = 8
"""A collective of so few elements passes on a loss or a count, and no part of the computation."""
MAX_COPIES = 4
MAX_COPIED_BYTES = 4 << 20
"""In one step, of the given tensors that the job changes in place."""
FREE_OPERATORS = 20_000
OPERATORS_A_SECOND = 500
"""The allowance for the operators between a backward pass and the next forward one, and how fast it grows back."""

_ON_THE_WAY = (str(__package__), "torch.overrides", "torch._ops", "torch._tensor", "torch.functional")
_FAST_PATHS = (torch.nn.MultiheadAttention, torch.nn.TransformerEncoderLayer, torch.nn.TransformerEncoder)


class Listener(Protocol):
    def before_training_call(self, module: Module | None) -> bool:
        """An outermost call that needs a gradient is about to run. Tells whether the step samples outputs."""

    def before_writing(self, name: str, targets: list[Tensor]) -> None:
        """The job is about to overwrite tensors that no taped call made, which may be weights or gradients."""

    def asked_about(self, loss: Tensor) -> None:
        """The job is looking at a single number that needs a gradient."""

    def took_gradients(self, loss: Tensor) -> None:
        """The job is about to differentiate this by its weights with `autograd.grad`, which fills no `.grad`."""


class Forward:
    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self.tape, self.models, self.outputs = Tape(), Models(TorchModel), TorchOutputs(measure, STACKS)
        self.scopes: ByIdentity[Scope] = ByIdentity()
        self.live: Tracer | None = None
        self.replay: Replay | None = None
        self.open: Call | None = None
        """The outermost call, while it runs."""
        self.samples: list[Tensor] = []
        self.wanted_fingerprints = MAX_FINGERPRINTS
        self.is_reduced = False
        """Whether DDP will average the gradients of this pass."""
        self.has_compiled = False
        """Whether compiled code ran in this pass. A live trace shows only its inputs and results."""
        self.has_received = False
        """Whether another rank has sent the batch, or its share of a layer's result."""
        self.evaluations = 0
        self.in_eval: set[int] = set()
        """The ids of this pass's outermost modules that have trainable weights, and were last called in eval mode."""
        self._is_sampling = False
        self._writes_inputs: ByIdentity[bool] = ByIdentity()
        self._copies = 0
        self._between = True
        self._allowance, self._allowed_at = float(FREE_OPERATORS), time.monotonic()

    @property
    def tracer(self) -> Tracer | None:
        return self.replay or self.live

    def trace(self, tracer: Tracer | None) -> None:
        self.live, GATE.inside = tracer, EVERYTHING if tracer else NOTHING

    def rest(self, may_sleep: bool) -> None:
        """A pass is over. A job that now runs many small operators, as for an average of its weights, is spared."""
        now = time.monotonic()
        self._allowance = min(FREE_OPERATORS, self._allowance + (now - self._allowed_at) * OPERATORS_A_SECOND + 20)
        self._allowed_at, self._between, self._copies = now, True, 0
        self.samples, self.is_reduced, self.has_compiled, self.in_eval = [], False, False, set()
        GATE.tapes = self._allowance > 0 or not may_sleep

    def look_again(self) -> None:
        for model in self.models.all():
            model.refresh()
        for module, scope in self.scopes.items():
            scope.refresh(module)

    def collective(self, name: str, tensors: list[Tensor]) -> None:
        """One of the job's own is about to fill these. It is never run again, so they count as given."""
        if self.open and self.open.module:
            model = self.models.of(self.open.module())
            model.communicates = True
            self.has_received |= not model.splits_data and any(each.numel() > MAX_COUNTED for each in tensors)
        if not GATE.depth and "reduce" not in name and "gather" not in name:
            self.has_received |= any(each.numel() > 1 for each in tensors)  # Lightning sends a flag in every step
        for tensor in tensors:
            self.tape.forget(tensor)
        if self.live:
            self.live.receive(name, tensors)

    # What an inquiry asks for

    def play(self, targets: list[Target], trace: Trace, weights: Weights, brief: bool) -> str | None:
        self.replay = Replay(trace, self.models, weights.names(), brief)
        try:
            return self.replay.run(targets)
        finally:
            self.replay = None

    def batch_of(self, target: Target) -> list[tuple[Stack, Tensor]]:
        given = [(call, e) for call in target.calls() for e in STAND_INS.find(call.arguments) if isinstance(e, Given)]
        batch = {id(each.tensor): (call.stack, each.tensor) for call, each in reversed(given) if _is_batch(each)}
        return list(batch.values())[::-1]

    def name_producers(self, outputs: dict[str, Key]) -> None:
        self.outputs.producers.update(outputs)

    # Modules

    def module(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Steps:
        module = args[0]
        if isinstance(module, torch.nn.parallel.DistributedDataParallel):
            return self._distributed(module, args[1:], kwargs)
        if GATE.depth or GATE.replays:
            return self._watched_module(module, args[1:], kwargs)
        # To run a `training_step` inside DDP, Lightning makes it the module's `forward` for one call.
        if "_ForwardRedirection" in getattr(module.__dict__.get("forward"), "__qualname__", ""):
            return _passing()
        return self._outermost_module(module, args[1:], kwargs)

    def _distributed(self, wrapper: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Steps:
        """What is taped and replayed is the module inside, since DDP's own part runs collectives."""
        self.is_reduced |= torch.is_grad_enabled() and wrapper.process_group.size() > 1
        yield (lambda *_, **__: wrapper.module(*args, **kwargs)) if GATE.replays else None

    def _outermost_module(self, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Steps:
        scope = self.scopes.get(module) or self.scopes.put(module, Scope(module))
        tensors = TENSORS.find((args, kwargs))
        trains = torch.is_grad_enabled() and (scope.trains or any(each.requires_grad for each in tensors))
        self.evaluations += scope.trains and not trains and not module.training
        interest = NOTHING
        if trains:
            surveys = self._begin_training(module if scope.has_weights else None, tensors)
            if scope.trains and (self.in_eval or not module.training):
                self._note_mode(module)
            if scope.has_weights or module._modules or self.models.knows(module):
                interest = self.outputs.watch(self.models.of(module), surveys)
        begun = None
        if GATE.tapes or trains:
            copied = [each for each in tensors if _is_cheap(each)] if self._writes_inputs.get(module) else ()
            begun = self.tape.begin_module(module, scope, (args, kwargs), STACKS.here(), copied)
        self._is_sampling, GATE.inside = interest is not NOTHING, EVERYTHING if self.live else interest
        try:
            yield from self._taping(begun, self._watched_module(module, args, kwargs))
        finally:
            self._is_sampling, GATE.inside = False, EVERYTHING if self.live else NOTHING
        scope.after_call()
        if begun and begun.call.changed:
            self._writes_inputs.put(module, True)

    def _note_mode(self, module: Module) -> None:
        """An earlier call in eval mode that no backward pass has followed was a validation that kept its graph."""
        self.evaluations += id(module) in self.in_eval
        self.in_eval.discard(id(module))
        if not module.training and any(each.requires_grad for each in module.parameters()):
            self.in_eval.add(id(module))

    def _watched_module(self, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Steps:
        tracer, samples = self.tracer, self._is_sampling and not GATE.replays
        compiled = "_orig_mod" in module._modules and "OptimizedModule" in kinds_of(module)
        if compiled and GATE.replays:
            return (yield lambda *_, **__: module._orig_mod(*args, **kwargs))
        self.has_compiled |= compiled
        # Under any mode at all, these leave their fused kernels for others, which round differently.
        opaque = compiled or isinstance(module, torch.jit.ScriptModule)
        opaque = opaque or (isinstance(module, _FAST_PATHS) and not module.training and not GATE.replays)
        if tracer:
            tracer.enter(module, (args, kwargs))
        if samples:
            self.outputs.enter(module)
        result = None
        try:
            with GATE.at(GATE.depth + 1, GATE.hidden + opaque):
                result = yield None
            if tracer and opaque:
                tracer.whole(
                    type(getattr(module, "_orig_mod", module)).__name__, (args, kwargs, [*module.parameters()]), result
                )
        finally:
            if tracer:
                tracer.leave(result)
            if samples:
                self.outputs.leave(result)
        return result

    # Other calls that hold more than one operator

    def custom_function(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Steps:
        """`apply` of an `autograd.Function`."""
        if args[0].__name__ == "_DDPSink":
            results = yield from hidden(function, args, kwargs)
            for new, old in zip(TENSORS.find(results), TENSORS.find(args)):
                self.tape.same_as(new, old)
                if self.live and (value := self.live.known(old)):
                    self.live.adopt(new, value)
        else:
            yield from self._composite(args[0].__name__, function, _apply, args, kwargs, False)

    def script_function(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Steps:
        return self._composite(args[0].name, function, _call, args, kwargs, True)

    def compiled_function(self, original: Any, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Steps:
        if GATE.replays:
            return (yield original)
        self.has_compiled = True
        yield from self._composite(getattr(original, "__name__", "compiled"), original, original, args, kwargs, True)

    def _composite(
        self, name: str, function: Any, again: Any, args: tuple[Any, ...], kwargs: dict[str, Any], opaque: bool
    ) -> Steps:
        """`again` is what a replay calls."""
        begun = None
        if not GATE.depth and not GATE.replays:
            if torch.is_grad_enabled():
                self._begin_training(None, TENSORS.find((args, kwargs)))
            circumstances = Circumstances(True, None, (*args, *kwargs.values()))
            begun = self.tape.begin(again, (args, kwargs), circumstances, STACKS.here())
        yield from self._taping(begun, self._watched_composite(name, function, args, kwargs, opaque))

    def _watched_composite(
        self, name: str, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], opaque: bool
    ) -> Steps:
        tracer = self.tracer
        with GATE.at(GATE.depth + 1, GATE.hidden + opaque):
            result = yield tracer.calling(function, args, kwargs) if tracer else None
        if tracer and not GATE.hidden:
            tracer.whole(name, (args, kwargs), result)
        return result

    def _taping(self, begun: Open | None, steps: Steps) -> Steps:
        outer = self.open
        self.open = begun.call if begun else outer
        try:
            result = yield from steps
        finally:
            self.open = outer
        if begun:
            self.tape.end(begun, result)

    # Operators

    def operator(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Steps:
        operator = operators.of(function)
        # With `create_graph`, as for a gradient penalty, it is a part of the forward pass like any other operator.
        if operator.name == operators.AUTOGRAD_GRAD and not (GATE.depth or GATE.replays or kwargs.get("create_graph")):
            if _is_of_a_loss(args, kwargs):
                self._listener.took_gradients(args[0][0])
            return _passing()
        if self.live and _is_called_by_sharding():
            return _passing()
        if GATE.depth or GATE.replays:
            return self._watched_operator(operator, function, args, kwargs)
        self._allowance -= self._between
        if operator.name == "__getitem__" and not (self.live or args[0].requires_grad or self.tape.origin(args[0])):
            return _passing()  # the commonest case of what follows: the job picks its batch out of the data
        return self._outermost_operator(operator, function, args, kwargs)

    def _watched_operator(self, operator: Operator, function: Any, args: tuple[Any, ...], kwargs: Any) -> Steps:
        tracer = self.tracer
        result = (yield from tracer.operator(operator, function, args, kwargs)) if tracer else (yield None)
        if self._is_sampling and not GATE.replays:
            self.outputs.operator(operator.name, args, kwargs, result)
        return result

    def _outermost_operator(self, operator: Operator, function: Any, args: tuple[Any, ...], kwargs: Any) -> Steps:
        tensors = [] if operator.loads else TENSORS.find((args, kwargs))
        trains = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
        if operator.asks and tensors and tensors[0].requires_grad and tensors[0].dim() == 0 and not self._between:
            self._listener.asked_about(tensors[0])
        targets = operator.targets(args, kwargs)
        given = [each for each in targets if self.tape.origin(each) is None]
        if given:
            self._listener.before_writing(
                operator.name, [*given, *tensors[1:2]] if operator.name == "set.grad" else given
            )
        if trains and self._is_training(operator, tensors):
            self._begin_training(None, tensors)
        begun = None
        if self._is_worth_taping(operator, args, tensors, given, trains):
            circumstances = Circumstances(operator.is_random, None, kwargs.values())
            begun = self.tape.begin(function, (args, kwargs), circumstances, STACKS.here(), given)
        else:
            for each in targets:
                self.tape.forget(each)
        result = yield from self._watched_operator(operator, function, args, kwargs)
        if begun and (targets or _is_computed(operator, begun, TENSORS.find(result), self.tape)):
            self.tape.end(begun, result)

    def _is_training(self, operator: Operator, tensors: list[Tensor]) -> bool:
        """After a backward pass, what is done with the old loss begins no new pass, but a use of a weight does."""
        if operator.moves or operator.in_place or operator.asks:
            return False
        return not self._between or (len(tensors) > 1 and any(each.requires_grad and each.is_leaf for each in tensors))

    def _is_worth_taping(
        self, operator: Operator, args: tuple[Any, ...], tensors: list[Tensor], given: list[Tensor], trains: bool
    ) -> bool:
        if operator.loads or operator.name.startswith("set.") or torch.is_inference_mode_enabled():
            return False
        if operator.name == "__setitem__" and not trains and _marks_as_missing(args[2]):
            return False
        if not given:
            return trains or not operator.moves or any(each.is_floating_point() for each in tensors)
        if not all(measure.is_plain(each) and not each.requires_grad for each in given):
            return False
        self._copies += 1
        return trains or (torch.is_grad_enabled() and self._copies <= MAX_COPIES and all(map(_is_cheap, given)))

    def _begin_training(self, module: Module | None, tensors: list[Tensor]) -> bool:
        surveys = self._listener.before_training_call(module)
        GATE.tapes, self._between = True, False
        for tensor in {id(each): each for each in tensors}.values() if self.wanted_fingerprints else ():
            if self.wanted_fingerprints and measure.is_data(tensor):
                self.samples.append(measure.fetch_sample(tensor))
                self.wanted_fingerprints -= 1
        return surveys


def hidden(*_: object) -> Steps:
    """For a call of which nothing is wanted, and which would only be slowed by the mode."""
    with GATE.hiding():
        return (yield None)


def _is_called_by_sharding() -> bool:
    """FSDP packs the weights into buffers that are only partly filled, and that another stream may be using."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").startswith(_ON_THE_WAY):
        frame = frame.f_back
    return bool(frame and frame.f_globals.get("__name__", "").startswith("torch.distributed."))


def _is_of_a_loss(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a call of `autograd.grad` is a backward pass in all but name."""
    results, by = args[:2]
    is_single = len(results) == 1 and not TENSORS.find(kwargs.get("grad_outputs"))
    return is_single and any(isinstance(each, torch.nn.Parameter) for each in by)


def _apply(kind: Any, /, *args: Any, **kwargs: Any) -> Any:
    return kind.apply(*args, **kwargs)


def _call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _passing() -> Steps:
    yield None


def _is_cheap(tensor: Tensor) -> bool:
    return measure.is_plain(tensor) and not tensor.is_sparse and tensor.nbytes <= MAX_COPIED_BYTES


def _marks_as_missing(value: object) -> bool:
    """A NaN or an infinity that is written into the data is a part of the batch. Minus infinity is a mask."""
    return isinstance(value, float) and not value < float("inf")


def _is_computed(operator: Operator, begun: Open, results: list[Tensor], tape: Tape) -> bool:
    """If not, it counts as given: whole numbers hold no NaN, and what is picked out of the data is the batch."""
    if not any(each.is_floating_point() or each.is_complex() for each in results):
        return False
    floats = [each for each in begun.inputs if each.is_floating_point()]
    picks = operator.moves and not any(each.requires_grad for each in results) and not any(map(tape.origin, floats))
    return not picks or narrows(floats, results)


def _is_batch(given: Given) -> bool:
    tensor = given.tensor
    unchanged = measure.version(tensor) == given.version
    return unchanged and tensor.is_floating_point() and tensor.dim() > 0 and not tensor.requires_grad
