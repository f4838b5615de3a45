"""The smallest source whose files only grow, and hold many steps each."""

import os

import numpy as np

from dumpwatch import table
from dumpwatch.model import Layout as TensorLayout
from dumpwatch.model import Tensor
from dumpwatch.roles import Declaration, Role
from dumpwatch.sources.paths import Layout
from dumpwatch.sources.records import Stretch
from dumpwatch.sources.source import Source

FILE = "steps.tape"
NODES = {"guess": Role.ACTIVATION, "error": Role.LOSS}


def append(root, rank, launch, iteration, time, value):
    """One step. `time` is in microseconds."""
    folder = root / f"reel-{launch}" / f"rank{rank}"
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / FILE, "a") as file:
        file.write(f"{iteration} {time} {value}\n")
    return folder


class TapeStream:
    growing = (FILE,)

    def __init__(self, folder, place, catalog):
        self.path, self.launch, self.catalog = os.path.join(folder, FILE), place.worker, catalog

    def claim(self, names):
        return [name for name in names if name == FILE]

    def read(self, names, bookmark, limit, final):
        with open(self.path) as file:
            lines = [line.split() for line in file if line.endswith("\n")]
        start = int(bookmark or 0)
        steps = np.array(lines[start : start + max(limit // len(NODES), 1)], float).reshape(-1, 3)
        ids = self.catalog.tensors.ids([Tensor(0, node.title(), node, "output", 0) for node in NODES])
        for number, role in zip(ids, NODES.values(), strict=True):
            self.catalog.declare(number, Declaration(role=role, feeders=tuple(ids[: ids.index(number)])))
        iterations, times, values = steps.repeat(len(NODES), axis=0).T
        rows = table.of_numbers(values)
        rows["tensor"], rows["sequence"] = np.tile(ids, len(steps)), np.tile(range(len(NODES)), len(steps))
        rows["layout"] = self.catalog.layouts.id(TensorLayout("float32", ()))
        return Stretch(
            rows=rows,
            iterations=iterations.astype(int),
            times=times.astype(int),
            launch=self.launch,
            bookmark=b"%d" % (start + len(steps)),
            left=len(NODES) * max(len(lines) - start - len(steps), 0),
        )


class Tape(Source):
    name = "tape"
    expected = f"reel-LAUNCH/rankR/{FILE}"
    layouts = (Layout("reel-(?P<worker>.+)/rankR"),)

    skimmable = True

    def stream(self, folder, place, catalog):
        return TapeStream(folder, place, catalog)
