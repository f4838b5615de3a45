"""Finds ranks that go on, but hold the others up."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import median

from msgspec.structs import replace

from dumpwatch.model import Incident
from dumpwatch.pipeline.tracks import Track

SLOW = 0.7
"""Of the other ranks' rate."""
WAIT_SHARE_LEAD = 0.25
WINDOW_SECONDS = 5
WINDOW_STEPS = 5
WINDOWS_TO_OPEN = 2
"""More than one, so that a single pause has left the window before it counts."""


class Stragglers:
    def __init__(self) -> None:
        self._slow_since: dict[int, float] = {}
        self._slow_at: dict[int, float] = {}

    def find(self, now: float, tracks: Sequence[Track], held: Mapping[int, Incident]) -> list[Incident]:
        """The stragglers now, given those of the last call by rank. One lasts for a window after it was last slow."""
        found = dict(held)
        groups = defaultdict(list)
        for track in tracks:
            if track.learnt and track.marks and now - track.marks[-1][0] <= 3 * track.usual_gap:
                groups[track.kind].append(track)
        slow_since, window = {}, float(WINDOW_SECONDS)
        for group in groups.values():
            window = max(WINDOW_SECONDS, WINDOW_STEPS * median(track.usual_gap for track in group))
            for track, text in _slow(now, group, window):
                since = slow_since[track.rank] = self._slow_since.get(track.rank, now)
                self._slow_at[track.rank] = now
                if track.rank in found:
                    found[track.rank] = replace(found[track.rank], last_iteration=track.iteration)
                elif now - since >= WINDOWS_TO_OPEN * window:
                    found[track.rank] = _incident(track, text)
        self._slow_since = slow_since
        return [incident for rank, incident in found.items() if now - self._slow_at[rank] < window]


def _slow(now: float, group: list[Track], window: float) -> list[tuple[Track, str]]:
    if len(group) < 2:
        return []
    rates = {track.rank: rate for track in group if (rate := track.rate(now, window)) is not None}
    pipelines = [track.pipeline for track in group if track.pipeline]
    fed = [pipeline for pipeline in pipelines if pipeline.verdict == "keeps_up"]
    usual_wait = median(pipeline.consumer_wait_share or 0 for pipeline in fed) if fed else 0
    # The upper median is a healthy rank's, also where there are only two.
    usual_rate = sorted(rates.values())[len(rates) // 2] if rates else 0
    furthest = sorted(track.position for track in group)[len(group) // 2]
    slow = []
    for track in group:
        pipeline, rate = track.pipeline, rates.get(track.rank)
        if rate is not None and rate < SLOW * usual_rate and track.position < furthest:
            slow.append((track, f"advances at {rate / usual_rate:.0%} of the other ranks' pace."))
        elif pipeline and pipeline.verdict == "input_bound" and 2 * len(fed) >= len(group):
            # Ranks that meet in a collective share one pace. The one to blame is the one that waits for data.
            share = pipeline.consumer_wait_share
            if share is None or share >= usual_wait + WAIT_SHARE_LEAD:
                slow.append((track, "waits for data while the other ranks do not."))
    return slow


def _incident(track: Track, text: str) -> Incident:
    pipeline = track.pipeline
    slow = pipeline.bottleneck if pipeline else None
    stage = next(op for op in pipeline.ops if op.op_id == slow.op_id) if pipeline and slow else None
    summary = f"Rank {track.rank} {text}" + (f" Its slow stage is {stage.title}." if stage else "")
    return replace(
        track.incident("straggler", "warning", stage, summary),
        story=(summary, pipeline.evidence, pipeline.remedy or "") if pipeline and stage else (summary,),
        ranks=(track.rank,),
    )
