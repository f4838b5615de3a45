"""Skimming a log's steps changes nothing but the time that they take."""

import math
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from dumpwatch import config
from dumpwatch.incidents.rank_memory import RankMemory
from dumpwatch.runs import finished, history
from dumpwatch.sources import known
from dumpwatch.store import curves
from tests.support.live import Live
from tests.support.streamed import FILE, Tape

WATCHPOINTS = [
    {"name": "high", "condition": "too_large", "max_gt": 1.5, "nodes": ["error"]},
    {"name": "late", "condition": "too_large", "max_gt": 0, "iterations": "200-260"},
]


@pytest.fixture
def source(monkeypatch):
    source = Tape()
    monkeypatch.setattr(known, "SOURCES", (source, *known.SOURCES))
    return source


def write(root, values, start=0):
    folder = root / "reel-a/rank0"
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / FILE, "a") as file:
        file.writelines(f"{at} {10**15 + at} {value}\n" for at, value in enumerate(values, start))


def outcome(root):
    with finished.check(str(root), config.parse({"watchpoint": WATCHPOINTS}, root)) as report:
        status, reader = report.status, report.view.reader
        (series,) = history.query(reader, "error").series
        return len(reader.steps()), {
            "totals": (status.checked, status.watchpoints, status.last_good_iteration),
            "incidents": [(i.kind, i.state, i.iteration, i.last_iteration, i.hits) for i in status.incidents],
            "hits": [(hit.watchpoint, hit.iteration, hit.node) for hit in sorted(reader.hits(), key=repr_of)],
            "history": (series.iteration, series.mean, series.nan, series.pos_inf, series.l2),
            "curve": reader.curves(0)[0].tobytes(),
        }


def repr_of(hit):
    return hit.watchpoint, hit.iteration, hit.node


@settings(max_examples=10, phases=[Phase.generate])
@given(st.lists(st.tuples(st.sampled_from([1.0, 1.0, 1.6, math.nan, math.inf]), st.integers(1, 90)), max_size=7))
def test_the_verdict_the_history_and_the_curves_are_the_same(source, stretches):
    values = [1.0] * 300 + [value for value, length in stretches for _ in range(length)]
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder), values)
        source.skimmable = False
        all_steps, slow = outcome(Path(folder))
        source.skimmable = True
        shown, fast = outcome(Path(folder))
    assert shown < all_steps == len(values)
    assert fast == slow


def test_the_curves_outlive_the_history_and_the_daemon(source, tmp_path):
    values = np.random.default_rng(0).uniform(1, 1.1, 3000)
    values[1234] = math.nan
    live = Live(tmp_path / "run", tmp_path / "state", {"history": {"max_bytes": "100 kB"}})
    for start in range(0, len(values), 300):
        write(tmp_path / "run", values[start : start + 300], start)
        live.poll()
        live.restart()
    live.settle()
    (points,) = live.reader.curves(0).values()
    assert len(history.query(live.reader, "error").series[0].iteration) < len(values)
    np.testing.assert_array_equal(points["loss"], values)
    assert (points["iteration"].tolist(), np.flatnonzero(points["nan"]).tolist()) == (list(range(3000)), [1234])
    live.close()


def test_past_their_limit_the_curves_keep_their_extremes(source, tmp_path, monkeypatch):
    monkeypatch.setattr(curves, "MAX_POINTS", 2000)
    values = np.random.default_rng(0).uniform(1, 1.1, 8000)
    values[[77, 900, 1500]] = 1.9, 0.2, math.nan
    live = Live(tmp_path / "run", tmp_path / "state")
    for start in range(0, len(values), 200):
        write(tmp_path / "run", values[start : start + 200], start)
        live.poll()
    (points,) = live.reader.curves(0).values()
    assert len(points) < 2500
    assert {77, 900, 1500, 7999} <= set(points["iteration"].tolist())
    np.testing.assert_array_equal(points["loss"], values[points["iteration"]])
    live.close()


def test_a_dump_has_curves_too(samples):
    root = samples("mindspore") / "diverge_ms210"
    with finished.check(str(root), config.parse({}, root)) as report:
        (points,) = report.view.reader.curves(0).values()
        (fault,) = (each for each in report.status.incidents if each.is_alert)
    sound = points[points["iteration"] < fault.iteration]
    assert len(sound) and all(np.isfinite(sound[name]).all() for name in ("loss", "gradient_norm", "rate"))
    assert np.isnan(points["scale"]).all() and not np.isfinite(points["loss"][-1])


@given(st.lists(st.tuples(st.integers(1, 4), st.integers(1, 6)), min_size=1, max_size=4), st.integers(0, 100))
def test_the_last_good_iteration_may_be_a_skimmed_one(strides, onset):
    iterations = np.cumsum([stride for stride, times in strides for _ in range(times)])
    memory = RankMemory()
    memory.note_checked(0)
    memory.note_all_checked(iterations.repeat(2))
    assert memory.checked_before(onset + 1) == max([0, *iterations[iterations <= onset]])
