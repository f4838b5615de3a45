"""The graph of a source that states its roles and edges, with `Catalog.declare`, and leaves nothing to guess."""

import numpy as np
from numpy.typing import NDArray

from dumpwatch.graph.calls import Calls
from dumpwatch.graph.model_graph import Capabilities, Landmarks, Meanings, ModelGraph
from dumpwatch.roles import (
    BACKWARD,
    DERIVATIVE,
    FROM_GRAPH,
    HOLDS_BATCH,
    HOLDS_STATE,
    HOLDS_STATISTICS,
    HOLDS_WEIGHT,
    IS_LOSS,
    IS_PARAMETER,
    IS_RATE,
    IS_SCALE,
    TRAINED,
    Declaration,
    Fact,
    Frame,
    Role,
    Weight,
)

_IMPLIED = {
    Role.BATCH: HOLDS_BATCH,
    Role.WEIGHT: HOLDS_WEIGHT | TRAINED | IS_PARAMETER,
    Role.OPTIMIZER_STATE: HOLDS_STATE | IS_PARAMETER,
    Role.RUNNING_STATISTICS: HOLDS_STATISTICS | IS_PARAMETER,
    Role.GRADIENT_NORM: BACKWARD | DERIVATIVE,
    Role.GRADIENT: BACKWARD | DERIVATIVE,
    Role.LOSS: IS_LOSS,
}
_UNDECLARED = Declaration()


def _first(chosen: NDArray[np.bool_]) -> int | None:
    return int(chosen.argmax()) if chosen.any() else None


class DeclaredGraph(ModelGraph):
    """Declarations belong to the run, so one instance serves all ranks."""

    def __init__(self, calls: Calls, source: str, shows: Capabilities) -> None:
        super().__init__(calls)
        self._catalog = calls.catalog
        self._source = source
        self._shows = shows
        self._taken = 0
        """How much of `Catalog.declared` the meanings rest on."""
        self._landmarks: Landmarks | None = None
        self._facts: dict[Fact, dict[int, None]] = {}
        self._applied: set[int | None] = set()
        """The weights' gradients."""

    def shows(self) -> Capabilities:
        return self._shows

    def version(self) -> int:
        return len(self._catalog.declared)

    def meanings(self) -> Meanings:
        new = self._catalog.declared[self._taken :]
        meanings = super().meanings()
        for tensor in new:
            if self._catalog.source_of(tensor) == self._source:
                declared = self._of(tensor)
                meanings.roles[tensor] = declared.role
                meanings.marks[tensor] = FROM_GRAPH | declared.marks | _IMPLIED.get(declared.role, 0)
                self._landmarks = None
                if declared.fact:
                    self._facts.setdefault(declared.fact, {})[tensor] = None
                if declared.weight:
                    self._applied.add(declared.weight.gradient)
        self._taken += len(new)
        return meanings

    def landmarks(self) -> Landmarks:
        meanings = self.meanings()
        if self._landmarks is None:
            weights = np.flatnonzero(meanings.roles == Role.WEIGHT).tolist()
            self._landmarks = Landmarks(
                [self._of(value).weight or Weight(value) for value in weights],
                _first(meanings.roles == Role.LOSS),
                _first(meanings.marks & IS_SCALE != 0),
                _first(meanings.roles == Role.GRADIENT_NORM),
                rate=_first(meanings.marks & IS_RATE != 0),
            )
        return self._landmarks

    def facts(self, fact: Fact) -> list[int]:
        self.meanings()
        return list(self._facts.get(fact, ()))

    def is_taken(self, tensor: int) -> bool:
        self.meanings()
        return tensor in self._applied

    def weight_name(self, tensor: int) -> str | None:
        declared = self._of(tensor)
        return declared.name if declared.marks & HOLDS_WEIGHT else None

    def feeders(self, tensor: int) -> list[int] | None:
        feeders = self._of(tensor).feeders
        return None if feeders is None else list(feeders)

    def frames(self, tensor: int, folder: str) -> list[Frame]:
        return list(self._of(tensor).frames)

    def enclosing(self, tensor: int, folder: str) -> str | None:
        return self._of(tensor).module

    def returned_by(self, tensor: int) -> tuple[str, ...]:
        declared = self._of(tensor)
        is_sampled = declared.role == Role.ACTIVATION and declared.module == self._tensors[tensor].node
        return (self._tensors[tensor].node,) if is_sampled else declared.output_of

    def arguments(self, tensor: int, folder: str) -> dict[str, str]:
        return dict(self._of(tensor).arguments)

    def full_name(self, tensor: int) -> str | None:
        return self._of(tensor).name

    def display_name(self, tensor: int) -> str:
        name = super().display_name(tensor)
        return f"the backward pass of {name}" if self.forward_of(tensor) else name

    def forward_of(self, tensor: int) -> str | None:
        return self._of(tensor).forward

    def is_operator(self, tensor: int) -> bool:
        return self._of(tensor).feeders is not None

    def _of(self, tensor: int) -> Declaration:
        return self._catalog.declarations.get(tensor, _UNDECLARED)
