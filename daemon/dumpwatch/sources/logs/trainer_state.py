"""Reads `trainer_state.json`, in which the Trainer of Hugging Face keeps all that it has logged so far."""

import glob
import json
import os
import re
import zlib

import numpy as np

from dumpwatch import files
from dumpwatch.errors import IncompleteError, UnreadableError, printable
from dumpwatch.files import Stamp
from dumpwatch.sources.logs.values import MAX_STEP, VALUE, TagTable, Values

NAME = "trainer_state.json"
MAX_BYTES = 64 << 20

_CHECKPOINT = re.compile(r"(?:tmp-)?checkpoint-([0-9]{1,18})")


def output_folder(path: str) -> str:
    """The folder of the job that saved this file."""
    folder = os.path.dirname(path)
    return os.path.dirname(folder) if _CHECKPOINT.fullmatch(os.path.basename(folder)) else folder


def saved_at(path: str) -> int:
    """The step of its checkpoint. A state outside one was saved at the end."""
    match = _CHECKPOINT.fullmatch(os.path.basename(os.path.dirname(path)))
    return int(match[1]) if match else MAX_STEP


def checkpoints(folder: str) -> dict[str, int]:
    """By the path of each checkpoint in a job's output folder: its step."""
    states = glob.glob(f"checkpoint-*/{NAME}", root_dir=folder)
    return {
        printable(os.path.join(folder, os.path.dirname(each))): at
        for each in states
        if (at := saved_at(each)) < MAX_STEP
    }


class History:
    """One file's values. Their `offset` is their place, and their `time` the file's."""

    def __init__(self, path: str, stamp: Stamp, tags: TagTable) -> None:
        """Raises OSError or UnreadableError."""
        self.stamp = stamp
        logged = [
            (entry["step"], key, value)
            for entry in _entries(files.text(files.read_bytes(path, MAX_BYTES), "backslashreplace"))
            for key, value in entry.items()
            if type(value) is float and key != "step"
        ]
        steps, keys, numbers = zip(*logged, strict=True) if logged else ((), (), ())
        places = {key: place for place, key in enumerate(dict.fromkeys(keys))}
        self.values: Values = np.empty(len(logged), VALUE)
        self.values["step"], self.values["value"] = np.clip(steps, 0, MAX_STEP), numbers
        self.values["tag"] = tags.number(places)[list(map(places.__getitem__, keys))]
        self.values["time"], self.values["offset"] = self.stamp.modified / 1e9, range(len(logged))

    def __len__(self) -> int:
        return len(self.values)

    def digest(self, count: int) -> int:
        """Of the first values. A later checkpoint of the same launch has the same."""
        first = self.values[:count]
        return zlib.crc32(first["value"].tobytes(), zlib.crc32(first["step"].tobytes()))

    def goes_on_from(self, count: int, digest: int) -> bool:
        return count <= len(self) and self.digest(count) == digest


def _entries(text: str) -> list[dict[str, float]]:
    try:
        state = json.loads(text, parse_int=float)  # the standard library takes the bare NaN that the Trainer writes
    except json.JSONDecodeError as error:
        if not text.rstrip().endswith("}") or error.pos >= len(text.rstrip()):
            raise IncompleteError("the JSON is cut off") from None
        raise UnreadableError(f"it is not JSON: {error}") from None
    except RecursionError:
        raise UnreadableError("the JSON is nested too deeply") from None
    entries = state.get("log_history") if isinstance(state, dict) else None
    if not isinstance(entries, list):
        raise UnreadableError("it has no list `log_history`, so it is not the Trainer's")
    for place, entry in enumerate(entries):
        if not (isinstance(entry, dict) and type(entry.get("step")) is float and entry["step"].is_integer()):
            raise UnreadableError(f"entry {place} of `log_history` has no `step` that is a whole number")
    return entries
