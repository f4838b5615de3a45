"""Where msprobe puts its files, and which of them are its own."""

import glob
import os
from collections.abc import Sequence

from dumpwatch.files import stamp_if_there
from dumpwatch.graph.calls import Calls
from dumpwatch.graph.graphs import ByRank
from dumpwatch.sources.msprobe import reader, stacks
from dumpwatch.sources.msprobe.graph import Inferences, InferredGraph
from dumpwatch.sources.paths import LOOSE, Layout
from dumpwatch.sources.records import Records
from dumpwatch.sources.source import Place, Reader, Source
from dumpwatch.table import Catalog

_PATHS = (
    "stepN/PROCESS",  # without a process group, the folder of a job is called `rank`, or after the process
    # Cells under `mindspore.jit` are recorded apart, and nothing tells where in the step they ran.
    "pynative/stepN/rank[R]",
    "pynative/stepN/PROCESS",
    "(?P<worker>graph)/stepN/rank[R]",
)


class Msprobe(Source):
    name = "msprobe"
    expected = "stepN/rankR/dump.json (msprobe)"
    layouts: Sequence[Layout] = (*(Layout(path, PROCESS="(?P<worker>(?:proc|pid)[0-9]+)") for path in _PATHS), *LOOSE)
    subfolders = reader.SUBFOLDERS
    statistics_files = reader.FILES

    def reader(self, folder: str, place: Place, catalog: Catalog) -> Reader:
        return reader.MsprobeReader(folder, catalog)

    def graphs(self, root: str, calls: Calls) -> ByRank:
        inferences = Inferences(calls)
        return lambda _: InferredGraph(calls, inferences)

    def recognises(self, name: str) -> bool:
        return name in (*reader.FILES, *stacks.FILES)

    def read_file(self, folder: str, name: str, catalog: Catalog) -> Records | None:
        return super().read_file(folder, name, catalog) if name in reader.FILES else None

    def glance(self, folder: str, place: Place, names: list[str]) -> tuple[int, int] | None:
        stamp = stamp_if_there(os.path.join(folder, reader.FILES[0]))
        return (0, stamp.size // reader.BYTES_PER_TENSOR) if stamp else None

    def blind_spot(self, root: str, empty: bool) -> str | None:
        if empty and any(glob.iglob(f"step*/*/{reader.FILES[0]}", root_dir=root)):
            return "msprobe has recorded no call so far; if a step has ended, check its `list`, `scope` and `level`"
        return None

    def own_files(self, folder: str, files: set[str], records: Records, catalog: Catalog) -> set[str]:
        return {*reader.FILES, *stacks.FILES, *records.files_within(folder)}

    def graph_files(self, root: str, rank: int, folder: str) -> list[str]:
        return [os.path.join(folder, name) for name in stacks.FILES]
