"""A finding is one rank's share of an incident. `Episodes` opens, continues and closes findings of every kind."""

from collections.abc import Callable, Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from dumpwatch import kinds
from dumpwatch.model import Incident, Observation

Family = Literal[
    "harm",  # it lasts: in weights, optimizer state or running statistics, or in the loss step after step
    "loss",  # reached the loss, and nothing that lasts so far
    "zeros",  # turned into zeros
    "metric",  # reached only a number that nothing else uses
    "unknown",  # the run does not show what became of it
    "doubtful",  # the same, for minus infinity that was always there and may be a mask
    "absorbed",  # by a guard, as a rule
    "mask",
    "buffer",
    "skipped",  # in gradients that were not applied
    "stalled",  # skipped again and again
    "pending",  # in a step that is not over
    "other",  # not about non-finite values
]
GATHERED: tuple[Family, ...] = ("mask", "buffer", "absorbed", "skipped", "doubtful")
"""Each of these has one incident for all its nodes in one execution, and never joins a fault."""
CONTAINED: tuple[Family, ...] = ("zeros", "metric")
"""Warnings about a value that was seen to end, so that it spreads neither to other ranks nor to later steps."""

MAX_EPISODES = 40
"""Of one tracker. Older ones live on as stored incidents."""
RELAPSE_STEPS = 3
"""A fault that returns to the same node within this many clean steps had not gone."""
MAX_RETURNS = 3
"""A node's later faults reopen its last incident, so that one that comes and goes opens no more than this."""
FORGET_STEPS = 20
"""Clean steps after which an episode closes although the tensor that showed it was not dumped again."""


class Elements(Struct, frozen=True):
    """The first bad tensor, for reading its file if the finding becomes one that a person looks at."""

    seen: Observation
    folders: tuple[str, ...]
    axes: tuple[str, ...]
    """A noun for a position along each axis, such as `sample`."""


class Origin(Struct, frozen=True, kw_only=True):
    """Where a value began, in pieces from which the summary can be worded again as its outcome changes."""

    incident: Incident
    began: str = ""
    """The first half of the summary."""
    ending: str = ""
    """The second half, as its own step showed it."""
    caveat: str = ""
    tensor: int = -1
    position: int = 0
    certain: bool = True
    rule: str = ""
    """These three become the finding's."""
    hopeless: bool = False
    """It would not be finite under any loss scale."""
    scaled: bool = False
    """The job has a loss scaler."""
    kept: bool = False
    """It was first seen in running statistics or optimizer state, as `began` says."""
    normalised: bool = False
    """It went into a normalisation that may have running statistics."""
    first: bool = False
    """It began in the launch's first dumped step, so there may be no checkpoint to go back to."""
    elements: Elements | None = None


class Finding(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """All that merging needs to know. It holds only plain values, so it can be stored or sent to another host."""

    incident: Incident
    family: Family = "other"
    rule: str = ""
    """The name of the rule that placed its origin. Code compares this, and never the incident's words."""
    position: int = 0
    """Of the origin's row in its step, which unlike a timestamp can be compared across ranks."""
    certain: bool = True
    """False if the fault may have come from somewhere that this rank's dump does not show."""
    mild: bool = False
    """Whether it gives way to lasting damage that follows at once."""
    title: str = ""
    """What to call it where it led to another fault, if its kind's title is too vague."""
    origin: Origin | None = None
    witness: int = -1
    """The tensor whose return to normal shows recovery; -1 for any step that is clean."""
    located: bool = False
    """The origin's elements have been read, or could not be."""
    evaluating: bool = False
    """It showed in evaluation, so a training step proves nothing about it."""
    harm: int = 0
    """The marks of what was harmed."""
    revision: int = 0
    """Of the definition of its watchpoint."""
    first_step: int = 0
    last_step: int = 0
    """Both count the tracker's steps, since iteration numbers have gaps and go backwards."""

    @property
    def is_open(self) -> bool:
        return self.incident.state == "open"

    def revised(self, **fields: object) -> "Finding":
        """With other values in its incident."""
        return replace(self, incident=replace(self.incident, **fields))

    def continued(self, step: int, iteration: int, hits: int) -> "Finding":
        old = self.incident
        last = max(old.last_iteration, iteration)
        incident = replace(old, state="open", last_iteration=last, recovered_iteration=None, hits=old.hits + hits)
        return replace(self, incident=incident, last_step=step)

    def explained_by(self, later: Origin) -> "Finding":
        """Its own step was not traced, and a later step of the same fault was. It keeps its date."""
        own = self.incident
        dates = {"iteration": own.iteration, "last_iteration": own.last_iteration, "hits": own.hits}
        origin = replace(later, incident=replace(later.incident, **dates))
        incident = replace(origin.incident, kind=own.kind, severity=own.severity, state=own.state, summary=own.summary)
        return replace(self, incident=incident, origin=origin, rule=later.rule, certain=True, located=False)

    def told(self, sentence: str) -> "Finding":
        """With one more sentence in its story."""
        story = self.incident.story
        return self if sentence in story else self.revised(story=(*story, sentence))

    def closed(self) -> "Finding":
        return self.revised(state="closed") if self.is_open else self


def anchor(incident: Incident) -> tuple[object, ...]:
    """Where an incident began, by which it is recognised when it is found again."""
    if not kinds.of(incident.kind).is_of_values:
        return incident.kind, incident.rank, incident.sequence
    return incident.execution, incident.rank, incident.iteration, incident.node, incident.watchpoint


class Episodes(Struct, kw_only=True):
    """The findings of one line of judging, such as one detector on one rank, from the oldest to the latest.

    `episodes` is replaced and never changed in place. So a shallow copy can try out half a step, and comparing
    the tuple's identity tells whether anything has happened.
    """

    episodes: tuple[Finding, ...] = ()
    execution: int = -1
    steps: int = 0

    def find(self, *families: Family) -> list[int]:
        """The places of this execution's findings of these families, the latest first."""
        return [
            at
            for at in range(len(self.episodes) - 1, -1, -1)
            if self.episodes[at].family in families and self.episodes[at].incident.execution == self.execution
        ]

    @property
    def is_open(self) -> bool:
        """Whether the latest finding is."""
        return bool(self.episodes) and self.episodes[-1].is_open

    def begun(self, origin: Origin, family: Family, incident: Incident, witness: int = -1, harm: int = 0) -> Finding:
        """A finding that begins in the current step, for `put`."""
        return Finding(
            incident=incident,
            family=family,
            rule=origin.rule,
            position=origin.position,
            certain=origin.certain,
            origin=origin,
            witness=witness,
            harm=harm,
            first_step=self.steps,
            last_step=self.steps,
        )

    def put(self, at: int | None, finding: Finding) -> None:
        """Replace the finding at a place, or add one."""
        episodes = list(self.episodes)
        if at is not None:
            episodes[at] = finding
        else:
            episodes.append(finding)
            if len(episodes) > MAX_EPISODES:
                del episodes[next((old for old, each in enumerate(episodes) if self._may_go(each)), 0)]
        self.episodes = tuple(episodes)

    def _may_go(self, finding: Finding) -> bool:
        gathers_more = finding.family in GATHERED and finding.incident.execution == self.execution
        return not (finding.is_open or gathers_more)

    def extend(self, at: int, iteration: int, hits: int = 1) -> None:
        """The fault shows in the current step too. One that had closed reopens."""
        self.put(at, self.episodes[at].continued(self.steps, iteration, hits))

    def close(self, is_over: Callable[[Finding], bool] = lambda _: True) -> None:
        if any(each.is_open and is_over(each) for each in self.episodes):
            self.episodes = tuple(each.closed() if each.is_open and is_over(each) else each for each in self.episodes)

    def hold(self, findings: Sequence[Finding]) -> None:
        """For faults that are judged afresh each time: these are open now, and no others."""
        held = {anchor(finding.incident): finding for finding in findings}
        self.close(lambda finding: anchor(finding.incident) not in held)
        for key, finding in held.items():
            at = next((at for at, each in enumerate(self.episodes) if anchor(each.incident) == key), None)
            if at is None or self.episodes[at] != finding:
                self.put(at, finding)

    def relapse(self, places: list[int], steps: int = RELAPSE_STEPS) -> int | None:
        """Of earlier findings of the same case, the latest first: the one that a new sighting belongs to."""
        if not places:
            return None
        last = self.episodes[places[0]]
        returned_soon = last.is_open or self.steps - last.last_step <= steps + 1
        return places[0] if returned_soon or len(places) >= MAX_RETURNS else None
