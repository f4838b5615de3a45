"""Records: each becomes one file of a snapshot."""

import operator
import time
from collections.abc import Iterable, Sequence
from typing import Any, BinaryIO

import msgspec


class Recorder:
    """To make your own, set `extension` and override `export`."""

    extension = "txt"

    def __init__(self, module: str, name: str, *, run: str = "", rank: int = 0) -> None:
        """The file is `{run}/rank_{rank}/rdr/{module}.{name}.{the time now}.{extension}`."""
        self.module, self.name, self.run, self.rank = str(module), str(name), run, operator.index(rank)
        self.time = time.time()

    def export(self, file: BinaryIO) -> None:
        """Write the whole record. It is called once for each snapshot, on the thread that asked for it."""
        raise NotImplementedError(f"{type(self).__name__} must override export(self, file)")


class StringRecorder(Recorder):
    def __init__(self, module: str, name: str, text: str, *, run: str = "", rank: int = 0) -> None:
        super().__init__(module, name, run=run, rank=rank)
        self.text = text

    def export(self, file: BinaryIO) -> None:
        file.write(self.text.encode(errors="backslashreplace"))


class JsonRecorder(Recorder):
    """Any value that msgspec can encode."""

    extension = "json"

    def __init__(self, module: str, name: str, value: object, *, run: str = "", rank: int = 0) -> None:
        super().__init__(module, name, run=run, rank=rank)
        self.value = value

    def export(self, file: BinaryIO) -> None:
        file.write(msgspec.json.format(msgspec.json.encode(self.value, enc_hook=_as_python)))
        file.write(b"\n")


class ExecNode(msgspec.Struct, frozen=True):
    """One operator in an execution order. An id that is not known is None."""

    node_name: str
    logic_id: int | None
    stream_id: int | None
    node_info: str
    event_id: int = 0
    label_ids: Sequence[int] = ()
    active_stream_ids: Sequence[int] = ()


class StreamExecOrderRecorder(JsonRecorder):
    """MindSpore's `assign_stream` record, of the nodes as they are now."""

    def __init__(self, module: str, name: str, nodes: Iterable[ExecNode], *, run: str = "", rank: int = 0) -> None:
        super().__init__(module, name, [_entry(index, node) for index, node in enumerate(nodes)], run=run, rank=rank)


def _entry(index: int, node: ExecNode) -> dict[str, object]:
    entry: dict[str, object] = {
        "index": index,
        "node_name": node.node_name,
        "logic_id": node.logic_id,
        "stream_id": node.stream_id,
        "node_info": node.node_info,
        "event_id": node.event_id,
    }
    if len(node.label_ids):
        entry["label_id"] = ",".join(map(str, node.label_ids))
    if len(node.active_stream_ids):
        entry["active_stream_id"] = ",".join(map(str, node.active_stream_ids))
    return entry


def _as_python(value: Any) -> Any:
    """For NumPy's numbers and arrays."""
    if not hasattr(value, "tolist"):
        raise TypeError(f"a {type(value).__name__} cannot be written as JSON")
    return value.tolist()
