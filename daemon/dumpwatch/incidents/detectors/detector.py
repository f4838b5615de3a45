"""What every detector has in common: limits, and a state for each rank."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import Annotated, Generic, TypeVar

import msgspec
from msgspec import Meta, Raw

from dumpwatch.findings import MAX_EPISODES, Episodes, Finding
from dumpwatch.incidents.detectors import memory
from dumpwatch.incidents.detectors.frame import Frame, Mask
from dumpwatch.settings import Section
from dumpwatch.table import Catalog

Steps = Annotated[int, Meta(ge=1, le=1000)]
Factor = Annotated[float, Meta(gt=1)]


class Limits(Section, frozen=True, kw_only=True):
    """A detector's table in the configuration."""

    enable: bool = True

    @property
    def look_back(self) -> int:
        """How many iterations before the one that reveals it a finding may be dated under these limits."""
        return 0


class PatientLimits(Limits, frozen=True, kw_only=True):
    patience: Steps

    @property
    def look_back(self) -> int:
        return self.patience + 1


class State(Episodes, kw_only=True):
    """One detector's memory of one rank in one execution."""

    def begins(self, frame: Frame, due: Mask) -> bool:
        """Extend or close the open episode. True if tensors are due and there is no episode yet."""
        if not due.any():
            self.close()
        elif self.is_open:
            self.extend(-1, frame.step.iteration)
        else:
            return True
        return False


L = TypeVar("L", bound=Limits)
S = TypeVar("S", bound=State)


class Detector(ABC, Generic[L, S]):
    """Looks at each training step of each rank, and keeps all that it remembers in that rank's state."""

    limits_type: type[L]
    state_type: type[S]

    def __init__(self, catalog: Catalog, limits: L) -> None:
        self.catalog = catalog
        self.limits = limits
        self.states: dict[int, S] = {}

    @abstractmethod
    def look(self, frame: Frame, state: S) -> None:
        """Take in a training step, and put, extend or close the state's episodes as it demands."""

    def bequeaths(self, state: S) -> bool:
        """Whether a job that resumes is to be judged against this state's past."""
        return False

    def inherit(self, state: S, earlier: S) -> None:
        """Give a new launch's state what it needs of one that `bequeaths`."""

    def findings(self) -> list[Finding]:
        return [finding for _, state in sorted(self.states.items()) for finding in state.episodes]

    def start_afresh(self, rank: int) -> None:
        """Close the rank's episodes and forget its history."""
        old = self.states.get(rank) or self.state_type()
        old.close()
        self.states[rank] = self.state_type(episodes=old.episodes)

    def checkpoint(self, rank: int) -> S:
        return self.states[rank]

    def summary(self, rank: int) -> S:
        """As much of the state as `findings` needs, where ranks were judged on different machines."""
        return self.state_type(episodes=self.states[rank].episodes)

    def likeness(self, rank: int) -> Hashable:
        """For a detector that must see ranks side by side: ranks that agree in this cannot differ in its eyes."""
        return None

    @property
    def is_conclusive(self) -> bool:
        """Whether the summaries tell all that it has found."""
        return all(len(state.episodes) < MAX_EPISODES for state in self.states.values())

    def restore(self, rank: int, packed: Raw | None) -> None:
        """A state that another version wrote in another shape still yields its findings."""
        try:
            self.states[rank] = self.state_type() if packed is None else memory.decode(packed, self.state_type)
        except msgspec.ValidationError:
            self.states[rank] = self.state_type(episodes=memory.decode(packed or b"", Episodes).episodes)
