"""Series of steps whose gradients overflow: the normal work of a loss scaler, until they do not end."""

import numpy as np
from msgspec.structs import replace

from dumpwatch.findings import GATHERED, Family, Finding, Origin
from dumpwatch.graph import Graph
from dumpwatch.incidents.non_finite.summary import tell
from dumpwatch.incidents.rank_memory import OverflowSeries, RankMemory, SoundStep
from dumpwatch.roles import BACKWARD, DERIVATIVE, HOLDS_WEIGHT, TRAINED, UPDATE
from dumpwatch.table import OVERFLOW_RECORD, Step

PERSISTENT_STEPS = 6
DESCENT_STEPS = 32
"""A first descent whose scale is not dumped may take this long: scales start as high as 2**32, and halve."""
UNSCALED_STEPS = 8
"""In a first descent, overflows in a row that leave the scale where it was."""
MAX_PERIOD = 64


def overflow(
    memory: RankMemory,
    step: Step,
    graph: Graph,
    origin: Origin,
    hits: int,
    scale: float | None,
    whole: bool,
    told: bool = False,
) -> None:
    """Count a step whose gradients overflowed. One that is not over changes no verdict.

    `told` says that the origin has a finding of its own.
    """
    series, weights = memory.series, _weights(step, graph)
    if (
        series
        and memory.period
        and not graph.shows.updates_may_be_hidden
        and not (graph.marks(step.rows) & UPDATE).any()
    ):
        weights = series.weights  # no update ran; with no graph file, a batch or a scale may pass for a weight
    if series and whole and _is_broken(memory, series, step, scale, weights):
        _note_if_applied(memory, graph, weights)
        end(memory)
        series = None
    if series is None:
        incident = replace(tell(origin, "skipped"), hits=hits, last_iteration=step.iteration)
        episode = memory.begun(origin, "skipped", incident)
        series = OverflowSeries(episode=episode, first_scale=scale, scale=scale, weights=weights, told=told)
    elif whole:
        if graph.shows.traces_some_steps and origin.certain and not series.episode.certain:
            series = replace(series, episode=series.episode.explained_by(origin))
        fell = scale is not None and series.scale is not None and scale < series.scale
        series = replace(
            series,
            episode=series.episode.continued(memory.steps, step.iteration, hits),
            steps=series.steps + 1,
            scale=scale,
            unscaled_steps=1 if fell else series.unscaled_steps + 1,
            weights=weights,
        )
    if whole:
        # Weights that are shown before the update tell only of the step before.
        memory.has_skipped |= graph.shows.weights_before_update and series.steps > 1 and bool(weights)
        memory.suspect = origin
        memory.since_update += 1
        series = replace(series, episode=_judged(memory, series))
    memory.series = series


def train(memory: RankMemory, step: Step, graph: Graph, marks: int) -> None:
    """Take in a settled step with no overflow and no harm, whose rows have these marks between them.

    One with no backward pass, as in evaluation, is no proof.
    """
    shows = graph.shows
    tells_of_the_last_update = shows.weights_before_update and marks & HOLDS_WEIGHT
    if memory.series and tells_of_the_last_update and not _note_if_applied(memory, graph, _weights(step, graph)):
        memory.has_skipped = True
        memory.series = replace(memory.series, episode=_judged(memory, memory.series))
    if not marks & (DERIVATIVE if shows.roles_are_inferred else BACKWARD):
        return
    memory.sound = SoundStep(iteration=step.iteration, first=not memory.has_trained, updated=bool(marks & UPDATE))
    memory.since_update += 1
    if marks & UPDATE:
        memory.period = min(memory.since_update, MAX_PERIOD) if not memory.suspect else memory.period or 1
        memory.since_update = 0
    if marks & UPDATE or memory.period == 1 or (not memory.period and memory.has_trained):
        memory.suspect = None
    memory.has_trained = True
    end(memory, step.iteration)


def _note_if_applied(memory: RankMemory, graph: Graph, weights: float) -> bool:
    """Weights that have changed and are finite show that the job replaced the bad gradients, and skipped nothing."""
    series = memory.series
    assert series and series.episode.origin
    changed = graph.shows.weights_before_update and weights and series.weights and weights != series.weights
    if not changed or graph.is_scaled() or series.episode.family == "stalled":
        return False
    told = tell(
        replace(series.episode.origin, ending="; the update went ahead, and left the weights finite"), "absorbed"
    )
    episode = series.episode.revised(severity=told.severity, summary=told.summary)
    memory.series, memory.suspect = replace(series, episode=replace(episode, family="absorbed")), None
    return True


def hand_over(memory: RankMemory, origin: Origin) -> int:
    """The overflow did harm after all, so its series is no finding of its own. Gives the hits that it had."""
    series = memory.series
    if not series or series.episode.origin != origin:
        return 0
    memory.series = None
    return series.episode.incident.hits


def end(memory: RankMemory, recovered: int | None = None) -> None:
    """The series is over. If it was harmless, it is counted with the earlier ones."""
    series, memory.series = memory.series, None
    if not series or not series.shown:
        return
    episode = series.episode
    if episode.incident.is_alert:
        episode = episode.revised(recovered_iteration=recovered)
    at = next(iter(memory.find(episode.family)), None) if episode.family in GATHERED else None
    if at is not None:
        episode = memory.episodes[at].continued(
            episode.last_step, episode.incident.last_iteration, episode.incident.hits
        )
    memory.put(at, episode.closed())


def _is_broken(memory: RankMemory, series: OverflowSeries, step: Step, scale: float | None, weights: float) -> bool:
    """Whether an update must have been applied since the series' last step."""
    if weights and series.weights and weights != series.weights and scale == series.scale:
        return True
    if memory.iteration is None or step.iteration <= memory.iteration + 1:
        return False
    # A dump of overflows only has no trace of the good steps between them.
    held = scale is not None and series.scale is not None and 1 < series.scale <= scale
    return held or bool((step.rows["flags"] & OVERFLOW_RECORD).any())


def _weights(step: Step, graph: Graph) -> float:
    marks = graph.marks(step.rows)
    trained = marks & (HOLDS_WEIGHT | TRAINED) == HOLDS_WEIGHT | TRAINED
    if graph.shows.weights_before_update:
        trained &= marks & BACKWARD == 0
    return float(np.nansum(np.unique(step.rows["l2"][trained])))


def _is_persistent(memory: RankMemory, series: OverflowSeries) -> bool:
    period = memory.period or 1
    if series.episode.family == "stalled":
        return True
    if series.steps < PERSISTENT_STEPS * period or not memory.has_skipped:
        return False
    if memory.has_trained or (series.episode.origin and series.episode.origin.hopeless):
        return True
    if series.scale is None:
        return series.steps > DESCENT_STEPS
    return series.scale <= 1 or series.unscaled_steps >= UNSCALED_STEPS


def _judged(memory: RankMemory, series: OverflowSeries) -> Finding:
    episode, origin = series.episode, series.episode.origin
    assert origin
    incident = episode.incident
    if not _is_persistent(memory, series):
        family: Family = "skipped" if memory.has_skipped else "unknown"
        told = tell(origin, family)
        return replace(episode.revised(severity=told.severity, summary=told.summary, advice=told.advice), family=family)
    scale = ""
    if series.scale is not None:
        moved = series.first_scale is not None and series.first_scale != series.scale
        scale = (
            f", and the loss scale has fallen to {series.scale:g}" if moved else f" at a loss scale of {series.scale:g}"
        )
    fault = "had non-finite gradients" if origin.hopeless else "overflowed"
    spent = series.steps > DESCENT_STEPS * (memory.period or 1) or (series.scale is not None and series.scale <= 1)
    incident = replace(
        incident,
        kind="persistent_overflow",
        severity="critical" if spent or incident.severity == "critical" else "warning",
        cause=None,
        summary=f"{series.steps} steps in a row {fault} and were skipped{scale}. {origin.began}.{origin.caveat}",
        advice=origin.incident.advice,
    )
    return replace(episode, family="stalled", incident=incident)
