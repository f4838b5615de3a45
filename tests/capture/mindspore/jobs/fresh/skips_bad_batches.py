"""The job drops a batch whose loss is bad. Its forward pass counts, logs, draws and keeps an average."""

import mindspore as ms
import numpy as np
from mindspore import nn, ops
from ms_kit import fingerprint

ms.set_seed(0)
rng = np.random.default_rng(0)


class Net(nn.Cell):
    def __init__(self):
        super().__init__()
        self.body = nn.SequentialCell(nn.Dense(4, 8), nn.BatchNorm1d(8), nn.Dropout(p=0.3), nn.Dense(8, 1))
        self.average = ms.Parameter(ms.Tensor(0.0), requires_grad=False)
        self.seen = ms.Parameter(ms.Tensor(0.0), requires_grad=False)
        self.calls, self.log = 0, []

    def construct(self, x, y):
        self.calls += 1
        self.log.append(np.random.rand())
        print("forward", self.calls)
        self.average.set_data(0.9 * self.average + 0.1 * x.mean())
        ops.assign_add(self.seen, 8.0)
        out = self.body(x + 0.1 * ops.randn(8, 4) + rng.normal())
        return ops.square(ops.dropout(out, 0.2) - ops.sqrt(y)).mean()  # origin 2


net = Net().set_train()
optimizer = nn.SGD(net.trainable_params(), 0.01)
grad_fn = ms.value_and_grad(net, None, optimizer.parameters)
for step in range(6):
    y = np.full((8, 1), -1 if step == 2 else 1, "f4")
    loss, gradients = grad_fn(ms.Tensor(rng.normal(size=(8, 4)), ms.float32), ms.Tensor(y))
    if ops.isfinite(loss):
        optimizer(gradients)
fingerprint(net, [net.calls, net.log, rng.random()])
