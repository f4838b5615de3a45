"""The statistics are right for every type and for hard values."""

import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from dumpwatch import table
from dumpwatch.stats.records import BLOCK
from dumpwatch.stats.reduction import SEGMENT
from dumpwatch.tensorfiles.jobs import Ask
from tests.support.measuring import DTYPES, INTEGERS, assert_agrees, raw_npy, row_of, run, saved

MAX = sys.float_info.max
NAN, INF = np.nan, np.inf


def normal(count):
    return np.random.default_rng(count).standard_normal(count)


def repeated(values, count):
    """Many elements with few distinct values, which keeps the exact model quick."""
    return np.random.default_rng(1).choice(values, count)


@pytest.mark.parametrize("dtype", DTYPES)
@settings(max_examples=30)
@given(data=st.data())
def test_any_values_agree_with_exact_arithmetic(tmp_path, dtype, data):
    values = data.draw(arrays.arrays(dtype, st.integers(0, 70)))
    assert_agrees(row_of(tmp_path, values), values)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@settings(max_examples=15)
@given(data=st.data())
def test_blocks_of_unlike_values_merge(tmp_path, dtype, data):
    parts = data.draw(st.lists(arrays.arrays(dtype, st.integers(1, 3)), min_size=2, max_size=3))
    values = np.concatenate([np.resize(part, BLOCK) for part in parts])[: -data.draw(st.integers(1, BLOCK - 1))]
    assert_agrees(row_of(tmp_path, values), values)


HARD = {
    "large mean": 1e9 + repeated(normal(500), 3 * BLOCK + 5) * 1e-6,
    "large mean, float32": np.float32(1e6 + repeated(normal(500), 2 * BLOCK + 5) / 8),
    "large mean with a zero": np.r_[0, 1e9 + repeated(normal(500), BLOCK)],
    "large mean with NaN": np.r_[NAN, -1e9 + normal(500) * 1e-6, INF],
    "one in the last place": np.r_[np.full(2 * BLOCK, 0.1), np.nextafter(0.1, 1)],
    "one in the last place, float16": np.float16(np.r_[np.full(BLOCK - 1, 2047), 2046]),
    "one tiny, float16": np.float16(np.r_[6e-8, np.full(BLOCK - 1, 65504)]),
    "a step between blocks": np.repeat([1e15, 1e15 + 0.125], BLOCK),
    "near the limit": np.array([1.7e308, -1.7e308, 1.7e308]),
    "at the limit": np.r_[np.full(BLOCK, MAX), np.nextafter(MAX, 0)],
    "huge after tiny": np.repeat([1e-300, 0, 1, -1e300], BLOCK),
    "tiny after zeros": np.r_[np.zeros(BLOCK), 1e-300, 3e-300],
    "subnormal": np.array([5e-324, -1e-320, 2e-310]),
    "subnormal, float32": np.float32([1e-45, -1e-40, 0]),
    "float32 limits": np.float32([3.4e38, 3.4e38, -1e-45]),
    "negative zero": np.float32([-0.0, -0.0, 0.0]),
    "negative zero among positives": np.float32([-0.0, 2, 3]),
    "all negative": np.float32([-2, -3, -INF]),
    "all NaN": np.full(BLOCK + 3, NAN, np.float32),
    "NaN with its sign set": -np.float32([NAN, 1]),
    "NaN in a late block": np.float32(np.r_[np.ones(2 * BLOCK), NAN, -INF, INF, 5]),
    "integers beyond 2**53": np.int64([2**62 + 1, 2**62 + 2048, 2**62 + 4096]),
    "scalar": np.float32(7),
    "empty": np.zeros((0, 3), np.float32),
}


@pytest.mark.parametrize("name", HARD)
def test_hard_values(tmp_path, name):
    assert_agrees(row_of(tmp_path, HARD[name]), HARD[name])


@pytest.mark.parametrize("dtype", INTEGERS)
def test_blocks_of_extreme_integers_do_not_overflow(tmp_path, dtype):
    values = np.repeat(np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype), BLOCK + 1)
    assert_agrees(row_of(tmp_path, values), values)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_small_element_survives_between_two_that_cancel(tmp_path, dtype):
    values = np.array([1e20, -1e20, 3e-9], dtype)
    assert row_of(tmp_path, values)["mean"] == float(values[2]) / 3


def test_a_constant_has_itself_as_mean_and_no_deviation(tmp_path):
    row = row_of(tmp_path, np.full(3 * BLOCK + 1, -0.1))
    assert (row["mean"], row["abs_mean"], row["sd"]) == (-0.1, 0.1, 0)


def test_every_float16(tmp_path):
    values = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    assert_agrees(row_of(tmp_path, values), values)


def test_every_bfloat16(tmp_path):
    bits = np.arange(1 << 16, dtype=np.uint16)
    (tmp_path / "x.npy").write_bytes(raw_npy("<E2", bits.shape, bits))
    measured = run(tmp_path / "x.npy")
    assert_agrees(measured.rows[0], (bits.astype(np.uint32) << 16).view(np.float32), bits=16)
    assert measured.layouts[measured.rows["layout"][0]].dtype == "bfloat16"


@pytest.mark.parametrize("mean", [0, 0.9, 1.1, 300])
@pytest.mark.parametrize("scale", [1e-38, 1e-20, 1e-14, 1, 1e12, 1e19, 1e35])
def test_large_bfloat16_tensors_at_any_scale(tmp_path, mean, scale):
    bits = np.float32((mean + repeated(normal(200), BLOCK + 5000)) * scale).view(np.uint32) >> 16
    (tmp_path / "x.npy").write_bytes(raw_npy("<E2", bits.shape, bits.astype(np.uint16)))
    assert_agrees(run(tmp_path / "x.npy").rows[0], (bits << 16).view(np.float32), bits=16)


def test_any_byte_but_zero_is_true(tmp_path):
    assert_agrees(row_of(tmp_path, np.uint8([0, 1, 2, 255]).view(bool)), [0, 1, 1, 1])


def test_many_bfloat16_ones_have_mean_one(tmp_path):
    """Summed in their own type, they stop at 256, and the mean is 0.334."""
    (tmp_path / "x.npy").write_bytes(raw_npy("<E2", [768], b"\x80\x3f" * 768))
    row = run(tmp_path / "x.npy").rows[0]
    assert (row["mean"], row["sd"]) == (1, 0)


def test_large_float16_values_have_a_finite_mean(tmp_path):
    row = row_of(tmp_path, np.float16([40_000] * 3))
    assert (row["mean"], row["flags"]) == (40_000, 0)


def test_more_than_two_billion_elements(tmp_path):
    count, path = 2**31 + 8, tmp_path / "x.npy"
    with path.open("wb") as file:
        file.write(raw_npy("|i1", [count], b"\xfd"))
        file.seek(128 + count - 1)
        file.write(b"\x04")
    row = run(path, workers=2).rows[0]
    path.unlink()
    assert [row[name] for name in ("count", "zero", "min", "max", "l2", "size")] == [count, count - 2, -3, 4, 5, count]
    assert row["mean"] == 1 / count


def test_the_same_values_give_the_same_bits_however_they_are_read(tmp_path):
    """Detectors compare the statistics of replicas for equality."""
    paths = []
    for count in (1000, 3 * BLOCK + 7, 2 * SEGMENT + 7):
        values = np.random.default_rng(0).standard_normal(count, np.float32)
        paths.append(saved(tmp_path, values, f"{count}.npy"))
    paths *= 3
    asks = {index: Ask(((0, 1),), (str(path), 0)) for index, path in enumerate(paths)}
    results = [run(*paths), run(*paths, workers=2), run(*paths, workers=5), run(*paths, asks=asks, workers=3)]
    assert len({result.rows.tobytes() for result in results}) == 1
    row = results[0].rows[2]
    assert (row["count"], row["max"]) == (len(values), values.max())
    assert row["sd"] == pytest.approx(values.std(ddof=1, dtype=np.float64), rel=1e-12)
    assert not np.isnan(results[0].rows[list(table.STATISTICS)].tolist()).any()
