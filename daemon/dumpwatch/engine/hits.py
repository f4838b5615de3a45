"""Lists the first and the latest hits of each watchpoint, and spends nothing on those between."""

from typing import NamedTuple

from dumpwatch.store import RunStore
from dumpwatch.store.run import KEPT_HITS
from dumpwatch.watchpoints import Verdict

FEW = 64
MAX_WAITING = 8
"""A verdict with more than a few hits waits, since later ones may displace it. It holds on to its rows meanwhile."""


class _Waiting(NamedTuple):
    verdict: Verdict
    earlier: int
    """How many hits its watchpoint had before."""


class HitList:
    def __init__(self, store: RunStore) -> None:
        self._store = store
        self._waiting: list[_Waiting] = []

    def add(self, verdict: Verdict, earlier: int) -> None:
        """Call once the verdict has been added to its watchpoint's totals."""
        if earlier < KEPT_HITS:
            self._store.add_hits(verdict.name, earlier, verdict.hits(slice(KEPT_HITS - earlier)))
        if earlier + verdict.count <= KEPT_HITS:
            return
        if verdict.count > FEW:
            self._waiting = [each for each in self._waiting if self._first_kept(each) < each.verdict.count]
        else:
            hits = verdict.hits(slice(None))
            verdict = Verdict(verdict.name, 0, {}, verdict.count, hits.__getitem__)
        self._waiting.append(_Waiting(verdict, earlier))
        holding = sum(each.verdict.count > FEW for each in self._waiting) if verdict.count > FEW else 0
        if holding > MAX_WAITING or len(self._waiting) > KEPT_HITS:
            self.flush()

    def flush(self) -> None:
        for each in self._waiting:
            start = self._first_kept(each)
            if hits := each.verdict.hits(slice(start, None)):
                self._store.add_hits(each.verdict.name, each.earlier + start, hits)
        self._waiting = []

    def _first_kept(self, waiting: _Waiting) -> int:
        total = self._store.progress.watchpoints[waiting.verdict.name].hits
        return max(max(total - KEPT_HITS, KEPT_HITS) - waiting.earlier, 0)
