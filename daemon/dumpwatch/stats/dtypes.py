"""The element types that can be read, and how NumPy gets at their values."""

import functools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dumpwatch.errors import UnreadableError


class _Minifloat(NamedTuple):
    mantissa_bits: int
    bias: int
    nan: tuple[int, ...]
    infinite: tuple[int, ...] = ()
    signed: bool = True


_MINIFLOATS = {
    "float8_e4m3fn": _Minifloat(3, 7, nan=(0x7F, 0xFF)),
    "float8_e4m3fnuz": _Minifloat(3, 8, nan=(0x80,)),
    "float8_e5m2": _Minifloat(2, 15, nan=(0x7D, 0x7E, 0x7F, 0xFD, 0xFE, 0xFF), infinite=(0x7C, 0xFC)),
    "float8_e5m2fnuz": _Minifloat(2, 16, nan=(0x80,)),
    "float8_e8m0fnu": _Minifloat(0, 127, nan=(0xFF,), signed=False),
}
_NUMPY = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64"

STORAGE: dict[str, np.dtype[Any]] = {
    **{name: np.dtype(name) for name in _NUMPY.split()},
    "bfloat16": np.dtype(np.uint16),
    **dict.fromkeys(_MINIFLOATS, np.dtype(np.uint8)),
    "int4": np.dtype(np.int8),
}
"""What holds one element in memory. In a file, int4 is packed two to a byte, the low half first."""

COMPILED = frozenset([*_NUMPY.split(), "bfloat16", "float8_e4m3fn", "float8_e5m2"])
"""The types that have kernels of their own. NumPy first turns the others into one of these."""


def storage(dtype: str) -> np.dtype[Any]:
    if dtype not in STORAGE:
        raise UnreadableError(f"elements of type {dtype} have no statistics; only booleans and real numbers do")
    return STORAGE[dtype]


def byte_size(dtype: str, count: int) -> int:
    """How many bytes of a file hold `count` elements."""
    return (count + 1) // 2 if dtype == "int4" else count * storage(dtype).itemsize


def decode(stored: NDArray[Any], dtype: str) -> NDArray[Any]:
    """The values of elements: float32 for the types that NumPy lacks, else `stored` itself."""
    if dtype == "bfloat16":
        wide: NDArray[np.uint32] = np.left_shift(stored, 16, dtype=np.uint32)
        return wide.view(np.float32)
    if dtype in _MINIFLOATS:
        return _values(dtype).take(stored)
    return stored


@functools.cache
def _values(dtype: str) -> NDArray[np.float32]:
    """The value of each byte."""
    kind = _MINIFLOATS[dtype]
    codes = np.arange(256)
    values: NDArray[np.float64]
    if kind.signed:
        exponent, mantissa = np.divmod(codes & 0x7F, 1 << kind.mantissa_bits)
        fraction = mantissa / (1 << kind.mantissa_bits) + (exponent > 0)
        values = np.ldexp(np.where(codes & 0x80, -fraction, fraction), np.maximum(exponent, 1) - kind.bias)
    else:
        values = np.ldexp(1.0, codes - kind.bias)
    values[list(kind.infinite)] *= np.inf
    values[list(kind.nan)] = np.nan
    return values.astype(np.float32)


LARGEST = {"float16": 65504.0, "bfloat16": 3.3895e38, "float32": 3.4028e38, "float64": 1.7976e308}
"""The largest finite value of each floating-point type that models compute in."""
