"""Ascend's binary operator file: a length, a protobuf header, then the bytes of all inputs and all outputs."""

import math
import os
import re
from typing import BinaryIO

from msgspec import Struct

from dumpwatch.errors import IncompleteError, UnreadableError
from dumpwatch.files import open_regular
from dumpwatch.model import Direction
from dumpwatch.stats.dtypes import byte_size
from dumpwatch.stats.elements import Elements
from dumpwatch.tensorfiles import ascend_header, ascend_layouts
from dumpwatch.tensorfiles.ascend_header import Part

MAX_HEADER_BYTES = 4 << 20

_LENGTH_BYTES = 8
_ALIGNED_SCALAR_BYTES = 64
_DTYPES = {
    **dict(enumerate(("float32", "float16", "int8", "uint8", "int16", "uint16", "int32", "int64"), 1)),
    **dict(enumerate(("uint32", "uint64", "bool", "float64"), 9)),
    **dict(enumerate(("int8", "int16", "int32", "uint8", "uint16"), 18)),  # quantised
    27: "bfloat16",
    28: "int4",
    34: "float8_e5m2",
    35: "float8_e4m3fn",
    36: "float8_e8m0fnu",
    29: "uint8",  # masks of one bit, which MindSpore too presents as their bytes
}
_BITS = 29
_COMPLEX = {16: ("complex64", "float32"), 17: ("complex128", "float64"), 32: ("complex32", "float16")}

# The stream may be left out and up to four numbers may follow, so the timestamp is known by its length, if it can be.
_NAMES = (
    re.compile(r"([^.]+)\.(.+?)\.(\d{1,10})(?:\.(\d{1,10}))?\.(\d{11,18})((?:\.\d+){0,4})", re.DOTALL),
    re.compile(r"([^.]+)\.(.+)\.(\d{1,10})\.(\d{1,10})\.(\d{1,10})()", re.DOTALL),
)


class OperatorName(Struct, frozen=True):
    op_type: str
    node: str
    task: int
    stream: int
    """-1 where the name has none."""
    time: int
    thread: str
    """The further numbers, which tell the threads of one task apart."""


def parse_name(file_name: str) -> OperatorName | None:
    if not file_name[-1:].isdecimal() or not (
        match := _NAMES[0].fullmatch(file_name) or _NAMES[1].fullmatch(file_name)
    ):
        return None
    op_type, node, task, stream, time, thread = match.groups()
    return OperatorName(op_type, node, int(task), int(stream or -1), int(time), thread)


def read_header(file: BinaryIO) -> tuple[int, tuple[Part, ...]]:
    """Where the tensors begin, and what they are."""
    prefix = file.read(_LENGTH_BYTES)
    length = int.from_bytes(prefix, "little")
    if length > MAX_HEADER_BYTES:
        raise UnreadableError(f"its header claims {length:,} bytes; the limit is {MAX_HEADER_BYTES:,}")
    if _LENGTH_BYTES + length > os.fstat(file.fileno()).st_size or len(prefix) < _LENGTH_BYTES:
        raise IncompleteError("cut short in its header" if prefix else "the file is empty")
    return _LENGTH_BYTES + length, ascend_header.parse(file.read(length))


def parts(path: str) -> list[tuple[Direction, int]]:
    """The direction and slot of each tensor that has bytes. Raises IncompleteError, UnreadableError or OSError."""
    with open_regular(path) as file:
        return [(part.io, part.slot) for part in read_header(file)[1]]


def locate(path: str, part: int) -> Elements:
    """One of `parts`, without its padding. Raises IncompleteError, UnreadableError or OSError."""
    with open_regular(path) as file:
        start, listed = read_header(file)
        available = os.fstat(file.fileno()).st_size - start
    if part >= len(listed):
        raise UnreadableError(f"it holds only {len(listed)} tensors")
    tensor = listed[part]
    which = f"{tensor.io} {tensor.slot}"
    if tensor.start + tensor.size > available:
        raise IncompleteError(
            f"cut short: {which} ends at byte {tensor.start + tensor.size:,} of {available:,} of data"
        )
    if tensor.dtype not in _DTYPES and tensor.dtype not in _COMPLEX:
        raise UnreadableError(f"{which} has type number {tensor.dtype}, which cannot be checked")
    declared, dtype = _COMPLEX.get(tensor.dtype) or (_DTYPES[tensor.dtype],) * 2
    width = 1 if declared == dtype else 2

    if tensor.dtype == _BITS:
        tensor = tensor._replace(shape=(-(-math.prod(tensor.shape) // 8),), format=0)
    elif not tensor.shape and tensor.size > _ALIGNED_SCALAR_BYTES:  # no scalar, but a tensor whose shape is not given
        tensor = tensor._replace(shape=(tensor.size // byte_size(dtype, width),))
    # The size may be rounded up, so only the shape tells where the elements end.
    needed = byte_size(dtype, width * math.prod(tensor.shape))
    if min(tensor.shape, default=0) < 0 or needed > tensor.size or math.prod(filter(None, tensor.shape)) >= 2**60:
        raise UnreadableError(f"{which} has {tensor.size:,} bytes, which cannot be {declared} of {list(tensor.shape)}")
    shape, axes = ascend_layouts.arrange(tensor)
    if width == 2:
        shape = (*shape, 2)
        axes = axes and (*(tuple((length, 2 * stride) for length, stride in axis) for axis in axes), ((2, 1),))
    return Elements(path=path, offset=start + tensor.start, dtype=dtype, declared=declared, shape=shape, axes=axes)
