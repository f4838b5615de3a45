"""A VAE whose encoder returns a dataclass. One outlier batch drives the log-variance past what exp can hold."""

from dataclasses import dataclass

import torch
from kit import fingerprint
from torch import nn


@dataclass
class Posterior:
    mean: torch.Tensor
    logvar: torch.Tensor

    def sample(self):
        return self.mean + torch.randn_like(self.mean) * torch.exp(0.5 * self.logvar)  # origin 13


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(12, 16), nn.ReLU(), nn.Linear(16, 8))

    def forward(self, x):
        return Posterior(*self.net(x).chunk(2, -1))


encoder, decoder = Encoder(), nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 12))
opt = torch.optim.Adam(list(encoder.parameters()) + list(decoder.parameters()), 1e-3)
data = torch.randn(20, 16, 12)
data[13, 2] *= 1e5
for x in data:
    q = encoder(x)
    loss = (decoder(q.sample()) - x).pow(2).mean() + 0.5 * (q.mean**2 + q.logvar.exp() - q.logvar - 1).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
fingerprint(encoder, decoder)
