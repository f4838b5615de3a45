"""What a run's dump takes of its disk."""

from dumpwatch.engine import Engine
from dumpwatch.model import DiskStatus


class Keeper:
    def __init__(self, engine: Engine) -> None:
        self.status = DiskStatus()
        self._engine = engine

    def tend(self, now: float) -> None:
        self.status = DiskStatus(dump_bytes=self._engine.status.checked.bytes)
