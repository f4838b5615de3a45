import logging
import os
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from dumpwatch.config import Prune
from dumpwatch.pruning.pruner import Pruner
from tests.support.dump_files import DEFAULT_HEADER, call, dump_json, probed, pt, statistic_line
from tests.support.kit import Daemon, Dump, require, until
from tests.support.live import Live


class Kept(Live):
    """The engine with a pruner, as the daemon drives them."""

    def __init__(self, dump, prune, run=(), **others):
        self.root = dump.root
        self.root.mkdir(exist_ok=True)
        table = {"path": str(dump.root), **dict(run), **({} if prune is None else {"prune": prune})}
        super().__init__(dump.root, dump.root.with_name("state"), {"run": [table], **others})

    def restart(self):
        super().restart()
        self.pruner = Pruner(self.reader, self.run.activity())

    def poll(self, seconds=0.1):
        self.clock.advance(seconds)
        while True:
            busy = self.run.poll()
            self.pruner.tend(self.run.activity(), self.clock.now())
            if not busy and not self.pruner.busy:
                until(lambda: not self.pruner.shredder.pending)
                return self.status

    def settle(self):
        for seconds in (0.1, 0.1, 6, 6, 6, 100):
            self.poll(seconds)
        return self.status

    def left(self, rank=0):
        return sorted(map(int, os.listdir(self.root / f"rank_{rank}/Net/0")))


@pytest.fixture
def dump(tmp_path):
    return Dump(tmp_path / "dump")


def size(root):
    return sum(path.lstat().st_size for path in root.rglob("*") if not path.is_dir())


def files(root):
    return {path for path in root.rglob("*") if not path.is_dir()}


def test_without_the_table_nothing_is_deleted_and_the_size_and_growth_are_known(dump):
    (dump.train(20).root / "notes.txt").write_text("x" * 5000)
    kept, before = Kept(dump, None), size(dump.root)
    kept.settle()
    assert kept.pruner.status.dump_bytes == size(dump.root) == before
    assert 0 < kept.pruner.status.free_bytes <= shutil.disk_usage(dump.root).total
    written = kept.pruner.status.written_bytes
    dump.step(20)
    kept.settle()
    assert kept.pruner.status.written_bytes - written == size(dump.root) - before
    assert kept.left() == list(range(21))


def test_without_a_budget_the_last_ones_stay_and_each_deletion_is_logged(dump, caplog):
    caplog.set_level(logging.INFO)
    before = size(dump.train(20).root)
    kept = Kept(dump, {"keep_last": 3})
    status = kept.settle()
    assert kept.left() == [17, 18, 19]
    assert os.listdir(dump.root / "rank_0") == ["Net"]
    assert [each for each in range(20) if f"pruned {dump.root}/rank_0/Net/0/{each} " in caplog.text] == list(range(17))
    usage = kept.pruner.status
    assert (usage.pruned_iterations, usage.dump_bytes, usage.problem) == (17, size(dump.root), None)
    assert usage.pruned_bytes + usage.dump_bytes == before
    kept.restart()
    assert kept.settle().checked == status.checked and kept.status.verdict == "healthy"


def test_with_a_budget_only_as_much_goes_as_must(dump):
    each = size(dump.train(20).root) // 20
    (dump.root / "notes.txt").write_bytes(bytes(2 * each))
    kept = Kept(dump, {"keep_last": 2, "max_bytes": 10 * each})
    kept.settle()
    assert kept.left() == list(range(12, 20))
    assert (kept.pruner.status.budget_bytes, kept.pruner.status.problem) == (10 * each, None)


def test_a_budget_that_cannot_be_met_is_told_and_evidence_stays(dump, caplog):
    for iteration in range(40):
        dump.step(iteration, bad=10 <= iteration <= 12)
    kept = Kept(dump, {"keep_last": 2, "keep_around_incident": 3, "max_bytes": 1})
    kept.settle()
    assert kept.left() == [*range(7, 16), 38, 39]
    assert "9 in or around an incident, 2 among the latest" in kept.pruner.status.problem
    assert caplog.text.count("the budget cannot be met") == 1


def test_a_budget_that_is_met_once_the_dump_has_settled_raises_no_alarm(dump, caplog):
    each = size(dump.train(30).root) // 30
    kept = Kept(dump, {"keep_last": 2, "max_bytes": 4 * each})
    for _ in range(20):
        kept.poll(0.5)
        assert kept.pruner.status.problem is None
    assert kept.left() == [26, 27, 28, 29]
    assert "cannot be met" not in caplog.text


def test_a_live_job_that_stays_over_its_budget_is_told(dump):
    kept = Kept(dump, {"keep_last": 2, "max_bytes": 1000})
    for iteration in range(30):
        dump.step(iteration)
        kept.poll(1)
    assert "too recent while the job writes" in kept.pruner.status.problem


@pytest.mark.parametrize(("ignore", "first"), [([], 9), ([{"nodes": ["*"], "reason": "known"}], 29)])
def test_iterations_that_stay_bad_stay_unless_the_incident_is_ignored(dump, ignore, first):
    kept = Kept(dump.train(30, bad_from=10), {"keep_last": 1, "keep_around_incident": 1}, ignore=ignore)
    kept.settle()
    assert kept.left() == list(range(first, 30))


@pytest.mark.parametrize("history", ["1 MiB", 1])
def test_between_the_returns_of_one_fault_only_steps_known_to_be_healthy_go(dump, history):
    faults = range(10, 300, 30)
    for iteration in range(300):
        dump.step(iteration, bad=iteration in faults)
    kept = Kept(dump, None, history={"max_bytes": history})
    assert kept.settle().incidents[-1].last_iteration - kept.status.incidents[-1].iteration > 100
    kept.engine.reconfigure(replace(kept.engine.run, prune=Prune(keep_last=1, keep_around_incident=1)), kept.config)
    kept.settle()
    evidence = {299, *(fault + step for fault in faults for step in (-1, 0, 1))}
    assert set(kept.left()) >= evidence
    assert (set(kept.left()) == evidence) == (history != 1)


def test_gaps_in_the_numbers_and_a_thinned_history_do_not_shrink_what_is_kept(dump):
    for step in range(300):
        dump.step(100 * step, bad=step == 20)
    kept = Kept(
        dump, {"keep_last": 200, "keep_around_incident": 2}, history={"max_bytes": 1, "keep_around_incident": 0}
    )
    kept.settle()
    assert len(kept.engine.ranks[0].heads) < 200
    assert kept.left() == [100 * step for step in (*range(18, 23), *range(100, 300))]


def test_a_dry_run_deletes_nothing_and_says_once_what_it_would(dump, caplog):
    caplog.set_level(logging.INFO)
    before = files(dump.train(10).root)
    kept = Kept(dump, {"keep_last": 3, "dry_run": True})
    kept.settle()
    assert files(dump.root) == before
    assert caplog.text.count("dry run: would delete") == 7
    assert (kept.pruner.status.pruned_bytes, kept.pruner.status.dump_bytes) == (0, size(dump.root))
    kept.engine.reconfigure(replace(kept.engine.run, prune=Prune(keep_last=5)), kept.config)
    kept.settle()
    assert kept.left() == list(range(5, 10))


def test_what_is_unreadable_foreign_or_behind_a_link_stays(dump, tmp_path):
    graph, outside = dump.train(12).root / "rank_0/Net/0", tmp_path / "outside"
    Dump(outside).train(12, rank=1)
    (dump.root / "rank_1").symlink_to(outside / "rank_1")
    next((graph / "1").iterdir()).write_bytes(b"\x93NUMPY")
    (graph / "2/notes.txt").write_text("mine")
    (graph / "3/mine").mkdir()
    (graph / "4").rename(outside / "4")
    (graph / "4").symlink_to(outside / "4")
    file = next((graph / "5").iterdir())
    file.symlink_to(file.rename(outside / "tensor"))
    (graph / "6/link").symlink_to(outside)
    (graph / "constants").mkdir()
    (graph / "7/Exp.Exp-op2.json").write_text("{}")  # the kernel's arguments are the dump's own
    before = files(outside)
    Kept(dump, {"keep_last": 1, "max_bytes": 1}).settle()
    assert sorted(os.listdir(graph)) == ["1", "11", "2", "3", "4", "5", "6", "constants"]
    assert [len(os.listdir(graph / name)) for name in "123456"] == [3, 4, 4, 3, 3, 4]
    assert files(outside) == before


@pytest.mark.parametrize("name", ["mapping.csv", "dump.json", "stack.json"])
def test_a_users_file_stays_although_some_dumps_have_one_of_that_name(dump, name):
    graph = dump.train(4).root / "rank_0/Net/0"
    (graph / "1" / name).write_text("class,label\n")
    long = next((graph / "2").iterdir())
    long.rename(graph / "2/123.npy")
    (graph / "2/mapping.csv").write_text(f"123.npy,{long.name}\n")
    kept = Kept(dump, {"keep_last": 1})
    kept.settle()
    assert kept.left() == [1, 3]


@pytest.mark.parametrize(
    ("counted", "mode", "left"),
    [(True, 0o400, 2), (True, 0o644, 12), (False, 0o400, 12)],
    ids=["dumped", "writable", "same"],
)
def test_shards_that_are_named_as_tensordumps_files_stay(dump, counted, mode, left):
    for step in range(12):
        (dump.root / f"step_{100 * step}").mkdir(parents=True)
        for shard in (0, 1):
            file = dump.root / f"step_{100 * step}/part{shard}_float32_{2 * step * counted + shard}.npy"
            np.save(file, np.ones(3, np.float32))
            file.chmod(mode)
    Kept(dump, {"keep_last": 2}).settle()
    assert len(os.listdir(dump.root)) == left


def test_a_folder_goes_once_its_unreadable_file_is_whole_and_checked(dump):
    file = next((dump.train(12).root / "rank_0/Net/0/3").iterdir())
    whole = file.read_bytes()
    file.write_bytes(whole[:-2])
    kept = Kept(dump, {"keep_last": 1})
    kept.settle()
    assert kept.left() == [3, 11]
    file.write_bytes(whole)
    assert kept.settle().checked.tensors == 36
    assert kept.left() == [11]


def test_a_file_that_arrives_in_a_finished_folder_is_checked_before_the_folder_goes(dump):
    kept = Kept(dump.train(200), None)
    kept.settle()
    late = dump.write(150, "Late-op9", [np.nan])
    kept.engine.reconfigure(replace(kept.engine.run, prune=Prune(keep_last=1)), kept.config)
    kept.pruner.tend(kept.run.activity(), kept.clock.now())
    while kept.pruner.busy:
        kept.pruner.tend(kept.run.activity(), kept.clock.now())
    assert late.exists() and len(kept.left()) <= 3


def test_the_lead_up_of_a_live_job_is_there_when_its_incident_comes(dump):
    kept = Kept(dump, {"keep_last": 1, "keep_around_incident": 4})
    for iteration in range(31):
        dump.step(iteration, bad=iteration == 30)
        for _ in range(4):
            kept.poll(10)  # each step takes far longer than a folder needs to settle
        if iteration == 29:
            assert 0 not in kept.left()
    kept.poll(1000)
    kept.settle()
    assert kept.left() == list(range(26, 31))


def test_the_onset_of_a_fault_is_there_when_a_patient_detector_reports_it(dump):
    kept = Kept(dump, {"keep_last": 1, "keep_around_incident": 2}, detectors={"dead_activation": {"patience": 25}})
    for iteration in range(50):
        dump.write(iteration, "ReLU-op0", [0.0, float(iteration < 15)] * 8)
        dump.step(iteration)
        kept.poll(1)
        kept.poll(1)
    assert [(each.kind, each.iteration) for each in kept.settle().incidents] == [("dead_activation", 15)]
    assert kept.left() == list(range(13, 50))


def test_a_rank_that_lags_holds_back_the_others_until_its_incident_is_known(dump):
    dump.train(40).train(20, rank=1)
    kept = Kept(dump, {"keep_last": 1, "keep_around_incident": 2})
    kept.settle()
    assert kept.left(0) == list(range(10, 40))
    for iteration in range(20, 40):
        dump.step(iteration, bad=iteration == 20, rank=1)
    kept.settle()
    assert kept.left(0) == [18, 19, 20, 21, 22, 39]
    assert kept.left(1)[-4:] == [20, 21, 22, 39]


def test_a_rank_that_died_or_never_came_does_not_stop_pruning_for_good(dump):
    dump.train(40).train(20, rank=1)
    kept = Kept(dump, {"keep_last": 1, "keep_around_incident": 2}, run={"expected_ranks": 3})
    kept.settle()
    assert kept.left(0) == list(range(40))
    kept.poll(600)
    kept.settle()
    assert kept.left(0) == [*range(10, 23), 39]


def test_another_hosts_ranks_are_neither_counted_nor_deleted(dump):
    dump.train(10).train(10, rank=1)
    kept = Kept(dump, {"keep_last": 1}, run={"ranks": 1})
    kept.settle()
    assert (kept.left(0), kept.left(1)) == (list(range(10)), [9])
    assert kept.pruner.status.dump_bytes == size(dump.root / "rank_1")


def test_a_folder_with_two_executions_stays_if_either_needs_it(dump):
    for iteration in range(20):
        dump.step(iteration, bad=iteration == 2)
    dump.time += 60_000_000
    kept = Kept(dump.train(8), {"keep_last": 2, "keep_around_incident": 1})
    assert kept.settle().ranks[0].execution == 1
    assert kept.left() == [1, 2, 3, 6, 7]


def test_the_value_that_a_change_condition_needs_stays(dump):
    for iteration in range(20):
        dump.step(iteration)
        if iteration == 4:
            dump.write(4, "rare.weight", [1.0])
    point = {"name": "moves", "condition": "change_too_large", "nodes": ["rare*"], "abs_mean_update_ratio_gt": 0.5}
    kept = Kept(dump, {"keep_last": 1}, watchpoint=[point])
    kept.settle()
    assert kept.left() == [4, 19]
    dump.write(20, "rare.weight", [9.0])
    assert kept.settle().watchpoints[1].hits == 1


def test_statistics_only_folders_count_and_go(dump):
    for iteration in range(8):
        folder = dump.root / f"rank_0/Net/0/{iteration}"
        folder.mkdir(parents=True)
        (folder / "statistic.csv").write_text(DEFAULT_HEADER + statistic_line("Add-op1", iteration * 100))
    kept = Kept(dump, {"keep_last": 1, "max_bytes": size(dump.root) // 2})
    kept.settle()
    assert kept.left() == [4, 5, 6, 7]


def test_msprobe_steps_go_whole_and_look_like_no_restart(dump):
    def step(number):
        for rank in (0, 1):
            folder = dump.root / f"step{number}/rank{rank}"
            (folder / "dump_tensor_data").mkdir(parents=True)
            (folder / "dump_tensor_data/a.pt").write_bytes(pt(np.full((2, 3), 1.5 + number, np.float32)))
            data = {"Torch.exp.0.forward": call(probed(1.5 + number, data_name="a.pt"))}
            (folder / "dump.json").write_text(dump_json(data, "tensor"))
            (folder / "stack.json").write_text("{}")

    for number in range(8):
        step(number)
    (dump.root / "step2/rank1/dump_tensor_data/mine.pt").write_bytes(b"")
    (dump.root / "step3/model.pt").write_bytes(pt(np.ones(3, np.float32)))
    kept = Kept(dump, {"keep_last": 2})
    before = kept.settle().checked.tensors
    folders = sorted(str(path.relative_to(dump.root)) for path in dump.root.glob("*/*"))
    assert folders == ["step2/rank1", "step3/model.pt", *(f"step{n}/rank{r}" for n in (6, 7) for r in (0, 1))]
    step(8)
    status = kept.settle()
    assert (status.checked.tensors, [each.execution for each in status.ranks]) == (before + 4, [0, 0])


def test_a_dump_that_cannot_be_changed_is_told_with_the_remedy(dump, tmp_path):
    graph, file = dump.train(8).root / "rank_0/Net/0", tmp_path / "config.toml"
    file.write_text('settle_seconds = 0.2\n[[run]]\npath = "dump"\nprune.keep_last = 1')
    graph.chmod(0o500)
    powerless = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    require(not powerless or shutil.which("setpriv"), "root ignores permissions, and setpriv is absent")
    with Daemon(tmp_path / "state", "--config", file, prefix=powerless) as daemon:
        daemon.logged("cannot prune .*: Permission denied; run dumpwatch as the user who writes the run")
        until(lambda: daemon.metric("dumpwatch_dump_over_budget") == 1)
        assert len(os.listdir(graph)) == 8
        dump.step(0, rank=1)
        daemon.checked(27)
    graph.chmod(0o700)


def test_what_a_killed_daemon_had_discarded_is_not_checked_again_and_goes(dump):
    kept = Kept(dump.train(6), None)
    kept.settle()
    kept.close()
    discarded = (dump.root / "rank_0/Net/0/0").rename(dump.root / "rank_0/.dumpwatch-pruned-1")
    next(discarded.iterdir()).unlink()
    kept = Kept(dump, {"keep_last": 2})
    assert kept.settle().checked.tensors == 18
    assert (kept.left(), os.listdir(dump.root / "rank_0")) == ([4, 5], ["Net"])


@settings(max_examples=5)
@given(st.sets(st.integers(1, 39), max_size=2), st.integers(1, 4), st.integers(0, 3), st.integers(0, 39))
def test_a_live_job_ends_with_just_its_evidence_and_its_last_steps(tmp_path_factory, faults, last, around, restart):
    dump = Dump(tmp_path_factory.mktemp("live") / "dump")
    kept = Kept(dump, {"keep_last": last, "keep_around_incident": around})
    for iteration in range(40):
        dump.step(iteration, bad=iteration in faults)
        kept.poll(1)
        if iteration == restart:
            kept.restart()
    status = kept.settle()
    assert status.checked.tensors == 120
    assert kept.left() == [n for n in range(40) if n >= 40 - last or any(abs(n - each) <= around for each in faults)]
