"""The tutorial's style transfer: the image is the weight, and the losses are layers that keep their values."""

import torch
from kit import fingerprint
from torch import nn


class ContentLoss(nn.Module):
    def __init__(self, target):
        super().__init__()
        self.target = target.detach()

    def forward(self, x):
        self.loss = (x - self.target).pow(2).mean().sqrt()  # origin 0
        return x


content, conv = torch.rand(1, 3, 8, 8), nn.Conv2d(3, 4, 3)
model = nn.Sequential(conv, probe := ContentLoss(conv(content))).eval().requires_grad_(False)
image = content.clone().requires_grad_()
optimizer = torch.optim.LBFGS([image], max_iter=3)


def closure():
    with torch.no_grad():
        image.clamp_(0, 1)
    optimizer.zero_grad()
    model(image)
    loss = probe.loss + image.var()
    loss.backward()
    return loss


for _ in range(4):
    optimizer.step(closure)
fingerprint(image)
