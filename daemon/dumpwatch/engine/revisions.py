"""Keeps what a watchpoint found apart from what it found before it was changed, across restarts too."""

from collections.abc import Collection, Sequence

from msgspec.structs import replace

from dumpwatch.engine.steps.rank import Rank
from dumpwatch.store import RunStore
from dumpwatch.watchpoints import Watchpoint


def adopt(watchpoints: Sequence[Watchpoint], store: RunStore, ranks: Collection[Rank]) -> list[Watchpoint]:
    """Forget the totals and hits of those that were changed or removed. Returns the watchpoints with their revisions.

    Stored steps and findings bear a revision, by which the judge tells which of them are outdated.
    """
    progress, definitions = store.progress, {each.name: each.definition for each in watchpoints}
    for name, totals in list(progress.watchpoints.items()):
        if name in definitions and totals.definition in (b"", definitions[name]):
            totals.definition = definitions[name]
            continue
        del progress.watchpoints[name]
        progress.revision += 1
        store.drop_hits(name)
        for rank in ranks:
            if rank.totals.hits.pop(name, None):
                store.put_rank(rank.number, rank.totals)
    revisions = {name: totals.revision for name, totals in progress.watchpoints.items()}
    return [replace(each, revision=revisions.get(each.name, progress.revision)) for each in watchpoints]
