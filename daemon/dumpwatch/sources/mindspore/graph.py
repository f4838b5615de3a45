"""One rank's graph, from the `.ir` files under `graphs/`. They are read only when an answer needs them."""

import os
import re
from weakref import WeakValueDictionary

from dumpwatch import files
from dumpwatch.graph.calls import Calls
from dumpwatch.graph.model_graph import Capabilities, Landmarks, ModelGraph, Pass
from dumpwatch.roles import Frame
from dumpwatch.sources.mindspore import ir
from dumpwatch.sources.mindspore.program import Program
from dumpwatch.sources.mindspore.roles import GraphMeanings
from dumpwatch.table import Rows

MAX_GRAPHS = 1000
_GRAPH_FILE = re.compile(r"ms_output_trace_code_graph_(\d{1,9})\.ir")
_DERIVED = re.compile(r"_(?:Grad_|grad)([A-Z][A-Za-z0-9]*)_[^_]+$")
_WITH_FILES, _WITHOUT_FILES = Capabilities(has_edges=True), Capabilities()

Programs = WeakValueDictionary[tuple[tuple[int, ir.Ir], ...], GraphMeanings]
"""One run's, by the content of their graph files, so that ranks with the same model share the work."""


class KernelGraph(ModelGraph):
    def __init__(self, calls: Calls, folder: str, programs: Programs) -> None:
        super().__init__(calls)
        self._graph_folder = folder
        self._programs = programs
        self._current: GraphMeanings | None = None
        self._stamps: dict[int, tuple[str, files.Stamp]] = {}
        self._stale = True
        """Whether to look for the graph files before the next answer."""
        self._looks: dict[int, int] = {}
        """By graph: how many of its folders have passed in this execution."""
        self._step_folder = ""
        self._execution = -1
        self._version = 0

    def shows(self) -> Capabilities:
        return _WITH_FILES if self.meanings().program.files else _WITHOUT_FILES

    def version(self) -> int:
        return self.meanings().version + self._version

    def learn(self, rows: Rows, folder: str, execution: int) -> None:
        if execution != self._execution:
            self._execution, self._stale, self._looks = execution, True, {}
        if folder == self._step_folder:
            return
        self._step_folder = folder
        # A graph's file is written before its tensors, but a copy or a slow share may bring it later. So one that is
        # missing is looked for again after 2, 4, 8, ... folders.
        for graph in {self._tensors[rows["tensor"][at]].graph for at in (0, -1)}:
            looks = self._looks[graph] = self._looks.get(graph, 0) + 1
            missing = self._current is None or graph not in self._current.program.files
            self._stale |= looks == 1 or (missing and looks.bit_count() == 1)

    def observe(self, rows: Rows, whole: bool) -> None:
        self.meanings().observe(rows, whole)

    def look_again(self) -> int:
        self._stale = True
        return len(self.meanings().program.files)

    def meanings(self) -> GraphMeanings:
        if self._stale or self._current is None:
            self._stale, stamps = False, self._list()
            if self._current is None or stamps != self._stamps:
                self._version += 1 + (self._current.version if self._current else 0)
                self._current, self._stamps = self._read(stamps), stamps
        self._current.catch_up()
        return self._current

    def _list(self) -> dict[int, tuple[str, files.Stamp]]:
        stamps: dict[int, tuple[str, files.Stamp]] = {}
        for name in files.listing(self._graph_folder):
            path = os.path.join(self._graph_folder, name)
            if (match := _GRAPH_FILE.fullmatch(name)) and len(stamps) < MAX_GRAPHS:
                stamps |= {int(match[1]): (path, stamp)} if (stamp := files.stamp_if_there(path)) else {}
        return stamps

    def _read(self, stamps: dict[int, tuple[str, files.Stamp]]) -> GraphMeanings:
        old = self._current.program.files if self._current else {}
        found = {
            graph: old.get(graph) if stamp == self._stamps.get(graph) else ir.read(stamp[0])
            for graph, stamp in sorted(stamps.items())
        }
        readable = {graph: file for graph, file in found.items() if file}
        key = tuple((graph, file.ir) for graph, file in readable.items())
        meanings = self._programs.get(key)
        if meanings is None:
            meanings = self._programs[key] = GraphMeanings(Program(readable), self._calls)
        return meanings

    def landmarks(self) -> Landmarks:
        return self.meanings().landmarks()

    def is_scaled(self) -> bool:
        return super().is_scaled() or bool(self.meanings().program.scales)

    def pass_of(self, tensor: int) -> Pass | None:
        graph = self._tensors[tensor].graph
        if graph not in self._looks and (self._current is None or graph not in self._current.program.files):
            self._stale = True
        return self.meanings().program.passes.get(graph)

    def feeders(self, tensor: int) -> list[int] | None:
        return self.meanings().feeders(tensor)

    def is_taken(self, tensor: int) -> bool:
        return self.meanings().is_taken(tensor)

    def is_inserted(self, tensor: int) -> bool:
        return self.meanings().is_inserted(tensor)

    def forward_of(self, tensor: int) -> str | None:
        return self.meanings().forward_of(tensor)

    def display_name(self, tensor: int) -> str:
        own = self._tensors[tensor]
        derived = _DERIVED.search(own.node) if own.node.startswith("Gradients") and "Grad" not in own.op_type else None
        return f"the backward pass of {derived[1]}" if derived else own.op_type

    def enclosing(self, tensor: int, folder: str) -> str | None:
        """A backward operator's scope may name the wrong layer."""
        scopes = (self.full_name(tensor) or "").split("/")
        return scopes[-2] if len(scopes) > 2 and scopes[0] == "Default" else None

    def ends_in_softmax(self, tensor: int) -> bool:
        return self.meanings().ends_in_softmax(tensor)

    def frames(self, tensor: int, folder: str) -> list[Frame]:
        return self.meanings().frames(tensor)

    def full_name(self, tensor: int) -> str | None:
        return self.meanings().full_name(tensor)

    def is_operator(self, tensor: int) -> bool:
        return self._tensors[tensor].op_type != "Parameter"
