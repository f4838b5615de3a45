"""Turns steps into the frames of one file."""

from __future__ import annotations

import functools
import json
import linecache
import struct
import sys
import zlib
from array import array
from typing import Any

from . import format
from .records import Key, Section, Series, Stack, Step

MAX_CACHED_FORMS = 256
MAX_CODE = 200

_as_json = json.JSONEncoder(separators=(",", ":")).encode


def frame(kind: bytes, content: bytes) -> bytes:
    return format.FRAME.pack(kind, len(content), zlib.crc32(content)) + content


class Encoder:
    """Names and forms are declared before their first use, so a file can be read without any other."""

    def __init__(self) -> None:
        self._keys: dict[Key, int] = {}
        self._stacks: dict[Stack, int] = {}
        self._descriptions: dict[int, int] = {}
        """By the number of a key: a hash of what was last declared about it."""
        self._forms: dict[int, int] = {}
        """By a hash of the form: its number."""
        self._cached: dict[tuple[object, ...], int] = {}
        """The same by the series themselves, which spares an ordinary step all of the above."""
        self._new: dict[str, list[str]] = {}
        """By table: the declarations that are yet to be written. As JSON they take a fraction of the memory."""

    def encode(self, step: Step) -> tuple[bytes, dict[str, bytes]]:
        """The step's frames, and its tensor files by name."""
        sections, files, start = step.sections(), {}, 0
        for section in sections:
            for (row, suffix), kept in (section.files or {}).items():
                files[format.kept_stem(step.iteration, start + row) + suffix] = kept
            start += len(section.series)
        forms = [self._form(section) for section in sections]
        content = [format.STEP_HEAD.pack(step.iteration, step.time, len(forms)), struct.pack(f"<{len(forms)}I", *forms)]
        frames = frame(format.STEP, b"".join(content + [_little_endian(section.values) for section in sections]))
        if self._new:
            tables = ",".join(f'"{table}":[{",".join(entries)}]' for table, entries in self._new.items())
            frames = frame(format.NAMES, f"{{{tables}}}".encode()) + frames
            self._new = {}
        return frames, files

    def _form(self, section: Section) -> int:
        known = (section.series, section.columns, section.values.typecode)
        if (number := self._cached.get(known)) is not None:
            return number
        layouts: dict[object, int] = {}
        form = {
            "columns": section.columns,
            "type": {"f": "float32", "d": "float64"}[section.values.typecode],
            "series": [self._declare(each) for each in section.series],
            "layout": [layouts.setdefault((each.dtype, each.shape), len(layouts)) for each in section.series],
            "layouts": list(layouts),
        }
        number = self._number(self._forms, hash(_as_json(form)), "forms", form)
        if len(self._cached) >= MAX_CACHED_FORMS:
            self._cached.clear()
        if section.columns != format.STATISTICS:  # rows that were measured one by one have series of their own
            self._cached[known] = number
        return number

    def _declare(self, series: Series) -> int:
        number = self._key(series.key)
        about = {name: self._plain(name, value) for name, value in series.about.items()}
        declaration = _as_json({"key": number, **about})
        if self._descriptions.get(number) != hash(declaration):
            self._descriptions[number] = hash(declaration)
            self._new.setdefault("series", []).append(declaration)
        return number

    def _plain(self, name: str, value: Any) -> Any:
        """With numbers in the place of keys and stacks."""
        if name == "stack":
            if value not in self._stacks:
                lines = [(path, line, _code_at(path, line)) for path, line in value]
                self._number(self._stacks, value, "stacks", lines)
            return self._stacks[value]
        if name == "feeders":
            return [self._plain("", each) for each in value]
        return self._key(value) if isinstance(value, Key) else value

    def _key(self, key: Key) -> int:
        return self._number(self._keys, key, "keys", key)

    def _number(self, numbers: dict[Any, int], identity: object, table: str, declaration: object) -> int:
        if identity not in numbers:
            numbers[identity] = len(numbers)
            self._new.setdefault(table, []).append(_as_json(declaration))
        return numbers[identity]


@functools.lru_cache(4096)
def _code_at(path: str, line: int) -> str:
    lines = zlib.decompress(_packed_source(path)).split(b"\n", line)
    return lines[line - 1].decode(errors="replace").strip()[:MAX_CODE] if 0 < line <= len(lines) else ""


@functools.lru_cache(1024)
def _packed_source(path: str) -> bytes:
    """As it was when it was first read, since the user may edit it later. Unpacked, libraries take megabytes."""
    was_cached = path in linecache.cache
    source = "".join(linecache.getlines(path))
    if not was_cached:
        linecache.cache.pop(path, None)
    return zlib.compress(source.encode(errors="replace"), 1)


def _little_endian(values: array[float]) -> bytes:
    if sys.byteorder == "big":
        values = values[:]
        values.byteswap()
    return values.tobytes()
