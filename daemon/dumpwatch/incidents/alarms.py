"""Episodes from what others have already found: the user's watchpoints, and the device's overflow records."""

from collections.abc import Mapping

import numpy as np
from msgspec.structs import replace

from dumpwatch import table
from dumpwatch.graph import Graph
from dumpwatch.graph.roles import BACKWARD, UPDATE
from dumpwatch.incidents.episodes import FORGET_STEPS, Episode, Memory, Origin
from dumpwatch.incidents.explain import MAX_EVIDENCE
from dumpwatch.incidents.ignore import Ignores
from dumpwatch.model import Incident, Kind, Severity
from dumpwatch.table import NON_FINITE, OVERFLOW_RECORD, Step


def watchpoint_hits(
    memory: Memory, step: Step, graph: Graph, severities: Mapping[str, Severity], ignores: Ignores
) -> None:
    for name, found in step.hits.items():
        if name not in severities:
            continue
        hit = found.first
        ignored = bool(ignores.match("watchpoint", step.rank, hit.graph, hit.node, hit.op_type))
        if _continues(memory, step, found.count, name, ignores, ignored):
            continue
        calls, rows = graph.calls, step.rows
        own = np.flatnonzero(calls.call[rows["tensor"]] == calls.named(hit.graph, hit.node)).tolist()
        places = [
            at for at in own if (t := calls.catalog.tensors[rows["tensor"][at]]).slot == hit.slot and t.io == hit.io
        ]
        if not places:
            continue
        where = hit.node if hit.op_type == "Parameter" else f"{hit.io} {hit.slot} of {hit.op_type}"
        summary = f"Watchpoint {name} hit {where}: {hit.crossing}."
        incident = _incident("watchpoint", severities[name], summary, step, graph, places[0], own)
        _open(memory, replace(incident, watchpoint=name, hits=found.count), places[0], int(rows["tensor"][places[0]]))


def overflow_records(memory: Memory, step: Step, graph: Graph, ignores: Ignores) -> Origin | None:
    """Opens an `operator_overflow`, or returns the origin of an overflow that is a loss scaler's to deal with."""
    rows = step.rows
    is_record = rows["flags"] & OVERFLOW_RECORD != 0
    records = np.flatnonzero(is_record).tolist()
    found: dict[bool, tuple[int, list[int]]] = {}
    for record in records[:1000] if ignores else records[:1]:
        same = (rows["task"] == rows["task"][record]) & (rows["stream"] == rows["stream"][record]) & ~is_record
        own = np.flatnonzero(same & (rows["task"] >= 0))
        if len(own):  # graphs can share task numbers, so take the operator that ran nearest in time
            call = graph.calls.call[rows["tensor"][own]]
            own = own[call == call[np.abs(rows["sequence"][own] - rows["sequence"][record]).argmin()]]
        outputs = own[graph.calls.output[rows["tensor"][own]]]
        place = int(outputs[0] if len(outputs) else own[0] if len(own) else record)
        tensor = graph.calls.catalog.tensors[rows["tensor"][place]]
        ignored = bool(ignores.match("operator_overflow", step.rank, tensor.graph, tensor.node, tensor.op_type))
        found.setdefault(ignored, (place, own.tolist()))
    for ignored, (place, own_rows) in found.items():
        tensor_id = int(rows["tensor"][place])
        marks = graph.marks(rows)
        scaled = bool(marks[place] & BACKWARD) and graph.is_scaled() and not (marks & UPDATE).any()
        if not scaled and _continues(memory, step, len(records), None, ignores, ignored):
            continue
        what = graph.calls.catalog.tensors[tensor_id].op_type
        if not own_rows:
            what = (
                f"the operator with task {rows['task'][place]} on stream {rows['stream'][place]}, which was not dumped"
            )
        began = f"The device reported an overflow in {what}"
        incident = _incident("operator_overflow", "warning", f"{began}.", step, graph, place, own_rows)
        if own_rows and not (rows["flags"][own_rows] & NON_FINITE).any():
            reason = "Its tensors are finite because the device saturates: it stores the largest value instead."
            incident = replace(incident, reason=reason)
        if scaled:
            return Origin(incident=incident, began=began, tensor=tensor_id, position=place)
        _open(memory, replace(incident, hits=len(records)), place, -1)
    return None


def _continues(memory: Memory, step: Step, hits: int, watchpoint: str | None, ignores: Ignores, ignored: bool) -> bool:
    same = [
        at
        for at in memory.find("other")
        if memory.episodes[at].incident.watchpoint == watchpoint
        if bool(ignores.covers(memory.episodes[at].incident)) == ignored
    ]
    # A value near its limit crosses it now and then, which is one case however often it happens.
    at = memory.relapse(same, FORGET_STEPS)
    if at is not None:
        memory.put(at, memory.episodes[at].continued(memory.steps, step.iteration, hits))
    return at is not None


def _open(memory: Memory, incident: Incident, position: int, witness: int) -> None:
    origin = Origin(incident=replace(incident, evidence=()), position=position, tensor=witness)
    steps = memory.steps
    memory.put(
        None,
        Episode(family="other", incident=incident, origin=origin, witness=witness, first_step=steps, last_step=steps),
    )


def _incident(
    kind: Kind, severity: Severity, summary: str, step: Step, graph: Graph, place: int, call: list[int]
) -> Incident:
    catalog, tensor_id = graph.calls.catalog, int(step.rows["tensor"][place])
    tensor = catalog.tensors[tensor_id]
    frame = graph.frame(tensor_id, step.folders[-1] if step.folders else "")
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
        source=frame.place if frame else None,
        summary=summary,
        evidence=tuple(table.observe(catalog, step, row) for row in call[:MAX_EVIDENCE]),
    )
