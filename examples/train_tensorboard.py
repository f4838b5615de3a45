"""Logs a small regression to TensorBoard. docs/how-to/tensorboard.md finds where its schedule goes wrong."""

import torch
from torch import nn
from torch.utils.tensorboard import SummaryWriter

torch.manual_seed(0)
model, truth = nn.Linear(8, 1), torch.randn(8, 1)
optimizer = torch.optim.Adam(model.parameters())
with SummaryWriter("logs") as writer:
    for step in range(600):
        rate = 3.0 if step == 400 else 0.03  # A slip in the schedule.
        optimizer.param_groups[0]["lr"] = rate
        inputs = torch.randn(256, 8)
        loss = nn.functional.mse_loss(model(inputs), inputs @ truth + 0.5 * torch.randn(256, 1))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        writer.add_scalar("train/loss", loss.item(), step)
        writer.add_scalar("train/lr", rate, step)
