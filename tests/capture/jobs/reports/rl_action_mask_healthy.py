"""Illegal actions get logits of minus infinity before a Categorical. Early batches have no illegal action."""

import torch
from torch import nn


def build():
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 5))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    observed, advantage = torch.randn(12, 8, 4), torch.randn(12, 8)
    legal = torch.rand(12, 8, 5) > 0.4
    legal[..., 0] = legal[:2] = True
    action = torch.multinomial(legal.view(-1, 5).float(), 1).view(12, 8)

    def step(i):
        optimizer.zero_grad()
        policy = torch.distributions.Categorical(logits=model(observed[i]).masked_fill(~legal[i], -torch.inf))
        loss = -(policy.log_prob(action[i]) * advantage[i]).mean() - 0.01 * policy.entropy().mean()
        loss.backward()
        optimizer.step()
        return loss

    return model, optimizer, step
