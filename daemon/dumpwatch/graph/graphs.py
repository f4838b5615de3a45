"""One rank's graph, whatever the format: learnt from the rows that pass, and worked out only when asked."""

import os
import re
import threading
from collections import OrderedDict
from collections.abc import Callable
from functools import wraps
from typing import Concatenate, ParamSpec, TypeVar
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from dumpwatch.graph import ir, msprobe
from dumpwatch.graph.calls import Calls
from dumpwatch.graph.kernels import Kernels
from dumpwatch.graph.msprobe import Inference
from dumpwatch.graph.program import Program
from dumpwatch.graph.roles import LEFTOVER, Landmarks, Meanings, Weight
from dumpwatch.graph.sources import Frame
from dumpwatch.table import Catalog, Rows, join

MAX_GRAPHS = 1000
_GRAPH_FILE = re.compile(r"ms_output_trace_code_graph_(\d{1,9})\.ir")
_KINDS_OF_STEP = 8
_TRIES = 4
"""Steps from which to infer the same calls again while their values leave doubt."""

P = ParamSpec("P")
R = TypeVar("R")


def _locked(method: Callable[Concatenate["Graph", P], R]) -> Callable[Concatenate["Graph", P], R]:
    @wraps(method)
    def locked(self: "Graph", /, *arguments: P.args, **options: P.kwargs) -> R:
        with self._graphs.lock:
            return method(self, *arguments, **options)

    return locked


class Graphs:
    """The graphs of one run's ranks. Ranks with the same model share what is parsed."""

    def __init__(self, root: str, catalog: Catalog) -> None:
        self.root = root
        self.calls = Calls(catalog)
        self.lock = threading.RLock()
        """The web page asks from other threads, and answers are worked out on demand."""
        self._ranks: dict[int, Graph] = {}
        self._kernels: WeakValueDictionary[tuple[tuple[int, ir.Ir], ...], Kernels] = WeakValueDictionary()
        self._inferences: OrderedDict[bytes, Inference] = OrderedDict()

    def of(self, rank: int) -> "Graph":
        return self._ranks.get(rank) or self._ranks.setdefault(rank, Graph(self, rank))

    def kernels(self, files: dict[int, ir.GraphFile]) -> Kernels:
        key = tuple((graph, file.ir) for graph, file in sorted(files.items()))
        kernels = self._kernels.get(key)
        if kernels is None:
            kernels = self._kernels[key] = Kernels(Program(files), self.calls)
        return kernels

    def inference(self, rows: Rows, again: bool = False) -> Inference:
        """Steps that make the same calls have the same structure, on any rank."""
        key = rows["tensor"].tobytes()
        known = self._inferences.get(key)
        if known is None or (again and not known.certain and known.tries < _TRIES):
            fresh = msprobe.infer(rows, self.calls.catch_up())
            if known:
                known.tries = fresh.tries = known.tries + 1
            if known is None or fresh.legible or not known.legible:
                known = self._inferences[key] = fresh
            if len(self._inferences) > _KINDS_OF_STEP:
                self._inferences.popitem(last=False)
        self._inferences.move_to_end(key)
        return known


class Graph:
    """It may be partial or absent, and then it says less. No method raises on account of a file."""

    def __init__(self, graphs: Graphs, rank: int) -> None:
        self._graphs = graphs
        self._tensors = graphs.calls.catalog.tensors
        self._directory = os.path.join(graphs.root, f"rank_{rank}", "graphs")
        self._recorded: bool | None = None
        self._folder = ""
        self._execution = -1
        self._version = 0
        self._stale = True
        """Something has been learnt that the answers do not yet rest on."""
        # MindSpore
        self._kernels: Kernels | None = None
        self._looks: dict[int, int] = {}  # how often the graph files were looked for on account of each graph
        self._stamps: dict[int, tuple[str, int, int]] = {}
        # msprobe
        self._meanings = Meanings()
        self._known = np.zeros(0, bool)
        self._pending: list[tuple[str, Rows]] = []
        self._inference: Inference | None = None

    @_locked
    def learn(self, rows: Rows, folder: str, execution: int) -> None:
        """Take note of a new piece of a step, in order of sequence. It need not have been measured."""
        if not len(rows):
            return
        first = self._tensors[rows["tensor"][0]]
        if self._recorded is None:
            self._recorded = msprobe.is_record(first)
        if execution != self._execution:
            self._execution, self._stale, self._looks = execution, True, {}
            self._known = np.zeros(0, bool)
            self._inference = None
        if self._recorded:
            if self._is_new(rows) and len({folder for folder, _ in self._pending}) < _TRIES:
                self._pending.append((folder, rows))
                self._stale = True
        elif folder != self._folder:
            # A graph's file is written before its tensors, but a copy or a slow share may bring it later.
            for graph in {first.graph, self._tensors[rows["tensor"][-1]].graph}:
                looks = self._looks[graph] = self._looks.get(graph, 0) + 1
                if looks == 1 or (looks & (looks - 1) == 0 and not self._has_file(graph)):
                    self._stale = True
        self._folder = folder

    @_locked
    def observe(self, rows: Rows, whole: bool = True) -> None:
        """Take note of a step that has been measured, or of as much of it as there is."""
        if not len(rows):
            return
        if self._recorded is None:
            self._recorded = msprobe.is_record(self._tensors[rows["tensor"][0]])
        if not self._recorded:
            self._mindspore().observe(rows, whole)
        elif whole:
            doubtful = self._inference and not self._inference.certain and self._inference.tries < _TRIES
            if self._is_new(rows) or (doubtful and self._inference and len(rows) == len(self._inference.ids)):
                self._adopt(self._graphs.inference(rows, again=True))
                self._known[rows["tensor"]] = True
            self._pending = [(folder, piece) for folder, piece in self._pending if self._is_new(piece)]

    @_locked
    def look_again(self) -> int:
        """Search for graph files now, and tell how many could be read."""
        if self._recorded is not False:
            return 0
        self._stale = True
        return len(self._mindspore().program.files)

    def _is_new(self, rows: Rows) -> bool:
        if len(self._known) < len(self._tensors):
            self._known = np.append(self._known, np.zeros(len(self._tensors) - len(self._known), bool))
        return not self._known[rows["tensor"]].all()

    def _adopt(self, inference: Inference) -> None:
        """Calls are numbered within a step, so a name may mean something else in an evaluation step."""
        old = self._inference
        self._meanings.cover(len(self._tensors))
        leads = old is None or inference.completeness >= old.completeness
        chosen = slice(None) if leads else self._meanings.marks[inference.ids] == 0
        self._meanings.roles[inference.ids[chosen]] = inference.roles[chosen]
        self._meanings.marks[inference.ids[chosen]] = inference.marks[chosen]
        if leads:
            self._inference = inference
        self._version += 1

    def _records(self) -> Meanings:
        pending, self._stale = (self._pending if self._stale else []), False
        for folder in dict.fromkeys(folder for folder, _ in pending):
            rows = join(piece for other, piece in pending if other == folder)
            if self._inference is None or len(rows) >= len(self._inference.ids):
                self._adopt(self._graphs.inference(rows))
        self._meanings.cover(len(self._tensors))
        return self._meanings

    def _has_file(self, graph: int) -> bool:
        return self._kernels is not None and graph in self._kernels.program.files

    def _mindspore(self) -> Kernels:
        if self._stale or self._kernels is None:
            self._stale = False
            stamps = self._list()
            if self._kernels is None or stamps != self._stamps:
                old = self._kernels.program.files if self._kernels else {}
                files = {
                    graph: old.get(graph) if stamp == self._stamps.get(graph) else ir.read(stamp[0])
                    for graph, stamp in stamps.items()
                }
                self._version += 1 + (self._kernels.version if self._kernels else 0)
                self._stamps = stamps
                self._kernels = self._graphs.kernels({graph: file for graph, file in files.items() if file})
        self._kernels.catch_up()
        return self._kernels

    def _list(self) -> dict[int, tuple[str, int, int]]:
        stamps: dict[int, tuple[str, int, int]] = {}
        try:
            for name in sorted(os.listdir(self._directory), key=len):
                if (match := _GRAPH_FILE.fullmatch(name)) and len(stamps) < MAX_GRAPHS:
                    status = os.stat(path := os.path.join(self._directory, name))
                    stamps[int(match[1])] = (path, status.st_size, status.st_mtime_ns)
        except OSError:
            pass
        return stamps

    def _current(self) -> Meanings:
        return self._records() if self._recorded else self._mindspore()

    def _landmarks(self) -> Landmarks:
        if not self._recorded:
            return self._mindspore().landmarks()
        self._records()
        return self._inference.landmarks if self._inference else Landmarks([], None, None)

    @property
    @_locked
    def version(self) -> int:
        """Changes whenever the answers may have."""
        current = self._current()
        return self._version + (current.version if isinstance(current, Kernels) else 0)

    @property
    def recorded(self) -> bool:
        """Whether these are msprobe's records, which show a weight as it was before the step's update."""
        return bool(self._recorded)

    @property
    @_locked
    def calls(self) -> Calls:
        return self._graphs.calls.catch_up()

    @_locked
    def roles(self) -> NDArray[np.uint8]:
        """A `Role` for each tensor of the catalog. Of operators' inputs, few have one: most repeat an output."""
        return self._current().roles

    @_locked
    def unreliable(self) -> NDArray[np.bool_]:
        """For each tensor of the catalog: whether it is leftover or uninitialised memory, and no result."""
        return np.asarray(self._current().marks & LEFTOVER != 0)

    @_locked
    def marks(self, rows: Rows, closely: bool = False) -> NDArray[np.uint16]:
        """The marks of `graph.roles` for each row. `closely` infers them from this very step, at some cost."""
        if self._recorded and closely:
            return self._graphs.inference(rows).marks
        return self._current().marks.take(rows["tensor"])

    @_locked
    def weights(self) -> list[Weight]:
        return self._landmarks().weights

    @_locked
    def loss(self) -> int | None:
        """The training loss, before any loss scale."""
        return self._landmarks().loss

    @_locked
    def scale(self) -> int | None:
        """The loss scale: msprobe shows the step's own, a `Parameter` file the next step's."""
        return self._landmarks().scale

    @_locked
    def is_scaled(self) -> bool:
        """Whether the job scales its loss, even if the scale is not dumped."""
        if self.scale() is not None:
            return True
        return not self._recorded and any(flow.scale is not None for flow in self._mindspore().program.flows.values())

    @_locked
    def full_name(self, tensor_id: int) -> str | None:
        """As the graph spells it. msprobe's records have one for parameters and their gradients."""
        if self._recorded:
            return msprobe.parameter_name(self._tensors[tensor_id])
        return self._mindspore().full_name(tensor_id)

    @_locked
    def feeders(self, tensor_id: int) -> list[int] | None:
        """For each input of the tensor's operator: a tensor of what feeds it, CONSTANT or UNDUMPED."""
        return None if self._recorded else self._mindspore().feeders(tensor_id)

    @_locked
    def ends_in_softmax(self, tensor_id: int) -> bool:
        """Whether the graph file shows that the result of the tensor's operator is on its way to a softmax."""
        return not self._recorded and self._mindspore().ends_in_softmax(tensor_id)

    @_locked
    def frame(self, tensor_id: int, folder: str = "") -> Frame | None:
        """The line of the user's own code behind a tensor; for a backward operator, that of its forward one."""
        if self._recorded:
            return msprobe.frame(folder or self._folder, self._tensors[tensor_id].node)
        return self._mindspore().frame(tensor_id)

    def source(self, tensor_id: int) -> str | None:
        """`frame` in short, as `train.py:41`."""
        frame = self.frame(tensor_id)
        return frame.place if frame else None

    @_locked
    def enclosing(self, tensor_id: int, folder: str = "") -> str | None:
        """The module that an msprobe call ran inside."""
        return msprobe.enclosing(folder or self._folder, self._tensors[tensor_id].node) if self._recorded else None

    @_locked
    def files(self) -> list[str]:
        """The graph files that were read."""
        if self._recorded:
            return []
        read = self._mindspore().program.files
        return [path for graph, (path, _, _) in sorted(self._stamps.items()) if graph in read]
