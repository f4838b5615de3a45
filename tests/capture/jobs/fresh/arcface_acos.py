"""ArcFace takes the arc cosine of a similarity. An embedding that equals its class's centre has no slope there."""

import torch
from kit import fingerprint
from torch import nn
from torch.nn import functional as F


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.centres = nn.Parameter(torch.randn(5, 6))

    def forward(self, features, labels):
        cosine = F.linear(F.normalize(features), F.normalize(self.centres)).clamp(-1, 1)
        angle = torch.acos(cosine)  # origin 12
        return 16 * torch.cos(angle + 0.3 * F.one_hot(labels, 5))


head = Head()
opt = torch.optim.SGD(head.parameters(), 0.01, momentum=0.9, nesterov=True)
sched = torch.optim.lr_scheduler.OneCycleLR(opt, 0.05, total_steps=16)
for step in range(16):
    features, labels = torch.randn(8, 6), torch.randint(5, (8,))
    if step == 12:
        with torch.no_grad():
            head.centres[0] = features[0] = torch.eye(6)[0]
    loss = F.cross_entropy(head(features, labels), labels)
    opt.zero_grad(set_to_none=True)
    loss.backward()
    opt.step()
    sched.step()
fingerprint(head)
