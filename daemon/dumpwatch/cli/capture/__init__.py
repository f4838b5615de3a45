"""`dumpwatch capture`."""

import contextlib
import glob
import os
import sys
import tempfile
import threading
import time
from pathlib import Path

import click

from dumpwatch.capture import session
from dumpwatch.capture.settings import Settings, parse_steps
from dumpwatch.cli.capture import job
from dumpwatch.cli.capture.watcher import Watcher, Wishes
from dumpwatch.cli.output import config_option, plain
from dumpwatch.errors import printable

LOOK_SECONDS = 2.0
NO_TRAINING = (
    "no training was seen, so nothing was checked. The capture needs a Python 3.9+ process that runs a backward pass "
    "in a supported framework, and that keeps this command's environment, PYTHONPATH included (so no `python -I`)."
)


def _steps(context: click.Context, option: click.Parameter, text: str) -> tuple[range, ...]:
    try:
        return parse_steps(text)
    except ValueError as error:
        raise click.BadParameter(str(error)) from error


@click.command("capture")
@click.argument("folder", metavar="DIR", shell_complete=click.Path().shell_complete)
@click.argument("words", metavar="-- COMMAND...", nargs=-1, required=True)
@click.option("--no-watch", is_flag=True, help="Only write, as for a daemon that watches DIR.")
@click.option("--trace", metavar="STEPS", default="", callback=_steps, help="Record every operator, as of 0-2,500.")
@click.option("--web.listen-address", "address", metavar="HOST:PORT", help="Also serve the page and the metrics.")
@click.option("--web.config.file", "web_config", type=click.Path(readable=False), help="TLS and passwords, in YAML.")
@config_option
@click.option(
    "--state-dir",
    type=click.Path(path_type=Path, readable=False),
    help="Keep the daemon's state and its snapshots here.  [default: they are temporary]",
)
def command(
    folder: str,
    words: tuple[str, ...],
    no_watch: bool,
    trace: tuple[range, ...],
    address: str | None,
    web_config: str | None,
    config_file: str | None,
    state_dir: Path | None,
) -> None:
    """Run an unchanged training command, record its steps in DIR, and report what goes wrong.

    It passes on the command's streams and signals, and exits with its status.
    """
    has_wishes = bool(address or web_config or config_file or state_dir)
    if no_watch and has_wishes:
        raise click.UsageError("--no-watch leaves nothing to serve, configure or keep state for; drop one or the other")
    if not folder or sys.argv[-len(words) - 2 :] == ["--", folder, *words]:
        raise click.BadParameter("must name a folder, and stand before the `--`", param_hint="DIR")
    folder, began = os.path.abspath(folder), time.time()
    with tempfile.TemporaryDirectory(prefix="dumpwatch-", ignore_cleanup_errors=True) as notes:
        wishes = Wishes(folder, config_file, state_dir or Path(notes, "state"), address, web_config, began)
        watcher = None if no_watch else Watcher(wishes)
        # What the user asked of the watcher must be known to work before a long job begins.
        if watcher and has_wishes and not watcher.has_started():
            sys.exit(2)
        status = job.run(words, Settings(folder, trace, notes).environment())
        trained = any(Path(notes).glob(f"*.{session.TRAINED}"))
        reasons = sorted({file.read_text(errors="replace") for file in Path(notes).glob(f"*.{session.SWITCHED_OFF}")})
        trained = trained or (not reasons and _has_new_launch(folder, began))
        with contextlib.suppress(KeyboardInterrupt, OSError):
            if watcher:
                watcher.finish(reports=trained, is_whole=not reasons)
            if reasons:
                _say(f"UNCHECKED: the capture switched itself off before the job ended: {'; '.join(reasons[:3])}")
            elif not trained:
                _say(NO_TRAINING)
    sys.exit(status)


def _say(text: str) -> None:
    click.echo(f"dumpwatch: {plain(printable(text))}", err=True)


def _has_new_launch(folder: str, began: float) -> bool:
    """The job may have run on other hosts, which leave no note here. The folder may hang."""
    found: list[str] = []

    def look() -> None:
        with contextlib.suppress(OSError):
            found.extend(p for p in glob.glob(f"{glob.escape(folder)}/launch_*") if os.path.getmtime(p) >= began)

    thread = threading.Thread(target=look, daemon=True)
    thread.start()
    thread.join(LOOK_SECONDS)
    return bool(found)
