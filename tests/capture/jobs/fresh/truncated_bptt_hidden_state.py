"""A recurrent cell that is called once a token, and whose state lives in the module from one step to the next."""

import torch
from kit import fingerprint
from torch import nn


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.head, self.state = nn.GRUCell(3, 8), nn.Linear(8, 1), torch.zeros(4, 8)

    def forward(self, x):
        self.state = self.gru(torch.log1p(x), self.state)  # origin 12
        return self.head(self.state)


cell, series = Cell(), torch.rand(100, 4, 3)
series[62, 1, 0] = -3
opt = torch.optim.RMSprop(cell.parameters(), 1e-3)
for window in series.split(5):
    cell.state = cell.state.detach()
    loss = 0
    for x in window:
        loss += (cell(x) - x[:, :1]).abs().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
fingerprint(cell, cell.state)
