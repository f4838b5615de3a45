"""A model that differentiates inside its own forward pass: forces from an energy, with two atoms in one place."""

import torch
from kit import fingerprint
from torch import nn


class Forces(nn.Module):
    def __init__(self):
        super().__init__()
        self.energy = nn.Sequential(nn.Linear(1, 8), nn.SiLU(), nn.Linear(8, 1))

    def forward(self, positions):
        positions.requires_grad_(True)
        distances = (positions[1:] - positions[:-1]).pow(2).sum(1, keepdim=True).sqrt()
        energy = self.energy(1 / distances).sum()  # origin 12
        return energy, -torch.autograd.grad(energy, positions, create_graph=self.training)[0]


model = Forces()
optimizer = torch.optim.Adam(model.parameters())
for step in range(15):
    positions = torch.randn(6, 3)
    if step == 12:
        positions[3] = positions[2]
    energy, forces = model(positions)
    optimizer.zero_grad()
    (energy**2 + nn.functional.mse_loss(forces, torch.randn(6, 3))).backward()
    optimizer.step()
fingerprint(model)
