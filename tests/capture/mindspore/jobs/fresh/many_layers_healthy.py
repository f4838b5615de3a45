"""Most kinds of layer, with indexing, writes in place and draws. Its first step is traced as it runs."""

import mindspore as ms
import numpy as np
from mindspore import mint, nn, ops
from ms_kit import fingerprint

ms.set_seed(0)
rng = np.random.default_rng(0)


class Zoo(nn.Cell):
    def __init__(self):
        super().__init__()
        self.conv = nn.SequentialCell(
            nn.Conv2d(1, 4, 3),
            nn.BatchNorm2d(4),
            nn.ReLU(),
            nn.MaxPool2d(2, 2),
            nn.Conv2dTranspose(4, 2, 2),
            nn.GroupNorm(1, 2),
            nn.AvgPool2d(2, 2),
            nn.Flatten(),
        )
        self.words = nn.Embedding(20, 8)
        self.encoder = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
        self.gru = nn.GRU(8, 8, batch_first=True)
        self.position = ms.Parameter(ms.Tensor(rng.normal(size=(5, 8)), ms.float32))
        self.calls = ms.Parameter(ms.Tensor(0.0), requires_grad=False)
        self.out = nn.Dense(16, 3)

    def construct(self, image, tokens):
        ops.assign_add(self.calls, 1.0)
        mask = ops.triu(ops.full((5, 5), float("-inf"), dtype=ms.float32), 1)
        text = self.encoder(self.words(tokens) + self.position[:5], mask)
        text = self.gru(text)[0][:, -1]
        text += ops.randn(*text.shape) * 0.01
        text[:, 0] = 0
        both = ops.cat([self.conv(image), mint.nn.functional.silu(text)], 1)
        both = ops.stack(both.split(8, 1), 1).transpose(0, 2, 1).reshape(-1, 16)
        both = ops.where(both > 3, ops.stop_gradient(both), both).astype(ms.float16).float().clamp(-5, 5)
        return self.out(ops.dropout(both, 0.1) * 2**-0.5)


net = Zoo().set_train()
groups = [
    {"params": net.encoder.trainable_params(), "lr": 1e-3},
    {"params": [p for p in net.trainable_params() if "encoder" not in p.name]},
]
optimizer = nn.SGD(groups, nn.CosineDecayLR(0.0, 0.1, 10))
grad_fn = ms.value_and_grad(lambda a, b, y: ops.cross_entropy(net(a, b), y), None, optimizer.parameters)
losses = []
for step in range(4):
    image, tokens = ms.Tensor(rng.normal(size=(4, 1, 8, 8)), ms.float32), ms.Tensor(rng.integers(20, size=(4, 5)))
    loss, gradients = grad_fn(image, tokens, ms.Tensor(rng.integers(3, size=4), ms.int32))
    optimizer(ops.clip_by_global_norm(gradients, 1.0))
    losses.append(loss)
fingerprint(losses, net, optimizer)
