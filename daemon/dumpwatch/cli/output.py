"""Printing that every command shares."""

import click

from dumpwatch.errors import plain as plain
from dumpwatch.errors import plain_json

DEFAULT_ADDRESS = "127.0.0.1:19470"

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
config_option = click.option("--config", "config_file", type=click.Path(readable=False), help="A TOML configuration.")


def print_json(value: object) -> None:
    import msgspec

    click.echo(plain_json(msgspec.json.format(msgspec.json.encode(value))))
