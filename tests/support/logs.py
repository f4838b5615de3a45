"""Writes logs as their producers do. It shares no code with the reader."""

import json
import struct
import time
from pathlib import Path


def _crc_of_byte(crc):
    for _ in range(8):
        crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return crc


_CRCS = [_crc_of_byte(byte) for byte in range(256)]


def _checksum(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc = _CRCS[(crc ^ byte) & 255] ^ crc >> 8
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def header(length):
    return struct.pack("<Q", length) + _checksum(struct.pack("<Q", length))


def framed(data):
    return header(len(data)) + data + _checksum(data)


def varint(number):
    number &= (1 << 64) - 1
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def nested(field, content):
    return varint(field << 3 | 2) + varint(len(content)) + content


def event(moment, step, content):
    return b"\x09" + struct.pack("<d", moment) + (b"\x10" + varint(step) if step else b"") + content


def scalar(tag, value):
    value = value if not abs(value) > 3.4e38 else value * float("inf")
    return nested(5, nested(1, nested(1, tag.encode()) + b"\x15" + struct.pack("<f", value)))


class Writer:
    """One event file, whose values are a millisecond apart. It begins so many seconds `ago`."""

    def __init__(self, folder, ago=100.0, process=7, number=0, purge_step=None):
        self.moment = time.time() - ago
        self.path = Path(folder) / f"events.out.tfevents.{int(self.moment)}.host.{process}.{number}"
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.write_bytes(framed(event(self.moment, 0, nested(3, b"brain.Event:2"))))
        if purge_step is not None:
            self.append(self.record(purge_step, nested(7, b"\x08\x01")))

    def record(self, step, content):
        self.moment += 0.001
        return framed(event(self.moment, step, content))

    def append(self, data):
        with open(self.path, "ab") as file:
            file.write(data)
        return self

    def add(self, *values):
        """Each is a tag, a value and a step."""
        return self.append(b"".join(self.record(int(step), scalar(tag, value)) for tag, value, step in values))

    def curves(self, steps, curves):
        """`curves` has a value for each step, by tag."""
        return self.add(*((tag, values[at], step) for at, step in enumerate(steps) for tag, values in curves.items()))

    def losses(self, values, first=0, tag="loss"):
        return self.curves(range(first, first + len(values)), {tag: values})


def trainer_state(folder, losses, every=1, **more):
    """`more` has other keys, each with a value for every loss."""
    history = [
        {"epoch": 0.5, "loss": loss, **{key: values[at] for key, values in more.items()}, "step": (at + 1) * every}
        for at, loss in enumerate(losses)
    ]
    path = Path(folder) / "trainer_state.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"global_step": len(losses) * every, "log_history": history}, indent=2))
    return path
