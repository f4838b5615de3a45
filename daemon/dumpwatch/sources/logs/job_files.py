"""Beside its logs a job keeps data and checkpoints, which are no tensors that were dumped and left unchecked."""

import functools
import os
import re

from dumpwatch import files
from dumpwatch.errors import UnreadableError
from dumpwatch.files import Stamp
from dumpwatch.sources.logs.search import RANK, STEP
from dumpwatch.tensorfiles import tensors

_CHECKPOINT = re.compile(r"model|ckpt|checkpoint|best|last|latest|final|epoch|optim|sched|state|weights|net", re.I)


def among(root: str, names: list[str], folders: list[str]) -> list[str]:
    """Those of the root's entries. None, if the root is a dump too."""
    if any(STEP.fullmatch(name) or RANK.fullmatch(name) for name in names):
        return []
    saved = [name for name in names if name.endswith(".npz") or (name.endswith(".pt") and _is_checkpoint(root, name))]
    return [*saved, *(name for name in folders if "dump" not in name.lower())]


def _is_checkpoint(root: str, name: str) -> bool:
    path = os.path.join(root, name)
    return bool(_CHECKPOINT.search(name)) and not _is_one_tensor(path, files.stamp_if_there(path))


@functools.lru_cache(maxsize=1024)
def _is_one_tensor(path: str, _: Stamp | None) -> bool:
    try:
        tensors.locate(path)
    except (OSError, UnreadableError):
        return False
    return True
