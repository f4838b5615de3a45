"""A graph network whose batch is an object. One graph has an isolated node, whose degree is 0."""

import types

import torch
from kit import fingerprint
from torch import nn


class Conv(nn.Module):
    def __init__(self, a, b):
        super().__init__()
        self.lin = nn.Linear(a, b)

    def forward(self, x, edges):
        degree = torch.zeros(len(x)).index_add_(0, edges[1], torch.ones(edges.size(1)))
        total = torch.zeros(len(x), x.size(1)).index_add_(0, edges[1], x[edges[0]])
        return self.lin(total / degree[:, None])  # origin 15


class Gnn(nn.Module):
    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList([Conv(4, 8), Conv(8, 2)])

    def forward(self, graph):
        graph.x = self.convs[0](graph.x, graph.edges).relu()
        return self.convs[1](graph.x, graph.edges)


def graph(step):
    ring = torch.arange(9 if step == 15 else 10)
    return types.SimpleNamespace(
        x=torch.randn(10, 4), edges=torch.stack([ring, ring.roll(1)]), y=torch.randint(2, (10,))
    )


model = Gnn()
opt = torch.optim.Adam(model.parameters(), 0.01)
for step in range(18):
    g = graph(step)
    opt.zero_grad()
    nn.CrossEntropyLoss()(model(g), g.y).backward()
    opt.step()
fingerprint(model)
