"""Ways to write a training loop: `styles.py STYLE [bad]`.

With `bad`, a NaN is born in iteration 5, at the line that is marked with the style's name, or else at `origin: model`.
"""

import copy
import itertools
import math
import random
import sys
import threading

import torch
from kit import fingerprint, on_ranks
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

BAD = "bad" in sys.argv
AT, STEPS = 5, 12


class Block(nn.Module):
    """It takes the logarithm of a gain, which the batch brings and which is positive unless the batch is bad."""

    def __init__(self):
        super().__init__()
        self.fc, self.norm, self.drop = nn.Linear(16, 16), nn.BatchNorm1d(16), nn.Dropout(0.2)

    def forward(self, x, gain):
        x = self.drop(F.relu(self.norm(self.fc(x))))
        return x + torch.log(gain * (1 + x))  # origin: model


class Net(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        self.embed, self.block, self.head = nn.Linear(8, 16), Block(), nn.Linear(16, 3)
        self.reentrant = reentrant

    def forward(self, x, gain):
        if self.reentrant is None:
            return self.head(self.block(self.embed(x), gain))
        return self.head(checkpoint(self.block, self.embed(x), gain, use_reentrant=self.reentrant))


def batches(count=STEPS, at=AT, seed=1):
    generator = torch.Generator().manual_seed(seed)
    for index in range(count):
        x, gain = torch.randn(8, 8, generator=generator), torch.ones(8, 1)
        gain[3] = -1 if BAD and index == at else 1
        yield x, gain, x[:, :3].argmax(1)


def train(model, optimizer, data=None, after=lambda: None):
    for x, gain, y in data or batches():
        optimizer.zero_grad()
        F.cross_entropy(model(x, gain), y).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        after()
    fingerprint(model, optimizer)


def adam(model):
    return torch.optim.AdamW(model.parameters(), 0.01)


def plain():
    train(model := Net(), adam(model))


def loader():
    columns = [torch.cat(column) for column in zip(*batches())]
    train(model := Net(), adam(model), DataLoader(TensorDataset(*columns), 8, num_workers=1))


def checkpointing():
    train(model := Net(reentrant=False), adam(model))


def reentrant_checkpointing():
    train(model := Net(reentrant=True), adam(model))


def accumulation():
    optimizer = adam(model := Net())
    for index, (x, gain, y) in enumerate(batches(3 * STEPS, 3 * AT + 1)):
        (F.cross_entropy(model(x, gain), y) / 3).backward()
        if index % 3 == 2:
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
    fingerprint(model, optimizer)


def autocast():
    optimizer = adam(model := Net())
    for x, gain, y in batches():
        with torch.autocast("cpu", torch.bfloat16):
            loss = F.cross_entropy(model(x, gain), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    fingerprint(model, optimizer)


def scaler(fused=False):
    model, scaler = Net(), torch.amp.GradScaler("cpu", init_scale=2.0**19)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, fused=fused)
    for x, gain, y in batches():
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = F.cross_entropy(model(x, gain), y)
        scaler.scale(loss).backward()
        if not fused:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
    fingerprint(model, optimizer, scaler)


def fused_scaler():
    scaler(fused=True)


def ddp():
    def member(rank):
        model = nn.parallel.DistributedDataParallel(Net(), find_unused_parameters=True)
        train(model, adam(model), batches(at=AT if rank else -1, seed=rank))

    on_ranks(member, 2)


def fsdp():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    def member(rank):
        model, mesh = Net(), init_device_mesh("cpu", (2,))
        for module in (model.block, model):
            fully_shard(module, mesh=mesh)
        train(model, adam(model), batches(at=AT if rank else -1, seed=rank))

    on_ranks(member, 2)


def two_optimizers():
    """A GAN, whose generator's result is made before the other's update and used after it."""
    generator, critic = Net(), nn.Sequential(nn.utils.spectral_norm(nn.Linear(3, 8)), nn.LeakyReLU(), nn.Linear(8, 1))
    first, second = adam(generator), adam(critic)
    for x, gain, _ in batches():
        fake = generator(x, gain)
        second.zero_grad()
        (F.softplus(-critic(x[:, :3])).mean() + F.softplus(critic(fake.detach())).mean()).backward()
        second.step()
        first.zero_grad()
        F.softplus(-critic(fake)).mean().backward()
        first.step()
    fingerprint(generator, critic, first, second)


def split_optimizers():
    model = Net()
    matrices = torch.optim.SGD([p for p in model.parameters() if p.dim() == 2], 0.05, momentum=0.9)
    others = torch.optim.Adam([p for p in model.parameters() if p.dim() < 2], 0.01)
    for x, gain, y in batches():
        F.cross_entropy(model(x, gain), y).backward()
        for optimizer in (matrices, others):
            optimizer.step()
            optimizer.zero_grad()
    fingerprint(model, matrices, others)


def ema():
    average = copy.deepcopy(model := Net()).eval()

    def follow():
        for mean, weight in zip(average.parameters(), model.parameters()):
            mean.data.mul_(0.9).add_(weight.data, alpha=0.1)
        with torch.no_grad():
            average(torch.ones(4, 8), torch.ones(4, 1))

    train(model, adam(model), after=follow)
    fingerprint(average)


class SignDescent(torch.optim.Optimizer):
    def __init__(self, weights):
        super().__init__(weights, {"lr": 0.01})

    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                weight.data.sub_(weight.grad / (weight.grad.abs() + 1e-8), alpha=group["lr"])


def custom_optimizer():
    train(model := Net(), SignDescent(model.parameters()))


def by_hand():
    model = Net()
    for x, gain, y in batches():
        F.cross_entropy(model(x, gain), y).backward()
        for weight in model.parameters():
            weight.data -= 0.05 * weight.grad.data
            weight.grad.data.zero_()
    fingerprint(model)


def closure():
    model = Net().eval()
    optimizer = torch.optim.LBFGS(model.parameters(), 0.02, max_iter=3)
    for x, gain, y in batches():

        def evaluate(x=x, gain=gain, y=y):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x, gain), y)
            loss.backward()
            return loss

        optimizer.step(evaluate)
    fingerprint(model)


class Root(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x.abs().sqrt()

    @staticmethod
    def backward(context, gradient):
        (x,) = context.saved_tensors
        return gradient * x.sign() / (2 * x.abs().sqrt())  # origin: custom_function


def custom_function():
    optimizer = adam(model := nn.Linear(8, 3))
    for x, gain, _ in batches():
        optimizer.zero_grad()
        Root.apply(model(x) * (gain + 1)).mean().backward()
        optimizer.step()
    fingerprint(model, optimizer)


def without_modules():
    weight = torch.randn(8, 3, requires_grad=True)
    for x, gain, y in batches():
        logits = x @ weight * gain.sqrt()  # origin: without_modules
        F.cross_entropy(logits, y).backward()
        with torch.no_grad():
            weight -= 0.1 * weight.grad
        weight.grad = None
    fingerprint(weight)


def skips_bad_losses():
    optimizer = adam(model := Net().eval().train())
    for x, gain, y in batches():
        loss = F.cross_entropy(model(x, gain), y)
        if not math.isfinite(loss.item()):
            continue
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    fingerprint(model, optimizer)


def adversarial():
    """Each step first takes the gradient by its input, and throws the weights' gradients away."""
    optimizer = adam(model := Net())
    for x, gain, y in batches():
        F.cross_entropy(model(x.requires_grad_(), gain.abs()), y).backward()
        optimizer.zero_grad()
        F.cross_entropy(model((x + 0.1 * x.grad.sign()).detach(), gain), y).backward()
        optimizer.step()
        optimizer.zero_grad()
    fingerprint(model, optimizer)


def on_a_thread():
    optimizer = adam(model := Net())
    thread = threading.Thread(target=train, args=(model, optimizer))
    thread.start()
    thread.join()


def scripted():
    model = Net()
    model.head = torch.jit.script(model.head)
    train(model, adam(model))


CALLS, HISTORY = 0, []


class Stateful(nn.Module):
    """It changes every kind of state that it can reach, and what it computes depends on all of it."""

    instances = 0

    def __init__(self):
        super().__init__()
        self.fc, self.calls, self.notes = nn.Linear(8, 3), 0, {"seen": 0}
        self.generator, self.chance = torch.Generator().manual_seed(3), random.Random(4)
        self.register_buffer("mean", torch.zeros(3))

    def forward(self, x, _):
        global CALLS
        CALLS, self.calls = CALLS + 1, self.calls + 1
        Stateful.instances += 1
        self.notes["seen"] += len(x)
        HISTORY.append(random.random() + self.chance.random())
        print("forward", self.calls)
        y = self.fc(x.mul_(2)) + 0.01 * torch.randn(3, generator=self.generator) + 0.01 * (HISTORY[-1] + self.mean)
        self.mean.lerp_(y.detach().mean(0), 0.5)
        factor = 0 if BAD and self.calls == AT + 1 else 1
        return y * factor / factor  # origin: stateful


def stateful():
    model, hooked = Stateful(), 0

    def count(*_):
        nonlocal hooked
        hooked += 1

    model.fc.register_forward_hook(count)
    model.fc.weight.register_hook(count)
    train(model, adam(model))
    fingerprint(CALLS, HISTORY, hooked, model.calls, model.notes, model.instances, model.generator.get_state())


class Counting(nn.Linear):
    ticks = itertools.count()

    def forward(self, x, gain):
        return super().forward(x) * gain.sqrt() + next(self.ticks)  # origin: with_an_iterator


def with_an_iterator():
    train(model := Counting(8, 3), adam(model))
    fingerprint(next(Counting.ticks))


def with_a_collective():
    class Gathering(Net):
        def forward(self, x, gain):
            torch.distributed.all_reduce(total := x.sum())
            return super().forward(x + total / 100, gain)

    on_ranks(lambda rank: train(model := Gathering(), adam(model), batches(at=AT if rank else -1, seed=rank)), 2)


def sensitive_kernels():
    """PyTorch computes these in another way for a tool that watches its kernels, or its functions."""
    teacher = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1).eval()
    teacher.requires_grad_(False)

    class Student(Net):
        def forward(self, x, gain):
            y = super().forward(x + teacher(x[None])[0], gain)
            return y + y.sigmoid().cumprod(1) + y.sigmoid().prod(1, keepdim=True)

    with torch.device("cpu"):
        train(model := Student(), adam(model))


def compiled():
    train(model := torch.compile(Net(), backend="aot_eager", fullgraph=True), adam(model))
    report_compiles()


def compiled_blocks():
    model = Net()
    model.block.compile(backend="aot_eager")
    train(model, adam(model))
    report_compiles()


def compiled_step():
    optimizer = adam(model := Net())

    @torch.compile(backend="aot_eager")
    def step(x, gain, y):
        optimizer.zero_grad()
        F.cross_entropy(model(x, gain), y).backward()
        optimizer.step()

    for batch in batches():
        step(*batch)
    fingerprint(model, optimizer)
    report_compiles()


def report_compiles():
    counters = torch._dynamo.utils.counters
    fingerprint(dict(counters["stats"]))


if __name__ == "__main__":
    torch.manual_seed(0)
    random.seed(0)
    globals()[sys.argv[1]]()
