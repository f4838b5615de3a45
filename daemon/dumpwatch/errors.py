"""Errors that are the user's to mend. Each message names the file or setting, the cause and the remedy."""

import os

_CONTROL = {code: repr(chr(code))[1:-1] for code in (*range(32), *range(127, 160))}


class DumpwatchError(Exception):
    """Shown as one line, with no traceback."""


class ConfigError(DumpwatchError):
    """A setting or an argument is wrong."""


class StateError(DumpwatchError):
    """The state folder cannot be used."""


class UnreadableError(DumpwatchError):
    """A file of a dump is malformed or past a limit. The message is the reason, without the path."""


class IncompleteError(UnreadableError):
    """A file is shorter than it claims to be. Its writer may not have finished."""


def printable(name: str) -> str:
    """A file name as valid Unicode: JSON, SQLite and Prometheus all reject the surrogates of `os.listdir`."""
    return name if name.isascii() else os.fsencode(name).decode(errors="backslashreplace")


def plain(text: str) -> str:
    """A user's text with its control characters spelt out, so that a node name cannot drive the terminal."""
    return text.translate(_CONTROL)
