"""Reductions of the job's tensors, and their way from the device. Call these inside `unnoticed`."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import math
import operator
import zlib
from array import array
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import torch

from ..format import UNKNOWN
from ..nesting import Nesting
from ..records import merged, npy

Tensor = Any
"""PyTorch is not installed where dumpwatch's types are checked."""

TENSORS = Nesting((torch.Tensor,), (torch.nn.Module, torch.optim.Optimizer))

FINGERPRINT_ELEMENTS = 4096
MAX_SAMPLES = 1 << 16

_ORDINARY = {torch.Tensor, torch.nn.Parameter}
_FLOATS = {torch.float16, torch.bfloat16, torch.float32}
_SINGLE = {torch.float32}
_NPY = {torch.float16: "<f2", torch.float32: "<f4", torch.float64: "<f8", torch.bool: "|b1", torch.int64: "<i8"}
_NO_DISPATCH = torch.Tensor.__torch_dispatch__
_IS_SPARSE, _GRADIENT = operator.attrgetter("is_sparse"), operator.attrgetter("grad")

is_on_host = operator.attrgetter("is_cpu")


class unnoticed:
    """What runs inside is hidden from the job's own modes and tensor subclasses."""

    __slots__ = ("_dispatch", "_functions")
    _entered: ClassVar[list[unnoticed]] = []

    def __enter__(self) -> None:
        self._functions, self._dispatch = torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch()
        self._functions.__enter__()
        self._dispatch.__enter__()
        self._entered.append(self)

    def __exit__(self, *_: object) -> None:
        self._entered.pop()
        self._dispatch.__exit__(None, None, None)
        self._functions.__exit__(None, None, None)

    @classmethod
    @contextlib.contextmanager
    def lifted(cls) -> Iterator[None]:
        """For the job's code, when the capture runs it."""
        innermost = cls._entered[-1]
        innermost.__exit__()
        try:
            yield
        finally:
            innermost.__enter__()


def version(tensor: Tensor) -> int:
    return -1 if tensor.is_inference() else int(tensor._version)


def is_plain(tensor: Tensor) -> bool:
    """False for a subclass with kernels of its own. Inside `unnoticed`, no operator may be called on such a one."""
    return type(tensor).__torch_dispatch__ is _NO_DISPATCH


def is_tensor(value: object) -> bool:
    return isinstance(value, torch.Tensor)


def first_floating(value: object) -> Tensor | None:
    if isinstance(value, torch.Tensor):
        return value if value.is_floating_point() else None
    return next((each for each in TENSORS.find(value) if each.is_floating_point()), None)


def gradients_of(weights: Sequence[Tensor]) -> list[Tensor | None]:
    return list(map(_GRADIENT, weights))


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).rpartition(".")[2]


def shape_of(tensor: Tensor) -> tuple[int, ...]:
    tensor = getattr(tensor, "_local_tensor", tensor)
    return () if tensor.is_nested else tuple(map(int, tensor.shape))


def elements_of(tensor: Tensor) -> Tensor | None:
    """A plain tensor of real numbers with this rank's share of the values, or None if they cannot be read safely."""
    tensor = getattr(tensor, "_local_tensor", tensor)
    if not is_plain(tensor) or torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        return None
    if tensor.is_meta or tensor.is_nested or tensor.is_quantized or torch.nn.parameter.is_lazy(tensor):
        return None
    tensor = tensor.detach()
    if tensor.is_sparse:
        tensor = tensor.coalesce().values()
    # A sharded model frees the memory of weights that are not in use.
    if tensor.layout != torch.strided or (tensor.numel() and not tensor.untyped_storage().nbytes()):
        return None
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def address_of(tensor: Tensor | None) -> int | None:
    """The same for `p`, `p.data` and all views of them."""
    values = None if tensor is None or tensor.is_sparse else elements_of(tensor)
    return None if values is None else int(values.untyped_storage()._cdata)


def is_ordinary(tensor: Tensor) -> bool:
    return (
        type(tensor) in _ORDINARY and tensor.dtype in _FLOATS and tensor.layout == torch.strided and not tensor.is_meta
    )


def norms(tensors: Sequence[Tensor], dtypes: set[Any] | None = None) -> Sequence[Tensor]:
    """Nearly always in one call. What cannot be read has the norm -2, which means that it was not measured.

    A caller who knows that the tensors are ordinary, or the gradients of such, gives their `dtypes`.
    """
    if not tensors:
        return []
    if dtypes is None or any(map(_IS_SPARSE, tensors)):
        tensors = [elements_of(each) for each in tensors]
        if any(each is None or each.dtype not in _FLOATS for each in tensors):
            return [torch.tensor(-2.0) if each is None else torch.linalg.vector_norm(_wide(each)) for each in tensors]
        dtypes = {each.dtype for each in tensors}
    enabled = torch.is_grad_enabled()
    torch._C._set_grad_enabled(False)
    try:
        found: Sequence[Tensor] = torch._foreach_norm(tensors, 2, dtype=None if dtypes == _SINGLE else torch.float32)
    finally:
        torch._C._set_grad_enabled(enabled)
    return found


def _wide(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def sample_of(tensor: Tensor, most: int) -> Tensor:
    """Evenly spread elements. The distance between them is odd, so that they do not all lie in one column."""
    count = tensor.numel()
    if count <= most:
        return tensor if tensor.dim() == 1 else tensor.reshape(-1)
    distance = count // most + 1 | 1
    if tensor.is_contiguous():
        return tensor.as_strided((-(-count // distance),), (distance,))
    return tensor.take(torch.arange(0, count, distance, device=tensor.device))


def _sampled(tensors: Sequence[Tensor], most: int, is_ordinary: bool) -> list[Tensor | None]:
    values = map(torch.detach if is_ordinary else elements_of, tensors)
    return [None if each is None else sample_of(each, most) for each in values]


def samples_of(tensors: Sequence[Tensor], most: int, is_ordinary: bool) -> list[Tensor | None]:
    return [None if each is None else each.clone() for each in _sampled(tensors, most, is_ordinary)]


def changes(
    samples: Sequence[Tensor | None], tensors: Sequence[Tensor], most: int, is_ordinary: bool
) -> list[Tensor | None]:
    pairs = zip(samples, _sampled(tensors, most, is_ordinary))
    return [None if a is None or b is None or a.shape != b.shape else a.sub_(b) for a, b in pairs]


def extremes(tensor: Tensor) -> tuple[Tensor, Tensor] | None:
    values = elements_of(tensor)
    if values is None or not values.numel() or values.element_size() < 2:
        return None
    # Of a tensor that is not contiguous, `aminmax` would make a copy.
    return torch.aminmax(values) if values.is_contiguous() else (values.amin(), values.amax())


def numbers_among(tensors: Sequence[Tensor], copied: bool) -> list[Tensor]:
    values = (each for each in map(elements_of, tensors) if each is not None and each.numel() == 1)
    numbers = (each.reshape(()) if each.dim() else each for each in values)
    return [each.clone() if copied else each for each in numbers]


def is_data(tensor: Tensor) -> bool:
    plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided and not tensor.requires_grad
    return bool(plain and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized) and tensor.dim())


def fetch_sample(tensor: Tensor) -> Tensor:
    """A copy of some of its elements, which is whole once a later transfer has arrived."""
    sample = tensor if tensor.numel() <= FINGERPRINT_ELEMENTS else sample_of(tensor, FINGERPRINT_ELEMENTS)
    return sample.to("cpu", non_blocking=True, copy=True, memory_format=torch.contiguous_format)


def fingerprint(samples: Sequence[Tensor], earlier: int) -> int:
    for sample in samples:
        earlier = zlib.crc32(_bytes_of(sample), earlier)
    return earlier


class Transfer:
    """Single numbers on their way from the device, in one copy that does not wait for it."""

    def __init__(self, parts: Mapping[Any, Sequence[Tensor]]) -> None:
        numbers = [*itertools.chain(*parts.values())]
        self._parts: dict[Any, array[float]] | None = None
        if all(map(is_on_host, numbers)):
            self._parts = {name: array("f", map(torch.Tensor.item, own)) for name, own in parts.items()}
        else:
            self._lengths = [(name, len(own)) for name, own in parts.items()]
            self._send(numbers)

    def _send(self, numbers: list[Tensor]) -> None:
        try:
            stacked = torch.stack(numbers)
        except RuntimeError:  # they lie on several devices
            first = next(number.device for number in numbers if not number.is_cpu)
            stacked = torch.stack([number.to(first, non_blocking=True) for number in numbers])
        self._host = stacked.to("cpu", torch.float32, non_blocking=True)
        backend = getattr(torch, stacked.device.type)
        self._event = backend.Event()
        self._event.record(*([backend.current_stream(stacked.device)] if hasattr(backend, "current_stream") else []))

    @property
    def has_arrived(self) -> bool:
        return self._parts is not None or bool(self._event.query())

    def read(self) -> dict[Any, array[float]]:
        """This waits for the device unless the numbers have arrived."""
        if self._parts is None:
            if not self._event.query():
                self._event.synchronize()
            numbers, self._parts, start = array("f", _bytes_of(self._host)), {}, 0
            for name, length in self._lengths:
                self._parts[name] = numbers[start : start + length]
                start += length
        return self._parts


transfer = Transfer


def _bytes_of(host: Tensor) -> bytes:
    return ctypes.string_at(host.data_ptr(), host.numel() * host.element_size())


# What follows waits for the device, so it is only for steps that are traced or have gone wrong.


def statistics(tensor: Tensor, brief: bool = False) -> tuple[float, ...]:
    """In the order of `STATISTICS`. For a finite tensor, `brief` gives only the extremes, the mean and the norm."""
    values = elements_of(tensor)
    if values is None:
        return UNKNOWN
    if not values.numel():
        return (0.0,) * 6 + UNKNOWN[6:]
    # Some types, such as packed ones of four bits, have no arithmetic.
    with contextlib.suppress(NotImplementedError):
        return (brief and _brief(values)) or _whole(values)
    return UNKNOWN


def _pieces(tensor: Tensor) -> Iterator[Tensor]:
    """Views that are small enough for their temporary copies not to count."""
    most = 1 << 16 if tensor.is_cpu else 1 << 22
    if tensor.numel() <= most:
        yield tensor
        return
    axis = max((axis for axis in range(tensor.dim()) if tensor.size(axis) > 1), key=tensor.stride)
    for piece in tensor.split(max(1, tensor.size(axis) * most // tensor.numel()), axis):
        yield from _pieces(piece)


def _brief(values: Tensor) -> tuple[float, ...] | None:
    pieces = [values] if values.dtype == torch.float32 and values.is_contiguous() else map(_wide, _pieces(values))
    numbers = [n for piece in pieces for n in (*torch.aminmax(piece), piece.sum(), torch.linalg.vector_norm(piece))]
    found = torch.stack(numbers).tolist()
    if not math.isfinite(sum(found)):
        return None
    mean, l2 = sum(found[2::4]) / values.numel(), math.hypot(*found[3::4])
    return (0.0, 0.0, 0.0, *UNKNOWN[:3], min(found[0::4]), max(found[1::4]), mean, math.nan, math.nan, l2)


def _whole(values: Tensor) -> tuple[float, ...]:
    widest = torch.float64 if values.device.type in ("cpu", "cuda") else torch.float32
    bad, parts = [0.0, 0.0, 0.0], []
    for piece in _pieces(values):
        piece = piece.to(widest)
        if not math.isfinite(piece.sum().item()):
            counts = torch.stack([piece.isnan().sum(), piece.isposinf().sum(), piece.isneginf().sum()]).tolist()
            bad = [before + more for before, more in zip(bad, counts)]
            piece = piece[piece.isfinite()]
        if piece.numel():
            mean, signs = piece.mean(), piece.sign()
            spread, l2 = torch.linalg.vector_norm(piece - mean), torch.linalg.vector_norm(piece)
            numbers = [signs.sum(), signs.abs_().sum(), *torch.aminmax(piece), mean, piece.abs().sum(), spread, l2]
            parts.append((piece.numel(), *torch.stack(numbers).tolist()))
    return merged(bad, parts)


def bad_samples(tensor: Tensor, with_nan: bool) -> bytes | None:
    """For each place along the first axis, whether it holds a bad element. Beside a NaN, minus infinity is a mask."""
    values = elements_of(tensor)
    if values is None or not values.dim() or tensor.is_sparse or not 1 < len(values) <= MAX_SAMPLES:
        return None
    pieces = values.split(max(1, (1 << 22) * len(values) // values.numel()))
    bad = (piece.isnan() | piece.isposinf() if with_nan else piece.isinf() for piece in pieces)
    return as_npy(torch.cat([each.reshape(len(each), -1).any(1) for each in bad]), MAX_SAMPLES)


def as_npy(tensor: Tensor, most_bytes: int) -> bytes | None:
    values = elements_of(tensor)
    if values is None or tensor.is_sparse or tensor.is_complex():
        return None
    dtype = values.dtype if values.dtype in _NPY else torch.float32 if values.is_floating_point() else torch.int64
    if not 0 < values.numel() * dtype.itemsize <= most_bytes:
        return None
    return npy(_NPY[dtype], values.shape, _bytes_of(values.to("cpu", dtype).resolve_neg().contiguous()))
