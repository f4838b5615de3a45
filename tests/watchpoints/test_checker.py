import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dumpwatch import table
from dumpwatch.model import Hit
from tests.support.kit import Dump
from tests.support.watchpoint_cases import EVERY_CONDITION, tensors
from tests.support.watchpoint_model import Bench, model

UNDECIDED = {"the known statistics do not decide it": 1}


@pytest.fixture
def dump(tmp_path):
    return Dump(tmp_path)


def outcome(verdict):
    """Of a verdict on one row, in the model's terms."""
    assert verdict.evaluated + sum(verdict.not_evaluated.values()) == 1
    return bool(verdict.count) if verdict.evaluated else None


def test_a_hit_explains_itself(dump):
    bench = Bench({"condition": "too_large", "abs_mean_gt": 50, "max_gt": 5})
    values = {"low": [[1, 2]], "high": [[1, 7]], "higher": [[1, 9]]}
    verdict = bench.check({node: dump.write(4, node, value) for node, value in values.items()}, 4)["w"]
    assert (verdict.evaluated, verdict.count) == (3, 2)
    where = {"node": "high", "op_type": "A", "rank": 0, "graph": 0, "iteration": 4, "sequence": 2, "slot": 0}
    what = {"io": "output", "dtype": "float32", "shape": (1, 2), "statistic": "max_gt", "value": 7, "limit": 5}
    assert verdict.hits(slice(1)) == [Hit(watchpoint="w", **where, **what)]


def test_non_finite_values_are_hits_of_their_own_and_block_conditions_on_values(dump):
    bench = Bench({"condition": "too_large", "max_gt": 0})
    values = {"nan": [1, math.nan, math.inf], "inf": [1, math.inf, -math.inf], "empty": []}
    verdicts = bench.check({node: dump.write(0, node, value) for node, value in values.items()})
    assert [(hit.statistic, hit.value) for hit in verdicts["non_finite"].hits(slice(9))] == [("nan", 1), ("inf", 2)]
    assert (verdicts["w"].count, verdicts["w"].evaluated) == (0, 0)
    assert verdicts["w"].not_evaluated == {
        "the tensor holds NaN": 1,
        "the tensor holds infinity": 1,
        "the tensor has no elements": 1,
    }


def test_leftover_memory_is_not_judged():
    bench = Bench({"condition": "too_large", "max_gt": 0})
    assert outcome(bench.judge(bench.row(max=1e30, flags=table.LENGTH_UNKNOWN))["w"]) is None


def test_initialization_applies_to_the_first_step_alone():
    bench = Bench({"condition": "initialization"})
    assert bench.judge(bench.row(count=2, zero=2), iteration=5, first=True)["w"].count == 1
    assert "w" not in bench.judge(bench.row(count=2, zero=2), iteration=6)


@pytest.mark.parametrize(
    ("keys", "known", "expected"),
    [
        ({"condition": "all_zero"}, {"min": 0, "max": 0}, True),
        ({"condition": "all_zero"}, {"min": 0, "max": 1}, False),
        ({"condition": "all_zero", "zero_percentage_ge": 50}, {"min": 0, "max": 1}, None),
        ({"condition": "all_zero", "zero_percentage_ge": 50}, {"min": 1, "max": 2}, False),
        ({"condition": "too_large", "max_gt": 5, "mean_gt": 1}, {"max": 6}, True),
        ({"condition": "too_large", "max_gt": 5, "mean_gt": 1}, {"max": 4}, None),
        ({"condition": "too_large", "max_gt": 5, "mean_gt": 1}, {"max": 1}, False),
        ({"condition": "too_small", "abs_mean_lt": 1e-9}, {"min": -1e-12, "max": 1e-12}, True),
        ({"condition": "too_small", "abs_mean_lt": 1e-9}, {"min": -1, "max": 1, "count": 1000}, False),
        ({"condition": "too_large", "abs_mean_gt": 1e9}, {"min": -1, "max": 1, "count": 9, "l2": math.inf}, False),
        ({"condition": "range", "range_end_inclusive": 0, "range_percentage_gt": 99}, {"min": 0, "max": 0}, True),
        ({"condition": "range", "range_end_inclusive": 0, "range_percentage_gt": 99}, {"min": 0, "max": 1}, None),
        ({"condition": "not_changed"}, {"min": 0, "max": 0}, None),
        ({"condition": "has_nan"}, {"flags": table.NAN | table.INF_UNKNOWN}, True),
        ({"condition": "has_inf"}, {"flags": table.NAN | table.INF_UNKNOWN}, None),
        ({"condition": "non_finite"}, {"flags": table.FINITENESS_UNKNOWN}, None),
    ],
)
def test_statistics_alone_answer_what_they_can(keys, known, expected):
    bench = Bench(keys)
    row = bench.row(**known)
    row["flags"] |= table.REPORTED
    assert bench.ask(row, [""]) == {}
    assert outcome(bench.judge(row)["w"]) is expected


def test_an_inferred_hit_has_a_value_only_if_that_is_certain():
    bench = Bench({"condition": "too_large", "mean_gt": 1})
    verdict = bench.judge(bench.row(min=2, max=2), bench.row(min=2, max=3), bench.row(min=0, max=3))["w"]
    assert [hit.value for hit in verdict.hits(slice(9))] == [2, None]
    assert verdict.not_evaluated == UNDECIDED


@given(EVERY_CONDITION, tensors(), st.sets(st.sampled_from(table.STATISTICS)))
def test_an_answer_from_some_statistics_is_never_wrong(conditions, value, hidden):
    x = np.nan_to_num(value.astype(float), posinf=0, neginf=0)
    known = {"count": x.size, "zero": (x == 0).sum(), "min": x.min(), "max": x.max(), "mean": x.mean()}
    known |= {"abs_mean": abs(x).mean(), "sd": x.std(ddof=1) if x.size > 1 else 0, "l2": math.hypot(*x)}
    bench = Bench(*({"name": f"{name}!", "condition": name} | keys for name, keys in conditions.items()))
    verdicts = bench.judge(bench.row(flags=table.REPORTED, **{k: v for k, v in known.items() if k not in hidden}))
    for name, keys in conditions.items():
        assert outcome(verdicts[f"{name}!"]) in (None, model(name, keys, x, None)), name


def test_a_change_is_against_the_preceding_value_even_in_a_loop_or_an_unwatched_iteration(dump):
    bench = Bench({"condition": "change_too_large", "abs_mean_update_ratio_gt": 0.5, "iterations": "1-"})
    assert "w" not in bench.check({"a": dump.write(0, "a", [1])}, 0)
    files = {"1st": dump.write(1, "a", [2]), "2nd": dump.write(1, "a", [2.5]), "new": dump.write(1, "b", [1])}
    verdict = bench.check(files, 1, table.join(map(bench.row, "aab")))["w"]
    assert [hit.value for hit in verdict.hits(slice(9))] == [pytest.approx(1)]
    assert (verdict.evaluated, verdict.not_evaluated) == (2, {"there is no previous value": 1})


@pytest.mark.parametrize(
    ("before", "reason"), [([1, 2], "has another size"), ([math.inf], "holds NaN or infinity"), (None, "is missing")]
)
def test_a_bad_previous_value_is_the_reason(dump, before, reason):
    bench = Bench({"condition": "not_changed"})
    bench.check({"a": (path := dump.write(0, "a", before or [1]))})
    if before is None:
        path.unlink()
    (found,) = bench.check({"a": dump.write(1, "a", [1])}, 1)["w"].not_evaluated
    assert found.startswith(f"the previous value {reason}")


def test_a_file_that_is_asked_about_twice_keeps_its_predecessor_and_a_late_one_takes_no_later_value():
    bench = Bench({"condition": "not_changed"})
    late, first, second, third = (bench.row() for _ in range(4))
    assert bench.ask(first, ["first"]) == {}
    assert bench.ask(second, ["second"])[0].previous == bench.ask(second, ["second"])[0].previous == ("first", 0)
    assert bench.ask(late, ["late"]) == {}
    assert bench.ask(third, ["third"])[0].previous == ("second", 0)


def test_only_covered_tensors_are_asked_about_and_only_for_their_own_ranges(dump):
    def between(name, end):
        return {
            "name": name,
            "condition": 21,
            "nodes": f"{name}*",
            "range_end_inclusive": end,
            "range_percentage_gt": 20,
        }

    bench = Bench(between("x", 1), between("y", 2))
    files = {node: dump.write(0, node, [1, 2, 3, 4]) for node in ("y", "z", "x")}
    rows = table.join(map(bench.row, files))
    asks = bench.ask(rows, files.values())
    assert {index: ask.ranges for index, ask in asks.items()} == {0: ((-math.inf, 2),), 2: ((-math.inf, 1),)}
    assert not bench.previous

    # The graph gives "y" a second name between asking and judging: no answer may be taken for another range's.
    bench.graph.names["y"] = "x2"
    bench.graph.version += 1
    bench.ask(rows, files.values())
    verdicts = bench.check(files, rows=rows, asks=asks)
    assert [(hit.node, hit.value) for name in "xy" for hit in verdicts[name].hits(slice(9))] == [("x", 25), ("y", 50)]
    assert verdicts["x"].not_evaluated == UNDECIDED


@pytest.mark.parametrize("cuts", [(), (1,), (2, 3), (1, 2, 3, 4, 5)])
def test_an_overflow_record_hits_its_operators_tensors_once_however_the_rows_arrive(cuts):
    bench = Bench({"condition": "operator_overflow"})
    record = {"task": 7, "stream": 1, "flags": table.OVERFLOW_RECORD}
    rows = [
        bench.row("before", task=7, stream=1),
        bench.row("other stream", task=7, stream=2),
        bench.row("record", **record),
        bench.row("after", task=7, stream=1),
        bench.row("record", **record),
        bench.row("no task"),
    ]
    pieces = [bench.judge(*rows[a:b], earlier=rows[:a]) for a, b in zip((0, *cuts), (*cuts, 6), strict=True)]
    verdicts = [piece["w"] for piece in pieces if "w" in piece]
    assert [hit.node for verdict in verdicts for hit in verdict.hits(slice(9))] == ["before", "after"]
    assert sum(verdict.evaluated for verdict in verdicts) == 3
    assert verdicts[-1].not_evaluated == {"the dump has no task ids": 1}
    assert sum(piece["non_finite"].evaluated for piece in pieces if "non_finite" in piece) == 4
