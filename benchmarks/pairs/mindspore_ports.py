"""The ports of the pairs in ports.py. A setting brings back one of MindSpore's own defaults, or makes a slip."""

import mindspore as ms
import numpy as np
from mindspore import nn, ops

from benchmarks.pairs import ports
from benchmarks.pairs.truth import make
from dumpwatch import capture

RENAMED = {"dense_in": "fc1", "dense_mid": "fc2", "classifier": "head"}


def norm(settings):
    return nn.LayerNorm((32,), epsilon=settings.get("epsilon", 1e-5))


class Mlp(nn.Cell):
    def __init__(self, settings):
        super().__init__()
        self.fc1, self.norm, self.act = nn.Dense(16, 32), norm(settings), nn.GELU(settings.get("approximate", False))
        self.fc2, self.head = nn.Dense(32, 32), nn.Dense(32, 5)

    def construct(self, x):
        x = self.act(self.norm(self.fc1(x)))
        return self.head(x + ops.tanh(self.fc2(x)))


class Renamed(nn.Cell):
    def __init__(self, settings):
        super().__init__()
        self.dense_in, self.ln = nn.Dense(16, 32), norm(settings)
        self.activation = nn.GELU(settings.get("approximate", False))
        self.dense_mid, self.squash, self.classifier = nn.Dense(32, 32), nn.Tanh(), nn.Dense(32, 5)

    def construct(self, x):
        x = self.activation(self.ln(self.dense_in(x)))
        return self.classifier(self.squash(self.dense_mid(x)) + x)


class Cnn(nn.Cell):
    def __init__(self, settings):
        super().__init__()
        self.conv1, self.bn = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4, momentum=settings.get("momentum", 0.9))
        self.act, mode = nn.LeakyReLU(settings.get("slope", 0.01)), settings.get("pad_mode", "pad")
        self.conv2 = nn.Conv2d(4, 6, 3, 2, mode, int(mode == "pad"), has_bias=True)
        self.pool, self.head = nn.MaxPool2d(2, 2), nn.Dense(24, 5)

    def construct(self, x):
        return self.head(ops.flatten(self.pool(ops.relu(self.conv2(self.act(self.bn(self.conv1(x))))))))


class Attention(nn.Cell):
    def __init__(self, settings):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Dense(32, 32) for _ in range(4))
        self.scale = settings.get("scale", 8**-0.5)
        self.mask = ms.Tensor(np.triu(np.full((ports.LENGTH, ports.LENGTH), -1e9, "f4"), 1))

    def construct(self, x):
        q, k, v = (each(x).reshape(8, -1, 4, 8).transpose(0, 2, 1, 3) for each in (self.q, self.k, self.v))
        scores = ops.matmul(q, k.transpose(0, 1, 3, 2)) * self.scale + self.mask
        return self.out(ops.matmul(ops.softmax(scores, -1), v).transpose(0, 2, 1, 3).reshape(x.shape))


class Block(nn.Cell):
    def __init__(self, settings):
        super().__init__()
        self.ln1, self.attn, self.ln2 = norm(settings), Attention(settings), norm(settings)
        self.up, self.act, self.down = nn.Dense(32, 64), nn.GELU(settings.get("approximate", False)), nn.Dense(64, 32)

    def construct(self, x):
        x = x + self.attn(self.ln1(x))
        return x + self.down(self.act(self.up(self.ln2(x))))


class Gpt(nn.Cell):
    def __init__(self, settings):
        super().__init__()
        self.tokens, self.blocks = nn.Embedding(ports.WORDS, 32), nn.SequentialCell(Block(settings), Block(settings))
        self.head = nn.Dense(32, ports.WORDS)

    def construct(self, ids):
        return self.head(self.blocks(self.tokens(ids))).reshape(-1, ports.WORDS)


def train(folder, rank, settings):
    ms.set_context(mode=ms.GRAPH_MODE if settings.get("graph") else ms.PYNATIVE_MODE)
    capture.start(folder, "0-1")
    net = (Renamed if settings.get("renamed") else {"mlp": Mlp, "cnn": Cnn, "gpt": Gpt}[settings["model"]])(settings)
    for path, cell in net.cells_and_names():
        for weight in cell.get_parameters(False) if "Norm" not in type(cell).__name__ else ():
            values = ports.initial(RENAMED.get(path, path), weight.shape)
            weight.set_data(ms.Tensor(values.T.copy() if path == settings.get("transposed") else values))
    weights = net.trainable_params()
    optimizer = {
        "sgd": lambda: nn.Momentum(weights, 0.05, 0.9),
        "adam": lambda: nn.Adam(weights, 3e-3),
        "decay": lambda: nn.AdamWeightDecay(weights, 3e-3, eps=1e-8),
    }[settings["optimizer"]]()
    loss = nn.CrossEntropyLoss(reduction=settings.get("reduction", "mean"))
    compiled = nn.TrainOneStepCell(nn.WithLossCell(net, loss), optimizer) if settings.get("graph") else None
    differentiate = ms.value_and_grad(lambda x, y: loss(net(x), y), None, weights)
    net.set_train()
    for step in range(ports.STEPS):
        x, y = ports.batch(settings["model"], step)
        x, y = ms.Tensor(x), ms.Tensor(y, ms.int32)
        if compiled is None:
            optimizer(differentiate(x, y)[1])
        else:
            compiled(x, y).asnumpy()


if __name__ == "__main__":
    make({name: each._replace(base=None) for name, each in ports.PAIRS.items()}, train)
