"""The runs in a daemon's state folder, whether or not that daemon is running."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from dumpwatch.errors import DumpwatchError
from dumpwatch.runs.reader import RunReader
from dumpwatch.settings import nearest
from dumpwatch.sources import known
from dumpwatch.store import Database, RunStore

TAUGHT_STEPS = 16


@contextlib.contextmanager
def stored(state: Path, name: str | None = None) -> Iterator[list[RunReader]]:
    """All of them, or those of one name. Raises DumpwatchError."""
    with contextlib.closing(Database(state, read_only=True)) as database:
        runs = [(each, os.fsdecode(path)) for each, path in database.query("SELECT name, path FROM runs ORDER BY id")]
        if name is not None and runs and name not in dict(runs):
            raise DumpwatchError(f"no run is named {name!r}; {nearest(name, dict(runs))}")
        stores = [(RunStore(database, each, path), path) for each, path in runs if name in (None, each)]
        yield [_taught(RunReader(path, store, known.graphs(path, store.catalog))) for store, path in stores]


def _taught(reader: RunReader) -> RunReader:
    """Roles may be inferred from the steps themselves, so each rank's graph is shown the last few."""
    for rank in reader.ranks():
        for _, head in reader.steps(rank, TAUGHT_STEPS):
            if head.settled and len(rows := reader.rows(head.id)):
                reader.graph(rank).learn(rows, os.path.join(reader.root, os.fsdecode(head.folders[0])), 0)
                reader.graph(rank).observe(rows)
    return reader
