"""The model is compiled from its bytecode."""

import mindspore as ms
import numpy as np
from mindspore import nn, ops
from ms_kit import fingerprint

ms.set_seed(0)
rng = np.random.default_rng(0)


class Net(nn.Cell):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Dense(4, 8), nn.Dense(8, 1)

    @ms.jit(capture_mode="bytecode")
    def construct(self, x):
        scale = ops.exp(x[:, :1])  # origin 2
        return self.second(ops.relu(self.first(x)) * scale)


net = Net().set_train()
optimizer = nn.SGD(net.trainable_params(), 0.01)
grad_fn = ms.value_and_grad(lambda x: net(x).square().mean(), None, optimizer.parameters)
for step in range(4):
    optimizer(grad_fn(ms.Tensor(rng.normal(size=(8, 4)) + 200 * (step == 2), ms.float32))[1])
fingerprint(net)
