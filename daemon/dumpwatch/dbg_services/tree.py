"""Finds tensors by the original's rules: by name, the newest file of each, and the history for what came before."""

import errno
import os
import re
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property

from msgspec import Struct

from dumpwatch.dbg_services.values import INITIAL, UINT32_MAX
from dumpwatch.errors import UnreadableError
from dumpwatch.files import Stamp, open_regular, stamp_if_there
from dumpwatch.sources.mindspore import names
from dumpwatch.tensorfiles import ascend
from dumpwatch.watchpoints.patterns import flatten

MAX_HISTORY_BYTES = 256 << 20

_REMEMBERED_FOLDERS = 4
_TICK_SECONDS = 2.0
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

    def __init__(self, path: str, listing: list[str]) -> None:
        self._prefix = os.path.join(path, "")
        self.listing = listing

    @cached_property
    def files(self) -> dict[tuple[str, bool], list[Entry]]:
        """By node and `flattened`. An Ascend operator file, which holds several tensors, has no direction yet."""
        mapping = names.read_mapping(self._prefix) if names.MAPPING in self.listing else {}
        found = defaultdict(list)
        for name in self.listing:
            original = mapping.get(name, name)
            if f := names.parse(original):
                has_dtype = not original.endswith(f"{f.slot}.{f.format}.npy")
                entry = Entry(f.node, has_dtype, f.io, f.slot, f.time, f.task, f.stream, self._prefix + name)
            elif not _OVERFLOW_RECORD.match(original) and (o := ascend.parse_name(original)):
                entry = Entry(o.node, True, "", 0, o.time, o.task, o.stream, self._prefix + name)
            else:
                continue
            found[entry.node, entry.flattened].append(entry)
        return dict(found)

    def newest(self, nodes: Iterable[tuple[str, bool]]) -> dict[tuple[str, str, int], Entry]:
        """The newest tensor per node, direction and slot, of the nodes with these keys in `files`."""
        found: dict[tuple[str, str, int], Entry] = {}
        for node in nodes:
            for file in self.files.get(node, ()):
                for entry in (file,) if file.io else _parts(file):
                    known = found.setdefault(key := (entry.node, entry.io, entry.slot), entry)
                    if known is not entry and (entry.time, entry.path) > (known.time, known.path):
                        found[key] = entry
        return found


def _parts(file: Entry) -> Iterator[Entry]:
    try:
        parts = list(enumerate(ascend.parts(file.path)))
    except (OSError, UnreadableError):  # stand-ins that fail in the same way when they are read
        parts = [(0, ("input", 0)), (0, ("output", 0))]
    for part, (io, slot) in parts:
        yield Entry(file.node, True, io, slot, file.time, file.task, file.stream, file.path, part)


class _Remembered(Struct, frozen=True):
    folder: Folder
    stamp: Stamp | None
    since: float
    """When the folder was first seen with this stamp."""
    trusted: bool


class Tree:
    """A dump as it is at each call, so it may grow."""

    def __init__(self, root: str, net: str) -> None:
        self.root = root
        self.net = net
        self._lock = threading.Lock()
        self._remembered: dict[str, _Remembered] = {}

    def ranks(self) -> list[int]:
        return _numbered(self.root, "rank_")

    def graphs(self, rank: int) -> list[int]:
        return _numbered(f"{self.root}/rank_{rank}/{self.net}", "")

    def folder(self, rank: int, graph: int, iteration: int | str) -> Folder:
        """The last few are remembered, because scripts read the tensors of a large folder one by one.

        A change in the same tick of the file system's clock leaves the folder's stamp as it was. So a stamp is
        trusted only after a listing that was made well after that stamp was first seen.
        """
        path = f"{self.root}/rank_{rank}/{self.net}/{graph}/{'init' if iteration == INITIAL else iteration}"
        known, stamp, now = self._remembered.get(path), stamp_if_there(path), time.monotonic()
        if known and known.trusted and known.stamp == stamp:
            return known.folder
        listing = _listing(path)
        since = known.since if known and known.stamp == stamp else now
        is_same = known and known.folder.listing == listing and names.MAPPING not in listing  # that file may grow
        folder = known.folder if known and is_same else Folder(path, listing)
        with self._lock:
            self._remembered.pop(path, None)
            self._remembered[path] = _Remembered(folder, stamp, since, bool(stamp) and now - since > _TICK_SECONDS)
            if len(self._remembered) > _REMEMBERED_FOLDERS:
                del self._remembered[next(iter(self._remembered))]
        return folder

    def overflowed_nodes(self, folder: Folder, rank: int, iteration: int) -> set[str]:
        listed = folder.listing + _listing(f"{self.root}/rank_{rank}/debug_files/{iteration}")
        tasks = {(int(record[1]), int(record[2])) for record in map(_OVERFLOW_RECORD.match, listed) if record}
        return {file.node for files in folder.files.values() for file in files if (file.task, file.stream) in tasks}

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
