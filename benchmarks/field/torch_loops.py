"""The models and training loops that the PyTorch cases share."""

import torch
from torch import nn


def perceptron(inputs=5, outputs=4, middle=()):
    return nn.Sequential(nn.Linear(inputs, 7), *middle, nn.Tanh(), nn.Linear(7, outputs))


def batches(*shape, steps=24):
    """Each is a tensor of its own, as from a loader."""
    return [torch.randn(*shape) for _ in range(steps)]


def classes(count, *shape, steps=24):
    return [torch.randint(count, shape) for _ in range(steps)]


def plain(model, optimizer, loss_of, before_update=lambda _: None):
    def step(number):
        optimizer.zero_grad()
        loss = loss_of(number)
        loss.backward()
        before_update(number)
        optimizer.step()
        return loss

    return model, step


def scaled(model, optimizer, loss_of, evaluations=(), scale=512.0):
    scaler = torch.amp.GradScaler("cpu", init_scale=scale)

    def step(number):
        model.train(number not in evaluations)
        with torch.set_grad_enabled(model.training), torch.autocast("cpu", torch.float16):
            loss = loss_of(number)
        if model.training:
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        return loss

    return model, step
