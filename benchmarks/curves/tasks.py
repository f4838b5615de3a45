"""Small language, vision and policy models. The data is Python's own manual and scikit-learn's digits and photos."""

import copy
import math
from itertools import pairwise
from pydoc_data.topics import topics

import numpy as np
import torch
from sklearn.datasets import load_digits, load_sample_images
from torch import nn
from torch.nn import functional as F

CONTEXT, WIDTH, LETTERS = 32, 48, 128


class Task:
    """`batch` gives inputs and targets, and `loss` judges the model on them."""

    size = 32
    clip = math.inf
    few = False
    """Whether batches come from so few samples that the job makes several passes over them."""
    progress = 0.0

    def optimizer(self, rate):
        return torch.optim.Adam(self.model.parameters(), rate)

    def loss(self, inputs, targets):
        return F.cross_entropy(self.model(inputs).flatten(0, -2), targets.flatten())


class Transformer(nn.Module):
    def __init__(self, embed, positions, outputs, layers, causal=True, norm_first=True):
        super().__init__()
        self.embed, self.positions = embed, nn.Parameter(0.02 * torch.randn(positions, WIDTH))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, 0.0, "gelu", batch_first=True, norm_first=norm_first)
            for _ in range(layers)
        )
        self.head, self.causal = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, outputs)), causal

    def forward(self, inputs):
        hidden = self.embed(inputs) + self.positions[: inputs.shape[1]]
        mask = nn.Transformer.generate_square_subsequent_mask(inputs.shape[1]) if self.causal else None
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=self.causal)
        return self.head(hidden if self.causal else hidden.mean(1))


class Language(Task):
    size = 16
    text = torch.tensor(list(" ".join(" ".join(topics.values()).split()).encode("ascii", "ignore")))
    waiting = ()

    def batch(self):
        if self.few:
            self.waiting = self.waiting or list((torch.randperm(3200) * CONTEXT).split(self.size))
            return self.windows(self.waiting.pop())
        return self.windows(torch.randint(len(self.text) - CONTEXT - 1, (self.size,)))

    def windows(self, starts):
        text = self.text[starts[:, None] + torch.arange(CONTEXT + 1)]
        return text[:, :-1], text[:, 1:]


class Gpt(Language):
    clip = 1.0

    def __init__(self):
        self.model = Transformer(nn.Embedding(LETTERS, WIDTH), CONTEXT, LETTERS, 2)

    def optimizer(self, rate):
        return torch.optim.AdamW(self.model.parameters(), rate, weight_decay=0.01)


class Postnorm(Language):
    def __init__(self):
        self.model = Transformer(nn.Embedding(LETTERS, WIDTH), CONTEXT, LETTERS, 3, norm_first=False)


class Lstm(Language):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.cell = nn.Embedding(LETTERS, 32), nn.LSTM(32, 64, batch_first=True)
            self.head = nn.Linear(64, LETTERS)

        def forward(self, inputs):
            return self.head(self.cell(self.embed(inputs))[0])

    def __init__(self):
        self.model = self.Model()

    def optimizer(self, rate):
        return torch.optim.SGD(self.model.parameters(), rate)


class Dpo(Language):
    """Prefers real text to text with a few letters replaced."""

    size, clip = 8, 1.0

    def __init__(self):
        self.model = Transformer(nn.Embedding(LETTERS, WIDTH), CONTEXT, LETTERS, 1)
        self.reference = copy.deepcopy(self.model).requires_grad_(False)

    def loss(self, inputs, _):
        spoilt = torch.where(torch.rand(inputs.shape) < 0.1, inputs.roll(1, 0), inputs)
        both = torch.cat([inputs, spoilt])
        own, reference = (
            -F.cross_entropy(model(both[:, :-1]).mT, both[:, 1:], reduction="none").sum(1)
            for model in (self.model, self.reference)
        )
        chosen, rejected = (own - reference).chunk(2)
        return -F.logsigmoid(0.1 * (chosen - rejected)).mean()


class Digits(Task):
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    images = images.float().view(-1, 1, 8, 8) / 16
    noise = 0.15

    def batch(self):
        chosen = torch.randint(len(self.images), (self.size,))
        return self.images[chosen] + self.noise * torch.randn(self.size, 1, 8, 8), self.labels[chosen]


class Cnn(Digits):
    def __init__(self):
        convolutions = [nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Conv2d(8, 16, 3), nn.ReLU(), nn.Flatten()]
        self.model = nn.Sequential(*convolutions, nn.Linear(256, 32), nn.ReLU(), nn.Linear(32, 10))

    def optimizer(self, rate):
        return torch.optim.SGD(self.model.parameters(), rate, momentum=0.9)


class Resnet(Digits):
    noise = 0.35

    class Block(nn.Sequential):
        def __init__(self):
            super().__init__(nn.Conv2d(12, 12, 3, padding=1), nn.BatchNorm2d(12), nn.ReLU())

        def forward(self, inputs):
            return inputs + super().forward(inputs)

    def __init__(self):
        blocks = [self.Block(), self.Block(), nn.AdaptiveAvgPool2d(2), nn.Flatten()]
        self.model = nn.Sequential(nn.Conv2d(1, 12, 3, padding=1), *blocks, nn.Linear(48, 10))

    def optimizer(self, rate):
        return torch.optim.SGD(self.model.parameters(), rate, momentum=0.9, weight_decay=5e-4)


class Vit(Digits):
    noise = 0.25

    def __init__(self):
        self.model = Transformer(nn.Linear(8, WIDTH), 8, 10, 2, causal=False)

    def loss(self, inputs, targets):
        return F.cross_entropy(self.model(inputs[:, 0]), targets, label_smoothing=0.05)


def perceptron(*widths, activation=nn.ReLU):
    layers = [each for a, b in pairwise(widths) for each in (nn.Linear(a, b), activation())]
    return nn.Sequential(*layers[:-1])


class Vae(Digits):
    """The weight of its KL term rises over the first half of the run, and the loss with it."""

    noise = 0.0

    def __init__(self):
        self.model = nn.ModuleList([perceptron(64, 96, 16), perceptron(8, 96, 64)])

    def loss(self, inputs, _):
        mean, log_variance = self.model[0](inputs.flatten(1)).chunk(2, 1)
        drawn = self.model[1](mean + torch.randn_like(mean) * (log_variance / 2).exp())
        error = F.binary_cross_entropy_with_logits(drawn, inputs.flatten(1), reduction="sum")
        divergence = (mean**2 + log_variance.exp() - 1 - log_variance).sum() / 2
        return (error + min(2 * self.progress, 1) * divergence) / len(inputs)


class Gan(Digits):
    """The curves are the generator's."""

    noise = 0.0

    def __init__(self):
        self.model, self.critic = perceptron(16, 64, 64, 64), perceptron(64, 64, 32, 1, activation=nn.LeakyReLU)

    def optimizer(self, rate):
        self.critics = torch.optim.Adam(self.critic.parameters(), rate, (0.5, 0.999))
        return torch.optim.Adam(self.model.parameters(), rate, (0.5, 0.999))

    def loss(self, inputs, _):
        made = self.model(torch.randn(len(inputs), 16)).sigmoid()
        self.critics.zero_grad()
        (F.softplus(-self.critic(inputs.flatten(1))) + F.softplus(self.critic(made.detach()))).mean().backward()
        self.critics.step()
        return F.softplus(-self.critic(made)).mean()


class Photos(Task):
    photos = torch.tensor(np.array(load_sample_images().images)).float().mean(3) / 128 - 1
    patches = photos.unfold(1, 8, 4).unfold(2, 8, 4).reshape(-1, 64)

    def batch(self):
        patches = self.patches[torch.randint(len(self.patches), (self.size,))]
        return patches, patches


class Autoencoder(Photos):
    size = 256

    def __init__(self):
        self.model = perceptron(64, 96, 48, 16, 48, 96, 64)

    def loss(self, inputs, targets):
        return F.mse_loss(self.model(inputs), targets)


class Diffusion(Photos):
    def __init__(self):
        self.model = perceptron(65, 128, 128, 128, 64, activation=nn.SiLU)

    def loss(self, inputs, _):
        angle, noise = torch.rand(len(inputs), 1) * math.pi / 2, torch.randn_like(inputs)
        return F.mse_loss(self.model(torch.cat([angle.cos() * inputs + angle.sin() * noise, angle], 1)), noise)


class Poles:
    """Carts that balance a pole, side by side. One whose pole falls begins again."""

    def __init__(self, count):
        self.state = torch.rand(count, 4) * 0.1 - 0.05

    def push(self, right):
        _, speed, angle, turn = self.state.T
        force = (20.0 * right - 10 + 0.05 * turn**2 * angle.sin()) / 1.1
        swing = (9.8 * angle.sin() - angle.cos() * force) / (2 / 3 - 0.045 * angle.cos() ** 2)
        state = self.state + 0.02 * torch.stack([speed, force - 0.045 * swing * angle.cos(), turn, swing], 1)
        fell = (state[:, 0].abs() > 2.4) | (state[:, 2].abs() > 0.21)
        self.state = torch.where(fell[:, None], torch.rand_like(state) * 0.1 - 0.05, state)
        return fell


class Reinforce(Task):
    def __init__(self):
        self.model, self.poles = perceptron(4, 32, 3, activation=nn.Tanh), Poles(16)

    @torch.no_grad()
    def batch(self):
        states, actions, falls = [], [], []
        for _ in range(24):
            states.append(self.poles.state)
            actions.append((torch.rand(16) < self.model(states[-1])[:, :2].softmax(1)[:, 1]).long())
            falls.append(self.poles.push(actions[-1]))
        returns = [self.last_value()]
        for fell in reversed(falls):
            returns.append(torch.where(fell, -1.0, 0.97 * returns[-1]))
        return torch.cat(states), (torch.cat(actions), torch.cat(returns[:0:-1]))

    def last_value(self):
        return torch.zeros(16)

    def chances(self, states, actions):
        return -F.cross_entropy(self.model(states)[:, :2], actions, reduction="none")

    def loss(self, states, targets):
        actions, returns = targets
        return -(self.chances(states, actions) * (returns - returns.mean()) / (returns.std() + 1e-8)).mean()


class Ppo(Reinforce):
    """Each rollout serves four updates."""

    clip, uses = 0.5, 0

    def last_value(self):
        return self.model(self.poles.state)[:, 2]

    @torch.no_grad()
    def batch(self):
        if self.uses % 4 == 0:
            states, (actions, returns) = super().batch()
            gains = returns - self.model(states)[:, 2]
            gains = (gains - gains.mean()) / (gains.std() + 1e-8)
            self.rollout = states, (actions, returns, gains, self.chances(states, actions))
        self.uses += 1
        return self.rollout

    def loss(self, states, targets):
        actions, returns, gains, before = targets
        ratio = (self.chances(states, actions) - before).exp()
        policy = -torch.minimum(ratio * gains, ratio.clamp(0.8, 1.2) * gains).mean()
        return policy + 0.5 * F.mse_loss(self.model(states)[:, 2], returns)


class Dqn(Task):
    clip = 10.0

    def __init__(self):
        self.model, self.poles, self.memory = perceptron(4, 64, 64, 2), Poles(4), []

    @torch.no_grad()
    def batch(self):
        if len(self.memory) % 100 == 0:
            self.target = copy.deepcopy(self.model)
        states = self.poles.state
        explores = torch.rand(4) < max(0.05, 1 - 3 * self.progress)
        actions = torch.where(explores, torch.randint(2, (4,)), self.model(states).argmax(1))
        self.memory.append((states, actions, self.poles.push(actions), self.poles.state))
        drawn = [self.memory[at] for at in torch.randint(len(self.memory), (16,))]
        states, actions, fell, after = map(torch.cat, zip(*drawn, strict=True))
        return states, (actions, 1 + 0.99 * ~fell * self.target(after).amax(1))

    def loss(self, states, targets):
        return F.smooth_l1_loss(self.model(states).gather(1, targets[0][:, None])[:, 0], targets[1])


class Grpo(Task):
    """Learns to add. Answers to one sum are compared, so a group that agrees gives no gradient."""

    clip = 1.0

    def __init__(self):
        self.model = nn.Sequential(nn.Embedding(10, 16), nn.Flatten(), perceptron(32, 64, 10))

    def batch(self):
        terms = torch.randint(10, (4, 2))
        return terms, terms.sum(1) % 10

    def loss(self, terms, sums):
        policy = torch.distributions.Categorical(logits=self.model(terms))
        answers = policy.sample((8,))
        rewards = (answers == sums).float()
        return -(policy.log_prob(answers) * (rewards - rewards.mean(0)) / (rewards.std(0) + 1e-4)).mean()


TASKS = {
    task.__name__.lower(): task
    for task in (
        Gpt,
        Postnorm,
        Lstm,
        Dpo,
        Cnn,
        Resnet,
        Vit,
        Vae,
        Gan,
        Autoencoder,
        Diffusion,
        Reinforce,
        Ppo,
        Dqn,
        Grpo,
    )
}
