"""Printing that every command shares."""

import contextlib
import sys
from collections.abc import Callable, Iterator

import click

from dumpwatch.errors import plain as plain
from dumpwatch.errors import plain_json

DEFAULT_ADDRESS = "127.0.0.1:19470"

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
config_option = click.option("--config", "config_file", type=click.Path(readable=False), help="A TOML configuration.")


def print_json(value: object) -> None:
    import msgspec

    click.echo(plain_json(msgspec.json.format(msgspec.json.encode(value))))


@contextlib.contextmanager
def progress_bar() -> Iterator[Callable[[str, int, int], None]]:
    """Tell it what is being done, how much of that is done, and how much there is. It shows only on a terminal."""
    if not sys.stderr.isatty():
        yield lambda *_: None
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    with Progress(
        *Progress.get_default_columns(), MofNCompleteColumn(), console=Console(stderr=True), transient=True
    ) as bar:
        task = bar.add_task("", total=None)
        yield lambda what, done, total: bar.update(task, description=what, completed=done, total=total)
