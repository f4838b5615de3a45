"""Reads a snapshot back, as far as it can be read. It may have been copied in part, or come from MindSpore."""

import contextlib
import os
import re
from pathlib import Path
from typing import TypeVar

from msgspec import Struct, field
from msgspec.structs import replace

from dumpwatch import files
from dumpwatch.errors import UnreadableError, printable
from dumpwatch.files import open_regular
from dumpwatch.model import Hit, Incident, RunStatus
from dumpwatch.pipeline import PipelineStatus, RankPipeline
from dumpwatch.rdr.folder import MANIFEST, Manifest, SnapshotError, safe
from dumpwatch.runs.history import Series
from dumpwatch.snapshots import archive, rows
from dumpwatch.snapshots.archive import Record, Stored
from dumpwatch.snapshots.content import Names, SavedTensor
from dumpwatch.table import Catalog

T = TypeVar("T")

MAX_TEXT_BYTES = 64 << 20
CRASH_LINES = 40


class RunStory(Struct, frozen=True, kw_only=True):
    status: RunStatus
    hits: list[Hit]
    saved: list[SavedTensor] = field(name="exhibits")
    """Here `record` is the file's path in the snapshot."""
    lead_up: dict[int, list[Series]]
    """By incident."""
    pipelines: tuple[RankPipeline, ...]


class Order(Struct, frozen=True):
    path: str
    nodes: list[str]


class Story(Struct, kw_only=True):
    path: str
    manifest: Manifest | None
    """None for MindSpore's own folders."""
    records: list[Record]
    runs: list[RunStory] = []
    orders: list[Order] = []
    """MindSpore's own execution orders."""
    crash: list[str] = []
    damage: list[str] = []


class _Throughput(Struct):
    status: PipelineStatus


class _Node(Struct):
    node_name: str


def find(path: Path) -> tuple[Story, list[Stored]]:
    """The story at `path`, and the earlier snapshots if that is a folder of them. Raises SnapshotError."""
    try:
        path = path.parent if path.name == MANIFEST and path.is_file() else path
        names = os.listdir(path)
    except OSError as error:
        raise SnapshotError(f"{path}: {error.strerror}; name the folder of a snapshot") from error
    if MANIFEST in names:
        return _Reader(archive.open_snapshot(path)).read(), []
    if snapshots := archive.listing(path) or archive.listing(path / "snapshots"):
        return _Reader(snapshots[-1]).read(), snapshots[:-1]
    for above in path.absolute().parents[:3]:  # the folder of one run or rank
        if os.path.isfile(above / MANIFEST):
            with contextlib.suppress(SnapshotError):
                return _Reader(archive.open_snapshot(above)).read(), []
    if story := _of_mindspore(path):
        return story, []
    raise SnapshotError(f"{path} holds no {MANIFEST}, no snapshot, and no records of MindSpore's (rank_R/rdr/)")


def _of_mindspore(path: Path) -> Story | None:
    records, files = [], {}
    for file in sorted([*path.glob("rank_*/rdr/*"), *path.glob("rdr/*"), *path.glob("*")]):
        rank = file.absolute().parent.parent.name
        placed = f"{rank if re.fullmatch('rank_[0-9]+', rank) else 'rank_0'}/rdr/{printable(file.name)}"
        if record := archive.parse(placed):
            records.append(record)
            files[record] = file
    orders = []
    for record, file in files.items():
        with contextlib.suppress(OSError, UnreadableError, SnapshotError):
            if record.name.startswith("graph_exec_order"):
                orders.append(Order(record.path, re.findall(r"(?m)^\d+:\s+(.*\S)", _text(file))))
            elif record.name.startswith("assign_stream"):
                orders.append(Order(record.path, [node.node_name for node in archive.load(file, list[_Node])]))
    return Story(path=printable(str(path)), manifest=None, records=records, orders=orders) if records else None


def _text(path: Path) -> str:
    with open_regular(str(path)) as file:
        return files.text(file.read(MAX_TEXT_BYTES), "backslashreplace")


class _Reader:
    def __init__(self, stored: Stored) -> None:
        self._root = stored.path
        records = [record for path in stored.manifest.files if (record := archive.parse(path))]
        self._story = Story(path=printable(str(stored.path)), manifest=stored.manifest, records=records)
        self._story.damage = [
            f"{each.path} is missing" for each in records if not os.path.isfile(self._root / each.path)
        ]
        self._present = [each for each in records if os.path.isfile(self._root / each.path)]

    def read(self) -> Story:
        story = self._story
        for record in self._present:
            if (record.module, record.name) == ("DAEMON", "crash"):
                with contextlib.suppress(OSError, UnreadableError):
                    story.crash = _text(self._root / record.path).splitlines()[-CRASH_LINES:]
        for run in dict.fromkeys(each.run for each in story.records if each.module == "INCIDENTS"):
            story.runs.append(self._run(run))
        return story

    def _record(self, run: str, module: str, name: str, rank: int | None = None) -> Record | None:
        own = (each for each in self._present if (each.run, each.module, each.name) == (run, module, name))
        return next((each for each in own if rank in (None, each.rank)), None)

    def _load(self, run: str, module: str, name: str, kind: type[T]) -> T | None:
        try:
            record = self._record(run, module, name)
            return archive.load(self._root / record.path, kind) if record else None
        except SnapshotError as error:
            self._story.damage.append(printable(str(error)))
            return None

    def _run(self, run: str) -> RunStory:
        incidents = tuple(self._load(run, "INCIDENTS", "incidents", list[Incident]) or ())
        status = self._load(run, "RUN", "status", RunStatus) or RunStatus(name=run, path="an unknown folder")
        saved = [self._locate(run, each) for each in self._load(run, "INCIDENTS", "tensors", list[SavedTensor]) or ()]
        names = self._load(run, "STATISTICS", "names", Names)
        catalog = Catalog(names.tensors, names.layouts) if names else Catalog()
        throughput = self._load(run, "PIPELINE", "throughput", _Throughput)
        kept = {each.incident for each in saved}
        return RunStory(
            status=replace(status, incidents=incidents),
            hits=self._load(run, "WATCHPOINTS", "hits", list[Hit]) or [],
            saved=saved,
            lead_up={each.id: self._lead_up(run, catalog, each) for each in incidents if each.id in kept},
            pipelines=throughput.status.ranks if throughput else (),
        )

    def _locate(self, run: str, exhibit: SavedTensor) -> SavedTensor:
        if exhibit.record is None:
            return exhibit
        record = self._record(run, "TENSOR", safe(exhibit.record))
        return replace(exhibit, record=record and record.path, left_out=None if record else "the copy is missing")

    def _lead_up(self, run: str, catalog: Catalog, incident: Incident) -> list[Series]:
        record = self._record(run, "STATISTICS", "rows", incident.rank)
        try:
            return rows.lead_up(self._root / record.path, catalog, incident) if record else []
        except (OSError, ValueError, IndexError, UnreadableError) as error:
            self._story.damage.append(f"cannot read {record and record.path}: {error}")
            return []
