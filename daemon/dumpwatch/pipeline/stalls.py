"""Decides whether ranks that make no progress have stalled, and whether that may page someone."""

from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from msgspec.structs import replace

from dumpwatch.model import Incident, Severity
from dumpwatch.pipeline.status import Job, Operator
from dumpwatch.pipeline.tracks import Track

NOTICE_SECONDS = 10
"""The least silence that is recorded."""
KILLED_SECONDS = 5
OUT_OF_REACH_SECONDS = 60
"""NFS may serve a replaced file from its cache for this long."""
PIPELINE_SECONDS = 20
STEP_SECONDS = 30
BETWEEN_EPOCHS_SECONDS = 120
SLOW_START_SECONDS = 60
FIRST_BATCH_SECONDS = 600
PAUSE_SECONDS = 3600
"""For the first step, and for a loop that takes no batch but is visibly at work."""
HISTORY_SECONDS = 86_400
"""A job that died longer ago than this, as when the daemon is pointed at an old dump, is no news."""
STEPS_BEHIND = 3


class Stop(NamedTuple):
    track: Track
    severity: Severity
    blame: int
    """Where ranks wait for one another, the one with the most is the cause."""
    text: str


def find(now: float, tracks: Sequence[Track], stall_after: float | None) -> list[Stop]:
    """The ranks that have stopped, the likeliest cause first."""
    silent = [track for track in tracks if now - track.moved_at >= min(KILLED_SECONDS, stall_after or KILLED_SECONDS)]
    failed = [track for track in tracks if _life(track) == "failed" and track not in silent]
    if not silent and not failed:
        return []
    moving = [track for track in tracks if now - track.moved_at < max(KILLED_SECONDS, 2 * track.usual_gap)]
    # The others wait in a collective while one rank saves, or evaluates with a pipeline of its own.
    busy_at = max((track.active_at for track in tracks if track.active_at > track.moved_at), default=float("-inf"))
    busy_at = now if any(map(_paused, tracks)) else busy_at
    roots = {track.pipeline.root for track in moving if track.pipeline}
    stops = []
    for track in silent + failed:
        if _life(track) is None:
            stop = _without_probe(now, track, tracks, moving, stall_after)
        else:
            aside = bool(roots and track.pipeline and track.pipeline.root not in roots)
            stop = _with_probe(now, track, now if aside else busy_at, stall_after)
        if stop:
            stops.append(stop)
    return sorted(stops, key=lambda s: (s.severity == "info", -s.blame, s.track.position, s.track.tensors))


def incident(stops: Sequence[Stop]) -> Incident:
    track, severity = stops[0].track, stops[0].severity
    stage = track.pipeline.stuck_at if track.pipeline else None
    job = track.job
    story = [f"Rank {stop.track.rank} {stop.text}" for stop in stops[:8]]
    if len(stops) > len(story):
        story.append(f"{len(stops) - len(story)} more ranks have stopped.")
    if track.learnt:
        story.append(f"Rank {track.rank} had advanced about every {track.usual_gap:.3g} s, or more often.")
    return replace(
        track.incident("stall", severity, stage, story[0]),
        source=job.where if job else None,
        story=tuple(story),
        ranks=tuple(sorted(stop.track.rank for stop in stops)),
    )


def _life(track: Track) -> str | None:
    return track.job.life if track.job else None


def _paused(track: Track) -> bool:
    job = track.job
    return bool(job and job.paused and job.life in ("beating", "frozen"))


def _with_probe(now: float, track: Track, busy_at: float, stall_after: float | None) -> Stop | None:
    assert track.pipeline and track.pipeline.job
    job, quiet, silence = track.pipeline.job, track.pipeline.quiet_seconds, now - track.moved_at
    if job.life == "finished" or _paused(track):
        return None
    if job.life in ("failed", "gone", "out_of_reach"):
        return _ended(track, job, quiet)
    if silence < min(track.limit(NOTICE_SECONDS), stall_after or float("inf")):
        return None
    if job.consumer == "starting" or track.pipeline.delivered <= 1 or not (job.consumer or track.learnt):
        return _starting(track, job, silence, stall_after)
    least, blame, text = _standstill(job, track.pipeline.stuck_at)
    if job.life == "frozen":  # one long call that holds the interpreter's lock stops the heartbeat too
        busy_at = now if track.active_at >= now - quiet - 2 else busy_at
    elif _waits_for_data(job, track.pipeline.stuck_at):  # other ranks' work does not excuse that
        busy_at = float("-inf")
    limit = stall_after or track.limit(least)
    if silence >= limit and (now - busy_at >= limit or silence >= max(limit, track.limit(PAUSE_SECONDS))):
        return Stop(track, "warning", blame, text)
    return None if now - busy_at < min(limit, NOTICE_SECONDS) else Stop(track, "info", blame, text)


def _ended(track: Track, job: Job, quiet: float) -> Stop | None:
    news: Severity = "warning" if quiet < HISTORY_SECONDS or track.learnt else "info"
    if job.life == "failed":
        return Stop(track, news, 4, f"ended unfinished, with {job.error}.")
    if quiet < (KILLED_SECONDS if job.life == "gone" else OUT_OF_REACH_SECONDS):
        return None
    if job.life == "out_of_reach":
        return Stop(track, news, 5, "was killed, has crashed or is frozen: its heartbeat ended unfinished.")
    return Stop(track, news, 5, "was killed or has crashed: its heartbeat ended unfinished.")


def _starting(track: Track, job: Job, silence: float, stall_after: float | None) -> Stop | None:
    """The first step compiles the model, and the first batch waits for workers and shuffle buffers."""
    if silence < max(stall_after or 0, FIRST_BATCH_SECONDS if job.consumer == "starting" else PAUSE_SECONDS):
        return Stop(track, "info", 0, f"is still starting{_where(job)}.") if silence >= SLOW_START_SECONDS else None
    return Stop(track, "warning", 2, f"has not got past its start{_where(job)}.")


def _standstill(job: Job, stage: Operator | None) -> tuple[float, int, str]:
    """The least silence that is a warning in the job's state, the blame that it carries, and the state in words."""
    if job.life == "frozen":
        return STEP_SECONDS, 3, "has no heartbeat, though its process lives: it is frozen or cannot write."
    if stage and _waits_for_data(job, stage):
        return max(PIPELINE_SECONDS, 3 * job.start_seconds), 3, f"waits for data: {stage.title} has stopped."
    if job.consumer == "idle":
        return BETWEEN_EPOCHS_SECONDS, 1, f"stands still between epochs{_where(job)}."
    return STEP_SECONDS, 1, f"stands still in a training step{_where(job)}; its data is ready."


def _waits_for_data(job: Job, stuck_at: Operator | None) -> bool:
    return stuck_at is not None and job.consumer in ("waiting", None)


def _where(job: Job) -> str:
    return f" at {job.where}" if job.where else ""


def _without_probe(
    now: float, track: Track, tracks: Sequence[Track], moving: Sequence[Track], stall_after: float | None
) -> Stop | None:
    silence, pipeline = now - track.moved_at, track.pipeline
    if not track.tensors and not (pipeline and pipeline.progress):
        return None
    if any(_life(other) == "finished" for other in tracks) and not moving:
        return None
    overdue = stall_after is not None and silence >= stall_after
    peers = [other for other in moving if other is not track and other.kind == track.kind and other.learnt]
    limit = track.limit(NOTICE_SECONDS) if track.learnt else max((p.limit(NOTICE_SECONDS) for p in peers), default=None)
    if not overdue and (limit is None or silence < limit):
        return None
    left_behind = 2 * len(peers) >= len(tracks) and median(p.position for p in peers) >= track.position + STEPS_BEHIND
    return _silent(track, silence, stall_after, left_behind)


def _silent(track: Track, silence: float, stall_after: float | None, left_behind: bool) -> Stop:
    """Silence alone is a warning only past `stall_after`. Without that setting, it takes a sign of a hang."""
    pipeline, overdue = track.pipeline, stall_after is not None and silence >= stall_after
    long = stall_after is None and silence >= track.limit(PIPELINE_SECONDS)
    if pipeline and pipeline.live and (stage := pipeline.stuck_at):
        # At a normal end the queues drain. Rows that wait before a stage while its consumer starves show a hang.
        jammed = bool(stage.children) and long
        return Stop(track, "warning" if overdue or jammed else "info", 3, f"gets no data: {stage.title} has stopped.")
    if left_behind:
        return Stop(track, "warning" if overdue or long else "info", 2, "has stopped while the other ranks go on.")
    if overdue:
        return Stop(track, "warning", 1, f"has been silent for longer than stall_after_seconds ({stall_after:g}).")
    return Stop(track, "info", 1, "is silent. It may have ended, paused or hung; the probe would tell which.")
