"""What a PyTorch model and its MindSpore port share: the weights, the data, and the table of pairs.

Run `torch_ports` and then `mindspore_ports`, each in its own environment, with the same `FOLDER [NAME...]`.
"""

import zlib
from functools import partial

import numpy as np

from benchmarks.pairs.truth import pair

STEPS, WORDS, LENGTH = 4, 40, 10
tuning, held_out = partial(pair, "tuning"), partial(pair, "held out")


def initial(path, shape):
    """By its module's path, so that either framework may spell the weight as it likes."""
    return np.random.default_rng(zlib.crc32(f"{path}{shape}".encode())).normal(0, 0.2, shape).astype("f4")


def batch(model, step):
    random = np.random.default_rng(step)
    if model == "gpt":
        return random.integers(WORDS, size=(8, LENGTH)), random.integers(WORDS, size=8 * LENGTH)
    return random.normal(size=(8, 3, 8, 8) if model == "cnn" else (8, 16)).astype("f4"), random.integers(5, size=8)


def on(model, optimizer="sgd"):
    return {"source": "two frameworks", "model": model, "optimizer": optimizer}


PAIRS = {
    "port_mlp": tuning(on("mlp"), {}),
    "port_cnn": tuning(on("cnn", "adam"), {}),
    "port_gpt": tuning(on("gpt", "adam"), {}),
    "port_renamed": tuning(on("mlp", "adam"), {"renamed": True}),
    "port_graph_mode": tuning(on("mlp"), {"graph": True}),
    "port_epsilon_default": tuning(on("mlp"), {"epsilon": 1e-7}, "computed", 0, "norm"),
    "port_gelu_default": tuning(on("gpt"), {"approximate": True}, "computed", 0, r"blocks\.0\.act"),
    "port_gelu_renamed": tuning(on("mlp"), {"approximate": True, "renamed": True}, "computed", 0, "act|activation"),
    "port_norm_momentum": tuning(on("cnn"), {"momentum": 0.1}, "computed", 0, "bn"),
    "port_weight_transposed": tuning(on("mlp"), {"transposed": "fc2"}, "weights|computed", 0, "fc2"),
    "port_no_bias_correction": tuning(on("mlp", "adam"), {"optimizer": "decay"}, "update", 0),
    "port_cnn_momentum": held_out(on("cnn"), {}),
    "port_gpt_momentum": held_out(on("gpt"), {}),
    "port_pad_mode": held_out(on("cnn"), {"pad_mode": "same"}, "computed", 0, "conv2"),
    "port_attention_unscaled": held_out(on("gpt"), {"scale": 1.0}, "computed", 0, r"blocks\.0\.attn"),
    "port_loss_summed": held_out(on("mlp"), {"reduction": "sum"}, "computed", 0, "(?i)loss|entropy"),
    "port_slope_default": held_out(on("cnn", "adam"), {"slope": 0.2}, "computed", 0, "act"),
}
