"""Puts a traced value into words."""

from itertools import groupby

import numpy as np
from msgspec.structs import replace

from dumpwatch import table
from dumpwatch.errors import plain
from dumpwatch.graph import msprobe
from dumpwatch.graph.roles import APPLIED, BACKWARD, HOLDS_BATCH, HOLDS_WEIGHT, IS_LOSS, IS_PARAMETER, WRITTEN
from dumpwatch.incidents import reasons
from dumpwatch.incidents.episodes import Origin
from dumpwatch.incidents.fates import Fate
from dumpwatch.incidents.tracing import Root, Trace
from dumpwatch.model import Cause, Incident, Severity, Statistics
from dumpwatch.table import NON_FINITE, Step

MAX_PATH = 16
MAX_EVIDENCE = 12

_CAUSES: dict[str, Cause] = {"batch": "batch", "weights": "weights", "unknown": "unknown", "received": "unknown"}
_ENDINGS: dict[Fate, str] = {
    "unknown": "the dump cannot show what became of it",
    "absorbed": "it was absorbed before it reached the loss or the weights",
    "mask": "it is a mask, and harmless",
    "buffer": "that is harmless, since nothing computes with it",
    "overflow": "the update was skipped, as a loss scaler does",
    "pending": "the rest of the step will show whether it does harm",
}


def harmed(marks: int) -> str:
    """In words, given the marks of the harmed rows."""
    parts = [
        name
        for mark, name in ((IS_LOSS, "the loss"), (APPLIED, "the applied gradients"), (HOLDS_WEIGHT, "the weights"))
        if marks & mark and not (mark == APPLIED and marks & HOLDS_WEIGHT)
    ]
    return " and ".join(parts)


def tell(origin: Origin, fate: Fate, severity: Severity, harm: int = 0) -> Incident:
    """The origin's incident with its summary, which ends in what became of the value."""
    if fate != "harm":
        ending = f"; {_ENDINGS[fate]}"
    elif origin.incident.cause == "weights":
        ending = ", and the loss is not finite" if harm & IS_LOSS else ""
    else:
        ending = f", and it reached {harmed(harm)}"
    return replace(origin.incident, severity=severity, summary=f"{origin.began}{ending}.{origin.caveat}")


def explain(trace: Trace, root: Root, step: Step, end: int | None, previous: int | None) -> Origin:
    """`end` is the row that the value harmed. `previous` is the iteration that was dumped before this one."""
    catalog, graph = trace.graph.calls.catalog, trace.graph
    tensor, tensor_id = trace.tensor(root.named), int(trace.ids[root.named])
    call = trace.call(root.named)
    backward = bool(trace.marks[root.named] & BACKWARD)
    fed = _inputs(trace, call)
    saved = trace.rows_named(msprobe.forward_name(tensor.node)) if graph.recorded and backward else []
    saved = [row for row in saved if row not in call and not trace.output[row]]
    shown = sorted(dict.fromkeys([root.row, *saved, *fed, *call]), key=lambda row: row != root.row)[:MAX_EVIDENCE]
    seen = {row: table.observe(catalog, step, row) for row in sorted(shown)}
    values = seen[root.row].statistics
    inputs = [seen[row].statistics for row in saved or fed if row in seen and "float" in seen[row].statistics.dtype]

    what = _what(values)
    reason = reasons.likely(seen[root.row], tensor.op_type, backward, inputs) if root.source == "computed" else None
    if root.mask and not end:
        reason = None
    began, note = _beginning(trace, root, what, inputs)
    story = [f"In iteration {step.iteration}, {_described(trace, root.row, values)}."]
    folder = step.folders[-1] if step.folders else ""
    frame = graph.frame(tensor_id, folder)
    if frame:
        module = graph.enclosing(tensor_id, folder)
        where = f"{frame.path}:{frame.line}" + (f", inside {module}" if module else "")
        whose = "Its forward call is" if backward else "It is called"
        story.append(plain(f"{whose} at {where}: {frame.code[:200]}"))
    if saved:
        story.append(f"The forward call, {trace.tensor(saved[0]).node}, shows what this backward call worked with.")
    if end is not None and end != root.row:
        story.append(f"It reached {harmed(int(trace.marks[end]))} at {trace.tensor(end).node}.")

    caveat = ""
    first = 0 if previous is None else previous + 1
    if root.source == "unknown" or (root.source == "computed" and not root.inputs_shown):
        caveat = " The origin may lie earlier, in an operator that was not dumped."
    elif root.source == "weights" and first < step.iteration:
        caveat = " The origin may lie earlier, in an iteration that was not dumped."
    elif step.missing:
        story.append(f"{step.missing} of this step's files could not be read, so the origin may lie earlier.")
    if first < step.iteration:
        gap = (
            f"Iteration {first} was"
            if first + 1 == step.iteration
            else f"Iterations {first} to {step.iteration - 1} were"
        )
        story.append(f"{gap} not dumped, so the origin may lie earlier.")
    last = end if end is not None else (root.absorbers or root.rows)[-1]
    path = [node for node, _ in groupby([tensor.node, *(trace.tensor(row).node for row in trace.path(last)[1:])])]
    incident = Incident(
        kind="non_finite",
        severity="info",
        rank=step.rank,
        ranks=(step.rank,),
        graph=tensor.graph,
        execution=step.execution,
        iteration=step.iteration,
        last_iteration=step.iteration,
        sequence=int(step.rows["sequence"][root.named]),
        node=tensor.node,
        op_type=tensor.op_type,
        cause=_CAUSES.get(root.source, "computed"),
        source=frame.place if frame else None,
        summary="",
        reason=reason or note,
        story=tuple(story),
        path=tuple(path if len(path) <= MAX_PATH else [*path[: MAX_PATH // 2], *path[-MAX_PATH // 2 :]]),
        evidence=tuple(seen.values()),
    )
    return Origin(
        incident=incident,
        began=began,
        caveat=caveat,
        tensor=tensor_id,
        position=root.row,
        certain=root.source not in ("unknown", "received"),
        hopeless=values.dtype != "float16" and reasons.of_domain(tensor.op_type, backward, inputs) is not None,
    )


def _inputs(trace: Trace, call: list[int]) -> list[int]:
    """The call's inputs, or where they are not dumped, the outputs that the graph says they were."""
    own = [row for row in call if not trace.output[row] and not trace.marks[row] & WRITTEN]
    if own:
        return own
    places = [np.flatnonzero(trace.ids == feeder) for feeder in trace.graph.feeders(int(trace.ids[call[0]])) or ()]
    rows = [int(found[max(found.searchsorted(call[0]) - 1, 0)]) for found in places if len(found)]
    return [row for row in rows if trace.output[row] and not trace.marks[row] & HOLDS_WEIGHT]


def _what(values: Statistics) -> str:
    kinds = values.non_finite
    if "nan" in kinds:
        return "NaN"
    return "minus infinity" if kinds == ("-inf",) else "infinity"


def _described(trace: Trace, row: int, values: Statistics) -> str:
    tensor = trace.tensor(row)
    place = (
        tensor.node
        if trace.marks[row] & IS_PARAMETER
        else f"{tensor.label or f'{tensor.io} {tensor.slot}'} of {tensor.node}"
    )
    counts = ((values.nan, "NaN"), (values.pos_inf, "+inf"), (values.neg_inf, "-inf"))
    counted = " and ".join(f"{count:,} {name}" for count, name in counts if count)
    held = f"{counted} among {values.count:,} values" if counted and values.count else _what(values)
    return f"{place} ({values.dtype}, shape {list(values.shape)}) holds {held}"


def _beginning(trace: Trace, root: Root, what: str, inputs: list[Statistics]) -> tuple[str, str | None]:
    """The first half of the summary, and a reason that follows from the source alone."""
    tensor = trace.tensor(root.named)
    operator = tensor.op_type
    if trace.graph.recorded and msprobe.is_module(tensor.node):
        operator = tensor.node.partition(".")[2].rpartition(f"{operator}.")[0] + operator
    if trace.graph.recorded and ".backward" in tensor.node:
        operator = f"the backward pass of {operator}"
    capital = "T" + operator[1:] if operator.startswith("the ") else operator
    stored = bool(trace.marks[root.named] & IS_PARAMETER)
    if root.mask and not stored and not trace.output[root.row]:
        return f"{capital} was given minus infinity", None
    match root.source:
        case "batch":
            name = _stored_name(trace, root, HOLDS_BATCH)
            taken = "" if stored else f" before {operator}"
            return f"The batch{name} already held {what}{taken}", "Look at the data and how it is loaded."
        case "weights":
            name = _stored_name(trace, root, HOLDS_WEIGHT)
            used = "" if stored else f" when {operator} used it"
            hint = "An earlier update or a loaded checkpoint ruined it."
            return f"A weight{name} already held {what}{used}", hint
        case "received":
            return f"{capital} gave {what}", "It came from another rank, unless the sum itself overflowed."
        case "constant":
            return f"A constant of the graph that {operator} takes holds {what}", None
        case "buffer":
            return f"Uninitialised memory at {operator} holds {what}", None
        case _ if stored or not operator:
            return f"{tensor.node} holds {what}", None
        case "unknown" if not trace.output[root.named] or not trace.output[root.row]:
            return f"{what[0].upper()}{what[1:]} arrived at {operator}", None
    masked = any(values.non_finite for values in inputs)
    given = (
        " from minus infinity" if masked and what == "NaN" else " from finite inputs" if inputs and not masked else ""
    )
    return f"{capital} produced {what}{given}", None


def _stored_name(trace: Trace, root: Root, mark: int) -> str:
    """` (fc1.weight)`, where a `Parameter` file or a module's record gives the value a name."""
    spoilt = np.flatnonzero((trace.rows["flags"] & NON_FINITE != 0) & (trace.marks & mark != 0))
    fed = set(trace.graph.feeders(int(trace.ids[root.named])) or ())
    for row in sorted(spoilt[:1000].tolist(), key=lambda row: trace.ids[row] not in fed):
        if trace.marks[row] & IS_PARAMETER:
            return f" ({trace.tensor(row).node})"
        if trace.graph.recorded and (name := msprobe.parameter_name(trace.tensor(row))):
            return f" ({name})"
    return ""
