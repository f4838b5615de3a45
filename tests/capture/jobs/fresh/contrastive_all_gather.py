"""CLIP-style training on two ranks, which gather each other's features. Rank 1 normalises a blank sample by hand."""

import torch
import torch.distributed as dist
from kit import fingerprint, on_ranks
from torch import nn


def train(rank):
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(
        nn.Sequential(nn.Linear(6, 8, False), nn.GELU(), nn.Linear(8, 4, False))
    )
    opt = torch.optim.AdamW(model.parameters(), 1e-3)
    torch.manual_seed(1 + rank)
    data = torch.randn(16, 4, 6)
    data[12, 1] *= rank != 1
    for x in data:
        z = model(x)
        z = z / z.norm(dim=1, keepdim=True)  # origin 12 1
        others = [torch.zeros_like(z) for _ in range(2)]
        dist.all_gather(others, z.detach())
        others[rank] = z
        loss = nn.functional.cross_entropy(z @ torch.cat(others).T / 0.1, torch.arange(4) + 4 * rank)
        opt.zero_grad()
        loss.backward()
        opt.step()
    fingerprint(model)


on_ranks(train, 2)
