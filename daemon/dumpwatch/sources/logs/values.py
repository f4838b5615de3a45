"""Logged numbers as arrays, which is what every kind of log is read into."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from dumpwatch.errors import plain
from dumpwatch.stats.kernels.event_records import RESTART, VALUE
from dumpwatch.table import Interned

__all__ = ["RESTART", "VALUE", "TagTable", "Values", "join", "pick"]

Values = NDArray[np.void]
"""Of the type VALUE, with `tag` a number of a `TagTable`."""

MAX_STEP = 1 << 53
MAX_TAGS = 20_000
MAX_TAG_LENGTH = 256
_OPAQUE = np.dtype((np.void, VALUE.itemsize))


class TagTable(Interned[str]):
    def number(self, tags: Iterable[str]) -> NDArray[np.int64]:
        """The tags' numbers, and last that of a restart, so that the index RESTART leads to itself."""
        return np.array([*(self.id(plain(tag)[:MAX_TAG_LENGTH] or "(no tag)") for tag in tags), RESTART], np.int64)


def join(parts: Iterable[Values]) -> Values:
    return np.concatenate([np.zeros(0, _OPAQUE), *(part.view(_OPAQUE) for part in parts)]).view(VALUE)


def pick(values: Values, which: NDArray[np.intp] | NDArray[np.bool_]) -> Values:
    picked: Values = values.view(_OPAQUE)[which].view(VALUE)
    return picked
