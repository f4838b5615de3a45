"""What is rounding, what is a difference, and where it began."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dumpwatch.compare import compare
from tests.support.kit import Dump
from tests.support.twins import Network, compared, gist

BOTH_WAYS = pytest.mark.parametrize("both", [{}, {"elements": True}], ids=["statistics", "elements"])


def shuffled(x, y, step):
    return x[::-1], y[::-1]


HARMLESS = {
    "short": True,
    "reversed_sums": True,
    "prefix": "module._orig_mod.body.",
    "logged": (0, 1),
    "batch": shuffled,
}
FAULTS = {
    "weight": lambda at: ({"weights": {f"blocks.{at}.fc": lambda w: w * np.float32(1.001)}}, "weights", "fc"),
    "result": lambda at: ({"results": {f"blocks.{at}.fc": lambda y: y * np.float32(1.06)}}, "computed", "fc"),
    "epsilon": lambda at: ({"epsilons": {at: 0.3}}, "computed", "norm"),
}
harmless = st.sets(st.sampled_from(sorted(HARMLESS))).map(lambda names: {name: HARMLESS[name] for name in names})
common = st.fixed_dictionaries({"seed": st.integers(0, 999), "elements": st.booleans()})


@settings(max_examples=20)
@given(common, harmless)
def test_no_mixture_of_harmless_changes_is_a_difference(both, changes):
    with tempfile.TemporaryDirectory() as folder:
        assert gist(compared(Path(folder), both, **changes)) == "same"


@settings(max_examples=20)
@given(common, harmless, st.sampled_from(sorted(FAULTS)), st.integers(0, 2))
def test_a_fault_is_found_among_them(both, changes, fault, block):
    change, cause, module = FAULTS[fault](block)
    with tempfile.TemporaryDirectory() as folder:
        assert gist(compared(Path(folder), both, **changes, **change)) == (cause, 0, f"blocks.{block}.{module}")


@BOTH_WAYS
def test_the_tolerance_follows_the_type(tmp_path, both):
    change = {"results": {"blocks.1.fc": lambda y: y * np.float32(1.0002)}}
    assert gist(compared(tmp_path / "a", both, **change)) == ("computed", 0, "blocks.1.fc")
    assert gist(compared(tmp_path / "b", both, short=True, **change)) == "same"


@BOTH_WAYS
def test_a_scalar_argument_is_shown(tmp_path, both):
    first = compared(tmp_path, both, epsilons={1: 1e-4}, logged=(0,)).first
    assert (first.node, first.operator) == ("Module.blocks.1.norm.Norm.forward.0", "Functional.add.2.forward")
    assert "Its argument 1 is 1e-05 in BASE and 0.0001 in OTHER." in first.summary
    assert first.difference > 10 * first.tolerance


def test_calls_of_one_run_alone_are_listed(tmp_path):
    found = compared(tmp_path, logged=(0,))
    assert (found.verdict, found.unmatched) == ("same", 6)
    assert (found.unmatched_nodes, found.other_unmatched_nodes) == ((), ("Functional.mean.1.forward",))


@pytest.mark.parametrize("short", [False, True])
def test_another_batch_later_on(tmp_path, short):
    found = compared(tmp_path, short=short, batch=lambda x, y, step: (x + np.float32(step == 2), y))
    assert gist(found)[:2] == ("batch", 2)


def test_other_labels(tmp_path):
    first = compared(tmp_path, {"elements": True}, batch=lambda x, y, step: (x, y[::-1])).first
    assert (first.cause, first.node) == ("batch", "Functional.mse_loss.0.forward")


def test_another_batch_size(tmp_path):
    first = compared(tmp_path, batch=lambda x, y, step: (x[:8], y[:8])).first
    assert (first.cause, first.what) == ("batch", "shape")
    assert "[16, 24] in BASE and [8, 24] in OTHER" in first.summary


@pytest.mark.parametrize(("short", "rate"), [(False, 0.051), (True, 0.1)])
def test_another_rate_is_the_update(tmp_path, short, rate):
    first = compared(tmp_path, short=short, rate=rate).first
    assert (first.cause, first.iteration, first.node) == ("update", 0, "Module.head.Linear.forward.0")
    assert "head.weight" in first.summary


def test_only_elements_show_a_transposed_weight(tmp_path):
    change = {"weights": {"blocks.1.fc": lambda w: w.T.copy()}}
    first = compared(tmp_path / "a", {"elements": True}, **change).first
    assert (first.cause, first.module) == ("weights", "blocks.1.fc")
    assert "as if in another order" in first.summary
    assert compared(tmp_path / "b", **change).first.module == "blocks.1.fc"


def test_one_element_of_a_weight(tmp_path):
    def nudged(weight):
        weight[3, 5] += np.float32(2e-6)
        return weight

    assert gist(compared(tmp_path, {"elements": True}, weights={"blocks.2.fc": nudged})) == (
        "weights",
        0,
        "blocks.2.fc",
    )


def test_nan_in_one_run(tmp_path):
    first = compared(tmp_path, results={"blocks.1.fc": lambda y: np.where(y > 1, np.nan, y)}).first
    assert first.module == "blocks.1.fc"
    assert "it holds finite values only in BASE and NaN in OTHER" in first.summary


@pytest.mark.parametrize("swapped", [False, True])
def test_a_resumed_run_counts_from_zero(tmp_path, swapped):
    runs = [Network(steps=7).write(tmp_path / "a"), Network(steps=7, first_step=4, short=False).write(tmp_path / "b")]
    found = compare(*map(str, runs[::-1] if swapped else runs)).comparison
    assert (found.verdict, found.offset, found.iterations) == ("same", 4 if swapped else -4, 3)


def test_an_origin_has_the_iteration_of_each_run(tmp_path):
    first = compared(tmp_path, {"steps": 7}, first_step=4, batch=lambda x, y, step: (x * (1 + (step == 5)), y)).first
    assert (first.cause, first.iteration, first.other_iteration) == ("batch", 5, 1)


def test_the_rank_that_began_it_is_named(tmp_path):
    for side in ("base", "other"):
        for rank in (0, 1):
            late = {"results": {"head": lambda y: y * 2}}
            change = {} if side == "base" else {"epsilons": {0: 0.1}} if rank else late
            root = Network(seed=rank, **change).write(tmp_path / f"{side}{rank}")
            for step in root.iterdir():
                (tmp_path / side / step.name).mkdir(parents=True, exist_ok=True)
                (step / "rank0").rename(tmp_path / side / step.name / f"rank{rank}")
    first = compare(str(tmp_path / "base"), str(tmp_path / "other")).comparison.first
    assert (first.rank, first.module) == (1, "blocks.0.norm")


def kernels(root, numbers, slope=0.1):
    """A forward pass alone, with no loss and no graph file."""
    dump, x = Dump(root), np.random.default_rng(0).normal(size=(8, 32)).astype("f4")
    functions = {"Exp": np.exp, "Log1p": np.log1p, "Mul": lambda x: x * np.float32(slope), "Tanh": np.tanh}
    for number, (name, function) in zip(numbers, functions.items(), strict=True):
        dump.write(0, f"{name}-op{number}", x, io="input")
        dump.write(0, f"{name}-op{number}", x := function(x))
    return str(root)


def test_operators_with_other_numbers(tmp_path):
    base = kernels(tmp_path / "a", range(4))
    assert compare(base, kernels(tmp_path / "b", range(9, 5, -1))).comparison.verdict == "same"
    first = compare(base, kernels(tmp_path / "c", range(9, 5, -1), slope=0.1001)).comparison.first
    assert (first.node, first.other_node, first.cause) == ("Mul-op2", "Mul-op7", "computed")


@pytest.mark.parametrize(
    ("values", "changed"),
    [(np.arange(36, dtype="f4").reshape(6, 6) ** 0.5, np.transpose), (np.arange(9), lambda ids: ids + (ids == 4))],
)
def test_without_a_loss_no_difference_is_harmless(tmp_path, values, changed):
    for side, own in (("a", values), ("b", changed(values).copy())):
        dump = Dump(tmp_path / side)
        dump.write(0, "Gather-op1", own)
        dump.write(0, "Tanh-op2", [0.1, 0.2])
    assert compare(str(tmp_path / "a"), str(tmp_path / "b")).comparison.first.node == "Gather-op1"


def test_a_backward_operator_without_a_graph(tmp_path):
    for side, slope in (("a", 1.0), ("b", 1.01)):
        dump = Dump(tmp_path / side)
        dump.write(0, "MatMul-op1", [0.1, 0.2])
        dump.write(0, "ReluGrad-op2", [0.3 * slope, 0.4])
    assert compare(str(tmp_path / "a"), str(tmp_path / "b")).comparison.first.node == "ReluGrad-op2"


def test_folders_of_saved_arrays(tmp_path):
    values = np.random.default_rng(0).normal(size=(3, 50)).astype("f4")
    for side, factors in {"a": (1, 1, 1), "b": (1, 1.01, 1), "c": (1, 1, 1)}.items():
        (tmp_path / side).mkdir()
        for name, own, factor in zip(("hidden", "logits", "scores"), values, factors, strict=True):
            np.save(tmp_path / side / f"{name}.npy", own * np.float32(factor))
    assert compare(str(tmp_path / "a"), str(tmp_path / "b")).comparison.first.node == "logits"
    assert compare(str(tmp_path / "a"), str(tmp_path / "c")).comparison.verdict == "same"
