"""Whether MindSpore's dump can show the whole training step. It holds only what was compiled into a graph."""

import fnmatch
import os
import re

import msgspec

from dumpwatch import files
from dumpwatch.errors import UnreadableError
from dumpwatch.graph.operators import GRADIENT, MIXES, traits
from dumpwatch.sources.mindspore import order
from dumpwatch.sources.mindspore.optimizers import UPDATES, assigns

MAX_SETTINGS_BYTES = 16 << 20

_RANK = re.compile(r"rank_[0-9]+")
_REMEDY = (
    "MindSpore dumps only compiled graphs, and compiles little in its default PyNative mode; call "
    "mindspore.set_context(mode=mindspore.GRAPH_MODE), put the training step under mindspore.jit, or dump with msprobe"
)


class _Common(msgspec.Struct):
    dump_mode: int = 0
    op_debug_mode: int = 0


class _Settings(msgspec.Struct):
    common_dump_settings: _Common


def blind_spot(root: str, empty: bool) -> str | None:
    """Only one rank may have the settings, and all run the same script."""
    ranks = (os.path.join(root, name) for name in files.listing(root) if _RANK.fullmatch(name))
    rank = next(filter(_filters_nothing, ranks), None)
    if rank is None:
        return None
    folder = os.path.join(rank, order.FOLDER)
    graphs = fnmatch.filter(files.listing(folder), "ms_execution_order_graph_*.csv")
    if empty:
        return None if graphs else f"no operator has been dumped: {_REMEDY}"
    types: set[str] = set()
    for name in graphs:
        nodes = order.node_names(os.path.join(folder, name))
        if any(node.startswith("Gradients") for node in nodes):
            return None
        types.update(node.rpartition("/")[2].partition("-op")[0] for node in nodes)
    return f"no forward pass was seen, only the optimizer: {_REMEDY}" if _is_only_an_optimizer(types) else None


def _is_only_an_optimizer(types: set[str]) -> bool:
    """A model that only infers may assign too, as to its cache, but it multiplies matrices."""
    if any(traits(each) & GRADIENT for each in types - UPDATES.keys()):
        return False
    is_fused = any(each in UPDATES or "AdaFactor" in each for each in types)
    return is_fused or (any(map(assigns, types)) and not any(traits(each) & MIXES for each in types))


def _filters_nothing(rank: str) -> bool:
    try:
        content = files.read_bytes(os.path.join(rank, ".dump_metadata", "data_dump.json"), MAX_SETTINGS_BYTES)
        return msgspec.json.decode(files.text(content), type=_Settings).common_dump_settings == _Common()
    except (OSError, UnreadableError, msgspec.DecodeError, RecursionError):
        return False
