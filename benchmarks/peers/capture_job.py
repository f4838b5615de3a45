"""Run by PyTorch's Python: `capture_job.py MODEL SOCKET` serves training jobs, each in a fork that shares its imports.

A connection's first line is `SIZE WAY FOLDER ALLOCATION`. Each later one asks for a number of steps. After it may come
`brief`, for a batch of one row, or the way of those steps: `plain`, `capture` or `norms`. The answer has the job's CPU
seconds so far (of all threads), its peak and present memory in kB, and how often the capture waited for the device. The
line `nan` makes one bad step, and is answered with the time at which its backward pass ended and the seconds that the
rest of the step took, with the replay.
"""

import contextlib
import ctypes
import gc
import itertools
import json
import os
import re
import signal
import socket
import sys
import time
from pathlib import Path

import torch
import torch._dynamo  # every optimizer imports it
from torch import nn
from torch.nn import functional as F

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3

kind, address = sys.argv[1:]
if kind == "transformer":
    from transformers import GPT2Config, GPT2LMHeadModel
torch.set_num_threads(1)
torch.manual_seed(0)


class Residual(nn.Module):
    def __init__(self, before, after, stride):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.BatchNorm2d(after), nn.ReLU())
        self.second = nn.Sequential(nn.Conv2d(after, after, 3, 1, 1, bias=False), nn.BatchNorm2d(after))
        shortcut = (nn.Conv2d(before, after, 1, stride, bias=False), nn.BatchNorm2d(after)) if stride > 1 else ()
        self.shortcut = nn.Sequential(*shortcut)

    def forward(self, x):
        return F.relu(self.second(self.first(x)) + self.shortcut(x))


def scaled(rows):
    return max(1, int(rows * float(scale or 1)))


def transformer():
    """GPT-2. With 25 layers it has 304 weights."""
    layers, width, rows, length = {"large": (6, 256, 4, 128), "small": (6, 64, 2, 48), "deep": (25, 32, 1, 16)}[size]
    config = GPT2Config(vocab_size=1000, n_positions=128, n_embd=width, n_layer=layers, n_head=4, use_cache=False)
    model, data = GPT2LMHeadModel(config), torch.randint(1000, (64, scaled(rows), length))
    return model, lambda at: model(batch := data[at % 64, :most], labels=batch).loss


def resnet():
    """ResNet-20, for images of 32 by 32."""
    rows = scaled({"large": 80, "small": 4}[size])
    widths = [16] * 4 + [32] * 3 + [64] * 3
    blocks = [Residual(before, after, after // before) for before, after in itertools.pairwise(widths)]
    ends = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)
    model = nn.Sequential(nn.Conv2d(3, 16, 3, 1, 1), nn.BatchNorm2d(16), nn.ReLU(), *blocks, *ends)
    x, y = torch.randn(8, rows, 3, 32, 32), torch.randint(10, (8, rows))
    return model, lambda at: F.cross_entropy(model(x[at % 8, :most]), y[at % 8, :most])


def mlp():
    layers, width, rows = {"large": (3, 1024, 1536), "small": (3, 512, 256), "tiny": (0, 16, 8)}[size]
    hidden = [layer for _ in range(layers) for layer in (nn.Linear(width, width), nn.ReLU())]
    model = nn.Sequential(*hidden, nn.Linear(width, 10))
    x, y = torch.randn(4, scaled(rows), width), torch.randint(10, (4, scaled(rows)))
    return model, lambda at: F.cross_entropy(model(x[at % 4, :most]), y[at % 4, :most])


class Device:
    """Stands in for the events of an accelerator that is always behind, until something waits for it."""

    recorded = finished = waits = 0

    def record(self, stream=None):
        Device.recorded += 1
        self.number = Device.recorded

    def query(self):
        return self.number <= Device.finished

    def synchronize(self):
        Device.finished, Device.waits = self.number, Device.waits + 1


def count_waits():
    """Whatever else would wait for an accelerator counts too."""
    from dumpwatch.capture.pytorch import measure

    torch.cpu.Event, measure.is_on_host = Device, lambda _: False

    def counting(original):
        def counted(*arguments):
            caller = sys._getframe(1).f_code.co_filename
            Device.waits += "dumpwatch/capture" in caller and not caller.endswith("gate.py")  # it passes the job's on
            return original(*arguments)

        return counted

    for name in ("item", "tolist", "cpu", "numpy", "nonzero", "__bool__", "__float__", "__int__"):
        setattr(torch.Tensor, name, counting(getattr(torch.Tensor, name)))


@contextlib.contextmanager
def msprobe_step():
    debugger.start(model=model)
    yield
    debugger.stop()
    debugger.step()


@contextlib.contextmanager
def switched_off():
    assert SESSION.active, "the capture has failed"
    SESSION.active = False
    yield
    SESSION.active = True


def take_norms(tensors):
    """The least that any watcher of every gradient and weight must do."""
    with torch.no_grad():
        return [norm.item() for norm in torch._foreach_norm(tensors)]


def step(at, factor=None):
    with around():
        optimizer.zero_grad()
        loss = loss_of(at)
        (loss if factor is None else loss * torch.log(loss * factor)).backward()
        if "norms" in options:
            take_norms([weight.grad for weight in weights])
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if "norms" in options:
            take_norms(weights)


def bad_step(at):
    """The replay runs before `backward` returns, so the first weight's gradient marks the end of the job's own pass."""
    ended = []
    next(model.parameters()).register_post_accumulate_grad_hook(lambda _: ended.append(time.time()))
    step(at, -1)
    return ended[0], time.time() - ended[0]


def connection():
    """Returns only in a fork. Each line of the standard input announces a connection, and the server ends with it."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(address)
        server.listen()
        print("ready", flush=True)
        os.dup2(2, 1)
        gc.freeze()
        while sys.stdin.readline():
            accepted, _ = server.accept()
            if not os.fork():
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                return accepted.makefile("r"), accepted.makefile("w")
            accepted.close()
    os._exit(0)


requests, answers = connection()
size, way, folder, allocation = requests.readline().split()
size, _, scale = size.partition("*")  # `small*2` has twice the rows in a batch
# Whether the allocator returns memory to the system differs between two equal processes, by several percent of a step.
# So for time it never does. For memory it always does, so that the peak is that of the tensors.
ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 16 if allocation == "exact" else 1 << 25)
ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 1 << 17 if allocation == "exact" else 1 << 30)
around = {"anomaly": lambda: torch.autograd.set_detect_anomaly(True), "msprobe": msprobe_step}.get(
    way, contextlib.nullcontext
)
if way in ("capture", "waits"):
    from dumpwatch import capture
    from dumpwatch.capture.session import SESSION

    capture.start(folder)
if way == "waits":
    count_waits()
if way == "msprobe":
    from msprobe.pytorch import PrecisionDebugger

    settings = {"task": "statistics", "dump_path": folder, "level": "mix", "statistics": {"data_mode": ["all"]}}
    Path(f"{folder}.json").write_text(json.dumps(settings))
    debugger = PrecisionDebugger(config_path=f"{folder}.json")
model, loss_of = globals()[kind]()
optimizer = torch.optim.SGD(model.parameters(), 1e-4) if size == "tiny" else torch.optim.AdamW(model.parameters(), 1e-4)
weights, done, most = list(model.parameters()), 0, None
for line in requests:
    request, *options = line.split()
    most, Device.waits = 1 if "brief" in options else None, 0
    if request == "nan":
        print(*bad_step(done), file=answers, flush=True)
        continue
    with switched_off() if way == "capture" and {"plain", "norms"} & {*options} else contextlib.nullcontext():
        for done in range(done + 1, done + 1 + int(request)):  # noqa: B020
            step(done)
    seconds, status = time.process_time(), Path("/proc/self/status").read_text()
    peak, now = (re.search(rf"{name}:\s*(\d+)", status)[1] for name in ("VmHWM", "VmRSS"))
    print(seconds, peak, now, Device.waits, file=answers, flush=True)
os._exit(0)  # the capture writes what it holds, and PyTorch need not be unloaded
