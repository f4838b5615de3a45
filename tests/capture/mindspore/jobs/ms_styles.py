"""One model, trained in each of MindSpore's styles: `ms_styles.py STYLE [FAULT]`.

The faults strike in step 4. `batch` puts a NaN into sample 5, `forward` takes the logarithm of a negative number,
and `backward` the slope of a root at zero.
"""

import sys

import mindspore as ms
import numpy as np
from mindspore import amp, nn, ops
from mindspore.experimental import optim
from ms_kit import fingerprint

STEPS, BAD_STEP = 7, 4


class Head(nn.Cell):
    def __init__(self):
        super().__init__()
        self.out = nn.Dense(8, 3)

    def construct(self, h, x):
        h = h * ops.log(x[:, :1] + 9)  # forward
        size = ops.sqrt(ops.square(h * x[:, 1:2]).sum(-1, keepdims=True))  # backward
        return self.out(h / (1 + size))


class Net(nn.Cell):
    def __init__(self):
        super().__init__()
        self.body = nn.SequentialCell(nn.Dense(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(p=0.1))
        self.head = Head()

    def construct(self, x):
        return self.head(self.body(x), x)  # batch


class Compiled(Net):
    @ms.jit
    def construct(self, x):
        return self.head(self.body(x), x)  # compiled


class ScalingStep(nn.TrainOneStepWithLossScaleCell):
    """MindSpore's own check for an overflow has no kernel for the CPU."""

    def get_overflow_status(self, status, compute_output):
        return ops.logical_not(ops.isfinite(ops.addn([each.sum() for each in compute_output])))


def batches(fault="", steps=STEPS, seed=0):
    x = np.random.default_rng(seed).normal(size=(steps, 8, 4)).astype("float32")
    y = x[..., :3].argmax(-1).astype("int32")
    if fault:
        column, value = {"batch": (2, np.nan), "forward": (0, -10), "backward": (1, 0)}[fault]
        x[BAD_STEP, 5, column] = value
    return [(ms.Tensor(a), ms.Tensor(b)) for a, b in zip(x, y, strict=True)]


def parts(kind=Net, rate=1e-2):
    ms.set_seed(0)
    net = kind().set_train()
    return net, nn.CrossEntropyLoss(), nn.Momentum(net.trainable_params(), rate, 0.9)


def functional(net, loss_fn, optimizer, wrap=lambda function: function):
    def forward(x, y):
        logits = net(x)
        return loss_fn(logits, y), logits

    grad_fn = wrap(ms.value_and_grad(forward, None, optimizer.parameters, has_aux=True))

    def step(x, y):
        (loss, _), gradients = grad_fn(x, y)
        optimizer(gradients)
        return loss

    return step


def scaling(net, loss_fn, optimizer):
    scaler = amp.DynamicLossScaler(2**10, 2, 100)

    def forward(x, y):
        return scaler.scale(loss_fn(net(x), y))

    grad_fn = ms.value_and_grad(forward, None, optimizer.parameters)

    def step(x, y):
        loss, gradients = grad_fn(x, y)
        loss, is_finite = scaler.unscale(loss), amp.all_finite(gradients)
        if is_finite:
            optimizer(scaler.unscale(gradients))
        scaler.adjust(is_finite)
        return loss

    return step


def cell(net, loss_fn, optimizer, **options):
    return nn.TrainOneStepCell(nn.WithLossCell(net, loss_fn), optimizer, **options)


def scaling_cell(net, loss_fn, optimizer):
    train = ScalingStep(nn.WithLossCell(net, loss_fn), optimizer, nn.DynamicLossScaleUpdateCell(2**10, 2, 100))
    return lambda x, y: train(x, y)[0]


def fixed_scale(net, loss_fn, optimizer):
    manager = amp.FixedLossScaleManager(128.0, drop_overflow_update=False)
    return amp.build_train_network(net, optimizer, loss_fn, loss_scale_manager=manager)


def dataset(data):
    rows = [(x.asnumpy(), y.asnumpy()) for x, y in data]
    return ms.dataset.GeneratorDataset(rows, ["x", "y"], shuffle=False)


STYLES = {
    "functional": functional,
    "experimental": functional,
    "jit_construct": functional,
    "jit_gradients": lambda *given: functional(*given, wrap=ms.jit),
    "jit_step": lambda *given: ms.jit(functional(*given)),
    "cell": cell,
    "fixed_scale": fixed_scale,
    "scaling": scaling,
    "jit_scaling": lambda *given: ms.jit(scaling(*given)),
    "scaling_cell": scaling_cell,
}

if __name__ == "__main__":
    style, data = sys.argv[1], batches(*sys.argv[2:])
    if style.startswith("graph_"):
        ms.set_context(mode=ms.GRAPH_MODE)
    style = style.removeprefix("graph_")
    net, loss_fn, optimizer = parts(Compiled if style == "jit_construct" else Net)
    if style == "experimental":
        optimizer = optim.SGD(net.trainable_params(), 1e-2, momentum=0.9)
    elif style == "fixed_scale":
        optimizer = nn.Momentum(net.trainable_params(), 1e-2, 0.9, loss_scale=128.0)
    losses = []
    if style in ("model", "sink"):
        note = ms.train.LambdaCallback(on_train_step_end=lambda run: losses.append(run.original_args().net_outputs))
        ms.Model(net, loss_fn, optimizer).train(1, dataset(data), [note], dataset_sink_mode=style == "sink")
    else:
        step = STYLES[style](net, loss_fn, optimizer)
        losses += [step(x, y) for x, y in data]
    print("LOSSES", *map(float, losses))
    fingerprint(losses, net, optimizer)
