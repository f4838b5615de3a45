"""Folders that are not MindSpore's iterations: an msprobe worker's, `ops.TensorDump`'s, or any with tensor files."""

import hashlib
import heapq
import os
import re
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from dumpwatch import table
from dumpwatch.dumps import mindspore, msprobe, tensors
from dumpwatch.dumps import names as grammar
from dumpwatch.dumps.files import problem
from dumpwatch.dumps.jobs import Problem
from dumpwatch.dumps.reading import combine
from dumpwatch.dumps.records import Place, Records
from dumpwatch.errors import IncompleteError, UnreadableError, printable
from dumpwatch.model import Tensor
from dumpwatch.table import Catalog

SUFFIXES = (".npy", ".pt")
WATCHED, WATCHED_PER_STEP = 64, 2
"""So many of a plain folder's files are watched for being overwritten: the oldest, whose turn comes next.

Steps' folders are many, and only a restarted job returns to them, in the same order as before.
"""

_TENSOR_DUMP = re.compile(r"(.+)_(?i:bool|b?float\d*|u?int\d+|complex\d+)_([0-9]{1,8})\.npy", re.DOTALL)


class FlatReader:
    """Tells the format from the listing, and gives each file to the reader that knows it."""

    def __init__(self, folder: str, place: Place, catalog: Catalog) -> None:
        self._folder = folder
        self._catalog = catalog
        self._msprobe: msprobe.MsprobeReader | None = None
        self._mindspore = mindspore.IterationReader(folder, place, catalog)
        self._plain = _PlainFiles(folder, catalog, WATCHED if place.iteration is None else WATCHED_PER_STEP)
        self._recognised: dict[str, bool] = {}
        self._position = 0

    @property
    def growing(self) -> tuple[str, ...]:
        return self._msprobe.growing if self._msprobe else self._mindspore.growing + self._plain.growing

    def read(self, names: list[str], final: bool) -> Records:
        if self._msprobe or any(name in names for name in (*msprobe.FILES, msprobe.TENSORS)):
            self._msprobe = self._msprobe or msprobe.MsprobeReader(self._folder, self._catalog)
            return self._msprobe.read(names, final)

        recognised = self._recognised
        if new := set(names).difference(recognised):
            mapping = grammar.read_mapping(self._folder) if grammar.MAPPING in names else {}
            recognised.update((name, name in mapping or mindspore.recognises(name)) for name in new)
        timed = self._mindspore.read([name for name in names if recognised[name]], final)
        if count := len(timed.files):  # someone took these out of their layout; here, sequences are positions
            order = timed.rows["sequence"].argsort(kind="stable")
            timed.rows["sequence"][order] = np.arange(self._position, self._position + count)
            self._position += count
        plain = [name for name in names if name.endswith(SUFFIXES) and not recognised[name] and name[0] != "."]
        return replace(combine([timed, self._plain.read(plain, final)]), generation=self._plain.generation)


class _Version(NamedTuple):
    modified: int
    size: int


class _PlainFiles:
    """These names have no timestamp, so scripts and restarted jobs overwrite them. Each version is a record."""

    def __init__(self, folder: str, catalog: Catalog, watched: int) -> None:
        self.growing: tuple[str, ...] = ()
        self.generation = 0
        """Marks the version of TensorDump's first file, which every start of the job writes again."""
        self._watched = watched
        self._folder = os.path.join(folder, "")
        self._catalog = catalog
        self._returned: dict[str, _Version] = {}
        self._oldest: list[str] = []
        self._position = 0

    def read(self, names: list[str], final: bool) -> Records:
        returned = self._returned
        if not final and not any(self._version(name) != returned[name] for name in self._oldest):
            names = [name for name in names if name not in returned]
        else:
            self._returned = returned = {name: returned[name] for name in names if name in returned}
            self._oldest = list(returned)
        problems, new = {}, {}
        for name in names:
            version = self._version(name)
            if version and version != returned.get(name):
                if fault := None if final else self._unfinished(name, version):
                    problems[name] = fault
                    returned.pop(name, None)
                else:
                    returned[name] = new[name] = version
        watched = returned.keys() & {*self._oldest, *new}
        self._oldest = heapq.nsmallest(self._watched, watched, key=lambda name: (returned[name].modified, name))
        self.growing = (*self._oldest, *sorted(problems))
        return self._records(new, problems)

    def _version(self, name: str) -> _Version | None:
        try:
            status = os.stat(self._folder + name)
        except OSError as error:  # measuring will say what is wrong with a file that is still there
            return None if problem(error).kind == "gone" else _Version(0, 0)
        return _Version(status.st_mtime_ns, status.st_size)

    def _unfinished(self, name: str, version: _Version) -> Problem | None:
        """A version counts only once it is whole, or it would count again when its writer goes on."""
        try:
            tensors.locate(self._folder + name)
        except IncompleteError as error:
            return problem(error)
        except (OSError, UnreadableError):
            pass
        return None if self._version(name) == version else Problem("incomplete", "it is being written")

    def _records(self, new: dict[str, _Version], problems: dict[str, Problem]) -> Records:
        names = sorted(new, key=lambda name: (new[name].modified, natural(name)))
        ids, sequences, digests = [], [], []
        for name in names:
            match = _TENSOR_DUMP.fullmatch(name)
            node, sequence = (match[1], int(match[2])) if match else (name.rpartition(".")[0], self._position)
            self._position = max(self._position, sequence + 1)
            ids.append(
                self._catalog.tensors.id(Tensor(0, "TensorDump" if match else "Tensor", printable(node), "output", 0))
            )
            sequences.append(sequence)
            digests.append(hashlib.blake2b(b"%s/%d/%d" % (os.fsencode(name), *new[name]), digest_size=8).digest())
            if match and not sequence:
                self.generation = int.from_bytes(digests[-1][:7])
        rows = table.blank(len(names))
        rows["tensor"], rows["sequence"] = ids, sequences
        identities = np.frombuffer(b"".join(digests), np.uint64)
        return Records(rows, [self._folder + name for name in names], identities, problems)


def natural(name: str) -> str:
    """A key that sorts `step9` before `step10`."""
    return re.sub(r"[0-9]+", lambda number: number[0].zfill(20), name)
