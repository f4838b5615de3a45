"""Says where in a tensor the bad elements are: in which samples, rows or channels."""

import os

import numpy as np
from numpy.typing import NDArray

from dumpwatch.errors import UnreadableError
from dumpwatch.files import open_regular
from dumpwatch.findings import Elements
from dumpwatch.graph import Graph
from dumpwatch.graph.operators import KEEPS_STATISTICS, plain
from dumpwatch.incidents.non_finite.trace import KEPT, Trace
from dumpwatch.roles import BACKWARD, HOLDS_BATCH, HOLDS_WEIGHT, IN_OPTIMIZER, IS_PARAMETER, UPDATE
from dumpwatch.stats import arrays
from dumpwatch.stats.dtypes import decode
from dumpwatch.tensorfiles import tensors

MAX_ELEMENTS = 1 << 26
"""A larger tensor is not read again, since the judge waits for it."""
MAX_LISTED = 6


def axes(trace: Trace, row: int) -> tuple[str, ...]:
    """A noun for a position along each axis. The first is a sample only if it is as long as the batch."""
    shape, marks = trace.layout(row).shape, trace.marks[row]
    nouns = [f"axis-{axis} position" for axis in range(len(shape))]
    batches = np.flatnonzero((trace.marks & HOLDS_BATCH != 0) & (trace.rows["count"] > 1))
    # The samples of one input may be flattened, as into tokens. Where all inputs are stored, the shortest tells.
    inputs = batches[trace.marks[batches] & IS_PARAMETER != 0].tolist() or batches[:1].tolist()
    size = min((trace.layout(each).shape[:1] for each in inputs), default=None)
    of_weights = marks & (HOLDS_WEIGHT | KEPT | UPDATE | IN_OPTIMIZER) or (
        marks & BACKWARD and shape in trace.weight_shapes
    )
    if shape and shape[:1] == size and (marks & HOLDS_BATCH or not of_weights):
        spatial = trace.traits[row] & KEEPS_STATISTICS or "conv" in plain(trace.tensor(row).op_type)
        nouns[0] = "sample"
        if len(shape) == 2 or (spatial and len(shape) > 2):
            nouns[1] = "channel"
    elif len(shape) <= 2:
        nouns = [["element"], ["row", "column"]][len(shape) - 1][: len(shape)]
    return tuple(nouns)


def locate(graph: Graph, elements: Elements) -> str | None:
    """None if the tensor is a single number, or its file is too large, gone or changed."""
    seen = elements.seen
    if (count := seen.statistics.count or 0) <= 1:
        return None
    try:
        path, samples = graph.files_of(elements.folders, seen)
        hit = _bad_positions(path, elements) if path and count <= MAX_ELEMENTS else _bad_samples(samples, elements)
    except (OSError, UnreadableError):
        return None
    if hit is None:
        return None
    parts = [_listed(noun, found) for noun, found in zip(elements.axes, hit, strict=False) if not found.all()]
    if not parts and len(hit) < len(elements.axes):
        return f"In all {len(hit[0]):,} {elements.axes[0]}s."
    return f"In {'; in '.join(parts)} (counting from 0)." if parts else "All over the tensor."


def _bad_samples(path: str, elements: Elements) -> list[NDArray[np.bool_]] | None:
    """For the first axis alone, where the producer has kept no more than that."""
    if not path or (stored := tensors.locate(path)).shape != elements.seen.statistics.shape[:1]:
        return None
    with open_regular(path) as file:
        arrays.check(stored, os.fstat(file.fileno()).st_size)
        pieces = [decode(piece, stored.dtype).ravel() != 0 for piece in arrays.in_logical_order(file.fileno(), stored)]
    return [np.concatenate(pieces)]


def _bad_positions(path: str, elements: Elements) -> list[NDArray[np.bool_]] | None:
    """For each axis, whether a position holds a bad element. Beside a NaN, minus infinity may be a mask."""
    values, stored = elements.seen.statistics, tensors.locate(path)
    if stored.shape != values.shape:
        return None
    hit, start, total = [np.zeros(length, bool) for length in stored.shape], 0, 0
    with open_regular(path) as file:
        arrays.check(stored, os.fstat(file.fileno()).st_size)
        for piece in arrays.in_logical_order(file.fileno(), stored):
            decoded = decode(piece, stored.dtype).ravel()
            bad = np.flatnonzero(np.isnan(decoded) | np.isposinf(decoded) if values.nan else np.isinf(decoded))
            for found, positions in zip(hit, np.unravel_index(bad + start, stored.shape), strict=True):
                found[positions] = True
            start, total = start + len(decoded), total + len(bad)
    expected = (values.nan or values.neg_inf or 0) + (values.pos_inf or 0)
    return hit if total == expected else None


def _listed(noun: str, found: NDArray[np.bool_]) -> str:
    positions = np.flatnonzero(found).tolist()
    if len(positions) == 1:
        return f"{noun} {positions[0]} of {len(found):,}"
    more = f" and {len(positions) - MAX_LISTED:,} more" if len(positions) > MAX_LISTED else ""
    return f"{noun}s {', '.join(map(str, positions[:MAX_LISTED]))}{more} of {len(found):,}"
