"""Printing that every command shares."""

import click

_CONTROL = {code: repr(chr(code))[1:-1] for code in (*range(32), *range(127, 160))}

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def plain(text: str) -> str:
    """A user's text with its control characters spelt out, so that a node name cannot drive the terminal."""
    return text.translate(_CONTROL)


def print_json(value: object) -> None:
    import msgspec

    click.echo(msgspec.json.format(msgspec.json.encode(value)))
