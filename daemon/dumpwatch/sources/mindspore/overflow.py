"""Ascend's overflow records, which name the task and stream of an operator that overflowed."""

import os
import re
import struct

import msgspec
from msgspec import Struct

from dumpwatch import files
from dumpwatch.errors import IncompleteError, UnreadableError
from dumpwatch.files import open_regular
from dumpwatch.tensorfiles import ascend

MAX_BYTES = 1 << 20

_PREFIX = "Opdebug.Node_OpDebug."
_JSON = re.compile(r"\.output\.\d+\.json\Z")

# The older record has a block of information and one of status for each of three units: the two atomic adders and
# the AI core. Both layouts begin their information with model, stream and task, as 64-bit numbers.
_UNITS = ((0, 512), (128, 768), (256, 1040))
_UNITS_BYTES = 2048
_IDS = struct.Struct("<8xQQ")
# The newer record, which begins with this number, describes one unit after six 32-bit fields. The third says "valid".
_MAGIC = b"\x5a" * 4
_NEWER_HEAD = struct.Struct("<8xI12x")


class _Unit(Struct):
    """A unit of the older JSON form, or the newer form's `acc_list`, which nests it."""

    task_id: int | None = None
    stream_id: int | None = None
    status: int | str | list[int] = 0
    data: "_Unit | None" = None


def parse_name(file_name: str) -> ascend.OperatorName | None:
    """For a record in binary or JSON form. Its task and stream are those of the detector, not the culprit's."""
    return ascend.parse_name(_JSON.sub("", file_name)) if file_name.startswith(_PREFIX) else None


def culprits(path: str) -> list[tuple[int, int]]:
    """Pairs of task and stream; at least one. Raises IncompleteError, UnreadableError or OSError."""
    with open_regular(path) as file:
        size = os.fstat(file.fileno()).st_size
        if size > MAX_BYTES:
            raise UnreadableError(f"an overflow record is at most {MAX_BYTES >> 20} MiB")
        if path.endswith(".json"):
            found = _from_json(file.read(size))
        else:
            start, parts = ascend.read_header(file)
            found = []
            for part in parts:
                if start + part.start + part.size > size:
                    raise IncompleteError("the overflow record is cut short")
                file.seek(start + part.start)
                found += _from_bytes(file.read(part.size)) if part.io == "output" else []
    if not found or not all(0 <= task < 2**63 and 0 <= stream < 2**31 for task, stream in found):
        raise UnreadableError("the overflow record names no task that overflowed")
    return list(dict.fromkeys(found))


def _from_bytes(record: bytes) -> list[tuple[int, int]]:
    if record.startswith(_MAGIC) and len(record) >= _NEWER_HEAD.size + _IDS.size:
        starts = [_NEWER_HEAD.size] if _NEWER_HEAD.unpack_from(record)[0] else []
    elif len(record) >= _UNITS_BYTES:
        starts = [information for information, status in _UNITS if any(record[status : status + 8])]
    else:
        raise UnreadableError(f"the overflow record has {len(record):,} bytes, not {_UNITS_BYTES:,}")
    return [(task, stream) for stream, task in (_IDS.unpack_from(record, start) for start in starts)]


def _from_json(text: bytes) -> list[tuple[int, int]]:
    try:
        record = msgspec.json.decode(files.text(text), type=dict[str, _Unit | int | str])
    except (msgspec.ValidationError, RecursionError) as error:
        raise UnreadableError(f"not an overflow record: {error}") from None
    except msgspec.DecodeError as error:
        raise IncompleteError(f"the overflow record is cut off or malformed: {error}") from None
    units = [value.data or value for value in record.values() if isinstance(value, _Unit)]
    return [
        (unit.task_id, unit.stream_id)
        for unit in units
        if unit.task_id is not None and unit.stream_id is not None and _is_set(unit.status)
    ]


def _is_set(status: int | str | list[int]) -> bool:
    return any(status) if isinstance(status, list) else bool(str(status).strip("0x"))
