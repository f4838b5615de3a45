"""Features that forward hooks collect go into the loss, beside what the model returns."""

import torch
from kit import fingerprint
from torch import nn
from torch.nn import functional as F

teacher, student = (nn.Sequential(nn.Linear(6, 8, bias=False), nn.ReLU(), nn.Linear(8, 3)) for _ in range(2))
teacher.eval()
features = {}
for name, net in (("teacher", teacher), ("student", student)):
    net[0].register_forward_hook(lambda module, given, result, name=name: features.__setitem__(name, result))
optimizer = torch.optim.SGD(student.parameters(), 0.05, momentum=0.9)
xs = torch.randn(16, 8, 6)
xs[13, 2] = 0
for x in xs:
    with torch.no_grad():
        soft = teacher(x).softmax(1)
    loss = F.kl_div(student(x).log_softmax(1), soft, reduction="batchmean")
    length = features["student"].pow(2).sum(1).sqrt()  # origin 13
    loss += 0.1 * F.mse_loss(length, features["teacher"].norm(dim=1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
fingerprint(student)
