"""Sharpness-aware minimisation: an optimizer that wraps another, with two passes for each update."""

import torch
from kit import fingerprint
from torch import nn


class SAM(torch.optim.Optimizer):
    def __init__(self, params, **settings):
        super().__init__(params, settings)
        self.base = torch.optim.SGD(self.param_groups, **settings)
        self.param_groups = self.base.param_groups

    @torch.no_grad()
    def first_step(self):
        weights = self.param_groups[0]["params"]
        scale = 0.05 / (torch.stack([p.grad.norm() for p in weights]).norm() + 1e-12)
        for p in weights:
            self.state[p]["old"] = p.data.clone()
            p.add_(p.grad * scale)
        self.zero_grad()

    @torch.no_grad()
    def second_step(self):
        for p in self.param_groups[0]["params"]:
            p.data = self.state[p]["old"]
        self.base.step()
        self.zero_grad()


def criterion(logits, target):
    return -(target * logits.softmax(1).log()).sum(1).mean()  # origin 12


model = nn.Sequential(nn.Linear(5, 12), nn.ReLU(), nn.Linear(12, 3))
opt = SAM(model.parameters(), lr=0.05, momentum=0.9)
xs = torch.randn(16, 8, 5)
xs[12, 4] *= 1e4
for x in xs:
    target = nn.functional.one_hot(x[:, :3].argmax(1), 3).float()
    criterion(model(x), target).backward()
    opt.first_step()
    criterion(model(x), target).backward()
    opt.second_step()
fingerprint(model)
