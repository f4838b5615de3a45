"""Finds tensors by the original's rules: by name, the newest file of each, and the history for what came before."""

import errno
import os
import re
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property

from msgspec import Struct

from dumpwatch.dbg_services.values import INITIAL, UINT32_MAX
from dumpwatch.dumps import ascend, names
from dumpwatch.dumps.files import open_regular
from dumpwatch.errors import UnreadableError
from dumpwatch.watchpoints.patterns import flatten

MAX_HISTORY_BYTES = 256 << 20

_OVERFLOW_RECORD = re.compile(r"Opdebug\.Node_OpDebug\.([0-9]+)\.([0-9]+)\.")


class Entry(Struct, frozen=True, gc=False):
    """One tensor of one file."""

    node: str
    flattened: bool
    """Whether the file's name has the scope, with `_` for `/` and `.`."""
    io: str
    slot: int
    time: int
    task: int
    stream: int
    path: str
    part: int = 0


def spellings(node: str) -> tuple[str, str, str]:
    """What a file may call a node: the last part of its name in any file, the other two if it is `flattened`."""
    last = node.rpartition("/")[2]
    return last, flatten(last), flatten(node)


class NodeNames:
    """Some node names, looked up by what a file's name holds. Of several that fit, the first in order counts."""

    def __init__(self, nodes: Iterable[str]) -> None:
        self._plain: dict[str, str] = {}
        self._flattened: dict[str, str] = {}
        for node in sorted(nodes, reverse=True):
            last, flat_last, flat = spellings(node)
            self._plain[last] = self._flattened[last] = self._flattened[flat_last] = self._flattened[flat] = node

    def find(self, name: str, flattened: bool) -> str | None:
        return (self._flattened if flattened else self._plain).get(name)


def _listing(folder: str) -> list[str]:
    """Empty for a folder that is not there. One that may not be read raises, lest it pass for healthy."""
    try:
        return os.listdir(folder)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG):
            return []
        raise


class Folder:
    """One listing of an iteration's folder."""

    def __init__(self, path: str) -> None:
        self._prefix = os.path.join(path, "")
        self.names = _listing(path)

    @cached_property
    def _files(self) -> list[Entry]:
        """An Ascend operator file, which holds several tensors, has no direction yet."""
        mapping = names.read_mapping(self._prefix) if names.MAPPING in self.names else {}
        found = []
        for name in self.names:
            original = mapping.get(name, name)
            if f := names.parse(original):
                has_dtype = not original.endswith(f"{f.slot}.{f.format}.npy")
                found.append(Entry(f.node, has_dtype, f.io, f.slot, f.time, f.task, f.stream, self._prefix + name))
            elif not _OVERFLOW_RECORD.match(original) and (o := ascend.parse_name(original)):
                found.append(Entry(o.node, True, "", 0, o.time, o.task, o.stream, self._prefix + name))
        return found

    def newest(self, wanted: Callable[[str, bool], object]) -> dict[tuple[str, str, int], Entry]:
        """The newest file per node, direction and slot. Ascend files are opened only if their node is `wanted`."""
        found: dict[tuple[str, str, int], Entry] = {}
        for file in self._files:
            for entry in (file,) if file.io else _parts(file) if wanted(file.node, True) else ():
                known = found.setdefault(key := (entry.node, entry.io, entry.slot), entry)
                if known is not entry and (entry.time, entry.path) > (known.time, known.path):
                    found[key] = entry
        return found

    def nodes_of_tasks(self, tasks: set[tuple[int, int]]) -> set[str]:
        return {file.node for file in self._files if (file.task, file.stream) in tasks}


def _parts(file: Entry) -> Iterator[Entry]:
    try:
        parts = list(enumerate(ascend.parts(file.path)))
    except (OSError, UnreadableError):  # stand-ins that fail in the same way when they are read
        parts = [(0, ("input", 0)), (0, ("output", 0))]
    for part, (io, slot) in parts:
        yield Entry(file.node, True, io, slot, file.time, file.task, file.stream, file.path, part)


class Tree(Struct, frozen=True):
    """A dump as it is at each call: nothing is cached, so it may grow."""

    root: str
    net: str

    def ranks(self) -> list[int]:
        return _numbered(self.root, "rank_")

    def graphs(self, rank: int) -> list[int]:
        return _numbered(f"{self.root}/rank_{rank}/{self.net}", "")

    def folder(self, rank: int, graph: int, iteration: int | str) -> Folder:
        return Folder(f"{self.root}/rank_{rank}/{self.net}/{graph}/{'init' if iteration == INITIAL else iteration}")

    def overflowed_nodes(self, folder: Folder, rank: int, iteration: int) -> set[str]:
        listed = folder.names + _listing(f"{self.root}/rank_{rank}/debug_files/{iteration}")
        records = filter(None, map(_OVERFLOW_RECORD.match, listed))
        return folder.nodes_of_tasks({(int(record[1]), int(record[2])) for record in records})

    def history(self, rank: int, graph: int) -> list[int] | None:
        """The iterations of a graph in the order they ran; None without a readable file."""
        path = f"{self.root}/rank_{rank}/execution_order/ms_global_execution_order_graph_{graph}.csv"
        try:
            with open_regular(path) as file:
                text = file.read(min(os.fstat(file.fileno()).st_size, MAX_HISTORY_BYTES))
        except (OSError, UnreadableError):
            return None
        return list(map(int, re.findall(rb"[0-9]{1,20}", text)))


def _numbered(folder: str, prefix: str) -> list[int]:
    matches = map(re.compile(prefix + "(0|[1-9][0-9]*)").fullmatch, _listing(folder))
    return sorted(int(match[1]) for match in matches if match and int(match[1]) <= UINT32_MAX)
