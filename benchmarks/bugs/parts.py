"""What the training scripts share. Each is run as `SCRIPT CASE capture|dump LAUNCH`, in the folder for its results."""

import json
import sys
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F

CENTRES = torch.randn(6, 16, generator=torch.Generator().manual_seed(1))


def case(kind=None, onset=0, *, says="", launches=1, dump=True):
    """Marks a job, with the warning that it must raise and its iteration. With no `kind` it is sound.

    `dump` is False for a job that is not also run under msprobe. `plan.py` reads these arguments from the source.
    """
    return lambda job: job


def main(jobs):
    torch.manual_seed(0)
    jobs[sys.argv[1]]()


def launch():
    return int(sys.argv[3])


def steps(model, count, first=0):
    """The numbers of the steps, each under msprobe if a dump is wanted."""
    if sys.argv[2] != "dump":
        yield from range(first, count)
        return
    from msprobe.pytorch import PrecisionDebugger

    settings = {"task": "statistics", "dump_path": str(Path("run").absolute()), "rank": [], "step": [], "level": "mix"}
    path = Path(f"{torch.distributed.get_rank() if torch.distributed.is_initialized() else 0}.json")
    path.write_text(json.dumps({**settings, "statistics": {"scope": [], "list": [], "data_mode": ["all"]}}))
    debugger = PrecisionDebugger(config_path=str(path))
    for step in range(first, count):
        debugger.start(model=model)
        yield step
        debugger.stop()
        debugger.step()


def batch(size=32, spread=1.5):
    y = torch.randint(6, (size,))
    return CENTRES[y] + spread * torch.randn(size, 16), y


def mlp(*middle):
    return nn.Sequential(nn.Linear(16, 24), *middle, nn.ReLU(), nn.Linear(24, 12), nn.ReLU(), nn.Linear(12, 6))


def loss_of(model, *size):
    x, y = batch(*size)
    return F.cross_entropy(model(x), y)


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def fit(model, count=12, optimizer=None, loss=loss_of, after=lambda step: None):
    optimizer = optimizer or torch.optim.Adam(model.parameters(), 3e-3)
    for step in steps(model, count):
        update(optimizer, loss(model))
        after(step)


class Net(nn.Module):
    """Named layers, and a forward pass that is given as a function."""

    def __init__(self, run, **layers):
        super().__init__()
        self.run = run
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, *inputs):
        return self.run(self, *inputs)
