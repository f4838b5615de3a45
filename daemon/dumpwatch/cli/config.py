"""`dumpwatch config`."""

import os

import click

from dumpwatch import shipped
from dumpwatch.amounts import count
from dumpwatch.cli.output import plain

EXAMPLES = {
    "dumpwatch": "dumpwatch.toml",
    "mindinsight": "mindinsight.toml",
    "rules": "prometheus/rules.yml",
    "prometheus": "prometheus/prometheus.yml",
    "alertmanager": "prometheus/alertmanager.yml",
    "grafana": "grafana/dashboard.json",
}


@click.group("config")
def command() -> None:
    """Print an example configuration, or validate one."""


@command.command()
@click.argument("name", type=click.Choice(list(EXAMPLES)), default="dumpwatch")
def example(name: str) -> None:
    """Print the commented example, or another file that ships with dumpwatch."""
    click.echo(shipped.path(f"config/{EXAMPLES[name]}").read_text("utf-8"), nl=False)


@command.command()
@click.argument("file", type=click.Path(readable=False))
def check(file: str) -> None:
    """Validate FILE without starting the daemon."""
    from dumpwatch import config
    from dumpwatch.errors import printable

    settings = config.load(file)
    click.echo(f"Valid: {count(len(settings.runs), 'run')}, {count(len(settings.watchpoints), 'watchpoint')}")
    for run in settings.runs:
        absent = "" if run.is_glob or os.path.isdir(run.path) else " (not there yet)"
        click.echo(plain(printable(f"  run {run.name or '*'}: {run.path}{absent}")))
    for watchpoint in settings.watchpoints:
        click.echo(plain(f"  watchpoint {watchpoint.name}: {watchpoint.condition}, {watchpoint.severity}"))
