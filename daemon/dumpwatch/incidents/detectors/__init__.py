"""Faults that stay finite, judged against the run's own history. A detector is a module and a row of `kinds.KINDS`."""

import pkgutil
from collections.abc import Mapping
from typing import Any

import numpy as np
from msgspec import Raw, Struct

from dumpwatch import kinds
from dumpwatch.errors import ConfigError
from dumpwatch.findings import Finding
from dumpwatch.graph import Graphs
from dumpwatch.incidents.detectors import memory, trends
from dumpwatch.incidents.detectors.detector import Detector, Limits
from dumpwatch.incidents.detectors.frame import Frame, Index, Parts
from dumpwatch.model import Trends
from dumpwatch.settings import convert, nearest
from dumpwatch.table import Catalog, Step

Settings = Mapping[str, Limits]
"""The `[detectors]` table: the limits of every detector, by its kind."""


def _classes() -> dict[str, type[Detector[Any, Any]]]:
    return {kind.name: pkgutil.resolve_name(kind.detector) for kind in kinds.KINDS.values() if kind.detector}


def parse(raw: Mapping[str, object]) -> Settings:
    """Raises ConfigError."""
    classes = _classes()
    for name in raw:
        if name not in classes:
            raise ConfigError(f"detectors.{name}: unknown key; {nearest(name, classes)}")
    return {name: convert(raw.get(name, {}), each.limits_type, f"detectors.{name}") for name, each in classes.items()}


def look_back(settings: Settings) -> int:
    """How many iterations before the one that reveals it an incident of any kind may be dated."""
    patient = (limits.look_back for limits in settings.values() if limits.enable)
    return max(*(kind.look_back for kind in kinds.KINDS.values()), *patient)


class Checkpoint(Struct):
    """What the detectors remember of one rank. Each state is packed apart, so that one may change its shape alone."""

    execution: int
    trends: Trends
    states: dict[str, Raw]


class Detectors:
    """All the detectors of one run."""

    def __init__(self, catalog: Catalog, graphs: Graphs, settings: Settings) -> None:
        self._graphs = graphs
        self._index = Index(catalog)
        self._detectors = {kind: make(catalog, settings[kind]) for kind, make in _classes().items()}
        self._parts: dict[int, Parts] = {}
        self._executions: dict[int, int] = {}
        self._trends: dict[int, Trends] = {}

    def settle(self, step: Step) -> None:
        """Take in a rank's next step."""
        rank = step.rank
        if self._executions.get(rank) != step.execution:
            self._executions[rank], self._trends[rank] = step.execution, Trends()
            for detector in self._detectors.values():
                detector.start_afresh(rank)
        if not len(step.rows):
            return
        graph, parts = self._graphs.of(rank), self._parts.get(rank)
        self._index.refresh(graph)
        if parts is None or parts.version != graph.version:
            parts = self._parts[rank] = Parts(graph)
        with np.errstate(all="ignore"):  # NaN stands for unknown throughout
            frame = Frame(step, self._index, graph, parts)
            if frame.training:
                self._trends[rank] = trends.advance(self._trends[rank], frame)
                for detector in self._detectors.values():
                    if detector.limits.enable:
                        detector.look(frame, detector.states[rank])

    def findings(self) -> list[Finding]:
        """The latest episodes of every detector, open and closed."""
        return [finding for detector in self._detectors.values() for finding in detector.findings()]

    def trends(self, rank: int) -> Trends:
        return self._trends.get(rank, Trends())

    def checkpoint(self, rank: int) -> Checkpoint | None:
        if rank not in self._executions:
            return None
        states = {kind: Raw(memory.encode(detector.checkpoint(rank))) for kind, detector in self._detectors.items()}
        return Checkpoint(self._executions[rank], self._trends[rank], states)

    def restore(self, rank: int, checkpoint: Checkpoint | None) -> None:
        """Go back to a checkpoint, or to the beginning. Raises msgspec.DecodeError."""
        for kind, detector in self._detectors.items():
            detector.restore(rank, checkpoint.states.get(kind) if checkpoint else None)
        if checkpoint:
            self._executions[rank], self._trends[rank] = checkpoint.execution, checkpoint.trends
        else:
            self._executions.pop(rank, None)
            self._trends.pop(rank, None)

    def reconfigure(self, settings: Settings) -> None:
        """Use other limits from the next step on. A detector that is switched off closes its episodes."""
        for kind, detector in self._detectors.items():
            was_on, detector.limits = detector.limits.enable, settings[kind]
            for rank in list(detector.states) if was_on != detector.limits.enable else ():
                detector.start_afresh(rank)
