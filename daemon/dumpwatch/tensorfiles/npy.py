"""The header of a `.npy` file, with MindSpore's departures from the format."""

import functools
import math
import os
import re
import stat

from msgspec import Struct
from msgspec.structs import replace

from dumpwatch.errors import IncompleteError, UnreadableError
from dumpwatch.files import open_descriptor
from dumpwatch.stats.dtypes import STORAGE, byte_size
from dumpwatch.stats.elements import Elements, row_major, strided
from dumpwatch.tensorfiles import ascend_layouts

MAGIC = b"\x93NUMPY"
MAX_HEADER_BYTES = 10_000
"""NumPy's own limit."""
MAX_DIMENSIONS = 64

DEVICE_WORDS = ("C1HW", "FRACTAL_")
"""A path with neither of these is in no device layout."""

DEVICE_LAYOUT = re.compile(r"put\.\d+\.(\w*(?:C1HW|FRACTAL_)\w*)(?:\.\w+)?\.npy\Z")
_BLOCKED_DIMENSIONS = {"NC1HWC0": 5, "NDC1HWC0": 6}
_USUAL_HEADER_BYTES = 256
_TYPES = {f"{kind.kind}{kind.itemsize}": name for name, kind in STORAGE.items() if kind.name == name}
_TYPES |= {"E2": "bfloat16", "?": "bool"}
_OTHER_TYPES = {"c": "complex", "S": "bytes", "U": "text", "V": "raw", "O": "object", "M": "date", "m": "duration"}

# The header is a Python literal, but these three patterns are many times faster than evaluating it.
_DESCR = re.compile(rb"""['"]descr['"]\s*:\s*(?:['"]([<>|=]?)([ -&(-~]{1,20}?)['"]|\[)""")
_ORDER = re.compile(rb"""['"]fortran_order['"]\s*:\s*(True|False)""")
_SHAPE = re.compile(rb"""['"]shape['"]\s*:\s*\(((?:\s*-?\d{1,18}L?\s*(?:,|(?=\))))*)\s*\)""")


class _Header(Struct, frozen=True):
    raw: bytes
    """All that precedes the elements."""
    dtype: str
    big_endian: bool
    fortran_order: bool
    shape: tuple[int, ...]


class Inspection(Struct, frozen=True):
    header: bytes
    elements: Elements
    may_grow: bool
    """A file of this size could as well be the beginning of a longer one with the same header."""
    sealed: bool
    """MindSpore makes a file read-only once it has closed it."""


def locate(path: str) -> Elements:
    """Raises IncompleteError, UnreadableError or OSError."""
    return inspect(path).elements


def inspect(path: str) -> Inspection:
    descriptor, status = open_descriptor(path)
    try:
        header = _read_header(descriptor)
    finally:
        os.close(descriptor)
    if layout := DEVICE_LAYOUT.search(path):
        elements = _without_padding(path, header, status.st_size, layout[1])
        may_grow = elements.axes is None
    else:
        elements = _interpret(path, header, status.st_size)
        may_grow = elements.length_unknown or (elements.dtype == "float16" and elements.count > 0)
    return Inspection(header.raw, elements, may_grow, stat.S_IMODE(status.st_mode) == 0o400)


def _read_header(descriptor: int) -> _Header:
    start = os.pread(descriptor, _USUAL_HEADER_BYTES, 0)
    if not MAGIC.startswith(start[:6]):
        raise UnreadableError("not a .npy file: it does not begin with \\x93NUMPY")
    if len(start) < 12:
        raise IncompleteError("cut short in its header" if start else "the file is empty")
    if start[6] not in (1, 2, 3):
        raise UnreadableError(f".npy version {start[6]}.{start[7]} is unknown; versions 1 to 3 can be read")
    text_start = 10 if start[6] == 1 else 12
    length = text_start + int.from_bytes(start[8:text_start], "little")
    if length > MAX_HEADER_BYTES:
        raise UnreadableError(f"its header claims {length:,} bytes; the limit is {MAX_HEADER_BYTES:,}")
    raw = start[:length] if length <= _USUAL_HEADER_BYTES else os.pread(descriptor, length, 0)
    if len(raw) < length:
        raise IncompleteError("cut short in its header")
    return _parse(raw)


@functools.lru_cache(maxsize=1024)
def _parse(raw: bytes) -> _Header:
    descr, order, dimensions = _DESCR.search(raw), _ORDER.search(raw), _SHAPE.search(raw)
    if not (descr and order and dimensions and raw.rstrip().endswith(b"}")):
        raise UnreadableError("its header does not give descr, fortran_order and shape as the .npy format demands")
    code = (descr[2] or b"").decode()
    if code not in _TYPES:
        kind = f"{code} ({_OTHER_TYPES.get(code[0], 'unknown')})" if code else "record"
        raise UnreadableError(f"elements of type {kind} cannot be checked; only booleans and real numbers can")
    shape = tuple(map(int, re.findall(rb"-?\d+", dimensions[1])))
    if len(shape) > MAX_DIMENSIONS:
        raise UnreadableError(f"it has {len(shape)} dimensions; the limit is {MAX_DIMENSIONS}")
    if min(shape, default=0) < -1 or math.prod(filter(None, map(abs, shape))) >= 2**60:
        raise UnreadableError(f"its shape {shape} is impossible")
    return _Header(raw, _TYPES[code], descr[1] == b">", order[1] == b"True", shape)


def _without_padding(path: str, header: _Header, file_size: int, layout: str) -> Elements:
    """With `trans_flag: false`, MindSpore writes the device's bytes, padding and all, under the host's shape."""
    dtype, shape, payload = header.dtype, header.shape, file_size - len(header.raw)
    unpadded = byte_size(dtype, math.prod(shape))
    block = 32 if byte_size(dtype, 1) == 1 else 16
    device_shaped = len(shape) == _BLOCKED_DIMENSIONS.get(layout) and shape[-1] == block
    if payload <= unpadded and not device_shaped:
        return _interpret(path, header, file_size)
    if found := ascend_layouts.arrange_named(layout, shape, block):
        expected, (_, axes) = byte_size(dtype, found[0]), found[1]
        if payload < expected:
            raise IncompleteError(f"cut short: it holds {payload:,} of {expected:,} bytes of data")
        if payload == expected:
            return replace(_interpret(path, header, len(header.raw) + unpadded), axes=axes)
    raise UnreadableError(
        f"cannot tell padding from data in device layout {layout} with shape {list(shape)}; dump with trans_flag true"
    )


def _interpret(path: str, header: _Header, file_size: int) -> Elements:
    """The elements of a file with this header and size."""
    dtype, shape, payload = header.dtype, header.shape, file_size - len(header.raw)
    length_unknown = -1 in shape
    if length_unknown:  # MindSpore 2.0, for operators such as MaskedSelect
        row = byte_size(dtype, abs(math.prod(shape)))
        shape = tuple(-(-payload // max(row, 1)) if length == -1 else length for length in shape)
        if header.shape.count(-1) > 1:
            shape = (-(-payload // byte_size(dtype, 1)),)
    expected = byte_size(dtype, math.prod(shape))
    if dtype == "float16" and expected < payload <= 2 * expected:  # an operator that the CPU ran in float32
        dtype, expected = "float32", 2 * expected
    if payload < expected:
        raise IncompleteError(f"cut short: it holds {payload:,} of {expected:,} bytes of data")
    if payload > expected:
        raise UnreadableError(f"it holds {payload:,} bytes of data, but its type and shape make {expected:,}")
    transposed = header.fortran_order and len(shape) > 1
    return Elements(
        path=path,
        offset=len(header.raw),
        dtype=dtype,
        declared=header.dtype,
        shape=shape,
        axes=strided(shape, row_major(shape[::-1])[::-1]) if transposed else None,
        big_endian=header.big_endian,
        length_unknown=length_unknown,
    )
