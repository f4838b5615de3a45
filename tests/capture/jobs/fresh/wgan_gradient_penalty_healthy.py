"""WGAN-GP: the critic steps every time, and the generator every third time. Nothing is wrong."""

import torch
from kit import fingerprint
from torch import nn

G = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.ReLU(True), nn.Linear(16, 2))
D = nn.Sequential(nn.Linear(2, 16), nn.LeakyReLU(0.2, True), nn.Linear(16, 1))
opt_g, opt_d = (torch.optim.Adam(net.parameters(), 1e-3, (0.5, 0.9)) for net in (G, D))
for step in range(60):
    real, z = torch.randn(32, 2) + 2, torch.randn(32, 4)
    opt_d.zero_grad()
    fake = G(z)
    mix = torch.lerp(real, fake.data, torch.rand(32, 1)).requires_grad_(True)
    (slope,) = torch.autograd.grad(D(mix), mix, torch.ones(32, 1), create_graph=True)
    (D(fake).mean() - D(real).mean() + 10 * (slope.norm(2, dim=1) - 1).pow(2).mean()).backward()
    opt_d.step()
    opt_g.zero_grad()
    if step % 3 == 0:
        (-D(G(z)).mean()).backward()
        opt_g.step()
fingerprint(G, D)
