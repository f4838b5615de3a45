"""No cell and no optimizer: two parameters, and a step size that is too large for the variance."""

import mindspore as ms
import numpy as np
from mindspore import ops
from ms_kit import fingerprint

ms.set_seed(0)
rng = np.random.default_rng(0)

mean, variance = ms.Parameter(ms.Tensor([0.0]), name="mean"), ms.Parameter(ms.Tensor([1.0]), name="variance")


def forward(x):
    size = ops.log(variance)  # origin 3
    return (size + ops.square(x - mean) / variance).mean()


for step in range(5):
    loss, gradients = ms.value_and_grad(forward, None, (mean, variance))(
        ms.Tensor(rng.normal(size=16) * 0.01, ms.float32)
    )
    for weight, gradient in zip((mean, variance), gradients):
        ops.assign_sub(weight, 0.25 * gradient)
fingerprint([mean, variance])
