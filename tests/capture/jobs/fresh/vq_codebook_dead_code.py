"""A vector quantiser keeps its codebook as a moving average, and divides by a count that has been reset to 0."""

import torch
from kit import fingerprint
from torch import nn


class Quantiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("codes", torch.randn(6, 4))
        self.register_buffer("sums", self.codes.clone())
        self.register_buffer("counts", torch.ones(6))

    def forward(self, z):
        chosen = nn.functional.one_hot(torch.cdist(z.detach(), self.codes).argmin(1), 6).float()
        self.counts.mul_(0.9).add_(chosen.sum(0), alpha=0.1)
        self.sums.mul_(0.9).add_(chosen.T @ z.detach(), alpha=0.1)
        self.codes.copy_(self.sums / self.counts[:, None])  # origin 12
        return z + (chosen @ self.codes - z).detach()


model = nn.Sequential(nn.Linear(5, 4), Quantiser(), nn.Linear(4, 5))
model[1].codes[5] = model[1].sums[5] = 50
opt = torch.optim.Adam(model.parameters(), 1e-3)
for step in range(16):
    if step == 12:
        model[1].counts.zero_()
    x = torch.randn(16, 5)
    opt.zero_grad()
    (model(x) - x).pow(2).mean().backward()
    opt.step()
fingerprint(model)
