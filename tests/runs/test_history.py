import csv
import io
import json
import math

import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from dumpwatch.cli import main
from dumpwatch.cli.history import BARS, WIDTH, spark
from dumpwatch.runs import history
from dumpwatch.table import ROW
from tests.support.kit import Dump
from tests.support.live import Live

CONV = "Default_net_conv1-Conv2d_Conv2D-op0"


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    dump = Dump(tmp_path_factory.mktemp("history") / "dump")
    for iteration in range(6):
        for rank in (0, 1):
            for node in (CONV, "Add-op1", "Add-op12", "x[0]-op3", "=cmd-op4"):
                dump.write(
                    iteration, node, [iteration, rank, np.nan if iteration == 5 else 0], rank=rank, op_type="Conv2D"
                )
            dump.write(iteration, "Add-op1", [7.0], io="input", slot=1, rank=rank)
    live = Live(dump.root, dump.root.with_name("state"))
    live.settle()
    return live


def ask(live, node, *filters, **options):
    return history.query(live.reader, node, *filters, **options)


def test_a_series_has_the_statistics_of_each_iteration(live):
    (series,) = ask(live, "Add-op1", 1, "output").series
    assert (series.rank, series.dtype, series.shape) == (1, "float32", (3,))
    assert (series.iteration, series.max) == (list(range(6)), [1, 1, 2, 3, 4, 5])
    assert (series.nan, series.non_finite) == ([0] * 5 + [1], [False] * 5 + [True])
    assert [each.iteration for each in ask(live, "Add-op1", slot=1, last=2).series] == [[4, 5], [4, 5]]


@pytest.mark.parametrize(
    ("name", "nodes"),
    [
        ("Add-op1", {"Add-op1"}),
        ("x[0]-op3", {"x[0]-op3"}),
        ("Default/net/conv1-Conv2d/Conv2D-op0", {CONV}),
        (" CONV1 ", {CONV}),
        ("Add-*", {"Add-op1", "Add-op12"}),
    ],
)
def test_a_node_is_found_as_people_spell_it(live, name, nodes):
    assert {each.tensor.node for each in ask(live, name).series} == nodes


@pytest.mark.parametrize(
    ("asked", "problem", "nearest"),
    [
        (("Add",), "Add is part of 2 names", ("Add-op1", "Add-op12")),
        (("cnov1-Conv2d",), "no node is named", (CONV,)),
        (("Add-op1", 7), "no value of Add-op1 on rank 7", ()),
        (("Add-op1", 1 << 70), "no value of", ()),
        (("Add-op1", None, "input", 0), "has only input 1, output 0", ()),
    ],
)
def test_no_answer_says_why(live, asked, problem, nearest):
    answer = ask(live, *asked)
    assert not answer.series and problem in answer.problem and answer.nearest[: len(nearest)] == nearest


@given(st.text("*?[]!-/\\.\0 A\udcff", max_size=12))
def test_any_text_gets_series_or_a_reason(live, name):
    answer = ask(live, name)
    assert bool(answer.series) != bool(answer.problem)


def test_an_answer_is_limited_and_counts_what_it_leaves_out(live, monkeypatch):
    monkeypatch.setattr(history, "MAX_POINTS", 24)
    answer = ask(live, "*")
    assert (len(answer.series), answer.omitted) == (4, 8)


def test_csv_has_every_value_and_no_formula(live):
    lines = list(csv.DictReader(io.StringIO(history.as_csv([ask(live, "=cmd-op4", 0)]))))
    assert [(line["node"], line["max"], line["non_finite"]) for line in lines[-2:]] == [
        ("'=cmd-op4", "4.0", "0"),
        ("'=cmd-op4", "5.0", "1"),
    ]


@given(st.lists(st.none() | st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=200))
def test_a_sparkline_takes_any_values(values):
    assert len(spark(values, [False] * len(values))) == min(len(values), WIDTH)


def test_a_sparkline_loses_no_spike_and_no_nan():
    values = [1 + math.sin(index) / 100 for index in range(10_000)]
    values[5000] = 1e30
    line = spark(values, [index == 9000 for index in range(10_000)])
    assert (line.index(BARS[-1]), line.index("!"), line.count(BARS[0])) == (30, 54, 58)


def test_a_daemons_state_can_be_read_while_it_runs_and_afterwards(tmp_path):
    live = Live(Dump(tmp_path / "dump").train(3).root, tmp_path / "state")
    live.settle()

    def run(*arguments):
        return CliRunner().invoke(main, ["history", "weight", "--state-dir", *map(str, arguments)]).output

    assert "3 values" in run(live.state)
    live.close()
    assert json.loads(run(live.state, "--json"))["runs"][0]["series"][0]["max"] == [3, 4, 5]
    assert [line.split()[:3] for line in run(live.state, "--last", 1).splitlines()[-2:]] == [
        ["iteration", "min", "max"],
        ["2", "1", "5"],
    ]
    assert "did you mean 'dump'" in run(live.state, "--run", "dumb")
    assert "holds no state" in run(tmp_path / "absent") and not (tmp_path / "absent").exists()


def test_thinning_bounds_the_history_and_keeps_what_is_recent_or_near_an_incident(tmp_path):
    dump, steps = Dump(tmp_path / "dump"), 300
    settings = {"history": {"max_bytes": steps * 3 * ROW.itemsize, "keep_last": 140, "keep_around_incident": 3}}
    live = Live(dump.root, tmp_path / "state", settings)
    for iteration in range(1500):
        dump.step(iteration, bad=iteration == 101)
        if iteration % 100 == 99:
            live.settle()
            kept = ask(live, "fc.weight").series[0].iteration
            assert len(kept) <= steps
        if iteration == 700:
            live.restart()
    assert {0, *range(98, 105), *range(1360, 1500)} <= set(kept)
    assert max(np.diff(kept)) <= 64
    assert live.database.query("SELECT sum(length(rows)) FROM history") == [(len(kept) * 3 * ROW.itemsize,)]
