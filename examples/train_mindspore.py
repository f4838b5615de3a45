"""Trains a small classifier of made-up sentences. It has one bug, which docs/tutorial.md finds and mends."""

import mindspore
import numpy as np
from mindspore import Tensor, nn

WORDS, LENGTH, BATCH, STEPS = 50, 12, 16, 40


def batches():
    """Words are numbers, and 0 is padding. The label says whether most words are high ones."""
    random = np.random.default_rng(0)
    for step in range(STEPS):
        words = random.integers(1, WORDS, (BATCH, LENGTH))
        words[np.arange(LENGTH) >= random.integers(4, LENGTH + 1, (BATCH, 1))] = 0
        if step == 23:
            words[5] = 0  # An empty line, such as real data has.
        labels = 2 * (words > WORDS // 2).sum(1) > (words > 0).sum(1)
        yield Tensor(words, mindspore.int32), Tensor(labels, mindspore.int32)


class MeanPool(nn.Cell):
    def construct(self, vectors, mask):
        count = mask.sum(1)
        return (vectors * mask).sum(1) / count


class Classifier(nn.Cell):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(WORDS, 16)
        self.pool = MeanPool()
        self.head = nn.Dense(16, 2)

    def construct(self, words):
        mask = (words > 0).float().unsqueeze(-1)
        return self.head(self.pool(self.embed(words), mask))


mindspore.set_seed(0)
model = Classifier().set_train()
optimizer = nn.Adam(model.trainable_params(), learning_rate=0.03)
loss_and_gradients = mindspore.value_and_grad(nn.WithLossCell(model, nn.CrossEntropyLoss()), None, optimizer.parameters)
for step, (words, labels) in enumerate(batches()):
    loss, gradients = loss_and_gradients(words, labels)
    optimizer(gradients)
    if step % 10 == 9:
        print(f"iteration {step}: loss {loss.item():.2f}")
        mindspore.save_checkpoint(model, f"checkpoint-{step}.ckpt")
