"""Ranges, and change against the previous value."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from dumpwatch.stats.records import BLOCK
from dumpwatch.stats.reduction import SEGMENT
from dumpwatch.tensorfiles.jobs import Answer, Ask, Change
from tests.support.measuring import assert_agrees, run, saved

TOLERANCES = ((1e-5, 1e-8), (0.0, 0.0), (0.5, 1.0), (2.0, -1.0))


def answer(folder, x, p=None, ranges=(), workers=1):
    previous = None if p is None else (str(saved(folder, p, "p.npy")), 0)
    measured = run(saved(folder, x), asks={0: Ask(ranges, previous, TOLERANCES)}, workers=workers)
    assert not measured.problems
    return measured.answers[0], measured.rows[0]


def assert_change(change, x, p):
    x, p = x.astype(np.float64).ravel(), p.astype(np.float64).ravel()
    assert change.abs_mean_difference == pytest.approx(abs(x - p).mean(), rel=1e-12, abs=0)
    assert change.abs_mean_previous == pytest.approx(abs(p).mean(), rel=1e-12, abs=0)
    assert change.close == tuple((abs(x - p) <= atol + rtol * abs(p)).all() for rtol, atol in TOLERANCES)


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8"])
@given(data=st.data())
def test_ranges_count_as_numpy_does(tmp_path, dtype, data):
    x = data.draw(arrays.arrays(dtype, st.integers(0, 40)))
    bound = st.sampled_from([0.0, -np.inf, np.inf, *x.tolist()]) | st.floats(-9, 9)
    ranges = tuple(data.draw(st.lists(st.tuples(bound, bound), max_size=3)))
    found, row = answer(tmp_path, x, ranges=ranges)
    assert found == Answer(tuple(sum(low <= v <= high for v in x.tolist()) for low, high in ranges))
    assert_agrees(row, x)


def test_limits_are_not_rounded_to_the_tensors_type(tmp_path):
    assert answer(tmp_path, np.float32([0.1]), ranges=((0, 0.1),))[0].in_range == (0,)


@pytest.mark.parametrize("dtypes", [("f4", "f4"), ("f2", "f8"), ("f4", ">f4"), (">f4", ">f4")])
@given(data=st.data())
def test_change_is_what_numpy_finds(tmp_path, dtypes, data):
    p = data.draw(arrays.arrays("f4", st.integers(1, 40), elements=st.floats(-99, 99, width=32)))
    x = (p * data.draw(st.sampled_from([1, 1 + 5e-6, 1.001, -3]))).astype(dtypes[0])
    found, row = answer(tmp_path, x, p.astype(dtypes[1]))
    assert_change(found.change, x, p)
    assert_agrees(row, x)


@pytest.mark.parametrize("orders", ["CC", "FF", "CF", "FC"])
def test_large_tensors_are_compared_in_logical_order(tmp_path, orders):
    p = np.random.default_rng(0).standard_normal((SEGMENT // 1000 + 100, 1000), np.float32)
    x = p.copy()
    x[-1, 3] += 0.25
    found, row = answer(tmp_path, np.array(x, order=orders[0]), np.array(p, order=orders[1]), ((0, 1),), workers=2)
    assert_change(found.change, x, p)
    assert (found.in_range, row["count"]) == ((((x >= 0) & (x <= 1)).sum(),), x.size)


def test_shapes_may_differ_where_sizes_agree(tmp_path):
    x = np.arange(6, dtype=np.float32)
    assert answer(tmp_path, x, np.asfortranarray(x.reshape(2, 3)))[0].change.abs_mean_difference == 0


def test_change_near_the_limit_of_float64(tmp_path):
    x, p = np.array([1.5e308, 1.5e308, 0, 0]), np.array([-1.5e308, 1.5e308, 0, 0])
    assert answer(tmp_path, x, p)[0].change == Change(0.75e308, 0.75e308, (False, False, False, False))


@pytest.mark.parametrize(
    ("p", "verdict"),
    [
        (np.ones(3, np.float32), "other_size"),
        (np.ones(0, np.float32), "unreadable"),
        (np.ones(BLOCK + 1, np.complex64), "unreadable"),
        (np.float32(np.r_[np.ones(BLOCK), np.nan]), "not_finite"),
        (np.float32(np.r_[-np.inf, np.ones(BLOCK)]), "not_finite"),
    ],
)
def test_a_bad_previous_value_spoils_only_the_comparison(tmp_path, p, verdict):
    found, row = answer(tmp_path, np.ones(BLOCK + 1, np.float32), p, ((1, 1),))
    assert (found, row["mean"]) == (Answer((BLOCK + 1,), verdict), 1)


def test_a_missing_previous_value_is_unreadable(tmp_path):
    measured = run(saved(tmp_path, np.float32([1])), asks={0: Ask(previous=(str(tmp_path / "absent.npy"), 0))})
    assert (measured.problems, measured.answers) == ({}, {0: Answer((), "unreadable")})
