"""Measures tensor files."""

import os

import numpy as np

from dumpwatch import table
from dumpwatch.dumps import files, npy, tensors
from dumpwatch.dumps.jobs import Answer, Change, Job, Measured
from dumpwatch.errors import IncompleteError, UnreadableError
from dumpwatch.model import Layout
from dumpwatch.stats.arrays import read_array
from dumpwatch.stats.dtypes import byte_size


def warm_up() -> None:
    """Load the commonest kernels."""


def measure(job: Job, workers: int = 1) -> Measured:
    rows = table.join([job.rows])
    layouts = table.Interned([Layout("unknown", ())])
    rows["layout"] = 0
    problems, answers = {}, {}
    for i, path in enumerate(job.files):
        row = rows[i]
        try:
            e = tensors.locate(path, int(row["part"]))
            if path.endswith(".npy") and npy.may_grow(e) and not job.finished[i] and not npy.sealed(os.stat(path)):
                raise IncompleteError("it may still be being written")
            x = read_array(e).ravel().astype(np.float64)
        except (OSError, UnreadableError) as error:
            problems[i] = files.problem(error)
            continue
        f = x[np.isfinite(x)]
        counts = [np.count_nonzero(m) for m in (np.isnan(x), x == np.inf, x == -np.inf, f == 0, f < 0, f > 0)]
        moments = [np.nan] * 6
        with np.errstate(all="ignore"):
            if len(f):
                unit = 2.0 ** (int(np.frexp(np.abs(f).max())[1]) - 1)
                g = f / unit
                sd = g.std(ddof=1) if len(f) > 1 else 0
                moments = [f.min(), f.max(), *(v * unit for v in (g.mean(), abs(g).mean(), sd, (g * g).sum() ** 0.5))]
            for name, value in zip(table.STATISTICS, [len(x), *counts, *moments], strict=True):
                row[name] = value
            row["flags"] |= bool(counts[0]) + 2 * bool(counts[1]) + 4 * bool(counts[2]) + 256 * e.length_unknown
            row["size"] = byte_size(e.dtype, len(x))
            row["layout"] = layouts.id(Layout(e.declared, e.shape))
            if ask := job.asks.get(i):
                change = None
                if ask.previous:
                    try:
                        p = read_array(tensors.locate(*ask.previous)).ravel().astype(np.float64)
                    except (OSError, UnreadableError):
                        p = x[:0]
                    if not len(p):
                        change = "unreadable"
                    elif len(p) != len(x):
                        change = "other_size"
                    elif not np.isfinite(p).all():
                        change = "not_finite"
                    else:
                        close = tuple(bool((abs(x - p) <= a + r * abs(p)).all()) for r, a in ask.tolerances)
                        change = Change(float(abs(x - p).mean()), float(abs(p).mean()), close)
                answers[i] = Answer(tuple(int(((x >= a) & (x <= b)).sum()) for a, b in ask.ranges), change)
    return Measured(rows, layouts.values, problems, answers)
