import math
import re
import tomllib

import msgspec
import pytest

from dumpwatch import shipped
from dumpwatch.errors import ConfigError
from dumpwatch.graph import Role
from dumpwatch.watchpoints import Watchpoint, conditions, definitions, parse, reference
from tests.support.kit import ROOT


def one(**table):
    return parse([{"name": "w"} | table])[1]


def test_the_built_in_watchpoint_comes_first():
    assert [point.name for point in parse([{"condition": "all_zero"}])] == ["non_finite", "all_zero"]


def test_the_table_is_indexed_by_id_and_no_name_is_used_twice():
    assert [condition.id for condition in conditions.CONDITIONS] == list(range(22))
    assert len(conditions.BY_NAME) == sum(1 + len(condition.aliases) for condition in conditions.CONDITIONS)


def test_every_role_is_a_class():
    assert set(definitions.CLASSES) == {role.name.lower() for role in Role} - {"unknown"}


@pytest.mark.parametrize("spelling", ["too_large", "Too Large", " TOO-LARGE ", 15, "15", "gradient_too_large"])
def test_a_condition_has_many_spellings(spelling):
    assert one(condition=spelling, max_gt=1).condition == "too_large"


@pytest.mark.parametrize(
    ("loose", "plain"),
    [
        ({"node": " a* "}, {"nodes": ["a*"]}),
        ({"nodes": "*"}, {}),
        ({"class": "Weights"}, {"classes": ["weight"]}),
        ({"op_type": "Add"}, {"op_types": ["Add"]}),
        ({"rank": "0-2, 5"}, {"ranks": [0, 1, 2, 5]}),
        ({"graph": ["0-1", 3]}, {"graphs": [0, 1, 3]}),
        ({"ranks": "all", "exclude": []}, {}),
        ({"iteration": "1|3"}, {"iterations": [1, 3]}),
        ({"io": "Outputs", "severity": "Critical"}, {"io": "output", "severity": "critical"}),
        ({"zero_percentage_ge": 100}, {}),
    ],
)
def test_what_people_type_means_the_same(loose, plain):
    assert one(condition="all_zero", **loose) == one(condition="all_zero", **plain)


@pytest.mark.parametrize("key", ["limit", "param", "sd_lt"])
def test_a_comparison_takes_its_limit_under_several_keys(key):
    assert one(condition=12, **{key: 2}).rule.limits == (conditions.Limit("sd", "lt", 2.0),)


def test_iteration_ranges_may_be_huge_or_open():
    assert one(condition=0, iterations="3, 10-5000000, 9000000-").iterations == ((3, 3), (10, 5000000), (9000000, None))


def test_a_watchpoint_survives_json():
    point = one(condition="range", range_start_inclusive=0, range_percentage_lt=5, iterations="4-", ranks="1-2")
    assert msgspec.json.decode(msgspec.json.encode(point), type=Watchpoint) == point


RANGE = {"condition": "range", "range_percentage_gt": 1}


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({}, "no condition"),
        ({"condition": "to_large"}, "did you mean 'too_large'"),
        ({"condition": 22}, "0 to 21"),
        ({"condition": -1}, "0 to 21"),
        ({"condition": ["too_large"]}, "unknown value"),
        ({"condition": "too_large"}, "no limit; set abs_mean_gt or max_gt"),
        ({"condition": "too_large", "maxgt": 1}, "maxgt: unknown key; did you mean 'max_gt'"),
        ({"condition": "too_large", "max_lt": 1}, "too_small, not of too_large; did you mean 'max_gt'"),
        ({"condition": "has_nan", "max_gt": 1}, "it takes none"),
        ({"condition": "has_nan", "nods": "a"}, "did you mean 'node"),
        ({"condition": "too_large", "max_gt": math.nan}, "max_gt: nan is no limit"),
        ({"condition": "too_large", "max_gt": math.inf}, "max_gt: inf is no limit"),
        ({"condition": "too_large", "max_gt": 2**1024 - 1}, "is no limit"),
        ({"condition": "too_large", "max_gt": "1e4"}, "without quotes"),
        ({"condition": "too_large", "max_gt": True}, "not a number"),
        ({"condition": "too_small", "abs_mean_lt": -1}, "negative"),
        ({"condition": "all_zero", "zero_percentage_ge": 101}, "0 to 100"),
        ({"condition": "range", "max_min_lt": 0}, "above 0"),
        (RANGE, "needs a range"),
        (RANGE | {"range_start_inclusive": 2, "range_end_inclusive": 1}, "from 2 to 1 is empty"),
        ({"condition": "range", "range_start_inclusive": 2, "max_min_gt": 1}, "nothing is counted"),
        ({"condition": 0, "iterations": "9-3"}, "9-3 is empty"),
        ({"condition": 0, "iterations": -1}, "not a list of iterations"),
        ({"condition": 0, "iterations": []}, "not a list of iterations"),
        ({"condition": 0, "ranks": "7-0"}, "ranks:"),
        ({"condition": 0, "nodes": []}, "selects nothing"),
        ({"condition": 0, "nodes": [3]}, "nodes[0]"),
        ({"condition": 0, "nodes": "a" * 5000}, "4096 characters"),
        ({"condition": 0, "node": "a", "nodes": "b"}, "keep one"),
        ({"condition": 0, "class": "wieght"}, "did you mean 'weight'"),
        ({"condition": 0, "io": "out"}, "did you mean 'output'"),
        ({"condition": 0, "severity": "warn"}, "did you mean 'warning'"),
    ],
)
def test_a_mistake_names_the_watchpoint_and_the_remedy(table, message):
    with pytest.raises(ConfigError, match=f"^watchpoint 'w': .*{re.escape(message)}"):
        one(**table)


@pytest.mark.parametrize(
    ("names", "message"),
    [(["a", "a "], "another watchpoint"), (["non_finite"], "built-in"), ([" "], "printable"), (["a\nb"], "printable")],
)
def test_names_are_distinct_and_printable(names, message):
    with pytest.raises(ConfigError, match=message):
        parse([{"name": name, "condition": 0} for name in names])


def test_a_name_may_be_in_any_script():
    name = "\u68af\u5ea6\u3000\U0001f468\u200d\U0001f4bb"
    assert one(condition=0, name=name).name == name


def test_the_preset_holds_mindinsights_limits_also_where_it_is_commented_out():
    text = shipped.path("config/mindinsight.toml").read_text()
    switched_on = re.sub(r"(?m)^# (?=\[\[|\w+ = )", "", text)
    assert len(parse(tomllib.loads(text)["watchpoint"])) == 5
    rules = {point.name: point.rule for point in parse(tomllib.loads(switched_on)["watchpoint"])}
    assert {name: (rule.condition_id, *(limit.value for limit in rule.limits)) for name, rule in rules.items()} == {
        "non_finite": (13,),
        "weight_initialization": (14, 100),
        "weight_change_too_large": (18, 1),
        "gradient_vanishing": (16, 1e-9),
        "tensor_all_zero": (17, 100),
        "operator_overflow": (2,),
        "tanh_saturation": (21, 0.1),
        "sigmoid_saturation": (21, 0.1),
        "dead_relu": (21, 99.9),
        "weight_not_changed": (20,),
        "weight_change_too_small": (19, 1e-4),
    }
    assert rules["tanh_saturation"].interval == pytest.approx((math.tanh(-8.8), math.tanh(8.8)), rel=1e-14)
    sigmoids = [1 / (1 + math.exp(-x)) for x in (-16.2, 16.2)]
    assert rules["sigmoid_saturation"].interval == pytest.approx(sigmoids, rel=1e-14, abs=0)


def test_the_manual_is_current_and_its_examples_are_valid():
    page = (ROOT / "docs" / "conditions.md").read_text()
    assert reference.markdown() in page, "paste the output of `python -m dumpwatch.watchpoints.reference`"
    examples = re.findall(r"```toml\n(.*?)```", page, re.DOTALL)
    assert examples
    for example in examples:
        assert len(parse(tomllib.loads(example)["watchpoint"])) > 1
