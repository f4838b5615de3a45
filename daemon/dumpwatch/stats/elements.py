"""Where a tensor's elements lie in a file. Importing this loads no compiler."""

import math
from collections.abc import Iterable, Sequence

from msgspec import Struct

Axis = tuple[tuple[int, int], ...]
"""One dimension as (length, stride in elements) pairs, outermost first.

An ordinary strided dimension is one pair. A device layout splits a dimension into blocks, whose lengths
multiply to more than the dimension's own; positions past it are padding.
"""


class Elements(Struct, frozen=True, kw_only=True):
    path: str
    offset: int
    """Of the first element, in bytes."""
    dtype: str
    """The type of the stored bytes: NumPy's name, or `bfloat16` and the like."""
    declared: str
    """The type that the file claims. MindSpore writes float32 data under a float16 header."""
    shape: tuple[int, ...]
    axes: tuple[Axis, ...] | None = None
    """One per dimension; None for contiguous row-major data."""
    big_endian: bool = False
    length_unknown: bool = False
    """The file gives no length, so the shape is that of the whole buffer, which may end in leftover memory."""

    @property
    def count(self) -> int:
        return math.prod(self.shape)


def strided(shape: Iterable[int], strides: Iterable[int]) -> tuple[Axis, ...]:
    """The axes of an ordinary strided tensor."""
    return tuple((pair,) for pair in zip(shape, strides, strict=True))


def row_major(shape: Sequence[int]) -> list[int]:
    """The strides of contiguous data."""
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
