"""Finds the slow stage.

In a steady state every stage passes the same data, so rates say nothing, and a batch stage changes their unit.
Queues do: they are full above the slow stage and empty below it. The search starts at a starved consumer and
follows the empty queues towards the sources.
"""

from collections.abc import Container, Iterator, Mapping, Sequence
from typing import NamedTuple

from dumpwatch.pipeline.documents import base_type
from dumpwatch.pipeline.status import Diagnosis, Operator

INPUT_BOUND_WAIT_SHARE = 0.25
FULL = 0.5
NEARLY_EMPTY = 0.2
OFTEN_EMPTY = 0.25
BUSY = 0.7
AT_WORK = 0.1
CLEAR_DROP = 0.3
"""A queue this much fuller than the next is not starved, though it runs empty at the end of each epoch."""

Stages = Mapping[int, Operator]


class _Suspect(NamedTuple):
    stage: Operator
    after: float | None
    """The fill of the nearest measured queue between it and the consumer."""
    before: float | None
    """The least fill of its inputs; None for a source."""


def judge(
    ops: Sequence[Operator], root: int, wait_share: float | None, moving: Container[int] = (), brief: bool = False
) -> Diagnosis:
    """The verdict on the tree below `root`.

    `moving` holds the stages known to pass rows. With a `brief` record, only a full queue is trusted, since every
    queue starts empty.
    """
    stages = {op.op_id: op for op in ops}
    top = stages[root]
    if wait_share is not None:
        starved = wait_share >= INPUT_BOUND_WAIT_SHARE
        fact = f"The consumer waited for data {wait_share:.0%} of the time"
    elif last := list(_last_queues(stages, top, moving)):
        emptiest = min(last, key=lambda op: op.queue_fill or 0)
        starved = any(map(_starved, last))
        fact = f"The last queue, after {emptiest.title}, is {emptiest.queue_fill:.0%} full"
    else:
        return Diagnosis(
            "unknown", "Row counts alone do not show the slow stage. Add queue depths to the file, or use the probe."
        )
    if brief and not any((op.queue_fill or 0) >= FULL for op in ops):
        return Diagnosis("unknown", "There are too few samples to judge. Profile for longer.")
    if not starved:
        return Diagnosis("keeps_up", f"{fact}.")

    # A branch whose empty queue was seen comes first: one with a full queue may only be waiting for its sibling.
    suspects = sorted(
        _suspects(stages, top, None, moving), key=lambda s: (1 if s.after is None else s.after, -(s.before or 0))
    )
    stage, after, before = suspects[0]
    tree = _below(stages, top)
    busiest = max(tree, key=lambda op: op.busy_share or 0)
    # If rows pile up before an unmeasured stage, a later one that is seen at work is the likelier cause.
    unseen = before is not None and stage.queue_fill is None and stage in _below(stages, busiest)
    if all(op.busy_share is not None for op in tree) or (busiest.busy_share or 0) >= (AT_WORK if unseen else BUSY):
        evidence = f"{fact}, and {busiest.busy_share:.0%} of the time was spent in {busiest.title}."
        return Diagnosis("input_bound", evidence, busiest, _remedy(busiest))
    if before is not None:
        evidence = f"{fact}. The queue before {stage.title} is {before:.0%} full"
        evidence += "." if after is None else f", and the one after it {after:.0%}."
    elif after is not None:
        evidence = f"{fact}. Rows queue up nowhere after the source, {stage.title}."
    else:
        evidence = f"{fact}. No stage after the source, {stage.title}, is measured; add a map to tell them apart."
    if rivals := [s.stage.title for s in suspects[1:4] if (s.after is None) == (after is None)]:
        evidence += f" Another branch may be as slow: {', '.join(rivals)}."
    return Diagnosis("input_bound", evidence, stage, _remedy(stage))


def _starved(op: Operator) -> bool:
    fill = op.queue_fill or 0
    return fill < NEARLY_EMPTY or (fill < FULL and (op.queue_empty_share or 0) >= OFTEN_EMPTY)


def _below(stages: Stages, op: Operator) -> list[Operator]:
    found = [op]
    for each in found:
        found.extend([stages[child] for child in each.children])
    return found


def _inputs(stages: Stages, op: Operator, moving: Container[int]) -> list[Operator]:
    """The stages that feed `op`. An inlined one runs in its consumer's thread, so its inputs take its place."""
    children = [stages[child] for child in op.children]
    if len(children) == 1 and not children[0].inlined:
        return children
    if len(children) > 1 and base_type(op.op_type) != "Zip":
        # A concatenation reads one branch at a time. The queue of one that has ended is empty, too.
        children = [c for c in children if any(below.op_id in moving for below in _below(stages, c))] or children
    return [
        found
        for child in children
        for found in (_inputs(stages, child, moving) if child.inlined and child.children else [child])
    ]


def _last_queues(stages: Stages, op: Operator, moving: Container[int]) -> Iterator[Operator]:
    if op.queue_fill is not None:
        yield op
    else:
        for child in _inputs(stages, op, moving):
            yield from _last_queues(stages, child, moving)


def _suspects(stages: Stages, op: Operator, after: float | None, moving: Container[int]) -> Iterator[_Suspect]:
    """The stages at or below `op`, whose output is starved, that have all the input that they want."""
    after = after if op.queue_fill is None else op.queue_fill
    inputs = _inputs(stages, op, moving)
    short = [
        child
        for child in inputs
        if child.queue_fill is None or (_starved(child) and child.queue_fill < (after or 0) + CLEAR_DROP)
    ]
    if not short:
        yield _Suspect(op, after, min((child.queue_fill or 0 for child in inputs), default=None))
    for child in short:
        yield from _suspects(stages, child, None if len(inputs) > 1 else after, moving)


def _remedy(op: Operator) -> str:
    workers = f"num_parallel_workers (now {op.num_workers})"
    match base_type(op.op_type):
        case "Map":
            return f"Raise its {workers}, set python_multiprocessing=True for Python code, or do the work beforehand."
        case "Batch" | "PaddedBatch" | "Filter":
            return f"Raise its {workers}, or move the work of its function into a map."
        case "Generator":
            return f"Give the source random access and raise its {workers}, or move its work into a map."
        case "DataLoader":
            return f"Raise num_workers (now {op.num_workers}), set persistent_workers=True, or make loading cheaper."
        case "Shuffle":
            return "Make its buffer smaller, or shuffle in the source."
    if op.busy_share is not None:
        return "Make this stage cheaper, or run it ahead of the consumer in other threads or processes."
    if op.children:
        return f"Raise its {workers} if it has one, or give it less to do."
    return f"Raise its {workers}, or keep the data on faster storage or in a cache."
