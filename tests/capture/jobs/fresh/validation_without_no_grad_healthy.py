"""Sloppy but sound: validation with gradients on, losses summed as tensors, warnings as errors, float64."""

import warnings

import torch
from kit import fingerprint
from torch import nn
from torch.autograd import Variable

warnings.simplefilter("error")
torch.set_default_dtype(torch.float64)
model = nn.Sequential(
    nn.utils.parametrizations.spectral_norm(nn.Linear(5, 16)), nn.Dropout(0.1), nn.Tanh(), nn.Linear(16, 1)
)
optimizer, criterion = torch.optim.RMSprop(model.parameters(), 0.003), nn.MSELoss()
x = torch.randn(70, 5)
y, history = x.sum(1, keepdim=True), []
for _ in range(8):
    model.train()
    total = 0
    for at, rows in enumerate(torch.randperm(50).split(8)):
        loss = criterion(model(Variable(x[rows])), Variable(y[rows]))
        (loss / 2).backward()
        total += loss
        if at % 2:  # the last micro-batch of an epoch is left for the next
            optimizer.step()
            optimizer.zero_grad()
    model.eval()
    missed = (model(x[50:]) - y[50:]).abs()
    history.append((total.item(), missed.mean().item(), missed[missed > 100].mean().item()))
fingerprint(model, history)
