"""Scores the rules for curves on labelled runs, beside two rules that other trainers use."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tests.support.live import checked
from tests.support.logs import Writer
from tests.support.samples import OUTSIDE, OWN, unpack

ROWS, SLOW_ROWS = 20, 300
"""A fault is found if an alarm is dated so near to its onset."""
BLANK = -1e300
"""Stands for an empty cell, which is a value that was not logged, and no NaN."""


class Alarm(NamedTuple):
    step: int
    warns: bool = True


class Curve(NamedTuple):
    name: str
    truth: dict
    columns: np.ndarray

    def is_found(self, alarms):
        """A fault with several events must have each of them dated."""
        steps, near = self.columns["step"], SLOW_ROWS if "slow" in self.truth["kind"] else ROWS
        rows = steps.searchsorted([alarm.step for alarm in alarms])
        onsets = steps.searchsorted(self.truth.get("event_steps", [self.truth["onset_step"]]))
        return all((np.abs(rows - onset) <= near).any() for onset in onsets)

    def is_right(self, alarms):
        return self.is_found(alarms) if self.truth["label"] == "faulty" else not any(each.warns for each in alarms)


def parts(scratch: Path) -> dict[str, Path]:
    """The folders of labelled runs, which it unpacks."""
    trained, public = unpack(OWN / "trained.tar.xz", scratch), OUTSIDE / "curves.tar.xz"
    own = {"trained, for tuning": trained / "tuning", "trained, held out": trained / "held_out"}
    return {"public": unpack(public, scratch)} | own if public.exists() else own


def curves(folder: Path) -> Iterator[Curve]:
    """The healthy and the faulty ones. The unclear count neither way."""
    for name, truth in json.loads((folder / "truth.json").read_text()).items():
        if truth["label"] != "unclear":
            columns = np.genfromtxt(folder / f"{name}.csv", delimiter=",", names=True, filling_values=BLANK)
            yield Curve(name, truth, columns)


def dumpwatch(columns):
    """Through an event file whose tags, such as `loss`, say nothing of the kind of training."""
    tags = columns.dtype.names[1:]
    values = [(tag, value, step) for step, *row in columns.tolist() for tag, value in zip(tags, row, strict=True)]
    with tempfile.TemporaryDirectory() as folder:
        Writer(folder).add(*(each for each in values if each[1] != BLANK))
        status = checked(folder)
    assert status.checked.iterations == len(columns) and not status.has_gaps
    return [Alarm(incident.onset, incident.is_alert) for incident in status.incidents]


def _on_loss_and_norm(is_outlier):
    def alarms(columns):
        signals = [columns[name] for name in ("loss", "grad_norm") if name in columns.dtype.names]
        with np.errstate(all="ignore"):
            hit = np.logical_or.reduce([~np.isfinite(values) | is_outlier(values) for values in signals])
        return [Alarm(step) for step in columns["step"][hit]]

    return alarms


@_on_loss_and_norm
def megatron(values):
    """Ten times the greatest of the first 100."""
    return (np.arange(len(values)) >= 100) & (np.abs(values) >= 10 * np.abs(values[:100]).max())


@_on_loss_and_norm
def olmo_core(values):
    """Six deviations above the mean of the last 128, once there are 64."""
    windows = sliding_window_view(np.concatenate([np.full(128, np.nan), values[:-1]]), 128)[64:]
    pasts = np.ma.masked_invalid(windows)
    outliers = values[64:] - pasts.mean(axis=1) > 6 * pasts.std(axis=1, ddof=1)
    return np.concatenate([np.zeros(64, bool), outliers.filled(False)])


RULES = {"dumpwatch": dumpwatch, "Megatron-LM": megatron, "OLMo-core": olmo_core}
