"""Faults that stay finite, judged against the run's own history.

A detector is one module, one line in `DETECTORS` and one in `Settings`.
"""

from typing import Any

import msgspec
import numpy as np
from msgspec import Raw, Struct

from dumpwatch.graph import Graphs
from dumpwatch.incidents.detectors import memory, trends
from dumpwatch.incidents.detectors.dead_activation import DeadActivation, DeadActivationLimits
from dumpwatch.incidents.detectors.detector import Detector
from dumpwatch.incidents.detectors.frame import Frame, Index, Parts
from dumpwatch.incidents.detectors.replica_drift import ReplicaDrift, ReplicaDriftLimits
from dumpwatch.incidents.detectors.spike import Spike, SpikeLimits
from dumpwatch.incidents.detectors.stuck_weight import StuckWeight, StuckWeightLimits
from dumpwatch.incidents.detectors.vanishing_gradient import VanishingGradient, VanishingGradientLimits
from dumpwatch.model import Incident, Kind, Trends
from dumpwatch.settings import Section
from dumpwatch.table import Catalog, Step

VERSION = 2

DETECTORS: dict[Kind, type[Detector[Any, Any]]] = {
    "spike": Spike,
    "dead_activation": DeadActivation,
    "vanishing_gradient": VanishingGradient,
    "stuck_weight": StuckWeight,
    "replica_drift": ReplicaDrift,
}


class Settings(Section, frozen=True, kw_only=True):
    """The `[detectors]` table."""

    spike: SpikeLimits = SpikeLimits()
    dead_activation: DeadActivationLimits = DeadActivationLimits()
    vanishing_gradient: VanishingGradientLimits = VanishingGradientLimits()
    stuck_weight: StuckWeightLimits = StuckWeightLimits()
    replica_drift: ReplicaDriftLimits = ReplicaDriftLimits()


class _Checkpoint(Struct):
    version: int
    execution: int
    trends: Trends
    states: dict[Kind, Raw]


class Detectors:
    """All the detectors of one run."""

    def __init__(self, catalog: Catalog, graphs: Graphs, settings: Settings) -> None:
        self._graphs = graphs
        self._index = Index(catalog)
        self._detectors = {kind: make(catalog, getattr(settings, kind)) for kind, make in DETECTORS.items()}
        self._parts: dict[int, Parts] = {}
        self._executions: dict[int, int] = {}
        self._trends: dict[int, Trends] = {}

    @property
    def changed(self) -> int:
        """Grows whenever `findings` may differ."""
        return sum(detector.changed for detector in self._detectors.values())

    def settle(self, step: Step) -> None:
        """Take in a rank's next step."""
        rank = step.rank
        if self._executions.get(rank) != step.execution:
            self._executions[rank], self._trends[rank] = step.execution, Trends()
            for detector in self._detectors.values():
                detector.start_afresh(rank)
        if not len(step.rows):
            return
        self._index.refresh()
        graph, parts = self._graphs.of(rank), self._parts.get(rank)
        if parts is None or parts.version != graph.version:
            parts = self._parts[rank] = Parts(graph)
        with np.errstate(all="ignore"):  # NaN stands for unknown throughout
            frame = Frame(step, self._index, graph, parts)
            if frame.training:
                self._trends[rank] = trends.advance(self._trends[rank], frame)
                for detector in self._detectors.values():
                    if detector.limits.enable:
                        detector.look(frame, detector.states[rank])

    def findings(self) -> list[Incident]:
        """The latest episodes of every detector, open and closed, without ids."""
        return [finding for detector in self._detectors.values() for finding in detector.findings()]

    def is_mild(self, finding: Incident) -> bool:
        return self._detectors[finding.kind].is_mild(finding)

    def trends(self, rank: int) -> Trends:
        return self._trends.get(rank, Trends())

    def checkpoint(self, rank: int) -> bytes:
        if rank not in self._executions:
            return b""
        states = {kind: Raw(memory.encode(detector.checkpoint(rank))) for kind, detector in self._detectors.items()}
        return memory.encode(_Checkpoint(VERSION, self._executions[rank], self._trends[rank], states))

    def restore(self, rank: int, checkpoint: bytes | None) -> None:
        """Go back to a checkpoint, or to the beginning if there is none or this version cannot read it."""
        try:
            stored = memory.decode(checkpoint or b"", _Checkpoint)
            if stored.version == VERSION:
                for kind, detector in self._detectors.items():
                    detector.restore(rank, stored.states.get(kind))
                self._executions[rank], self._trends[rank] = stored.execution, stored.trends
                return
        except msgspec.DecodeError:
            pass
        for detector in self._detectors.values():
            detector.restore(rank, None)
        self._executions.pop(rank, None)
        self._trends.pop(rank, None)

    def reconfigure(self, settings: Settings) -> None:
        """Use other limits from the next step on. A detector that is switched off closes its episodes."""
        for kind, detector in self._detectors.items():
            was_on, detector.limits = detector.limits.enable, getattr(settings, kind)
            for rank in list(detector.states) if was_on != detector.limits.enable else ():
                detector.start_afresh(rank)
