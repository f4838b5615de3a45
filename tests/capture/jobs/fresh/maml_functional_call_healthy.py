"""Meta-learning with `functional_call` and an inner loop of second order. Nothing is wrong."""

import torch
from kit import fingerprint
from torch import nn
from torch.func import functional_call

net = nn.Sequential(nn.Linear(1, 16), nn.ReLU(), nn.Linear(16, 1))
opt = torch.optim.Adam(net.parameters(), 1e-3)
for step in range(30):
    opt.zero_grad()
    for task in range(3):
        x, phase = torch.rand(20, 1) * 6, torch.rand(())
        y, weights = torch.sin(x + phase), dict(net.named_parameters())
        for _ in range(2):
            inner = (functional_call(net, weights, x[:10]) - y[:10]).pow(2).mean()
            slopes = torch.autograd.grad(inner, list(weights.values()), create_graph=True)
            weights = {name: w - 0.01 * g for (name, w), g in zip(weights.items(), slopes)}
        (functional_call(net, weights, x[10:]) - y[10:]).pow(2).mean().backward()
    opt.step()
fingerprint(net)
