"""Under amp level O2, with no scaler, a batch that float32 would survive overflows a float16 layer."""

import mindspore as ms
import numpy as np
from mindspore import nn


def build():
    net = nn.SequentialCell(nn.Dense(4, 8), nn.ReLU(), nn.Dense(8, 8), nn.BatchNorm1d(8), nn.Dense(8, 3))
    for layer in (net[0], net[2]):
        layer.weight.set_data(layer.weight * 150)
    net = ms.amp.auto_mixed_precision(net, "O2")
    model = nn.WithLossCell(net, nn.SoftmaxCrossEntropyWithLogits(sparse=True, reduction="mean"))
    optimizer = nn.Adam(model.trainable_params(), 1e-3)
    train = nn.TrainOneStepCell(model, optimizer).set_train()
    x, y = np.random.randn(10, 8, 4).astype("f4"), np.random.randint(3, size=(10, 8)).astype("i4")
    x[6] *= 12
    return model, optimizer, lambda i: train(ms.Tensor(x[i]), ms.Tensor(y[i]))
