"""One of the two runs: its ranks, its steps and its curves."""

import functools
import os

import numpy as np

from dumpwatch import table
from dumpwatch.compare.outline import Outline
from dumpwatch.compare.step import Step
from dumpwatch.graph import Graph
from dumpwatch.runs import RunView, StepHeader
from dumpwatch.table import POINT, Points

KINDS_OF_STEP = 8


class Recording:
    """Where a job was started again and repeated some iterations, the last start's count."""

    def __init__(self, view: RunView) -> None:
        assert view.reader
        self.status, self.reader = view.status, view.reader
        self.heads: dict[int, dict[int, StepHeader]] = {}
        """By rank and iteration."""
        self.repeats = False
        for rank, head in self.reader.steps():
            own = self.heads.setdefault(rank, {})
            earlier = own.get(head.iteration)
            self.repeats |= bool(earlier and earlier.execution != head.execution)
            # An evaluation may have the number of a training step, and has fewer rows.
            if head.rows and (not earlier or (earlier.execution, earlier.rows) <= (head.execution, head.rows)):
                own[head.iteration] = head
        self.heads = {rank: own for rank, own in sorted(self.heads.items()) if own}
        self._outlines: dict[tuple[Graph, bytes], Outline] = {}
        self.curve = functools.cache(self._curve)

    @functools.cached_property
    def has_tensors(self) -> bool:
        """False for a log, which has only single numbers that no recorded operator made."""
        catalog, graphs = self.reader.catalog, [self.reader.graph(rank) for rank in self.heads][:1]
        has_shapes = any(layout.shape for layout in catalog.layouts.values)
        return has_shapes or any(graph.is_operator(each) for graph in graphs for each in range(len(catalog.tensors)))

    def iterations(self) -> np.typing.NDArray[np.int64]:
        """Those with a step, and those that are only a point on the curves."""
        stored = np.array([each for own in self.heads.values() for each in own], np.int64)
        return np.union1d(stored, self.curve(None)["iteration"])

    def step(self, rank: int, iteration: int) -> Step:
        head, graph = self.heads[rank][iteration], self.reader.graph(rank)
        rows = self.reader.rows(head.id)
        key = graph, rows["tensor"].tobytes() + rows["layout"].tobytes()
        outline = self._outlines.pop(key, None) or Outline(rows, graph, self.reader.catalog)
        self._outlines[key] = outline
        if len(self._outlines) > KINDS_OF_STEP * len(self.heads):
            del self._outlines[next(iter(self._outlines))]
        folder = os.path.join(self.reader.root, os.fsdecode(head.folders[-1]))
        return Step(self.reader, rank, head, folder, rows, outline)

    def _curve(self, rank: int | None) -> Points:
        """In the order of the iterations. Without a rank, the loss is the mean of all the ranks that have one."""
        if rank is not None:
            points = np.concatenate([np.zeros(0, POINT), *self.reader.curves(rank).values()])[::-1]
            return points[np.unique(points["iteration"], return_index=True)[1]]
        curves = [self.curve(each) for each in self.heads]
        curves = [each for each in curves if shows(each, "loss").any()] or curves or [np.zeros(0, POINT)]
        mean = curves[0].copy()
        whole = [each for each in curves if np.array_equal(each["iteration"], mean["iteration"])]
        with np.errstate(invalid="ignore"):
            mean["loss"] = np.mean([each["loss"] for each in whole], axis=0)
        mean["nan"] = np.bitwise_or.reduce([each["nan"] for each in whole])
        return mean


def shows(points: Points, curve: str) -> np.typing.NDArray[np.bool_]:
    """Which points have a value of a curve, be it NaN."""
    return np.asarray(~np.isnan(points[curve]) | (points["nan"] >> table.CURVES.index(curve) & 1 != 0))


def value_at(points: Points, curve: str, iteration: int) -> float | None:
    at = int(points["iteration"].searchsorted(iteration))
    point = points[at : at + 1]
    return float(point[curve][0]) if len(point) and point["iteration"][0] == iteration and shows(point, curve) else None
