"""The accumulator of MindSpore's tutorial, inside a compiled step of which every second call updates."""

import mindspore as ms
import numpy as np
from mindspore import nn, ops
from ms_kit import fingerprint

ms.set_seed(0)
rng = np.random.default_rng(0)

net = nn.Dense(4, 1).set_train()
optimizer = nn.SGD(net.trainable_params(), 0.01)


@ms.jit_class
class Accumulator:
    def __init__(self):
        self.sums = optimizer.parameters.clone(prefix="sum", init="zeros")
        self.zeros = optimizer.parameters.clone(prefix="zero", init="zeros")
        self.counter = ms.Parameter(ms.Tensor(1, ms.int32), "counter")
        self.optimizer, self.map = optimizer, ops.HyperMap()

    def __call__(self, gradients):
        self.map(ops.partial(ops.assign_add), self.sums, gradients)
        if self.counter % 2 == 0:
            self.optimizer(self.sums)
            self.map(ops.partial(ops.assign), self.sums, self.zeros)
        ops.assign_add(self.counter, ms.Tensor(1, ms.int32))
        return True


def forward(x, y):
    target = ops.log(y)  # origin 3
    return ops.square(net(x) - target).mean()


accumulator, grad_fn = Accumulator(), ms.value_and_grad(forward, None, optimizer.parameters)


@ms.jit
def step(x, y):
    loss, gradients = grad_fn(x, y)
    return ops.depend(loss, accumulator(gradients))


for call in range(10):
    step(ms.Tensor(rng.normal(size=(8, 4)), ms.float32), ops.ones((8, 1)) * (-1 if call == 6 else 1))
fingerprint(net)
