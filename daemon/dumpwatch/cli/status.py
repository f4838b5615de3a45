"""`dumpwatch status`."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import TYPE_CHECKING

import click

from dumpwatch import amounts, verdicts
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
            click.echo("\n".join([*lines, "", report.of_verdict(status, live=True)]))
    found = {status.verdict for status in runs}
    if exit_code and found != {"healthy"}:
        sys.exit(1 if found & {"warning", "critical"} else 3)


def told(incidents: Sequence[Incident]) -> list[Incident]:
    """The few that matter most, in the order they began."""
    paging = [each for each in incidents if each.is_alert]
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
        first, age = group[0], amounts.duration(now - max(each.updated_at for each in group))
        launch = f" of launch {first.execution}" if first.execution else ""
        latest = verdicts.latest(first.trends, "loss")
        loss = "" if latest is None else f", loss {latest if isinstance(latest, str) else format(latest, '.4g')}"
        yield f"  {_ranks([each.rank for each in group])}: iteration {first.iteration}{launch}{loss}, {age} ago"
    if ahead := sum(map(len, groups[SHOWN:])):
        yield f"  {amounts.count(ahead, 'more rank')}, up to iteration {ranks[-1].iteration}"
    if problem := verdicts.of_problem(status):
        yield f"  {plain(problem.why)}"
        if problem.remedy:
            yield f"    next: {problem.remedy}"
    yield from report.of_gaps(status)


def _ranks(numbers: Sequence[int]) -> str:
    return f"rank{'s' if len(numbers) > 1 else ''} {amounts.ranges(numbers)}"
