"""Which folders have come or gone below one of a run's."""

import os

from dumpwatch.engine.discovery.listing import Listing
from dumpwatch.sources import layouts
from dumpwatch.sources.paths import COUNTED, Parts


class Branches:
    """Once there are thousands of iterations, the listing leaves out those that have been reported."""

    __slots__ = ("_listing", "_names", "_parts")

    def __init__(self, parts: Parts, listing: Listing) -> None:
        self._parts, self._listing = parts, listing
        self._names: set[str] = set()
        """The entries that were last seen, but for those that are left out."""

    @property
    def has_entries(self) -> bool:
        return bool(self._names) or self._listing.omits

    def take(self, names: list[str]) -> tuple[list[Parts], list[str]]:
        """Given a listing: the folders that are new or gone, and the names that are left for the readers."""
        before, self._names = self._names, set(names)
        changed = layouts.branches(self._parts, (before ^ self._names) | self._listing.take_vanished_folders())
        if self._listing.is_worth_omitting(len(names)):
            counted = {parts[-1] for parts in layouts.branches(self._parts, set(filter(COUNTED.fullmatch, names)))}
            if layouts.locate(self._parts):  # a tensor file whose name was too long is given a number too
                counted = {name for name in counted if os.path.isdir(f"{self._listing.path}/{name}")}
            self._listing.omit_folders(counted)
            self._names -= counted
            names = [name for name in names if name not in counted]
        return changed, names

    def forget(self, name: str) -> None:
        """It counts as new if it comes back."""
        self._names.discard(name)
        self._listing.forget_folder(name)
