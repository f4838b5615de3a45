"""Steps made in memory for the detectors, with a graph whose answers are simply given."""

import numpy as np

from dumpwatch import table
from dumpwatch.graph import Role, Weight
from dumpwatch.graph.calls import Calls
from dumpwatch.graph.code_lines import code_lines
from dumpwatch.graph.model_graph import Capabilities, Landmarks
from dumpwatch.incidents.detectors import Detectors, parse
from dumpwatch.incidents.detectors.frame import Index
from dumpwatch.model import Layout, Tensor
from dumpwatch.roles import BACKWARD, Frame

WEIGHTS = ("first", "gain", "last")


class Stage:
    """A model of a batch, three weights, a ReLU, a sigmoid and a loss. `step` replaces any of its tensors by name.

    Tensors are `batch`, `relu`, `sigmoid`, `loss`, and for each weight `W`, `W_before`, `W_gradient` and `W_rate`.
    None leaves one out.
    """

    shows = Capabilities()

    def __init__(self, settings=None, reported=False):
        self.catalog, self.version, self.reported = table.Catalog(), 0, reported
        self._calls = Calls(self.catalog)
        self.detectors = Detectors(Index(self.catalog), self, parse(settings or {}))
        self.role, self.ids = [], {}
        self.steps, self.iterations, self.values = [], {}, {}
        for weight in WEIGHTS:
            self.add(f"{weight}_before", "MatMul", Role.UNKNOWN, "input")
        self.add("relu", "ReLU", Role.ACTIVATION)
        self.add("sigmoid", "Sigmoid", Role.ACTIVATION)
        self.add("loss", "ReduceMean", Role.LOSS)
        self.add("backward", "ReluGrad", Role.GRADIENT)
        for weight in WEIGHTS:
            self.add(f"{weight}_rate", "ApplyMomentum", Role.UNKNOWN, "input")
            self.add(f"{weight}_gradient", "ApplyMomentum", Role.GRADIENT, "input")
        self.add("batch", "Parameter", Role.BATCH)
        for weight in WEIGHTS:
            self.add(weight, "Parameter", Role.WEIGHT)

    def add(self, node, op_type, role, io="output"):
        self.ids[node] = self.catalog.tensors.id(Tensor(0, op_type, node, io, 0))
        self.role.append(role)
        self.version += 1

    @property
    def calls(self):
        return self._calls.catch_up()

    def of(self, rank):
        return self

    def roles(self):
        return np.array(self.role, np.uint8)

    def weights(self):
        parts = ("", "_before", "_gradient", "_rate", "_rate")
        return [Weight(*(self.ids[weight + part] for part in parts)) for weight in WEIGHTS]

    def loss(self):
        return self.ids["loss"]

    def forward_of(self, tensor):
        return "forward" if self.role[tensor] == Role.GRADIENT else None

    def is_operator(self, tensor):
        return self.catalog.tensors[tensor].op_type != "Parameter"

    def marks(self, rows):
        return np.where(self.roles()[rows["tensor"]] == Role.GRADIENT, BACKWARD, 0)

    def is_container(self, tensor):
        return False

    def computed_in(self, tensor):
        return None

    def enclosing(self, tensor):
        return None

    def facts(self, fact):
        return []

    def landmarks(self):
        return Landmarks(self.weights(), self.loss(), None)

    def logged_curves(self, step):
        return None

    def code(self, tensor):
        return code_lines([Frame("train.py", 7, "")])

    def make(self, rank=0, **given):
        iteration = self.iterations.get(rank, 0)
        self.iterations[rank] = iteration + 1
        own, shared = np.random.default_rng([iteration, rank]), np.random.default_rng(iteration)
        tensors = {"batch": own.normal(size=8), "relu": own.random(8), "sigmoid": own.uniform(0.2, 0.8, 8)}
        tensors |= {"loss": own.uniform(1, 2), "backward": own.normal(size=8)}
        for weight in WEIGHTS:
            after = given.get(weight, 1 + 0.01 * shared.normal(size=8))
            tensors |= {weight: after, f"{weight}_before": self.values.get((rank, weight), np.ones(8))}
            tensors |= {f"{weight}_gradient": 0.1 * shared.normal(size=8), f"{weight}_rate": 0.01}
            if after is not None:
                self.values[rank, weight] = after
        tensors |= given
        shown = [name for name in self.ids if tensors.get(name) is not None]
        rows = table.join(self._row(name, tensors[name]) for name in shown)
        rows["sequence"] = iteration * 100 + np.arange(len(rows))
        return table.Step(rank=rank, execution=0, iteration=iteration, rows=rows)

    def step(self, count=1, rank=0, **given):
        for _ in range(count):
            self.steps.append(self.make(rank, **given))
            self.detectors.settle(self.steps[-1])
        return self

    def evaluate(self, count=1, rank=0, **given):
        absent = ["backward", *(weight + part for weight in WEIGHTS for part in ("", "_gradient", "_rate"))]
        return self.step(count, rank, **dict.fromkeys(absent) | given)

    def _row(self, name, values):
        dtype = "float16" if getattr(values, "dtype", None) == np.float16 else "float32"
        values = np.asarray(values, np.float64)
        row = table.blank(1)
        row["tensor"], row["count"] = self.ids[name], values.size
        row["layout"] = self.catalog.layouts.id(Layout(dtype, values.shape))
        row["flags"] = table.NAN * np.isnan(values).any() | table.POS_INF * np.isinf(values).any()
        if (values := values[np.isfinite(values)]).size:
            row["min"], row["max"], row["l2"] = values.min(), values.max(), np.linalg.norm(values)
            row["mean"] = np.nan if self.reported else values.mean()
        if self.reported:
            row["flags"] |= table.REPORTED
            for column in ("min", "max", "l2"):
                row[column] = float(f"{row[column][0]:.6g}")
        return row

    @property
    def incidents(self):
        return [finding.incident for finding in self.detectors.findings()]

    @property
    def found(self):
        return [(it.kind, it.node, it.iteration, it.state) for it in self.incidents]

    @property
    def finding(self):
        (only,) = self.incidents
        return only
