"""One rank's graph across all its sources. Each question about a tensor goes to that tensor's own source."""

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Concatenate, ParamSpec, TypeVar

import numpy as np
from numpy.typing import NDArray

from dumpwatch.graph.calls import Calls
from dumpwatch.graph.code_lines import CodeLines, code_lines
from dumpwatch.graph.model_graph import Capabilities, Landmarks, Meanings, ModelGraph, Pass
from dumpwatch.model import Observation
from dumpwatch.roles import Fact, Marks, Weight
from dumpwatch.table import Catalog, Rows, Step, pick

P = ParamSpec("P")
R = TypeVar("R")

ByRank = Callable[[int], ModelGraph]
Maker = Callable[[str, Calls], ByRank]
"""Called once for a run, with its folder, so that the ranks can share what is parsed."""
FindFiles = Callable[[Sequence[str], Observation], tuple[str, str]]
"""From a step's folders and a row: the files of its elements and of its bad samples, each "" if there is none."""


def no_files(folders: Sequence[str], seen: Observation) -> tuple[str, str]:
    return "", ""


class Graphs:
    """The graphs of one run's ranks."""

    def __init__(
        self, root: str, catalog: Catalog, makers: Mapping[str, Maker], files_of: FindFiles = no_files
    ) -> None:
        """`makers` are by the name of the source. Where a run has several sources, the first of them leads."""
        self.files_of = files_of
        self.calls = Calls(catalog)
        self.lock = threading.RLock()
        """The web page asks from other threads, and answers are worked out on demand."""
        self.makers = {source: make(root, self.calls) for source, make in makers.items()}
        self._ranks: dict[int, Graph] = {}

    def of(self, rank: int) -> "Graph":
        return self._ranks.get(rank) or self._ranks.setdefault(rank, Graph(self, rank))


def _locked(method: Callable[Concatenate["Graph", P], R]) -> Callable[Concatenate["Graph", P], R]:
    @wraps(method)
    def locked(self: "Graph", /, *arguments: P.args, **options: P.kwargs) -> R:
        with self._graphs.lock:
            if len(self._tensors) != self._known:
                self._catch_up()
            return method(self, *arguments, **options)

    return locked


class Graph:
    """It may be partial or absent, and then it says less. `ModelGraph` explains the questions that it passes on.

    Questions about the model as a whole, such as which tensor is the loss, go to the rank's leading source. So a stray
    file beside a dump changes nothing of what is known about the dump.
    """

    def __init__(self, graphs: Graphs, rank: int) -> None:
        self.files_of = graphs.files_of
        self._graphs = graphs
        self._catalog = graphs.calls.catalog
        self._tensors = self._catalog.tensors.values
        self._rank = rank
        self._models: dict[str, ModelGraph] = {}
        """Of the sources that have a tensor, the leading one first."""
        self._leading = ModelGraph(graphs.calls)
        self._known = 0
        """How many tensors the catalog had when `_models` was last brought up to date."""
        self._owners = np.zeros(0, np.uint8)
        """By tensor: the place of its source in `_models`. It is kept only where there are several."""

    def _catch_up(self) -> None:
        count = len(self._tensors)
        self._known, makers = count, self._graphs.makers
        spans = [span for span in self._catalog.spans if span[0] < count]
        present = {source for _, source in spans}
        for source in present - self._models.keys():
            self._models[source] = makers[source](self._rank) if source in makers else ModelGraph(self._graphs.calls)
        order = [source for source in dict.fromkeys([*makers, *self._models]) if source in present]
        self._models = {source: self._models[source] for source in order}
        self._leading = self._models[order[0]]
        if len(order) > 1:
            lengths = np.diff([*(start for start, _ in spans), count])
            self._owners = np.repeat([order.index(source) for _, source in spans], lengths).astype(np.uint8)

    def _of(self, tensor: int) -> ModelGraph:
        return self._leading if len(self._models) < 2 else self._models[self._catalog.source_of(tensor)]

    def _shares(self, rows: Rows) -> list[tuple[ModelGraph, NDArray[np.bool_] | slice, Rows]]:
        """Each source that has some of the rows, with where they stand and what they are."""
        if len(self._models) < 2:
            return [(self._leading, slice(None), rows)] if len(rows) else []
        owners = self._owners[rows["tensor"]]
        masks = ((model, owners == number) for number, model in enumerate(self._models.values()))
        return [(model, own, pick(rows, own)) for model, own in masks if own.any()]

    def _meanings(self) -> Meanings:
        if len(self._models) < 2:
            return self._leading.meanings()
        merged = Meanings()
        merged.cover(self._known)
        for number, model in enumerate(self._models.values()):
            own, meanings = np.flatnonzero(self._owners == number), model.meanings()
            merged.roles[own], merged.marks[own] = meanings.roles[own], meanings.marks[own]
        return merged

    @_locked
    def learn(self, rows: Rows, folder: str, execution: int) -> None:
        for model, _, own in self._shares(rows):
            model.learn(own, folder, execution)

    @_locked
    def observe(self, rows: Rows, whole: bool = True) -> None:
        for model, _, own in self._shares(rows):
            model.observe(own, whole)

    @_locked
    def look_again(self) -> int:
        return sum(model.look_again() for model in self._models.values())

    @property
    @_locked
    def version(self) -> int:
        return sum(1 + model.version() for model in self._models.values())

    @property
    @_locked
    def shows(self) -> Capabilities:
        return self._leading.shows()

    @property
    def calls(self) -> Calls:
        with self._graphs.lock:
            return self._graphs.calls.catch_up()

    @_locked
    def roles(self) -> NDArray[np.uint8]:
        """A `Role` for each tensor of the catalog. Of operators' inputs, few have one: most repeat an output."""
        return self._meanings().roles

    @_locked
    def marks(self, rows: Rows, closely: bool = False) -> Marks:
        """The marks of `dumpwatch.roles` for each row. `closely` infers them from this very step, at some cost."""
        if len(self._models) < 2 and not closely:
            return self._leading.meanings().marks.take(rows["tensor"])
        marks = np.zeros(len(rows), np.uint32)
        for model, where, own in self._shares(rows):
            marks[where] = model.marks_in(own) if closely else model.meanings().marks.take(own["tensor"])
        return marks

    @_locked
    def landmarks(self) -> Landmarks:
        return self._leading.landmarks()

    @_locked
    def logged_curves(self, step: Step) -> Landmarks | None:
        return self._of(int(step.rows["tensor"][0])).logged_curves(step)

    @_locked
    def weights(self) -> list[Weight]:
        return self._leading.landmarks().weights

    @_locked
    def facts(self, fact: Fact) -> list[int]:
        return self._leading.facts(fact)

    @_locked
    def loss(self) -> int | None:
        """The training loss, before any loss scale."""
        return self._leading.landmarks().loss

    @_locked
    def scale(self) -> int | None:
        """The loss scale: the step's own if weights are shown before the update, and else the next step's."""
        return self._leading.landmarks().scale

    @_locked
    def is_scaled(self) -> bool:
        return self._leading.is_scaled()

    @_locked
    def code(self, tensor: int, folder: str = "") -> CodeLines:
        """The lines of code behind a tensor. `folder` is the step's, and by default the latest one's."""
        return code_lines(self._of(tensor).frames(tensor, folder))

    def source(self, tensor: int, folder: str = "") -> str | None:
        """The innermost of them in short, as `train.py:41`."""
        return self.code(tensor, folder).source

    @_locked
    def enclosing(self, tensor: int, folder: str = "") -> str | None:
        return self._of(tensor).enclosing(tensor, folder)

    @_locked
    def returned_by(self, tensor: int) -> tuple[str, ...]:
        return self._of(tensor).returned_by(tensor)

    @_locked
    def arguments(self, tensor: int, folder: str) -> dict[str, str]:
        return self._of(tensor).arguments(tensor, folder)

    @_locked
    def pass_of(self, tensor: int) -> Pass | None:
        return self._of(tensor).pass_of(tensor)

    @_locked
    def feeders(self, tensor: int) -> list[int] | None:
        return self._of(tensor).feeders(tensor)

    @_locked
    def is_taken(self, tensor: int) -> bool:
        return self._of(tensor).is_taken(tensor)

    @_locked
    def is_inserted(self, tensor: int) -> bool:
        return self._of(tensor).is_inserted(tensor)

    @_locked
    def ends_in_softmax(self, tensor: int) -> bool:
        return self._of(tensor).ends_in_softmax(tensor)

    @_locked
    def full_name(self, tensor: int) -> str | None:
        return self._of(tensor).full_name(tensor)

    @_locked
    def weight_name(self, tensor: int) -> str | None:
        return self._of(tensor).weight_name(tensor)

    @_locked
    def display_name(self, tensor: int) -> str:
        return self._of(tensor).display_name(tensor)

    @_locked
    def forward_of(self, tensor: int) -> str | None:
        return self._of(tensor).forward_of(tensor)

    @_locked
    def computed_in(self, tensor: int) -> str | None:
        return self._of(tensor).computed_in(tensor)

    @_locked
    def is_container(self, tensor: int) -> bool:
        return self._of(tensor).is_container(tensor)

    @_locked
    def is_operator(self, tensor: int) -> bool:
        return self._of(tensor).is_operator(tensor)
