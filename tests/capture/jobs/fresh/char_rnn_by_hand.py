"""The tutorial's character RNN: a call for each letter, and an update through `.data`."""

import torch
from kit import fingerprint
from torch import nn


class RNN(nn.Module):
    def __init__(self):
        super().__init__()
        self.i2h, self.h2o = nn.Linear(6 + 8, 8), nn.Linear(8, 3)

    def forward(self, letter, hidden):
        letter = letter / letter.sum()  # origin 14
        hidden = torch.tanh(self.i2h(torch.cat((letter, hidden), 1)))
        return self.h2o(hidden).log_softmax(1), hidden


rnn, criterion = RNN(), nn.NLLLoss()
for step in range(18):
    line = torch.zeros(30, 1, 6)
    for at in range(30):
        if (step, at) != (14, 11):  # a letter that is not in the alphabet
            line[at][0][(at * step) % 6] = 1
    hidden = torch.zeros(1, 8)
    rnn.zero_grad()
    for at in range(line.size()[0]):
        output, hidden = rnn(line[at], hidden)
    criterion(output, torch.tensor([step % 3])).backward()
    for p in rnn.parameters():
        p.data.add_(p.grad.data, alpha=-0.005)
fingerprint(rnn)
