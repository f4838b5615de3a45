"""Run by MindSpore's Python: `capture_mindspore_job.py MODEL SIZE MODE WAY FOLDER` trains as its standard input says.

Each line asks for a number of steps, after which may come their way: `plain`, `capture` or `norms`. It is answered with
the CPU seconds so far, of all threads, and the peak and the present memory in kB.
"""

import contextlib
import ctypes
import json
import os
import re
import sys
import time
from pathlib import Path

kind, size, mode, way, folder = sys.argv[1:]
size, _, scale = size.partition("*")  # `small*2` has twice the rows in a batch
answers = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)
# Whether the allocator returns memory to the system differs between two equal processes, by several percent of a step.
ctypes.CDLL(None).mallopt(-3, 1 << 25)
ctypes.CDLL(None).mallopt(-1, 1 << 30)
if way == "dump":
    common = {"dump_mode": 0, "path": folder, "net_name": "Net", "iteration": "all", "input_output": 0, "kernels": []}
    settings = {
        "common_dump_settings": {**common, "support_device": [0]},
        "e2e_dump_settings": {"enable": True, "trans_flag": True},
    }
    Path(f"{folder}.json").write_text(json.dumps(settings))
    os.environ["MINDSPORE_DUMP_CONFIG"] = f"{folder}.json"

import mindspore as ms  # noqa: E402
import numpy as np  # noqa: E402
from mindspore import nn, ops  # noqa: E402

ms.device_context.cpu.op_tuning.threads_num(1)
ms._c_expression.disable_multi_thread()  # its queues spin while they wait, which would count as the work of a step
ms.set_context(mode=ms.GRAPH_MODE if mode == "graph" else ms.PYNATIVE_MODE)
ms.set_seed(0)
if way in ("capture", "norms"):
    from dumpwatch.capture.mindspore import measure
if way == "capture":
    from dumpwatch import capture
    from dumpwatch.capture import iterations
    from dumpwatch.capture.session import SESSION

    iterations.EARLY_STEPS = iterations.FIRST_SURVEYS = 2  # what is timed is the rest of a long job
    capture.start(folder)


@contextlib.contextmanager
def switched_off():
    assert SESSION.active, "the capture has failed"
    SESSION.active = False
    yield
    SESSION.active = True


def take_norms(tensors):
    """The least that any watcher of every gradient and weight must do. MindSpore's own operators would be slower."""
    if "norms" in options:
        measure.norms(tensors)
    return tensors


class Block(nn.Cell):
    def __init__(self, width):
        super().__init__()
        self.first, self.second = nn.LayerNorm((width,)), nn.LayerNorm((width,))
        self.qkv, self.out = nn.Dense(width, 3 * width), nn.Dense(width, width)
        self.mlp = nn.SequentialCell(nn.Dense(width, 4 * width), nn.GELU(), nn.Dense(4 * width, width))

    def construct(self, x):
        rows, length, width = x.shape
        q, k, v = ops.unstack(self.qkv(self.first(x)).reshape(rows, length, 3, 4, -1).transpose(2, 0, 3, 1, 4))
        weights = ops.softmax(ops.matmul(q, k.swapaxes(2, 3)) * (width / 4) ** -0.5)
        x = x + self.out(ops.matmul(weights, v).swapaxes(1, 2).reshape(rows, length, width))
        return x + self.mlp(self.second(x))


class Residual(nn.Cell):
    def __init__(self, width):
        super().__init__()
        halves = [nn.Conv2d(width, width, 3), nn.BatchNorm2d(width), nn.ReLU()]
        self.body = nn.SequentialCell(*halves, nn.Conv2d(width, width, 3), nn.BatchNorm2d(width))

    def construct(self, x):
        return ops.relu(self.body(x) + x)


def scaled(rows):
    return max(1, int(rows * float(scale or 1)))


def transformer():
    layers, width, rows, length = {"large": (4, 256, 4, 128), "small": (2, 64, 2, 48)}[size]
    body = [nn.Embedding(1000, width), *(Block(width) for _ in range(layers)), nn.Dense(width, 10), nn.Flatten()]
    return body, np.random.randint(1000, size=(8, scaled(rows), length), dtype=np.int32)


def resnet():
    body = [nn.Conv2d(3, 16, 3), *(Residual(16) for _ in range(4)), nn.AvgPool2d(8, 8), nn.Flatten(), nn.Dense(256, 10)]
    return body, np.random.randn(8, 2, 3, 32, 32).astype("f4")


def mlp():
    width, rows = {"small": (512, 256), "tiny": (16, 8)}[size]
    body = [*(layer for _ in range(3) for layer in (nn.Dense(width, width), nn.ReLU())), nn.Dense(width, 10)]
    return body, np.random.randn(8, scaled(rows), width).astype("f4")


layers, data = globals()[kind]()
net = nn.SequentialCell(layers)
model = nn.WithLossCell(net, nn.SoftmaxCrossEntropyWithLogits(sparse=True, reduction="mean"))
train = nn.TrainOneStepCell(model, nn.Adam(net.trainable_params(), 1e-4)).set_train()
batches = [(ms.Tensor(x), ms.Tensor(np.random.randint(10, size=len(x), dtype=np.int32))) for x in data]
if mode == "pynative":  # in graph mode, Python never sees the gradients
    train.grad_reducer.construct = take_norms
weights, done = net.trainable_params(), 0
for line in sys.stdin:
    steps, *options = line.split()
    with switched_off() if way == "capture" and {"plain", "norms"} & {*options} else contextlib.nullcontext():
        for done in range(done + 1, done + 1 + int(steps)):  # noqa: B020
            float(train(*batches[done % 8]))
            take_norms(weights)
    ms.runtime.synchronize()
    status = Path("/proc/self/status").read_text()
    peak, now = (re.search(rf"{name}:\s*(\d+)", status)[1] for name in ("VmHWM", "VmRSS"))
    print(time.process_time(), peak, now, file=answers, flush=True)
os._exit(0)  # the capture writes what it holds, and MindSpore need not be unloaded
