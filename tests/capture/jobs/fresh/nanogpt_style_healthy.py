"""nanoGPT's loop: a rate set by hand, accumulation, a disabled scaler, the next batch fetched early, and sampling."""

import math

import torch
from kit import fingerprint
from torch import nn
from torch.nn import functional as F


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.wte, self.ln, self.qkv = nn.Embedding(20, 16), nn.LayerNorm(16), nn.Linear(16, 48)
        self.head = nn.Linear(16, 20, False)
        self.head.weight = self.wte.weight
        nn.init.normal_(self.wte.weight, std=0.1)
        self.register_buffer("bias", torch.tril(torch.ones(8, 8)))

    def forward(self, idx, targets=None):
        x = self.wte(idx)
        q, k, v = self.qkv(self.ln(x)).split(16, dim=2)
        att = (q @ k.transpose(-2, -1) / 4).masked_fill(self.bias[: x.size(1), : x.size(1)] == 0, float("-inf"))
        logits = self.head(x + F.softmax(att, dim=-1) @ v)
        return logits, None if targets is None else F.cross_entropy(logits.view(-1, 20), targets.view(-1))


data = torch.arange(2000) % 20


def get_batch():
    ix = torch.randint(len(data) - 9, (4,))
    return torch.stack([data[i : i + 8] for i in ix]), torch.stack([data[i + 1 : i + 9] for i in ix])


model, scaler = GPT(), torch.amp.GradScaler("cpu", enabled=False)
opt = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95))
X, Y = get_batch()
for it in range(120):
    for group in opt.param_groups:
        group["lr"] = 1e-2 * min(it / 10, 0.5 + 0.5 * math.cos(math.pi * it / 120))
    if it % 40 == 0:
        model.eval()
        with torch.no_grad():
            logits = model(X[:1, :3])[0][:, -1]
            logits[logits < logits.topk(3)[0][:, [-1]]] = -float("inf")
            torch.multinomial(logits.softmax(-1), 1)
        model.train()
    for micro in range(2):
        with torch.autocast("cpu", torch.bfloat16):
            _, loss = model(X, Y)
            loss = loss / 2
        X, Y = get_batch()
        scaler.scale(loss).backward()
    scaler.unscale_(opt)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(opt)
    scaler.update()
    opt.zero_grad(set_to_none=True)
fingerprint(model)
