"""One iteration folder of MindSpore: tensor files, Ascend's operator files and overflow records, and statistics."""

import os
import re
import zlib
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from dumpwatch import table
from dumpwatch.errors import UnreadableError, printable
from dumpwatch.files import Problem, problem
from dumpwatch.model import Direction, Tensor
from dumpwatch.sources.mindspore import names as grammar
from dumpwatch.sources.mindspore import overflow, statistic
from dumpwatch.sources.mindspore.names import identify_columns, identify_timed
from dumpwatch.sources.records import MIX, Records, combine, no_records, select
from dumpwatch.sources.source import Place
from dumpwatch.table import Catalog
from dumpwatch.tensorfiles import ascend

MAX_KNOWN_NAMES = 200_000
"""Per run. Task ids are part of the key, and a device may hand out new ones for ever."""

_Known = dict[tuple[int, str, str, str], tuple[int, int, int]]
"""From a graph and the pieces of a file name around its timestamp, to tensor, task and stream."""
_known: WeakKeyDictionary[Catalog, _Known] = WeakKeyDictionary()

_RENAMED = re.compile(r"[0-9]+(\.npy)?")
_RAW = re.compile(r".*[._](input|output)[._]\d+[._].*\.bin", re.DOTALL)
_UNMAPPED = Problem(
    "incomplete",
    f"{grammar.MAPPING} has no whole line for it, or is over {grammar.MAX_MAPPING_BYTES >> 20} MiB, "
    "so its operator is unknown",
)
_MISNAMED = Problem("unreadable", "its name is not TYPE.NAME.TASK.STREAM.TIME.IO.SLOT.FORMAT[.DTYPE].npy")
_SUFFIXED = Problem("unreadable", "Ascend's operator files have no suffix; remove the .bin")
_RENAMED_RAW = Problem("unreadable", "it holds bare elements; give it back its name from mapping.csv, shortened")
_HEADERLESS = Problem("unreadable", "raw .bin files of MindSpore 1.x cannot be read; dump .npy files instead")


def recognises(name: str) -> bool:
    """Whether a file is MindSpore's by its name alone."""
    return name == statistic.FILE or bool(grammar.parse(name) or ascend.parse_name(name) or overflow.parse_name(name))


class IterationReader:
    """A value that has both a file and a row of statistics is returned once, and as the file if that comes in time."""

    def __init__(self, folder: str, place: Place, catalog: Catalog) -> None:
        self._files = _TensorFiles(folder, place.graph, catalog)
        self._new_statistics = partial(statistic.StatisticReader, f"{folder}/{statistic.FILE}", place.graph, catalog)
        self._statistics: statistic.StatisticReader | None = None
        self._file_keys: list[NDArray[np.uint64]] = []
        self._row_keys: list[NDArray[np.uint64]] = []
        self._held = no_records()

    @property
    def growing(self) -> tuple[str, ...]:
        return (*([statistic.FILE] if self._statistics else []), *self._files.growing)

    def claim(self, names: list[str]) -> list[str]:
        return names

    def read(self, names: list[str], final: bool) -> Records:
        files = self._files.read(names, final)
        if files.files:
            keys = identify_timed(files.rows) if self._files.has_threads else files.identities
            self._file_keys.append(keys)
            if self._row_keys:
                files = select(files, ~np.isin(keys, np.concatenate(self._row_keys)))
        if not self._statistics and statistic.FILE in self._files.seen:
            self._statistics = self._new_statistics()
        if not self._statistics:
            return files

        rows = combine([self._held, self._statistics.read(final)])
        held, self._held = self._held.identities, no_records()
        if self._file_keys and rows.files:
            rows = select(rows, ~np.isin(rows.identities, np.concatenate(self._file_keys)))
        if self._files.has_tensors and rows.files and not final:
            # MindSpore writes the row just before the file, which says more. So a row waits for one more listing,
            # and the last row for the next row.
            sequences = rows.rows["sequence"]
            waits = ~np.isin(rows.identities, held) | (sequences == sequences.max())
            self._held = replace(select(rows, waits), problems={})
            rows = replace(select(rows, ~waits), problems=rows.problems)
        if rows.files:
            self._row_keys.append(rows.identities)
        return combine([files, rows])


class LooseReader(IterationReader):
    """MindSpore's files that someone took out of their layout. Other sources' files may lie beside them."""

    def __init__(self, folder: str, place: Place, catalog: Catalog) -> None:
        super().__init__(folder, place, catalog)
        self._folder = folder
        self._recognised: dict[str, bool] = {}
        self._position = 0

    def claim(self, names: list[str]) -> list[str]:
        recognised = self._recognised
        if new := set(names).difference(recognised):
            mapping = grammar.read_mapping(self._folder) if grammar.MAPPING in names else {}
            recognised.update((name, name in mapping or recognises(name)) for name in new)
        return [name for name in names if recognised[name]]

    def read(self, names: list[str], final: bool) -> Records:
        """In such a folder, sequences are positions and not timestamps."""
        records = super().read(names, final)
        if count := len(records.files):
            order = records.rows["sequence"].argsort(kind="stable")
            records.rows["sequence"][order] = np.arange(self._position, self._position + count)
            self._position += count
        return records


class _TensorFiles:
    """Names the files of a folder. It opens only those that hold several tensors or none."""

    def __init__(self, folder: str, graph: int, catalog: Catalog) -> None:
        self.seen: set[str] = set()
        self.growing: tuple[str, ...] = ()
        self.left: set[str] = set()
        """The names that are none of MindSpore's."""
        self.has_tensors = False
        self.has_threads = False
        """Whether some identities have an operator's thread mixed in, which rows of statistics lack."""
        self._folder = f"{folder}/"
        self._graph = graph
        self._catalog = catalog
        self._known = _known.setdefault(catalog, {})
        self._lasting: dict[str, Problem] = {}
        self._overflows: set[tuple[int, ...]] = set()

    def read(self, names: list[str], final: bool) -> Records:
        seen = self.seen
        new = [name for name in names if name not in seen]
        seen.update(new)
        if len(self._known) > MAX_KNOWN_NAMES:
            self._known.clear()

        # Nearly every name is one that came in an earlier iteration with another timestamp.
        numbers: list[int] = []
        files, others = [], []
        known, graph, folder = self._known.get, self._graph, self._folder
        for name in new:
            head, _, tail = name.rpartition("put.")
            pieces = head.rsplit(".", 2)
            entry = known((graph, pieces[0], pieces[-1], tail)) or self._learn(name)
            if entry and len(pieces) == 3 and len(time := pieces[1]) < 19 and time.isdecimal():
                numbers += entry
                numbers.append(int(time))
                files.append(folder + name)
            else:
                others.append(name)
        self.has_tensors = self.has_tensors or bool(files)
        usual = _records(numbers, files) if files else no_records()
        if not (others or self.growing or self._lasting or self.left):
            return usual
        unusual = self._read_others(others, final)
        if self._lasting:
            self._lasting = {name: self._lasting[name] for name in self._lasting.keys() & names}
        if self.left:
            self.left.intersection_update(names)
        return combine([usual, *unusual, replace(no_records(self._lasting), left=list(self.left))])

    def _learn(self, name: str) -> tuple[int, int, int] | None:
        parsed = grammar.parse(name)
        if not parsed:
            return None
        entry = self._tensor(parsed.op_type, parsed.node, parsed.io, parsed.slot), parsed.task, parsed.stream
        head, _, tail = name.rpartition("put.")
        pieces = head.rsplit(".", 2)
        if pieces[-1] + "put" != parsed.io or tail.count(".") < 2:  # the format or dtype ends in "put" too
            return None
        self._known[self._graph, pieces[0], pieces[-1], tail] = entry
        return entry

    def _tensor(self, op_type: str, node: str, io: Direction, slot: int) -> int:
        if op_type.startswith("aclnn") and "_" in op_type:  # these have their name before their type
            op_type, node = node, op_type
        return self._catalog.tensors.id(Tensor(self._graph, printable(op_type), printable(node), io, slot))

    def _read_others(self, names: list[str], final: bool) -> list[Records]:
        renamed = set(filter(_RENAMED.fullmatch, names))
        mapping = grammar.read_mapping(self._folder) if renamed else {}
        found = []
        again: dict[str, Problem] = {}
        for name in names:
            if name in renamed and name not in mapping:
                if not os.path.isdir(self._folder + name):
                    again[name] = _UNMAPPED
                else:
                    self.left.add(name)
                continue
            try:
                found.append(self._read_other(name, mapping.get(name, name), final, again))
            except (OSError, UnreadableError) as error:
                again[name] = problem(error)
        self.seen -= again.keys()
        self.growing = tuple(sorted({grammar.MAPPING if fault is _UNMAPPED else name for name, fault in again.items()}))
        return [*found, no_records(again)]

    def _read_other(self, name: str, original: str, final: bool, again: dict[str, Problem]) -> Records:
        path = self._folder + name
        if name.startswith("."):  # such as the `._` companions that macOS puts in archives
            return no_records()
        if tensor := grammar.parse(original):
            self.has_tensors = True
            if name != original and not original.endswith(".npy"):
                self._lasting[name] = _RENAMED_RAW
                return no_records()
            entry = self._tensor(tensor.op_type, tensor.node, tensor.io, tensor.slot)
            return _records([entry, tensor.task, tensor.stream, tensor.time], [path])
        if record := overflow.parse_name(original):
            try:
                return self._overflow_records(record, overflow.culprits(path))
            except (OSError, UnreadableError) as error:
                if not final or isinstance(error, FileNotFoundError):
                    raise
                # The file exists only because something overflowed. Its name is the best clue that is left.
                again[name] = problem(error)
                return self._overflow_records(record, [(record.task, record.stream)])
        if operator := ascend.parse_name(original):
            self.has_tensors = True
            return self._operator_records(operator, path)
        if name != original:
            again[name] = _UNMAPPED  # its line may be half written
        elif fault := _why_unreadable(name):
            self._lasting[name] = fault
        elif name not in (statistic.FILE, grammar.MAPPING):
            self.left.add(name)
        return no_records()

    def _operator_records(self, name: ascend.OperatorName, path: str) -> Records:
        parts = ascend.parts(path)
        numbers: list[int] = []
        for io, slot in parts:
            numbers += (self._tensor(name.op_type, name.node, io, slot), name.task, name.stream, name.time)
        records = _records(numbers, [path] * len(parts))
        records.rows["part"] = np.arange(len(parts))
        if name.thread:  # the threads of one task may share a timestamp
            self.has_threads = True
            records.identities[:] ^= np.array([zlib.crc32(name.thread.encode())], np.uint64) * MIX
        return records

    def _overflow_records(self, name: ascend.OperatorName, culprits: list[tuple[int, int]]) -> Records:
        numbers: list[int] = []
        for task, stream in culprits:
            if (task, stream, name.time) not in self._overflows:  # the record may be there in both its forms
                self._overflows.add((task, stream, name.time))
                numbers += (self._tensor(name.op_type, name.node, "output", 0), task, stream, name.time)
        records = _records(numbers, [""] * (len(numbers) // 4))
        records.rows["flags"] = table.OVERFLOW_RECORD
        return records


def _why_unreadable(name: str) -> Problem | None:
    """For a file that is nearly named as MindSpore's are: what is wrong."""
    if name.lower().endswith(".npy"):
        return _MISNAMED
    if _RAW.fullmatch(name):
        return _HEADERLESS
    if name.endswith(".bin") and ascend.parse_name(name.removesuffix(".bin")):
        return _SUFFIXED
    return None


def _records(numbers: list[int], files: list[str]) -> Records:
    """From each row's tensor, task, stream and timestamp in turn."""
    rows = table.blank(len(files))
    columns = np.fromiter(numbers, np.int64, len(numbers)).reshape(-1, 4)
    rows["tensor"], rows["task"], rows["stream"], rows["sequence"] = columns.T
    return Records(rows, files, identify_columns(columns))
