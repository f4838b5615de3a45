"""The loss holds a derivative by the input."""

import mindspore as ms
import numpy as np
from mindspore import nn, ops
from ms_kit import fingerprint

ms.set_seed(0)
rng = np.random.default_rng(0)

net = nn.SequentialCell(nn.Dense(1, 8), nn.Tanh(), nn.Dense(8, 1)).set_train()
optimizer = nn.SGD(net.trainable_params(), 0.01)


def forward(x):
    return ops.square(ms.grad(net)(x) - ops.cos(x)).mean()


grad_fn = ms.value_and_grad(forward, None, optimizer.parameters)
for step in range(4):
    optimizer(grad_fn(ms.Tensor(rng.normal(size=(8, 1)), ms.float32))[1])
fingerprint(net)
