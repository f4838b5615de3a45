"""What a snapshot holds of the runs. It is read from the state, apart from a few files of each dump."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import BinaryIO, TypeVar

from msgspec import Struct
from msgspec.structs import asdict

from dumpwatch.errors import printable
from dumpwatch.model import Hit, Incident, Layout, Observation, Tensor
from dumpwatch.rdr import JsonRecorder, RecorderManager, StreamExecOrderRecorder
from dumpwatch.runs import RunReader, RunView, StepHeader
from dumpwatch.snapshots import copies, order
from dumpwatch.snapshots.copies import Copy, DumpFile
from dumpwatch.snapshots.read_timeout import HungError, ReadTimeout
from dumpwatch.snapshots.rows import RECORD, StatisticsRecorder

T = TypeVar("T")

MAX_TOLD = 16
"""Incidents of one run whose tensors and lead-up are kept, beside those that the snapshot is written for."""
MAX_HITS = 20_000
MAX_ORIGIN_HITS = 1_000
MAX_STEPS_FOR_ORDER = 16


class Budget(Struct):
    """The bytes that are left for each kind of content."""

    tensors: int
    statistics: int
    graphs: int


class Names(Struct, frozen=True):
    """What the `tensor` and `layout` columns of the statistics refer to."""

    tensors: list[Tensor]
    layouts: list[Layout]


class SavedTensor(Struct, frozen=True, kw_only=True):
    """One of an origin's tensors."""

    incident: int
    value: Observation
    record: str | None = None
    """The name of its `TENSOR` record."""
    path: str | None = None
    """Where it was, relative to the run's folder."""
    left_out: str | None = None


class _NamesRecorder(JsonRecorder):
    """Read when it is exported, after the statistics, so that it names every row."""

    def __init__(self, reader: RunReader, rank: int) -> None:
        super().__init__("STATISTICS", "names", None, run=reader.name, rank=rank)
        self._catalog = reader.catalog

    def export(self, file: BinaryIO) -> None:
        self.value = Names(self._catalog.tensors.values[:], self._catalog.layouts.values[:])
        super().export(file)


def home(view: RunView) -> int:
    """Every record belongs to a rank, so those of a whole run go to its lowest."""
    return min((each.rank for each in view.status.ranks), default=0)


class Content:
    """Fills a manager with the recorders of one snapshot."""

    def __init__(self, manager: RecorderManager, budget: Budget, iterations: int, timeout: ReadTimeout) -> None:
        self.left_out: Counter[str] = Counter()
        self._manager = manager
        self._budget = budget
        self._iterations = iterations
        self._timeout = timeout

    def add_state(self, view: RunView) -> None:
        """What is at hand even when the database or the dump is not."""
        status, add = view.status, partial(self._add_json, view)
        add("INCIDENTS", "incidents", status.incidents)
        add("RUN", "status", {name: value for name, value in asdict(status).items() if name != "incidents"})
        add("RUN", "disk", view.disk)
        if view.pipeline:
            add("PIPELINE", "throughput", {"status": view.pipeline, "rings": view.rings()})
        self.left_out["names of unreadable files"] += status.unreadable_now - len(status.unreadable)

    def add_evidence(self, view: RunView, reader: RunReader, causes: Sequence[int]) -> None:
        """`causes` are the ids of the incidents that the snapshot is written for. They come first in each budget."""
        paging = [each for each in view.status.incidents if each.is_alert or each.id in causes]
        paging.sort(key=lambda each: (each.id not in causes, each.severity != "critical", each.state != "open"))
        told = paging[: MAX_TOLD + sum(each.id in causes for each in paging)]
        self.left_out["incidents without their tensors"] += len(paging) - len(told)
        steps: dict[int, list[StepHeader]] = {each.rank: [] for each in told}
        for rank, head in reader.steps():
            steps.setdefault(rank, []).append(head)
        origins = [(each, copies.origin_step(each, steps[each.rank])) for each in told]
        self._add_hits(view, reader, told)
        self._add_statistics(view, reader, steps, origins)
        saved = [each for incident, head in origins for each in self._add_tensors(view, reader, incident, head)]
        self._add_json(view, "INCIDENTS", "tensors", saved)
        for rank, heads in steps.items():
            origin = [head for incident, head in origins if head and incident.rank == rank][:1]
            # The newest step may be half written.
            latest = sorted(heads[: -MAX_STEPS_FOR_ORDER - 1 : -1], key=lambda head: not head.settled)
            if heads:
                self._add_orders(view, reader, rank, [*(head for head in origin if head.settled), *latest])
                self._add_graphs(view, rank, (origin or latest)[0])

    def _add_json(self, view: RunView, module: str, name: str, value: object) -> None:
        self._manager.record(JsonRecorder(module, name, value, run=view.status.name, rank=home(view)))

    def _from_dump(self, source: str, what: str, work: Callable[[], T]) -> T | None:
        try:
            return self._timeout.call(source, work)
        except HungError:
            self.left_out[f"{what}, as the run's folder did not answer"] += 1
            return None

    def _add_hits(self, view: RunView, reader: RunReader, told: Sequence[Incident]) -> None:
        hits: dict[int, Hit] = {hit.id: hit for hit in reader.hits(limit=MAX_HITS)}
        if len(hits) == MAX_HITS:
            for each in told:
                hits |= {
                    hit.id: hit for hit in reader.hits(rank=each.rank, iteration=each.iteration, limit=MAX_ORIGIN_HITS)
                }
        listed = reader.after_first_hits(hits[number] for number in sorted(hits))
        self._add_json(view, "WATCHPOINTS", "hits", listed)
        self.left_out["hits"] += max(sum(each.hits for each in view.status.watchpoints) - len(listed), 0)

    def _add_statistics(
        self,
        view: RunView,
        reader: RunReader,
        steps: dict[int, list[StepHeader]],
        origins: list[tuple[Incident, StepHeader | None]],
    ) -> None:
        """First what led to each incident on its rank, then the latest steps of all ranks, the newest first."""
        wanted: list[tuple[int, StepHeader]] = []
        for incident, origin in origins:
            heads = steps[incident.rank]
            end = heads.index(origin) + 1 if origin else 0
            wanted += [(incident.rank, head) for head in reversed(heads[max(end - self._iterations, 0) : end])]
        depth = min(self._iterations, max(map(len, steps.values()), default=0))
        wanted += [(rank, heads[-n]) for n in range(1, depth + 1) for rank, heads in steps.items() if n <= len(heads)]
        kept = set()
        for head in {head.id: head for _, head in wanted}.values():
            if (size := head.rows * RECORD.itemsize) <= self._budget.statistics:
                self._budget.statistics -= size
                kept.add(head.id)
            else:
                self.left_out["steps of statistics, over the budget"] += 1
        for rank, heads in steps.items():
            if chosen := [head for head in heads if head.id in kept]:
                self._manager.record(StatisticsRecorder(reader, rank, chosen))
        self._manager.record(_NamesRecorder(reader, home(view)))

    def _add_tensors(
        self, view: RunView, reader: RunReader, incident: Incident, head: StepHeader | None
    ) -> list[SavedTensor]:
        values = copies.origin_tensors(incident, head, reader)
        # A restarted job writes over files that have no timestamp.
        folders = [
            key
            for key in (head.folders if head else ())
            if head and (cursor := reader.cursor(key)) and cursor.born <= head.born
        ]
        absent, files = "gone from the run", {}
        try:
            if values:
                files = self._timeout.call(view.root, partial(copies.tensor_files, view.root, folders, values))
        except HungError:
            absent = "as the run's folder did not answer"
        saved, records = [], dict[DumpFile, str]()
        for number, value in enumerate(values):
            source, why = files.get(number), None
            if source is None:
                why = "of which the run holds only statistics" if number in files else absent
            elif source not in records and source.size > self._budget.tensors:
                why = "over the budget"
            elif source not in records:  # one Ascend file holds all of an operator's tensors
                self._budget.tensors -= source.size
                tensor = value.tensor
                name = records[source] = f"{incident.id}.{number}.{tensor.node[-36:]}.{tensor.io}.{tensor.slot}"
                self._manager.record(Copy("TENSOR", name, source, view.root, self._timeout, reader.name, incident.rank))
            self.left_out[f"tensors, {why}"] += bool(why)
            path = printable(os.path.relpath(source.path, view.root)) if source else None
            record = records.get(source) if source else None
            saved.append(SavedTensor(incident=incident.id, value=value, record=record, path=path, left_out=why))
        return saved

    def _add_orders(self, view: RunView, reader: RunReader, rank: int, heads: Sequence[StepHeader]) -> None:
        """Each graph's order comes from the first of `heads` that ran it."""
        shapes: dict[tuple[int, int], StepHeader] = {}
        for head in heads:
            shapes.setdefault((head.graph, len(head.folders)), head)
        steps = [reader.rows(head.id) for head in shapes.values()]

        def work(use_dump: bool) -> order.Orders:
            graph = reader.graph(rank) if use_dump else None
            orders: order.Orders = {}
            for rows in steps:
                orders = order.observed(rows, reader.catalog, graph) | orders
            return order.planned(view.root, rank, orders) if use_dump else orders

        # A huge graph may merely be slow to parse, which must not cost the snapshot its tensors.
        orders = self._from_dump(f"the graphs of {view.root}", "ranks without the graph's names", partial(work, True))
        for number, nodes in order.by_graph(work(False) if orders is None else orders).items():
            name = f"assign_stream.{number}"
            self._manager.record(StreamExecOrderRecorder("SESSION", name, nodes, run=reader.name, rank=rank))

    def _add_graphs(self, view: RunView, rank: int, head: StepHeader) -> None:
        work = partial(copies.graph_files, view.root, rank, head.folders[0])
        for source in self._from_dump(view.root, "ranks without graph files", work) or ():
            if source.size > self._budget.graphs:
                self.left_out["graph files, over the budget"] += 1
                continue
            self._budget.graphs -= source.size
            stem, _, suffix = os.path.basename(source.path).rpartition(".")
            module = "GRAPH_PROTO" if suffix == "pb" else "GRAPH"  # it has the same stem as the text
            self._manager.record(Copy(module, stem, source, view.root, self._timeout, view.status.name, rank))
