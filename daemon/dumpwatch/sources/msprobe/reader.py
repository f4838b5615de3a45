"""One worker's folder of one msprobe step: `dump.json`, which is rewritten in place, and the tensor files."""

import os
import zlib
from itertools import compress

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from dumpwatch import table
from dumpwatch.errors import IncompleteError, UnreadableError
from dumpwatch.files import Problem, Stamp, open_regular, problem, stamp
from dumpwatch.sources import reported
from dumpwatch.sources.msprobe import dump_json, endings, replays
from dumpwatch.sources.msprobe.dump_json import MAX_BYTES
from dumpwatch.sources.records import MIX, Records, no_records
from dumpwatch.stats.dtypes import STORAGE
from dumpwatch.table import Catalog, Rows

FILES = ("dump.json", "debug.json")
"""Level `debug` writes the second in place of the first."""
TENSORS = "dump_tensor_data"
REPLAYED = "tensor_data"
"""Where some versions put the tensors of a replayed graph."""
SUBFOLDERS = (TENSORS, REPLAYED)
BYTES_PER_TENSOR = 320
"""About how much of `dump.json` one tensor takes."""

_FEWER_CALLS = "dump fewer calls with msprobe's `list`"


class MsprobeReader:
    def __init__(self, folder: str, catalog: Catalog) -> None:
        self._file = FILES[0]
        self._folder = folder
        self._catalog = catalog
        self._stamp: Stamp | None = None
        self._problem: Problem | None = None
        self._generation = 0
        self._returned = np.empty(0, np.uint64)
        self._lasting = self._returned
        """The records that every later version of the file holds too, unless the job starts again."""
        self._rewritten = False
        self._waiting: tuple[dump_json.Dump, NDArray[np.uint64]] | None = None
        self._calls = 0
        self._listed: set[str] = set()
        """The tensor files that the records name."""
        self._subfolders: list[str] = []
        self._replays = replays.ReplayReader(folder, catalog)
        self._claimed = False

    @property
    def growing(self) -> tuple[str, ...]:
        return self._file, *(self._subfolders or [TENSORS])

    def claim(self, names: list[str]) -> list[str]:
        """A worker's folder is msprobe's as a whole. People may have a `tensor_data` of their own."""
        self._claimed = (
            self._claimed
            or any(name in names for name in (*FILES, TENSORS))
            or (REPLAYED in names and any(map(replays.recognises, self._tensor_files(REPLAYED))))
        )
        return names if self._claimed else []

    def read(self, names: list[str], final: bool) -> Records:
        self._subfolders = [name for name in SUBFOLDERS if name in names]
        present = [name for name in FILES if name in names]
        self._file = (present or FILES)[0]
        records = self._read_listed(final) if present else self._read_replayed(final)
        if len(present) > 1:
            unread = Problem("unreadable", f"it is not read beside {self._file}; dump each level to a path of its own")
            records.problems[present[1]] = unread
        own = (*FILES, *(self._subfolders if not present else [TENSORS]))
        return replace(records, left=[name for name in names if name not in own])

    def _read_listed(self, final: bool) -> Records:
        self._rewritten = False
        try:
            self._load()
        except (OSError, UnreadableError) as error:
            self._problem = problem(error)
        except MemoryError:
            self._problem = Problem("unreadable", f"there is not enough memory to parse it; {_FEWER_CALLS}")
        records = self._take(*self._waiting, final) if self._waiting else no_records()
        fault = self._problem
        if final and not fault:
            unlisted = self._tensor_files() - self._listed if self._subfolders else set()
            fault = endings.unfinished(self._folder, self._file, self._calls, unlisted)
        problems = {self._file: fault} if fault else {}
        return Records(records.rows, records.files, records.identities, problems, self._generation, self._rewritten)

    def _read_replayed(self, final: bool) -> Records:
        """With no `dump.json`, the files are those of a replayed graph, or that file is missing."""
        paths = {f"{below}/{name}" for below in self._subfolders for name in self._tensor_files(below)}
        replayed = {path for path in paths if replays.recognises(os.path.basename(path))}
        problems = {}
        if final and (others := paths - replayed):
            why = f"it is missing, so nothing tells what {min(others)} is; copy msprobe's folders whole"
            problems[self._file] = Problem("incomplete", why)
        return replace(self._replays.read(replayed), problems=problems, generation=self._generation)

    def _load(self) -> None:
        path = os.path.join(self._folder, self._file)
        if stamp(path) == self._stamp:
            return
        dump = dump_json.parse(self._content(path), self._catalog)
        self._problem = None
        self._calls, self._listed = dump.calls, set(dump.files.values())
        identities = _identify(dump)
        mark = _mark(dump.rows[: dump.returned], self._catalog)
        generation = mark or self._generation
        has_lost = len(self._lasting) and not np.isin(self._lasting, identities).all()
        if self._generation not in (0, generation) or has_lost:
            self._returned, self._rewritten = self._returned[:0], True
            generation = mark
        self._lasting = np.delete(identities, dump.gradients)
        self._generation = generation
        self._waiting = dump, identities

    def _content(self, path: str) -> bytearray:
        self._stamp = None
        with open_regular(path) as file:
            before = stamp(file.fileno())
            if before.size > MAX_BYTES:
                raise UnreadableError(f"it is over {MAX_BYTES >> 30} GiB; {_FEWER_CALLS}")
            content = dump_json.load(file, before.size)
            if stamp(file.fileno()) != before:
                raise IncompleteError("it is being rewritten")
        self._stamp = before
        return content

    def _take(self, dump: dump_json.Dump, identities: NDArray[np.uint64], final: bool) -> Records:
        new = ~np.isin(identities, self._returned) if len(self._returned) else np.ones(len(identities), bool)
        ready = new.copy()
        ready[dump.returned :] &= final
        paths = [""] * len(new)
        measured = np.zeros(len(new), bool)
        present, layouts = self._tensor_files() if dump.files else set(), dump.rows["layout"]
        for index, name in dump.files.items():
            if not _measurable(name, self._catalog.layouts[layouts[index]].dtype):
                continue
            if name in present:
                paths[index] = os.path.join(self._folder, TENSORS, name)
                measured[index] = True
            elif "/" in name:
                self._problem = Problem("unreadable", f"the data_name {name[:200]!r} leads out of {TENSORS}")
            elif name.endswith((".pt", ".npy")):
                ready[index] &= final  # it may be on its way; if it never comes, the statistics serve

        rows = dump.rows if ready.all() else table.pick(dump.rows, ready)
        rows["flags"][measured[ready]] &= table.REQUIRES_GRAD
        self._returned = np.concatenate([self._returned, identities[ready]])
        if np.array_equal(new, ready):
            self._waiting = None
        return Records(rows, list(compress(paths, ready.tolist())), identities[ready])

    def _tensor_files(self, subfolder: str = TENSORS) -> set[str]:
        """Only what this listing holds is ever opened, and no link, so a `data_name` cannot leave the folder."""
        try:
            with os.scandir(os.path.join(self._folder, subfolder)) as entries:
                return {entry.name for entry in entries if not entry.is_symlink() and entry.name[0] != "."}
        except OSError:
            return set()


def _measurable(name: str, dtype: str) -> bool:
    return dtype in STORAGE or (dtype.startswith("complex") and name.endswith(".pt"))


def _identify(dump: dump_json.Dump) -> NDArray[np.uint64]:
    """By name and value, since positions shift and a restarted job may begin exactly as the last one did."""
    values = np.zeros(len(dump.rows), np.uint64)
    for name in reported.MOMENTS:
        values = (values + dump.rows[name].view(np.uint64)) * MIX
        values ^= values >> np.uint64(32)
    values[dump.gradients] = 0  # old versions overwrite these as gradients accumulate; only a fault makes them new
    values += dump.rows["flags"] & table.NON_FINITE
    return values + dump.rows["tensor"].astype(np.uint64) * MIX


def _mark(rows: Rows, catalog: Catalog) -> int:
    """A checksum of the calls up to the first that shows real data, which masks, zeros and indices do not."""
    telling = (rows["max"] % 1 > 0) | (rows["mean"] % 1 > 0) | (rows["flags"] & table.NON_FINITE != 0)
    if not telling.any():
        return 0
    end = int(telling.argmax())
    node = catalog.tensors[rows["tensor"][end]].node
    while end < len(rows) and catalog.tensors[rows["tensor"][end]].node == node:
        end += 1
    return 1 + zlib.crc32(b"".join(rows[name][:end].tobytes() for name in (*reported.MOMENTS, "count", "flags")))
