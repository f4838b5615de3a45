"""The pipeline's Prometheus metrics."""

from collections.abc import Iterator, Mapping

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from dumpwatch.pipeline.status import Operator, PipelineStatus, RankPipeline

MAX_QUEUE_SERIES = 500
"""Past this many queues in all, each rank exports only the three that its verdict rests on."""

_RANK = ["run", "rank"]
_OPERATOR = [*_RANK, "op_id", "op_type"]


def families(statuses: Mapping[str, PipelineStatus]) -> Iterator[Metric]:
    """The metrics of the runs, by name. Gauges describe the present, so they go when a job's counters stop."""
    prefix = "dumpwatch_pipeline_"
    rows = CounterMetricFamily(f"{prefix}rows", "Rows that a stage has passed on, as last sampled.", labels=_OPERATOR)
    fill = GaugeMetricFamily(f"{prefix}queue_fill_ratio", "Recent fill of a stage's output queue.", labels=_OPERATOR)
    wait = GaugeMetricFamily(
        f"{prefix}consumer_wait_ratio", "Recent share of time that the training loop waited for data.", labels=_RANK
    )
    bound = GaugeMetricFamily(
        f"{prefix}input_bound", "1 if the pipeline holds up training, 0 if it keeps up, else absent.", labels=_RANK
    )
    bottleneck = GaugeMetricFamily(f"{prefix}bottleneck", "1 for the stage that holds up training.", labels=_OPERATOR)
    errors = CounterMetricFamily(f"{prefix}errors", "Samples of pipeline files that were skipped.", labels=["run"])

    live = [rank for status in statuses.values() for rank in status.ranks if rank.live]
    frugal = sum(len(_queues(rank, frugal=False)) for rank in live) > MAX_QUEUE_SERIES
    for run, status in statuses.items():
        errors.add_metric([run], status.errors)
        for rank in status.ranks:
            labels = [run, str(rank.rank)]
            for op in rank.ops:
                if op.rows is not None:
                    rows.add_metric([*labels, str(op.op_id), op.op_type], op.rows)
            if not rank.live:
                continue
            for op in _queues(rank, frugal):
                fill.add_metric([*labels, str(op.op_id), op.op_type], op.queue_fill or 0)
            if rank.consumer_wait_share is not None:
                wait.add_metric(labels, rank.consumer_wait_share)
            if rank.verdict != "unknown":
                bound.add_metric(labels, rank.verdict == "input_bound")
            if rank.bottleneck:
                bottleneck.add_metric([*labels, str(rank.bottleneck.op_id), rank.bottleneck.op_type], 1)
    yield from (rows, fill, wait, bound, bottleneck, errors)


def _queues(rank: RankPipeline, frugal: bool) -> list[Operator]:
    queues = [op for op in rank.ops if op.queue_fill is not None]
    if not frugal:
        return queues
    # Each stage comes before its inputs: these are the last queue, and those after and before the bottleneck.
    slow = next((at for at, op in enumerate(queues) if rank.bottleneck and op.op_id == rank.bottleneck.op_id), None)
    return queues[:1] if slow is None else [queues[at] for at in sorted({0, slow, min(slow + 1, len(queues) - 1)})]
