"""The single numbers that a step records beside its tensors. Every framework gives them the same names."""

from __future__ import annotations

import functools
from typing import Any

from .records import Key, Series


def _numbered(name: str, number: int) -> str:
    return f"{name}.{number}" if number else name


def _fact(fact: str, node: str = "", **about: Any) -> Series:
    return Series(Key("Scalar", node or fact), fact=fact, **about)


LOSS_SCALE = _fact("loss_scale")
JOB_STEP = _fact("job_step")
BATCH_FINGERPRINT = _fact("batch_fingerprint")
BATCH_RECEIVED = _fact("batch_received")
MICRO_BATCHES = _fact("micro_batches")
TRAINING_MODE = _fact("training_mode")
TRAINED_IN_EVAL = _fact("trained_in_eval")
DATA_PARALLEL = _fact("data_parallel")
EVALUATIONS = _fact("evaluations")


@functools.cache
def loss(number: int) -> Series:
    """The first optimizer's is `loss`, the second's `loss.1`."""
    return Series(Key("Loss", _numbered("loss", number)), "float32", role="loss")


@functools.cache
def of_optimizer(fact: str, number: int) -> Series:
    """`applied`, `optimizer_steps` or `carried_gradient`."""
    return _fact(fact, _numbered(fact, number))


@functools.cache
def rate(optimizer: int, group: int) -> Series:
    return _fact("rate", _numbered("lr", optimizer) + (f".group{group}" if group else ""))


@functools.lru_cache(1024)
def of_model(fact: str, model: str) -> Series:
    """`modules_in_eval` or `modes_that_matter_in_eval`."""
    return _fact(fact, f"{model}.{fact}" if model else fact, module=model or None)


def checkpoint(path: str, loaded: bool) -> Series:
    return Series(Key("Checkpoint", path, "input" if loaded else "output"), fact="loaded" if loaded else "checkpoint")


def untraced(reason: str) -> Series:
    """Why a step that went wrong has no trace. `reason` completes "The step was not replayed, because"."""
    return Series(Key("Note", "not_replayed", label=reason), fact="not_replayed")


def not_evaluated(what: str) -> Series:
    return Series(Key("Note", "not_evaluated", label=what), fact="not_evaluated")


def rerun(advice: str) -> Series:
    return Series(Key("Note", "rerun", label=advice), fact="rerun")
