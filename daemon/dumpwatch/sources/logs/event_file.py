"""Reads the numbers of one event file, from an offset on."""

import ctypes
import functools
import os
import re
import zlib
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dumpwatch import files
from dumpwatch.sources.logs.values import VALUE, TagTable, Values
from dumpwatch.stats import compiled
from dumpwatch.stats.kernels.event_records import HEADER_BYTES, MAX_TAGS, TAG_SLOTS, Events

MAX_RECORD_BYTES = 64 << 20
BYTES_PER_VALUE = 48
"""About what a record with one number takes."""
_LEAST_READ = 1 << 18
_FINGERPRINT_BYTES = 24
"""These hold the time at which the file was begun."""

_TENSORBOARD = re.compile(
    r"tfevents(?:\.([0-9]{1,12})\.(.*?)(?:\.([0-9]{1,9})\.([0-9]{1,9})(?:[^0-9.].*|\.\D.*)?)?\Z)?"
)
_MINDSPORE = re.compile(r"events\.out\.events\.summary\.([0-9]{1,12})\.(?:([0-9]{1,6})\.)?(.*)")
_BESIDE_A_LOG = ("_lineage", ".profile-empty", ".sagemaker-uploaded", ".sagemaker-uploading", ":Zone.Identifier")
_TENSORBOARD_FIELDS = {"float_field": 2, "tensor_field": 8, "session_field": 7}
_MINDSPORE_FIELDS = {"float_field": 3}


class Name(NamedTuple):
    """What a file's name says."""

    begun: int = 0
    """In seconds since 1970."""
    process: str = ""
    """The host, and the process id if there is one."""
    number: int = -1
    """How many event files the process had opened before."""
    rank: int | None = None


def named(name: str) -> Name | None:
    """None for a file that is no event file. A hidden one is a copy in the making."""
    if "events" not in name or name[0] == "." or name.endswith(_BESIDE_A_LOG):
        return None
    if match := _MINDSPORE.search(name):
        return Name(int(match[1]), match[3], rank=int(match[2] or 0))
    if match := _TENSORBOARD.search(name):
        return Name(int(match[1] or 0), f"{match[2]}.{match[3]}", int(match[4] or -1))
    return None


class Chunk(NamedTuple):
    values: Values
    end: int
    """Where to go on after them."""
    more: bool
    """Whether there is more to be had at once."""
    fault: str | None
    """What was passed over."""
    tail: str | None
    """Why the file's last bytes cannot be read, which may change as it grows."""


def fingerprint(path: str) -> int:
    """Differs if the file was begun again; 0 while it is too short. Raises OSError or UnreadableError."""
    with files.open_regular(path) as file:
        head = file.read(_FINGERPRINT_BYTES)
    return zlib.crc32(head) + 1 if len(head) == _FINGERPRINT_BYTES else 0


def read(path: str, offset: int, size: int, wanted: int, tags: TagTable) -> Chunk:
    """About `wanted` values from the first `size` bytes. Raises OSError or UnreadableError."""
    fields = _MINDSPORE_FIELDS if _MINDSPORE.search(os.path.basename(path)) else _TENSORBOARD_FIELDS
    with files.open_regular(path) as file:
        left = max(min(files.stamp(file.fileno()).size, size) - offset, 0)
        data = os.pread(file.fileno(), min(max(wanted * BYTES_PER_VALUE, _LEAST_READ), left), offset)
        events, values = _parse(data, wanted, fields, tags)
        if events.lost and not events.done and len(data) < left:  # the search for a record ends at the limit of one
            data = os.pread(file.fileno(), min(MAX_RECORD_BYTES + 2 * HEADER_BYTES, left), offset)
            events, values = _parse(data, wanted, fields, tags)
        elif not events.done and len(data) < events.needed <= min(left, MAX_RECORD_BYTES):
            data = os.pread(file.fileno(), events.needed, offset)
            events, values = _parse(data, wanted, fields, tags)
    values["offset"] += offset
    end, has_all = offset + events.done, len(data) >= left
    fault = f"the record at byte {offset + events.corrupt:,} is corrupt" if events.corrupt >= 0 else None
    if events.lost and events.done and not has_all:
        return Chunk(values, end, True, fault if events.corrupt < events.done else None, None)
    if events.lost:
        # A network file system may show zeros in place of bytes that are still on their way.
        rest = f"from byte {end:,} on it holds no sound record, so it is corrupt or no event file"
        return Chunk(values, end, False, fault if events.corrupt < events.done else None, rest)
    if MAX_RECORD_BYTES < events.needed <= left - events.done:
        fault = fault or f"the record at byte {end:,} is larger than the limit of {MAX_RECORD_BYTES >> 20} MiB"
        return Chunk(values, end + events.needed, True, fault, None)
    left -= events.done
    is_cut = 0 < left < max(events.needed, HEADER_BYTES)
    tail = f"its last record, at byte {end:,}, is cut off" if is_cut else None
    return Chunk(values, end, left > 0 and not is_cut, fault, tail)


def _parse(data: bytes, wanted: int, fields: dict[str, int], tags: TagTable) -> tuple[Events, Values]:
    values, spans = np.empty(wanted + MAX_TAGS, VALUE), np.empty((MAX_TAGS, 2), np.int64)
    slots = np.zeros(TAG_SLOTS, np.int16)
    arrays = {"data": np.frombuffer(data, np.uint8), "values": values, "tags": spans, "slots": slots}
    addresses = {name: array.ctypes.data for name, array in (arrays | {"crc_table": _crc_table()}).items()}
    events = Events(size=len(data), wanted=wanted, corrupt=-1, **addresses, **fields)
    compiled.kernel("events", "read_numbers").run(ctypes.addressof(events))
    names = (data[at : at + size].decode(errors="backslashreplace") for at, size in spans[: events.tag_count].tolist())
    values = values[: events.count]
    values["tag"] = tags.number(names)[values["tag"]]
    return events, values


@functools.cache
def _crc_table() -> NDArray[np.int64]:
    """Line N has the CRC-32C of each byte, followed by N bytes of zeros."""
    table = np.empty((8, 256), np.int64)
    crcs = np.arange(256)
    for line in table:
        for _ in range(8):
            crcs = crcs >> 1 ^ (crcs & 1) * 0x82F63B78
        line[:] = crcs
    return table
