"""What counter files and profiling files share: their names, their encoding and their tree of operators."""

import re
from collections.abc import Sequence
from typing import Annotated, NamedTuple, Protocol, TypeVar

import msgspec

from dumpwatch.errors import UnreadableError
from dumpwatch.files import text

MAX_OPERATORS = 1000
MAX_DEPTH = 200

COUNTERS = "pipeline_counters_{}.json"
PROFILING = "pipeline_profiling_{}.json"
FILE_NAME = re.compile(r"pipeline_(counters|profiling)_([0-9]{1,9})\.json")

Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
Amount = Annotated[float, msgspec.Meta(ge=0, le=1e19)]
Name = Annotated[str, msgspec.Meta(max_length=500)]

T = TypeVar("T")


class Node(Protocol):
    @property
    def op_id(self) -> int: ...
    @property
    def children(self) -> tuple[int, ...] | None: ...


class Place(NamedTuple):
    position: int
    """In the file's list of operators."""
    depth: int
    children: tuple[int, ...]


def decode(content: bytes, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(text(content), type=kind, strict=False)
    except msgspec.ValidationError as error:
        raise UnreadableError(f"a field is wrong: {error}") from error
    except MemoryError:
        raise UnreadableError("there is not enough memory to parse it") from None
    except RecursionError:
        raise UnreadableError("the JSON is nested too deeply") from None
    except (ValueError, msgspec.DecodeError) as error:
        raise UnreadableError(f"it is cut off or not JSON ({error}); write it elsewhere, then rename it") from error


def reason(error: Exception) -> str:
    return (error.strerror if isinstance(error, OSError) else None) or str(error)


def base_type(op_type: str) -> str:
    """Older files spell `BatchOp` as `Batch`."""
    return op_type.removesuffix("Op")


def sends_to_device(op_type: str) -> bool:
    return base_type(op_type) in ("DeviceQueue", "DataQueue")


def arrange(ops: Sequence[Node]) -> list[Place]:
    """The operators as trees, each before its inputs. One with two consumers stands under the first."""
    if len(ops) > MAX_OPERATORS:
        raise UnreadableError(f"it lists more than the limit of {MAX_OPERATORS} operators")
    positions = {op.op_id: position for position, op in enumerate(ops)}
    if len(positions) < len(ops):
        raise UnreadableError("two operators have the same op_id")
    places: dict[int, Place] = {}

    def visit(op_id: int, above: tuple[int, ...]) -> None:
        if len(above) >= MAX_DEPTH:
            raise UnreadableError(f"its operators are nested deeper than the limit of {MAX_DEPTH}")
        places[op_id] = Place(positions[op_id], len(above), ())
        own = []
        for child in ops[positions[op_id]].children or ():
            if child == op_id or child in above:
                raise UnreadableError(f"`children` form a cycle through operator {child}")
            if child in positions and child not in places:
                own.append(child)
                visit(child, (*above, op_id))
        places[op_id] = places[op_id]._replace(children=tuple(own))

    inputs = {child for op in ops for child in op.children or ()}
    for op_id in sorted(positions.keys() - inputs):
        visit(op_id, ())
    if unreached := positions.keys() - places.keys():
        raise UnreadableError(f"`children` form a cycle at or above operator {min(unreached)}")
    return list(places.values())
