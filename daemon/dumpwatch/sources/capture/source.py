"""A capture: a folder for each launch and rank, in which each part holds many steps."""

import os

from dumpwatch.capture import format
from dumpwatch.graph.model_graph import Capabilities
from dumpwatch.model import Observation
from dumpwatch.sources.capture.stream import KEPT, CaptureStream
from dumpwatch.sources.paths import Layout
from dumpwatch.sources.records import Records
from dumpwatch.sources.source import Kept, Place, Source
from dumpwatch.table import Catalog


class Capture(Source):
    name = "capture"
    expected = f"a capture's launch_N_JOB/rank_R/from_I/{format.FILE}"
    layouts = (Layout("(?P<worker>launch_[0-9]{1,9}_[0-9a-f]{8})/rankR/from_(?P<iteration>[0-9]{1,18})"),)
    statistics_files = (format.FILE,)
    shows = Capabilities(
        has_edges=True,
        backward_omits_saved=True,
        traces_some_steps=True,
        how_to_see_more="Run it again with this step in `--trace`, which records every operator as it runs.",
    )

    def stream(self, folder: str, place: Place, catalog: Catalog) -> CaptureStream:
        return CaptureStream(folder, catalog)

    def kept(self, folder: str, seen: Observation) -> Kept:
        stem = os.path.join(folder, format.kept_stem(seen.iteration, seen.sequence))
        return Kept(*(path if os.path.isfile(path) else "" for path in (stem + format.ELEMENTS, stem + format.SAMPLES)))

    def own_files(self, folder: str, files: set[str], records: Records, catalog: Catalog) -> set[str]:
        return {name for name in files if name == format.FILE or KEPT.fullmatch(name)}
