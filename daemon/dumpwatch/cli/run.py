"""`dumpwatch run`."""

import os
import signal
import socket
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from dumpwatch.cli.output import DEFAULT_ADDRESS, config_option

F = TypeVar("F", bound=Callable[..., Any])

_OPTIONS = (
    config_option,
    click.option(
        "--state-dir",
        type=click.Path(path_type=Path, readable=False),
        help="Where state and snapshots are kept.  [default: $STATE_DIRECTORY, or ~/.local/state/dumpwatch/HOST]",
    ),
    click.option("--web.listen-address", "address", metavar="HOST:PORT", default=DEFAULT_ADDRESS, show_default=True),
    click.option(
        "--web.config.file", "web_config", type=click.Path(readable=False), help="TLS and passwords, in YAML."
    ),
)


def daemon_options(function: F) -> F:
    for option in reversed(_OPTIONS):
        function = option(function)
    return function


def hold_signals() -> list[int]:
    """Note signals from now on. Left alone, SIGUSR1 and SIGHUP would kill the process while it imports."""
    held: list[int] = []
    for number in (signal.SIGUSR1, signal.SIGHUP, signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, _: held.append(number))
    return held


def default_state_dir() -> Path:
    if given := os.environ.get("STATE_DIRECTORY"):
        return Path(given.split(":")[0])
    # Cluster homes are shared, and a database must have one writer.
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "dumpwatch", socket.gethostname())


@click.command("run")
# Not of type Path, which would look at each folder and hang on a dead file server.
@click.argument("dump_dirs", metavar="[DUMP_DIR]...", nargs=-1, shell_complete=click.Path().shell_complete)
@daemon_options
def command(
    dump_dirs: tuple[str, ...], config_file: str | None, state_dir: Path | None, address: str, web_config: str | None
) -> None:
    """Watch captures, logs or dumps, and serve a web page and metrics.

    SIGUSR1 writes a snapshot, SIGHUP reloads the configuration, and SIGTERM stops.
    """
    held = hold_signals()
    from dumpwatch import service

    state = state_dir or default_state_dir()
    code = service.serve(service.Options(dump_dirs, config_file, state, address, web_config), held)
    sys.stdout.flush()
    os._exit(code)  # a thread may be stuck on a dead file server, or in the middle of compiling
