"""One label needs more frames than there are, because of its repeats; zero_infinity is False."""

import torch
from torch import nn

STEPS = 10


def build():
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 5), nn.LogSoftmax(-1))
    criterion = nn.CTCLoss(zero_infinity=False)
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    x, labels = torch.randn(STEPS, 6, 3, 4), torch.tensor([1, 2, 3, 4]).repeat(STEPS, 3, 1)
    labels[5, 1] = 2
    frames, lengths = torch.full((3,), 6), torch.full((3,), 4)

    def step(i):
        optimizer.zero_grad()
        loss = criterion(model(x[i]), labels[i], frames, lengths)
        loss.backward()
        optimizer.step()
        return loss

    return model, optimizer, step
