"""Small models of the usual families. Each takes a batch and gives its loss, and has `data(generator, size)`."""

import math

import torch
import transformers
from torch import nn
from torch.nn import functional as F

WORDS = 64


class Mlp(nn.Module):
    def __init__(self, width=32, gelu="none", dropout=0.0, smoothing=0.0, detach=False):
        super().__init__()
        self.fc1, self.norm, self.act = nn.Linear(16, width), nn.LayerNorm(width), nn.GELU(gelu)
        self.drop, self.fc2, self.head = nn.Dropout(dropout), nn.Linear(width, width), nn.Linear(width, 5)
        self.smoothing, self.detach = smoothing, detach

    def forward(self, x, y):
        x = self.drop(self.act(self.norm(self.fc1(x))))
        branch = self.fc2(x)
        x = x + torch.tanh(branch.detach() if self.detach else branch)
        return F.cross_entropy(self.head(x), y, label_smoothing=self.smoothing)

    def data(self, generator, size):
        x = torch.randn(size, 16, generator=generator)
        return x, x[:, :5].argmax(1)


class HalvedLinear(nn.Linear):
    """Sums in another order, as tensor parallelism does."""

    def forward(self, x):
        parts = [F.linear(a, b) for a, b in zip(x.chunk(2, -1), self.weight.chunk(2, -1), strict=True)]
        return parts[1] + parts[0] if self.bias is None else parts[1] + parts[0] + self.bias


class ManualNorm(nn.Module):
    def __init__(self, old, centred=True):
        super().__init__()
        self.weight, self.bias, self.centred = old.weight, getattr(old, "bias", 0.0), centred

    def forward(self, x):
        x = x - x.mean(-1, keepdim=True) if self.centred else x
        return x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt() * self.weight + self.bias


class Cnn(nn.Module):
    def __init__(self, momentum=0.1, corners=False):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8, momentum=momentum), nn.ReLU())
        self.pool = nn.MaxPool2d(2)
        self.block = nn.Sequential(
            nn.Conv2d(8, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3, padding=1)
        )
        self.up, self.head = nn.Upsample(scale_factor=2, mode="bilinear", align_corners=corners), nn.Linear(8, 3)

    def forward(self, x, y):
        x = self.pool(self.stem(x))
        x = self.up(F.relu(x + self.block(x)))
        return F.cross_entropy(self.head(x.mean((2, 3))), y)

    def data(self, generator, size):
        y = torch.randint(3, (size,), generator=generator)
        return torch.rand(size, 3, 12, 12, generator=generator) + 0.3 * F.one_hot(y, 3)[..., None, None], y


class Refactored(nn.Module):
    """A `Cnn` with other names, a layer that does nothing, and figures for a log."""

    def __init__(self, old):
        super().__init__()
        self.features = nn.Sequential(*old.stem, nn.Dropout(0.0), old.pool)
        self.residual, self.resize, self.classifier, self.data = old.block, old.up, old.head, old.data

    def forward(self, images, labels):
        self.brightness = images.mean() * 255
        hidden = self.features(images)
        self.sparsity = (hidden == 0).float().mean()
        hidden = self.resize(torch.relu(self.residual(hidden) + hidden))
        logits = self.classifier(F.adaptive_avg_pool2d(hidden, 1).flatten(1))
        self.accuracy = (logits.argmax(1) == labels).float().mean()
        return F.nll_loss(F.log_softmax(logits, 1), labels)


class Attention(nn.Module):
    def __init__(self, fused=True, scaled=True, causal=True, mixes_heads=False):
        super().__init__()
        self.qkv, self.proj = nn.Linear(32, 96), nn.Linear(32, 32)
        self.fused, self.scale, self.causal = fused, 1 / math.sqrt(8) if scaled else 1.0, causal
        self.mixes_heads = mixes_heads

    def forward(self, x):
        q, k, v = (each.unflatten(-1, (4, 8)).transpose(1, 2) for each in self.qkv(x).chunk(3, -1))
        if self.fused:
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=self.causal, scale=self.scale)
        else:
            scores = q @ k.transpose(-1, -2) * self.scale
            future = torch.ones(x.size(1), x.size(1), dtype=torch.bool).triu(1)
            mixed = (scores.masked_fill(future, -math.inf) if self.causal else scores).softmax(-1) @ v
        return self.proj((mixed if self.mixes_heads else mixed.transpose(1, 2)).reshape(x.shape))


class Block(nn.Module):
    def __init__(self, **attention):
        super().__init__()
        self.ln1, self.attn, self.ln2 = nn.LayerNorm(32), Attention(**attention), nn.LayerNorm(32)
        self.mlp = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))

    def forward(self, x):
        x = x + self.attn(self.ln1(x))
        return x + self.mlp(self.ln2(x))


class Text(nn.Module):
    def data(self, generator, size):
        """Rising sequences with noise. The ends of some are padding, which has the label -100."""
        ids = torch.randint(1, 4, (size, 12), generator=generator).cumsum(1) + torch.arange(size)[:, None] % 24
        lengths = torch.randint(4, 13, (size, 1), generator=generator)
        return ids, ids.masked_fill(torch.arange(12) >= lengths, -100) if self.padded else ids


class Gpt(Text):
    def __init__(self, layers=2, tied=False, checkpointed=False, padded=False, last=None, **attention):
        super().__init__()
        self.tokens, self.places = nn.Embedding(WORDS, 32), nn.Embedding(12, 32)
        own = [attention | ((last or {}) if at == layers - 1 else {}) for at in range(layers)]
        self.blocks, self.ln = nn.ModuleList(Block(**each) for each in own), nn.LayerNorm(32)
        self.head, self.checkpointed, self.padded = nn.Linear(32, WORDS, bias=False), checkpointed, padded
        nn.init.normal_(self.tokens.weight, std=0.2)
        if tied:
            self.head.weight = self.tokens.weight

    def forward(self, ids, labels):
        x = self.tokens(ids) + self.places(torch.arange(12))
        for block in self.blocks:
            x = torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False) if self.checkpointed else block(x)
        return F.cross_entropy(self.head(self.ln(x))[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


class Library(Text):
    """A model of the Transformers library."""

    def __init__(self, family="Llama", padded=False, attention="sdpa", **settings):
        super().__init__()
        size = {"vocab_size": WORDS, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
        size |= {
            "GPT2": {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "n_positions": 16},
            "Bert": {"intermediate_size": 64, "hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0},
            "Mixtral": {"intermediate_size": 32, "num_key_value_heads": 2, "num_local_experts": 4},
        }.get(family, {"intermediate_size": 64, "num_key_value_heads": 2})
        config = getattr(transformers, f"{family}Config")(**size | settings, use_cache=False)
        kind = transformers.AutoModelForMaskedLM if family == "Bert" else transformers.AutoModelForCausalLM
        self.lm, self.padded = kind.from_config(config, attn_implementation=attention), padded

    def forward(self, ids, labels):
        return self.lm(ids, attention_mask=(labels >= 0).long(), labels=labels).loss


class Recurrent(Text):
    padded = False

    def __init__(self):
        super().__init__()
        self.tokens, self.head = nn.Embedding(WORDS, 16), nn.Linear(24, WORDS)
        self.lstm = nn.LSTM(16, 24, 2, batch_first=True)

    def forward(self, ids, labels):
        return F.cross_entropy(self.head(self.lstm(self.tokens(ids))[0])[:, :-1].transpose(1, 2), labels[:, 1:])


class Encoder(nn.Module):
    """PyTorch's own transformer layers, on a regression."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(6, 32), nn.Linear(32, 1)
        self.layers = nn.Sequential(*(nn.TransformerEncoderLayer(32, 4, 64, 0.0, batch_first=True) for _ in range(3)))

    def forward(self, x, y):
        return F.smooth_l1_loss(self.head(self.layers(self.embed(x)).mean(1)).squeeze(1).float(), y.float())

    def data(self, generator, size):
        x = torch.randn(size, 10, 6, generator=generator)
        return x, x[..., 0].sum(1)


class Contrastive(nn.Module):
    """Two towers, with a learnt temperature and a penalty that is written out."""

    def __init__(self):
        super().__init__()
        self.left, self.right = (nn.Sequential(nn.Linear(12, 32), nn.SiLU(), nn.Linear(32, 16)) for _ in range(2))
        self.temperature = nn.Parameter(torch.tensor(2.0))

    def forward(self, a, b):
        u, v = self.left(a), self.right(b)
        logits = F.normalize(u, dim=1) @ F.normalize(v, dim=1).T * self.temperature.exp()
        penalty = -0.5 * (1 + v - u.pow(2) - v.exp()).sum(1).mean()
        return (logits.logsumexp(1) - logits.diagonal()).mean() + 0.1 * penalty

    def data(self, generator, size):
        a = torch.randn(size, 12, generator=generator)
        return a, a.flip(1) + 0.1 * torch.randn(size, 12, generator=generator)
