"""The protobuf message at the head of an Ascend operator file."""

import functools
from typing import Any, NamedTuple

from dumpwatch.errors import UnreadableError
from dumpwatch.model import Direction

MAX_TENSORS = 65_535
MAX_DIMENSIONS = 32

# Per message, the fields that we need: name, number, and type, with `*` for a repeated one.
_MESSAGES = {
    "Shape": (("dim", 1, "*int64"),),
    "Origin": (("format", 4, "int32"),),
    "Input": (
        *(("dtype", 1, "int32"), ("format", 2, "int32"), ("shape", 3, "Shape")),
        *(("size", 5, "uint64"), ("original_shape", 6, "Shape"), ("sub_format", 7, "int32")),
    ),
    "Output": (
        *(("dtype", 1, "int32"), ("format", 2, "int32"), ("shape", 3, "Shape"), ("origin", 4, "Origin")),
        *(("size", 6, "uint64"), ("original_shape", 7, "Shape"), ("sub_format", 8, "int32")),
    ),
    "Header": (("output", 3, "*Output"), ("input", 4, "*Input")),
}


class Part(NamedTuple):
    io: Direction
    slot: int
    start: int
    """In bytes after the header."""
    size: int
    dtype: int
    format: int
    groups: int
    shape: tuple[int, ...]
    original_shape: tuple[int, ...]
    original_format: int


@functools.cache
def _message_class() -> Any:
    # Imported late, since protobuf is slow to load and few dumps need it.
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    field_proto = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="ascend_dump.proto", syntax="proto3")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for name, number, spelt in fields:
            kind = spelt.removeprefix("*")
            label = field_proto.LABEL_OPTIONAL if kind == spelt else field_proto.LABEL_REPEATED
            field = message.field.add(name=name, number=number, label=label)
            if kind in _MESSAGES:
                field.type, field.type_name = field_proto.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(field_proto, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Header"))


@functools.lru_cache(maxsize=8)  # a file's tensors are located one after another
def parse(header: bytes) -> tuple[Part, ...]:
    """The tensors that have bytes, in the file's order: inputs, then outputs. Raises UnreadableError."""
    from google.protobuf.message import DecodeError

    try:
        message = _message_class().FromString(header)
    except DecodeError as error:
        raise UnreadableError("its header is not the protobuf message of an Ascend operator file") from error
    if not 0 < (count := len(message.input) + len(message.output)) <= MAX_TENSORS:
        raise UnreadableError(f"its header lists {count:,} tensors; an operator has from 1 to {MAX_TENSORS:,}")
    parts, start = [], 0
    sides: tuple[tuple[Direction, Any], ...] = (("input", message.input), ("output", message.output))
    for io, tensors in sides:
        for slot, tensor in enumerate(tensors):
            if max(len(tensor.shape.dim), len(tensor.original_shape.dim)) > MAX_DIMENSIONS:
                raise UnreadableError(f"its {io} {slot} has more than {MAX_DIMENSIONS} dimensions")
            if tensor.size:  # an optional input that was left out has a slot but no bytes
                shapes = tuple(tensor.shape.dim), tuple(tensor.original_shape.dim)
                origin = tensor.origin.format if io == "output" else 0
                parts.append(
                    Part(io, slot, start, tensor.size, tensor.dtype, tensor.format, tensor.sub_format, *shapes, origin)
                )
                start += tensor.size
    if not parts and any(min(tensor.shape.dim, default=0) > 0 for tensor in message.output):
        raise UnreadableError("its header gives the shape of an output, but the byte size of no tensor")
    return tuple(parts)
