"""Drives the engine through a finished dump."""

import contextlib
import heapq
import os
from collections.abc import Callable, Iterator
from pathlib import PurePath

from msgspec import Struct
from msgspec.structs import replace

from dumpwatch.config import Config, Run, named
from dumpwatch.engine import Engine, shares
from dumpwatch.engine.shares import Cluster
from dumpwatch.errors import ConfigError, printable
from dumpwatch.model import Hit, RunStatus
from dumpwatch.runs import find_run
from dumpwatch.runs.reader import RunReader
from dumpwatch.runs.view import RunView
from dumpwatch.sources.paths import Parts
from dumpwatch.store import Database
from dumpwatch.tensorfiles.jobs import Measure


class Report(Struct, frozen=True):
    view: RunView
    hits: list[Hit]
    """Each watchpoint's earliest come first."""
    note: str | None = None
    """Set if what was checked is not simply the folder that was named."""

    @property
    def status(self) -> RunStatus:
        return self.view.status

    @property
    def faulty(self) -> bool:
        return any(incident.is_alert for incident in self.status.incidents)

    @property
    def incomplete(self) -> bool:
        return self.status.has_gaps


@contextlib.contextmanager
def check(
    folder: str,
    config: Config,
    *,
    progress: Callable[[RunStatus], None] | None = None,
    measure: Measure | None = None,
    cluster: Cluster | None = None,
    batch_seconds: float = 0.25,
) -> Iterator[Report]:
    """Check every tensor in `folder`. The report's history lasts until the block ends. Raises ConfigError.

    A `cluster` is given whole ranks where that works, and the report then has no history.
    """
    path = require_folder(folder)
    with contextlib.closing(Database()) as database:

        def drive(root: str, within: Parts = ()) -> Engine:
            own = [run for run in config.runs if run.path == root]
            globbed = [replace(run, path=root, name="") for run in config.runs if PurePath(root).match(run.path)]
            run = named([*own, *globbed, Run(path=root)][0])
            if cluster and not within and (gathered := shares.gather(run, config, database, cluster)):
                return gathered
            engine = Engine(
                run, config, database, finished=True, within=within, measure=measure, batch_seconds=batch_seconds
            )
            while engine.poll():
                if progress:
                    progress(engine.status)
            return engine

        note = problem = None
        if inside := find_run.enclosing(path):
            note = f"{path} is a part of the run in {inside[0]}; only this part was checked"
        engine = drive(*inside) if inside else drive(path)
        near = find_run.runs_near(path, engine.has_logs) if engine.only_loose_files else []
        if len(near) == 1 and _is_empty(engine.status, apart_from=near[0]):
            note, engine = f"nothing to check in {path} itself; checked the run in {near[0]}", drive(near[0])
            near = []
        elif len(near) == 1 and engine.has_logs and not any(each.is_alert for each in engine.status.incidents):
            note, engine = f"checked the run in {near[0]}; the logs in {path} have no incident", drive(near[0])
            near = []
        if engine.status.checked.tensors or engine.status.incidents:
            problem = find_run.explain_loose(path, near, engine.has_logs)
            problem = problem or find_run.blind_spot(engine.run.path, empty=False)
        elif near or not (engine.status.unreadable_now or engine.status.problem):
            note, problem = None, find_run.explain_empty(path if near else engine.run.path, near)
        status = replace(engine.status, problem=problem or engine.status.problem)
        view = RunView(
            status=status, root=engine.run.path, reader=RunReader(engine.run.path, engine.store, engine.graphs)
        )
        hits = _interleaved(engine.store.after_first_hits(engine.store.hits()))
        yield Report(view, hits, note and printable(note))


def _interleaved(hits: list[Hit]) -> list[Hit]:
    """How watchpoints and ranks took turns depends on the size of the batches, and so on the machine's speed."""
    series: dict[tuple[str, int], list[Hit]] = {}
    for hit in hits:
        series.setdefault((hit.watchpoint, hit.rank), []).append(hit)
    merged = heapq.merge(*series.values(), key=lambda hit: (hit.iteration, hit.rank, hit.sequence, hit.watchpoint))
    return [replace(hit, id=number) for number, hit in enumerate(merged, 1)]


def require_folder(folder: str) -> str:
    """Its absolute path. Raises ConfigError."""
    path = os.path.abspath(folder)
    try:
        os.scandir(path).close()
    except NotADirectoryError as error:
        raise ConfigError(f"{folder} is not a folder; for a single file use `dumpwatch stats`") from error
    except OSError as error:
        raise ConfigError(f"{folder}: {error.strerror}; name a folder that this user can read") from error
    return path


def _is_empty(status: RunStatus, apart_from: str) -> bool:
    """The files of a run further down are listed as unreadable, since they are not where this run's would be."""
    below = os.path.join(printable(apart_from), "")
    own = [each for each in status.unreadable if not os.path.join(status.path, each.path).startswith(below)]
    return not (status.checked.tensors or status.incidents or own)
