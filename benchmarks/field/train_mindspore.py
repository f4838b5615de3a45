"""MindSpore cases in graph mode, and their training: `python -m benchmarks.field.train_mindspore FOLDER [CASE]`.

A case's `level` is the dump's `input_output`: 0 for both, 1 for inputs alone, and 2 for outputs alone.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import mindspore as ms
import numpy as np
from mindspore import nn, ops

from benchmarks.field.cases import CASES, case, write_truth


class Net(nn.Cell):
    """Two layers, and whatever a case makes of their result and of its second tensor."""

    def __init__(self, tail, middle=nn.Tanh):
        super().__init__()
        self.body, self.tail = nn.SequentialCell(nn.Dense(5, 7), middle(), nn.Dense(7, 4)), tail

    def construct(self, x, side):
        return self.tail(self.body(x), side)


def data(*shape):
    return np.random.rand(10, *shape).astype("f4") + 0.5


def trained(net, optimizer, x, side):
    train = nn.TrainOneStepCell(net, optimizer(net.trainable_params(), learning_rate=0.01)).set_train()
    return net, lambda i: train(ms.Tensor(x[i]), ms.Tensor(side[i]))


def log_likelihood(out, side):
    return -ops.log(ops.sigmoid(out) * side).mean()


def masked_mean(out, side):
    return (ops.square(out) * side).sum() / side.sum()


def masked_before(out, side):
    return ops.square(out - ops.select(ops.isnan(side), ops.zeros_like(side), side)).mean()


def masked_after(out, side):
    return ops.select(ops.isnan(side), ops.zeros_like(side), ops.square(out - side)).mean()


def with_a_metric(out, side):
    return ops.square(out).mean(), (out * side).sum() / side.sum()


def squared_error(out, side):
    return ops.square(out - side).mean()


@case("critical", 4, "Default*Log-op*", says="input of zero", never="batch", level=0, cause="computed")
def ms_logarithm_of_an_empty_bin():
    side = data(6, 4)
    side[4, 2, 1] = 0
    return trained(Net(log_likelihood), nn.Adam, data(6, 5), side)


@case("critical", 5, "Default*Div-op*", says="zero by zero", never="epsilon", level=2, cause="computed")
def ms_masked_mean_with_outputs_alone():
    side = data(6, 4)
    side[5] = 0
    return trained(Net(masked_mean), nn.SGD, data(6, 5), side)


def guarded_entropy(out, side):
    return ops.square(out).mean() + ops.select(side > 0, side * ops.log(side), ops.zeros_like(side)).mean()


@case(level=2)
def ms_entropy_is_guarded_by_select():
    side = data(6, 4)
    side[4::2, 0, 0] = 0
    return trained(Net(guarded_entropy), nn.Adam, data(6, 5), side)


@case(level=1)
def ms_missing_labels_are_selected_away():
    side = data(6, 4)
    side[3, 1, 1] = side[7, 0, 2] = np.nan
    net = Net(masked_before)
    return trained(net, nn.RMSProp, data(6, 5), side)


def half_norm(out, side):
    wide = (out * side).astype(ms.float16)
    return ops.abs((wide * ops.rsqrt((wide * wide).mean(-1, keep_dims=True))).astype(ms.float32) - 1).mean()


@case("warning", 0, "Default*Mul-op*", says="zeros", level=0, state="open")
def ms_rms_norm_in_float16():
    return trained(Net(half_norm), nn.SGD, data(6, 5), data(6, 4) * 4000)


@case("critical", 3, says="sample 4 of 6.*Mask before", level=0, cause="batch")
def ms_missing_targets_are_masked_after_the_error():
    side = data(6, 4)
    side[3, 4, 1] = np.nan
    net = Net(masked_after)
    return trained(net, nn.AdamWeightDecay, data(6, 5), side)


@case("warning", 6, "Default*Div-op*", says="metric", level=0, recovered_iteration=7)
def ms_a_returned_metric_divides_by_zero():
    side = data(6, 4)
    side[6] = 0
    net, x = Net(with_a_metric), data(6, 5)
    optimizer = nn.Momentum(net.trainable_params(), 0.01, 0.9)
    differentiated = ms.value_and_grad(net, None, optimizer.parameters, has_aux=True)

    @ms.jit
    def train(x, side):
        (loss, metric), gradients = differentiated(x, side)
        optimizer(gradients)
        return loss, metric

    return net, lambda i: train(ms.Tensor(x[i]), ms.Tensor(side[i]))[0]


@case("critical", 5, "*Conv2D-op*", says="overflowed float16", level=0, cause="computed")
def ms_convolution_overflows_under_amp():
    body = nn.SequentialCell(nn.Conv2d(1, 3, 2, weight_init=60.0), nn.Flatten(), nn.LayerNorm((27,)), nn.Dense(27, 4))
    net, x = nn.WithLossCell(ms.amp.auto_mixed_precision(body, "O2"), nn.MSELoss()), data(6, 1, 3, 3)
    x[5] *= 900
    return trained(net, nn.SGD, x, data(6, 4))


@case("critical", 4, "*BatchNorm-op*", says="evaluation is spoilt", never="the weights", level=0, state="open")
def ms_moving_variance_overflows():
    x = data(6, 5)
    x[4] *= 1e21
    return trained(Net(squared_error, lambda: nn.BatchNorm1d(7)), nn.SGD, x, data(6, 4))


@case("critical", 0, "*Adam*", says="The optimizer", never="checkpoint|add a", level=0)
def ms_adam_has_no_epsilon_to_speak_of():
    def adam(weights, learning_rate):
        return nn.Adam(weights, learning_rate, eps=1e-60)

    x = data(6, 5)
    x[..., 2] = 0
    return trained(Net(squared_error), adam, x, data(6, 4))


def train(folder, name):
    build, dump, _ = CASES[name]
    ms.set_context(mode=ms.GRAPH_MODE)
    ms.set_seed(0)
    np.random.seed(0)
    net, step = build()
    losses = [float(step(number).asnumpy()) for number in range(dump["steps"])]
    write_truth(folder, name, losses, [p.name for p in net.get_parameters() if not np.isfinite(p.asnumpy()).all()])


def main(folder):
    """MindSpore reads its dump settings once, so each case has a process of its own."""
    for name, (_, dump, _) in CASES.items():
        if (folder / f"{name}.truth.json").exists():
            continue
        shutil.rmtree(folder / name, ignore_errors=True)
        common = {"dump_mode": 0, "path": str(folder / name), "net_name": "Net", "iteration": "all", "kernels": []}
        common |= {"input_output": dump["level"], "support_device": [0]}
        with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
            json.dump({"common_dump_settings": common, "e2e_dump_settings": {"enable": True, "trans_flag": True}}, file)
            file.flush()
            environment = os.environ | {"MINDSPORE_DUMP_CONFIG": file.name}
            subprocess.run([sys.executable, "-m", __spec__.name, str(folder), name], env=environment)


if __name__ == "__main__":
    train(Path(sys.argv[1]), sys.argv[2]) if len(sys.argv) > 2 else main(Path(sys.argv[1]))
