"""A detector returns a dictionary of losses, and a helper sums them. One box has no width."""

import math

import torch
from kit import fingerprint
from torch import nn


def encode(boxes, anchors):
    sizes = boxes[:, 2:] - boxes[:, :2]
    return torch.log(sizes / anchors)  # origin 11


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.AdaptiveAvgPool2d(1))
        self.size, self.kind = nn.Linear(4, 2), nn.Linear(4, 3)
        self.register_buffer("anchors", torch.tensor([2.0, 3.0]))

    def forward(self, images, targets):
        features = self.body(torch.stack(images)).flatten(1)
        wanted = encode(torch.cat([t["boxes"] for t in targets]), self.anchors)
        labels = torch.cat([t["labels"] for t in targets])
        return {
            "box": nn.functional.smooth_l1_loss(self.size(features), wanted),
            "kind": nn.functional.cross_entropy(self.kind(features), labels),
        }


def main():
    model = Detector()
    opt = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9)
    for step in range(16):
        images = [torch.rand(1, 6, 6) for _ in range(3)]
        right = 1.0 if step == 11 else 4.0
        targets = [{"boxes": torch.tensor([[1.0, 1.0, right, 5.0]]), "labels": torch.tensor([k])} for k in range(3)]
        losses = sum(loss for loss in model(images, targets).values())
        if not math.isfinite(losses.item()):
            print("Loss is not finite, stopping training")
            break
        opt.zero_grad()
        losses.backward()
        opt.step()
    fingerprint(model)


main()
