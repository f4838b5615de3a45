"""Tells which of the job's checkpoints an incident leaves sound, where the source notes them."""

from collections.abc import Mapping, Sequence

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from dumpwatch import kinds
from dumpwatch.graph import Graph
from dumpwatch.model import Incident
from dumpwatch.roles import Fact
from dumpwatch.table import Step

MAX_KEPT = 128
MAX_NAMED = 3


class Saved(Struct, frozen=True):
    path: str
    iterations: int
    """It holds the updates of the iterations before this one."""


def with_those_of(step: Step, graph: Graph, known: tuple[Saved, ...], onsets: Sequence[int]) -> tuple[Saved, ...]:
    """The latest are kept, and the last one before each of the `onsets`."""
    if not (tensors := graph.facts(Fact.CHECKPOINT)):
        return known
    rows = step.rows[np.isin(step.rows["tensor"], tensors) & np.isfinite(step.rows["max"])]
    if not len(rows):
        return known
    names = graph.calls.catalog.tensors
    new = [Saved(names[tensor].node, int(count)) for tensor, count in rows[["tensor", "max"]].tolist()]
    saved = [*(each for each in known if all(each.path != other.path for other in new)), *new]
    needed = {max((each.iterations for each in saved if each.iterations <= onset), default=0) for onset in onsets}
    return tuple(each for at, each in enumerate(saved) if at >= len(saved) - MAX_KEPT or each.iterations in needed)


def tell(incident: Incident, by_execution: Mapping[int, Sequence[Saved]], spoils: bool) -> Incident:
    """`spoils` says that the fault is in what a checkpoint holds, for as long as it lasts."""
    if not incident.is_alert or not kinds.of(incident.kind).is_of_values:
        return incident
    # A path holds what was saved to it last.
    latest = {each.path: (execution, each) for execution in sorted(by_execution) for each in by_execution[execution]}
    own = sorted((each for at, each in latest.values() if at == incident.execution), key=lambda each: each.iterations)
    # A weight that was found bad may have been so before the checkpoint that directly precedes its step.
    sound = [each for each in own if each.iterations <= incident.onset - (incident.cause == "weights")]
    end = incident.last_iteration + 1 if incident.state == "closed" else float("inf")
    spoilt = [each.path for each in own if spoils and incident.iteration < each.iterations <= end]
    sentences = []
    if sound:
        last = sound[-1]
        sentences.append(
            f"The last checkpoint from before it is {last.path}, saved after iteration {last.iterations - 1}."
        )
    if spoilt:
        more = f" and {len(spoilt) - MAX_NAMED:,} more" if len(spoilt) > MAX_NAMED else ""
        sentences.append(f"Saved after it, and spoilt: {', '.join(spoilt[:MAX_NAMED])}{more}.")
    return replace(incident, story=(*incident.story, *sentences)) if sentences else incident
