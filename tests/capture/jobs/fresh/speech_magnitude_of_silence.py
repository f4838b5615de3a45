"""Complex numbers: the compressed magnitude of a spectrum, on a clip of digital silence."""

import torch
from kit import fingerprint
from torch import nn

model = nn.Sequential(nn.Conv1d(1, 4, 5, padding=2, bias=False), nn.PReLU(), nn.Conv1d(4, 1, 5, padding=2, bias=False))
optimizer, window = torch.optim.AdamW(model.parameters()), torch.hann_window(16)


def magnitude(wave):
    spectrum = torch.stft(wave.squeeze(1), 16, window=window, return_complex=True)
    return spectrum.abs() ** 0.3  # origin 11


for step in range(14):
    clean = torch.randn(4, 1, 64)
    clean[2] *= step != 11
    loss = (magnitude(model(clean * (1 + 0.1 * torch.randn_like(clean)))) - magnitude(clean)).abs().mean()
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 5)
    optimizer.step()
fingerprint(model)
