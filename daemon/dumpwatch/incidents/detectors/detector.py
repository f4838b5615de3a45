"""What every detector has in common: limits, a state per rank, and episodes that open and close."""

from abc import ABC, abstractmethod
from typing import Annotated, Any, Generic, TypeVar

from msgspec import Meta, Raw, Struct
from msgspec.structs import replace

from dumpwatch.incidents.detectors import memory
from dumpwatch.incidents.detectors.frame import Frame, Mask
from dumpwatch.model import Incident
from dumpwatch.settings import Section
from dumpwatch.table import Catalog

MAX_EPISODES = 16
"""Per rank and detector. Older ones live on as stored incidents."""

Steps = Annotated[int, Meta(ge=1, le=1000)]
Factor = Annotated[float, Meta(gt=1)]


class Switch(Section, frozen=True, kw_only=True):
    enable: bool = True


class State(Struct):
    """One detector's memory of one rank in one execution."""

    episodes: list[Incident] = []


L = TypeVar("L", bound=Switch)
S = TypeVar("S", bound=State)


class Detector(ABC, Generic[L, S]):
    state_type: type[S]

    def __init__(self, catalog: Catalog, limits: L) -> None:
        self.catalog = catalog
        self.limits = limits
        self.states: dict[int, S] = {}
        self.changed = 0

    @abstractmethod
    def look(self, frame: Frame, state: S) -> None:
        """Take in a training step, and call `open`, `extend` or `close` as it demands."""

    def findings(self) -> list[Incident]:
        return [episode for _, state in sorted(self.states.items()) for episode in state.episodes]

    def is_mild(self, finding: Incident) -> bool:
        """Whether one of its findings should give way to a lasting fault that follows at once."""
        return False

    def start_afresh(self, rank: int) -> None:
        """Close the rank's episode and forget its history."""
        old = self.states.get(rank) or self.state_type()
        self.close(old)
        self.states[rank] = self.state_type(old.episodes)

    def checkpoint(self, rank: int) -> Any:
        return self.states[rank]

    def restore(self, rank: int, packed: Raw | None) -> None:
        self.states[rank] = self.state_type() if packed is None else memory.decode(packed, self.state_type)
        self.changed += 1

    def is_open(self, state: S) -> bool:
        return bool(state.episodes) and state.episodes[-1].state == "open"

    def open(self, state: S, finding: Incident) -> None:
        state.episodes = [*state.episodes, finding][-MAX_EPISODES:]
        self.changed += 1

    def extend(self, state: S, frame: Frame) -> None:
        episode = state.episodes[-1]
        state.episodes[-1] = replace(episode, last_iteration=frame.step.iteration, hits=episode.hits + 1)
        self.changed += 1

    def close(self, state: S) -> None:
        if self.is_open(state):
            state.episodes[-1] = replace(state.episodes[-1], state="closed")
            self.changed += 1

    def begins(self, state: S, frame: Frame, due: Mask) -> bool:
        """Extend or close the open episode. True if tensors are due and there is no episode yet."""
        if not due.any():
            self.close(state)
        elif self.is_open(state):
            self.extend(state, frame)
        else:
            return True
        return False
