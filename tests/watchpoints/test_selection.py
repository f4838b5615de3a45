import pytest
from hypothesis import given
from hypothesis import strategies as st

from dumpwatch.graph import Role
from dumpwatch.watchpoints.patterns import Name, Patterns, flatten
from tests.support.watchpoint_model import Bench

CONV = "Default/net/conv1-Conv2d/Conv2D-op0"
FLAT = "Default_net_conv1-Conv2d_Conv2D-op0"
EVERYTHING = {"condition": "max_gt", "limit": 0}


def selected(bench, *rows, **when):
    for row in rows:
        row["max"] = 1
    verdict = bench.judge(*rows, **when).get("w")
    return [hit.node for hit in verdict.hits(slice(100))] if verdict else []


@pytest.mark.parametrize(
    ("pattern", "node", "full_name", "matches"),
    [
        # MindSpore 2.0
        (CONV, "Conv2D-op0", CONV, True),
        ("*conv1*", "Conv2D-op0", CONV, True),
        ("Conv2D-op0", "Conv2D-op0", CONV, True),
        ("Default/other/Conv2D-op0", "Conv2D-op0", CONV, False),
        (CONV, "Conv2D-op0", None, True),
        ("Default/other/*", "Conv2D-op0", None, False),
        ("fc1.weight", "fc1.weight", "fc1.weight", True),
        ("fc1.weight", "moments.fc1.weight", None, False),
        ("x.y", "x_y", "x_y", False),
        ("a/b c,d", "a--b c,d", None, True),
        # MindSpore 2.10
        (CONV, FLAT, CONV, True),
        (FLAT, FLAT, CONV, True),
        (CONV, FLAT, None, True),
        ("Default/net/*", FLAT, None, True),
        ("Conv2D*", FLAT, CONV, True),
        ("Conv2D-op0", FLAT, None, True),
        ("fc1.weight", "fc1_weight", "fc1.weight", True),
        ("*.weight", "fc1_weight", None, True),
        ("a/b c,d", "a_b_c,d", None, True),
        # The graph numbers this file's node differently.
        (CONV, FLAT, CONV.replace("op0", "op1"), False),
        (CONV.replace("op0", "op1"), FLAT, CONV.replace("op0", "op1"), True),
        # Whole names, with their case
        ("Conv2D-op", "Conv2D-op0", CONV, False),
        ("conv2d-op0", "Conv2D-op0", CONV, False),
        # Brackets and other punctuation
        ("layers[0].weight", "layers[0].weight", None, True),
        ("*[10]*", "layers[10].weight", None, True),
        ("fc[12].weight", "fc2.weight", None, True),
        ("fc[12].weight", "fc3.weight", None, False),
        ("a[*", "a[b", None, True),
        ("[z-a]+(*", "[z-a]+(x", None, True),
    ],
)
def test_a_pattern_is_spelt_as_the_graph_or_the_file_does(pattern, node, full_name, matches):
    for key, expected in (("nodes", matches), ("exclude", not matches)):
        bench = Bench(EVERYTHING | {key: pattern})
        bench.graph.names[node] = full_name
        assert bool(selected(bench, bench.row(node, op_type="Conv2D"))) == expected


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, "abcd"),
        ({"op_types": "relu"}, "ab"),
        ({"op_types": ["Mat*", "Add"]}, "cd"),
        ({"io": "input"}, "b"),
        ({"graphs": 1}, "c"),
        ({"slots": "1-2"}, "d"),
        ({"class": ["weight", "loss"]}, "ad"),
        ({"op_types": "ReLU", "io": "output"}, "a"),
        ({"nodes": ["a", "c", "d"], "exclude": "c"}, "ad"),
        ({"ranks": "2-3", "iterations": "0,7-"}, "abcd"),
        ({"ranks": 0}, ""),
        ({"iterations": "0-6,8-"}, ""),
    ],
)
def test_every_key_narrows_the_selection(keys, expected):
    bench = Bench(EVERYTHING | keys)
    bench.graph.classes = {"a": Role.WEIGHT, "b": Role.GRADIENT, "d": Role.LOSS}
    rows = [
        bench.row("a", op_type="ReLU"),
        bench.row("b", op_type="ReLU", io="input"),
        bench.row("c", op_type="MatMul", graph=1),
        bench.row("d", op_type="Add", slot=1),
    ]
    assert "".join(selected(bench, *rows, rank=3, iteration=7)) == expected


def test_the_graph_is_asked_only_if_needed_and_once_per_version():
    bench = Bench(EVERYTHING | {"op_types": "A", "io": "output"})
    assert selected(bench, bench.row("a")) == ["a"]
    assert bench.graph.questions == 0

    bench = Bench(EVERYTHING | {"nodes": "scope/*"}, EVERYTHING | {"name": "other", "nodes": "x"})
    assert selected(bench, bench.row("a")) == selected(bench, bench.row("a")) == []
    assert bench.graph.questions == 1
    bench.graph.names["a"] = "scope/a"
    bench.graph.version += 1
    assert selected(bench, bench.row("a"), bench.row("b")) == ["a"]


def test_ranks_may_give_one_tensor_different_classes():
    bench = Bench(EVERYTHING | {"class": "weight"})
    assert selected(bench, bench.row("a"), rank=0) == []
    bench.graph.classes["a"] = Role.WEIGHT
    assert selected(bench, bench.row("a"), rank=1) == ["a"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"nodes": "*Conv2d_*Bias*"}, f"the nearest names are {FLAT!r}"),
        ({"nodes": "fc1.wieght"}, "no node matches 'fc1.wieght'; the nearest names are 'fc1.weight'"),
        ({"op_types": "Conv3D"}, "the nearest types are 'Conv2D'"),
        ({"class": "loss"}, "classes come from the graph"),
        ({"nodes": "fc1*", "io": "input"}, "of the tensors that match its nodes, none is an input"),
        ({"nodes": "fc1*", "exclude": "*"}, "exclude = '*' leaves none"),
        ({"graphs": 4}, "none is in graph 4; they are in 0"),
        ({"slots": 4}, "none has slot 4"),
        ({"ranks": 5}, "none of its ranks has written; the run has 0"),
        ({"iterations": "100-"}, "none was read in any of its iterations"),
    ],
)
def test_a_watchpoint_that_matches_nothing_is_explained(keys, message):
    bench = Bench(EVERYTHING | keys)
    assert "none has been read" in bench.explain()
    rows = [bench.row(FLAT, op_type="Conv2D"), bench.row("fc1.weight"), bench.row("fc2.bias"), bench.row("ReLU-op1")]
    assert selected(bench, *rows) == []
    assert message in bench.explain()


def test_the_explanation_needs_no_new_rows_after_a_restart():
    bench = Bench(EVERYTHING | {"nodes": "fc1.wieght"})
    bench.row("fc1.weight")
    assert "nearest names are 'fc1.weight'" in bench.explain()


WORDS = st.text("aB1/._- ", min_size=1, max_size=8)


@given(WORDS, st.booleans(), st.data())
def test_a_name_with_any_stretch_made_a_wildcard_matches_its_flattened_file(full_name, in_graph, data):
    start, stop = sorted(data.draw(st.integers(0, len(full_name))) for _ in range(2))
    patterns = Patterns((f"{full_name[:start]}*{full_name[stop:]}",))
    assert patterns.matching([Name.of(flatten(full_name), "A", full_name if in_graph else None)]) == [True]
