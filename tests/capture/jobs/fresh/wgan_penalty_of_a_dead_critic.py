"""A gradient penalty whose norm has no epsilon, at a sample for which every unit of the critic is off."""

import torch
from kit import fingerprint
from torch import nn

critic = nn.Sequential(nn.Linear(6, 32, bias=False), nn.ReLU(), nn.Linear(32, 1))
optimizer = torch.optim.Adam(critic.parameters(), 1e-4, betas=(0.0, 0.9))
for step in range(15):
    real, fake, share = torch.randn(8, 6), torch.randn(8, 6), torch.rand(8, 1)
    real[2] *= step != 12
    fake[2] *= step != 12
    between = (share * real + (1 - share) * fake).requires_grad_(True)
    scores = critic(between)
    (slopes,) = torch.autograd.grad(scores, between, torch.ones_like(scores), create_graph=True, retain_graph=True)
    norms = torch.sqrt(torch.sum(slopes**2, dim=1))  # origin 12
    optimizer.zero_grad()
    (critic(fake).mean() - critic(real).mean() + 10 * ((norms - 1) ** 2).mean()).backward()
    optimizer.step()
fingerprint(critic)
