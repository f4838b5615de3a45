"""The folders where a job writes now or may write next. They stay hot although they have no work left."""

from collections import OrderedDict
from collections.abc import Iterable

from dumpwatch.sources import layouts
from dumpwatch.sources.paths import Parts, parts_of

RECENT = 4
"""So many of each rank's folders stay hot after they last changed."""


def is_trunk(parts: Parts) -> bool:
    """The root, and the few folders between a rank's and its iterations. These never go cold."""
    return not parts or (len(parts) < 4 and layouts.rank_of(parts[:1]) is not None and not layouts.is_iteration(parts))


class Frontier:
    def __init__(self) -> None:
        self._recent: dict[int | None, OrderedDict[Parts, None]] = {}
        self._pinned: dict[int, set[Parts]] = {}
        self._folders: set[Parts] | None = None

    @property
    def folders(self) -> set[Parts]:
        """With all that lie above them."""
        if self._folders is None:
            groups = (*self._recent.values(), *self._pinned.values())
            self._folders = {parts[:depth] for group in groups for parts in group for depth in range(len(parts) + 1)}
        return self._folders

    def note_change(self, parts: Parts) -> None:
        recent = self._recent.setdefault(layouts.rank_of(parts), OrderedDict())
        recent[parts], self._folders = None, None
        recent.move_to_end(parts)
        if len(recent) > RECENT:
            recent.popitem(last=False)

    def pin(self, rank: int, first: Iterable[bytes], current: Iterable[bytes], iteration: int) -> None:
        """Keep the folders that a restart would reuse first, and those that follow the current ones."""
        folders = list(map(parts_of, current))
        following = (layouts.successor(each, iteration) for each in folders)
        self._pinned[rank], self._folders = {*map(parts_of, first), *folders, *following}, None
