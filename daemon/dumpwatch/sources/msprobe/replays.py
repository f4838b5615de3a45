"""The tensor files of msprobe's `AclGraphDumper`, which come with no `dump.json`. Their names say what they are."""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Iterable

import numpy as np

from dumpwatch import table
from dumpwatch.errors import printable
from dumpwatch.files import stamp_if_there
from dumpwatch.model import Direction, Tensor
from dumpwatch.sources.msprobe import names
from dumpwatch.sources.paths import natural
from dumpwatch.sources.records import Records
from dumpwatch.table import Catalog

# The files that a dump.json lists have the direction of their call in their names.
_NAME = re.compile(
    r"(?!.*\.(?:forward|backward|parameters_grad)\.)(.+)\.((input|input_kwargs|output)(?:\.[^.]+)*)\.pt", re.DOTALL
)


def recognises(name: str) -> bool:
    return bool(_NAME.fullmatch(name))


class ReplayReader:
    """The files are moved into the step's folder when they are whole, and keep the times at which they were made."""

    def __init__(self, folder: str, catalog: Catalog) -> None:
        self._folder = folder
        self._catalog = catalog
        self._returned: set[tuple[int, str]] = set()

    def read(self, paths: Iterable[str]) -> Records:
        """`paths` lie below the folder, and are all that it holds."""
        stamps = {path: stamp_if_there(os.path.join(self._folder, path)) for path in sorted(paths, key=natural)}
        slots: Counter[tuple[str, Direction]] = Counter()
        tensors: dict[tuple[int, str], Tensor] = {}
        for path, stamp in stamps.items():
            if stamp and (match := _NAME.fullmatch(printable(os.path.basename(path)))):
                node, label = match[1], match[2]
                io: Direction = "output" if match[3] == "output" else "input"
                tensors[stamp.modified, path] = Tensor(0, names.op_type(node), node, io, slots[node, io], label)
                slots[node, io] += 1
        versions = sorted(tensors, key=lambda version: version[0])
        new = {place: version for place, version in enumerate(versions) if version not in self._returned}
        rewritten, self._returned = not self._returned <= tensors.keys(), set(versions)
        rows = table.blank(len(new))
        rows["tensor"], rows["sequence"] = self._catalog.tensors.ids([tensors[each] for each in new.values()]), [*new]
        digests = b"".join(hashlib.blake2b(ascii(each).encode(), digest_size=8).digest() for each in new.values())
        files = [os.path.join(self._folder, path) for _, path in new.values()]
        return Records(rows, files, np.frombuffer(digests, np.uint64), rewritten=rewritten)
