"""The commonest report of all: plain SGD on features that nobody has scaled, whole batch, until the loss overflows."""

import torch
from kit import fingerprint
from torch import nn

x = torch.rand(50, 3) * 100
y = x.sum(1, keepdim=True)
model = nn.Linear(3, 1)
criterion, optimizer = nn.MSELoss(), torch.optim.SGD(model.parameters(), 0.001)
for _ in range(60):
    loss = criterion(model(x), y)  # origin 14
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
fingerprint(model)
