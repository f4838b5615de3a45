"""Decides when the daemon writes a snapshot."""

from collections.abc import Callable
from pathlib import Path

import anyio

from dumpwatch.config import Config
from dumpwatch.engine.overview import Overview
from dumpwatch.model import Incident, RecorderStatus
from dumpwatch.store import Database


class FlightRecorder:
    def __init__(self, state: Path, config: Config, database: Database, overview: Callable[[], Overview]) -> None:
        self.status = RecorderStatus()

    def request(self, trigger: str, incident: Incident | None = None) -> None:
        pass

    def reconfigure(self, config: Config) -> None:
        pass

    async def serve(self) -> None:
        await anyio.sleep_forever()

    def finish(self, crash: Exception | None) -> None:
        pass
