"""Takes the numbers out of protobuf events that are framed with lengths and checksums, with no Python for a record."""

from typing import Any

import numpy as np
from numba import types

from dumpwatch.stats.kernels.event_records import (
    FOOTER_BYTES,
    HEADER_BYTES,
    MAX_TAG_BYTES,
    MAX_TAGS,
    RESTART,
    TAG_SLOTS,
    VALUE,
    Events,
)
from dumpwatch.stats.kernels.machine import array, inner, kernel, record

_memcmp = types.ExternalFunction("memcmp", types.intc(types.int64, types.int64, types.int64))

_VALUE_BYTES = VALUE.itemsize
_VARINT, _FIXED64, _BYTES, _FIXED32 = 0, 1, 2, 5
_BAD = -1
_FLOAT32, _FLOAT64, _INT32, _INT64, _BFLOAT16, _FLOAT16 = 1, 2, 3, 9, 14, 19
_STARTED = 1


@inner
def _little(at: int, width: int) -> int:
    number: Any = 0
    for place in range(width):
        number |= np.int64(array(at, np.uint8)[place]) << (8 * place)
    return number  # type: ignore[no-any-return]


@inner
def _crc(table: int, at: int, size: int) -> int:
    """CRC-32C, eight bytes at a time."""
    entries, crc, end = array(table, np.int64), 0xFFFFFFFF, at + size
    while at + 8 <= end:
        word, crc = _little(at, 8) ^ crc, 0
        for place in range(8):
            crc ^= entries[(7 - place) * 256 + ((word >> (8 * place)) & 255)]
        at += 8
    for address in range(at, end):
        crc = entries[(crc ^ _little(address, 1)) & 255] ^ (crc >> 8)
    return crc ^ 0xFFFFFFFF


@inner
def _is_sound(table: int, at: int, size: int) -> bool:
    """Whether so many bytes are followed by their checksum, which the format rotates and offsets."""
    crc = _crc(table, at, size)
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF == _little(at + size, 4)


@inner
def _varint(at: int, end: int) -> tuple[int, int]:
    """The number, and the address after it or _BAD."""
    number = 0
    for place in range(min(10, end - at)):
        byte = _little(at + place, 1)
        number |= (byte & 127) << (7 * place)
        if byte < 128:
            return number, at + place + 1
    return 0, _BAD


@inner
def _field(at: int, end: int) -> tuple[int, int, int]:
    """A field's key, the address of its content, and the address after it or _BAD."""
    key, start = _varint(at, end)
    wire, stop = key & 7, _BAD
    if start != _BAD and wire in (_VARINT, _BYTES):
        number, stop = _varint(start, end)
        if wire == _BYTES and stop != _BAD:
            start, stop = stop, stop + number if 0 <= number <= end - stop else _BAD
    elif start != _BAD and wire in (_FIXED32, _FIXED64):
        stop = start + (4 if wire == _FIXED32 else 8)
    return key, start, stop if stop <= end and key >= 8 else _BAD


@inner
def _float(bits: int, dtype: int) -> float:
    if dtype == _FLOAT64:
        return np.int64(bits).view(np.float64)
    if dtype == _FLOAT16:
        exponent, sign, fraction = (bits >> 10) & 31, (bits >> 15) & 1, bits & 1023
        if not exponent:
            return (1 - 2 * sign) * fraction * 2.0**-24
        bits = sign << 31 | (255 if exponent == 31 else exponent + 112) << 23 | fraction << 13
    return np.float64(np.uint32(bits << 16 if dtype == _BFLOAT16 else bits).view(np.float32))


@inner
def _tensor(at: int, end: int) -> tuple[bool, float]:
    """Whether a TensorProto is a number with no dimensions, and which."""
    dtype, bits, found = 0, 0, False
    while _BAD < at < end:
        key, start, at = _field(at, end)
        number, size = key >> 3, at - start
        if at == _BAD or (number == 2 and size):
            return False, 0.0
        if number == 1:
            dtype = _varint(start, at)[0]
        elif number in (4, 5, 6) and size in (2, 4, 8):  # raw content, floats or doubles
            bits, found = _little(start, size), True
        elif number in (7, 10, 13) and size:  # integers, or the bits of a 16-bit float
            bits, found = _varint(start, at)[0], True
    if dtype in (_INT32, _INT64):
        return found, np.float64(np.int32(bits)) if dtype == _INT32 else np.float64(bits)
    return found and dtype in (_FLOAT32, _FLOAT64, _BFLOAT16, _FLOAT16), _float(bits, dtype)


@inner
def _number_of_tag(events: Any, start: int, size: int) -> int:
    """_BAD if the table is full."""
    slots, tags = array(events.slots, np.int16), array(events.tags, np.int64)
    slot = _crc(events.crc_table, start, size) % TAG_SLOTS
    while slots[slot]:
        number = slots[slot] - 1
        if tags[2 * number + 1] == size and not _memcmp(events.data + tags[2 * number], start, size):
            return number  # type: ignore[no-any-return]
        slot = (slot + 1) % TAG_SLOTS
    if events.tag_count == MAX_TAGS:
        return _BAD
    tags[2 * events.tag_count], tags[2 * events.tag_count + 1] = start - events.data, size
    events.tag_count += 1
    slots[slot] = events.tag_count
    return events.tag_count - 1  # type: ignore[no-any-return]


@inner
def _add(events: Any, tag: int, number: float) -> bool:
    if events.count >= events.wanted + MAX_TAGS:
        return False
    value = record(events.values + events.count * _VALUE_BYTES, VALUE)
    value["tag"], value["value"] = tag, number
    events.count += 1
    return True


@inner
def _value(events: Any, at: int, end: int) -> bool:
    """Like the two below, it takes in one message, and tells whether that is well formed."""
    tag, tag_size, found, number = at, 0, False, 0.0
    while at < end:
        key, start, at = _field(at, end)
        if at == _BAD:
            return False
        if key == 1 << 3 | _BYTES:
            tag, tag_size = start, min(at - start, MAX_TAG_BYTES)
        elif key == events.float_field << 3 | _FIXED32:
            found, number = True, _float(_little(start, 4), _FLOAT32)
        elif key == events.tensor_field << 3 | _BYTES:
            found, number = _tensor(start, at)
    if not found:
        return True
    tag = _number_of_tag(events, tag, tag_size)
    return tag != _BAD and _add(events, tag, number)


@inner
def _summary(events: Any, at: int, end: int) -> bool:
    while at < end:
        key, start, at = _field(at, end)
        if at == _BAD or (key == 1 << 3 | _BYTES and not _value(events, start, at)):
            return False
    return True


@inner
def _event(events: Any, at: int, end: int) -> bool:
    first, time, step = events.count, 0.0, 0
    while at < end:
        key, start, at = _field(at, end)
        if at == _BAD or (key == 5 << 3 | _BYTES and not _summary(events, start, at)):
            return False
        if key == 1 << 3 | _FIXED64:
            time = _float(_little(start, 8), _FLOAT64)
        elif key == 2 << 3 | _VARINT:
            step = _varint(start, at)[0]
        elif key == events.session_field << 3 | _BYTES and at - start >= 2 and _little(start, 2) == _STARTED << 8 | 8:
            _add(events, RESTART, 0.0)
    for place in range(first, events.count):
        value = record(events.values + place * _VALUE_BYTES, VALUE)
        value["step"], value["time"], value["offset"] = step, time, events.done
    return True


@inner
def _next_header(events: Any, offset: int) -> int:
    """The first place from `offset` on that has a sound header, or _BAD."""
    for place in range(offset, events.size - HEADER_BYTES + 1):
        if _is_sound(events.crc_table, events.data + place, 8) and 0 <= _little(events.data + place, 8) < 1 << 48:
            return place
    return _BAD


def read_numbers() -> Any:
    @kernel(Events)
    def read_numbers(events: Any) -> int:
        while events.count < events.wanted and events.done + HEADER_BYTES <= events.size:
            header = _next_header(events, events.done)
            if header != events.done and events.corrupt < 0:
                events.corrupt = events.done
            if header == _BAD:
                events.lost = 1
                break
            events.done, start, length = header, events.data + header + HEADER_BYTES, _little(events.data + header, 8)
            if header + HEADER_BYTES + length + FOOTER_BYTES > events.size:
                events.needed = HEADER_BYTES + length + FOOTER_BYTES
                break
            before = events.count
            if not (_is_sound(events.crc_table, start, length) and _event(events, start, start + length)):
                events.count = before
                if events.tag_count == MAX_TAGS and before:  # the next call has room for its tags
                    break
                events.corrupt = header if events.corrupt < 0 else events.corrupt
            events.done += HEADER_BYTES + length + FOOTER_BYTES
        return 0

    return read_numbers
