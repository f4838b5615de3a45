"""A backward pass for each task through one shared graph, with learned task weights outside the model."""

import torch
from kit import fingerprint
from torch import nn
from torch.nn import functional as F

trunk, heads = nn.Sequential(nn.Linear(5, 8), nn.GELU()), [nn.Linear(8, 3), nn.Linear(8, 1)]
log_variances = torch.zeros(2, requires_grad=True)
optimizer = torch.optim.Adam([*trunk.parameters(), *(p for head in heads for p in head.parameters()), log_variances])
for step in range(15):
    x = torch.randn(8, 5)
    depth, valid = x[:, :1].abs(), (torch.arange(8) % 2 == 0) & (step != 12)
    optimizer.zero_grad()
    shared = trunk(x)
    first = F.cross_entropy(heads[0](shared), x[:, :3].argmax(1))
    (first * torch.exp(-log_variances[0]) + log_variances[0]).backward(retain_graph=True)
    second = F.l1_loss(heads[1](shared)[valid], depth[valid])  # origin 12
    (second * torch.exp(-log_variances[1]) + log_variances[1]).backward()
    optimizer.step()
fingerprint(trunk, heads, log_variances)
