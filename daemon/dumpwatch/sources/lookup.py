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


def samples_file(root: str, folders: Sequence[bytes], seen: Observation) -> str:
    """The file that says which samples of a tensor are bad, or "" if there is none."""
    places = [(os.path.join(root, *parts), layouts.locate(parts)) for parts in map(parts_of, folders)]
    return next((kept.samples for path, place in places if place and (kept := _kept(path, place, seen))), "")


def _kept(folder: str, place: Place, seen: Observation) -> Kept | None:
    return next(filter(None, (source.kept(folder, seen) for source in place.sources)), None)
