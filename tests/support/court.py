"""Makes up training steps as rows of the table, and shows them to a judge the way the engine does."""

import itertools
import json
import math
from pathlib import Path

import numpy as np

from dumpwatch import incidents, table, watchpoints
from dumpwatch.clock import Clock
from dumpwatch.incidents import detectors
from dumpwatch.model import Layout, Tensor
from dumpwatch.sources import known
from dumpwatch.table import Catalog, Step

NAN, INF = math.nan, math.inf


def number(catalog, tensor):
    """Only msprobe's tensors have labels."""
    catalog.expect("msprobe" if tensor.label else "mindspore")
    return catalog.tensors.id(tensor)


def row(catalog, tensor, values):
    values = values if isinstance(values, np.ndarray) else np.array(values, np.float32)
    rows = table.blank(1)
    finite = values[np.isfinite(values)].astype(float)
    counts = {"nan": np.isnan(values), "pos_inf": np.isposinf(values), "neg_inf": np.isneginf(values)}
    for bit, (name, found) in zip((table.NAN, table.POS_INF, table.NEG_INF), counts.items(), strict=True):
        rows[name] = found.sum()
        rows["flags"] |= bit * bool(found.any())
    rows["count"], rows["zero"] = values.size, (finite == 0).sum()
    if len(finite):
        rows["min"], rows["max"], rows["mean"] = finite.min(), finite.max(), finite.mean()
        rows["l2"] = np.linalg.norm(finite)
    rows["tensor"] = number(catalog, tensor)
    rows["layout"] = catalog.layouts.id(Layout(values.dtype.name, values.shape))
    return rows


def op(node, *outputs, inputs=()):
    """A MindSpore operator's tensors. Its type is the end of its name."""
    op_type = node.rpartition("_")[2].partition("-op")[0]
    return [
        (Tensor(0, op_type, node, io, slot), values)
        for io, tensors in (("input", inputs), ("output", outputs))
        for slot, values in enumerate(tensors)
    ]


def parameter(name, values):
    return [(Tensor(0, "Parameter", name, "output", 0), values)]


class Court:
    """A judge, with what the engine keeps for it."""

    def __init__(self, root="/nonexistent", catalog=None, ignores=(), watch=()):
        self.root, self.catalog = str(root), catalog or Catalog()
        self.ignores = [incidents.Ignore(**table) for table in ignores]
        self.watchpoints = watchpoints.parse(list(watch))
        self.ids = itertools.count(1)
        self.stored, self.seen = (), set()
        self.restart()

    def restart(self):
        self.graphs = known.graphs(self.root, self.catalog)
        self.judge = incidents.Judge(
            "run",
            self.catalog,
            self.graphs,
            detectors.parse({}),
            self.ignores,
            self.watchpoints,
            self.stored,
            self.ids.__next__,
            Clock(),
        )

    def step(self, iteration, *operators, rank=0, execution=0, **more):
        rows = table.join(row(self.catalog, *each) for tensors in operators for each in tensors)
        rows["sequence"] = np.arange(len(rows)) + iteration * 1000
        return Step(rank=rank, execution=execution, iteration=iteration, rows=rows, **more)

    def show(self, step, whole=True):
        self.graphs.of(step.rank).learn(step.rows, step.folders[0] if step.folders else "", step.execution)
        self.seen.add((step.rank, step.execution))
        self.judge.ended = frozenset(key for key in self.seen if key[1] < max(each for _, each in self.seen))
        (self.judge.settle if whole else self.judge.preview)(step)
        return self.incidents()

    def settle(self, *arguments, **options):
        return self.show(self.step(*arguments, **options))

    def preview(self, *arguments, **options):
        return self.show(self.step(*arguments, **options), whole=False)

    def incidents(self):
        self.stored = self.judge.incidents()
        return self.stored


def alarms(found):
    return [incident for incident in found if incident.is_alert]


def gist(found):
    return [(i.kind, i.severity, i.rank, i.iteration, i.node, i.cause) for i in alarms(found)]


def tensor(*values, grad=False, dtype="float32"):
    """A tensor as msprobe describes it. One value makes a scalar."""
    data = np.array(values, float)
    with np.errstate(invalid="ignore"):
        found = {"Max": data.max(), "Min": data.min(), "Mean": data.mean(), "Norm": np.linalg.norm(data)}
    shape = [len(values)] if len(values) > 1 else []
    return {"type": "torch.Tensor", "dtype": f"torch.{dtype}", "shape": shape, **found, "requires_grad": grad}


def forward(inputs, *outputs, **more):
    return {"input_args": inputs, "input_kwargs": {}, "output": list(outputs), **more}


def backward(inputs, *outputs):
    return {"input": inputs, "output": list(outputs)}


def record(root, step, calls, rank=0, stack=None):
    """Write one step of an msprobe dump."""
    folder = Path(root) / f"step{step}" / f"rank{rank}"
    folder.mkdir(parents=True, exist_ok=True)
    dump = {"task": "statistics", "level": "L1", "framework": "pytorch", "dump_data_dir": None, "data": calls}
    (folder / "dump.json").write_text(json.dumps(dump, indent=1))
    (folder / "stack.json").write_text(json.dumps(stack or {}))
    return folder
