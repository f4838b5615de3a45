"""What is done when a step is over: findings close or gain details, and the rank's memory moves on."""

import numpy as np
from msgspec.structs import replace

from dumpwatch.findings import FORGET_STEPS, Finding
from dumpwatch.incidents import checkpoints
from dumpwatch.incidents.non_finite import elements, scaler
from dumpwatch.incidents.non_finite.harm import LASTING, RUIN, is_training
from dumpwatch.incidents.non_finite.look import Look
from dumpwatch.roles import HOLDS_STATISTICS, HOLDS_WEIGHT, IS_LOSS, IS_PARAMETER, Marks
from dumpwatch.table import FINITENESS_UNKNOWN, NON_FINITE, some

SOURCE_STEPS = 2
"""A producer may write its stacks after its values, so a source line is looked for in this many later steps too."""


def conclude(look: Look) -> None:
    memory, step, graph = look.memory, look.step, look.graph
    marks = graph.marks(step.rows)
    memory.sound = None
    if look.reached & RUIN:
        scaler.end(memory)
        memory.suspect = None
    elif not look.overflowed:
        scaler.train(memory, step, graph, int(np.bitwise_or.reduce(marks)))
    if memory.bad_losses and not look.reached & IS_LOSS and (memory.sound or not memory.has_trained or look.overflowed):
        memory.bad_losses = 0
    for at, episode in enumerate(memory.episodes):
        if episode.is_open and episode.last_step < memory.steps:
            episode = _closed_if_over(look, episode, marks)
        if (detailed := _with_details(look, episode)) is not memory.episodes[at]:
            memory.put(at, detailed)
    if memory.series and memory.series.shown:
        memory.series = replace(memory.series, episode=_with_details(look, memory.series.episode))
    stored = HOLDS_WEIGHT | IS_PARAMETER
    memory.intact = not look.reached & HOLDS_WEIGHT and some(marks & stored == stored)
    graphs = graph.calls.graph.take(step.rows["tensor"])
    if (first := graphs.item(0)) not in memory.graphs or some(graphs != first):
        memory.graphs |= set(np.unique(graphs).tolist())
    _move_on(look)


def conclude_logged(look: Look) -> None:
    """`logged.examine` closes its own findings, which leaves the watchpoints'."""
    memory, shown = look.memory, look.step.rows["tensor"]
    memory.close(lambda each: each.family == "other" and each.last_step < memory.steps and each.witness in shown)
    _move_on(look)


def _move_on(look: Look) -> None:
    memory, step, graph = look.memory, look.step, look.graph
    if memory.iteration is not None and (gap := step.iteration - memory.iteration) > 0:
        memory.stride = min(memory.stride or gap, gap)
    memory.iteration = step.iteration
    if not step.missing:
        memory.note_checked(step.iteration)
    memory.saved = checkpoints.with_those_of(step, graph, memory.saved, [e.incident.onset for e in memory.episodes])


def _closed_if_over(look: Look, episode: Finding, marks: Marks) -> Finding:
    """Unchecked data is no recovery: the step must show the tensor that showed the fault, and in the same mode."""
    memory, rows = look.memory, look.step.rows
    shown = rows["flags"][rows["tensor"] == episode.witness]
    if len(shown) and episode.family == "other":
        return episode.closed()
    training = is_training(rows, marks)
    same_mode = not training if episode.evaluating else training or episode.harm & LASTING or not memory.has_trained
    if len(shown) and same_mode:
        lingers = look.overflowed and episode.origin == memory.suspect
        if lingers or (shown & (NON_FINITE | FINITENESS_UNKNOWN)).any():
            return episode
        # Another fault may have begun, or lasted, meanwhile.
        recovered = episode.incident.is_alert and not look.reached
        return episode.closed().revised(recovered_iteration=look.step.iteration if recovered else None)
    waited = episode.witness < 0 or memory.steps - episode.last_step >= FORGET_STEPS
    lasting = episode.harm & (HOLDS_WEIGHT | HOLDS_STATISTICS)
    return episode.closed() if waited and (not lasting or (marks & lasting).any()) else episode


def _with_details(look: Look, episode: Finding) -> Finding:
    """Add what takes the reading of files, to the findings that a person will look at."""
    origin, incident = episode.origin, episode.incident
    if not (origin and incident.is_alert):
        return episode
    if origin.elements and not episode.located:
        episode = replace(episode.revised(location=elements.locate(look.graph, origin.elements)), located=True)
    if not incident.source and origin.tensor >= 0 and 0 < look.memory.steps - episode.first_step <= SOURCE_STEPS:
        code = look.graph.code(origin.tensor, look.step.folder)
        episode = episode.revised(source=code.source, user_source=code.user_source)
    return episode
