"""Writes the daemon's snapshots, one at a time."""

import contextlib
import logging
import os
import shutil
import sqlite3
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from dumpwatch import rdr
from dumpwatch.config import Config
from dumpwatch.errors import printable
from dumpwatch.files import Stamp, stamp_if_there
from dumpwatch.model import Incident, RecorderStatus, Snapshot
from dumpwatch.rdr import folder
from dumpwatch.runs import Overview
from dumpwatch.settings import size_bytes
from dumpwatch.snapshots import archive, daemon_state
from dumpwatch.snapshots.content import Budget, Content, home
from dumpwatch.snapshots.read_timeout import ReadTimeout
from dumpwatch.store import Database, StateLostError

log = logging.getLogger(__name__)

MAX_PART_BYTES = 256 << 20
"""For the statistics, and for the graph files."""
HURRIED_PART_BYTES = 32 << 20
HURRIED_SECONDS = 0.5


class Order(Struct, frozen=True):
    """One snapshot to write."""

    trigger: str
    incidents: Sequence[Incident] = ()
    tasks: Sequence[str] = ()
    crash: Exception | None = None


class Writer:
    """It blocks, and one thread at a time may use it. Any thread may read `status` and call `configure` and `hurry`."""

    def __init__(self, state: Path, config: Config, database: Database, overview: Callable[[], Overview]) -> None:
        self.status = RecorderStatus()
        self._state = Path(os.path.abspath(state))
        self._database = database
        self._overview = overview
        self._timeout = ReadTimeout()
        self._part_bytes: int | None = None
        self._stored: list[archive.Stored] = []
        self._stamp: Stamp | None = None
        self._log = daemon_state.RecentLog()
        self._given: rdr.Settings | None = None
        self.configure(config)
        logging.getLogger("dumpwatch").addHandler(self._log)

    def configure(self, config: Config) -> None:
        self._config, given = config, rdr.settings(config.rdr.enable, config.rdr.mode, config.rdr.path)
        if given != self._given:  # so that a disabled recorder warns once, and not at each reload
            default = self._state / "snapshots" if given.enable else None
            self._given, self.settings = given, rdr.RecorderManager(given.enable, given.mode, given.path or default)

    def hurry(self) -> None:
        """The daemon is stopping."""
        self._timeout.seconds, self._part_bytes = HURRIED_SECONDS, HURRIED_PART_BYTES

    def take_stock(self) -> None:
        """Find the snapshots that are ours. The daemons of other hosts may share the folder."""
        root = self.settings.path
        if self.settings.enabled:
            folder.sweep(root)
            private, host = root.is_relative_to(self._state), folder.host()
            stored = [each for each in archive.listing(root) if each.manifest.trigger in archive.WORTH]
            self._publish([each for each in stored if private or each.manifest.host == host])

    def notice_changes(self) -> None:
        """Take stock if the folder has changed, as when a person has deleted a snapshot."""
        before, self._stamp = self._stamp, stamp_if_there(str(self.settings.path))
        if self._stamp != before:
            self.take_stock()

    def is_recorded(self, incident: Incident) -> bool:
        """The claim is made once the snapshot is whole. If the daemon was killed in between, the manifest tells."""
        with contextlib.suppress(StateLostError, sqlite3.Error):
            if self._database.claimed(_key(incident)):
                return True
        manifests = (each.manifest for each in self._stored if each.path.is_relative_to(self._state))
        return any(incident.id in each.incidents and each.time >= incident.opened_at for each in manifests)

    def write(self, order: Order) -> bool:
        """False if it failed, which is logged and counted."""
        root, config = self.settings.path, self._config
        try:
            path = self._export(order, root, config)
        except rdr.SnapshotError as error:
            return self._fail(str(error))
        except Exception as error:  # a fault in what a snapshot says must not end the checking
            log.exception("a snapshot failed; please report this")
            return self._fail(f"a snapshot failed: {error!r}")
        for incident in order.incidents:
            with contextlib.suppress(StateLostError, sqlite3.Error):
                self._database.claim(_key(incident))
        self.take_stock()
        self._publish(archive.trim(self._stored, path, size_bytes(config.rdr.max_bytes)))
        written = self.status.written | {order.trigger: self.status.written.get(order.trigger, 0) + 1}
        self.status = replace(self.status, written=written, problem=None)
        log.info("wrote a snapshot (%s) to %s", order.trigger, printable(str(path)))
        return True

    def _export(self, order: Order, root: Path, config: Config) -> Path:
        overview, manager = self._overview(), rdr.RecorderManager(path=root)
        content = Content(manager, self._budget(root, config), config.rdr.iterations, self._timeout)
        causes, troubled = [each.id for each in order.incidents], {each.run for each in order.incidents}
        views = [view for view in overview.runs if view.status.name in troubled] or list(overview.runs)
        views.sort(key=lambda view: (view.status.verdict != "critical", view.status.verdict != "warning"))
        for view in views:
            content.add_state(view)
            try:
                if view.reader:
                    content.add_evidence(view, view.reader, causes)
            except (StateLostError, sqlite3.Error):
                content.left_out["runs whose state could not be read"] += 1
        content.left_out["runs with no part in the incident"] += len(overview.runs) - len(views)
        run, rank = (views[0].status.name, home(views[0])) if views else ("", 0)
        for recorder in daemon_state.recorders(overview, config, self._log.text(), order.tasks, order.crash, run, rank):
            manager.record(recorder)
        path = manager.trigger_all(order.trigger, incidents=tuple(causes), left_out=content.left_out)
        assert path
        return path

    def _budget(self, root: Path, config: Config) -> Budget:
        """On a disk that is nearly full, a small snapshot is better than none."""
        room = size_bytes(config.rdr.max_bytes)
        with contextlib.suppress(OSError):
            room = min(room, shutil.disk_usage(root if root.exists() else root.parent).free // 2)
        tensors = min(size_bytes(config.rdr.tensor_bytes), room // 2, self._part_bytes or room)
        most = self._part_bytes or MAX_PART_BYTES
        return Budget(tensors, statistics=min(most, room // 4), graphs=min(most, room // 8))

    def _fail(self, problem: str) -> bool:
        if problem != self.status.problem:
            log.error("%s", problem)
        self.status = replace(self.status, errors=self.status.errors + 1, problem=problem)
        return False

    def _publish(self, stored: list[archive.Stored]) -> None:
        self._stored = stored
        self.status = replace(self.status, snapshots=tuple(map(_listed, reversed(stored))))


def _listed(stored: archive.Stored) -> Snapshot:
    """The manifests of 0.1.0 name no runs, but their folders do."""
    about = stored.manifest
    folders = (record.run for record in map(archive.parse, about.files) if record and record.run)
    return Snapshot(
        path=printable(str(stored.path)),
        trigger=about.trigger,
        time=about.time,
        bytes=about.bytes,
        runs=about.runs or tuple(dict.fromkeys(folders)),
        incidents=about.incidents,
    )


def _key(incident: Incident) -> str:
    return f"snapshot {incident.id}"
