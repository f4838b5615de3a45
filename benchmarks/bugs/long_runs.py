"""Sound jobs of 5,000 steps on tiny models of different kinds. None may raise a warning."""

import copy
import math
import pydoc_data.topics
import signal

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import lr_scheduler

from benchmarks.bugs.parts import Net, batch, case, main, mlp, update

STEPS = 5000
TEXT = torch.tensor(list(" ".join(" ".join(pydoc_data.topics.topics.values()).split()).encode("ascii", "ignore")))


def train(model, optimizer, loss, scheduler=None, clip=None, passes=1):
    """With a validation every 250 steps."""
    signal.alarm(0)
    for step in range(STEPS):
        for _ in range(passes):
            (loss(model) / passes).backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        optimizer.zero_grad()
        if scheduler:
            scheduler.step()
        if step % 250 == 249:
            with torch.no_grad():
                print(step, loss(model.eval()).item())
            model.train()


def warm_cosine(optimizer):
    return lr_scheduler.LambdaLR(optimizer, lambda t: min(t / 200, 0.5 + 0.5 * math.cos(math.pi * t / STEPS)))


def windows(count, length):
    return TEXT[torch.randint(len(TEXT) - length, (count, 1)) + torch.arange(length)]


def next_byte(model):
    tokens = windows(8, 17)
    return F.cross_entropy(model(tokens[:, :-1]).mT, tokens[:, 1:])


def images(count=16):
    """Noisy stripes in six directions."""
    y, grid = torch.randint(6, (count,)), torch.arange(8.0)
    angle = (y * math.pi / 6).view(-1, 1, 1, 1)
    waves = (grid * angle.cos() + grid[:, None] * angle.sin() + 6 * torch.rand(count, 1, 1, 1)).sin()
    return waves + 1.5 * torch.randn(count, 1, 8, 8), y


def on_images(model):
    x, y = images()
    return F.cross_entropy(model(x), y, label_smoothing=0.05)


@case(dump=False)
def language_model():
    def run(self, tokens):
        mask = nn.Transformer.generate_square_subsequent_mask(16)
        return self.head(self.block(self.embed(tokens) + self.places.weight, mask, is_causal=True))

    block = nn.TransformerEncoderLayer(32, 2, 64, 0.1, "gelu", batch_first=True, norm_first=True)
    model = Net(run, embed=nn.Embedding(128, 32), places=nn.Embedding(16, 32), block=block, head=nn.Linear(32, 128))
    train(model, optimizer := torch.optim.AdamW(model.parameters(), 1e-2), next_byte, warm_cosine(optimizer), clip=1)


@case(dump=False)
def recurrent_model():
    layers = {"embed": nn.Embedding(128, 16), "cell": nn.LSTM(16, 32, batch_first=True), "head": nn.Linear(32, 128)}
    model = Net(lambda self, tokens: self.head(self.cell(self.embed(tokens))[0]), **layers)
    train(model, torch.optim.RMSprop(model.parameters(), 3e-3), next_byte, clip=0.25)


@case(dump=False)
def residual_network():
    def unit(inputs):
        return nn.Sequential(nn.Conv2d(inputs, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8))

    def run(self, x):
        hidden = F.relu(self.stem(x))
        return self.head(F.relu(hidden + self.block(hidden)).mean((2, 3)))

    model = Net(run, stem=unit(1), block=unit(8), head=nn.Linear(8, 6))
    nn.init.zeros_(model.block[1].weight)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9, weight_decay=5e-4)
    train(model, optimizer, on_images, lr_scheduler.MultiStepLR(optimizer, [2500, 4000]))


@case(dump=False)
def vision_transformer():
    def run(self, x):
        patches = self.embed(x).flatten(2).mT + self.places.weight
        query, key, value = self.project(self.norm(patches)).chunk(3, -1)
        return self.head((patches + F.scaled_dot_product_attention(query, key, value)).mean(1))

    layers = {"embed": nn.Conv2d(1, 16, 4, 4), "places": nn.Embedding(4, 16), "norm": nn.LayerNorm(16)}
    model = Net(run, **layers, project=nn.Linear(16, 48), head=mlp())
    optimizer = torch.optim.AdamW(model.parameters())
    train(model, optimizer, on_images, lr_scheduler.OneCycleLR(optimizer, 5e-3, STEPS))


@case(dump=False)
def mixture_of_experts():
    def run(self, x):
        weights, chosen = self.router(x).softmax(-1).max(-1)
        mixed = x
        for number in chosen.unique().tolist():
            own = (chosen == number).nonzero()[:, 0]
            mixed = mixed.index_add(0, own, self.experts[number](x[own]) * weights[own, None])
        return self.head(mixed)

    def loss(model):
        x, y = batch(32, 2)
        return F.cross_entropy(model(x), y)

    experts = nn.ModuleList(nn.Sequential(nn.Linear(16, 16), nn.SiLU(), nn.Linear(16, 16)) for _ in range(4))
    model = Net(run, router=nn.Linear(16, 4), experts=experts, head=nn.Linear(16, 6))
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3)
    train(model, optimizer, loss, lr_scheduler.LinearLR(optimizer, 1, 0, STEPS - 20))


@case(dump=False)
def adapters_with_accumulation():
    def run(self, tokens):
        with torch.autocast("cpu", torch.bfloat16):
            hidden = self.embed(tokens)
            return (self.base(hidden) + self.up(self.down(self.drop(hidden)))).float()

    frozen = {"embed": nn.Embedding(128, 32).requires_grad_(False), "base": nn.Linear(32, 128).requires_grad_(False)}
    model = Net(run, **frozen, drop=nn.Dropout(0.05), down=nn.Linear(32, 4, False), up=nn.Linear(4, 128, False))
    nn.init.zeros_(model.up.weight)
    train(model, optimizer := torch.optim.AdamW(model.parameters(), 2e-3), next_byte, warm_cosine(optimizer), passes=2)


@case(dump=False)
def variational_autoencoder():
    def loss(model):
        x = images()[0].flatten(1)
        mean, log_variance = model.encoder(x).chunk(2, -1)
        error = (model.decoder(mean + torch.randn_like(mean) * (log_variance / 2).exp()) - x).square().sum(1)
        return (error + (mean.square() + log_variance.exp() - log_variance - 1).sum(1)).mean() / 2

    encoder = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 12))
    model = Net(None, encoder=encoder, decoder=nn.Sequential(nn.Linear(6, 32), nn.ReLU(), nn.Linear(32, 64)))
    train(model, torch.optim.Adam(model.parameters()), loss)


@case(dump=False)
def diffusion_with_warm_restarts():
    def loss(model):
        x, time = batch(32, 0.3)[0], torch.rand(32, 1)
        noise = torch.randn_like(x)
        return F.mse_loss(model(torch.cat([(1 - time).sqrt() * x + time.sqrt() * noise, time], 1)), noise)

    model = nn.Sequential(nn.Linear(17, 48), nn.SiLU(), nn.Linear(48, 48), nn.SiLU(), nn.Linear(48, 16))
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    train(model, optimizer, loss, lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 1200))


@case(dump=False)
def adversarial_network():
    signal.alarm(0)
    generator = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 16))
    critic = nn.Sequential(nn.Linear(16, 32), nn.LeakyReLU(0.2), nn.Linear(32, 1))
    for_generator, for_critic = (
        torch.optim.Adam(each.parameters(), 5e-4, (0.5, 0.999)) for each in (generator, critic)
    )
    for _ in range(STEPS):
        fake = generator(torch.randn(32, 8))
        update(for_critic, F.softplus(-critic(batch(32, 0.5)[0])).mean() + F.softplus(critic(fake.detach())).mean())
        update(for_generator, F.softplus(-critic(fake)).mean())


@case(dump=False)
def policy_gradient():
    def loss(model):
        x, best = batch(32, 2)
        policy = torch.distributions.Categorical(logits=model(x))
        reward = ((action := policy.sample()) == best).float()
        return -(policy.log_prob(action) * (reward - reward.mean()) + 0.01 * policy.entropy()).mean()

    train(model := mlp(), torch.optim.Adam(model.parameters()), loss, clip=0.5)


@case(dump=False)
def distillation_from_a_moving_average():
    teacher = copy.deepcopy(student := mlp(nn.LayerNorm(24), nn.Dropout(0.1))).eval()

    def loss(model):
        x, y = batch(32, 2)
        with torch.no_grad():
            torch._foreach_lerp_(list(teacher.parameters()), list(model.parameters()), 0.01)
            soft = teacher(x).softmax(-1)
        return F.cross_entropy(logits := model(x), y) + F.mse_loss(logits.softmax(-1), soft)

    train(student, torch.optim.Adagrad(student.parameters(), 0.05), loss)


@case(dump=False)
def perceptron_that_learns_its_data_by_heart():
    x, y = batch(256)

    def loss(model):
        chosen = torch.randint(256, (32,))
        return F.cross_entropy(model(x[chosen]), y[chosen])

    train(model := mlp(), torch.optim.Adam(model.parameters(), 3e-3), loss)


if __name__ == "__main__":
    main(globals())
