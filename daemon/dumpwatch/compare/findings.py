"""What a comparison has gathered so far."""

from dataclasses import dataclass, field

import numpy as np

from dumpwatch.compare import rounding
from dumpwatch.compare.inspection import Inspection
from dumpwatch.compare.lane import Lane, Lead
from dumpwatch.compare.recording import Recording

MAX_NAMES = 1000
MOST = 0.5
NEARLY_ALL = 0.9


@dataclass
class Findings:
    base: Recording
    other: Recording
    offset: int = 0
    lead: tuple[Lane, Lead] | None = None
    first: Inspection | None = None
    lanes: list[Lane] = field(default_factory=list)
    iterations: set[int] = field(default_factory=set)
    one_sided: set[int] = field(default_factory=set)
    """Those whose operators only one run shows."""
    matched: int = 0
    unmatched: int = 0
    names: tuple[dict[str, None], dict[str, None]] = field(default_factory=lambda: ({}, {}))
    """Of each run's calls that have no partner at all."""
    steps: int = 0
    covered: int = 0
    """The steps of which enough was matched to call them the same."""
    related: bool = False
    """Whether enough was matched to say that the runs are of one model."""
    saturated: int | None = None
    """The iteration from which rounding could hide any difference of the tensors."""
    _counted: object = None

    @property
    def ranks(self) -> list[tuple[int, int]]:
        """By their numbers. Two runs of one rank each go together whatever it is called."""
        ours, theirs = list(self.base.heads), list(self.other.heads)
        if len(ours) == len(theirs) == 1:
            return [(ours[0], theirs[0])]
        return [(rank, rank) for rank in ours if rank in theirs]

    def count(self, lane: Lane) -> None:
        seen = lane.latest
        assert seen
        self.first = self.first or seen
        if lane not in self.lanes:
            self.lanes.append(lane)
        self.iterations.add(seen.base.iteration)
        free = seen.matching.unmatched()
        pairs = int(seen.paired.sum())
        sizes = [int((step.outline.counts & step.values.known[:-1]).sum()) for step in (seen.base, seen.other)]
        self.matched += pairs
        self.unmatched += int(free[0].sum() + free[1].sum())
        # However differently two runs are written or recorded, equal weights and gradients make them one training.
        follows_training = lane.weights.share >= NEARLY_ALL and seen.shows_outcome
        self.steps += 1
        if seen.matching.is_one_sided:
            self.one_sided.add(seen.base.iteration)
        self.covered += follows_training or (
            pairs >= MOST * max(*sizes, 1) and bool((seen.anchors | seen.gradients).any())
        )
        self.related |= (
            lane.weights.share >= MOST
            or pairs >= MOST * max(min(sizes), 1)
            or lane.weights.share_of_fewer >= NEARLY_ALL
        )
        if self.saturated is None and lane.carried.floor >= rounding.SATURATED:
            self.saturated = seen.base.iteration + 1
        if self._counted is not seen.matching:
            self._counted = seen.matching
            for step, own, names in zip((seen.base, seen.other), free, self.names, strict=True):
                outline = step.outline
                alone = np.flatnonzero(own & ~outline.in_call_with(outline.counts & ~own)).tolist()
                names.update(dict.fromkeys(map(step.node, alone)) if len(names) < MAX_NAMES else {})
