"""Logs may lie in folders of any name and depth, so one stream at the run's root finds them all."""

from collections.abc import Sequence

from dumpwatch.graph.calls import Calls
from dumpwatch.graph.graphs import ByRank
from dumpwatch.sources.logs import trainer_state
from dumpwatch.sources.logs.search import is_log
from dumpwatch.sources.logs.stream import LogStream
from dumpwatch.sources.logs.tensors import LogGraph
from dumpwatch.sources.paths import ROOT, Layout
from dumpwatch.sources.records import Records
from dumpwatch.sources.source import Place, Source, Stream, drain
from dumpwatch.table import Catalog


class Logs(Source):
    name = "logs"
    expected = "TensorBoard event files, MindSpore summaries or a trainer_state.json at any depth"
    layouts: Sequence[Layout] = (ROOT,)
    skimmable = True

    def stream(self, folder: str, place: Place, catalog: Catalog) -> Stream:
        return LogStream(folder, catalog)

    def graphs(self, root: str, calls: Calls) -> ByRank:
        graph = LogGraph(calls, self.name)
        return lambda _: graph

    def checkpoints(self, root: str) -> dict[str, int]:
        return trainer_state.checkpoints(root)

    def read_file(self, folder: str, name: str, catalog: Catalog) -> Records | None:
        stream = LogStream(folder, catalog)
        return drain(stream, stream.claim([name])) if is_log(name) else None
