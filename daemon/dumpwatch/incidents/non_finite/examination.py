"""Judges one rank's non-finite values by their consequences, step by step."""

from collections import Counter

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from dumpwatch.findings import RELAPSE_STEPS, Family, Finding, Origin
from dumpwatch.graph import Graph
from dumpwatch.incidents.ignore import Ignores
from dumpwatch.incidents.non_finite import scaler
from dumpwatch.incidents.non_finite.explain import explain, harmed, tell
from dumpwatch.incidents.non_finite.outcomes import Fate, Outcome, is_guarded
from dumpwatch.incidents.non_finite.trace import Root, Trace
from dumpwatch.incidents.non_finite.tracing import follow, harmful
from dumpwatch.incidents.rank_memory import RankMemory
from dumpwatch.model import Severity
from dumpwatch.roles import BACKWARD, FROM_GRAPH, HOLDS_WEIGHT, IS_LOSS, WRITTEN
from dumpwatch.table import NON_FINITE, Step

MAX_USUAL = 50_000

_VERDICTS: dict[Family, tuple[Fate, Severity]] = {
    "harm": ("harm", "critical"),
    "unknown": ("unknown", "warning"),
    "doubtful": ("unknown", "warning"),
    "new": ("absorbed", "warning"),
    "absorbed": ("absorbed", "info"),
    "mask": ("mask", "info"),
    "buffer": ("buffer", "info"),
    "pending": ("pending", "info"),
}


def _is_inherited(trace: Trace, root: Root) -> bool:
    """Whether the value may be left from an earlier step, in a weight or in what the optimizer keeps."""
    if root.source in ("weights", "unknown"):
        return True
    return bool(trace.marks[root.row] & WRITTEN) and not trace.marks[root.row] & HOLDS_WEIGHT


class Examination:
    """One look at a step that holds non-finite values. `whole` is false for a step that is not over."""

    def __init__(self, memory: RankMemory, step: Step, graph: Graph, ignores: Ignores, whole: bool) -> None:
        self.memory, self.step, self.graph, self.ignores, self.whole = memory, step, graph, ignores, whole
        self.overflowed = False
        self.ruined = False
        self.harmed = False
        self._witness = -1

    def run(self, bad: NDArray[np.intp]) -> None:
        memory, rows = self.memory, self.step.rows
        if self._is_all_usual(bad):
            return
        if not self.whole:
            self.graph.observe(rows, whole=False)
        marks = self.graph.marks(rows, closely=True)
        harm = harmful(rows, marks, self.graph)
        reached = int(np.bitwise_or.reduce(marks[harm]))
        self.harmed, self.ruined = bool(len(harm)), bool(reached & HOLDS_WEIGHT)
        if len(harm):
            self._witness = int(rows["tensor"][harm[np.argmax(marks[harm] & HOLDS_WEIGHT)]])
        for at in memory.find("harm")[:1] if len(harm) else ():
            episode = memory.episodes[at]
            if episode.is_open and (episode.harm & HOLDS_WEIGHT or not self.ignores.covers(episode.incident)):
                self._continue_harm(at, len(bad), reached)
                return
        # What comes after the first harm follows from it, and may be most of the step.
        until = int(harm[0]) if len(harm) and not self.ignores else None
        intact = memory.intact and memory.iteration == self.step.iteration - 1
        trace = follow(Trace(rows, marks, self.graph, intact), memory.usual, until)
        if len(harm):
            self._judge_harm(trace, harm.tolist(), reached, len(bad))
        else:
            self._judge_rest(trace)

    def _is_all_usual(self, bad: NDArray[np.intp]) -> bool:
        """The same harmless values as before need no second look."""
        usual, rows = self.memory.usual, self.step.rows
        if len(bad) > 4 * len(usual) + 1000:
            return False
        counts: Counter[Family] = Counter()
        for tensor, flags in zip(rows["tensor"][bad].tolist(), rows["flags"][bad].tolist(), strict=True):
            known = usual.get(tensor)
            if known is None or flags & NON_FINITE & ~known[0]:
                return False
            counts[known[1]] += 1
        places = [(self._recent_warning() if f == "new" else next(iter(self.memory.find(f)), None)) for f in counts]
        if None in places:
            return False
        for at, hits in zip(places, counts.values(), strict=True):
            self._continue(at or 0, hits)
        return True

    def _recent_warning(self) -> int | None:
        """What was new to the run stays a warning for as long as it goes on. After a pause it is known."""
        for at in self.memory.find("new")[:1]:
            if self.memory.steps - self.memory.episodes[at].last_step <= RELAPSE_STEPS + 1:
                return at
        return None

    def _continue(self, at: int, hits: int) -> None:
        self.memory.extend(at, self.step.iteration, hits)

    def _continue_harm(self, at: int, hits: int, reached: int) -> None:
        episode = self.memory.episodes[at].continued(self.memory.steps, self.step.iteration, hits)
        origin, incident = episode.origin, episode.incident
        if origin and harmed(reached | episode.harm) != harmed(episode.harm) and reached & ~episode.harm & HOLDS_WEIGHT:
            story = (*incident.story, f"By iteration {self.step.iteration} the weights were ruined.")
            summary = tell(origin, "harm", "critical", reached | episode.harm).summary
            episode = replace(episode, incident=replace(incident, summary=summary, story=story))
        self.memory.put(at, replace(episode, harm=episode.harm | reached, witness=self._witness))

    def _explain(self, trace: Trace, root: Root, end: int | None = None) -> Origin:
        return explain(trace, root, self.step, end, self.memory.iteration)

    def _episode(self, family: Family, origin: Origin, hits: int, witness: int, harm: int = 0) -> Finding:
        fate, severity = _VERDICTS[family]
        incident = replace(
            tell(origin, "pending" if fate == "unknown" and not self.whole else fate, severity, harm), hits=hits
        )
        return self.memory.begun(origin, family, incident, witness, harm)

    def _is_ignored(self, trace: Trace, root: Root) -> bool:
        tensor = trace.tensor(root.named)
        return bool(
            self.ignores and self.ignores.match("non_finite", self.step.rank, tensor.graph, tensor.node, tensor.op_type)
        )

    def _judge_harm(self, trace: Trace, harm: list[int], reached: int, hits: int) -> None:
        """The harm continues a recent fault, or is the end of an earlier warning or overflow, or is a new fault."""
        memory = self.memory
        ends: dict[Root, int] = {}
        for row in harm:
            if row in trace.root_of:  # the trace ends with the first harm
                ends.setdefault(trace.root_of[row], row)
        root = self._culprit(trace, ends)
        node, inherited = trace.tensor(root.named).node, _is_inherited(trace, root)
        faults = memory.find("harm")
        same = [at for at in faults if memory.episodes[at].incident.node == node]
        if (at := memory.relapse(same or (faults[:1] if inherited else []))) is not None:
            self._continue_harm(at, hits, reached)
        elif (at := self._warning_that_led_here(node, inherited)) is not None:
            earlier = memory.episodes[at]
            assert earlier.origin
            self._escalate(at, earlier.origin, earlier.incident.hits + hits, reached)
        elif memory.suspect and (root.source == "weights" or (inherited and not self.graph.is_scaled())):
            # The gradients of the last overflow were applied after all.
            if memory.series and memory.series.episode.origin == memory.suspect:
                hits, memory.series = hits + memory.series.episode.incident.hits, None
            self._escalate(None, memory.suspect, hits, reached)
        else:
            origin = self._explain(trace, root, ends.get(root, harm[0]))
            memory.put(None, self._episode("harm", origin, hits, self._witness, reached))

    def _culprit(self, trace: Trace, ends: dict[Root, int]) -> Root:
        """The earliest value that reached the harm, or that cannot be followed there but belongs to the fault.

        An unguarded value belongs to it if it is new to the run, or if it is lost from sight and the loss is not shown.
        """
        blind = not (trace.marks & (IS_LOSS | FROM_GRAPH) == IS_LOSS | FROM_GRAPH).any()

        def belongs(root: Root) -> bool:
            return (
                root.live and not is_guarded(trace, root) and bool(self._is_new(trace, root) or (blind and root.ends))
            )

        suspects = [root for root in trace.roots if root in ends or belongs(root)]
        return min(suspects, key=lambda root: (self._is_ignored(trace, root), not root.live, root.row))

    def _warning_that_led_here(self, node: str, inherited: bool) -> int | None:
        """An open warning at the same node, or one that may have left the value behind or that has only just begun."""
        memory = self.memory
        for at in memory.find("unknown", "new"):
            earlier = memory.episodes[at]
            just_began = earlier.family == "unknown" and memory.steps - earlier.first_step <= RELAPSE_STEPS
            led_here = (inherited or just_began) and not self.ignores.covers(earlier.incident)
            if earlier.is_open and earlier.origin and (led_here or earlier.incident.node == node):
                return at
        return None

    def _escalate(self, at: int | None, origin: Origin, hits: int, reached: int) -> None:
        episode = self._episode("harm", origin, hits, self._witness, reached)
        story = (*episode.incident.story, f"By iteration {self.step.iteration} it had reached {harmed(reached)}.")
        incident = replace(episode.incident, story=story, last_iteration=self.step.iteration)
        self.memory.put(at, replace(episode, incident=incident))

    def _judge_rest(self, trace: Trace) -> None:
        outcome = Outcome(trace)
        sorted_roots: dict[tuple[Family, bool], list[Root]] = {}
        for root in trace.roots:
            family = self._family(trace, outcome, root)
            ignored = family in ("unknown", "new") and self._is_ignored(trace, root)
            sorted_roots.setdefault((family, ignored), []).append(root)
        for (family, _), roots in sorted_roots.items():
            hits = sum(len(root.rows) for root in roots)
            # Prefer an origin at an operator's output to a bad input that had no effect.
            first = min(roots, key=lambda root: (root.usual, not trace.output[root.named], root.row))
            if family == "skipped":
                self.overflowed = True
                self._overflow(trace, outcome, first, hits)
            elif family in ("unknown", "new"):
                self._warn(trace, family, first, hits)
            elif family != "pending" and (places := self.memory.find(family)):
                self._continue(places[0], hits)
            elif family != "pending" or not self._has_open_fault():
                origin = self._explain(trace, first)
                self.memory.put(None, self._episode(family, origin, hits, int(trace.ids[first.row])))
            if self.whole and family in ("mask", "buffer", "absorbed", "new", "doubtful"):
                self._remember(trace, roots, family)

    def _has_open_fault(self) -> bool:
        return any(self.memory.episodes[at].is_open for at in self.memory.find("harm", "unknown"))

    def _family(self, trace: Trace, outcome: Outcome, root: Root) -> Family:
        # A value that ended in an earlier one shares that one's fate.
        while root.joined and root.live and not (root.ends or root.absorbers) and root.joined.row < root.row:
            root = root.joined
        fate, _ = outcome.fate(root)
        if fate == "mask" or fate == "buffer":
            return fate
        new = self._is_new(trace, root) and not self._is_aftermath()
        if fate == "overflow":
            return self._family_of_overflow(trace, outcome, root, new)
        if root.usual and (fate == "absorbed" or not self.whole):
            known = self.memory.usual[int(trace.ids[root.row])][1]
            return known if known != "new" or self._recent_warning() is not None else "absorbed"
        if not self.whole and (not new or outcome.is_pending(root)):
            return "pending"
        if fate == "unknown":
            return "doubtful" if not new and outcome.may_be_mask(root) else "unknown"
        return "new" if new else "absorbed"

    def _family_of_overflow(self, trace: Trace, outcome: Outcome, root: Root, new: bool) -> Family:
        """It is a scaler's business if it began in the gradients, or under a scaler unless a new batch brought it."""
        if trace.marks[root.row] & BACKWARD or (outcome.scaled and not (new and root.source == "batch")):
            return "skipped"
        return "new" if new and outcome.weights_after else "unknown" if new or self.whole else "pending"

    def _is_new(self, trace: Trace, root: Root) -> bool:
        return trace.tensor(root.row).graph in self.memory.graphs and not root.usual

    def _is_aftermath(self) -> bool:
        return any(self.memory.episodes[at].last_step >= self.memory.steps - 1 for at in self.memory.find("harm")[:1])

    def _warn(self, trace: Trace, family: Family, root: Root, hits: int) -> None:
        memory, node = self.memory, trace.tensor(root.named).node
        faults = memory.find("harm", "unknown", "new")
        at = memory.relapse([at for at in faults if memory.episodes[at].incident.node == node])
        if at is None and root.usual:
            at = self._recent_warning()
        if at is None and not self._is_ignored(trace, root):
            at = next((at for at in faults if self._follows(memory.episodes[at], family)), None)
        if at is not None:
            self._continue(at, hits)
            return
        memory.put(None, self._episode(family, self._explain(trace, root), hits, int(trace.ids[root.row])))

    def _follows(self, earlier: Finding, family: Family) -> bool:
        """Whether a value at another node is taken for a part of an earlier fault."""
        steps = self.memory.steps
        if not earlier.is_open or self.ignores.covers(earlier.incident):
            return False
        if earlier.harm & HOLDS_WEIGHT or steps - earlier.first_step <= RELAPSE_STEPS:
            return steps - earlier.last_step <= 1 or bool(earlier.harm & HOLDS_WEIGHT)
        return family == "unknown" and earlier.family != "new" and steps - earlier.last_step <= 1

    def _overflow(self, trace: Trace, outcome: Outcome, root: Root, hits: int) -> None:
        memory = self.memory
        if self.whole and not memory.has_skipped:
            memory.has_skipped = outcome.expects_skip(root, memory.period)
        # In a long series, or while one overflow lingers in an accumulator, there is nothing new to explain.
        long = memory.series and memory.has_skipped and memory.series.steps > scaler.DESCENT_STEPS
        lingers = not outcome.scaled and _is_inherited(trace, root)
        origin = memory.suspect if memory.suspect and (long or lingers) else self._explain(trace, root)
        scaler.overflow(memory, self.step, self.graph, origin, hits, outcome.scale, self.whole)

    def _remember(self, trace: Trace, roots: list[Root], family: Family) -> None:
        usual, flags = self.memory.usual, trace.rows["flags"]
        for root in roots:
            for row in root.rows if len(usual) < MAX_USUAL else ():
                tensor = int(trace.ids[row])
                usual[tensor] = (int(flags[row]) & NON_FINITE | usual.get(tensor, (0,))[0], family)
