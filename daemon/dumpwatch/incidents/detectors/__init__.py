"""Faults that stay finite, judged against the run's own history."""

from typing import Any

from dumpwatch.model import Incident, Trends
from dumpwatch.settings import Section
from dumpwatch.table import Catalog, Step


class Settings(Section):
    """The `[detectors]` table."""


class Detectors:
    def __init__(self, catalog: Catalog, graphs: Any, settings: Settings) -> None:
        self.changed = 0

    def settle(self, step: Step) -> None:
        """Take in a rank's next step."""

    def findings(self) -> list[Incident]:
        return []

    def checkpoint(self, rank: int) -> bytes:
        return b""

    def restore(self, rank: int, checkpoint: bytes | None) -> None:
        """Go back to a checkpoint, or to the beginning."""

    def trends(self, rank: int) -> Trends:
        return Trends()

    def reconfigure(self, settings: Settings) -> None:
        """Use other limits from the next step on."""
