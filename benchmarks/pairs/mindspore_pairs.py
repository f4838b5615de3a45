"""The pairs of MindSpore's own dump, in graph mode: `python -m benchmarks.pairs.mindspore_pairs FOLDER [NAME...]`."""

import json
import os
from functools import partial

import mindspore as ms
import numpy as np
from mindspore import nn, ops

from benchmarks.pairs.truth import make, pair

tuning, held_out, rounding = (partial(pair, group) for group in ("tuning", "held out", "rounding"))


class Mlp(nn.Cell):
    shape = (16,)

    def __init__(self, epsilon=1e-5, approximate=False):
        super().__init__()
        self.fc1, self.norm = nn.Dense(16, 32), nn.LayerNorm((32,), epsilon=epsilon)
        self.act, self.fc2, self.head = nn.GELU(approximate), nn.Dense(32, 32), nn.Dense(32, 5)

    def construct(self, x):
        x = self.act(self.norm(self.fc1(x)))
        return self.head(x + ops.tanh(self.fc2(x)))


class Cnn(nn.Cell):
    shape = (3, 8, 8)

    def __init__(self, padding=None, momentum=0.9, slope=0.01):
        super().__init__()
        pad = {"pad_mode": "pad", "padding": padding} if padding else {}
        self.conv1, self.bn, self.act = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4, momentum=momentum), nn.LeakyReLU(slope)
        self.conv2, self.relu = nn.Conv2d(4, 6, 3, stride=2, **pad), nn.ReLU()
        self.flatten, self.head = nn.Flatten(), nn.Dense(96, 5)

    def construct(self, x):
        return self.head(self.flatten(self.relu(self.conv2(self.act(self.bn(self.conv1(x)))))))


class Wrapped(nn.Cell):
    """Its extra operators shift the numbers of the others."""

    def __init__(self, body):
        super().__init__()
        self.body = body

    def construct(self, x):
        return self.body(ops.maximum(x, -1e3)) + ops.zeros((5,), ms.float32)


def momentum(**settings):
    return lambda weights: nn.Momentum(weights, **{"learning_rate": 0.05, "momentum": 0.9} | settings)


def adam(**settings):
    return lambda weights: nn.Adam(weights, **{"learning_rate": 3e-3} | settings)


def train(folder, rank, settings):
    common = {"dump_mode": 0, "path": str(folder), "net_name": "Net", "iteration": "all", "kernels": []}
    common |= {"input_output": settings.get("input_output", 0), "support_device": [0]}
    common |= {"saved_data": settings["source"].partition(":")[2]}
    path = folder.with_suffix(".json")
    path.write_text(
        json.dumps({"common_dump_settings": common, "e2e_dump_settings": {"enable": True, "trans_flag": True}})
    )
    os.environ["MINDSPORE_DUMP_CONFIG"] = str(path)
    ms.set_context(mode=ms.GRAPH_MODE)
    net, generator = settings["model"](), np.random.default_rng(0)
    shape = net.shape
    for weight in net.trainable_params():
        if weight.name.endswith(("weight", "bias")):
            values = generator.normal(0, 0.2, weight.shape) * settings.get("scales", {}).get(weight.name, 1)
            weight.set_data(ms.Tensor(values, ms.float32))
    net = settings.get("wrap", lambda net: net)(net)
    optimizer = settings.get("optimizer", momentum())(net.trainable_params())
    step = nn.TrainOneStepCell(nn.WithLossCell(net, nn.CrossEntropyLoss()), optimizer).set_train()
    for number in range(4):
        x, y = generator.normal(size=(8, *shape)).astype("f4"), generator.integers(5, size=8).astype("i4")
        x, y = settings.get("batch", lambda x, y, number: (x, y))(x, y, number)
        step(ms.Tensor(x.copy()), ms.Tensor(y.copy())).asnumpy()
    path.unlink()


def on(saved, model, **settings):
    return {"source": f"mindspore:{saved}", "model": model, **settings}


HALF = {"wrap": lambda net: ms.amp.auto_mixed_precision(net, "O2")}
REVERSED = {"batch": lambda x, y, number: (x[::-1], y[::-1])}

PAIRS = {
    "ms_wrapped": tuning(on("tensor", Mlp), {"wrap": Wrapped}),
    "ms_float16": tuning(on("tensor", Cnn), HALF),
    "ms_batch_reversed": tuning(on("tensor", Mlp, optimizer=adam()), REVERSED),
    "ms_epsilon_default": tuning(on("tensor", Mlp), {"model": partial(Mlp, epsilon=1e-7)}, "computed", 0, "LayerNorm"),
    "ms_gelu_default": tuning(on("tensor", Mlp), {"model": partial(Mlp, approximate=True)}, "computed", 0, "GELU"),
    "ms_weight_scaled_float16": tuning(on("tensor", Mlp), HALF | {"scales": {"fc2.weight": 1.02}}, "weights", 0, "fc2"),
    "ms_rate": tuning(on("tensor", Mlp, optimizer=adam()), {"optimizer": adam(learning_rate=2e-3)}, "update", 0),
    "ms_norm_momentum": tuning(on("tensor", Cnn), {"model": partial(Cnn, momentum=0.1)}, "computed", 0, "bn"),
    "ms_wrapped_cnn": held_out(on("tensor", Cnn, optimizer=adam()), {"wrap": Wrapped}),
    "ms_float16_outputs": held_out(on("tensor", Mlp, input_output=2), HALF),
    # It was meant to differ, but on a CPU the setting changes no bit of any weight.
    "ms_nesterov": held_out(on("tensor", Mlp), {"optimizer": momentum(use_nesterov=True)}),
    "ms_pad_mode": held_out(on("tensor", Cnn), {"model": partial(Cnn, padding=1)}, "computed", 0, "conv2"),
    "ms_slope_default_float16": held_out(
        on("tensor", Cnn), HALF | {"model": partial(Cnn, slope=0.2)}, "computed", 0, "act|LeakyReLU"
    ),
    "ms_labels_shifted": held_out(
        on("tensor", Mlp), {"batch": lambda x, y, number: (x, (y + (number >= 2)) % 5)}, "batch", 2
    ),
    "ms_mlp_float16": rounding(on("tensor", Mlp, optimizer=adam()), HALF),
    "ms_cnn_float16": rounding(on("tensor", Cnn, optimizer=adam()), HALF),
    "ms_cnn_reversed": rounding(on("tensor", Cnn), REVERSED),
    "ms_mlp_inputs_reversed": rounding(on("tensor", Mlp, input_output=1), REVERSED),
}

if __name__ == "__main__":
    make(PAIRS, train)
