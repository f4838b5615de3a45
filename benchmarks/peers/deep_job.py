"""A sound PyTorch job with 300 weights. Its targets are noise, so its loss is level and its steps can be repeated."""

import sys

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(self.norm(x)))) / 50


torch.manual_seed(int(sys.argv[2]))
model = nn.Sequential(*(Block() for _ in range(50)))
optimizer = torch.optim.AdamW(model.parameters(), 1e-4, foreach=True)
for _ in range(int(sys.argv[1])):
    optimizer.zero_grad()
    nn.functional.mse_loss(model(torch.randn(32, 8)), torch.randn(32, 8)).backward()
    optimizer.step()
