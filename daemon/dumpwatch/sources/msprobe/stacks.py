"""The files beside `dump.json` that say where each call was made, and what else a call was given."""

import os
import re

import msgspec

from dumpwatch.errors import UnreadableError
from dumpwatch.files import read_bytes, text
from dumpwatch.roles import Frame
from dumpwatch.sources.msprobe import dump_json
from dumpwatch.sources.msprobe.names import forward_name

FILES = STACKS, MODULES = "stack.json", "construct.json"
MAX_SIDE_FILE_BYTES = 64 << 20
_FRAME = re.compile(r"File (.*?), line (\d{1,9}), in [^\n]*\n?(.*)", re.DOTALL)


def frames(folder: str, node: str) -> list[Frame]:
    """From `stack.json`, which lists frames by name, or groups the names that share them."""
    wanted = forward_name(node)
    stacks = _side_file(os.path.join(folder, STACKS))
    stack = stacks.get(wanted)
    if stack is None:
        groups = (group for group in stacks.values() if isinstance(group, list) and len(group) == 2)
        stack = next((shared for names, shared in groups if isinstance(names, list) and wanted in names), None)
    if not isinstance(stack, list):
        return []
    matches = (_FRAME.match(entry[:4096]) for entry in stack if isinstance(entry, str))
    return [Frame(match[1], int(match[2]), match[3].strip()) for match in matches if match]


def enclosing(folder: str, node: str) -> str | None:
    """From `construct.json`: the module that a call ran inside."""
    parent = _side_file(os.path.join(folder, MODULES)).get(node)
    if isinstance(parent, list) and parent:
        parent = parent[0]
    return parent if isinstance(parent, str) else None


def arguments(folder: str, node: str) -> dict[str, str]:
    """From `dump.json`, in which a value that is no tensor has only a `type` and a `value`."""
    try:
        record = dump_json.record(text(read_bytes(os.path.join(folder, "dump.json"), dump_json.MAX_BYTES)), node)
    except (OSError, UnreadableError):
        return {}
    by_place, by_name = record.get("input_args"), record.get("input_kwargs")
    given = [
        *(enumerate(by_place) if isinstance(by_place, list) else ()),
        *(by_name.items() if isinstance(by_name, dict) else ()),
    ]
    return {str(name): repr(value) for name, each in given if (value := _plain_value(each)) is not None}


def _plain_value(given: object) -> object:
    if isinstance(given, list):
        values = tuple(each.get("value") if isinstance(each, dict) else None for each in given)
        return None if None in values or not values else values
    return given.get("value") if isinstance(given, dict) else None


def _side_file(path: str) -> dict[str, object]:
    try:
        return msgspec.json.decode(text(read_bytes(path, MAX_SIDE_FILE_BYTES)), type=dict[str, object])
    except (OSError, UnreadableError, ValueError, RecursionError, msgspec.DecodeError):
        return {}
