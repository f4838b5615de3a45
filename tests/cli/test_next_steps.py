"""Every incident, and everything that was not checked, comes with what to do about it."""

from dumpwatch import kinds, verdicts
from dumpwatch.cli import report
from tests.support.kit import npy
from tests.support.live import Live, checked


def test_every_kind_has_a_next_step():
    assert [name for name in kinds.KINDS if not kinds.ADVICE.get(name)] == []


def test_a_cut_file_and_a_missing_rank_each_have_their_remedy(dump, tmp_path):
    dump.path(0, "Cut-op9").write_bytes(npy([1] * 100)[:-8])
    dump.train(3)
    live = Live(dump.root, tmp_path / "state", {"run": [{"path": ".", "expected_ranks": 2}]})
    live.settle()
    status = live.poll(1000)
    live.close()
    _, _, rank, about_rank, file, about_file = report.of_gaps(status)
    assert rank == "  rank 1: expected, and never wrote" and "expected_ranks" in about_rank
    assert "Cut-op9" in file and "copy it again" in about_file
    assert verdicts.judge(status, live=True).detail == "1 file could not be read. Rank 1 never wrote."


def test_a_mistyped_path_has_one(tmp_path):
    live = Live(tmp_path / "rnu", tmp_path / "state")
    assert "path" in verdicts.of_problem(live.settle()).remedy
    live.close()


def test_drift_between_two_ranks_blames_neither_alone(samples):
    status = checked(samples("zoo") / "replica_drift")
    assert verdicts.judge(status, live=False).headline.endswith("on ranks 0 and 1")
