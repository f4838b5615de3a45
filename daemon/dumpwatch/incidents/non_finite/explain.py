"""Turns a traced value into an origin: the incident's evidence, path and story, and the pieces of its summary."""

from itertools import groupby

import numpy as np

from dumpwatch import table
from dumpwatch.findings import Elements, Origin
from dumpwatch.graph.operators import KEEPS_STATISTICS, plain
from dumpwatch.incidents.non_finite.beginnings import BEGINNING_RULES, Beginning, Case
from dumpwatch.incidents.non_finite.elements import axes
from dumpwatch.incidents.non_finite.outcomes import guard, is_guarded
from dumpwatch.incidents.non_finite.reasons import Call
from dumpwatch.incidents.non_finite.summary import harmed
from dumpwatch.incidents.non_finite.trace import Root, Trace
from dumpwatch.incidents.rank_memory import RankMemory
from dumpwatch.incidents.rules import decide
from dumpwatch.model import Cause, Incident, Statistics
from dumpwatch.roles import BACKWARD, DERIVATIVE, HOLDS_STATISTICS, IS_LOSS, UNDUMPED
from dumpwatch.table import Step

MAX_PATH = 16
MAX_EVIDENCE = 12

_CAUSES: dict[str, Cause] = {
    **dict.fromkeys(("unknown", "received", "kept", "buffer"), "unknown"),
    "batch": "batch",
    "weights": "weights",
}


def explain(trace: Trace, root: Root, step: Step, memory: RankMemory, end: int | None, ending: str) -> Origin:
    """`end` is the row that the value harmed, and `ending` the second half of the summary."""
    graph, tensor, tensor_id = trace.graph, trace.tensor(root.named), trace.id_list[root.named]
    call = Call(trace, root)
    case = Case(call, step.iteration, memory.iteration, memory.sound)
    beginning = _with_a_late_mask(case, decide(BEGINNING_RULES, case)[0])
    shown = list(dict.fromkeys([root.row, *call.rows, *trace.call(root.named)]))[:MAX_EVIDENCE]
    seen = {row: table.observe(graph.calls.catalog, step, row) for row in sorted(shown)}

    story = [f"In iteration {step.iteration}, {_described(case, call.made)}."]
    code = graph.code(tensor_id, step.folder)
    module = graph.enclosing(tensor_id, step.folder)
    if not code.innermost and module:
        story.append(f"{case.subject} runs inside {module}, and the run has no line outside the framework for it.")
    if frame := code.innermost:
        where = f"{frame.path}:{frame.line}" + (f", inside {module}" if module else "")
        subject = "Its forward call is" if trace.marks[root.named] & DERIVATIVE else f"{case.subject} is called"
        story.append(f"{subject} at {where}: {frame.code[:200]}")
    if call.saved:
        story.append(f"It worked with the values of its forward call, {trace.tensor(call.saved[0]).node}.")
    incident = Incident(
        kind="non_finite",
        severity="info",
        rank=step.rank,
        ranks=(step.rank,),
        graph=tensor.graph,
        execution=step.execution,
        iteration=step.iteration if beginning.iteration is None else beginning.iteration,
        last_iteration=step.iteration,
        sequence=int(step.rows["sequence"][root.named]),
        node=tensor.node,
        op_type=tensor.op_type,
        cause=_CAUSES.get(root.source, "computed"),
        source=code.source,
        user_source=code.user_source,
        summary="",
        reason=beginning.why or None,
        advice=beginning.advice or None,
        story=(*story, *_consequence(trace, root, end)),
        path=_path(trace, root, end),
        evidence=tuple(seen.values()),
    )
    caveat = _caveat(trace, root, step, memory.iteration) if beginning.caveat is None else beginning.caveat
    in_forward_pass = not trace.marks[root.row] & BACKWARD and root.source != "unknown"
    return Origin(
        incident=incident,
        began=beginning.began,
        ending=ending,
        caveat=f" {caveat}".rstrip(),
        tensor=tensor_id,
        position=root.row,
        certain=root.source not in ("unknown", "received"),
        rule=root.rule,
        hopeless=in_forward_pass or (beginning.at_any_scale and call.made.dtype != "float16"),
        scaled=graph.is_scaled(),
        kept=root.source == "kept" or bool(trace.marks[root.row] & HOLDS_STATISTICS),
        normalised=bool((trace.traits[root.rows] & KEEPS_STATISTICS).any()),
        first=memory.iteration is None or bool(beginning.iteration is not None and memory.sound and memory.sound.first),
        elements=Elements(seen[root.row], step.folders, axes(trace, root.row))
        if trace.rows["size"][root.row] or trace.shows.traces_some_steps
        else None,
    )


def _with_a_late_mask(case: Case, beginning: Beginning) -> Beginning:
    """Where the job tries to mask the value and fails, that is what to mend, whatever made the value."""
    trace, root = case.trace, case.root
    if root.mask or trace.marks[root.row] & BACKWARD or root.source in ("weights", "kept"):
        return beginning
    losses = np.flatnonzero(trace.marks & IS_LOSS).tolist()
    loss_is_finite = losses and not any(trace.flags[row] for row in losses)
    if root.in_gradients and loss_is_finite and (not root.absorbers or is_guarded(trace, root)):
        why = (
            f"It is masked only after {case.operator} has computed with it. That keeps the loss finite, but the "
            "backward pass multiplies it by 0, which gives NaN."
        )
    elif any(_is_multiplied_by_a_mask(trace, row) for row in root.rows[:64]):
        why = f"It is then multiplied by a mask of 0 and 1, but {case.what} times 0 is NaN."
    else:
        return beginning
    advice = f"Mask before {case.operator} and not after it: select or replace the bad values in its inputs."
    return beginning._replace(why=f"{beginning.why} {why}".strip(), advice=advice)


def _is_multiplied_by_a_mask(trace: Trace, row: int) -> bool:
    if not trace.output[row] or trace.marks[row] & DERIVATIVE or plain(trace.tensor(row).op_type).lstrip("ir") != "mul":
        return False
    return any(trace.rows["min"][at] == 0 and trace.rows["max"][at] == 1 for at in trace.inputs(row))


def _consequence(trace: Trace, root: Root, end: int | None) -> list[str]:
    if end is None or end == root.row:
        return []
    what = harmed(int(trace.marks[end]))
    if trace.root_of[end] is root:
        node = trace.tensor(end).node
        return [] if what == f"the {node}" else [f"It reached {what} at {node}."]
    return [f"Another began at {trace.tensor(trace.root_of[end].named).node} in the same step, and reached {what}."]


def _path(trace: Trace, root: Root, end: int | None) -> tuple[str, ...]:
    """The nodes from the origin to the harm, or else to where the value was last seen."""
    call = guard(trace, root) if not root.ends else None
    last = root.rows[-1] if call is None else root.absorbers[call]
    last = end if end is not None and trace.root_of[end] is root else last
    path = [node for node, _ in groupby(trace.tensor(row).node for row in (root.named, *trace.path(last)[1:]))]
    return tuple(path if len(path) <= MAX_PATH else [*path[: MAX_PATH // 2], *path[-MAX_PATH // 2 :]])


def _caveat(trace: Trace, root: Root, step: Step, previous: int | None) -> str:
    """What the dump leaves out that came before."""
    first = 0 if previous is None else previous + 1
    filtered = UNDUMPED in (trace.graph.feeders(trace.id_list[root.named]) or ())
    if root.source == "unknown" or (root.source == "computed" and (filtered or not root.inputs_shown)):
        where = "in something that was not recorded"
    elif first < step.iteration:
        span = f"iteration {first}" if first + 1 == step.iteration else f"iterations {first} to {step.iteration - 1}"
        where = f"since the dump leaves out {span}"
    elif step.missing:
        where = "in a file that could not be read"
    else:
        return ""
    return f"The origin may lie earlier, {where}."


def _described(case: Case, values: Statistics) -> str:
    trace, row = case.trace, case.root.row
    tensor = trace.tensor(row)
    slot = f"{tensor.io} {tensor.slot}" if tensor.label[-1:].isdigit() or not tensor.label else tensor.label
    place = f"{slot} of {tensor.node}" if trace.graph.is_operator(trace.id_list[row]) else tensor.node
    counts = ((values.nan, "NaN"), (values.pos_inf, "+inf"), (values.neg_inf, "-inf"))
    counted = " and ".join(f"{count:,} {name}" for count, name in counts if count)
    among = f"{counted} among {values.count:,} value{'s' * (values.count > 1)}" if counted and values.count else ""
    return f"{place} ({values.dtype}, shape {list(values.shape)}) holds {among or case.what}"
