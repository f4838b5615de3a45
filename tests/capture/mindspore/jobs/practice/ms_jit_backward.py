"""MindSpore 2.10, default (PyNative) mode, `construct` under mindspore.jit, value_and_grad.
usage: ms_jit_backward.py [eval]       (eval: three evaluation batches after every second step)
TRUTH: steps count from 0.  In step 6 sample 5 is all zeros, so sqrt's slope is infinite in the BACKWARD pass of step 6 and the
weights are NaN when step 6 ends.  The last good step is 5."""

import sys

import mindspore as ms
import numpy as np
from mindspore import nn, ops
from ms_kit import fingerprint

ms.set_device("CPU")
ms.set_seed(0)


class Net(nn.Cell):
    def __init__(self):
        super().__init__()
        self.fc1, self.fc2 = nn.Dense(16, 8, has_bias=False), nn.Dense(8, 4)

    @ms.jit
    def construct(self, x):
        h = self.fc1(x)
        return self.fc2(h / (ops.sqrt((h * h).sum(-1, keepdims=True)) + 1e-6))


net, loss_fn = Net(), nn.CrossEntropyLoss()
opt = nn.AdamWeightDecay(net.trainable_params(), 1e-2)


def forward(a, b):
    return loss_fn(net(a), b)


grad_fn, rng = ms.value_and_grad(forward, None, opt.parameters), np.random.default_rng(0)
for step in range(9):
    x = rng.normal(size=(8, 16)).astype("float32")
    if step == 6:
        x[5] = 0
    loss, grads = grad_fn(ms.Tensor(x), ms.Tensor(x[:, :4].argmax(1).astype("int32")))
    opt(grads)
    print(
        "step",
        step,
        "loss",
        float(loss),
        "weights finite",
        all(np.isfinite(p.asnumpy()).all() for p in opt.parameters),
        flush=True,
    )
    if "eval" in sys.argv and step % 2:
        for _ in range(3):
            net(ms.Tensor(rng.normal(size=(8, 16)).astype("float32"))).asnumpy()
fingerprint(net, opt)
