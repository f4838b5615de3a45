"""All that is known of tensors that were saved alone: which of them is the loss, by its name."""

import re

from dumpwatch.graph.calls import Calls
from dumpwatch.graph.model_graph import Landmarks, Meanings, ModelGraph
from dumpwatch.roles import IS_LOSS, Role

_LOSS = re.compile(r"((train|training|total)[-_.])?loss", re.IGNORECASE)


class PlainGraph(ModelGraph):
    def __init__(self, calls: Calls, source: str) -> None:
        super().__init__(calls)
        self._source = source
        self._loss: int | None = None

    def version(self) -> int:
        return int(self.landmarks().loss is not None)

    def meanings(self) -> Meanings:
        known = len(self._meanings.roles)
        meanings = super().meanings()
        for number in range(known, len(meanings.roles)) if self._loss is None else ():
            if _LOSS.fullmatch(self._tensors[number].node) and self._calls.catalog.source_of(number) == self._source:
                self._loss, meanings.roles[number], meanings.marks[number] = number, Role.LOSS, IS_LOSS
                break
        return meanings

    def landmarks(self) -> Landmarks:
        self.meanings()
        return Landmarks([], self._loss, None)

    def is_operator(self, tensor: int) -> bool:
        return False
