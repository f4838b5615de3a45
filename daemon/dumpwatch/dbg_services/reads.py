"""`read_tensors`, `read_tensor_base` and `read_tensor_stats`."""

import math
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from dumpwatch import table
from dumpwatch.dbg_services.measuring import Measuring
from dumpwatch.dbg_services.tree import Entry, Tree, spellings
from dumpwatch.dbg_services.values import DTYPES, TensorBaseData, TensorData, TensorInfo, TensorStatData
from dumpwatch.errors import UnreadableError
from dumpwatch.stats.arrays import read_bytes
from dumpwatch.stats.dtypes import storage
from dumpwatch.stats.elements import Elements
from dumpwatch.tensorfiles import tensors

_CONSTANT = "Default--"
_LARGE_BYTES = 1 << 20
_LARGEST = sys.float_info.max


def find(tree: Tree, infos: list[TensorInfo]) -> list[Entry | None]:
    """The file of each tensor. Each folder is listed once."""
    by_folder: dict[tuple[int, int, int | str], dict[int, str]] = defaultdict(dict)
    for index, info in enumerate(infos):
        if info.node_name.startswith(f"{_CONSTANT}data-"):
            by_folder[info.rank_id, info.root_graph_id, "constants"][index] = info.node_name.removeprefix(_CONSTANT)
        else:
            by_folder[info.rank_id, info.root_graph_id, info.iteration][index] = info.node_name

    found: list[Entry | None] = [None] * len(infos)
    for place, nodes in by_folder.items():
        folder = tree.folder(*place)
        for index, node in nodes.items():
            names = spellings(node)
            wanted = ("output" if infos[index].is_output else "input", infos[index].slot)
            entries = folder.newest({(names[0], False), *((name, True) for name in names)}).values()
            fitting = [entry for entry in entries if (entry.io, entry.slot) == wanted]
            found[index] = max(fitting, key=lambda entry: entry.time, default=None)
    return found


def _base(dtype: str, shape: tuple[int, ...]) -> tuple[int, int, list[int]]:
    """Size, type code and shape. A stored type that has no code is presented as the one that holds its values."""
    shown = dtype if dtype in DTYPES else "int8" if dtype == "int4" else "float32"
    return math.prod(shape) * np.dtype(shown).itemsize, DTYPES.index(shown), list(shape)


def _locate(entry: Entry | None) -> Elements | None:
    try:
        elements = tensors.locate(entry.path, entry.part) if entry else None
        return elements if elements and storage(elements.dtype).itemsize else None
    except (OSError, UnreadableError):
        return None


def read_base(entries: list[Entry | None]) -> list[TensorBaseData]:
    located = map(_locate, entries)
    return [TensorBaseData(*(_base(e.dtype, e.shape) if e else (0, 0, []))) for e in located]


def read_data(entries: list[Entry | None], workers: int) -> list[TensorData]:
    located = list(map(_locate, entries))
    # Most of the time of a large read goes to mapping fresh memory, which threads do side by side.
    large = {index: e for index, e in enumerate(located) if e and _base(e.dtype, e.shape)[0] >= _LARGE_BYTES}
    read = {}
    if len(large) > 1:
        with ThreadPoolExecutor(workers) as pool:
            read = dict(zip(large, pool.map(_data, large.values()), strict=True))
    return [read.get(index) or _data(elements) for index, elements in enumerate(located)]


def _data(elements: Elements | None) -> TensorData:
    try:
        if elements:
            return TensorData(read_bytes(elements), *_base(elements.dtype, elements.shape))
    except (OSError, UnreadableError):
        pass
    return TensorData(b"", 0, 0, [])


def read_statistics(entries: list[Entry | None], measuring: Measuring) -> list[TensorStatData]:
    distinct = list(dict.fromkeys(filter(None, entries)))
    measured = measuring.run(distinct, {})
    results = {}
    for index, (entry, values) in enumerate(zip(distinct, measured.rows.tolist(), strict=True)):
        if index not in measured.problems:
            row = dict(zip(table.ROW.names or (), values, strict=True))
            layout = measured.layouts[row["layout"]]
            is_double_size = layout.dtype == "float16" and row["size"] > 2 * row["count"]
            results[entry] = _statistics(_base("float32" if is_double_size else layout.dtype, layout.shape), row)
    missing = dict.fromkeys(table.COUNTS, 0.0)
    return [(results.get(entry) if entry else None) or _statistics((0, 0, []), missing) for entry in entries]


def _statistics(base: tuple[int, int, list[int]], row: dict[str, float]) -> TensorStatData:
    counts = [int(row[name]) for name in ("count", "negative", "positive", "nan", "neg_inf", "pos_inf", "zero")]
    any_finite = row["negative"] + row["positive"] + row["zero"] > 0
    moments = (row["max"], row["min"], row["mean"]) if any_finite else (-_LARGEST, _LARGEST, 0.0)
    return TensorStatData(*base, DTYPES[base[1]] == "bool", *moments, *counts)
