"""A cell with a derivative of its own that divides by its input, behind a block that is recomputed."""

import mindspore as ms
import numpy as np
from mindspore import nn, ops
from ms_kit import fingerprint

ms.set_seed(0)
rng = np.random.default_rng(0)


class Magnitude(nn.Cell):
    def construct(self, x):
        return ops.abs(x)

    def bprop(self, x, out, dout):
        return (dout * x / out,)


class Net(nn.Cell):
    def __init__(self):
        super().__init__()
        self.block = nn.SequentialCell(nn.Dense(4, 8, has_bias=False), nn.Tanh())
        self.block.recompute()
        self.magnitude, self.out = Magnitude(), nn.Dense(8, 1)

    def construct(self, x):
        h = self.block(x)
        h = self.magnitude(h)  # origin 2
        return self.out(h).square().mean()


net = Net()
train = nn.TrainOneStepCell(net, nn.SGD(net.trainable_params(), 0.01)).set_train()
for step in range(4):
    x = rng.normal(size=(8, 4)).astype("f4")
    x[3] *= step != 2
    train(ms.Tensor(x))
fingerprint(net)
