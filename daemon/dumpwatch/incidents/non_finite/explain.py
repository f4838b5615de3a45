"""Puts a traced value into words."""

from itertools import groupby

import numpy as np
from msgspec.structs import replace

from dumpwatch import table
from dumpwatch.findings import Origin
from dumpwatch.incidents.non_finite import reasons
from dumpwatch.incidents.non_finite.outcomes import Fate
from dumpwatch.incidents.non_finite.reasons import Reason
from dumpwatch.incidents.non_finite.trace import Root, Trace
from dumpwatch.model import Cause, Incident, Severity, Statistics
from dumpwatch.roles import APPLIED, BACKWARD, HOLDS_BATCH, HOLDS_WEIGHT, IS_LOSS, IS_PARAMETER, UNDUMPED, WRITTEN
from dumpwatch.table import NON_FINITE, Step

MAX_PATH = 16
MAX_EVIDENCE = 12

_CAUSES: dict[str, Cause] = {"batch": "batch", "weights": "weights", "unknown": "unknown", "received": "unknown"}
_ADVICE = {
    "batch": "Look at the data and how it is loaded.",
    "weights": "An earlier update or a loaded checkpoint ruined it.",
    "received": "It came from another rank, unless the sum itself overflowed.",
}
_BEGINNINGS = {
    "received": "{subject} delivered {what}",
    "constant": "A constant that {operator} takes holds {what}",
    "buffer": "Uninitialised memory at {operator} holds {what}",
}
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
    caveat = origin.caveat if severity != "info" else ""
    return replace(origin.incident, severity=severity, summary=f"{origin.began}{ending}.{caveat}")


def explain(trace: Trace, root: Root, step: Step, end: int | None, previous: int | None) -> Origin:
    """`end` is the row that the value harmed. `previous` is the iteration that was dumped before this one."""
    graph, tensor, tensor_id = trace.graph, trace.tensor(root.named), int(trace.ids[root.named])
    call = trace.call(root.named)
    backward = bool(trace.marks[root.named] & BACKWARD)
    saved = [row for row in trace.rows_named(trace.forward_call(root.named)) if not trace.output[row]]
    fed = _inputs(trace, call)
    shown = list(dict.fromkeys([root.row, *saved, *fed, *call]))[:MAX_EVIDENCE]
    seen = {row: table.observe(graph.calls.catalog, step, row) for row in sorted(shown)}
    values = seen[root.row].statistics
    inputs = [seen[row].statistics for row in saved or fed if row in seen and "float" in seen[row].statistics.dtype]
    reason = _reason(root, values, tensor.op_type, backward, inputs)

    story = [f"In iteration {step.iteration}, {_described(trace, root.row, values)}."]
    code = graph.code(tensor_id, step.folder)
    if frame := code.innermost:
        module = graph.enclosing(tensor_id, step.folder)
        where = f"{frame.path}:{frame.line}" + (f", inside {module}" if module else "")
        story.append(f"{'Its forward call is' if backward else 'It is called'} at {where}: {frame.code[:200]}")
    if saved:
        story.append(f"It worked with the values of its forward call, {trace.tensor(saved[0]).node}.")
    story += _consequence(trace, root, end)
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
        source=code.source,
        user_source=code.user_source,
        summary="",
        reason=reason.advice or None,
        story=tuple(story),
        path=_path(trace, root, end),
        evidence=tuple(seen.values()),
    )
    return Origin(
        incident=incident,
        began=_beginning(trace, root, _what(values), reason.clause),
        caveat=_caveat(trace, root, step, previous),
        tensor=tensor_id,
        position=root.row,
        certain=root.source not in ("unknown", "received"),
        rule=root.rule,
        hopeless=values.dtype != "float16" and reasons.of_domain(tensor.op_type, backward, inputs) is not None,
    )


def _consequence(trace: Trace, root: Root, end: int | None) -> list[str]:
    if end is None or end == root.row:
        return []
    what = harmed(int(trace.marks[end]))
    if trace.root_of[end] is root:
        return [f"It reached {what} at {trace.tensor(end).node}."]
    return [f"Later in the step another began at {trace.tensor(trace.root_of[end].named).node}, and reached {what}."]


def _path(trace: Trace, root: Root, end: int | None) -> tuple[str, ...]:
    """The nodes from the origin to the harm, or else to where the value was last seen."""
    last = end if end is not None and trace.root_of[end] is root else (root.absorbers or root.rows)[-1]
    path = [node for node, _ in groupby(trace.tensor(row).node for row in (root.named, *trace.path(last)[1:]))]
    return tuple(path if len(path) <= MAX_PATH else [*path[: MAX_PATH // 2], *path[-MAX_PATH // 2 :]])


def _reason(root: Root, made: Statistics, op_type: str, backward: bool, inputs: list[Statistics]) -> Reason:
    if root.mask or root.source != "computed":
        return Reason("", "" if root.mask else _ADVICE.get(root.source, ""))
    finite = inputs and not any(values.non_finite for values in inputs)
    return reasons.likely(made, op_type, backward, inputs) or Reason("from finite inputs" if finite else "", "")


def _caveat(trace: Trace, root: Root, step: Step, previous: int | None) -> str:
    """What the dump leaves out that came before."""
    first = 0 if previous is None else previous + 1
    filtered = UNDUMPED in (trace.graph.feeders(int(trace.ids[root.named])) or ())
    if root.source == "unknown" or (root.source == "computed" and (filtered or not root.inputs_shown)):
        where = "in an operator that was not dumped"
    elif first < step.iteration:
        span = f"iteration {first}" if first + 1 == step.iteration else f"iterations {first} to {step.iteration - 1}"
        where = f"since the dump leaves out {span}"
    elif step.missing:
        where = "in a file that could not be read"
    else:
        return ""
    return f" The origin may lie earlier, {where}."


def _inputs(trace: Trace, call: list[int]) -> list[int]:
    """The call's inputs, or where they are not dumped, the outputs that the graph says they were."""
    own = [row for row in call if not trace.output[row] and not trace.marks[row] & WRITTEN]
    if own:
        return own
    places = [np.flatnonzero(trace.ids == feeder) for feeder in trace.graph.feeders(int(trace.ids[call[0]])) or ()]
    rows = [int(found[max(int(found.searchsorted(call[0])) - 1, 0)]) for found in places if len(found)]
    return [row for row in rows if trace.output[row] and not trace.marks[row] & HOLDS_WEIGHT]


def _what(values: Statistics) -> str:
    kinds = values.non_finite
    if "nan" in kinds:
        return "NaN"
    return "minus infinity" if kinds == ("-inf",) else "infinity"


def _described(trace: Trace, row: int, values: Statistics) -> str:
    tensor = trace.tensor(row)
    slot = f"{tensor.io} {tensor.slot}" if tensor.label[-1:].isdigit() or not tensor.label else tensor.label
    place = f"{slot} of {tensor.node}" if trace.graph.is_operator(int(trace.ids[row])) else tensor.node
    counts = ((values.nan, "NaN"), (values.pos_inf, "+inf"), (values.neg_inf, "-inf"))
    counted = " and ".join(f"{count:,} {name}" for count, name in counts if count)
    held = (
        f"{counted} among {values.count:,} value{'s' * (values.count > 1)}"
        if counted and values.count
        else _what(values)
    )
    return f"{place} ({values.dtype}, shape {list(values.shape)}) holds {held}"


def _beginning(trace: Trace, root: Root, what: str, clause: str) -> str:
    """The first half of the summary."""
    operator = trace.graph.display_name(int(trace.ids[root.named]))
    subject = "T" + operator[1:] if operator.startswith("the ") else operator
    stored = not trace.graph.is_operator(int(trace.ids[root.named]))
    arrived = not trace.output[root.named] or not trace.output[root.row]
    if root.mask and arrived:
        return f"{subject} was given minus infinity"
    match root.source:
        case "batch":
            name = _stored_name(trace, root, HOLDS_BATCH)
            return f"The batch{name} already held {what}" + ("" if stored else f" before {operator}")
        case "weights":
            name = _stored_name(trace, root, HOLDS_WEIGHT)
            return f"A weight{name} already held {what}" + ("" if stored else f" when {operator} used it")
        case "received" | "constant" | "buffer":
            return _BEGINNINGS[root.source].format(subject=subject, operator=operator, what=what)
        case _ if stored:
            return f"{trace.tensor(root.named).node} holds {what}"
        case "unknown" if arrived:
            return f"{what[0].upper()}{what[1:]} arrived at {operator}"
    return f"{subject} produced {what} {clause}".rstrip()


def _stored_name(trace: Trace, root: Root, mark: int) -> str:
    """` (fc1.weight)`, where a row of the step gives the value a name."""
    spoilt = np.flatnonzero((trace.rows["flags"] & NON_FINITE != 0) & (trace.marks & mark != 0))
    fed = set(trace.graph.feeders(int(trace.ids[root.named])) or ())
    rows: list[int] = spoilt[:1000].tolist()
    for row in [row for row in rows if trace.ids[row] in fed] or rows:
        if trace.marks[row] & IS_PARAMETER:
            return f" ({trace.tensor(row).node})"
        if name := trace.graph.weight_name(int(trace.ids[row])):
            return f" ({name})"
    return ""
