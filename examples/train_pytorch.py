"""Trains a small classifier of made-up sentences. It has one bug, which docs/tutorial.md finds and mends."""

import torch
from torch import nn

WORDS, LENGTH, BATCH, STEPS = 50, 12, 16, 40


def batches():
    """Words are numbers, and 0 is padding. The label says whether most words are high ones."""
    for step in range(STEPS):
        words = torch.randint(1, WORDS, (BATCH, LENGTH))
        words[torch.arange(LENGTH) >= torch.randint(4, LENGTH + 1, (BATCH, 1))] = 0
        if step == 23:
            words[5] = 0  # An empty line, such as real data has.
        yield words, (2 * (words > WORDS // 2).sum(1) > (words > 0).sum(1)).long()


class MeanPool(nn.Module):
    def forward(self, vectors, mask):
        count = mask.sum(1)
        return (vectors * mask).sum(1) / count


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(WORDS, 16)
        self.pool = MeanPool()
        self.head = nn.Linear(16, 2)

    def forward(self, words):
        mask = (words > 0).float().unsqueeze(-1)
        return self.head(self.pool(self.embed(words), mask))


torch.manual_seed(0)
model = Classifier()
optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
for step, (words, labels) in enumerate(batches()):
    loss = nn.functional.cross_entropy(model(words), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 10 == 9:
        print(f"iteration {step}: loss {loss.item():.2f}")
        torch.save(model.state_dict(), f"checkpoint-{step}.pt")
