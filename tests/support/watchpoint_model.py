"""A plain NumPy model of the conditions, and a small driver that uses a Checker as the engine does."""

import math

import numpy as np

from dumpwatch import table, watchpoints
from dumpwatch.model import Tensor
from dumpwatch.tensorfiles.jobs import Job
from dumpwatch.tensorfiles.measure import measure

COMPARISONS = [f"{name}_{operator}" for name in ("max", "min", "max_min", "mean", "sd") for operator in ("gt", "lt")]
IDS = {
    "has_nan": 0,
    "has_inf": 1,
    **{name: number for number, name in enumerate(COMPARISONS, 3)},
    "non_finite": 13,
    "too_large": 15,
    "too_small": 16,
    "all_zero": 17,
    "change_too_large": 18,
    "change_too_small": 19,
    "not_changed": 20,
    "range": 21,
}


def model(condition, parameters, value, previous):
    """True for a hit, False for a pass, None if the tensor cannot be evaluated."""
    x = value.astype(np.float64).ravel()
    if condition in ("has_nan", "has_inf", "non_finite"):
        return bool({"has_nan": np.isnan(x), "has_inf": np.isinf(x), "non_finite": ~np.isfinite(x)}[condition].any())
    if not np.isfinite(x).all():
        return None
    start, end = parameters.get("range_start_inclusive", -math.inf), parameters.get("range_end_inclusive", math.inf)
    statistics = {
        "max": x.max(),
        "min": x.min(),
        "max_min": x.max() - x.min(),
        "mean": x.mean(),
        "abs_mean": abs(x).mean(),
        "sd": x.std(ddof=1) if x.size > 1 else 0.0,
        "zero_percentage": 100 * (x == 0).sum() / x.size,
        "range_percentage": 100 * ((start <= x) & (x <= end)).sum() / x.size,
    }
    if "change" in condition:
        if previous is None or previous.size != x.size or not np.isfinite(previous).all():
            return None
        p = previous.astype(np.float64).ravel()
        if condition == "not_changed":
            return bool((abs(x - p) <= parameters.get("atol", 1e-8) + parameters.get("rtol", 1e-5) * abs(p)).all())
        statistics["abs_mean_update_ratio"] = abs(x - p).mean() / (abs(p).mean() + parameters.get("epsilon", 1e-9))
    for name, limit in parameters.items():
        statistic, _, operator = name.rpartition("_")
        if statistic in statistics:
            actual = statistics[statistic]
            if {"gt": actual > limit, "lt": actual < limit, "ge": actual >= limit}[operator]:
                return True
    return False


class GivenGraph:
    """A graph whose answers the test sets, by node."""

    def __init__(self, catalog):
        self.catalog, self.names, self.classes, self.version, self.questions = catalog, {}, {}, 0, 0

    def full_name(self, tensor_id):
        self.questions += 1
        return self.names.get(self.catalog.tensors[tensor_id].node)

    def roles(self):
        self.questions += 1
        return np.array([self.classes.get(tensor.node, 0) for tensor in self.catalog.tensors.values], np.uint8)


class Bench:
    """Drives a Checker for the given `[[watchpoint]]` tables. A table without a name is called `w`."""

    def __init__(self, *tables):
        self.catalog = table.Catalog()
        self.graph = GivenGraph(self.catalog)
        self.watchpoints = watchpoints.parse([{"name": "w"} | given for given in tables])
        self.checker = watchpoints.Checker(self.watchpoints, self.catalog)
        self.previous = {}
        self.sequence = 0

    def row(self, node="A-op0", *, op_type="A", io="output", slot=0, graph=0, **columns):
        rows = table.blank(1)
        self.sequence += 1
        rows["tensor"] = self.catalog.tensors.id(Tensor(graph, op_type, node, io, slot))
        rows["sequence"] = self.sequence
        for name, value in columns.items():
            rows[name] = value
        return rows

    def judge(self, *rows, answers=None, rank=0, iteration=0, earlier=(), first=False):
        """Verdicts by name."""
        arguments = (answers or {}, self.graph, lambda: table.join(earlier), first)
        return {v.name: v for v in self.checker.judge(rank, iteration, table.join(rows), *arguments)}

    def ask(self, rows, files, iteration=0):
        return self.checker.asks(0, iteration, rows, list(map(str, files)), self.graph, self.previous)

    def check(self, files, iteration=0, rows=None, asks=None):
        """Measure and judge real files, given by node."""
        rows = table.join(map(self.row, files)) if rows is None else rows
        asks = self.ask(rows, files.values(), iteration) if asks is None else asks
        measured = measure(Job(list(map(str, files.values())), rows, np.ones(len(rows), bool), asks))
        assert not measured.problems
        numbers = np.array([self.catalog.layouts.id(layout) for layout in measured.layouts])
        measured.rows["layout"] = numbers[measured.rows["layout"]]
        return self.judge(measured.rows, answers=measured.answers, iteration=iteration)

    def explain(self):
        return self.checker.explain_unmatched(self.watchpoints[1])
