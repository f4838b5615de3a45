"""Raw tensors and no module: a whitening by eigenvectors, whose slope is undefined where two eigenvalues are equal."""

import torch
from kit import fingerprint

scale = torch.ones(3, requires_grad=True)
opt = torch.optim.Adagrad([scale], 0.01)
for step in range(16):
    x = torch.randn(20, 3) * torch.tensor([1.0, step != 13, step != 13])
    covariance = (x * scale).T @ (x * scale) / 20 + 0.1 * torch.eye(3)
    values, vectors = torch.linalg.eigh(covariance)  # origin 13
    loss = ((x @ vectors / values.sqrt() @ vectors.T) - x).pow(2).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
fingerprint(scale)
