"""The originals of the pairs in ports.py."""

import torch
import torch._dynamo  # every optimizer imports it
from torch import nn
from torch.nn import functional as F

from benchmarks.pairs import ports
from benchmarks.pairs.truth import Pair, make
from dumpwatch import capture


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1, self.norm, self.act = nn.Linear(16, 32), nn.LayerNorm(32), nn.GELU()
        self.fc2, self.head = nn.Linear(32, 32), nn.Linear(32, 5)

    def forward(self, x):
        x = self.act(self.norm(self.fc1(x)))
        return self.head(x + torch.tanh(self.fc2(x)))


class Cnn(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.bn, self.act = nn.Conv2d(3, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4), nn.LeakyReLU()
        self.conv2, self.pool, self.head = nn.Conv2d(4, 6, 3, 2, 1), nn.MaxPool2d(2), nn.Linear(24, 5)

    def forward(self, x):
        return self.head(self.pool(F.relu(self.conv2(self.act(self.bn(self.conv1(x)))))).flatten(1))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(32, 32) for _ in range(4))

    def forward(self, x):
        q, k, v = (each(x).unflatten(-1, (4, 8)).transpose(1, 2) for each in (self.q, self.k, self.v))
        return self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.ln1, self.attn, self.ln2 = nn.LayerNorm(32), Attention(), nn.LayerNorm(32)
        self.up, self.act, self.down = nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32)

    def forward(self, x):
        x = x + self.attn(self.ln1(x))
        return x + self.down(self.act(self.up(self.ln2(x))))


class Gpt(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.blocks = nn.Embedding(ports.WORDS, 32), nn.Sequential(Block(), Block())
        self.head = nn.Linear(32, ports.WORDS)

    def forward(self, ids):
        return self.head(self.blocks(self.tokens(ids))).flatten(0, 1)


def train(folder, rank, settings):
    torch.set_num_threads(1)
    capture.start(folder, "0-1")
    model = {"mlp": Mlp, "cnn": Cnn, "gpt": Gpt}[settings["model"]]()
    for path, module in model.named_modules():
        for weight in module.parameters(False) if "Norm" not in type(module).__name__ else ():
            weight.data = torch.from_numpy(ports.initial(path, tuple(weight.shape)))
    weights = model.parameters()
    optimizer = (
        torch.optim.SGD(weights, 0.05, 0.9) if settings["optimizer"] == "sgd" else torch.optim.Adam(weights, 3e-3)
    )
    for step in range(ports.STEPS):
        x, y = map(torch.from_numpy, ports.batch(settings["model"], step))
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    make({name: Pair(each.base, None, None) for name, each in ports.PAIRS.items()}, train)
