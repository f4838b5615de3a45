"""Judges a step in which a non-finite value reached the loss, or something that lasts."""

import numpy as np
from msgspec.structs import replace

from dumpwatch.findings import RELAPSE_STEPS, Family, Finding, Origin
from dumpwatch.incidents.non_finite import scaler
from dumpwatch.incidents.non_finite.blame import blame
from dumpwatch.incidents.non_finite.harm import HARM, LASTING, RUIN, gravest, is_inherited, is_training, suspects
from dumpwatch.incidents.non_finite.look import Look
from dumpwatch.incidents.non_finite.outcomes import loss_scale
from dumpwatch.incidents.non_finite.summary import harmed, tell
from dumpwatch.incidents.non_finite.trace import KEPT, Root, Trace
from dumpwatch.roles import DERIVATIVE, HOLDS_STATISTICS, HOLDS_WEIGHT, IS_LOSS, IS_SCALE, Marks
from dumpwatch.table import NON_FINITE

LASTING_LOSSES = 3
"""Training steps in a row whose loss is not finite, after which that is lasting harm in itself."""


class _Harm:
    """The harmed rows of a step."""

    def __init__(self, look: Look, marks: Marks, harm: list[int], hits: int) -> None:
        rows, memory = look.step.rows, look.memory
        self.look, self.marks, self.hits = look, marks, hits
        self.reached = int(np.bitwise_or.reduce(marks[harm])) & HARM
        self.witness = int(rows["tensor"][gravest(marks, harm)])
        self.training = is_training(rows, marks)
        # To a run that trains, the loss of an evaluation is a number that it logs.
        self.evaluating = memory.has_trained and not self.training
        self.losses = memory.bad_losses + 1 if self.reached & IS_LOSS and not self.evaluating else 0

    @property
    def has_spoilt_gradients(self) -> bool:
        """A NaN loss may have finite gradients, and a bad value inside the backward pass may be dropped again."""
        rows, graph = self.look.step.rows, self.look.graph
        shown = np.isin(rows["tensor"], [weight.gradient for weight in graph.weights() if weight.gradient is not None])
        if not shown.any():
            shown[np.flatnonzero(self.marks & DERIVATIVE)[-1:]] = True
        return self.training and bool((rows["flags"][shown] & NON_FINITE).any())

    def ending(self) -> str:
        """Of a summary, while only the loss is harmed."""
        if self.evaluating:
            return ", and it reached the loss of a step that does not train"
        if not self.look.whole or not (self.marks & DERIVATIVE).any():
            return ", and it reached the loss"
        if not self.has_spoilt_gradients:
            return ", and it reached the loss, while the gradients stayed finite"
        if self.look.graph.is_scaled():
            return ", and it reached the loss; the loss scaler skipped the update"
        return ", and it reached the loss and the gradients"

    def record(self, at: int | None, earlier: Finding) -> None:
        """Add this step to a finding. One that `look.finding` has just made has no place yet."""
        look, memory, origin = self.look, self.look.memory, earlier.origin
        assert origin
        # A bad loss that only follows from lasting harm is no news.
        harm = earlier.harm | (self.reached & LASTING if (earlier.harm | self.reached) & LASTING else self.reached)
        lasts = harm & LASTING or self.losses >= LASTING_LOSSES or earlier.family == "harm"
        family: Family = "harm" if lasts else "loss"
        if not lasts and earlier.family != "loss":
            origin = replace(origin, ending=", and it later reached the loss")
        told = tell(origin, family, harm)
        found = earlier.revised(severity=told.severity, summary=told.summary, advice=told.advice, harmed=told.harmed)
        iteration, news = look.step.iteration, harm & ~earlier.harm
        if news & LASTING and not earlier.harm & HOLDS_WEIGHT:
            found = found.told(f"By iteration {iteration} it had reached {harmed(news & LASTING)}.")
        elif family == "harm" != earlier.family and not harm & LASTING:
            found = found.told(f"{self.losses} losses in a row were not finite, up to iteration {iteration}.")
        elif not earlier.is_open and memory.steps - earlier.first_step <= 4 * RELAPSE_STEPS:
            found = found.told(f"It came back in iteration {iteration}.")
        if harm & HOLDS_STATISTICS and not harm & RUIN:
            found = found.told("Training does not read running statistics, so its loss can look fine meanwhile.")
        found = found.continued(memory.steps, iteration, self.hits)
        if self.reached & LASTING or not harm & LASTING:
            found = replace(found, witness=self.witness, evaluating=self._shows_only_in_evaluation())
        memory.put(at, replace(found, family=family, harm=harm, origin=origin))
        if not self.reached & RUIN and self.reached & IS_LOSS:
            self._count_the_loss(origin)

    def _shows_only_in_evaluation(self) -> bool:
        rows = self.look.step.rows
        stored = self.look.graph.marks(rows)[rows["tensor"] == self.witness] & LASTING
        return self.evaluating and not stored.any()

    def _count_the_loss(self, origin: Origin) -> None:
        """If the gradients are bad too and nothing is ruined, then the step was skipped, or the next one will tell."""
        look, memory = self.look, self.look.memory
        if look.whole and self.losses:
            memory.bad_losses = self.losses
        if self.has_spoilt_gradients:
            look.overflowed = True
            memory.has_skipped |= look.whole and look.graph.is_scaled()
            scale = loss_scale(look.step.rows["max"][self.marks & IS_SCALE != 0].tolist())
            scaler.overflow(memory, look.step, look.graph, origin, 0, scale, look.whole, told=True)


def goes_on(look: Look, marks: Marks, harm: list[int], hits: int) -> bool:
    """Continue the latest fault if this step needs no tracing: all is ruined, or only the loss is bad, as it was."""
    memory = look.memory
    for at in memory.find("harm", "loss"):
        episode = memory.episodes[at]
        same_loss = look.reached == episode.harm == IS_LOSS and not look.ignores.covers(episode.incident)
        same_loss &= episode.certain or not _is_traced(look)
        if episode.is_open and (episode.harm & RUIN or (same_loss and episode.last_step == memory.steps - 1)):
            _Harm(look, marks, harm, hits).record(at, episode)
            return True
    return False


def _is_traced(look: Look) -> bool:
    """Whether the source traces only some steps, and this is one of them."""
    return look.graph.shows.traces_some_steps and not look.graph.calls.output[look.step.rows["tensor"]].all()


def beside_standing_harm(look: Look, trace: Trace, harm: list[int]) -> list[int]:
    """Continue a fault that stands in running statistics or optimizer state, and give the rest of the harm.

    Training goes on beside such a fault, and it must hide no other. Its values are taken out of the trace.
    """
    memory = look.memory
    at = next(
        (at for at in memory.find("harm") if memory.episodes[at].is_open and memory.episodes[at].harm & KEPT), None
    )
    if at is None:
        return harm
    kept = memory.episodes[at].harm & KEPT
    standing = {root for root in trace.roots if trace.marks[root.row] & kept}
    own = [row for row in harm if trace.root_of.get(row) in standing]
    if own:
        _Harm(look, trace.marks, own, sum(len(root.rows) for root in standing)).record(at, memory.episodes[at])
    trace.roots = [root for root in trace.roots if root not in standing]
    # A new value may flow into what was spoilt already, which harms nothing more.
    return [row for row in harm if trace.root_of.get(row) not in standing and not trace.marks[row] & kept]


def judge(look: Look, trace: Trace, rows: list[int], hits: int) -> None:
    """The harm continues a recent fault, or is the end of an earlier warning or overflow, or is a new fault."""
    memory, harm = look.memory, _Harm(look, trace.marks, rows, hits)
    ends: dict[Root, int] = {}
    for row in sorted(rows, key=lambda row: not trace.marks[row] & (RUIN | IS_LOSS)):
        if row in trace.root_of:  # the trace may end with the first harm
            ends.setdefault(trace.root_of[row], row)
    root = blame(trace, min(suspects(trace, set(ends)), key=lambda root: look.is_ignored(trace, root)))
    at, origin = _earlier(look, trace, root)
    if at is not None:
        earlier = memory.episodes[at]
        if _is_traced(look) and not earlier.certain and earlier.family in ("loss", "harm") and root.source != "unknown":
            earlier = earlier.explained_by(look.explain(trace, root, ends.get(root), harm.ending()))
        harm.record(at, earlier)
    elif origin:
        harm.record(None, look.finding(origin, "unknown", scaler.hand_over(memory, origin), harm.witness))
    else:
        origin = look.explain(trace, root, ends.get(root, next(iter(ends.values()))), harm.ending())
        harm.record(None, look.finding(origin, "harm" if harm.reached & LASTING else "loss", 0, -1, harm.reached))


def _earlier(look: Look, trace: Trace, root: Root) -> tuple[int | None, Origin | None]:
    """The place of the finding that this harm belongs to, or else the origin of an earlier value that led to it."""
    memory, episodes = look.memory, look.memory.episodes
    node, inherited = trace.tensor(root.named).node, is_inherited(trace, root)
    faults = memory.find("harm", "loss")
    if (at := memory.relapse([at for at in faults if episodes[at].incident.node == node])) is not None:
        return at, None
    if trace.shows.traces_some_steps:
        # A step without a trace cannot be told from a recent fault, whichever of the two came first.
        alike = [
            at
            for at in faults
            if episodes[at].harm == IS_LOSS and (root.source == "unknown" or not episodes[at].certain)
        ]
        if (at := memory.relapse(alike)) is not None and not look.reached & LASTING:
            return at, None
    if trace.marks[root.row] & HOLDS_STATISTICS:
        return _what_went_through_the_norm(look)
    if memory.suspect and (root.source in ("weights", "kept") or (inherited and not look.graph.is_scaled())):
        # The gradients of the last overflow were applied after all.
        found = (at for at in memory.find("harm", "loss", "unknown") if episodes[at].origin == memory.suspect)
        return next(found, None), memory.suspect
    if inherited and (at := memory.relapse([at for at in faults if episodes[at].harm & RUIN][:1])) is not None:
        return at, None
    return _warning_that_led_here(look, node, inherited), None


def _what_went_through_the_norm(look: Look) -> tuple[int | None, Origin | None]:
    """Running statistics may show their harm only steps later, when the fault seems long over."""
    memory = look.memory
    for at in memory.find("harm", "loss", "unknown", "zeros", "metric", "absorbed"):
        if (origin := memory.episodes[at].origin) and origin.normalised:
            return (None if memory.episodes[at].family == "absorbed" else at), origin
    return None, memory.suspect if memory.suspect and memory.suspect.normalised else None


def _warning_that_led_here(look: Look, node: str, inherited: bool) -> int | None:
    """An open warning at the same node, or one that may have left the value behind or that has only just begun."""
    memory = look.memory
    for at in memory.find("unknown", "loss", "zeros", "metric"):
        earlier = memory.episodes[at]
        just_began = memory.steps - earlier.first_step <= RELAPSE_STEPS
        lost = earlier.family == "unknown" and (inherited or just_began)
        # Where the step of a bad loss showed no gradients, they may have been bad too.
        unseen = earlier.family == "loss" and inherited and not memory.sound and not earlier.evaluating
        led_here = (lost or unseen) and not look.ignores.covers(earlier.incident)
        if earlier.is_open and (led_here or earlier.incident.node == node):
            return at
    return None
