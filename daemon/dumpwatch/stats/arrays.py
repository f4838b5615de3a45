"""Reads elements into NumPy arrays: whole, or in pieces of bounded size, whatever their strides and padding."""

import itertools
import math
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dumpwatch.errors import IncompleteError, UnreadableError
from dumpwatch.files import open_regular
from dumpwatch.stats.dtypes import byte_size, decode, storage
from dumpwatch.stats.elements import Axis, Elements, row_major

MAX_REPEATED_ELEMENTS = 2**33
"""A stride of 0 lets a tiny file stand for any number of elements."""
TILE_ELEMENTS = 1 << 18
SLAB_BYTES = 1 << 24
_SPARSE_STRIDE = 1 << 15
"""Skipping this many elements is worth a read of its own."""

CUT_WHILE_READ = "it was cut short while being read"


class _Run(NamedTuple):
    """One direction of a window."""

    stride: int
    length: int
    logical_stride: int


class _Window(NamedTuple):
    """A plainly strided part of a tensor, and where it belongs in the logical order. All in elements."""

    start: int
    logical_start: int
    runs: tuple[_Run, ...]

    @property
    def size(self) -> int:
        return math.prod(run.length for run in self.runs)

    @property
    def span(self) -> int:
        return 1 + sum((run.length - 1) * run.stride for run in self.runs)


def read_array(elements: Elements) -> NDArray[Any]:
    """The values in logical order and shape, in native byte order. bfloat16 and 8-bit floats become float32."""
    with open_regular(elements.path) as file:
        check(elements, os.fstat(file.fileno()).st_size)
        if is_row_major(elements):
            stored = read_span(file.fileno(), elements, 0, elements.count)
        else:
            stored = _read_box(file.fileno(), elements, [range(length) for length in elements.shape])
    return decode(stored, elements.dtype).reshape(elements.shape)


def read_bytes(elements: Elements) -> bytes:
    """`read_array` as bytes."""
    if not is_row_major(elements) or elements.big_endian or storage(elements.dtype).name != elements.dtype:
        return read_array(elements).tobytes()
    with open_regular(elements.path) as file:
        check(elements, os.fstat(file.fileno()).st_size)
        file.seek(elements.offset)
        data = file.read(size := byte_size(elements.dtype, elements.count))
    if len(data) < size:
        raise IncompleteError(CUT_WHILE_READ)
    return data


def check(elements: Elements, file_size: int) -> None:
    """Refuse elements that the file cannot hold, before anything is allocated for them."""
    span = count = elements.count
    if elements.axes is not None and count:
        for length, axis in zip(elements.shape, elements.axes, strict=True):
            if math.prod(block for block, _ in axis) < length or any(stride < 0 for _, stride in axis):
                raise UnreadableError(f"its strides do not fit its shape {elements.shape}")
        span = max(window.start + window.span for window in _windows(elements, list(map(range, elements.shape))))
        if count > max(span, MAX_REPEATED_ELEMENTS):
            raise UnreadableError(f"it repeats its data to {count:,} elements; the limit is {MAX_REPEATED_ELEMENTS:,}")
    needed = elements.offset + byte_size(elements.dtype, span)
    if count and file_size < needed:
        raise IncompleteError(f"cut short: it holds {file_size:,} of {needed:,} bytes")


def is_dense(elements: Elements) -> bool:
    """Whether the elements fill one stretch of the file, in whatever order, with no gap or repeat."""
    return elements.axes is None or _fills(elements, sorted(_pairs(elements.axes), key=lambda pair: -pair[1]))


def is_row_major(elements: Elements) -> bool:
    """Whether they fill it in logical order."""
    return elements.axes is None or _fills(elements, _pairs(elements.axes))


def _pairs(axes: Sequence[Axis]) -> list[tuple[int, int]]:
    return [pair for axis in axes for pair in axis if pair[0] > 1]


def _fills(elements: Elements, pairs: list[tuple[int, int]]) -> bool:
    lengths, strides = [length for length, _ in pairs], [stride for _, stride in pairs]
    return not elements.count or (strides == row_major(lengths) and math.prod(lengths) == elements.count)


def read_span(descriptor: int, elements: Elements, start: int, count: int) -> NDArray[Any]:
    """Consecutive stored elements, in native byte order."""
    if elements.dtype == "int4":
        packed = np.empty(byte_size("int4", start % 2 + count), np.int8)
        read_into(descriptor, packed.data, elements.offset + start // 2)
        return np.stack([packed << 4 >> 4, packed >> 4], axis=1).ravel()[start % 2 :][:count]
    stored = np.empty(count, storage(elements.dtype))
    read_into(descriptor, stored.view(np.uint8).data, elements.offset + start * stored.itemsize)
    return stored.view(stored.dtype.newbyteorder(">")).astype(stored.dtype) if elements.big_endian else stored


def read_into(descriptor: int, target: memoryview, offset: int) -> None:
    done = 0
    while done < len(target):
        got = os.preadv(descriptor, [target[done:]], offset + done)
        if not got:
            raise IncompleteError(CUT_WHILE_READ)
        done += got


def in_stored_order(descriptor: int, elements: Elements) -> Iterator[NDArray[Any]]:
    """Every element in flat pieces, in an order that depends on shape and axes alone."""
    if is_dense(elements):
        yield from _in_file_order(descriptor, elements)
        return
    for window in _windows(elements, list(map(range, elements.shape))):
        for tile in _tiles(window):
            yield _read_tile(descriptor, elements, tile).ravel()


def in_logical_order(descriptor: int, elements: Elements) -> Iterator[NDArray[Any]]:
    """Every element in flat pieces, in row-major order. A large transposed tensor takes several passes."""
    shape, limit = elements.shape, SLAB_BYTES // storage(elements.dtype).itemsize
    if is_row_major(elements):
        yield from _in_file_order(descriptor, elements)
        return
    cut, inner = next((axis, inner) for axis, inner in enumerate(row_major(shape)) if inner <= limit)
    for outer in np.ndindex(shape[:cut]):
        for start in range(0, shape[cut], limit // inner):
            part = range(start, min(start + limit // inner, shape[cut]))
            box = [*(range(index, index + 1) for index in outer), part, *map(range, shape[cut + 1 :])]
            yield _read_box(descriptor, elements, box)


def _in_file_order(descriptor: int, elements: Elements) -> Iterator[NDArray[Any]]:
    for start in range(0, elements.count, TILE_ELEMENTS):
        yield read_span(descriptor, elements, start, min(TILE_ELEMENTS, elements.count - start))


def _read_box(descriptor: int, elements: Elements, box: Sequence[range]) -> NDArray[Any]:
    """The elements whose indices lie in the ranges, flat and in row-major order."""
    result = np.empty(math.prod(map(len, box)), storage(elements.dtype))
    for window in _windows(elements, box):
        for tile in _tiles(window):
            strides = [run.logical_stride for run in tile.runs]
            _view(result[tile.logical_start :], tile, strides)[...] = _read_tile(descriptor, elements, tile)
    return result


def _read_tile(descriptor: int, elements: Elements, tile: _Window) -> NDArray[Any]:
    return _view(read_span(descriptor, elements, tile.start, tile.span), tile, [run.stride for run in tile.runs])


def _view(flat: NDArray[Any], tile: _Window, strides: list[int]) -> NDArray[Any]:
    # Unlike as_strided, this constructor checks the bounds.
    shape = [run.length for run in tile.runs]
    return np.ndarray(shape, flat.dtype, flat, strides=[stride * flat.itemsize for stride in strides])


def _windows(elements: Elements, box: Sequence[range]) -> Iterator[_Window]:
    """Windows that together cover the box and no padding. Their runs go from the widest stride to the narrowest."""
    assert elements.axes is not None
    steps = row_major([len(part) for part in box])
    for parts in itertools.product(*map(_cover, elements.axes, box, steps)):
        runs = sorted((run for part in parts for run in part.runs if run.length > 1), reverse=True)
        yield _Window(sum(part.start for part in parts), sum(part.logical_start for part in parts), tuple(runs))


def _cover(axis: Axis, wanted: range, step: int) -> Iterator[_Window]:
    """Windows over the wanted indices of one dimension: a partial block, whole blocks, and another partial one."""
    if not axis:
        yield _Window(0, 0, ())
        return
    stride, inner = axis[0][1], axis[1:]
    block = math.prod(length for length, _ in inner)
    index = wanted.start
    while index < wanted.stop:
        number, within = divmod(index, block)
        blocks = 1 if within else max(1, (wanted.stop - index) // block)
        part = range(within, min(block, within + wanted.stop - index))
        for start, logical_start, runs in _cover(inner, part, step):
            logical_start += (index - wanted.start) * step
            yield _Window(start + number * stride, logical_start, (_Run(stride, blocks, block * step), *runs))
        index += blocks * len(part)


def _tiles(window: _Window) -> Iterator[_Window]:
    """Cut a window along its widest strides into parts that are worth one read each and fit in memory."""
    if not window.runs:
        yield window
        return
    (stride, length, logical_stride), *inner = window.runs
    layer = _Window(0, 0, tuple(inner))
    layers = min(TILE_ELEMENTS // layer.size, (TILE_ELEMENTS - layer.span) // max(stride, 1) + 1)
    if layers < 1 or stride - layer.span >= _SPARSE_STRIDE:
        layers = 1
    for index in range(0, length, layers):
        start, logical_start = window.start + index * stride, window.logical_start + index * logical_stride
        if layers == 1:
            yield from _tiles(_Window(start, logical_start, layer.runs))
        else:
            yield _Window(start, logical_start, (_Run(stride, min(layers, length - index), logical_stride), *inner))
