"""A finished run, checked some ranks at a time on other machines.

Ranks meet only in launches, in merged incidents, and in the detectors that compare them. So a share sends back its
steps' headers and its findings, and the rest is worked out here by the same code as in a local check.
"""

import contextlib
import heapq
import os
from collections import Counter
from collections.abc import Callable, Container, Hashable, Sequence
from functools import partial
from typing import Protocol

from msgspec import Struct
from msgspec.structs import replace

from dumpwatch.config import Config, Run
from dumpwatch.engine import status
from dumpwatch.engine.run import Engine
from dumpwatch.engine.steps.rank import Rank
from dumpwatch.model import Hit, RunStatus, Trends
from dumpwatch.sources import layouts
from dumpwatch.store import Database, first_hits
from dumpwatch.store.first_hits import Dated
from dumpwatch.store.run import KEPT_HITS
from dumpwatch.store.schema import Flaw, RankTotals, StepHeader, WatchpointTotals


class Part(Struct, frozen=True):
    """Some of a run's ranks."""

    ranks: frozenset[int]
    is_rest: bool = False
    """Whether it is all ranks but those, so that none is lost that the first look missed."""
    own: frozenset[int] | None = None

    def __contains__(self, rank: object) -> bool:
        return (rank in self.ranks) != self.is_rest and (self.own is None or rank in self.own)


class RankShare(Struct, frozen=True):
    totals: RankTotals
    heads: list[StepHeader]
    trends: Trends
    findings: dict[int, bytes]
    """By execution, as the judge packs them."""
    likeness: Hashable
    """Ranks that agree in it have had the same weights in every step."""


class Share(Struct, frozen=True, kw_only=True):
    status: RunStatus
    ranks: dict[int, RankShare]
    watchpoints: dict[str, WatchpointTotals]
    hits: list[Hit]
    earliest: dict[str, list[Dated]]
    flaws: dict[bytes, dict[bytes, Flaw]]
    barred: list[bytes]
    """The unreadable files that this machine may not even open."""
    is_conclusive: bool
    """False if its ranks' findings do not tell all, so that the run must be judged in one place."""


class Cluster(Protocol):
    def size(self) -> int:
        """How many parts it can check at once."""

    def map(self, work: Callable[[Part], Share], parts: Sequence[Part]) -> list[Share]: ...


class _Sharer(Engine):
    def _retire_launches(self) -> None:
        """The other ranks' findings of each launch have yet to be merged with these."""

    def share(self) -> Share:
        judge, flaws, ranks = self._judge, self.scanner.flaws, {}
        for number, rank in self.ranks.items():
            executions = [stint.execution for stint in rank.stints]
            ranks[number] = RankShare(
                rank.totals,
                rank.heads,
                judge.trends(number, rank.latest.execution),
                {execution: judge.checkpoint(number, execution, briefly=True) for execution in executions},
                tuple((execution, judge.likeness(number, execution)) for execution in executions),
            )
        paths = (os.path.join(os.fsencode(self.run.path), key, name) for key, own in flaws.items() for name in own)
        return Share(
            status=self.status,
            ranks=ranks,
            watchpoints=self.store.progress.watchpoints,
            hits=self.store.hits(),
            earliest=self.store.earliest,
            flaws=flaws,
            barred=[path for path in paths if not os.access(path, os.R_OK)],
            is_conclusive=judge.is_conclusive,
        )


def check_part(run: Run, config: Config, part: Container[int]) -> Share:
    with contextlib.closing(Database()) as database:
        engine = _Sharer(run, replace(config, workers=1), database, finished=True, ranks=part)
        while engine.poll():
            pass
        return engine.share()


class _Gatherer(Engine):
    """It has no history, since the rows stay where they were read."""

    def take_in(self, shares: Sequence[Share]) -> bool:
        """False if all ranks together show other launches than some share took its ranks to be in."""
        ranks = dict(sorted(each for share in shares for each in share.ranks.items()))
        for number, own in ranks.items():
            self.ranks[number] = rank = Rank(number, self.run.path, self.store, own.totals, own.heads)
            self._rank_status[number] = status.of_rank(rank, own.trends)
        executions = self.launches.number({number: rank.stints for number, rank in self.ranks.items()})
        if any(stint.execution != execution for stint, execution in executions.items()):
            return False
        for number, own in ranks.items():
            for execution, packed in own.findings.items():
                self._judge.restore(number, execution, packed)
        self._review_launches()
        self._conclude()
        for share in shares:
            self.scanner.flaws |= share.flaws
        for watchpoint in self.config.watchpoints:
            self._take_hits(watchpoint.name, shares)
        self.store.commit()
        self._not_evaluated = tuple(sorted({each for share in shares for each in share.status.not_evaluated}))
        summary = self._sum_up(behind=False)
        # Only a share knows the names among which a watchpoint found no match.
        pairs = zip(summary.watchpoints, shares[0].status.watchpoints, strict=True)
        told = (own if own.evaluated or own.reasons else replace(own, problem=first.problem) for own, first in pairs)
        self.status = replace(summary, watchpoints=tuple(told))
        return True

    def _take_hits(self, name: str, shares: Sequence[Share]) -> None:
        totals = self.store.progress.watchpoints.setdefault(name, WatchpointTotals())
        reasons: Counter[str] = Counter()
        for own in (share.watchpoints[name] for share in shares):
            totals.hits, totals.evaluated = totals.hits + own.hits, totals.evaluated + own.evaluated
            reasons.update(own.reasons)
        totals.reasons = dict(reasons)
        lists = ([hit for hit in share.hits if hit.watchpoint == name] for share in shares)
        hits = [replace(hit, id=0) for hit in heapq.merge(*lists, key=lambda hit: (hit.iteration, hit.rank))]
        self.store.add_hits(name, 0, hits[:KEPT_HITS])
        if latest := hits[KEPT_HITS:][-KEPT_HITS:]:
            self.store.add_hits(name, totals.hits - len(latest), latest)
        earliest = (each for share in shares for each in share.earliest.get(name, ()))
        self.store.earliest[name] = sorted(earliest, key=lambda each: each.moment)[: first_hits.KEPT]


def gather(run: Run, config: Config, database: Database, cluster: Cluster) -> Engine | None:
    """None if the run has too few ranks to be shared out, or if its ranks must be judged together."""
    own = run.own_ranks
    ranks, count = sorted(each for each in layouts.some_ranks(run.path) if own is None or each in own), cluster.size()
    if len(ranks) < max(count, 2):
        return None
    sets = [frozenset(ranks[at * len(ranks) // count : (at + 1) * len(ranks) // count]) for at in range(count)]
    parts = [Part(frozenset(ranks) - sets[0], is_rest=True, own=own), *map(Part, sets[1:])]
    work = partial(check_part, run, config)
    shares = cluster.map(work, parts)
    if not all(share.ranks and share.is_conclusive and not _is_blind(share) for share in shares):
        return None
    # One rank of each likeness stands for all. Those that have not met in a share are compared in one more.
    unlike = {each.likeness: number for share in shares for number, each in share.ranks.items()}
    have_met = any(unlike.keys() <= {each.likeness for each in share.ranks.values()} for share in shares)
    if not (have_met or cluster.map(work, [Part(frozenset(unlike.values()))])[0].is_conclusive):
        return None
    engine = _Gatherer(run, config, database, finished=True)
    return engine if engine.take_in(shares) else None


def _is_blind(share: Share) -> bool:
    """A file that only this machine can open says that the worker's view is wrong, not the dump."""
    return any(os.access(path, os.R_OK) for path in share.barred)
