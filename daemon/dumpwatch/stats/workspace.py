"""The memory that one thread needs to measure files, kept from one job to the next."""

import contextlib
import ctypes
import mmap
from collections.abc import Iterator

import numpy as np

from dumpwatch.model import Layout
from dumpwatch.stats import compiled
from dumpwatch.stats.dtypes import COMPILED, byte_size
from dumpwatch.stats.elements import Elements
from dumpwatch.stats.records import BLOCK, MAX_HEADER_BYTES, MAX_PROBES, PAGE, SLOTS, Known, Scan, Summary

PIECE_ELEMENTS = 4 * BLOCK
"""The most that a buffer holds, of any type."""
_BUFFER_BYTES = PIECE_ELEMENTS * 8 + 2 * PAGE
_MAX_KNOWN = SLOTS * 3 // 4


def sweep_kernel(dtype: str) -> compiled.Kernel:
    return compiled.kernel("sweeps", "summarize", dtype)


def is_plain(elements: Elements) -> bool:
    """Whether the kernels can take the stored bytes as they are."""
    return elements.dtype in COMPILED and not elements.big_endian


class Workspace:
    def __init__(self) -> None:
        # Anonymous maps are page-aligned, and take memory only where they are used.
        self.buffer, self.previous_buffer = (np.frombuffer(_pages(_BUFFER_BYTES), np.uint8) for _ in range(2))
        self._summary, self._block = Summary(), Summary()
        self._blank = Scan(
            summary=ctypes.addressof(self._summary),
            block=ctypes.addressof(self._block),
            buffer=self.buffer.ctypes.data,
            previous_buffer=self.previous_buffer.ctypes.data,
            descriptor=-1,
            previous_descriptor=-1,
        )
        self.forget()

    def scan(self) -> Scan:
        """A new Scan that uses this memory."""
        return Scan.from_buffer_copy(self._blank)

    def forget(self) -> None:
        self.known = (Known * SLOTS).from_buffer(_pages(SLOTS * ctypes.sizeof(Known)))
        self.layouts: list[Layout] = []
        """What the `layout` of a known header indexes."""

    def learn(self, header: bytes, elements: Elements, flags: int, may_grow: bool) -> bool:
        """Remember that a file of this header and size holds these elements, if there is room."""
        if len(header) > MAX_HEADER_BYTES or len(self.layouts) >= _MAX_KNOWN:
            return False
        width = byte_size(elements.dtype, 1)
        file_size = len(header) + elements.count * width
        for probe in range(MAX_PROBES):
            known = self.known[(file_size + probe) % SLOTS]
            if not known.file_size:
                known.sweep = sweep_kernel(elements.dtype).address
                ctypes.memmove(known.header, header, len(header))
                known.offset, known.count, known.width = len(header), elements.count, width
                known.layout, known.flags, known.may_grow = len(self.layouts), flags, may_grow
                self.layouts.append(Layout(elements.declared, elements.shape))
                known.file_size = file_size
                return True
        return False


def _pages(size: int) -> mmap.mmap:
    return mmap.mmap(-1, size, mmap.MAP_PRIVATE)


_idle: list[Workspace] = []


@contextlib.contextmanager
def workspace() -> Iterator[Workspace]:
    """A workspace for this thread alone. There is always one, so a thread that hangs holds up no other."""
    try:
        space = _idle.pop()
    except IndexError:
        space = Workspace()
    if len(space.layouts) >= _MAX_KNOWN:
        space.forget()
    try:
        yield space
    finally:
        _idle.append(space)
