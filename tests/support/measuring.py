"""Shortcuts for the tests of measuring, and an exact model of the statistics."""

import math
import sys
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest

from dumpwatch import table
from dumpwatch.tensorfiles.jobs import Job
from dumpwatch.tensorfiles.measure import measure

INTEGERS = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
DTYPES = ["bool", *INTEGERS, "float16", "float32", "float64"]


def run(*paths, asks=None, finished=True, workers=1):
    job = Job(list(map(str, paths)), table.blank(len(paths)), np.full(len(paths), finished), asks or {})
    return measure(job, workers)


def saved(folder, values, name="x.npy"):
    np.save(folder / name, values)
    return folder / name


def raw_npy(descr, shape, payload):
    """A file with a header as MindSpore spells it."""
    text = f"{{'descr': '{descr}', 'fortran_order': False, 'shape': ({''.join(f'{n},' for n in shape)})}}"
    return b"\x93NUMPY\x01\x00\x76\x00" + text.ljust(117).encode() + b"\n" + bytes(payload)


def row_of(folder, values):
    measured = run(saved(folder, values))
    assert not measured.problems
    return measured.rows[0]


def _root(value):
    return float((Decimal(value.numerator) / Decimal(value.denominator)).sqrt())


def model(values):
    """Every statistic, in rational arithmetic."""
    with np.errstate(invalid="ignore"):
        x = np.asarray(values).astype(np.float64).ravel()
    finite = x[np.isfinite(x)]
    masks = (np.isnan(x), x == np.inf, x == -np.inf, finite == 0, finite < 0, finite > 0)
    result = dict(zip(table.COUNTS, [x.size, *map(np.count_nonzero, masks)], strict=True))
    n = finite.size
    if not n:
        return result | dict.fromkeys(table.MOMENTS, math.nan)
    # Every float64 is a whole multiple of 2**-1074.
    unit = Fraction(1, 2**1074)
    distinct, repeats = np.unique(finite, return_counts=True)
    ratios = map(float.as_integer_ratio, distinct.tolist())
    pairs = [((top << 1074) // bottom, times) for (top, bottom), times in zip(ratios, repeats.tolist(), strict=True)]
    total, squares = sum(v * times for v, times in pairs), sum(v * v * times for v, times in pairs)
    return result | {
        "min": distinct[0],
        "max": distinct[-1],
        "mean": float(total * unit / n),
        "abs_mean": float(sum(abs(v) * times for v, times in pairs) * unit / n),
        "sd": _root(Fraction(squares * n - total * total, n * max(n - 1, 1)) * unit * unit),
        "l2": _root(squares * unit * unit),
    }


def assert_agrees(row, values, bits=None):
    """`bits` is the width of an element, where `values` has another type than the file."""
    expected = model(values)
    is_rough = np.size(values) > 4096 and (bits == 16 or np.asarray(values).dtype == np.float16)
    precision, cancelling = (1e-6, 1e-6) if is_rough else (1e-10, 1e-15)
    for name in (*table.COUNTS, "min", "max"):
        assert row[name] == pytest.approx(expected[name], rel=0, abs=0, nan_ok=True), name
    for name in ("mean", "abs_mean", "sd", "l2"):
        # Where elements cancel, a mean is good only to a fraction of their size.
        floor = expected["abs_mean"] * cancelling if name == "mean" and expected["abs_mean"] > 0 else 0
        ours, exact = (np.minimum(value, sys.float_info.max) for value in (row[name], expected[name]))
        assert ours == pytest.approx(exact, rel=precision, abs=floor + 5e-324, nan_ok=True), name
    signs = {"nan": table.NAN, "pos_inf": table.POS_INF, "neg_inf": table.NEG_INF}
    assert row["flags"] & table.NON_FINITE == sum(bit for name, bit in signs.items() if expected[name])
