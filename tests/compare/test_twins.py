"""Three runs of a small Llama under the Trainer, dumped by msprobe."""

import json

import pytest

from dumpwatch.compare import compare
from tests.support.kit import dumpwatch

NORM = "model.layers.1.post_attention_layernorm"


@pytest.fixture(scope="module")
def twin(samples):
    return lambda name: str(samples("practice") / f"twin_{name}")


def test_bfloat16_is_only_rounding(twin):
    done = dumpwatch("compare", twin("fp32"), twin("bf16"))
    assert (done.returncode, done.stderr) == (0, "")
    assert "Compared 2,244 tensors by their statistics, 3 iterations, 1 rank; 0 unmatched" in done.stdout
    assert "SAME: No difference beyond rounding. BASE computes in float32 and OTHER in bfloat16." in done.stdout


def test_another_epsilon_is_named_with_its_line(twin):
    done = dumpwatch("compare", twin("fp32"), twin("eps"), "--json")
    found = json.loads(done.stdout)
    first = found["first"]
    assert done.returncode == 1
    assert list(found)[:4] == ["version", "first", "matched", "unmatched"]
    assert list(first.items())[:7] == [
        ("iteration", 0),
        ("rank", 0),
        ("node", f"Module.{NORM}.LlamaRMSNorm.forward.0"),
        ("other_node", f"Module.{NORM}.LlamaRMSNorm.forward.0"),
        ("cause", "computed"),
        ("source", "modeling_llama.py:66"),
        ("other_source", "modeling_llama.py:66"),
    ]
    assert (first["what"], first["operator"]) == ("argument", "Tensor.__add__.13.forward")
    assert "Its argument 1 is 1e-06 in BASE and 0.01 in OTHER." in first["summary"]
    assert "The losses are 0.013% apart in iteration 0" in first["growth"]


@pytest.mark.parametrize("names", [("bf16", "eps"), ("eps", "bf16")])
def test_it_is_found_under_the_noise_of_bfloat16(twin, names):
    """In one run, that norm's values are like those of the last norm in the other."""
    first = compare(*map(twin, names)).comparison.first
    assert (first.iteration, first.module, first.cause) == (0, NORM, "computed")
