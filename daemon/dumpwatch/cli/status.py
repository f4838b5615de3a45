"""`dumpwatch status`."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import TYPE_CHECKING

import click

from dumpwatch import amounts
from dumpwatch.cli.client import Client, client_options
from dumpwatch.cli.output import json_option, plain, print_json

if TYPE_CHECKING:
    from dumpwatch.model import Incident, RunStatus

SHOWN = 8


@click.command("status")
@click.option("--run", metavar="NAME", help="Only this run.")
@json_option
@click.option("--exit-code", is_flag=True, help="Exit as `check` does: 1 for an open incident, 3 for unchecked data.")
@client_options
def command(run: str | None, as_json: bool, exit_code: bool, client: Client) -> None:
    """The running daemon's verdict, the progress, and the last good iteration."""
    from dumpwatch.cli import report
    from dumpwatch.model import RunStatus

    runs = client.get("/api/v1/runs", dict[str, list[RunStatus]], run=run).get("runs", [])
    if as_json:
        print_json({"runs": runs})
    elif not runs:
        click.echo("No run is watched yet.")
    else:
        for number, status in enumerate(runs):
            lines = [*([""] if number else []), *progress(status, time.time())]
            for incident in told([each for each in status.incidents if each.state == "open"]):
                lines += ["", *report.of_incident(incident)]
            click.echo("\n".join([*lines, "", verdict(status)]))
    verdicts = {status.verdict for status in runs}
    if exit_code and verdicts != {"healthy"}:
        sys.exit(1 if verdicts & {"warning", "critical"} else 3)


def told(incidents: Sequence[Incident]) -> list[Incident]:
    """The few that matter most, in the order they began."""
    paging = [each for each in incidents if each.pages]
    chosen = {each.id for each in sorted(paging, key=lambda each: each.severity != "critical")[:SHOWN]}
    return [each for each in paging if each.id in chosen]


def progress(status: RunStatus, now: float) -> Iterator[str]:
    """How far the run and each of its ranks had come at the time `now`."""
    from dumpwatch.cli import report

    yield f"Run {plain(status.name)} in {plain(status.path)}"
    waiting = f"; {amounts.count(status.backlog, 'record')} waiting" if status.backlog else ""
    yield f"  checked {report.extent(status)}{waiting}"
    ranks = sorted(status.ranks, key=lambda each: (each.execution, each.iteration))
    groups = [list(group) for _, group in groupby(ranks, key=lambda each: (each.execution, each.iteration))]
    for group in groups[:SHOWN]:  # the ranks that lag come first
        first, age = group[0], _duration(now - max(each.updated_at for each in group))
        start = f" of start {first.execution + 1}" if first.execution else ""
        loss = "" if first.trends.loss is None else f", loss {first.trends.loss:.4g}"
        yield f"  {_ranks([each.rank for each in group])}: iteration {first.iteration}{start}{loss}, {age} ago"
    if ahead := sum(map(len, groups[SHOWN:])):
        yield f"  {amounts.count(ahead, 'more rank')}, up to iteration {ranks[-1].iteration}"
    if status.problem:
        yield f"  {plain(status.problem)}"
    yield from report.of_gaps(status)


def verdict(status: RunStatus) -> str:
    from dumpwatch.cli import report

    paging = [each for each in status.incidents if each.pages]
    opened = [each for each in paging if each.state == "open"]
    sentences = ["not everything has been checked." if status.verdict == "unchecked" else "no open incident."]
    if opened:
        worst = min(opened, key=lambda each: each.severity != "critical")
        began = f"began at {plain(worst.node)}, iteration {worst.iteration}, rank {worst.rank}."
        sentences = [
            f"{amounts.count(len(opened), 'open incident')}.",
            "It" if len(opened) == 1 else "The worst",
            began,
        ]
    if closed := len(paging) - len(opened):
        sentences.append(f"{amounts.count(closed, 'earlier incident')} closed.")
    good = "none" if status.last_good_iteration is None else status.last_good_iteration
    return f"{report.badge(status.verdict)}: {' '.join(sentences)} Last good iteration: {good}."


def _ranks(numbers: Sequence[int]) -> str:
    spans = [[rank for _, rank in span] for _, span in groupby(enumerate(numbers), key=lambda pair: pair[1] - pair[0])]
    text = ",".join(f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0]) for span in spans)
    return f"rank{'s' if len(numbers) > 1 else ''} {text}"


def _duration(seconds: float) -> str:
    for unit, length in (("d", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"
