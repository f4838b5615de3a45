"""Rank 1 makes a NaN gradient at a zero distance; DDP's own all-reduce and the clipping spread it everywhere."""

import torch
from torch import nn

RANKS = 2
STEPS = 8


def build():
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3)))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    rank = torch.distributed.get_rank()
    torch.manual_seed(1 + rank)
    x = torch.randn(STEPS, 12, 4)
    if rank == 1:
        x[4, 6] = x[4, 0]

    def step(i):
        optimizer.zero_grad()
        left, right = model(x[i]).chunk(2)
        distance = torch.sqrt((left - right).pow(2).sum(1))
        loss = (distance - 1).abs().mean()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        return loss

    return model, optimizer, step
