"""Adam's epsilon is 0 in float16, and one weight has a gradient of 0."""

import mindspore as ms
import numpy as np
from mindspore import nn, ops
from ms_kit import fingerprint

ms.set_seed(0)
rng = np.random.default_rng(0)

weight = ms.Parameter(ms.Tensor(rng.normal(size=4), ms.float16), name="weight")


class HalfAdam(nn.Optimizer):
    def construct(self, gradients):
        for each, gradient in zip(self.parameters, gradients):
            ops.assign(each, each - 0.01 * gradient / (ops.abs(gradient) + 1e-8))


optimizer = HalfAdam(0.01, [weight])
for step in range(4):
    x = ms.Tensor([1, 2, 3, step != 2], ms.float16)
    _, gradients = ms.value_and_grad(lambda x: (weight * x).sum(), None, optimizer.parameters)(x)
    optimizer(gradients)  # origin 2
fingerprint([weight])
