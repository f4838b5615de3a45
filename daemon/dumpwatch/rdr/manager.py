"""Holds recorders until a snapshot is due."""

import logging
import os
import threading
from collections.abc import Mapping
from pathlib import Path

from dumpwatch.errors import ConfigError, plain, printable
from dumpwatch.rdr import folder
from dumpwatch.rdr.recorders import Recorder

log = logging.getLogger(__name__)

DEFAULT_PATH = "rdr"


class RecorderManager:
    """Any thread may call any method, and so may a signal handler. Recording never waits for an export."""

    def __init__(self, enable: bool = True, mode: int | None = 1, path: str | os.PathLike[str] | None = None) -> None:
        """Mode 1 exports on request only, and mode 2 at a normal end too. Raises ConfigError for any other."""
        if mode not in (None, 1, 2):
            raise ConfigError(f"the RDR mode is {mode!r}; use 1 (export on failure) or 2 (at a normal end too)")
        self.mode = mode or 1
        self.path = Path(os.path.abspath(os.path.expanduser(path or DEFAULT_PATH)))
        self.memory_recorded = False
        """Set it once the memory record has been taken."""
        self._enabled = bool(enable)
        self._recorders: dict[tuple[str, str, str, int], Recorder] = {}
        self._lock = threading.RLock()
        self._ending = threading.RLock()
        if not enable and (path or self.mode != 1):
            log.warning("RDR is disabled, so its mode and path have no effect; set MS_RDR_ENABLE=1 or enable = true")

    @property
    def enabled(self) -> bool:
        return self._enabled

    def record(self, recorder: Recorder | None) -> bool:
        """Hold a recorder, in place of any with the same module and name (for the same run and rank)."""
        if not self._enabled or recorder is None:
            return False
        with self._lock:
            self._recorders[recorder.module, recorder.name, recorder.run, recorder.rank] = recorder
        return True

    def get(self, module: str, name: str, *, run: str = "", rank: int = 0) -> Recorder | None:
        return self._recorders.get((str(module), str(name), run, rank))

    def clear(self) -> None:
        with self._lock:
            self._recorders = {}
            self.memory_recorded = False

    def trigger_all(
        self, trigger: str = "manual", *, incidents: tuple[int, ...] = (), left_out: Mapping[str, int] = {}
    ) -> Path | None:
        """Export every recorder, and keep them. Returns the snapshot's folder, or None if there is nothing to export.

        The arguments go into the manifest. Raises SnapshotError if the folder cannot be written.
        """
        return self._export(list(self._recorders.copy().values()), trigger, incidents, left_out)

    def snapshot(self) -> Path | None:
        """The normal end. In mode 2, export and then clear, so that a second call exports nothing."""
        with self._ending:
            exported = self._recorders.copy()
            if self.mode != 2 or not exported:
                return None
            written = self._export(list(exported.values()), "end", (), {})
            with self._lock:  # what was recorded meanwhile stays
                held = self._recorders.copy().items()
                self._recorders = {key: each for key, each in held if exported.get(key) is not each}
                self.memory_recorded = False
            return written

    def _export(
        self, recorders: list[Recorder], trigger: str, incidents: tuple[int, ...], left_out: Mapping[str, int]
    ) -> Path | None:
        if not self._enabled:
            return None
        if not recorders:
            path = plain(printable(str(self.path)))
            log.warning("there is no recorder to export, so nothing is written to %s", path)
            return None
        return folder.write(self.path, recorders, trigger, incidents, left_out)
