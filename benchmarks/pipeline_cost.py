"""Run by a peer's Python: prints a real pipeline's seconds per row, the share that the probe adds, and its margin.

Short passes alternate, and the medians of their CPU time are compared, since the difference is far below the drift
of a shared machine. The probe's thread, which beats throughout, is timed apart and charged to the probe.
"""

import io
import os
import statistics
import sys
import threading
import time

import numpy as np
import probe
from PIL import Image

kind, folder = sys.argv[1:]
PASSES, ROWS = {"tiny": (24, 2048), "images": (30, 128), "torch": (200, 8)}[kind]

picture = io.BytesIO()
noise = np.random.default_rng(0).integers(0, 256, (47, 62, 3), dtype=np.uint8)
Image.fromarray(noise).resize((500, 375), Image.BICUBIC).save(picture, "JPEG", quality=90)
JPEG = picture.getvalue()


class Pictures:
    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        return np.asarray(Image.open(io.BytesIO(JPEG)).resize((224, 224)), np.float32) / 255


def build():
    if kind == "torch":
        from torch.utils.data import DataLoader

        return DataLoader(Pictures(), batch_size=8)
    import mindspore.dataset as ds
    from mindspore.dataset import vision

    if kind == "tiny":
        data = ds.GeneratorDataset([(noise[:32, :32].copy(),)] * ROWS, ["image"], shuffle=False)
    else:
        data = ds.GeneratorDataset([(np.frombuffer(JPEG, np.uint8),)] * ROWS, ["image"], shuffle=False)
        data = data.map([vision.Decode(), vision.Resize((224, 224))])
    return data.map([vision.Normalize([128.0] * 3, [64.0] * 3), vision.HWC2CHW()]).batch(32)


def cpu_seconds(data):
    start = time.process_time()
    for _ in data:
        pass
    return time.process_time() - start


def heartbeat_seconds():
    (thread,) = (thread for thread in threading.enumerate() if thread.name == "dumpwatch-probe")
    return time.clock_gettime(time.pthread_getcpuclockid(thread.ident))


bare, watched = build(), probe.watch(build(), os.path.join(folder, kind))
cpu_seconds(bare), cpu_seconds(watched)
beats = heartbeat_seconds()
# Each goes first as often as second, since the state of the allocator favours one place.
pairs = [[cpu_seconds(data) for data in (bare, watched)[::order]][::order] for order in (1, -1) * (PASSES // 2)]
beats = (heartbeat_seconds() - beats) / (2 * PASSES)
base = statistics.median(without for without, _ in pairs)
differences = [with_probe - without for without, with_probe in pairs]
extra = statistics.median(differences) + beats
low, _, high = statistics.quantiles(differences)
# The notch of a box plot: about a 95% interval for the median.
print(base / ROWS, extra / base, 1.57 * (high - low) / PASSES**0.5 / base)
