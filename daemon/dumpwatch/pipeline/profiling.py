"""MindSpore's `pipeline_profiling_{rank}.json`: reading both generations, and writing it with throughput."""

import contextlib
import os
from statistics import fmean
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from dumpwatch.errors import UnreadableError, printable
from dumpwatch.files import read_bytes
from dumpwatch.pipeline import analysis, documents
from dumpwatch.pipeline.counters import Counters
from dumpwatch.pipeline.documents import Amount, Count, Name, base_type, sends_to_device
from dumpwatch.pipeline.history import bottleneck_of
from dumpwatch.pipeline.status import Operator, RankPipeline, Ring

MAX_BYTES = 64 << 20
MIN_SAMPLES = 5
LEAST_CREDIBLE_RATE = 1e-3
"""Rows per second. Some files of 2020 hold throughputs near 1e-8, in a unit that nobody knows."""


class Queue(Struct):
    length: Count | None = None
    size: list[Count | Amount] | None = None
    """Python shares small integers, so hours of depths take a quarter of the memory that floats would."""
    throughput: list[Amount] | None = None


class Metrics(Struct):
    output_queue: Queue | None = None


class Entry(Struct):
    op_id: int
    op_type: Name
    num_workers: int = 1
    children: tuple[int, ...] | None = None
    metrics: Metrics | None = None


class Profile(Struct):
    op_info: list[Entry]


def parse(content: bytes) -> tuple[Profile, list[documents.Place]]:
    profile = documents.decode(content, Profile)
    if not profile.op_info:
        raise UnreadableError("`op_info` lists no operator")
    return profile, documents.arrange(profile.op_info)


def describe(folder: str, path: str, rank: int) -> RankPipeline:
    """The pipeline that the file at `path`, below `folder`, shows. Raises UnreadableError or OSError."""
    location = os.path.join(folder, path)
    profile, places = parse(read_bytes(location, MAX_BYTES))
    stages, notes, samples = [], set(), 0
    for position, depth, children in places:
        entry = profile.op_info[position]
        queue = (entry.metrics and entry.metrics.output_queue) or Queue()
        sizes, rates = queue.size or [], queue.throughput or []
        samples = max(samples, len(sizes), len(rates))
        # MindSpore's first value is always 0, for want of an earlier sample.
        rates = rates[1:] if rates[:1] == [0] else rates
        rate = 1000 * fmean(rates) if rates else None
        if rate and rate < LEAST_CREDIBLE_RATE:
            notes.add("Its throughput is too small to be in rows per millisecond, and is left out.")
            rate = None
        stages.append(
            Operator(
                op_id=entry.op_id,
                op_type=entry.op_type,
                num_workers=entry.num_workers,
                children=children,
                depth=depth,
                inlined=entry.metrics is None,
                rate=rate,
                queue_fill=min(1.0, fmean(sizes) / queue.length) if sizes and queue.length else None,
                queue_empty_share=sizes.count(0) / len(sizes) if sizes else None,
            )
        )
    top = next((at for at, stage in enumerate(stages) if not stage.inlined), 0)
    if stages[top].rate is None:
        stages[top] = replace(stages[top], rate=_batch_rate(os.path.dirname(location), rank))
    moving = {stage.op_id for stage in stages if stage.rate}
    finding = analysis.judge(stages, stages[0].op_id, None, moving, brief=samples < MIN_SAMPLES)
    return RankPipeline(
        rank=rank,
        path=printable(path),
        ops=tuple(stages),
        bottleneck=bottleneck_of(finding),
        verdict=finding.verdict,
        evidence=finding.evidence,
        remedy=finding.remedy,
        samples=samples,
        root=stages[0].op_id,
        notes=tuple(notes),
    )


def _batch_rate(folder: str, rank: int) -> float | None:
    """From the optional file beside the profile, whose lines are `kind extra batch value milliseconds`."""
    with contextlib.suppress(OSError, UnreadableError, ValueError, IndexError, ArithmeticError):
        lines = read_bytes(os.path.join(folder, f"dataset_iterator_profiling_{rank}.txt"), MAX_BYTES).strip()
        first, last = lines.partition(b"\n")[0].split(), lines.rpartition(b"\n")[2].split()
        rate = 1000 * (int(last[2]) - int(first[2])) / (int(last[4]) - int(first[4]))
        return rate if rate > 0 else None
    return None


def render(latest: Counters, rings: list[Ring], sample_seconds: float, own: bytes | None) -> bytes:
    """Our profiling file; `own` is the job's, if it wrote one. Raises UnreadableError if that is malformed."""
    by_operator = {(ring.op_id, ring.op_type): ring for ring in rings}
    entries: list[dict[str, Any]] = []
    for op in latest.ops:
        entry: dict[str, Any] = {"op_id": op.op_id, "op_type": op.op_type, "num_workers": op.num_workers}
        if op.children:
            entry["children"] = op.children
        entry["metrics"] = None
        if not op.inlined and not sends_to_device(op.op_type):
            ring = by_operator.get((op.op_id, op.op_type)) or Ring(0, 0, "", [], [], [], [])
            queue: dict[str, Any] = {"throughput": [rate / 1000 for rate in ring.rates if rate is not None]}
            if op.queue_capacity:
                queue["length"] = op.queue_capacity
                pairs = zip(ring.queue_sizes, ring.rates, strict=True)
                queue["size"] = [round(size) for size, rate in pairs if size is not None and rate is not None]
            entry["metrics"] = {"output_queue": queue}
        entries.append(entry)
    if own is None:
        return msgspec.json.encode({"sampling_interval": round(sample_seconds * 1000), "op_info": entries})
    return _merge(own, entries, probed=latest.heartbeat is not None)


def _merge(own: bytes, entries: list[dict[str, Any]], probed: bool) -> bytes:
    profile, _ = parse(own)
    document = documents.decode(own, dict[str, Any])
    # The probe sees the user's tree. MindSpore numbers it after putting operators of its own on top.
    added = sum(base_type(op.op_type) == "EpochCtrl" or sends_to_device(op.op_type) for op in profile.op_info)
    ours = {entry["op_id"] + (added if probed else 0): entry for entry in entries if entry["metrics"]}
    for op, raw in zip(profile.op_info, document["op_info"], strict=True):
        entry = ours.get(op.op_id)
        if entry and op.metrics and (not probed or base_type(entry["op_type"]) == base_type(op.op_type)):
            queue = raw["metrics"].get("output_queue") or {}
            raw["metrics"]["output_queue"] = queue | {"throughput": entry["metrics"]["output_queue"]["throughput"]}
    return msgspec.json.encode(document)
