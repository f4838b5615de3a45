"""Finds the file that a row was measured from, by reading its folder again."""

import os
from collections.abc import Sequence

import numpy as np

from dumpwatch.model import Observation
from dumpwatch.sources import layouts
from dumpwatch.sources.folder import FolderReader
from dumpwatch.sources.paths import parts_of
from dumpwatch.sources.source import Kept, Place
from dumpwatch.table import Catalog


def tensor_files(root: str, folders: Sequence[bytes], wanted: Sequence[Observation]) -> dict[int, str]:
    """By index into `wanted`: its path, or "" if the dump holds only statistics. Those that are gone are absent.

    `folders` are relative to `root`.
    """
    found: dict[int, str] = {}
    for parts in map(parts_of, folders):
        path, place, catalog = os.path.join(root, *parts), layouts.locate(parts), Catalog()
        if not place:
            continue
        if any(kept := [_kept(path, place, each) for each in wanted]):
            found |= {number: each.elements for number, each in enumerate(kept) if each}
            continue
        try:
            records = FolderReader(path, place, catalog).read(os.listdir(path), True)
        except OSError:
            continue
        for number, observation in enumerate(wanted):
            same = (records.rows["tensor"] == catalog.tensors.id(observation.tensor)).nonzero()[0]
            distances = np.abs(records.rows["sequence"][same] - observation.sequence)
            # Positions shift as a producer rewrites its list, but a timestamp tells one execution from another.
            if len(same) and not (place.timed and distances.min()):
                found[number] = records.files[same[distances.argmin()]]
    return found


def files_of(root: str, folders: Sequence[str], seen: Observation) -> tuple[str, str]:
    """The file of a row's elements, and the one that says which of its samples are bad. `folders` are absolute."""
    relative = [os.fsencode(folder.removeprefix(root).lstrip("/")) for folder in folders]
    places = [(os.path.join(root, *parts), layouts.locate(parts)) for parts in map(parts_of, relative)]
    samples = next((kept.samples for path, place in places if place and (kept := _kept(path, place, seen))), "")
    return tensor_files(root, relative, [seen]).get(0, ""), samples


def _kept(folder: str, place: Place, seen: Observation) -> Kept | None:
    return next(filter(None, (source.kept(folder, seen) for source in place.sources)), None)
