"""Train one run of the plan with MindSpore's dump on: `python -m benchmarks.models.train_mindspore FOLDER RUN`."""

import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import mindspore as ms
import numpy as np
from mindspore import nn, ops

from benchmarks.models import plan
from benchmarks.models.plan import CLASSES, EPOCH, FEATURES, TOKENS, VOCABULARY, WIDTH


def conv():
    first = [nn.Conv2d(1, 4, 3, has_bias=True), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2, 2)]
    return nn.SequentialCell([*first, nn.Conv2d(4, 3, 3, pad_mode="valid"), nn.ReLU(), nn.Flatten(), nn.Dropout(p=0.1)])


class Recurrent(nn.Cell):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 8, embedding_table=ms.common.initializer.Normal(1.0))
        self.lstm = nn.LSTM(8, WIDTH, batch_first=True)

    def construct(self, x):
        return self.lstm(self.embedding(x))[0].mean(1)


class Attention(nn.Cell):
    def __init__(self):
        super().__init__()
        self.project, self.norm = nn.Dense(FEATURES, WIDTH), nn.LayerNorm((WIDTH,))
        self.query, self.value = (nn.Dense(WIDTH, WIDTH, has_bias=False) for _ in range(2))
        self.key = nn.Dense(WIDTH, WIDTH)  # softmax cancels its bias, whose gradient is therefore rounding noise
        self.mask = ms.Tensor(np.triu(np.full((TOKENS, TOKENS), -np.inf, np.float32), 1))
        self.scores = ops.BatchMatMul(transpose_b=True)

    def construct(self, x):
        x = self.project(x)
        normed = self.norm(x)
        weights = ops.softmax(self.scores(self.query(normed), self.key(normed)) * 0.3 + self.mask)
        return (x + ops.bmm(weights, self.value(normed))).mean(1)


class Net(nn.Cell):
    """A body, and the tail in which faults are injected."""

    def __init__(self, run):
        super().__init__()
        self.kind, self.gated = run.kind, run.kind in plan.GATED
        bodies = {"conv": conv, "recurrent": Recurrent, "attention": Attention}
        self.body = bodies.get(run.kind, lambda: nn.Dense(FEATURES, WIDTH))()
        # float16 would turn the large batch into an overflow, and that run is about a finite spike.
        if run.kind == "scaled" and run.fault != "large_batch":
            self.body.to_float(ms.float16)
        self.neck, self.rectifier = nn.Dense(WIDTH, WIDTH), nn.ReLU()
        if self.gated:
            self.gate, self.squash = nn.Dense(WIDTH, WIDTH), nn.Sigmoid() if run.kind == "attention" else nn.Tanh()
        self.gain = ms.Parameter(ops.ones(WIDTH, ms.float16 if run.fault == "rounded_gain" else ms.float32), "gain")
        regression = run.kind in plan.REGRESSIONS
        self.head = nn.Dense(WIDTH, 1 if regression else CLASSES)
        self.loss = nn.MSELoss() if regression else nn.SoftmaxCrossEntropyWithLogits(sparse=True, reduction="mean")
        if run.fault == "rate_burst":
            self.loss = nn.CrossEntropyLoss()  # the fused loss turns a large finite error into infinity

    def construct(self, x, side, y):
        x = self.rectifier(self.neck(self.body(x).astype(ms.float32)))
        if self.gated:
            x = self.squash(self.gate(x))
        x = x * self.gain.astype(ms.float32)
        if self.kind == "scaled":
            x = x + 0.1 * ops.sqrt(ops.square((x + 1) * side).sum(1, keepdims=True))
        elif self.kind == "recurrent":
            x = x * ops.exp(side - 1)
        else:
            x = x * ops.log(side + 2)
        return self.loss(self.head(x), y)


class Step(nn.Cell):
    def __init__(self, net, optimizer):
        super().__init__(auto_prefix=False)
        self.net, self.optimizer = net, optimizer
        self.gradients = ms.value_and_grad(net, None, optimizer.parameters)


class Clipping(Step):
    def construct(self, x, side, y):
        loss, gradients = self.gradients(x, side, y)
        return ops.depend(loss, self.optimizer(ops.clip_by_global_norm(gradients, 1.0)))


class Accumulating(Step):
    """Applies the sum of two steps' gradients in every second step."""

    def __init__(self, net, optimizer):
        super().__init__(net, optimizer)
        self.sums = optimizer.parameters.clone("sum", init="zeros")
        self.count = ms.Parameter(ms.Tensor(0, ms.int32), "count", requires_grad=False)

    def construct(self, x, side, y):
        loss, gradients = self.gradients(x, side, y)
        for index in range(len(gradients)):
            ops.assign_add(self.sums[index], gradients[index])
        ops.assign_add(self.count, ms.Tensor(1, ms.int32))
        if self.count % 2 == 0:
            self.optimizer(self.sums)
            for index in range(len(gradients)):
                ops.assign(self.sums[index], ops.zeros_like(gradients[index]))
        return loss


class Averaging(Step):
    """Data parallel. Where `alone` is 1, the gain takes this rank's own gradient."""

    def __init__(self, net, optimizer):
        super().__init__(net, optimizer)
        self.all_reduce = ops.AllReduce()
        self.is_gain = tuple(weight is net.gain for weight in optimizer.parameters)

    def construct(self, x, side, y, alone):
        loss, gradients = self.gradients(x, side, y)
        applied = ()
        for index in range(len(gradients)):
            mean = self.all_reduce(gradients[index]) / 2
            applied += (mean * (1 - alone) + gradients[index] * alone if self.is_gain[index] else mean,)
        return ops.depend(loss, self.optimizer(applied))


class Scaling(nn.TrainOneStepWithLossScaleCell):
    def get_overflow_status(self, status, gradients):
        """The stock test has no CPU kernel."""
        return ~ops.stack([ops.isfinite(gradient).all() for gradient in gradients]).all()


def stepper(run, net):
    def rates(base, warm_up=0):
        return [float(plan.rate(run, step, base, warm_up)) for step in range(run.steps)]

    weights = net.trainable_params()
    if run.kind == "conv":
        optimizer = nn.Momentum(weights, rates(1e-4 if run.fault == "rounded_gain" else 0.02), 0.9)
        return Averaging(net, optimizer) if run.ranks > 1 else nn.TrainOneStepCell(net, optimizer)
    if run.kind == "recurrent":
        return Clipping(net, nn.Adam(weights, 0.01))
    if run.kind == "attention":
        return Accumulating(net, nn.AdamWeightDecay(weights, rates(0.01, 4), weight_decay=0.01))
    # SGD would turn a spike into NaN within three steps.
    optimizer = (nn.Adam if run.fault == "large_batch" else nn.SGD)(weights, 0.02)
    return Scaling(net, optimizer, nn.DynamicLossScaleUpdateCell(2.0**21, 2, 25))


ORIGINS = {
    "nan_batch": ["inputs0", "*Conv2D-op*"],
    "large_batch": ["inputs0", "Default*body-Dense*"],
    "nan_log": ["Default*Net_Log-op*"],
    "inf_exp": ["Default*Net_Exp-op*"],
    "nan_weight": ["*head_weight", "Default*head-Dense_MatMul*"],
    "endless_overflow": ["*Sqrt*", "scale_sense"],
    "large_targets": ["y", "Default*loss-MSELoss*"],
    "rate_burst": ["*ApplyMomentum*", "*_weight", "*_bias", "*_gamma", "*_beta", "*gain"],
    "dead_relu": ["Default*rectifier-ReLU*"],
    "saturated_gate": ["*gate_weight", "*gate_bias", "*squash-*"],
    "rounded_gain": ["gain", "net_gain"],
    "unreduced_gain": ["gain", "net_gain"],
}


def train(run, folder):
    ms.set_context(mode=ms.GRAPH_MODE, device_target="CPU")
    ms.set_seed(run.seed)
    np.random.seed(run.seed)
    rank = 0
    if run.ranks > 1:
        ms.communication.init()
        rank = ms.communication.get_rank()
    net = Net(run)
    parameters = dict(net.parameters_and_names())
    step = stepper(run, net).set_train()
    held_out = plan.batches(run, evaluation=True)
    losses, times = [], []
    for number, batch in enumerate(plan.batches(run, rank)):
        if change := plan.damage(run, number):
            parameter = parameters[change[0]]
            parameter.set_data(ms.Tensor(parameter.asnumpy() + np.float32(change[1])))
        if run.ranks > 1:
            batch += (np.array(run.fault == "unreduced_gain" and number >= run.onset, np.float32),)
        loss = step(*map(ms.Tensor, batch))
        losses.append(float((loss[0] if isinstance(loss, tuple) else loss).asnumpy()))
        times.append(latest_iteration(folder, rank))
        if run.model == "conv" and (number + 1) % EPOCH == 0:
            net.set_train(False)
            for _ in range(2):
                net(*map(ms.Tensor, next(held_out))).asnumpy()
            net.set_train()
    if rank == run.ranks - 1:
        plan.write_truth(run, folder, losses, ORIGINS, times.__getitem__)


def latest_iteration(folder, rank):
    """The folder that the last training step went to: evaluation shifts the numbers."""
    return max(int(path.name) for path in Path(folder, f"rank_{rank}", "Net", "0").iterdir())


def launch_pair():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    group = os.environ | {"MS_WORKER_NUM": "2", "MS_SCHED_HOST": "127.0.0.1", "MS_SCHED_PORT": port}
    command = [sys.executable, "-m", __spec__.name, *sys.argv[1:]]
    members = [
        subprocess.Popen(command, env=group | {"MS_ROLE": f"MS_{role}"}) for role in ("WORKER", "WORKER", "SCHED")
    ]
    try:
        for member in members:
            member.wait(1800)
    finally:
        for member in members:
            member.kill()


def main(root, name):
    run, folder = plan.Run.named(name), Path(root, name).absolute()
    if run.ranks > 1 and "MS_ROLE" not in os.environ:
        launch_pair()
        return
    common = {"dump_mode": 0, "path": str(folder), "net_name": "Net", "iteration": "all", "input_output": 0}
    settings = {
        "common_dump_settings": common | {"kernels": [], "support_device": [0, 1]},
        "e2e_dump_settings": {"enable": True, "trans_flag": True},
    }
    with tempfile.NamedTemporaryFile("w", suffix=".json") as config:
        json.dump(settings, config)
        config.flush()
        os.environ["MINDSPORE_DUMP_CONFIG"] = config.name
        train(run, folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
