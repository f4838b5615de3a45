"""The command line. Commands import the heavy libraries only when they run, so that `--help` is instant."""

import atexit
import gc
import importlib
import logging
import os
import signal
import sys
import traceback
from typing import Any

import click

from dumpwatch import __version__
from dumpwatch.errors import DumpwatchError, PlainFormatter, internal, plain, plain_lines, printable

COMMANDS = (
    "capture",
    "run",
    "check",
    "compare",
    "status",
    "history",
    "stats",
    "pipeline",
    "snapshot",
    "demo",
    "config",
    "systemd-unit",
    "probe",
)
"""Each is the `command` of the module of the same name in this package."""
UNCHECKED = 3
"""The exit status after an internal error. Python's own is 1, which here means a fault in the run."""


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"{__name__}.{cmd_name.replace('-', '_')}").command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except DumpwatchError as error:
            click.echo(f"dumpwatch: {plain(printable(str(error)))}", err=True)
            ctx.exit(error.exit_status)
        except (click.exceptions.Exit, click.exceptions.NoArgsIsHelpError):
            raise
        except click.ClickException as error:  # it may quote a file name that the shell filled in
            error.message = plain(error.message)  # type: ignore[misc]
            raise
        except (KeyboardInterrupt, click.Abort):  # click would exit with 1 here and on a closed pipe
            ctx.exit(128 + signal.SIGINT)
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more as it ends
            ctx.exit(128 + signal.SIGPIPE)
        except Exception as error:
            click.echo(plain_lines(traceback.format_exc()), err=True, nl=False)
            click.echo(f"dumpwatch: stopped by {internal(error)}; please report this", err=True)
            ctx.exit(UNCHECKED)


@click.group("dumpwatch", cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def main() -> None:
    """Watch a training job through its capture, log or dump, and name where a fault began."""
    # Readers make many small objects at once and no cycles, so the default of 700 only wastes time.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)  # or Python would search all objects for cycles several times as it ends
    assert logging.lastResort
    logging.lastResort.setFormatter(PlainFormatter())
