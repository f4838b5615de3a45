"""How the stored bits of each element type become numbers."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from dumpwatch.stats.compiled import target
from dumpwatch.stats.kernels.lanes import from_half, minimum, view, where, widen
from dumpwatch.stats.kernels.machine import inner
from dumpwatch.stats.records import LANES, WIDE_LANES


class Encoding(NamedTuple):
    bits: type[np.integer[Any]]
    """What an element is loaded as. For floats a signed integer, whose comparisons are quicker."""
    values: Callable[[Any], Any]
    """From bits to lanes of a type that the processor knows."""
    non_finite: int = 0
    """For floats, the least magnitude, as bits, that is not finite."""
    has_infinity: bool = True
    """Whether that magnitude is infinity. All above it are NaN."""
    sums: type[np.number[Any]] = np.float64
    """What each lane is summed in. A narrower type is quicker, if a block cannot overflow it."""

    @property
    def is_float(self) -> bool:
        return self.non_finite > 0

    @property
    def width(self) -> int:
        return np.iinfo(self.bits).bits

    @property
    def lanes(self) -> int:
        """How many elements to take at a time. Short ones need more to fill a register."""
        return WIDE_LANES if self.width <= 16 else LANES

    @property
    def unsigned(self) -> type[np.integer[Any]]:
        return np.dtype(f"uint{self.width}").type


@inner
def _same(bits: Any) -> Any:
    return bits


@inner
def _bool(bits: Any) -> Any:
    return minimum(bits, 1)


@inner
def _float64(bits: Any) -> Any:
    return view(bits, np.float64)


@inner
def _float32(bits: Any) -> Any:
    return view(bits, np.float32)


@inner
def _bfloat16(bits: Any) -> Any:
    return view(widen(view(bits, np.uint16), np.uint32) << 16, np.float32)


@inner
def _float16_by_hand(bits: Any) -> Any:
    wide = widen(bits, np.int32)
    magnitude = (wide & 0x7FFF) << 13
    finite = view(view(magnitude, np.float32) * 2.0**112, np.int32)
    return view(where(magnitude < 0x7C00 << 13, finite, magnitude | 0x7F800000) | wide & -(2**31), np.float32)


_float16 = from_half if target().converts_half else _float16_by_hand


@inner
def _float8_e5m2(bits: Any) -> Any:
    return _float16(widen(bits, np.int16) << 8)


@inner
def _float8_e4m3fn(bits: Any) -> Any:
    half = widen(bits, np.int16) << 7 & ~0x4000  # the exponent's bias is now 8 too large
    return _float16(where(half & 0x7FFF < 0x7F << 7, half, 0x7E00)) * 256.0


ENCODINGS = {
    "bool": Encoding(np.uint8, _bool, sums=np.int16),
    "int8": Encoding(np.int8, _same, sums=np.int32),
    "uint8": Encoding(np.uint8, _same, sums=np.int32),
    **{
        kind.__name__: Encoding(kind, _same) for kind in (np.int16, np.int32, np.int64, np.uint16, np.uint32, np.uint64)
    },
    "float8_e4m3fn": Encoding(np.int8, _float8_e4m3fn, 0x7F, has_infinity=False),
    "float8_e5m2": Encoding(np.int8, _float8_e5m2, 0x7C),
    "float16": Encoding(np.int16, _float16, 0x7C00),
    "bfloat16": Encoding(np.int16, _bfloat16, 0x7F80),
    "float32": Encoding(np.int32, _float32, 0x7F800000),
    "float64": Encoding(np.int64, _float64, 0x7FF0000000000000),
}
