"""Episodes from what others have already found: the user's watchpoints, and the device's overflow records."""

from collections.abc import Mapping

import numpy as np
from msgspec.structs import replace

from dumpwatch import table
from dumpwatch.findings import FORGET_STEPS, Origin
from dumpwatch.graph import Graph
from dumpwatch.incidents.ignore import Ignores
from dumpwatch.incidents.non_finite.explain import MAX_EVIDENCE
from dumpwatch.incidents.rank_memory import RankMemory
from dumpwatch.model import Incident, Severity
from dumpwatch.roles import BACKWARD, UPDATE
from dumpwatch.table import NON_FINITE, OVERFLOW_RECORD, Step


def watchpoint_hits(
    memory: RankMemory, step: Step, graph: Graph, severities: Mapping[str, Severity], ignores: Ignores
) -> None:
    for name, found in step.hits.items():
        if name not in severities:
            continue
        hit = found.first
        ignored = bool(ignores.match("watchpoint", step.rank, hit.graph, hit.node, hit.op_type))
        if _continues(memory, step, found.count, name, ignores, ignored, found.revision):
            continue
        calls, rows = graph.calls, step.rows
        own = np.flatnonzero(calls.call[rows["tensor"]] == calls.named(hit.graph, hit.node)).tolist()
        places = [
            at for at in own if (t := calls.catalog.tensors[rows["tensor"][at]]).slot == hit.slot and t.io == hit.io
        ]
        if not places:
            continue
        tensor = int(rows["tensor"][places[0]])
        where = f"{hit.io} {hit.slot} of {hit.op_type}" if graph.is_operator(tensor) else hit.node
        summary = f"Watchpoint {name} hit {where}: {hit.crossing}."
        incident = _incident("watchpoint", severities[name], summary, step, graph, places[0], own)
        _open(memory, replace(incident, watchpoint=name, hits=found.count), places[0], tensor, found.revision)


def overflow_records(memory: RankMemory, step: Step, graph: Graph, ignores: Ignores) -> Origin | None:
    """Opens an `operator_overflow`, or returns the origin of an overflow that is a loss scaler's to deal with."""
    rows, marks = step.rows, graph.marks(step.rows)
    records = np.flatnonzero(rows["flags"] & OVERFLOW_RECORD).tolist()
    firsts: dict[bool, tuple[int, list[int]]] = {}  # of those that are ignored, and of those that are not
    for record in records[:1000] if ignores else records[:1]:
        place, own = _culprit(step, graph, record)
        tensor = graph.calls.catalog.tensors[rows["tensor"][place]]
        ignored = bool(ignores.match("operator_overflow", step.rank, tensor.graph, tensor.node, tensor.op_type))
        firsts.setdefault(ignored, (place, own))
    for ignored, (place, own) in firsts.items():
        if marks[place] & BACKWARD and graph.is_scaled() and not (marks & UPDATE).any():
            return _overflow(step, graph, place, own)
        if not _continues(memory, step, len(records), None, ignores, ignored):
            _open(memory, replace(_overflow(step, graph, place, own).incident, hits=len(records)), place, -1)
    return None


def _culprit(step: Step, graph: Graph, record: int) -> tuple[int, list[int]]:
    """The row to name for an overflow record, and the rows of the operator with its task and stream."""
    rows = step.rows
    same = (rows["task"] == rows["task"][record]) & (rows["stream"] == rows["stream"][record])
    own = np.flatnonzero(same & (rows["task"] >= 0) & (rows["flags"] & OVERFLOW_RECORD == 0))
    if not len(own):
        return record, []
    # Graphs can share task numbers, so take the operator that ran nearest in time.
    call = graph.calls.call[rows["tensor"][own]]
    own = own[call == call[np.abs(rows["sequence"][own] - rows["sequence"][record]).argmin()]]
    outputs = own[graph.calls.output[rows["tensor"][own]]]
    return int(outputs[0] if len(outputs) else own[0]), own.tolist()


def _overflow(step: Step, graph: Graph, place: int, own: list[int]) -> Origin:
    rows, tensor = step.rows, int(step.rows["tensor"][place])
    what = graph.calls.catalog.tensors[tensor].op_type
    if not own:
        what = f"the operator with task {rows['task'][place]} on stream {rows['stream'][place]}, which was not dumped"
    began = f"The device reported an overflow in {what}"
    incident = _incident("operator_overflow", "warning", f"{began}.", step, graph, place, own)
    if own and not (rows["flags"][own] & (NON_FINITE | table.FINITENESS_UNKNOWN)).any():
        reason = "Its tensors are finite because the device saturates: it stores the largest value instead."
        incident = replace(incident, reason=reason)
    return Origin(incident=incident, began=began, tensor=tensor, position=place)


def _continues(
    memory: RankMemory,
    step: Step,
    hits: int,
    watchpoint: str | None,
    ignores: Ignores,
    ignored: bool,
    revision: int = 0,
) -> bool:
    same = [
        at
        for at in memory.find("other")
        if memory.episodes[at].incident.watchpoint == watchpoint and memory.episodes[at].revision == revision
        if bool(ignores.covers(memory.episodes[at].incident)) == ignored
    ]
    # A value near its limit crosses it now and then, which is one case however often it happens.
    at = memory.relapse(same, FORGET_STEPS)
    if at is not None:
        memory.extend(at, step.iteration, hits)
    return at is not None


def _open(memory: RankMemory, incident: Incident, position: int, witness: int, revision: int = 0) -> None:
    origin = Origin(incident=replace(incident, evidence=()), position=position, tensor=witness)
    memory.put(None, replace(memory.begun(origin, "other", incident, witness), revision=revision))


def _incident(
    kind: str, severity: Severity, summary: str, step: Step, graph: Graph, place: int, call: list[int]
) -> Incident:
    catalog, tensor_id = graph.calls.catalog, int(step.rows["tensor"][place])
    tensor, code = catalog.tensors[tensor_id], graph.code(tensor_id, step.folder)
    return Incident(
        kind=kind,
        severity=severity,
        rank=step.rank,
        ranks=(step.rank,),
        graph=tensor.graph,
        execution=step.execution,
        iteration=step.iteration,
        last_iteration=step.iteration,
        sequence=int(step.rows["sequence"][place]),
        node=tensor.node,
        op_type=tensor.op_type,
        source=code.source,
        user_source=code.user_source,
        summary=summary,
        evidence=tuple(table.observe(catalog, step, row) for row in call[:MAX_EVIDENCE]),
    )
