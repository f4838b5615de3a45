"""Turns a table of a configuration file into a struct, with errors that name the key."""

import difflib
import functools
import math
import re
from collections.abc import Iterable
from typing import Any, TypeVar

import msgspec

from dumpwatch.errors import ConfigError

T = TypeVar("T")

MAX_NUMBERS = 100_000


class Section(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Base of every table of the configuration. `__post_init__` may raise ValueError to refuse a value."""


def nearest(word: str, choices: Iterable[str]) -> str:
    """The end of a message about a misspelt word: the closest choice, or else all of them."""
    known = sorted(choices)
    close = difflib.get_close_matches(word.strip().lower(), known, n=1, cutoff=0.5)
    return f"did you mean {close[0]!r}?" if close else f"use one of: {', '.join(known)}"


def convert(raw: object, kind: type[T], where: str = "") -> T:
    """Validate `raw`, the table at the dotted key `where`, as a `kind`."""
    _check(raw, msgspec.inspect.type_info(kind), where)
    try:
        return msgspec.convert(raw, kind)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at `$")
        key = (where + place.rstrip("`")).lstrip(".")
        raise ConfigError(f"{key}: {problem}" if key else problem) from error


def _check(raw: Any, kind: msgspec.inspect.Type, where: str) -> None:
    """Refuse what msgspec lets through (NaN) or reports without a remedy (unknown keys and words)."""
    match kind:
        case msgspec.inspect.Metadata():
            _check(raw, kind.type, where)
        case msgspec.inspect.UnionType():
            for member in kind.types:
                _check(raw, member, where)
        case msgspec.inspect.StructType() if isinstance(raw, dict):
            fields = {field.encode_name: field.type for field in kind.fields}
            for key, value in raw.items():
                place = f"{where}.{key}".lstrip(".")
                if key not in fields:
                    raise ConfigError(f"{place}: unknown key; {nearest(str(key), fields)}")
                _check(value, fields[key], place)
        case msgspec.inspect.CollectionType() if isinstance(raw, list):
            for index, item in enumerate(raw):
                _check(item, kind.item_type, f"{where}[{index}]")
        case msgspec.inspect.CollectionType() if isinstance(raw, dict):
            raise ConfigError(f"{where}: this is a list of tables; write [[{where}]], with double brackets")
        case msgspec.inspect.LiteralType() if isinstance(raw, str) and raw not in kind.values:
            raise ConfigError(f"{where}: unknown value {raw!r}; {nearest(raw, map(str, kind.values))}")
        case msgspec.inspect.FloatType() if isinstance(raw, float) and not math.isfinite(raw):
            raise ConfigError(f"{where}: {raw} is no limit; give a finite number")


Numbers = int | str | tuple[int, ...]
"""Ranks or graphs as people write them: `3`, `"0-7,16"` or `[0, 1]`."""


def numbers(spec: Numbers) -> frozenset[int]:
    """The members of `spec`. Raises ValueError."""
    found: set[int] = set()
    for part in map(str, spec) if isinstance(spec, tuple) else str(spec).split(","):
        match = re.fullmatch(r"\s*(\d{1,9})\s*(?:-\s*(\d{1,9})\s*)?", part)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not span or len(found) + len(span) > MAX_NUMBERS:
            raise ValueError(f'{spec!r} is not a list of at most {MAX_NUMBERS} numbers such as "0-7,16"')
        found.update(span)
    if not found:
        raise ValueError('an empty list selects nothing; write numbers such as "0-7,16"')
    return frozenset(found)


@functools.lru_cache
def size_bytes(spec: int | str) -> int:
    """A size such as `"200 GiB"` or `"1.5GB"` in bytes. Raises ValueError."""
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgtp])(i?))?b?\s*", str(spec).lower())
    if not match:
        raise ValueError(f'{spec!r} is not a size; write it like "200 GiB"')
    power = " kmgtp".index(match[2] or " ")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)
