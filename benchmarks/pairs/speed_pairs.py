"""The dumps that benchmarks/compare.py times: one step of a 4-layer Llama, in which one weight is scaled by 1.05."""

from functools import partial

from benchmarks.pairs.torch_models import Library
from benchmarks.pairs.torch_pairs import MIX, TENSORS, in_halves, on, rewritten
from benchmarks.pairs.torch_training import train
from benchmarks.pairs.truth import make, pair

LLAMA = partial(Library, num_hidden_layers=4, hidden_size=256, intermediate_size=688)
SCALED = rewritten("lm.model.layers.2.mlp.down_proj.weight", lambda weight: weight * 1.05)
WHERE = "weights", 0, "2.mlp.down_proj"

PAIRS = {
    "statistics": pair("speed", on(MIX, LLAMA, steps=1), SCALED, *WHERE),
    "tensors": pair("speed", on(TENSORS, LLAMA, steps=1), SCALED, *WHERE),
    "rounding": pair("speed", on(TENSORS, LLAMA, steps=1), {"change": in_halves}),
}

if __name__ == "__main__":
    make(PAIRS, train)
