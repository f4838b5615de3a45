"""One training loop, with a setting for each thing that people change between two runs."""

import copy
import json
import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
import torch._dynamo  # every optimizer imports it
from torch import distributed


def adamw(**settings):
    return lambda weights: torch.optim.AdamW(weights, **{"lr": 3e-3} | settings)


def sgd(**settings):
    return lambda weights: torch.optim.SGD(weights, **{"lr": 0.05, "momentum": 0.9} | settings)


@dataclass
class Job:
    source: str
    """`statistics:LEVEL` or `tensor:LEVEL` for msprobe, `capture:TRACED_STEPS`, or `log`."""
    model: Callable
    steps: int = 3
    size: int = 8
    optimizer: Callable = field(default_factory=adamw)
    change: Callable = lambda model: None
    """It may alter the new model, or give another."""
    batch: Callable = lambda batch, step, rank: batch
    rate: Callable = lambda step: 1.0
    autocast: torch.dtype | None = None
    dtype: torch.dtype = torch.float32
    scaler: bool = False
    clip: float | None = None
    micro_batches: int = 1
    divides: bool = True
    zeroes: bool = True
    ranks: int = 1
    seed: int = 0
    resume_at: int = 0
    """The steps before it are trained unrecorded. The job then starts again from what it `restores`."""
    restores: tuple = ("model", "optimizer", "schedule", "data")
    autocast_after_resume: torch.dtype | None = None
    dumped: tuple = ()


class Trainer:
    def __init__(self, job, rank, seed):
        torch.manual_seed(seed)
        model = job.model()
        self.job, self.rank, self.data = job, rank, model.data
        changed = job.change(model)
        self.model = (model if changed is None else changed).to(job.dtype)
        self.wrapped = torch.nn.parallel.DistributedDataParallel(self.model) if job.ranks > 1 else self.model
        self.optimizer = job.optimizer(self.model.parameters())
        self.schedule = torch.optim.lr_scheduler.LambdaLR(self.optimizer, job.rate)
        self.scaler = torch.amp.GradScaler("cpu", init_scale=1024.0, enabled=job.scaler)

    def step(self, number):
        job, total, norm = self.job, 0.0, math.nan
        batch = job.batch(
            self.data(torch.Generator().manual_seed(number + 1000 * job.seed), job.size), number, self.rank
        )
        batch = [each.to(job.dtype) if each.is_floating_point() else each for each in batch]
        own = [each.chunk(job.ranks)[self.rank] for each in batch]
        yield
        for part in zip(*(each.chunk(job.micro_batches) for each in own), strict=True):
            with torch.autocast("cpu", job.autocast, enabled=bool(job.autocast)):
                loss = self.wrapped(*part)
            if job.micro_batches > 1 and job.divides:
                loss = loss / job.micro_batches
            self.scaler.scale(loss).backward()
            total += loss.item()
        self.scaler.unscale_(self.optimizer)
        if job.clip:
            norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), job.clip).item()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        rate = self.schedule.get_last_lr()[0]
        self.schedule.step()
        if job.zeroes:
            self.optimizer.zero_grad()
        yield {"loss": total, "grad_norm": norm, "learning_rate": rate}


def resumed(job, rank):
    """A new trainer, and the number of its first batch."""
    earlier = Trainer(job, rank, job.seed)
    for number in range(job.resume_at):
        list(earlier.step(number))
    trainer = Trainer(replace(job, autocast=job.autocast_after_resume or job.autocast), rank, job.seed + 1)
    for name in {"model", "optimizer", "schedule"} & set(job.restores):
        getattr(trainer, name).load_state_dict(copy.deepcopy(getattr(earlier, name).state_dict()))
    if "schedule" not in job.restores:
        for group in trainer.optimizer.param_groups:
            group["lr"] = trainer.schedule.get_last_lr()[0]
    return trainer, job.resume_at * ("data" in job.restores)


def debugger_for(folder, rank, job):
    from msprobe.pytorch import PrecisionDebugger

    task, _, level = job.source.partition(":")
    settings = {"task": task, "dump_path": str(folder), "rank": [], "step": list(job.dumped), "level": level}
    path = folder.with_name(f"{folder.name}{rank}.json")
    path.write_text(json.dumps(settings | {task: {"scope": [], "list": [], "data_mode": ["all"]}}))
    debugger = PrecisionDebugger(config_path=str(path))
    path.unlink()
    return debugger


def train(folder, rank, settings):
    job = Job(**settings)
    kind, _, traced = job.source.partition(":")
    torch.set_num_threads(1)
    if job.ranks > 1:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        distributed.init_process_group("gloo", f"file://{folder}.meeting", rank=rank, world_size=job.ranks)
    trainer, first = resumed(job, rank) if job.resume_at else (None, 0)
    debugger = debugger_for(folder, rank, job) if kind in ("statistics", "tensor") else None
    if kind == "capture":
        from dumpwatch import capture

        capture.start(folder, traced)
    if kind == "log":
        from torch.utils.tensorboard import SummaryWriter

        writer = SummaryWriter(folder)
    trainer = trainer or Trainer(job, rank, job.seed)
    for done in range(job.steps - job.resume_at):
        step = trainer.step(first + done)
        next(step)
        if debugger:
            debugger.start(model=trainer.wrapped)
        figures = next(step)
        if debugger:
            debugger.stop()
            debugger.step()
        for name, value in figures.items() if kind == "log" else ():
            if name != "grad_norm" or job.clip:
                writer.add_scalar(f"train/{name}", value, job.resume_at + done)
    if kind == "log":
        writer.close()
