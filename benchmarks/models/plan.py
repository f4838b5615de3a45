"""Which runs there are, their data, and what is true of each. Needs NumPy alone, so every peer can import it."""

import json
import math
import statistics
from pathlib import Path
from typing import NamedTuple

import numpy as np

TUNING_SEEDS, HELD_OUT_SEEDS = (1,), (2,)
BATCH, TOKENS, FEATURES, WIDTH, CLASSES, VOCABULARY, EPOCH = 8, 6, 6, 12, 4, 40, 10

# A name that ends in `_pair` is two data-parallel workers.
FAULTS = {
    "mindspore": {
        "conv": ["nan_batch", "nan_log", "dead_relu", "rate_burst", "rounded_gain"],
        "recurrent": ["nan_weight", "saturated_gate", "inf_exp"],
        "attention": ["large_targets", "saturated_gate", "dead_relu", "nan_log"],
        "scaled": ["endless_overflow", "large_batch"],
        "conv_pair": ["unreduced_gain"],
    },
    "torch": {
        "conv": ["nan_batch", "nan_log", "nan_weight", "dead_relu", "rate_burst", "rounded_gain", "forgotten_gain"],
        "recurrent": ["nan_weight", "inf_exp", "saturated_gate", "rounded_gain"],
        "attention": ["nan_batch", "nan_log", "large_targets", "saturated_gate", "dead_relu", "forgotten_gain"],
        "scaled": ["endless_overflow", "large_batch", "large_targets", "dead_relu"],
        "conv_pair": ["unreduced_gain", "nan_log"],
        "pretrained": ["nan_weight", "saturated_gate", "rounded_gain"],
    },
}
REGRESSIONS = ("attention", "scaled")
GATED = ("recurrent", "attention", "pretrained")
"""Models whose last hidden layer is a sigmoid or tanh."""


class Run(NamedTuple):
    framework: str
    model: str
    fault: str
    seed: int

    @property
    def name(self):
        return f"{self.framework}-{self.model}-{self.fault}-{self.seed}"

    @classmethod
    def named(cls, name):
        framework, model, fault, seed = name.split("-")
        return cls(framework, model, fault, int(seed))

    @property
    def kind(self):
        return self.model.removesuffix("_pair")

    @property
    def ranks(self):
        return 2 if self.model.endswith("_pair") else 1

    @property
    def steps(self):
        return 200 if self.fault == "healthy" else 24

    @property
    def onset(self):
        """Odd, so that it is a step that applies its gradients where two are accumulated."""
        return 9 + 2 * (self.seed % 3)


def runs(seeds=TUNING_SEEDS + HELD_OUT_SEEDS):
    return [
        Run(framework, model, fault, seed)
        for seed in seeds
        for framework, models in FAULTS.items()
        for model, faults in models.items()
        for fault in ["healthy", *faults]
    ]


def batches(run, rank=0, evaluation=False):
    """Inputs, a positive side value per sample, and targets, with the faults that arrive as data."""
    task = np.random.RandomState(run.seed)
    rng = np.random.RandomState([run.seed, rank, evaluation])
    images = task.normal(0, 1, (CLASSES, 1, 8, 8))
    slopes = task.normal(0, 0.4, (FEATURES, 1))
    for step in range(run.steps):
        y = rng.randint(0, CLASSES, BATCH)
        if run.kind == "conv":
            x = images[y] + rng.normal(0, 1.2, (BATCH, 1, 8, 8))
        elif run.kind in REGRESSIONS:
            x = rng.normal(0, 1, (BATCH, TOKENS, FEATURES) if run.kind == "attention" else (BATCH, FEATURES))
            y = 1 + (x.mean(1) if x.ndim == 3 else x) @ slopes + rng.normal(0, 0.05, (BATCH, 1))
        else:
            topical = y[:, None] + CLASSES * rng.randint(0, VOCABULARY // CLASSES, (BATCH, TOKENS))
            x = np.where(rng.rand(BATCH, TOKENS) < 0.6, topical, rng.randint(0, VOCABULARY, (BATCH, TOKENS)))
        side = rng.uniform(0.8, 1.2, (BATCH, 1))
        if not evaluation and rank == run.ranks - 1:
            if step == run.onset:
                if run.fault == "nan_batch":
                    x.flat[17] = np.nan
                x = x * 300 if run.fault == "large_batch" else x
                y = y * 100 if run.fault == "large_targets" else y
                side[3] = {"nan_log": -4, "inf_exp": 120}.get(run.fault, side[3])
            if step >= run.onset and run.fault == "endless_overflow":
                side[3] = 0
        yield tuple(part.astype(np.float32 if part.dtype.kind == "f" else np.int32) for part in (x, side, y))


def rate(run, step, base, warm_up=0):
    burst = 3000 if run.fault == "rate_burst" and step == run.onset else 1
    return base * burst * min(1, step / warm_up if warm_up else 1)


def damage(run, step):
    """The parameter of the tail to change before this step, as a bad checkpoint would, and what to add to it."""
    if step == run.onset:
        return {
            "nan_weight": ("head.weight", math.nan),
            "dead_relu": ("neck.bias", -60.0),
            "saturated_gate": ("gate.bias", 60.0),
        }.get(run.fault)
    return None


def write_truth(run, folder, losses, origins, shown_at):
    """Say what the run holds, from the injection and the losses that training returned.

    `origins` maps a fault to globs of acceptable nodes, and `shown_at` gives the iterations of the dump that may
    count as the first to show something done in a training step.
    """
    kind, cause = {
        "healthy": (None, None),
        "nan_batch": ("non_finite", "batch"),
        "nan_log": ("non_finite", "computed"),
        "inf_exp": ("non_finite", "computed"),
        "nan_weight": ("non_finite", "weights"),
        "endless_overflow": ("persistent_overflow", None),
        "large_batch": ("spike", None),
        "large_targets": ("spike", None),
        "rate_burst": ("spike", None),
        "dead_relu": ("dead_activation", None),
        "saturated_gate": ("vanishing_gradient", None),
        "rounded_gain": ("stuck_weight", None),
        "forgotten_gain": ("stuck_weight", None),
        "unreduced_gain": ("replica_drift", None),
    }[run.fault]
    truth = {"healthy": True}
    if kind:
        # A dump that holds weights only as the forward pass read them shows an update one step late.
        late = kind in ("stuck_weight", "replica_drift") or run.fault == "rate_burst"
        if kind == "vanishing_gradient" and run.kind == "attention":
            late = 2  # the gradient applied at the onset still holds that of the healthy step before
        first = 0 if kind == "stuck_weight" else run.onset
        truth = {
            "kind": kind,
            "cause": cause,
            "iterations": [shown_at(step) for step in range(first, first + 1 + late)],
            "ranks": list(range(run.ranks)) if kind == "replica_drift" else [run.ranks - 1],
            "nodes": origins[run.fault],
        }
    if kind != "non_finite" and not all(map(math.isfinite, losses)):
        raise SystemExit(f"{run.name} was meant to stay finite")
    if kind == "spike":
        truth["loss_rise"] = max(losses[run.onset : run.onset + 2]) / statistics.median(losses[: run.onset])
    truth["losses"] = [f"{loss:.4g}" for loss in losses]
    Path(f"{folder}.truth.json").write_text(json.dumps(truth) + "\n")
