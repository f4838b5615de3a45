"""The bare elements that msprobe leaves in place of a `.npy` file for a type that NumPy lacks."""

import os
import re

from dumpwatch.errors import IncompleteError, UnreadableError
from dumpwatch.files import open_regular
from dumpwatch.stats.dtypes import byte_size
from dumpwatch.stats.elements import Elements

_DTYPES = {"BF16": "bfloat16", "INT4": "int4"}
SUFFIXES = tuple(f".{name}" for name in _DTYPES)

_UNPADDED = re.compile(r"ND|DefaultFormat|NCL|NCHW|NHWC|HWCN|NCDHW|NDHWC")


def locate(path: str) -> Elements:
    """As one dimension, since nothing gives the shape. Raises IncompleteError, UnreadableError or OSError."""
    *_, layout, suffix = ("", *os.path.basename(path).split("."))
    with open_regular(path) as file:
        size = os.fstat(file.fileno()).st_size
    if not _UNPADDED.fullmatch(layout):
        raise UnreadableError(f"it has no shape, so padding cannot be told from data in {layout}; dump statistics too")
    dtype = _DTYPES[suffix]
    count = 2 * size // byte_size(dtype, 2)
    if not size or byte_size(dtype, count) != size:
        raise IncompleteError("cut short within an element" if size else "the file is empty")
    return Elements(path=path, offset=0, dtype=dtype, declared=dtype, shape=(count,))
