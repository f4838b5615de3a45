"""The input pipeline: three stages, watched by the probe, of which `augment` is the slow one."""

import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from dumpwatch import probe
from dumpwatch.demo.network import FEATURES
from dumpwatch.demo.tape import Array

BATCH = 64
CHUNKS = 4
"""Per batch."""

Rows = tuple[Array, Array]


def batches(root: Path, seconds_per_batch: float) -> Iterable[Rows]:
    """Features and targets, without end."""
    source = probe.watch(_read(), root, "read", rank=0)
    augmented = probe.watch(_augment(source, seconds_per_batch / CHUNKS), root, "augment", rank=0)
    return probe.watch(_batch(augmented), root, "batch", rank=0)


def _read() -> Iterator[Rows]:
    random = np.random.default_rng(1)
    while True:
        x = random.standard_normal((BATCH // CHUNKS, FEATURES), np.float32)
        yield x, np.sin(x[:, :1]) + 0.8 * x[:, 1:2] + np.abs(x[:, 2:3])


def _augment(chunks: Iterable[Rows], seconds: float) -> Iterator[Rows]:
    random = np.random.default_rng(2)
    for features, targets in chunks:
        time.sleep(seconds)  # stands for costly work, and sets the pace of the whole job
        yield features + 0.05 * random.standard_normal(features.shape, np.float32), targets


def _batch(chunks: Iterable[Rows]) -> Iterator[Rows]:
    for group in zip(*[iter(chunks)] * CHUNKS, strict=False):
        features, targets = zip(*group, strict=True)
        yield np.concatenate(features), np.concatenate(targets)
