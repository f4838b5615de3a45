"""The Running Data Recorder: holds records in memory, and exports them together as one snapshot.

It needs neither the daemon nor NumPy, so a training script may use it.
"""

import atexit
import logging
import threading
from pathlib import Path

from dumpwatch.rdr.environment import Settings, settings
from dumpwatch.rdr.folder import SnapshotError
from dumpwatch.rdr.manager import RecorderManager
from dumpwatch.rdr.recorders import ExecNode, JsonRecorder, Recorder, StreamExecOrderRecorder, StringRecorder

__all__ = [
    "ExecNode",
    "JsonRecorder",
    "Recorder",
    "RecorderManager",
    "Settings",
    "SnapshotError",
    "StreamExecOrderRecorder",
    "StringRecorder",
    "instance",
    "reset",
    "settings",
    "snapshot",
    "trigger_all",
]

_lock = threading.RLock()
_instance: RecorderManager | None = None


def instance() -> RecorderManager:
    """The process's own manager, set up from `MS_RDR_ENABLE`, `MS_RDR_MODE` and `MS_RDR_PATH` on first use."""
    global _instance
    with _lock:
        if _instance is None:
            _instance = RecorderManager(*settings())
        return _instance


def trigger_all() -> Path | None:
    return instance().trigger_all()


def snapshot() -> Path | None:
    return instance().snapshot()


def reset() -> None:
    """Drop the recorders of the process's manager, and clear its `memory_recorded`."""
    instance().clear()


@atexit.register
def _end() -> None:
    try:
        if _instance:
            _instance.snapshot()
    except SnapshotError as error:
        logging.getLogger(__name__).error("%s", error)
