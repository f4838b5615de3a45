"""A physics-informed network differentiates twice by its input. A collocation point falls on the axis r = 0."""

import torch
from kit import fingerprint
from torch import nn

net = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 1))
opt = torch.optim.Adam(net.parameters(), 1e-3)
for step in range(16):
    r = (torch.linspace(0.1, 1, 10) - (0.1 if step == 11 else 0.0)).unsqueeze(1).requires_grad_()
    u = net(r)
    (du,) = torch.autograd.grad(u.sum(), r, create_graph=True)
    (ddu,) = torch.autograd.grad(du.sum(), r, create_graph=True)
    residual = ddu + du / r + 1  # origin 11
    opt.zero_grad()
    residual.pow(2).mean().backward()
    opt.step()
fingerprint(net)
