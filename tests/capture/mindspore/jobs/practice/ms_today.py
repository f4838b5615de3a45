"""MindSpore 2.10 as people use it: `ms_today.py STYLE [nan]`.

STYLE: pynative (value_and_grad, the default mode) | jit (the step under mindspore.jit) | jitfwd (only construct under jit)
       | model (Model.train, default mode) | modelgraph | sink (graph mode, dataset_sink_mode=True)
It is healthy unless `nan` is given. Then one pixel of sample 5 in batch 6 is NaN, and it reaches the loss and the weights.
"""

import sys

style, nan = sys.argv[1], "nan" in sys.argv[2:]
import mindspore as ms
import numpy as np
from mindspore import nn
from ms_kit import fingerprint

ms.set_device("CPU")
if style in ("modelgraph", "sink"):
    ms.set_context(mode=ms.GRAPH_MODE)
ms.set_seed(0)
rng = np.random.default_rng(0)
x = rng.normal(size=(16 * 10, 64)).astype("float32")
y = x[:, :10].argmax(1).astype("int32")
if nan:
    x[16 * 6 + 5, 7] = np.nan


class Net(nn.Cell):
    def __init__(self):
        super().__init__()
        self.fc1, self.norm, self.act, self.fc2 = nn.Dense(64, 32), nn.LayerNorm((32,)), nn.GELU(), nn.Dense(32, 10)

    def construct(self, x):
        return self.fc2(self.act(self.norm(self.fc1(x))))


class Jitted(Net):
    @ms.jit
    def construct(self, x):
        return self.fc2(self.act(self.norm(self.fc1(x))))


net = Jitted() if style == "jitfwd" else Net()
loss_fn, opt = nn.CrossEntropyLoss(), nn.AdamWeightDecay(net.trainable_params(), 1e-2)
data = ms.dataset.GeneratorDataset([(a, np.array(b)) for a, b in zip(x, y)], ["x", "y"], shuffle=False).batch(16)
if style in ("model", "modelgraph", "sink"):
    ms.Model(net, loss_fn, opt).train(1, data, callbacks=[ms.LossMonitor()], dataset_sink_mode=style == "sink")
    fingerprint(net, opt)
    sys.exit()


def forward(a, b):
    return loss_fn(net(a), b)


grad_fn = ms.value_and_grad(forward, None, opt.parameters)


def step(a, b):
    loss, grads = grad_fn(a, b)
    opt(grads)
    return loss


if style == "jit":
    step = ms.jit(step)
for i, (a, b) in enumerate(data.create_tuple_iterator(num_epochs=1)):
    print("step", i, "loss", float(step(a, b)))
fingerprint(net, opt)
