"""How far the elements of one run's tensors lie from those of another's."""

import os
from collections import defaultdict, deque
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from dumpwatch import table
from dumpwatch.errors import UnreadableError
from dumpwatch.files import open_regular
from dumpwatch.model import Tensor
from dumpwatch.runs.reader import RunReader, StepHeader
from dumpwatch.sources import layouts
from dumpwatch.sources.folder import FolderReader
from dumpwatch.sources.paths import parts_of
from dumpwatch.stats import arrays
from dumpwatch.stats.dtypes import decode
from dumpwatch.table import Catalog, Rows
from dumpwatch.tensorfiles import tensors
from dumpwatch.tensorfiles.jobs import Ask, Change, Job
from dumpwatch.tensorfiles.measure import measure

File = tuple[str, int]
"""A path, and which of its tensors. The path is empty where there is no file."""
_NO_FILE = ("", 0)
MAX_SAMPLES, MAX_BATCH_ELEMENTS = 1 << 16, 1 << 26
"""A larger tensor is not searched for its samples in another order."""
SKETCH_NOISE = 0.03
"""More than a short type adds to a sum."""
_GOLDEN = 0.6180339887498949


def files_of(reader: RunReader, head: StepHeader, rows: Rows) -> list[File]:
    """The file of each of a step's rows, found by reading its folders again."""
    found: defaultdict[Tensor, list[tuple[int, str, int]]] = defaultdict(list)
    for parts in map(parts_of, head.folders):
        path, place, catalog = os.path.join(reader.root, *parts), layouts.locate(parts), Catalog()
        try:
            records = FolderReader(path, place, catalog).read(os.listdir(path), True) if place else None
        except OSError:
            continue
        if records and place:
            columns = records.rows[["tensor", "sequence", "part"]].tolist()
            for (tensor, sequence, part), file in zip(columns, records.files, strict=True):
                if not place.timed or head.start <= sequence <= head.end:
                    found[catalog.tensors[tensor]].append((sequence, file, part))
    # A loop writes one tensor several times, and its rows are in the same order as its files.
    waiting = {tensor: deque(sorted(own)) for tensor, own in found.items()}
    queues = (waiting.get(reader.catalog.tensors[tensor]) for tensor in rows["tensor"].tolist())
    return [queue.popleft()[1:] if queue else _NO_FILE for queue in queues]


def differences(
    pairs: Sequence[tuple[File, File]], tolerances: Sequence[tuple[float, float]], workers: int
) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    """For each pair of files: the mean of abs(a - b), and whether any element is beyond its rtol and atol.

    They are NaN and False where the files cannot be compared.
    """
    rows = table.blank(len(pairs))
    rows["part"] = [part for (_, part), _ in pairs]
    asks = {at: Ask(previous=other, tolerances=(tolerances[at],)) for at, (_, other) in enumerate(pairs)}
    measured = measure(Job([path for (path, _), _ in pairs], rows, np.ones(len(pairs), bool), asks), workers)
    means, beyond = np.full(len(pairs), np.nan), np.zeros(len(pairs), bool)
    is_finite = measured.rows["flags"] & table.NON_FINITE == 0
    for at, answer in measured.answers.items():
        if isinstance(answer.change, Change) and is_finite[at]:
            means[at], beyond[at] = answer.change.abs_mean_difference, not answer.change.close[0]
    return means, beyond


def are_shuffled(one: File, other: File) -> bool:
    """Whether two tensors hold about the same samples, along their first axis, and not in the same order."""
    try:
        a, b = map(_sketch, (one, other))
    except (OSError, UnreadableError):
        return False
    limit = SKETCH_NOISE * np.abs(a).mean() if len(a) > 1 and len(a) == len(b) else 0
    return bool(limit and np.abs(np.sort(a) - np.sort(b)).max() < limit < np.abs(a - b).max())


def _sketch(file: File) -> NDArray[np.float64]:
    """For each sample: a sum of its elements with fixed weights, which changes if they change places."""
    elements = tensors.locate(*file)
    if not (elements.shape and 0 < elements.count <= MAX_BATCH_ELEMENTS and elements.shape[0] <= MAX_SAMPLES):
        return np.zeros(0)
    sums, length, done = np.zeros(elements.shape[0]), elements.count // elements.shape[0], 0
    with open_regular(elements.path) as opened:
        arrays.check(elements, os.fstat(opened.fileno()).st_size)
        for piece in arrays.in_logical_order(opened.fileno(), elements):
            for start in range(0, len(piece), arrays.TILE_ELEMENTS):
                values = decode(piece[start : start + arrays.TILE_ELEMENTS], elements.dtype)
                samples, places = np.divmod(np.arange(done, done := done + len(values)), length)
                sums += np.bincount(samples, values * (places * _GOLDEN % 1 - 0.5), len(sums))
    return sums
