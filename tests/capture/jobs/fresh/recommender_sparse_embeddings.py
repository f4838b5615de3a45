"""Sparse gradients with an optimizer of their own, and a ranking loss that takes the logarithm of a sigmoid."""

import torch
from kit import fingerprint
from torch import nn


class Ranker(nn.Module):
    def __init__(self):
        super().__init__()
        self.users, self.items = nn.Embedding(20, 4, sparse=True), nn.Embedding(30, 4, sparse=True)
        self.price = nn.Linear(1, 1)

    def forward(self, user, item, price):
        return (self.users(user) * self.items(item)).sum(1) + self.price(price).squeeze(1)


model = Ranker()
sparse = torch.optim.SparseAdam([model.users.weight, model.items.weight])
dense = torch.optim.Adam(model.price.parameters())
for step in range(16):
    user, (liked, other), prices = torch.randint(20, (8,)), torch.randint(30, (2, 8)), torch.rand(2, 8, 1)
    if step == 12:
        prices[0, 0], prices[1, 1] = 1e6, 1e6
    margin = model(user, liked, prices[0]) - model(user, other, prices[1])
    loss = -margin.sigmoid().log().mean()  # origin 12
    model.zero_grad()
    loss.backward()
    sparse.step()
    dense.step()
fingerprint(model)
