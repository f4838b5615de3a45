"""Data parallelism by hand, as in PyTorch's tutorial. On rank 1 a root-mean-square error is exactly 0."""

import torch
import torch.distributed as dist
from kit import fingerprint, on_ranks
from torch import nn


def train(rank):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 8, False), nn.Tanh(), nn.Linear(8, 1, False))
    opt = torch.optim.SGD(model.parameters(), 0.05)
    torch.manual_seed(1 + rank)
    for step in range(16):
        x = torch.randn(8, 3) * (step != 13 or rank == 0)
        opt.zero_grad()
        loss = torch.sqrt(nn.functional.mse_loss(model(x), x[:, :1]))  # origin 13 1
        loss.backward()
        for p in model.parameters():
            dist.all_reduce(p.grad.data)
            p.grad.data /= 2
        opt.step()
    fingerprint(model)


on_ranks(train, 2)
