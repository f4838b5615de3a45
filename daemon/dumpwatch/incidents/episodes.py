"""What is remembered of one rank: its episodes, each of which is one rank's share of an incident."""

from typing import Literal

from msgspec import Struct, field
from msgspec.structs import replace

from dumpwatch.model import Incident

Family = Literal[
    "harm",  # reached the loss, applied gradients or weights
    "unknown",  # the dump cannot show what became of it
    "doubtful",  # the same, for minus infinity that was always there and may be a mask
    "new",  # absorbed, but new to the run
    "absorbed",
    "mask",
    "buffer",
    "skipped",  # by a loss scaler
    "stalled",  # skipped again and again
    "pending",  # in a step that is not over
    "other",  # not about non-finite values
]
GATHERED: tuple[Family, ...] = ("mask", "buffer", "absorbed", "skipped", "doubtful")
"""Each of these has one incident for all its nodes in one execution, and never joins a fault."""

MAX_EPISODES = 40
RELAPSE_STEPS = 3
"""A fault that returns to the same node within this many clean steps had not gone."""
MAX_RETURNS = 3
"""A node's later faults reopen its last incident, so that one that comes and goes opens no more than this."""
FORGET_STEPS = 20
"""Clean steps after which an episode closes although the tensor that showed it was not dumped again."""


class Origin(Struct, frozen=True, kw_only=True):
    incident: Incident
    began: str = ""
    """The first half of the summary."""
    caveat: str = ""
    tensor: int = -1
    position: int = 0
    """Of its row in the step, which unlike a timestamp can be compared across ranks."""
    certain: bool = True
    """False if the value came from somewhere that this rank's dump does not show."""
    hopeless: bool = False
    """It would not be finite under any loss scale."""


class Episode(Struct, frozen=True, kw_only=True):
    family: Family
    incident: Incident
    origin: Origin | None = None
    witness: int = -1
    """The tensor whose return to normal shows recovery; -1 for any step that is clean."""
    harm: int = 0
    """The marks of what was harmed."""
    first_step: int = 0
    last_step: int = 0
    """Both count the rank's steps, since iteration numbers have gaps and go backwards."""

    @property
    def is_open(self) -> bool:
        return self.incident.state == "open"

    def continued(self, step: int, iteration: int, hits: int) -> "Episode":
        old = self.incident
        incident = replace(old, state="open", last_iteration=max(old.last_iteration, iteration), hits=old.hits + hits)
        return replace(self, incident=incident, last_step=step)

    def closed(self) -> "Episode":
        return replace(self, incident=replace(self.incident, state="closed")) if self.is_open else self


class Series(Struct, frozen=True, kw_only=True):
    """Steps in a row whose gradients overflowed."""

    episode: Episode
    steps: int = 1
    first_scale: float | None = None
    scale: float | None = None
    unscaled_steps: int = 1
    """Since the scale last fell."""
    weights: float = 0.0
    """A sum that changes when the weights do."""


class Memory(Struct, kw_only=True):
    """Values in it are never changed in place, except by a settled step, so a preview needs only a shallow copy."""

    since: tuple[int, int] | None = None
    """The execution and iteration of the first step seen."""
    execution: int = -1
    iteration: int | None = None
    steps: int = 0
    stride: int = 0
    """The least distance between two dumped iterations."""
    episodes: tuple[Episode, ...] = ()
    graphs: frozenset[int] = frozenset()
    usual: dict[int, tuple[int, Family]] = field(default_factory=dict)
    """By tensor: the non-finite values that were found to do no harm there, and as what."""
    intact: bool = False
    """The last step left the weights finite."""
    series: Series | None = None
    suspect: Origin | None = None
    """The last overflow, until an update has passed without harm."""
    has_trained: bool = False
    has_skipped: bool = False
    period: int = 0
    """Steps from one update to the next, which gradient accumulation makes more than one; 0 if none was seen."""
    since_update: int = 0

    def find(self, *families: Family) -> list[int]:
        """The places of this execution's episodes of these families, the latest first."""
        return [
            at
            for at in range(len(self.episodes) - 1, -1, -1)
            if self.episodes[at].family in families and self.episodes[at].incident.execution == self.execution
        ]

    def put(self, at: int | None, episode: Episode) -> None:
        """Replace the episode at a place, or add one."""
        episodes = list(self.episodes)
        if at is not None:
            episodes[at] = episode
        else:
            episodes.append(episode)
            if len(episodes) > MAX_EPISODES:
                kept = [
                    e.is_open or (e.family in GATHERED and e.incident.execution == self.execution) for e in episodes
                ]
                del episodes[kept.index(False) if False in kept else 0]
        self.episodes = tuple(episodes)

    def relapse(self, places: list[int], steps: int = RELAPSE_STEPS) -> int | None:
        """Of earlier episodes of the same case, the latest first: the one that a new sighting belongs to."""
        if not places:
            return None
        last = self.episodes[places[0]]
        return (
            places[0]
            if last.is_open or self.steps - last.last_step <= steps + 1 or len(places) >= MAX_RETURNS
            else None
        )
