"""Where people put their own tensors, and which of them may be pruned."""

import os
import stat
from collections.abc import Sequence

from dumpwatch.files import listing
from dumpwatch.graph.calls import Calls
from dumpwatch.graph.graphs import ByRank
from dumpwatch.model import Tensor
from dumpwatch.sources.paths import LOOSE, Layout, nearest_step
from dumpwatch.sources.plain import reader
from dumpwatch.sources.plain.graph import PlainGraph
from dumpwatch.sources.records import Records
from dumpwatch.sources.source import Place, Reader, Source
from dumpwatch.table import Catalog


class Plain(Source):
    name = "plain"
    expected = "a folder of .npy or .pt files"
    layouts: Sequence[Layout] = LOOSE

    def reader(self, folder: str, place: Place, catalog: Catalog) -> Reader:
        watched = reader.WATCHED if place.iteration is None else reader.WATCHED_PER_STEP
        return reader.PlainReader(folder, catalog, watched)

    def graphs(self, root: str, calls: Calls) -> ByRank:
        graph = PlainGraph(calls, self.name)
        return lambda _: graph

    def recognises(self, name: str) -> bool:
        return reader.recognises(name)

    def read_file(self, folder: str, name: str, catalog: Catalog) -> Records | None:
        return None  # a single tensor file is read as it is, whatever its name

    def is_overwritten(self, tensor: Tensor) -> bool:
        return tensor.op_type == reader.NAMED

    def own_files(self, folder: str, files: set[str], records: Records, catalog: Catalog) -> set[str]:
        """A name proves nothing: a checkpoint's shards may be called `NAME_DTYPE_N.npy` too.

        TensorDump also makes each file read-only, and its counter never repeats, so the next step has other names.
        """
        names = {os.path.basename(file) for file in records.files}
        if not reader.is_counted(names) or any(stat.S_IMODE(os.stat(file).st_mode) != 0o400 for file in records.files):
            return set()
        later = listing(after) if (after := nearest_step(folder, 1)) else []
        return names if later and names.isdisjoint(later) else set()
