"""Train runs of the plan with PyTorch under msprobe: `python -m benchmarks.models.train_torch FOLDER RUN...`."""

import json
import multiprocessing
import os
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from msprobe.pytorch import PrecisionDebugger
from torch import nn

from benchmarks.models import plan
from benchmarks.models.plan import CLASSES, EPOCH, FEATURES, TOKENS, VOCABULARY, WIDTH

PRETRAINED = "sentence-transformers/all-MiniLM-L6-v2"
WORDS = (
    "dog red paris piano cat blue london guitar horse green berlin violin sheep yellow rome drum cow purple madrid "
    "flute lion black vienna trumpet tiger white dublin cello wolf orange oslo harp bear pink lisbon organ fox brown "
    "athens clarinet"
)
"""Token `n` is a word on topic `n % 4`."""


class Conv(nn.Sequential):
    def __init__(self):
        layers = [nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)]
        super().__init__(*layers, nn.Conv2d(4, 3, 3), nn.ReLU(), nn.Flatten(), nn.Dropout(0.1))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.lstm = nn.Embedding(VOCABULARY, 8), nn.LSTM(8, WIDTH, batch_first=True)

    def forward(self, x):
        return self.lstm(self.embedding(x))[0][:, -1]


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.norm = nn.Linear(FEATURES, WIDTH), nn.LayerNorm(WIDTH)
        self.query, self.key, self.value = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.dropout = nn.Dropout(0.1)
        self.future = torch.ones(TOKENS, TOKENS, dtype=torch.bool).triu(1)

    def forward(self, x):
        x = self.project(x)
        normed = self.norm(x)
        scores = (self.query(normed) @ self.key(normed).transpose(1, 2) * 0.3).masked_fill(self.future, -torch.inf)
        return (x + self.dropout(torch.softmax(scores, -1)) @ self.value(normed)).mean(1)


class Pretrained(nn.Module):
    def __init__(self):
        from transformers import AutoModel, AutoTokenizer

        super().__init__()
        self.encoder = AutoModel.from_pretrained(PRETRAINED, add_pooling_layer=False).train()
        self.words = torch.tensor(AutoTokenizer.from_pretrained(PRETRAINED).convert_tokens_to_ids(WORDS.split()))

    def forward(self, x):
        return self.encoder(self.words[x]).last_hidden_state.mean(1)


class Gain(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH, dtype=dtype))

    def forward(self, x):
        return x * self.weight


class Net(nn.Module):
    """A body, and the tail in which faults are injected."""

    def __init__(self, run):
        super().__init__()
        self.run = run
        bodies = {"conv": Conv, "recurrent": Recurrent, "attention": Attention, "pretrained": Pretrained}
        self.body = bodies.get(run.kind, lambda: nn.Linear(FEATURES, WIDTH))()
        self.neck, self.rectifier = nn.Linear(384 if run.kind == "pretrained" else WIDTH, WIDTH), nn.ReLU()
        if run.kind in plan.GATED:
            self.gate, self.squash = nn.Linear(WIDTH, WIDTH), nn.Sigmoid() if run.kind == "attention" else nn.Tanh()
        self.gain = Gain(torch.bfloat16 if run.fault == "rounded_gain" else torch.float32)
        self.head = nn.Linear(WIDTH, 1 if run.kind in plan.REGRESSIONS else CLASSES)
        self.loss = nn.MSELoss() if run.kind in plan.REGRESSIONS else nn.CrossEntropyLoss()

    def forward(self, x, side, y):
        x = self.rectifier(self.neck(self.body(x)))
        if self.run.kind in plan.GATED:
            x = self.squash(self.gate(x))
        x = self.gain(x)
        if self.run.kind == "scaled":
            x = x + 0.1 * torch.sqrt((((x + 1) * side) ** 2).sum(1, keepdim=True))
        else:
            x = x * (torch.exp(side - 1) if self.run.kind == "recurrent" else torch.log(side + 2))
        return self.loss(self.head(x), y if y.is_floating_point() else y.long())


def origins(run):
    relu = 2 if run.kind == "conv" else 0
    first = ["Module.body.0.*", "Module.body.project.*", "Module.body.Linear.*", "*.conv2d.0.*", "*.linear.0.forward"]
    linears = {"conv": 1, "recurrent": 2, "attention": 6}.get(run.kind, -1)
    return {
        "nan_batch": [*first, "Module.Net.forward.*"],
        "large_batch": [*first, "Module.Net.forward.*"],
        "nan_log": ["Torch.log.0.forward"],
        "inf_exp": ["Torch.exp.0.forward"],
        "nan_weight": ["Module.head.*", f"Functional.linear.{linears}.forward"],
        "endless_overflow": ["Torch.sqrt.0.*"],
        "large_targets": ["Module.loss.*", "*mse_loss.0.forward", "Module.Net.forward.*"],
        "rate_burst": ["Module.*.forward.*", "Tensor.add_.*"],
        "dead_relu": ["Module.rectifier.*", f"Functional.relu.{relu}.forward"],
        "saturated_gate": ["Module.gate.*", "Module.squash.*", "*.sigmoid.0.*", "*.tanh.0.*"],
        **{fault: ["Module.gain.*"] for fault in ("rounded_gain", "forgotten_gain", "unreduced_gain")},
    }


def train(run, folder, rank, store):
    torch.set_num_threads(1)
    if run.ranks > 1:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", init_method=f"file://{store}/group", rank=rank, world_size=run.ranks)
    torch.manual_seed(run.seed)
    net = Net(run)
    config = Path(store, f"{rank}.json")
    level = "L0" if run.kind == "pretrained" else "mix"
    everything = {"scope": [], "list": [], "data_mode": ["all"]}
    task = {"task": "statistics", "dump_path": str(folder), "rank": [], "step": [], "level": level}
    config.write_text(json.dumps({**task, "statistics": everything}))
    debugger = PrecisionDebugger(config_path=str(config))

    trained = [p for p in net.parameters() if run.fault != "forgotten_gain" or p is not net.gain.weight]
    rounded = run.fault == "rounded_gain"  # its rates are too low for the gain's type
    optimizer, base, warm_up = {
        "conv": lambda: (torch.optim.SGD(trained, momentum=0.9, weight_decay=1e-4), 2e-3 if rounded else 0.02, 0),
        "recurrent": lambda: (torch.optim.Adam(trained), 1e-3 if rounded else 0.01, 0),
        "attention": lambda: (torch.optim.AdamW(trained), 0.02, 8),
        # SGD would turn a spike into NaN within three steps.
        "scaled": lambda: ((torch.optim.Adam if "large" in run.fault else torch.optim.SGD)(trained), 0.02, 0),
        "pretrained": lambda: (torch.optim.AdamW(trained, weight_decay=0, fused=True), 1e-4, 0),
    }[run.kind]()
    half = run.kind == "scaled"
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**18, growth_interval=25, enabled=half)
    accumulate = 2 if run.kind == "attention" else 1
    held_out = plan.batches(run, rank, evaluation=True)
    losses, shown, dumped = [], [], 0
    for step, batch in enumerate(plan.batches(run, rank)):
        if change := plan.damage(run, step):
            net.get_parameter(change[0]).data += change[1]
        optimizer.param_groups[0]["lr"] = plan.rate(run, step, base, warm_up)
        debugger.start(model=net)
        # float16 would turn the large batch into an overflow, and this run is about a finite spike.
        with torch.autocast("cpu", torch.float16, enabled=half and not run.fault.startswith("large")):
            loss = net(*map(torch.from_numpy, batch))
        scaler.scale(loss).backward()
        if (step + 1) % accumulate == 0:
            for p in net.parameters() if run.ranks > 1 else ():
                if not (run.fault == "unreduced_gain" and step >= run.onset and p is net.gain.weight):
                    dist.all_reduce(p.grad)
                    p.grad /= run.ranks
            if run.kind in ("recurrent", "pretrained"):
                nn.utils.clip_grad_norm_(trained, 1.0)
            scaler.step(optimizer)
            scaler.update()
            net.zero_grad()
        debugger.stop()
        debugger.step()
        losses.append(loss.item())
        shown.append(dumped)
        dumped += 1
        for _ in range(2 if run.kind == "conv" and (step + 1) % EPOCH == 0 else 0):
            debugger.start(model=net.eval())
            with torch.no_grad():
                net(*map(torch.from_numpy, next(held_out)))
            debugger.stop()
            debugger.step()
            net.train()
            dumped += 1
    if rank == run.ranks - 1:
        plan.write_truth(run, folder, losses, origins(run), shown.__getitem__)


def main(root, *names):
    """msprobe serves one run per process, so each is forked from this one, which has paid for the imports."""
    import torch._dynamo  # noqa: F401  (optimizers import it on first use)

    for run in map(plan.Run.named, names):
        with tempfile.TemporaryDirectory() as store:
            fork = multiprocessing.get_context("fork").Process
            workers = [fork(target=train, args=(run, Path(root, run.name), rank, store)) for rank in range(run.ranks)]
            for worker in workers:
                worker.start()
            for worker in workers:
                worker.join()


if __name__ == "__main__":
    main(*sys.argv[1:])
