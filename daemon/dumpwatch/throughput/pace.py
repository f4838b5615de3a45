"""Turns the progress of a run's ranks into `stall` and `straggler` findings."""

from collections.abc import Mapping

from msgspec.structs import replace

from dumpwatch.model import Incident
from dumpwatch.throughput import stalls
from dumpwatch.throughput.status import PipelineStatus
from dumpwatch.throughput.stragglers import Stragglers
from dumpwatch.throughput.tracks import Track


class Pace:
    def __init__(self, stall_after_seconds: float | None = None) -> None:
        self.stall_after_seconds = stall_after_seconds
        self._tracks: dict[int, Track] = {}
        self._stragglers = Stragglers()
        self._stall: Incident | None = None

    def update(
        self, now: float, progress: Mapping[int, tuple[int, int, int]], backlog: int, pipeline: PipelineStatus
    ) -> list[Incident]:
        """The findings that hold at the monotonic time `now`. Ranks that stop together make one stall.

        `progress` gives each rank's execution, iteration and tensors checked; `backlog` the tensors still unchecked.
        """
        counted = {rank.rank: rank for rank in pipeline.ranks if any(op.rows is not None for op in rank.ops)}
        # A step of each rank may be in the making while the daemon keeps up.
        behind = backlog > sum(max(1, self._tracks[r].tensors_per_iteration) for r in progress if r in self._tracks)
        self._tracks = {rank: self._tracks.get(rank) or Track(rank, now) for rank in sorted({*progress, *counted})}
        for rank, track in self._tracks.items():
            track.update(now, progress.get(rank), counted.get(rank), behind)
        tracks = list(self._tracks.values())
        self._stall = self._revise(now, stalls.find(now, tracks, self.stall_after_seconds))
        return ([self._stall] if self._stall else []) + self._stragglers.find(now, tracks)

    def _revise(self, now: float, stops: list[stalls.Stop]) -> Incident | None:
        """One episode lasts until the rank that it names moves, and its severity never falls."""
        for stop in stops:
            if stop.severity != "info":
                stop.track.paged = True
        found, held = stalls.incident(stops) if stops else None, self._stall
        if held is None or (track := self._tracks.get(held.rank)) is None or track.moved_at == now:
            return found
        if not held.pages or (track.job and track.job.life == "finished"):
            return found
        if found and found.pages and found.rank == held.rank:
            return found
        return replace(held, ranks=tuple(sorted({*held.ranks, *(found.ranks if found else ())})))
