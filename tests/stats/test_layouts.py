"""Strided, padded and packed elements, as `.pt` and Ascend files hold them."""

import math
import os
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dumpwatch import table
from dumpwatch.errors import IncompleteError, UnreadableError
from dumpwatch.stats import arrays
from dumpwatch.stats.elements import Elements, strided
from dumpwatch.stats.reduction import Reduction
from dumpwatch.stats.workspace import workspace
from tests.support.measuring import assert_agrees


def stored(folder, data, dtype, shape, axes=None, name="data"):
    (folder / name).write_bytes(b"odd" + bytes(data))
    return Elements(path=str(folder / name), offset=3, dtype=dtype, declared=dtype, shape=shape, axes=axes)


def reduce(elements, previous=None, before_reading=lambda: None):
    reduction, rows = Reduction(elements, (), previous, [(0, 0)]), table.blank(1)
    with open(elements.path) as file, open((previous or elements).path) as other, workspace() as space:
        before_reading()
        for segment in range(reduction.segments):
            reduction.run(segment, space, file.fileno(), other.fileno())
    reduction.write(rows.ctypes.data)
    return rows[0], reduction


def positions(shape, axes):
    """Where each element is stored, worked out index by index."""
    result = np.zeros((), int)
    for length, axis in zip(shape, axes, strict=True):
        digits = np.unravel_index(np.arange(length), [block for block, _ in axis])
        result = np.add.outer(result, sum(digit * stride for digit, (_, stride) in zip(digits, axis, strict=True)))
    return result


@st.composite
def layouts(draw):
    axis = st.lists(st.tuples(st.integers(1, 4), st.integers(0, 30)), min_size=1, max_size=3).map(tuple)
    axes = tuple(draw(st.lists(axis, max_size=3)))
    return tuple(draw(st.integers(1, min(9, math.prod(block for block, _ in axis)))) for axis in axes), axes


@settings(max_examples=150)
@given(layouts(), st.sampled_from([3, 40, 1 << 18]), st.sampled_from(["float32", "int4"]))
def test_any_layout_gives_its_elements_and_no_padding(tmp_path, monkeypatch, layout, limit, dtype):
    monkeypatch.setattr(arrays, "TILE_ELEMENTS", limit)
    monkeypatch.setattr(arrays, "SLAB_BYTES", limit * 8)
    where = positions(*layout)
    data = np.random.default_rng(0).integers(-8, 8, (where.max() + 2) // 2 * 2)
    content = np.uint8(data[::2] & 15 | data[1::2] << 4 & 0xF0) if dtype == "int4" else np.float32(data)
    elements = stored(tmp_path, content, dtype, *layout)
    assert arrays.read_array(elements).tolist() == data[where].tolist()
    plain = stored(tmp_path, np.float32(data[where]).ravel(), "float32", (where.size,), name="plain")
    for previous in (plain, elements):
        row, reduction = reduce(elements, previous)
        assert_agrees(row, data[where])
        assert reduction.close() == (True,)


def test_a_large_strided_tensor_takes_little_memory(tmp_path):
    shape = (4000, 3000)
    elements = stored(tmp_path, np.float32([7]), "float32", shape, strided(shape, (2, 8000)))
    os.truncate(elements.path, 3 + 4 * 24_000_000)
    reduce(stored(tmp_path, np.float32([7]), "float32", (), name="to load the kernels"))
    tracemalloc.start()
    row, _ = reduce(elements)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (row["zero"], row["max"]) == (12_000_000 - 1, 7)
    assert peak < 8_000_000


@pytest.mark.parametrize("axes", [None, strided([500_000], [2])])
def test_a_previous_value_that_is_cut_while_being_read_is_noticed(tmp_path, axes):
    x, p = (stored(tmp_path, np.ones(10**6, np.float32), "float32", (500_000,), axes, name) for name in "xp")
    row, reduction = reduce(x, p, before_reading=lambda: os.truncate(p.path, 1_500_000))
    assert (reduction.previous_failed, row["positive"]) == (True, 500_000)


@pytest.mark.parametrize(
    ("shape", "axes", "error"),
    [
        ((10**12,), None, IncompleteError),
        ((2,), strided([2], [4]), IncompleteError),
        ((10**12,), strided([10**12], [0]), UnreadableError),
        ((2,), strided([2], [-1]), UnreadableError),
        ((3,), strided([2], [1]), UnreadableError),
    ],
)
def test_more_than_the_file_holds_is_refused(tmp_path, shape, axes, error):
    with pytest.raises(error):
        arrays.read_array(stored(tmp_path, bytes(16), "float32", shape, axes))


@pytest.mark.parametrize(
    ("dtype", "one", "largest", "least", "nan", "infinite"),
    [
        ("float8_e4m3fn", 0x38, 448, 2**-9, 2, 0),
        ("float8_e4m3fnuz", 0x40, 240, 2**-10, 1, 0),
        ("float8_e5m2", 0x3C, 57344, 2**-16, 6, 1),
        ("float8_e5m2fnuz", 0x40, 57344, 2**-17, 1, 0),
        ("float8_e8m0fnu", 0x7F, 2.0**127, 2**-127, 1, 0),
    ],
)
def test_every_8_bit_float(tmp_path, dtype, one, largest, least, nan, infinite):
    elements = stored(tmp_path, range(256), dtype, (256,))
    values, (row, _) = arrays.read_array(elements), reduce(elements)
    assert (values[one], values[values > 0].min()) == (1, least)
    assert (row["max"], row["nan"], row["pos_inf"], row["neg_inf"]) == (largest, nan, infinite, infinite)
    assert_agrees(row, values)
