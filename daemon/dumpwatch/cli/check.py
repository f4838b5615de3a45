"""`dumpwatch check`."""

from __future__ import annotations

import contextlib
import os
import sys
from typing import TYPE_CHECKING

import click

from dumpwatch.cli.output import config_option, json_option, plain, print_json, progress_bar
from dumpwatch.errors import DumpwatchError, internal, printable

if TYPE_CHECKING:
    from dumpwatch.model import Hit, RunStatus


@click.command("check")
@click.argument("dump_dir", type=click.Path(readable=False))
@config_option
@json_option
@click.option("--html", type=click.Path(dir_okay=False), help="Also write the report as one web page.")
@click.option("--workers", type=click.IntRange(1, 256), help="Threads that read tensors.  [default: 2]")
@click.option("--scheduler", metavar="ADDRESS", help="Check on this Dask cluster.")
def command(
    dump_dir: str, config_file: str | None, as_json: bool, html: str | None, workers: int | None, scheduler: str | None
) -> None:
    """Check a finished capture, log or dump once.

    Exits with 0 if it is healthy, 1 if there is a warning or critical incident, 2 for bad usage or configuration,
    and 3 if something went unchecked or dumpwatch itself failed.
    """
    # Imported from deep within our own imports, NumPy takes twice as long: CPython frees and regains its stack's end.
    import numpy  # noqa: F401
    from msgspec.structs import replace

    from dumpwatch import config
    from dumpwatch.cli import report as text
    from dumpwatch.runs import finished

    settings = config.load(config_file)
    settings = replace(settings, workers=workers or settings.workers)
    with contextlib.ExitStack() as stack:
        with progress_bar() as show:

            def progress(status: RunStatus) -> None:
                show("Checking tensors", status.checked.tensors, status.checked.tensors + status.backlog)

            if scheduler:
                from dumpwatch import cluster

                dask = stack.enter_context(cluster.connect(scheduler, dump_dir))
                whole = None if html else dask  # the report needs the history, which stays with whoever judges
                checking = finished.check(
                    dump_dir, settings, progress=progress, measure=dask.measure, cluster=whole, batch_seconds=10
                )
            else:
                checking = finished.check(dump_dir, settings, progress=progress)
            try:
                report = stack.enter_context(checking)
            except Exception as error:
                if as_json and not isinstance(error, DumpwatchError):
                    _print_failure(dump_dir, error)
                raise
        status = report.status
        for line in filter(None, (report.note, status.problem)):
            click.echo(f"dumpwatch: {plain(line)}", err=True)
        code = 1 if report.faulty else 3 if report.incomplete else 0
        if as_json:
            _print_json(status, report.hits)
        elif status.checked.tensors or not status.problem:
            *details, verdict = text.of_check(report)
            # Without a fault, the verdict itself gives the problem.
            gap = [f"Not checked: {plain(status.problem)}", ""] if report.faulty and status.problem else []
            click.echo("\n".join([*details, *gap, verdict]))
        if html:
            from dumpwatch.web import export

            export.write(report.view, html)
    sys.exit(code)


def _print_json(status: RunStatus, hits: list[Hit]) -> None:
    names = ("name", "path", "checked", "unreadable", "watchpoints", "incidents", "incidents_dropped", "missing_ranks")
    more = ("last_good_iteration", "problem", "doubt", "not_evaluated")
    fields = {name: getattr(status, name) for name in (*names, *more)}
    print_json({"version": 1, **fields, "unreadable_count": status.unreadable_now, "hits": hits})


def _print_failure(folder: str, error: Exception) -> None:
    """A script that reads the JSON learns that the run is unchecked, and why."""
    from dumpwatch.model import RunStatus

    path, problem = printable(os.path.abspath(folder)), f"checking has stopped at {internal(error)}"
    _print_json(RunStatus(name=os.path.basename(path), path=path, problem=problem), [])
