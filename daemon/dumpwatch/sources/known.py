"""The table of sources. This is the only module outside a source's own package that names one."""

from dumpwatch.graph import Graphs
from dumpwatch.graph.graphs import FindFiles, no_files
from dumpwatch.sources.capture.source import Capture
from dumpwatch.sources.logs.source import Logs
from dumpwatch.sources.mindspore.source import MindSpore
from dumpwatch.sources.msprobe.source import Msprobe
from dumpwatch.sources.plain.source import Plain
from dumpwatch.sources.source import Source
from dumpwatch.table import Catalog

SOURCES: tuple[Source, ...] = (Capture(), Msprobe(), MindSpore(), Plain(), Logs())
"""In this order they choose their files in a folder, the streams first. Where a run has several, the first leads."""


def graphs(root: str, catalog: Catalog, files_of: FindFiles = no_files) -> Graphs:
    return Graphs(root, catalog, {source.name: source.graphs for source in SOURCES}, files_of)


def named(name: str) -> Source:
    return next(source for source in SOURCES if source.name == name)


def recognises(name: str) -> bool:
    """Whether a file is some source's by its name alone."""
    return any(source.recognises(name) for source in SOURCES)


def expected() -> str:
    *others, last = (source.expected for source in SOURCES)
    return f"{', '.join(others)}, or {last}"
