"""The files under `execution_order/`: the planned order of each graph, and the iterations that it has begun."""

import os
import re
from collections import Counter
from collections.abc import Iterator

from dumpwatch import files
from dumpwatch.errors import UnreadableError
from dumpwatch.sources.mindspore.program import flattened
from dumpwatch.sources.paths import Parts
from dumpwatch.sources.source import Operator

FOLDER = "execution_order"
MAX_ORDER_BYTES = 64 << 20
UNKNOWN_STREAM = 65535
"""What Ascend writes for a stream that it does not know."""
_NUMBER = re.compile(r"-op\d+\Z")
_ITERATIONS = re.compile(r"ms_global_execution_order_graph_([0-9]+)\.csv")


def announced(root: str, rank: int) -> Iterator[Parts]:
    """The folders in which the rank's graphs last began an iteration, under any name that the net may have."""
    top = f"rank_{rank}"
    orders = os.path.join(root, top, FOLDER)
    for name in files.listing(orders):
        if (match := _ITERATIONS.fullmatch(name)) and (iteration := _last_line(os.path.join(orders, name))):
            yield from ((top, net, match[1], iteration) for net in files.listing(os.path.join(root, top)))


def _last_line(path: str) -> str:
    try:  # the file is write-only for a moment during each append
        with files.open_regular(path) as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - 64))
            words = files.text(file.read(64), "backslashreplace").split()
    except (OSError, UnreadableError):
        return ""
    return words[-1] if words else ""


def planned(root: str, rank: int, graph: int, ran: list[Operator]) -> list[Operator]:
    """The lines of the order file, with what `ran` shows of them. Without that file, `ran` itself."""
    ran = [each._replace(stream=None) if each.stream == UNKNOWN_STREAM else each for each in ran]
    names = node_names(os.path.join(root, f"rank_{rank}", FOLDER, f"ms_execution_order_graph_{graph}.csv"))
    by_name = {each.name: each for each in ran}
    # With no graph file, MindSpore 2.10's `-opN` cannot be trusted. A stream is still certain where all
    # operators of one scope and type were dumped, and share it.
    streams: dict[str, list[int | None]] = {}
    for each in ran:
        streams.setdefault(_stem(each.name), []).append(each.stream)
    listed = Counter(map(_stem, names))
    certain = {stem: ids[0] for stem, ids in streams.items() if len(ids) == listed[stem] and len(set(ids)) == 1}

    def describe(name: str) -> Operator:
        seen = by_name.get(name) or by_name.get(name.rpartition("/")[2])
        return seen._replace(name=name) if seen else Operator(name, certain.get(_stem(name)), "")

    return list(map(describe, names)) or ran


def node_names(path: str) -> list[str]:
    """Those of one order file, with their scopes. Empty if it cannot be read."""
    try:
        text = files.text(files.read_bytes(path, MAX_ORDER_BYTES), "backslashreplace")
    except (OSError, UnreadableError):
        return []
    header, *names = [line.strip() for line in text.splitlines() if line.strip()] or [""]
    return names if header.lower().startswith("nodeexecutionorder") else []


def _stem(name: str) -> str:
    return flattened(_NUMBER.sub("", name))
