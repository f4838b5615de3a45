"""A job that waits for its data, and whose optimizer lacks the first layer. It trains until it gets a line of input."""

import select
import sys
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Slow(Dataset):
    def __len__(self):
        return 10_000

    def __getitem__(self, index):
        time.sleep(0.05)
        return torch.randn(4)


model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
optimizer = torch.optim.SGD(model[2].parameters(), 0.01)
for step, x in enumerate(DataLoader(Slow(), 4)):
    model.zero_grad()
    nn.functional.mse_loss(model(x), x).backward()
    optimizer.step()
    if step == 3:
        torch.save(model.state_dict(), "model.pt")
    if select.select([sys.stdin], [], [], 0)[0]:
        break
