"""Reads the text form of a MindSpore kernel graph, as 2.0 to 2.10 write it under `graphs/`."""

import re
from collections.abc import Iterator
from typing import BinaryIO

from msgspec import Struct
from msgspec.structs import replace

from dumpwatch.errors import UnreadableError
from dumpwatch.files import open_regular
from dumpwatch.roles import CONSTANT, Frame

MAX_BYTES = 1 << 30
MAX_NODES = 300_000
_CHUNK = 1 << 22
_MAX_ENTRY = 1 << 25
"""Of one node's text, or of the list of parameters."""

_START = b"\n  %"
_TYPE = rb"(?:\(?<(?:Ref\[)?Tensor\[(\w+)\]\]?, \(([^)\n]{0,200})\))?"
_PARAMETER = re.compile(rb"\n%para(\d{1,9})_([^\n]{0,1000}?) ?: (?=<)" + _TYPE + rb"([^\n]*)")
_CALL = re.compile(rb"(\d{1,9})\([^\n]{0,1000}?\) = (?:PrimFunc_)?([^(\n]{1,200})\(")
_END_OF_ARGUMENTS = re.compile(rb"\) (?:\{instance name|primitive_attrs|cnode_)")
_ARGUMENT = re.compile(rb"%(?:para)?\d+|[,(\[\])]")
_NAMED_ARGUMENT = re.compile(rb"(%para\d+)_([\w.]{1,1000})")
_RESULT = re.compile(_TYPE)
_NAME = re.compile(rb"# Fullname with scope: \(([^\n]{0,4096})\)")
_IDENTITY = re.compile(rb'unique_id: "?(\d+)')
_RETURN = re.compile(rb"\n  Return\((%(?:para)?\d+)")
_FRAME = re.compile(r"In file ([^\n:]{1,1000}):(\d{1,9})[^/\n]*/([^\n]*)")

_BOOKKEEPING = frozenset({b"Load", b"Depend", b"UpdateState", b"MakeTuple", b"TupleGetItem", b"RealMakeTuple"})
_TUPLE_INDEX = re.compile(rb", (?:I64\()?(\d{1,9})")


class Value(Struct, frozen=True, gc=False):
    node: int
    """A position in the graph's list of nodes, or CONSTANT."""
    slot: int = 0


class Node(Struct, frozen=True, gc=False):
    """A parameter or an operator that runs. Loads, tuples and dependencies are resolved away."""

    op_type: str
    name: str
    """A parameter's own name, or an operator's full name with its scope."""
    arguments: tuple[Value, ...]
    real: bool
    """Whether the result holds floating-point numbers, or may."""
    shape: bytes | None
    stored: bool = False
    """For parameters: lives across steps, unlike an input of the graph."""
    identity: bytes = b""
    """Shared by a forward operator and the backward operators derived from it."""


class Ir(Struct, frozen=True):
    nodes: tuple[Node, ...]
    """Each after its arguments."""
    results: tuple[Value, ...]


class GraphFile(Struct, frozen=True):
    path: str
    ir: Ir
    offsets: list[int]
    """Where each node's text begins, for its source lines."""


_NOTHING = Value(CONSTANT)
_Known = dict[bytes, Value | tuple[Value, ...]]


def read(path: str) -> GraphFile | None:
    """None if the file is unreadable, not whole, not a graph, or past a limit."""
    try:
        with open_regular(path, MAX_BYTES) as file:
            return _parse(path, _entries(file))
    except (OSError, UnreadableError, OverflowError):
        return None


def _entries(file: BinaryIO) -> Iterator[bytes]:
    """The header, then the text of each node."""
    rest = b""
    while chunk := file.read(_CHUNK):
        *entries, rest = (rest + chunk).split(_START)
        if len(rest) > _MAX_ENTRY:
            raise OverflowError
        yield from entries
    yield rest


def _parse(path: str, entries: Iterator[bytes]) -> GraphFile | None:
    entry = next(entries)
    nodes: list[Node] = []
    known: _Known = {}
    for number, name, dtype, shape, rest in _PARAMETER.findall(entry):
        known[b"%para" + number] = Value(len(nodes)) if dtype else _NOTHING
        nodes.append(Node("Parameter", _text(name), (), b"Float" in dtype, shape, b"IsWeight: true" in rest))
    offsets = [0] * len(nodes)
    offset = len(entry)
    nameless = any(not node.name for node in nodes)
    results: tuple[Value, ...] | None = None
    for count, entry in enumerate(entries):
        if count > MAX_NODES:
            return None
        if call := _CALL.match(entry):
            signature = entry.find(b"\n      : (")
            end = _END_OF_ARGUMENTS.search(entry, call.end(), signature)
            listed = entry[call.end() : end.start() if end else signature].rstrip()
            arguments = _arguments(listed if end else listed[:-1], known)
            if nameless:
                _name_parameters(nodes, known, listed)
            if call[2] in _BOOKKEEPING:
                known[b"%" + call[1]] = _resolve(call[2], arguments, listed)
            else:
                known[b"%" + call[1]] = Value(len(nodes))
                nodes.append(_operator(entry, call[2], arguments, signature))
                offsets.append(offset)
        if results is None and b"\n}" in entry[-4096:] and (returned := _RETURN.search(entry)):
            results = _flat([known.get(returned[1], _NOTHING)])
        offset += len(_START) + len(entry)
    if not entry.rstrip().endswith(b"}"):
        return None
    return GraphFile(path, Ir(tuple(nodes), results or ()), offsets)


def _name_parameters(nodes: list[Node], known: _Known, listed: bytes) -> None:
    """A backward pass that is compiled apart names its parameters only where it uses them."""
    for token, name in _NAMED_ARGUMENT.findall(listed):
        value = known.get(token)
        if isinstance(value, Value) and value.node >= 0 and not nodes[value.node].name:
            nodes[value.node] = replace(nodes[value.node], name=_text(name))


def _text(name: bytes) -> str:
    return name.decode(errors="backslashreplace")


def _arguments(listed: bytes, known: _Known) -> list[Value | tuple[Value, ...]]:
    """One per argument. Constants may hold commas in brackets, and span lines."""
    found: list[Value | tuple[Value, ...]] = [_NOTHING]
    depth = 0
    for token in _ARGUMENT.findall(listed):
        if token == b",":
            if depth <= 0:
                found.append(_NOTHING)
        elif token in b"([":
            depth += 1
        elif token in b")]":
            depth -= 1
        else:
            found[-1] = known.get(token, _NOTHING)
    return found


def _flat(arguments: list[Value | tuple[Value, ...]]) -> tuple[Value, ...]:
    flat: list[Value] = []
    for argument in arguments:
        if isinstance(argument, Value):
            flat.append(argument)
        elif len(flat) < 10_000:  # tuples of tuples could double at every line
            flat += argument
    return tuple(flat)


def _resolve(op_type: bytes, arguments: list[Value | tuple[Value, ...]], listed: bytes) -> Value | tuple[Value, ...]:
    first = arguments[0]
    if op_type == b"UpdateState":
        return _NOTHING
    if op_type.endswith(b"MakeTuple"):
        return _flat(arguments)
    if op_type == b"TupleGetItem" and (index := _TUPLE_INDEX.search(listed)):
        slot = int(index[1])
        if isinstance(first, Value):
            return Value(first.node, slot)
        return first[slot] if slot < len(first) else _NOTHING
    return first


def _operator(entry: bytes, op_type: bytes, arguments: list[Value | tuple[Value, ...]], signature: int) -> Node:
    result = _RESULT.match(entry, entry.find(b") -> (", signature) + 5)
    dtype, shape = result.groups() if result else (None, None)
    named = _NAME.search(entry, signature)
    name = named[1] if named else b""
    identity = _IDENTITY.match(entry, max(entry.rfind(b"unique_id: ", 0, signature), 0))
    real = dtype is None or b"Float" in dtype
    return Node(_text(op_type), _text(name), _flat(arguments), real, shape, False, identity[1] if identity else b"")


def frames(file: GraphFile, node: int) -> list[Frame]:
    """A node's source lines, innermost first. None are found once another job has overwritten the file."""
    try:
        with open_regular(file.path, MAX_BYTES) as opened:
            opened.seek(file.offsets[node])
            entry = _text(opened.read(1 << 17).removeprefix(_START).partition(_START)[0].partition(b"\n  Return(")[0])
    except (OSError, UnreadableError):
        return []
    lines = entry.partition(f"({file.ir.nodes[node].name})")[2]
    found = [
        Frame(path, int(line), code.partition("/<~~")[0].strip().removesuffix("/"))
        for path, line, code in _FRAME.findall(lines)
    ]
    return [frame for frame in reversed(found) if not frame.code.startswith("def ")]
