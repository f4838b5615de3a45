"""All that is known of tensors that were saved alone: which of them are the curves, by their names."""

from dumpwatch import tags
from dumpwatch.graph.calls import Calls
from dumpwatch.graph.model_graph import Landmarks, Meanings, ModelGraph
from dumpwatch.roles import IS_LOSS, IS_RATE, IS_SCALE, Role

_MEANINGS = {
    "loss": (Role.LOSS, IS_LOSS),
    "gradient_norm": (Role.GRADIENT_NORM, 0),
    "learning_rate": (Role.UNKNOWN, IS_RATE),
    "loss_scale": (Role.UNKNOWN, IS_SCALE),
}


class PlainGraph(ModelGraph):
    def __init__(self, calls: Calls, source: str) -> None:
        super().__init__(calls)
        self._source = source
        self._settings = calls.catalog.tags
        self._curves: dict[str, tuple[tags.Fit, int]] = {}
        self._changes = 0

    def version(self) -> int:
        self.meanings()
        return self._changes

    def meanings(self) -> Meanings:
        catalog = self._calls.catalog
        if catalog.tags != self._settings:
            self._settings, self._meanings, self._curves, self._changes = (
                catalog.tags,
                Meanings(),
                {},
                self._changes + 1,
            )
        known = len(self._meanings.roles)
        meanings = super().meanings()
        for number in range(known, len(meanings.roles)):
            if catalog.source_of(number) == self._source:
                self._consider(number, meanings)
        return meanings

    def _consider(self, number: int, meanings: Meanings) -> None:
        """A file may be any tensor, such as `loss_mask`, so its name must say nothing else."""
        name = self._tensors[number].node
        curve, fit = tags.curve_of(name, self._settings) or (None, ())
        if curve is None or not (fit == tags.NAMED or tags.is_bare(name)):
            return
        if held := self._curves.get(curve):
            if held[0] <= fit:
                return
            meanings.roles[held[1]] = meanings.marks[held[1]] = 0
        self._curves[curve], self._changes = (fit, number), self._changes + 1
        meanings.roles[number], meanings.marks[number] = _MEANINGS[curve]

    def landmarks(self) -> Landmarks:
        self.meanings()
        loss, norm, rate, scale = (self._curves[curve][1] if curve in self._curves else None for curve in _MEANINGS)
        return Landmarks([], loss, scale, norm, rate=rate)

    def is_operator(self, tensor: int) -> bool:
        return False
