"""An LSTM over packed sequences, with a loss that is averaged over a mask. In one batch the mask is empty."""

import torch
from kit import fingerprint
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.out = nn.Embedding(30, 8, sparse=True), nn.Linear(16, 4)
        self.lstm = nn.LSTM(8, 8, 2, batch_first=True, dropout=0.1, bidirectional=True)

    def forward(self, tokens, lengths):
        packed = pack_padded_sequence(self.embed(tokens), lengths, batch_first=True, enforce_sorted=False)
        return self.out(pad_packed_sequence(self.lstm(packed)[0], batch_first=True, total_length=7)[0])


def masked_loss(logits, tags, mask):
    each = nn.functional.cross_entropy(logits.transpose(1, 2), tags, reduction="none")
    return (each * mask).sum() / mask.sum()  # origin 14


model = Tagger()
opt = torch.optim.SGD(model.parameters(), 0.1)
for step in range(18):
    tokens, lengths = torch.randint(30, (5, 7)), torch.randint(2, 8, (5,))
    mask = (torch.arange(7) < lengths[:, None]) & (step != 14)
    model.zero_grad()
    masked_loss(model(tokens, lengths), tokens % 4, mask.float()).backward()
    opt.step()
fingerprint(model)
