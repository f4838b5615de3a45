"""Where MindSpore puts its files, and which of them are its own."""

import fnmatch
import os
import re
from collections.abc import Iterable, Sequence

from dumpwatch import files
from dumpwatch.errors import ConfigError, printable
from dumpwatch.graph.calls import Calls
from dumpwatch.graph.graphs import ByRank
from dumpwatch.model import Tensor
from dumpwatch.sources.mindspore import coverage, order, overflow, reader, statistic
from dumpwatch.sources.mindspore import names as grammar
from dumpwatch.sources.mindspore.graph import KernelGraph, Programs
from dumpwatch.sources.paths import LOOSE, NUMBER, Layout, Parts
from dumpwatch.sources.records import Records
from dumpwatch.sources.source import Operator, Place, Reader, Source
from dumpwatch.table import Catalog

_LEVELS = {
    "rank_R": f"rank_(?P<rank>{NUMBER})",
    "DEVICE": f"(?P<rank>{NUMBER})",
    "NET": r"(?!(?:graphs|execution_order|debug_files|rdr)\Z)[^.].*",
    "MODEL": r"[^.].*",
    "GRAPH": f"(?P<graph>{NUMBER})",
    "ITERATION": f"(?P<iteration>{NUMBER})",  # so never `constants` or `init`
    "STEP": f"(?P<step>{NUMBER})",
    "TIME": "[0-9]{10,20}",
}
_PATHS = (
    "rank_R/NET/GRAPH/ITERATION",
    "rank_R/debug_files/ITERATION",
    "rank_R/debug_files",
    "rank_R/TIME/stepN",  # Ascend's graph engine, through msprobe
    "stepN/TIME/DEVICE",  # PyTorch's kernels, through msprobe
    "STEP/TIME/DEVICE",  # at the compilation levels O0 and O1, all but the collectives
    "STEP/TIME/DEVICE/GRAPH/ITERATION",
    "STEP/TIME/DEVICE/MODEL/GRAPH/ITERATION",
    "TIME/DEVICE/MODEL/GRAPH/ITERATION",
)
# Not the global order files: they only count iterations, and cannot be read while the job appends.
_DESCRIPTIONS = (("graphs", "*.ir"), (order.FOLDER, "ms_execution_order_*.csv"), ("graphs", "*.pb"))


class MindSpore(Source):
    name = "mindspore"
    expected = "rank_R/NET/GRAPH/ITERATION/ (MindSpore), STEP/TIME/DEVICE/MODEL/ID/ITERATION/ (Ascend ACL)"
    layouts: Sequence[Layout] = (*(Layout(path, True, **_LEVELS) for path in _PATHS), *LOOSE)
    passed_over: Sequence[Layout] = (Layout("rank_R/NET/GRAPH/constants|init", True, **_LEVELS),)
    statistics_files = (statistic.FILE,)

    def reader(self, folder: str, place: Place, catalog: Catalog) -> Reader:
        return (reader.IterationReader if place.timed else reader.LooseReader)(folder, place, catalog)

    def graphs(self, root: str, calls: Calls) -> ByRank:
        programs = Programs()
        return lambda rank: KernelGraph(calls, os.path.join(root, f"rank_{rank}", "graphs"), programs)

    def recognises(self, name: str) -> bool:
        return reader.recognises(name)

    def read_file(self, folder: str, name: str, catalog: Catalog) -> Records | None:
        path = os.path.join(folder, name)
        if overflow.parse_name(name):
            raise ConfigError(
                f"{printable(path)} is an overflow record and holds no tensor; `dumpwatch check` reads it"
            )
        if self.recognises(name) or name in grammar.read_mapping(folder):
            return reader.LooseReader(folder, Place(), catalog).read([name], final=True)
        return statistic.StatisticReader(path, 0, catalog).read(final=True) if name.lower().endswith(".csv") else None

    def glance(self, folder: str, place: Place, names: list[str]) -> tuple[int, int] | None:
        return statistic.glance(folder) if place.timed and names == [statistic.FILE] else None

    def announced(self, root: str, rank: int) -> Iterable[Parts]:
        return order.announced(root, rank)

    def blind_spot(self, root: str, empty: bool) -> str | None:
        return coverage.blind_spot(root, empty)

    def creation_order(self, file: str) -> int:
        """By operator number, inputs first, and parameters last."""
        name = os.path.basename(file)
        number = re.search(r"-op(\d{1,9})\.", name)
        return 2 * (int(number[1]) if number else 10**9) + (".output." in name)

    def ends_step(self, tensor: Tensor) -> bool:
        return tensor.op_type == "Parameter"

    def own_files(self, folder: str, files: set[str], records: Records, catalog: Catalog) -> set[str]:
        own = {statistic.FILE, *records.files_within(folder)}
        if grammar.MAPPING in files and any(
            name.partition(".")[0].isdecimal() for name in grammar.read_mapping(folder)
        ):
            own.add(grammar.MAPPING)
        tensors = (catalog.tensors[number] for number in set(records.rows["tensor"].tolist()))
        return own | {f"{tensor.op_type}.{tensor.node}.json" for tensor in tensors}  # each kernel's arguments

    def graph_files(self, root: str, rank: int, folder: str) -> list[str]:
        places = [(os.path.join(root, f"rank_{rank}", below), pattern) for below, pattern in _DESCRIPTIONS]
        return [os.path.join(at, name) for at, pattern in places for name in fnmatch.filter(files.listing(at), pattern)]

    def execution_order(self, root: str, rank: int, graph: int, ran: list[Operator]) -> list[Operator]:
        return order.planned(root, rank, graph, ran)
