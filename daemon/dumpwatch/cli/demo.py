"""`dumpwatch demo`."""

from __future__ import annotations

import contextlib
import math
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import TYPE_CHECKING

import click

from dumpwatch.cli.run import daemon_options, hold_signals
from dumpwatch.errors import DumpwatchError, UnavailableError, plain

if TYPE_CHECKING:
    from dumpwatch.demo import Job
    from dumpwatch.service.daemon import Daemon

HEALTHY_SECONDS = 5.0
PATIENCE_SECONDS = 60.0


@click.command("demo")
@click.option(
    "--seconds",
    type=click.FloatRange(min=0),
    metavar="N",
    help="End after this long, or as soon as the fault has been shown.  [default: at Ctrl-C]",
)
@daemon_options
def command(
    seconds: float | None, config_file: str | None, state_dir: Path | None, address: str, web_config: str | None
) -> None:
    """Train a small network until it diverges, and watch dumpwatch catch it.

    The dump is temporary, and so is the state unless --state-dir is given.
    """
    if seconds is not None and math.isnan(seconds):
        raise click.BadParameter("must be a number", param_hint="--seconds")
    seconds = math.inf if seconds is None else seconds
    end = time.monotonic() + seconds
    held = hold_signals()
    from dumpwatch.demo import Job

    with tempfile.TemporaryDirectory(prefix="dumpwatch-demo-", ignore_cleanup_errors=True) as folder:
        root = Path(os.path.abspath(folder), "demo")
        root.mkdir()
        job = Job(root, min(HEALTHY_SECONDS, seconds / 2))
        failure = None

        async def companion(daemon: Daemon) -> None:
            nonlocal failure
            failure = await _show(daemon, job, root, end)

        with contextlib.closing(job):
            from dumpwatch import service

            options = service.Options(
                [str(root)], config_file, state_dir or root.with_name("state"), address, web_config
            )
            try:
                code = service.serve(options, held, companion)
            except UnavailableError as error:  # no service manager is there to try again
                code, failure = 2, str(error)
    if failure:
        raise DumpwatchError(failure)
    sys.stdout.flush()
    os._exit(code)  # a thread may be in the middle of compiling


async def _show(daemon: Daemon, job: Job, root: Path, end: float) -> str | None:
    """Tell what happens, until `end`. Returns why the demonstration failed, if it did."""
    import anyio.to_thread

    from dumpwatch.cli import report

    click.echo(f"\nTraining a small network whose learning-rate schedule has a slip. It dumps into {plain(str(root))}")
    click.echo(f"Watch it at {click.style(daemon.url, bold=True)}\n")
    # A first start compiles for longer than the job stays healthy.
    await anyio.to_thread.run_sync(job.rehearse, abandon_on_cancel=True)
    job.start()
    while True:
        status = next(run.status for run in daemon.overview().runs if run.root == str(root))
        caught = [each for each in status.incidents if each.kind == "non_finite"]
        # The story is whole once the fault has had a step or two to spread.
        if caught and status.ranks[0].iteration > caught[0].iteration + 2:
            break
        if job.error:
            return f"the demo cannot write into {root}: {job.error.strerror}; set TMPDIR to a folder with 50 MB free"
        if job.dumped_at and time.monotonic() > job.dumped_at + PATIENCE_SECONDS:
            return "the demo's fault was not caught; if --config is not the cause, please report this"
        await anyio.sleep(0.05)
    lines = ["", *report.of_incident(caught[0]), "", f"Checked {report.extent(status)}."]
    if status.last_good_iteration is not None:
        lines[-1] += f" Last good iteration: {status.last_good_iteration}."
    click.echo("\n".join(lines))
    if end == math.inf:
        click.echo(f"The whole story is at {click.style(daemon.url, bold=True)} until you press Ctrl-C.")
    await anyio.sleep(max(0, end - time.monotonic()))
    return None
