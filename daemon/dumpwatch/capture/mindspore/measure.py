"""Reductions of the job's tensors. On a CPU, NumPy reads them in place. Elsewhere the device reduces them.

A single number is therefore a float, or a tensor that is still on the device.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import math
import zlib
from array import array
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import mindspore
import numpy as np
from mindspore import ops
from mindspore._c_expression import TensorPy
from mindspore.graph.api import _no_grad, _pynative_executor

from ..format import NOT_MEASURED, UNKNOWN
from ..framework import Tensor
from ..nesting import Nesting
from ..records import merged, npy
from .gate import has_no_device, wait

TENSORS = Nesting((mindspore.Tensor,), (mindspore.nn.Cell, mindspore.ops.Primitive))
GRADIENTS: dict[int, Tensor] = {}
"""By the id of a weight. MindSpore returns gradients, so they are here only while their pass is looked at."""

FINGERPRINT_ELEMENTS = 4096
MAX_SAMPLES = 1 << 16
PIECE = 1 << 16
"""Elements, whose temporary copies do not count."""

# The classes of the types are compared, since comparing the types themselves is slow.
_FLOAT, _TEXT = type(mindspore.float32), type(mindspore.string)
_FLOATS = (_FLOAT, type(mindspore.bfloat16))
_READ_IN_PLACE = {(_FLOAT, 4): np.float32, (type(mindspore.int32), 4): np.int32}
"""By the class of a type and the size of an element."""
_tried: set[object] = set()


def is_on_host() -> bool:
    return has_no_device()


def is_tensor(value: object) -> bool:
    return mindspore.Tensor in type(value).__mro__  # `isinstance` would run the Python of its metaclass


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).lower()


def shape_of(tensor: Tensor) -> tuple[int, ...]:
    return tuple(tensor.shape)


def is_ordinary(tensor: Tensor) -> bool:
    return is_tensor(tensor) and type(tensor._dtype) in _FLOATS


def is_readable(tensor: Tensor) -> bool:
    """To read one that still awaits its initialiser would run that, and draw random numbers out of turn."""
    return is_tensor(tensor) and tensor.init is None and type(tensor._dtype) is not _TEXT


def first_floating(value: object) -> Tensor | None:
    return next(filter(is_ordinary, TENSORS.find(value)), None)


def gradients_of(weights: Sequence[Tensor]) -> list[Tensor | None]:
    return [GRADIENTS.get(id(each)) for each in weights]


def elements_of(tensor: Tensor) -> Any:
    """As a flat array, which may be the tensor's own memory: it is good only until the job goes on."""
    if isinstance(tensor, np.ndarray):
        return tensor
    return values if (values := _in_place(tensor)) is not None else _real(tensor.asnumpy()).reshape(-1)


def _in_place(tensor: Tensor) -> Any:
    """A tenth of the time of `asnumpy`, which counts for hundreds of weights in every step. None if it cannot be."""
    dtype = _READ_IN_PLACE.get((type(tensor._dtype), tensor._itemsize))
    if dtype is None or tensor.init is not None or tensor.device != "CPU":
        return None
    if not TensorPy.is_contiguous(tensor) or TensorPy.storage_offset(tensor):
        return None
    return _memory(address, tensor._nbytes, dtype) if (address := TensorPy._data_ptr(tensor)) else None


@functools.lru_cache(4096)
def _memory(address: int, size: int, dtype: Any) -> Any:
    return np.frombuffer(memoryview((ctypes.c_char * size).from_address(address)), dtype)


def _real(values: Any) -> Any:
    if values.dtype.kind == "c":
        return np.stack([values.real, values.imag], -1)
    return values if values.dtype.kind in "biu" or values.dtype.char in "efd" else values.astype(np.float32)


def _on_device(function: Callable[..., Any], tensor: Tensor, *arguments: Any) -> Any:
    """The first call for each type is waited for, so that a kernel that is missing is our error and not the job's."""
    is_new = (function, tensor.dtype) not in _tried
    if is_new:
        wait()
    with _no_grad():
        result = function(tensor, *arguments)
    if is_new:
        _tried.add((function, tensor.dtype))
        _pynative_executor.sync()
    return result


def _single(tensor: Tensor) -> Tensor:
    return ops.cast(tensor, mindspore.float32)


def _device_norm(tensor: Tensor) -> Tensor:
    return ops.sqrt(ops.square(_single(tensor)).sum())


def _device_extremes(tensor: Tensor) -> tuple[Tensor, Tensor]:
    return _single(tensor.min()), _single(tensor.max())


def _device_mean(tensor: Tensor) -> Tensor:
    return _single(tensor).mean()


def _device_sample(tensor: Tensor, distance: int) -> Tensor:
    return _single(tensor.reshape(-1)[::distance]) * 1


def _host_norm(values: Any) -> float:
    if values.dtype.char in "fd":
        return math.sqrt(values.dot(values))
    return math.sqrt(sum(_host_norm(piece.astype(np.float32)) ** 2 for piece in _pieces(values)))


def _host_mean(values: Any) -> float:
    return float(values[0] if values.size == 1 else values.mean(dtype=np.float64))


def _pieces(values: Any) -> list[Any]:
    return [values[at : at + PIECE] for at in range(0, len(values), PIECE)]


def _each(tensors: Sequence[Tensor], host: Callable[[Any], Any], device: Callable[[Tensor], Any], absent: Any) -> Any:
    if not tensors:
        return []
    if not is_on_host():
        return [_on_device(device, each) if is_readable(each) and each.size else absent for each in tensors]
    wait()
    found = []
    for each in tensors:
        values = each if type(each) is np.ndarray else _in_place(each)
        values = elements_of(each) if values is None and is_readable(each) else values
        found.append(absent if values is None or not values.size else host(values))
    return found


def norms(tensors: Sequence[Tensor], dtypes: set[Any] | None = None) -> Sequence[Tensor]:
    return _each(tensors, _host_norm, _device_norm, NOT_MEASURED)  # type: ignore[no-any-return]


def extremes(tensor: Tensor) -> tuple[Tensor, Tensor] | None:
    return _each([tensor], lambda values: (float(values.min()), float(values.max())), _device_extremes, None)[0]  # type: ignore[no-any-return]


def _unmasked(scores: Tensor, masked: float) -> Tensor:
    first = scores[0]
    return first.masked_fill(first <= masked, 0)


def logits_of(scores: Tensor, masked: float) -> Tensor | None:
    """Those of the batch's first element, with 0 for a mask."""
    if scores.ndim < 3 or not scores.size:
        return None
    if not is_on_host():
        return _on_device(_unmasked, scores, masked)
    first = _fetch(scores)[: scores.size // scores.shape[0]]
    return mindspore.Tensor(np.where(first <= masked, 0, first))


def means(tensors: Sequence[Tensor]) -> list[Tensor]:
    found = _each(tensors, _host_mean, _device_mean, None)
    return [each for each in found if each is not None]


def numbers_among(tensors: Sequence[Tensor], copied: bool) -> list[Tensor]:
    numbers = [each for each in tensors if isinstance(each, float)]
    return numbers + means([each for each in tensors if is_tensor(each) and each.size == 1])


def _distance(tensor: Tensor, most: int) -> int:
    """Between sampled elements. It is odd, so that they do not all lie in one column."""
    return 1 if tensor.size <= most else int(tensor.size // most + 1 | 1)


def samples_of(tensors: Sequence[Tensor], most: int, is_ordinary: bool = True) -> list[Tensor | None]:
    if not is_on_host():
        return [
            _on_device(_device_sample, e, _distance(e, most)) if is_readable(e) and e.size else None for e in tensors
        ]
    return _each(tensors, lambda values: values[:: _distance(values, most)].astype(np.float32), len, None)  # type: ignore[no-any-return]


def changes(
    samples: Sequence[Tensor | None], tensors: Sequence[Tensor], most: int, is_ordinary: bool
) -> list[Tensor | None]:
    pairs = zip(samples, samples_of(tensors, most))
    return [None if a is None or b is None or a.shape != b.shape else a - b for a, b in pairs]


def fingerprint(samples: Sequence[Tensor], earlier: int) -> int:
    for sample in samples:
        earlier = zlib.crc32((sample.asnumpy() if is_tensor(sample) else sample).tobytes(), earlier)
    return earlier


class Transfer:
    """Single numbers. Those on the device come in one copy, when they are first read."""

    def __init__(self, parts: Mapping[Any, Sequence[Tensor]]) -> None:
        self._given = parts
        remote = [each for each in itertools.chain(*parts.values()) if not isinstance(each, float)]
        self._remote = ops.stack(remote) if remote else None
        self._parts: dict[Any, array[float]] | None = None

    @property
    def has_arrived(self) -> bool:
        return self._remote is None

    def read(self) -> dict[Any, array[float]]:
        if self._parts is None:
            if self._remote is not None:
                wait()
                fetched = iter(self._remote.asnumpy().tolist())
                self._given = {
                    name: [each if isinstance(each, float) else next(fetched) for each in numbers]
                    for name, numbers in self._given.items()
                }
            self._parts, self._remote = {name: array("f", numbers) for name, numbers in self._given.items()}, None
        return self._parts


transfer = Transfer


# What follows copies tensors from the device, so it is only for steps that are traced or have gone wrong.


def _fetch(tensor: Tensor) -> Any:
    wait()
    return elements_of(tensor)


def statistics(tensor: Tensor, brief: bool = False) -> tuple[float, ...]:
    """In the order of `STATISTICS`. For a finite tensor, `brief` gives only the extremes, the mean and the norm."""
    if not is_readable(tensor):
        return UNKNOWN
    values = _fetch(tensor)
    if brief and values.size and values.dtype == np.float32 and math.isfinite(l2 := _host_norm(values)):
        low, high, mean = float(values.min()), float(values.max()), float(values.mean())
        return (0.0, 0.0, 0.0, *UNKNOWN[:3], low, high, mean, math.nan, math.nan, l2)
    bad, parts = np.zeros(3), []
    for piece in _pieces(values):
        piece = piece.astype(np.float64)
        if not math.isfinite(piece.sum()):
            bad += [np.isnan(piece).sum(), (piece == np.inf).sum(), (piece == -np.inf).sum()]
            piece = piece[np.isfinite(piece)]
        if piece.size:
            signs, mean = np.sign(piece), piece.mean()
            spread, l2 = _host_norm(piece - mean), _host_norm(piece)
            numbers = (
                signs.sum(),
                np.abs(signs).sum(),
                piece.min(),
                piece.max(),
                mean,
                np.abs(piece).sum(),
                spread,
                l2,
            )
            parts.append((piece.size, *map(float, numbers)))
    return merged(bad.tolist(), parts)


def bad_samples(tensor: Tensor, with_nan: bool) -> bytes | None:
    """For each place along the first axis, whether it holds a bad element. Beside a NaN, minus infinity is a mask."""
    if not is_readable(tensor) or not tensor.ndim or not 1 < tensor.shape[0] <= MAX_SAMPLES:
        return None
    rows = _fetch(tensor).reshape(tensor.shape[0], -1)
    bad = (np.isnan(rows) | (rows == np.inf) if with_nan else np.isinf(rows)).any(1)
    return npy("|b1", bad.shape, bad.tobytes())


def as_npy(tensor: Tensor, most_bytes: int) -> bytes | None:
    if not is_readable(tensor) or not 0 < tensor.nbytes <= most_bytes or (values := _fetch(tensor)).size != tensor.size:
        return None
    return npy(values.dtype.str, tensor.shape, values.tobytes())


def copies_of(tensors: Sequence[Tensor]) -> list[Any]:
    """In the host's memory, for `overwrite`."""
    wait()
    return [(each.asnumpy() if (values := _in_place(each)) is None else values).copy() for each in tensors]


def overwrite(tensor: Tensor, copy: Any) -> None:
    """Only if it differs, since nothing may be written into some tensors."""
    if copies_of([tensor])[0].tobytes() != copy.tobytes():
        with _no_grad():
            ops.assign(tensor, mindspore.Tensor(copy.reshape(tensor.shape), tensor.dtype))
        _pynative_executor.sync()
