"""A part of the loss is left in an attribute, and the model is used through its methods."""

import torch
from kit import fingerprint
from torch import nn
from torch.nn import functional as F


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.mu, self.sigma, self.kl = nn.Linear(6, 2), nn.Linear(6, 2), 0
        self.normal = torch.distributions.Normal(0, 1)

    def forward(self, x):
        mu, sigma = self.mu(x), F.softplus(self.sigma(x))
        self.kl = (sigma**2 + mu**2 - torch.log(sigma) - 0.5).sum()  # origin 12
        return mu + sigma * self.normal.sample(mu.shape)


class VAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = Encoder(), nn.Linear(2, 6)

    def reconstruct(self, x):
        return self.decoder.forward(self.encoder(x))


vae = VAE()
optimizer = torch.optim.Adam(vae.parameters())
xs = torch.randn(16, 8, 6)
xs[12, :2] = torch.tensor([[1e4], [-1e4]])
for x in xs:
    optimizer.zero_grad()
    loss = ((x - vae.reconstruct(x)) ** 2).sum() + vae.encoder.kl
    loss.backward()
    optimizer.step()
fingerprint(vae)
