"""Three micro-batches to an update. The second of iteration 2 has no valid target."""

import mindspore as ms
import numpy as np
from mindspore import nn, ops
from ms_kit import fingerprint

ms.set_seed(0)
rng = np.random.default_rng(0)

net = nn.Dense(4, 1).set_train()
optimizer = nn.SGD(net.trainable_params(), 0.01)


def forward(x, valid):
    errors = ops.square(net(x)[:, 0] - x[:, 0]) * valid
    return errors.sum() / valid.sum() / 3  # origin 2


grad_fn = ms.value_and_grad(forward, None, optimizer.parameters)
for step in range(4):
    total = [ops.zeros_like(each) for each in optimizer.parameters]
    for part in range(3):
        valid = ops.ones(8) * float((step, part) != (2, 1))
        _, gradients = grad_fn(ms.Tensor(rng.normal(size=(8, 4)), ms.float32), valid)
        total = [a + b for a, b in zip(total, gradients)]
    optimizer(tuple(total))
fingerprint(net)
