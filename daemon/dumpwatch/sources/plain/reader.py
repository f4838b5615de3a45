"""One folder of tensor files that are named by the user."""

import hashlib
import heapq
import os
import re
from typing import NamedTuple

import numpy as np

from dumpwatch import table
from dumpwatch.errors import IncompleteError, UnreadableError, printable
from dumpwatch.files import Problem, problem, stamp
from dumpwatch.model import Tensor
from dumpwatch.sources.paths import natural
from dumpwatch.sources.records import Records
from dumpwatch.table import Catalog
from dumpwatch.tensorfiles import tensors

NAMED, DUMPED = "Tensor", "TensorDump"
"""The operator types of a file with any name, and of one that is named as `ops.TensorDump` does."""
WATCHED, WATCHED_PER_STEP = 64, 2
"""So many of a plain folder's files are watched for being overwritten: the oldest, whose turn comes next.

Steps' folders are many, and only a restarted job returns to them, in the same order as before.
"""

_TENSOR_DUMP = re.compile(r"(.+)_(?i:bool|b?float\d*|u?int\d+|complex\d+)_([0-9]{1,8})\.npy", re.DOTALL)


def recognises(name: str) -> bool:
    return name.endswith(tensors.SUFFIXES) and name[0] != "."


def is_counted(names: set[str]) -> bool:
    """Whether all are named as `ops.TensorDump` does, which has one counter for all its files."""
    return len({int(match[2]) for match in map(_TENSOR_DUMP.fullmatch, names) if match}) == len(names)


class _Version(NamedTuple):
    """The part of a file's stamp that a copy of the run can keep."""

    modified: int
    size: int


class PlainReader:
    """These names have no timestamp, so scripts and restarted jobs overwrite them. Each version is a record."""

    def __init__(self, folder: str, catalog: Catalog, watched: int) -> None:
        self.growing: tuple[str, ...] = ()
        self._generation = 0
        """Marks the version of TensorDump's first file, which every start of the job writes again."""
        self._watched = watched
        self._folder = os.path.join(folder, "")
        self._catalog = catalog
        self._returned: dict[str, _Version] = {}
        self._oldest: list[str] = []
        self._unfinished_names: list[str] = []
        self._position = 0

    def claim(self, names: list[str]) -> list[str]:
        return list(filter(recognises, names))

    def read(self, names: list[str], final: bool) -> Records:
        returned, names = self._returned, list(dict.fromkeys([*names, *self._unfinished_names]))
        if not final and not any(self._version(name) != returned[name] for name in self._oldest):
            names = [name for name in names if name not in returned]
        else:
            names, self._oldest = list(dict.fromkeys([*returned, *names])), list(returned)
        problems, new = {}, {}
        for name in names:
            version = self._version(name)
            if not version:
                returned.pop(name, None)
            elif version != returned.get(name):
                if fault := None if final else self._unfinished(name, version):
                    problems[name] = fault
                    returned.pop(name, None)
                else:
                    returned[name] = new[name] = version
        watched = [name for name in {*self._oldest, *new} if name in returned]
        self._unfinished_names = list(problems)
        self._oldest = heapq.nsmallest(self._watched, watched, key=lambda name: (returned[name].modified, name))
        self.growing = (*self._oldest, *sorted(problems))
        return self._records(new, problems)

    def _version(self, name: str) -> _Version | None:
        try:
            found = stamp(self._folder + name)
        except OSError as error:  # measuring will say what is wrong with a file that is still there
            return None if problem(error).kind == "gone" else _Version(0, 0)
        return _Version(found.modified, found.size)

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
            ids.append(self._catalog.tensors.id(Tensor(0, DUMPED if match else NAMED, printable(node), "output", 0)))
            sequences.append(sequence)
            digests.append(hashlib.blake2b(b"%s/%d/%d" % (os.fsencode(name), *new[name]), digest_size=8).digest())
            if match and not sequence:
                self._generation = int.from_bytes(digests[-1][:7])
        rows = table.blank(len(names))
        rows["tensor"], rows["sequence"] = ids, sequences
        identities = np.frombuffer(b"".join(digests), np.uint64)
        return Records(rows, [self._folder + name for name in names], identities, problems, self._generation)
