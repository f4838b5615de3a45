"""Faults that stay finite, judged against the run's own history. A detector is a module and a row of `kinds.KINDS`."""

import pkgutil
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from msgspec import Raw, Struct
from msgspec.structs import replace

from dumpwatch import kinds
from dumpwatch.errors import ConfigError
from dumpwatch.findings import Finding
from dumpwatch.graph import Graphs
from dumpwatch.incidents.detectors import memory, trends
from dumpwatch.incidents.detectors.detector import Detector, Limits, State
from dumpwatch.incidents.detectors.frame import Frame, Index, Parts
from dumpwatch.model import Trends
from dumpwatch.settings import convert, nearest
from dumpwatch.table import Points, Step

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


def _points(frame: Frame) -> Points | None:
    return frame.curve if frame.training and len(frame.curve) else None


class Checkpoint(Struct):
    """What the detectors remember of one rank. Each state is packed apart, so that one may change its shape alone."""

    trends: Trends
    states: dict[str, Raw]


class Detectors:
    """All the detectors of one launch."""

    def __init__(self, index: Index, graphs: Graphs, settings: Settings) -> None:
        self._graphs = graphs
        self._index = index
        self._detectors = {kind: make(index.catalog, settings[kind]) for kind, make in _classes().items()}
        self._parts: dict[int, Parts] = {}
        self._trends: dict[int, Trends] = {}
        self._unproven: dict[int, list[str]] = {}
        """By rank: the kinds whose inherited fault no training step has had the chance to show."""

    def settle(self, step: Step) -> Points | None:
        """Take in a rank's next step. Returns what it adds to the curves, if anything."""
        rank = step.rank
        if rank not in self._trends:
            self._begin(rank)
        if not len(step.rows):
            return None
        with np.errstate(all="ignore"):  # NaN stands for unknown throughout
            frame = self._frame(step)
            if frame.training:
                self._vet_inheritance(frame)
                self._trends[rank] = trends.advance(self._trends[rank], frame)
                for detector in self._detectors.values():
                    if detector.limits.enable:
                        detector.look(frame, detector.states[rank])
            return _points(frame)

    def points(self, step: Step) -> Points | None:
        """The same, without judging the step."""
        with np.errstate(all="ignore"):
            return _points(self._frame(step)) if len(step.rows) else None

    def _frame(self, step: Step) -> Frame:
        graph, parts = self._graphs.of(step.rank), self._parts.get(step.rank)
        self._index.refresh(graph)
        logged = graph.logged_curves(step)
        if parts is None or parts.version != graph.version or parts.logged != logged:
            parts = self._parts[step.rank] = Parts(graph, logged)
        return Frame(step, self._index, graph, parts)

    def _begin(self, rank: int) -> None:
        self._trends[rank] = Trends()
        for detector in self._detectors.values():
            detector.start_afresh(rank)

    def states(self, rank: int) -> list[State]:
        return [detector.states[rank] for detector in self._detectors.values() if rank in detector.states]

    def lasting(self, rank: int) -> list[str]:
        """The kinds that are open on a rank, and that a checkpoint of the model would keep."""
        return [
            kind
            for kind, detector in self._detectors.items()
            if kinds.of(kind).effect in ("damage", "symptom")
            and rank in detector.states
            and detector.states[rank].is_open
        ]

    def bequeaths(self, rank: int) -> bool:
        """Whether a launch that resumes from this one needs anything of it."""
        pasts = (each.bequeaths(each.states[rank]) for each in self._detectors.values() if rank in each.states)
        return bool(self.lasting(rank)) or any(pasts)

    def inherit(self, rank: int, earlier: "Detectors") -> None:
        """Before a rank's first step: go on from where its curves and lasting faults stood in an earlier launch."""
        self._begin(rank)
        for kind, old in earlier._detectors.items():
            if rank in old.states and old.bequeaths(old.states[rank]):
                self._detectors[kind].inherit(self._detectors[kind].states[rank], old.states[rank])
        self._unproven[rank] = earlier.lasting(rank)
        for kind in self._unproven[rank]:
            state = earlier._detectors[kind].states[rank]
            self._detectors[kind].restore(rank, Raw(memory.encode(replace(state, episodes=state.episodes[-1:]))))

    def _vet_inheritance(self, frame: Frame) -> None:
        """A job that lacks the node of an inherited fault has another model."""
        for kind in self._unproven.pop(frame.step.rank, ()):
            detector, calls = self._detectors[kind], frame.graph.calls
            incident = detector.states[frame.step.rank].episodes[-1].incident
            if not (calls.call[frame.rows["tensor"]] == calls.named(incident.graph, incident.node)).any():
                detector.start_afresh(frame.step.rank)

    def findings(self) -> list[Finding]:
        """The latest episodes of every detector, open and closed."""
        return [finding for detector in self._detectors.values() for finding in detector.findings()]

    def trends(self, rank: int) -> Trends:
        return self._trends.get(rank, Trends())

    def likeness(self, rank: int) -> Hashable:
        return tuple(each.likeness(rank) for each in self._detectors.values() if rank in each.states)

    @property
    def is_conclusive(self) -> bool:
        return all(each.is_conclusive for each in self._detectors.values())

    def checkpoint(self, rank: int, briefly: bool = False) -> Checkpoint | None:
        if rank not in self._trends:
            return None
        states = {kind: (each.summary if briefly else each.checkpoint)(rank) for kind, each in self._detectors.items()}
        return Checkpoint(self._trends[rank], {kind: Raw(memory.encode(state)) for kind, state in states.items()})

    def restore(self, rank: int, checkpoint: Checkpoint | None) -> None:
        """Go back to a checkpoint, or to the beginning. Raises msgspec.DecodeError."""
        for kind, detector in self._detectors.items():
            detector.restore(rank, checkpoint.states.get(kind) if checkpoint else None)
        self._unproven.pop(rank, None)
        if checkpoint:
            self._trends[rank] = checkpoint.trends
        else:
            self._trends.pop(rank, None)

    def reconfigure(self, settings: Settings) -> None:
        """Use other limits from the next step on. A detector that is switched off closes its episodes."""
        for kind, detector in self._detectors.items():
            was_on, detector.limits = detector.limits.enable, settings[kind]
            for rank in list(detector.states) if was_on != detector.limits.enable else ():
                detector.start_afresh(rank)
