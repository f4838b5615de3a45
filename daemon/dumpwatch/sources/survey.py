"""Every tensor below a path, whatever the layout."""

import os
from collections.abc import Iterator

import numpy as np

from dumpwatch import table
from dumpwatch.errors import ConfigError, UnreadableError, printable
from dumpwatch.files import problem
from dumpwatch.model import Direction, Tensor
from dumpwatch.sources import known
from dumpwatch.sources.folder import FolderReader
from dumpwatch.sources.layouts import locate
from dumpwatch.sources.paths import natural
from dumpwatch.sources.records import Records, no_records, select
from dumpwatch.sources.source import Place
from dumpwatch.table import Catalog
from dumpwatch.tensorfiles import ascend
from dumpwatch.tensorfiles.tensors import SUFFIXES


def records_below(path: str, catalog: Catalog) -> Iterator[tuple[str, Records]]:
    """The tensors of one file, or of each folder at and below a path, in order of sequence. Folders are absolute.

    A folder that cannot be listed has a problem under the name "". Raises ConfigError if there is no such path.
    """
    path = os.path.abspath(path)
    if os.path.isdir(path):
        yield from _walk(path, catalog)
    elif os.path.lexists(path):
        folder, name = os.path.split(path)
        yield folder, _file(folder, name, catalog)
    else:
        raise ConfigError(f"{printable(path)}: no such file or folder")


def _walk(root: str, catalog: Catalog) -> Iterator[tuple[str, Records]]:
    todo = [root]
    visited = set()
    while todo:
        folder = todo.pop()
        try:
            status = os.stat(folder)
            if (status.st_dev, status.st_ino) in visited:  # links may lead in a circle
                continue
            visited.add((status.st_dev, status.st_ino))
            with os.scandir(folder) as entries:
                is_folder = {entry.name: _is_folder(entry) for entry in entries}
        except OSError as error:
            yield folder, no_records({"": problem(error)})
            continue
        records = _read(folder, [name for name in is_folder if not is_folder[name]], catalog)
        below = {name for name in is_folder if is_folder[name]}
        for source in known.SOURCES if records.files else ():
            if any(name in is_folder for name in source.statistics_files):
                below.difference_update(source.subfolders)
        if records.files or records.problems:
            yield folder, records
        todo += [os.path.join(folder, name) for name in sorted(below, key=natural, reverse=True)]


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:
        return False


def _read(folder: str, names: list[str], catalog: Catalog) -> Records:
    place = locate(tuple(folder.split(os.sep)[-4:]))
    reader = FolderReader(folder, Place(graph=place.graph if place else 0, sources=known.SOURCES), catalog)
    return _in_order(reader.read(names, final=True))


def _in_order(records: Records) -> Records:
    """The tensors among the records."""
    records = select(records, records.rows["flags"] & table.OVERFLOW_RECORD == 0)
    sequences = records.rows["sequence"]
    order = np.lexsort((sequences,) if records.iterations is None else (sequences, records.iterations))
    files = [records.files[index] for index in order.tolist()]
    return Records(table.pick(records.rows, order), files, records.identities[order], records.problems)


def _file(folder: str, name: str, catalog: Catalog) -> Records:
    path = os.path.join(folder, name)
    for source in known.SOURCES:
        if records := source.read_file(folder, name, catalog):
            return _in_order(records)
    parts: list[tuple[Direction, int]]
    try:
        parts = [("output", 0)] if name.endswith(SUFFIXES) else ascend.parts(path)
    except OSError as error:
        return no_records({name: problem(error)})
    except UnreadableError:
        kinds = "a .npy or .pt file, statistic.csv, dump.json or an Ascend operator file"
        return no_records({name: problem(UnreadableError(f"expected {kinds}"))})
    rows = table.blank(len(parts))
    node = printable(os.path.splitext(name)[0])
    rows["tensor"] = [catalog.tensors.id(Tensor(0, "Tensor", node, io, slot)) for io, slot in parts]
    rows["part"] = rows["sequence"] = np.arange(len(parts))
    return Records(rows, [path] * len(parts), np.arange(len(parts), dtype=np.uint64))
