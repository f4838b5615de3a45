"""`dumpwatch probe`."""

from importlib import resources

import click


@click.command("probe")
def command() -> None:
    """Print the probe, one file to put beside a training script."""
    click.echo(resources.files("dumpwatch").joinpath("probe.py").read_bytes(), nl=False)
