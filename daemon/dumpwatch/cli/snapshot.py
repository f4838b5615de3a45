"""`dumpwatch snapshot`."""

from __future__ import annotations

import os
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from dumpwatch import amounts
from dumpwatch.cli.output import json_option, plain, print_json
from dumpwatch.errors import printable

if TYPE_CHECKING:
    from dumpwatch.model import Incident
    from dumpwatch.snapshots.archive import Record, Stored
    from dumpwatch.snapshots.reading import RunStory, Story

LISTED = 40
LEAD_UP_TENSORS = 4
LEAD_UP_ROWS = 8


@click.group("snapshot")
def command() -> None:
    """Read the daemon's snapshots."""


@command.command("show")
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path, readable=False))
@json_option
def show(folder: Path, as_json: bool) -> None:
    """Tell what a snapshot shows. It needs neither the dump nor the daemon.

    DIR is a snapshot, a folder of snapshots (the newest is shown), or one of MindSpore's own RDR folders.
    """
    from dumpwatch.snapshots import reading

    story, others = reading.find(folder)
    if as_json:
        print_json(story)
    else:
        click.echo("\n".join([*_of_others(others), *(_of_snapshot(story) if story.manifest else _of_mindspore(story))]))


def _when(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(seconds))


def _of_others(others: Sequence[Stored]) -> Iterator[str]:
    if others:
        yield "Earlier snapshots:"
        yield from (f"  {plain(printable(str(each.path)))}" for each in others[-LISTED:])
        yield from [f"  and {len(others) - LISTED:,} before them", ""] if len(others) > LISTED else [""]


def _of_snapshot(story: Story) -> Iterator[str]:

    manifest = story.manifest
    assert manifest
    yield f"Snapshot {plain(story.path)}"
    extent = f"{amounts.count(len(manifest.files), 'record')} ({amounts.size(manifest.bytes)})"
    yield plain(f"  trigger {manifest.trigger}, on {manifest.host} at {_when(manifest.time)}, {extent}")
    gaps = [f"{what}: {number:,}" for what, number in manifest.left_out.items()]
    gaps += [f"{each.module}.{each.name} failed: {each.error}" for each in manifest.failed[:LISTED]]
    for heading, lines in (
        ("Left out:", gaps),
        ("Damaged:", story.damage[:LISTED]),
        ("The daemon crashed:", story.crash),
    ):
        if lines:
            yield from ("", heading, *(f"  {plain(line)}" for line in lines))
    if not story.runs:
        yield from _of_records(story.records)
    for run in story.runs:
        yield from _of_run(story, run, manifest.time)


def _of_run(story: Story, run: RunStory, now: float) -> Iterator[str]:
    from dumpwatch.cli import report, status

    yield ""
    yield from status.progress(run.status, now)
    yield from (
        f"  data pipeline of rank {each.rank}: {plain(each.evidence)}" for each in run.pipelines[: status.SHOWN]
    )
    yield from report.of_hits(run.status, run.hits)
    for incident in status.told(run.status.incidents):
        yield ""
        yield from report.of_incident(incident)
        yield from _of_evidence(story, run, incident)
    yield from ("", report.of_verdict(run.status, live=True))


def _of_evidence(story: Story, run: RunStory, incident: Incident) -> Iterator[str]:
    from dumpwatch.cli import history

    # Of many tensors, those that went bad say most.
    leading = sorted(run.lead_up.get(incident.id, ()), key=lambda each: not each.non_finite[-1])[:LEAD_UP_TENSORS]
    for series in sorted(leading, key=lambda each: (each.tensor.io, each.tensor.slot)):
        yield from ("", f"  {history.title(series)}", *(f"  {line}" for line in history.table(series, LEAD_UP_ROWS)))
    if exhibits := [each for each in run.saved if each.incident == incident.id]:
        yield from ("", "  The origin's tensors, for `dumpwatch stats`:")
    for each in exhibits[:LISTED]:
        where = os.path.join(story.path, each.record) if each.record else f"not kept ({each.left_out})"
        tensor = each.value.tensor
        yield plain(
            f"    {'' if tensor.node == incident.node else tensor.node + ' '}{tensor.io} {tensor.slot}: {where}"
        )


def _of_mindspore(story: Story) -> Iterator[str]:
    yield f"Records of MindSpore's Running Data Recorder in {plain(story.path)}"
    yield "  They hold no tensor values. MindSpore writes them when a kernel fails and, in mode 2, in every job."
    yield from _of_records(story.records)
    for order in story.orders[:LISTED]:
        yield from ("", plain(f"Execution order in {order.path}: {len(order.nodes):,} operators"))
        yield from (f"  {index:>4}  {plain(node)[:200]}" for index, node in enumerate(order.nodes[:LISTED]))
        if len(order.nodes) > LISTED:
            yield f"  and {len(order.nodes) - LISTED:,} more"


def _of_records(records: Sequence[Record]) -> Iterator[str]:
    for (run, rank), number in list(Counter((each.run, each.rank) for each in records).items())[:LISTED]:
        own = [each for each in records if (each.run, each.rank) == (run, rank)]
        yield from ("", plain(f"{run} rank {rank}: {amounts.count(number, 'record')}".lstrip()))
        yield from (f"  {plain(each.path.rpartition('/')[2])}" for each in own[:LISTED])
        if number > LISTED:
            yield f"  and {number - LISTED:,} more"
