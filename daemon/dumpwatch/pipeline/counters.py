"""`pipeline_counters_{rank}.json`, and what a few successive ones say of a pipeline."""

from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

from dumpwatch.errors import UnreadableError
from dumpwatch.pipeline import analysis, documents
from dumpwatch.pipeline.documents import Amount, Count, Name, Place
from dumpwatch.pipeline.status import ConsumerState, Diagnosis, Operator

MAX_BYTES = 1 << 20
MIN_SECONDS_TIMED = 0.2


class Consumer(Struct, frozen=True, gc=False):
    waited_seconds: Amount
    worked_seconds: Amount
    state: ConsumerState | None = None
    start_seconds: Amount = 0.0


class Counter(Struct, frozen=True, gc=False):
    op_id: int
    op_type: Name
    rows: Count | None
    num_workers: int = 1
    children: tuple[int, ...] | None = None
    inlined: bool = False
    queue_size: Amount | None = None
    queue_capacity: Count | None = None
    mean_queue_size: Amount | None = None
    name: Name | None = None
    busy_seconds: Amount | None = None
    running: bool = False
    consumer: Consumer | None = None


class Heartbeat(Struct, frozen=True):
    started: Annotated[float, Meta(ge=0, le=1e12)]
    host: Name = ""
    pid: Count = 0
    process_start: Name = ""
    activity: Count = 0
    paused: bool = False
    where: Name | None = None
    error: Name | None = None


class Counters(Struct, frozen=True):
    time: Annotated[float, Meta(ge=-1e19, le=1e19)]
    ops: list[Counter]
    version: Annotated[int, Meta(ge=1, le=1)] = 1
    heartbeat: Heartbeat | None = None
    finished: bool = False


def parse(content: bytes) -> Counters:
    counters = documents.decode(content, Counters)
    if not counters.ops:
        raise UnreadableError("`ops` lists no operator")
    return counters


def describe(window: Sequence[Counters], places: list[Place], rates: Sequence[float]) -> tuple[Operator, ...]:
    """The stages over a window of samples that list the same operators. A rate that is NaN is unknown.

    Times are differences across the window. A window of one sample stands for the whole job.
    """
    first, last = window[0], window[-1]
    whole = len(window) == 1
    since = last.heartbeat.started if whole and last.heartbeat else first.time
    depths = list(zip(*[[op.queue_size for op in sample.ops] for sample in window[1:] or window], strict=True))
    stages = []
    for position, depth, children in places:
        op = last.ops[position]
        fill = empty = busy = None
        if op.queue_capacity and op.queue_size is not None and not op.inlined:
            sizes = [size for size in depths[position] if size is not None]
            if whole and op.mean_queue_size is not None:
                sizes = [op.mean_queue_size]
            fill = min(1.0, sum(sizes) / len(sizes) / op.queue_capacity)
            empty = sizes.count(0) / len(sizes)
        if op.busy_seconds is not None and last.time > since:
            before = 0.0 if whole else first.ops[position].busy_seconds or 0.0
            busy = min(1.0, max(0.0, op.busy_seconds - before) / (last.time - since))
        rate = rates[position]
        stages.append(
            Operator(
                op_id=op.op_id,
                op_type=op.op_type,
                name=op.name or "",
                num_workers=op.num_workers,
                children=children,
                depth=depth,
                inlined=op.inlined,
                rows=op.rows,
                rate=rate if rate == rate else None,
                queue_fill=fill,
                queue_empty_share=empty,
                busy_share=busy,
            )
        )
    return tuple(stages)


def wait_share(window: Sequence[Counters], root: int) -> float | None:
    """The share of its time that the consumer of the operator at this position waited. Pauses do not count."""
    last, first = window[-1].ops[root].consumer, window[0].ops[root].consumer
    if last is None:
        return None
    if first is None or len(window) == 1:
        first = Consumer(0, 0)
    waited = max(0.0, last.waited_seconds - first.waited_seconds)
    timed = waited + max(0.0, last.worked_seconds - first.worked_seconds)
    return waited / timed if timed >= MIN_SECONDS_TIMED else None


def judge(window: Sequence[Counters], stages: Sequence[Operator], root: int) -> Diagnosis:
    """The verdict on the pipeline that ends in the operator at this position."""
    first, last = window[0], window[-1]
    if len(window) == 1:
        moving = {op.op_id for op in last.ops if op.rows}
    else:
        moving = {op.op_id for op, was in zip(last.ops, first.ops, strict=True) if op.rows != was.rows}
    share, consumer = wait_share(window, root), last.ops[root].consumer
    if consumer and share is None:
        if consumer.state == "starting":
            return Diagnosis("unknown", "The job is starting: the consumer has no batch yet.")
        return Diagnosis("unknown", "The consumer has taken too few batches to judge.")
    finding = analysis.judge(stages, last.ops[root].op_id, share, moving)
    # Queues are empty before the first row and after the last, but rows that lie before a stage still accuse it.
    if not moving and share is None and not (finding.stage and finding.stage.children):
        return Diagnosis("unknown", "No row has moved.")
    return finding


def stuck_at(sample: Counters, places: list[Place], root: int) -> Operator | None:
    """The stage that holds up a pipeline in which nothing moves, if its state shows one."""
    now = Counters(sample.time, [_at_present(op) for op in sample.ops])
    stages = {stage.op_id: stage for stage in describe([now], places, [0.0] * len(sample.ops))}
    consumer = sample.ops[root].consumer
    waiting = None if consumer is None or consumer.state is None else float(consumer.state in ("starting", "waiting"))
    if waiting and (running := [stages[op.op_id] for op in sample.ops if op.running]):
        return max(running, key=lambda stage: stage.depth)
    stage = analysis.judge(list(stages.values()), sample.ops[root].op_id, waiting).stage
    # The probe's depths are right to a queue's length only, so a map that hangs may look blocked by the next
    # stage. A stage that runs none of the user's code does not hang.
    while sample.heartbeat and stage and not stage.name and len(stage.children) == 1:
        stage = stages[stage.children[0]]
    return stage


def _at_present(op: Counter) -> Counter:
    """Without its totals, which describe the time when all went well."""
    return replace(op, mean_queue_size=None, busy_seconds=None)
