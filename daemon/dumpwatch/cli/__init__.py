"""The command line. Commands import the heavy libraries only when they run, so that `--help` is instant."""

import gc
import importlib
from typing import Any

import click

from dumpwatch import __version__
from dumpwatch.errors import DumpwatchError, plain, printable

COMMANDS = (
    "run",
    "check",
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
            ctx.exit(2)


@click.group("dumpwatch", cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def main() -> None:
    """Watch tensor dumps and name the operator where a fault began."""
    # Readers make many small objects at once and no cycles, so the default of 700 only wastes time.
    gc.set_threshold(50_000)
