"""What the capture must know of a torch function before it runs. It goes by the function's name."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from .measure import TENSORS, Tensor

AUTOGRAD_GRAD = "autograd.grad"

_INERT = (
    r"shape|size|dim|ndim|ndimension|numel|nelement|dtype|device|layout|stride|storage.*|untyped_storage|data_ptr|is_.*"
    r"|element_size|itemsize|nbytes|get_device|requires_grad|grad|_grad|grad_fn|_base|_version|names|tolist|numpy"
    r"|_set_grad_enabled|_record_function.*|_autocast_.*|result_type|_parse_to|record_stream"
    r"|__(len|bool|int|index|hash|repr|dir|iter|array|array_wrap|dlpack.*|deepcopy|reduce_ex|setstate|contains)__"
)
_IN_PLACE = r".*[^_]_|__(setitem|i(add|sub|mul|div|truediv|floordiv|mod|pow|and|or|xor|lshift|rshift|matmul))__|set\..*"
_RANDOM = (
    r".*(rand|bernoulli|normal_?$|dropout|multinomial|gumbel|uniform|rrelu|poisson|exponential|geometric|cauchy_"
    r"|gamma$|dirichlet|binomial|attention|fractional_max|lowrank).*"
)
_MOVES = (
    r"__getitem__|to|cuda|cpu|xpu|npu|pin_memory|contiguous|clone|detach|data|float|double|long|int|view|reshape|flatten"
    r"|(un)?squeeze|permute|transpose|[tT]|stack|cat|concat|index_select|narrow|select|split|chunk|unbind|expand|repeat"
)
_LOADS = r"tensor|as_tensor|asarray|from_.*|frombuffer|randn?|randint|randperm"
_ASKS = r"item|isnan|isinf|isfinite|ne|__ne__|__float__|__format__"
_ALLOCATES = r"(new_)?empty(_like|_strided|_permuted)?"


class Operator(NamedTuple):
    name: str
    is_inert: bool
    """It computes no tensor."""
    in_place: bool
    is_random: bool
    moves: bool
    """It hands on values that it is given, or some of them."""
    loads: bool
    """It makes a tensor out of data that is no tensor."""
    asks: bool
    """A job calls it on its loss to learn whether that is finite."""
    allocates: bool

    def targets(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
        """The tensors that this call overwrites."""
        if self.in_place or kwargs.get("inplace"):
            return TENSORS.find(args[0] if args else next(iter(kwargs.values())))
        return TENSORS.find(kwargs["out"]) if "out" in kwargs else []


_known: dict[object, Operator] = {}


def of(function: Any) -> Operator:
    operator = _known.get(function)
    if operator is None:
        if len(_known) > 10_000:  # a job may make functions without end
            _known.clear()
        operator = _known[function] = _describe(function)
    return operator


def _describe(function: Any) -> Operator:
    name = getattr(function, "__name__", type(function).__name__).partition(".")[0]
    if name in ("__get__", "__set__", "__delete__"):
        # Reading `x.T` and assigning `x.data` arrive as calls of the attribute's descriptor.
        attribute = getattr(function.__self__, "__name__", "") or function.__self__.fget.__name__
        name = attribute if name == "__get__" else f"set.{attribute}"
    elif name == "grad" and getattr(function, "__module__", None) == "torch.autograd":
        name = AUTOGRAD_GRAD
    # The collectives are seen where they reach their process group.
    collective = (getattr(function, "__module__", None) or "").startswith("torch.distributed")
    inert, *traits = (
        bool(re.fullmatch(p, name)) for p in (_INERT, _IN_PLACE, _RANDOM, _MOVES, _LOADS, _ASKS, _ALLOCATES)
    )
    return Operator(name, inert or collective, *traits)
