"""Turns the progress of a run's ranks into `stall` and `straggler` findings."""

from collections.abc import Mapping

from msgspec.structs import replace

from dumpwatch.findings import Episodes, Finding
from dumpwatch.model import Incident
from dumpwatch.pipeline import stalls
from dumpwatch.pipeline.status import PipelineStatus
from dumpwatch.pipeline.stragglers import Stragglers
from dumpwatch.pipeline.tracks import Track

AFTER_ALL_ROWS = 1 << 60


class Pace:
    """Follows how each rank of a run advances. What it learns is not stored, so it starts anew with the daemon."""

    def __init__(self, stall_after_seconds: float | None = None) -> None:
        self.stall_after_seconds = stall_after_seconds
        self._tracks: dict[int, Track] = {}
        self._stragglers = Stragglers()
        self._episodes = Episodes()

    @property
    def findings(self) -> tuple[Finding, ...]:
        return self._episodes.episodes

    def update(
        self, now: float, progress: Mapping[int, tuple[int, int, int]], backlog: int, pipeline: PipelineStatus
    ) -> None:
        """Open the findings that hold at the monotonic time `now`, and close the others.

        Ranks that stop together make one stall.

        `progress` gives each rank's execution, iteration and tensors checked; `backlog` the tensors still unchecked.
        """
        counted = {rank.rank: rank for rank in pipeline.ranks if any(op.rows is not None for op in rank.ops)}
        # A step of each rank may be in the making while the daemon keeps up.
        behind = backlog > sum(max(1, self._tracks[r].tensors_per_iteration) for r in progress if r in self._tracks)
        self._tracks = {rank: self._tracks.get(rank) or Track(rank, now) for rank in sorted({*progress, *counted})}
        for rank, track in self._tracks.items():
            track.update(now, progress.get(rank), counted.get(rank), behind)
        tracks = list(self._tracks.values())
        held = [finding.incident for finding in self.findings if finding.is_open]
        stops = stalls.find(now, tracks, self.stall_after_seconds)
        stall = self._revise(now, stops, next((each for each in held if each.kind == "stall"), None))
        slow = self._stragglers.find(now, tracks, {each.rank: each for each in held if each.kind == "straggler"})
        self._episodes.hold([Finding(incident=each, position=AFTER_ALL_ROWS) for each in filter(None, (stall, *slow))])

    def _revise(self, now: float, stops: list[stalls.Stop], held: Incident | None) -> Incident | None:
        """One episode lasts until the rank that it names moves, and its severity never falls."""
        for stop in stops:
            if stop.severity != "info":
                stop.track.paged = True
        found = stalls.incident(stops) if stops else None
        if held is None or (track := self._tracks.get(held.rank)) is None or track.moved_at == now:
            return found
        if not held.is_alert or (track.job and track.job.life == "finished"):
            return found
        if found and found.is_alert and found.rank == held.rank:
            return found
        return replace(held, ranks=tuple(sorted({*held.ranks, *(found.ranks if found else ())})))
