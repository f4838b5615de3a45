"""Volume rendering with a cumulative product, complex weights, weight norm and an infinite last interval. All is well."""

import torch
from kit import fingerprint
from torch import nn


class Field(nn.Module):
    def __init__(self):
        super().__init__()
        self.filter = nn.Parameter(torch.randn(5, dtype=torch.cfloat))
        self.net = nn.Sequential(
            nn.utils.parametrizations.weight_norm(nn.Linear(8, 16)), nn.Softplus(), nn.LazyLinear(2)
        )

    def forward(self, points):
        return self.net(torch.fft.irfft(torch.fft.rfft(points) * self.filter))


field = Field()
field(torch.zeros(1, 8))
opt = torch.optim.Adam(field.parameters(), 5e-3)
for step in range(40):
    density, colour = field(torch.rand(16, 6, 8)).unbind(-1)
    gaps = torch.cat([torch.full((16, 5), 0.2), torch.full((16, 1), float("inf"))], -1).clamp(max=1e10)
    alpha = 1 - torch.exp(-nn.functional.softplus(density) * gaps)
    light = torch.cumprod(torch.cat([torch.ones(16, 1), 1 - alpha + 1e-10], -1), -1)[:, :-1]
    loss = ((alpha * light * colour.sigmoid()).sum(-1) - 0.7).pow(2).mean()
    psnr = -10 * torch.log10(loss)
    opt.zero_grad()
    loss.backward()
    opt.step()
fingerprint(field)
