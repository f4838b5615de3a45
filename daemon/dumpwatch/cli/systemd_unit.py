"""`dumpwatch systemd-unit`."""

import os
import re
import sys

import click

from dumpwatch import shipped


@click.command("systemd-unit")
@click.option("--read-all-users", is_flag=True, help="Print the drop-in for reading every user's dumps instead.")
def command(read_all_users: bool) -> None:
    """Print the systemd unit for this installation."""
    name = "read-all-users.conf" if read_all_users else "dumpwatch@.service"
    script = os.path.abspath(sys.argv[0])
    program = [script] if os.path.basename(script) == "dumpwatch" else [sys.executable, "-m", "dumpwatch"]
    text = shipped.path(f"systemd/{name}").read_text("utf-8")
    click.echo(text.replace("/usr/local/bin/dumpwatch", " ".join(map(_quoted, program))), nl=False)


def _quoted(word: str) -> str:
    escaped = re.sub(r'["\\]', r"\\\g<0>", word).replace("%", "%%")
    return word if re.fullmatch(r"[\w/.+-]+", word) else f'"{escaped}"'
