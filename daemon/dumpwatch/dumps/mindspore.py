"""One iteration folder of MindSpore."""

import os
from weakref import WeakKeyDictionary

import numpy as np

from dumpwatch import table
from dumpwatch.dumps import names as grammar
from dumpwatch.dumps.jobs import Problem
from dumpwatch.dumps.records import Place, Records, identify
from dumpwatch.errors import printable
from dumpwatch.model import Tensor
from dumpwatch.table import Catalog

_known: WeakKeyDictionary[Catalog, dict[int, dict[tuple[str, str, str], tuple[int, int, int]]]] = WeakKeyDictionary()


class IterationReader:
    def __init__(self, folder: str, place: Place, catalog: Catalog) -> None:
        self._folder = os.path.join(folder, "")
        self._graph = place.graph
        self._catalog = catalog
        self._known = _known.setdefault(catalog, {}).setdefault(place.graph, {})
        self._seen: set[str] = set()

    @property
    def growing(self) -> tuple[str, ...]:
        return ()

    def read(self, names: list[str], final: bool) -> Records:
        new = [name for name in names if name not in self._seen and name.endswith(".npy")]
        mapping = grammar.read_mapping(self._folder) if new and grammar.MAPPING in names else {}
        found, times, files, problems = [], [], [], {}
        for name in new:
            original = mapping.get(name, name)
            head, _, tail = original.rpartition("put.")
            fields = head.rsplit(".", 2)
            key = (fields[0], fields[-1], tail)
            entry = self._known.get(key)
            if entry is None or not fields[1].isdecimal():
                parsed = grammar.parse(original)
                if not parsed:
                    problems[name] = Problem("unreadable", "the name fits no grammar")
                    continue
                tensor = Tensor(self._graph, printable(parsed.op_type), printable(parsed.node), parsed.io, parsed.slot)
                entry = self._known[key] = (self._catalog.tensors.id(tensor), parsed.task, parsed.stream)
            found.append(entry)
            times.append(int(fields[1]))
            files.append(self._folder + name)
            self._seen.add(name)
        rows = table.blank(len(files))
        rows["tensor"], rows["task"], rows["stream"] = np.array(found, np.int64).reshape(-1, 3).T
        rows["sequence"] = times
        return Records(rows, files, identify(rows), problems)
