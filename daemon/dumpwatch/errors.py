"""Errors that are the user's to mend, and how users' text is shown.

Each message names the file or setting, the cause and the remedy.
"""

import json
import logging
import os
import re
import traceback
import unicodedata

_UNSEEN = ("Cc", "Cf", "Cs", "Zl", "Zp")
"""Unicode's categories of controls, of marks such as those that reverse text, of surrogates and of line breaks."""
_UNUSUAL = re.compile("[^ -~]")
_BEYOND_ASCII = re.compile("[^\0-~]")


class DumpwatchError(Exception):
    """Shown as one line, with no traceback."""

    exit_status = 2


class ConfigError(DumpwatchError):
    """A setting or an argument is wrong."""


class UnavailableError(DumpwatchError):
    """Something is lacking that may be there in a moment, so a service manager should try again."""

    exit_status = os.EX_TEMPFAIL


class StateError(DumpwatchError):
    """The state folder cannot be used."""


class UnreadableError(DumpwatchError):
    """A file of a dump is malformed or past a limit. The message is the reason, without the path."""


class IncompleteError(UnreadableError):
    """A file is shorter than it claims to be. Its writer may not have finished."""


def internal(error: BaseException) -> str:
    """One line about an error that is ours, and not the user's."""
    places = [f" in {os.path.basename(at.filename)}:{at.lineno}" for at in traceback.extract_tb(error.__traceback__)]
    return plain(f"an internal error ({type(error).__name__}: {str(error)[:300]}{''.join(places[-1:])})")


def printable(name: str) -> str:
    """A file name as valid Unicode: JSON, SQLite and Prometheus all reject the surrogates of `os.listdir`."""
    return name if name.isascii() else os.fsencode(name).decode(errors="backslashreplace")


def plain(text: str) -> str:
    """A user's text with its control characters spelt out, so that a node name cannot drive the terminal."""
    return text if text.isprintable() else _UNUSUAL.sub(lambda m: ascii(m[0])[1:-1] if _is_unseen(m) else m[0], text)


def plain_lines(text: str) -> str:
    """The same for a text of several lines, such as a traceback."""
    return "\n".join(map(plain, text.split("\n")))


def plain_json(encoded: bytes) -> bytes:
    """The same JSON value, with the control characters that its encoder let through written as escapes."""
    if encoded.isascii() and b"\x7f" not in encoded:
        return encoded
    return _BEYOND_ASCII.sub(lambda m: json.dumps(m[0])[1:-1] if _is_unseen(m) else m[0], encoded.decode()).encode()


def _is_unseen(character: re.Match[str]) -> bool:
    return unicodedata.category(character[0]) in _UNSEEN


class PlainFormatter(logging.Formatter):
    """One line for each message, whatever a name in it holds."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        return plain(super().formatMessage(record))

    def format(self, record: logging.LogRecord) -> str:
        return plain_lines(super().format(record))
