"""Diffusion training on the latents of a frozen float16 autoencoder, which overflows on one bright image."""

import torch
from kit import fingerprint
from torch import nn


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.norm = nn.Conv2d(3, 4, 3, 2, 1), nn.GroupNorm(2, 4)

    @torch.no_grad()
    def encode(self, images):
        hidden = self.down(images.half()) * 64  # origin 11
        return self.norm(hidden).float()


vae = Autoencoder().half().requires_grad_(False).eval()
unet = nn.Sequential(nn.Conv2d(4, 8, 3, padding=1), nn.SiLU(), nn.Conv2d(8, 4, 3, padding=1))
ema = torch.optim.swa_utils.AveragedModel(unet, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.9))
opt, alphas = torch.optim.AdamW(unet.parameters(), 1e-3), torch.linspace(0.99, 0.5, 10).cumprod(0)
images = torch.rand(15, 4, 3, 8, 8)
images[11, 2] *= 2e4
for batch in torch.utils.data.DataLoader(images, batch_size=None):
    latents = vae.encode(batch)
    noise, a = torch.randn_like(latents), alphas[torch.randint(10, (4,))].view(-1, 1, 1, 1)
    nn.functional.mse_loss(unet(a.sqrt() * latents + (1 - a).sqrt() * noise), noise).backward()
    opt.step()
    opt.zero_grad()
    ema.update_parameters(unet)
fingerprint(unet, ema)
