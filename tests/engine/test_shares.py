"""A run that is checked some ranks at a time gets the report of a local check."""

import pickle
import random

import pytest
from msgspec.structs import replace

from dumpwatch import config
from dumpwatch.runs import finished
from dumpwatch.sources import layouts


class Elsewhere:
    """Nothing passes between its tasks and the caller but what can be sent."""

    def __init__(self, size):
        self.size = lambda: size

    def map(self, work, parts):
        return [pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(work))(part))) for part in parts]


def report_of(root, settings, cluster=None):
    """With whether the steps were read elsewhere."""
    with finished.check(str(root), config.parse(settings, root), cluster=cluster) as report:
        status = report.status
        incidents = [replace(each, opened_at=0) for each in status.incidents]
        ranks = [replace(each, updated_at=0) for each in status.ranks]
        status = replace(status, incidents=incidents, ranks=ranks, scanned_at=0, unreadable_total=0)
        return (status, report.hits, report.note), not report.view.reader.ranks()


@pytest.mark.parametrize("archive", ["zoo", "mindspore", "msprobe", "reports", "practice", "stages"])
def test_every_sample_with_several_ranks(samples, archive):
    for root in sorted(samples(archive).iterdir()):
        if len(layouts.some_ranks(str(root))) > 1:
            (local, _), (shared, elsewhere) = report_of(root, {}), report_of(root, {}, Elsewhere(2))
            assert shared == local, root.name
            has_drifted = "replica" in str(local[0].incidents)
            assert elsewhere != has_drifted, root.name


@pytest.mark.parametrize("seed", range(12))
def test_ranks_that_fail_restart_and_go_missing(dump, seed):
    chance = random.Random(seed)
    for _ in range(chance.choice([1, 2, 4])):
        dump.time += 60_000_000
        ranks = [rank for rank in range(6) if chance.random() < 0.95]
        onsets = {rank: chance.choice([2, 3, 9]) for rank in ranks}
        for iteration in range(5):
            for rank in ranks:
                dump.step(iteration, bad=iteration >= onsets[rank], rank=rank)
    if seed % 2:
        dump.path(4, "Cut-op9", rank=ranks[-1]).write_bytes(b"\x93NUMPY")
    watchpoints = [
        {"name": "big", "condition": "too_large", "max_gt": 5},
        {"name": "misspelt", "condition": "too_large", "max_gt": 5, "nodes": ["MatMull*"]},
    ]
    settings = {"watchpoint": watchpoints}
    assert report_of(dump.root, settings, Elsewhere(2 + seed % 3))[0] == report_of(dump.root, settings)[0]
