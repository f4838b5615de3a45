import os
import random
import shutil

import numpy as np
import pytest

from dumpwatch import config
from dumpwatch.engine import run
from dumpwatch.engine.discovery import backlog, folder, frontier
from dumpwatch.runs import finished
from tests.support import dump_files
from tests.support.kit import Dump, npy
from tests.support.live import Live, checked, findings

NAN = [1.0, float("nan")]


def test_a_missing_folder_is_waited_for_and_never_healthy(dump, live):
    assert "No such file" in live.poll().problem
    assert live.status.verdict == "unchecked"
    dump.step(0)
    assert (live.poll().checked.tensors, live.status.problem, live.status.verdict) == (3, None, "healthy")


def test_a_half_written_file_is_examined_once_it_is_whole(dump, live):
    path, data = dump.path(0, "Exp-op1"), npy(NAN * 50)
    for length in (0, 40, 200):
        path.write_bytes(data[:length])
        status = live.poll()
        assert (status.checked.tensors, status.backlog, status.unreadable, status.incidents) == (0, 1, (), ())
    path.write_bytes(data)
    assert (live.poll().checked.tensors, live.status.backlog, live.status.watchpoints[0].hits) == (1, 0, 1)


@pytest.mark.parametrize("restart", [False, True])
def test_a_file_that_stays_short_is_unreadable_until_it_becomes_whole(dump, live, restart):
    dump.step(0)
    path, data = dump.path(0, "Log-op3"), npy(NAN * 50)
    path.write_bytes(data[:200])
    for iteration in range(1, 9):
        dump.step(iteration)
    live.poll()
    assert [file.path for file in live.poll(1.1).unreadable] == [str(path.relative_to(dump.root))]
    live.settle()
    if restart:
        live.restart()
    assert (live.settle().verdict, live.status.unreadable_total) == ("unchecked", 1)
    path.write_bytes(data)
    status = live.settle()
    assert (status.unreadable, status.unreadable_total, status.checked.tensors) == ((), 1, 28)
    assert findings(status) == findings(checked(dump.root))


def test_float16_of_its_declared_size_may_be_half_of_a_double_size_file(dump, live):
    header = npy(np.zeros(64, np.float16))[:128]
    payload = np.full(64, 1.00385, np.float32).tobytes()  # read as float16, every other value is NaN
    assert np.isnan(np.frombuffer(payload, np.float16)).any()
    path = dump.path(0, "Square-op1")
    path.write_bytes(header + payload[:128])
    assert live.poll().checked.tensors == live.poll(2).checked.tensors == 0
    path.write_bytes(header + payload)
    assert (live.poll().checked.tensors, live.status.watchpoints[0].hits) == (1, 0)


@pytest.mark.parametrize("sign", ["mode", "later file", "settling"])
def test_real_float16_is_whole_at_a_sign(dump, live, sign):
    path = dump.write(0, "Cast-op1", np.ones(8, np.float16))
    assert live.poll().checked.tensors == 0
    if sign == "mode":
        path.chmod(0o400)
    if sign == "later file":
        dump.write(0, "Add-op2", [1.0])
    status = live.poll(5.1 if sign == "settling" else 0.1)
    assert (status.backlog, status.unreadable, status.checked.tensors) == (0, (), 1 + (sign == "later file"))


def test_a_restarted_job_is_a_new_execution_in_the_same_folders(dump, live):
    for iteration in range(12):
        dump.step(iteration, iteration >= 10)
    live.settle()
    dump.time += 30_000_000
    for iteration in range(7):
        dump.step(iteration)
        status = live.poll(0.01)
        assert (status.checked.tensors, status.ranks[0].execution) == (39 + 3 * iteration, 1)
    assert [(each.iteration, each.state) for each in live.settle().incidents if each.is_alert] == [(10, "closed")]
    assert findings(live.status) == findings(checked(dump.root))


def test_numbers_that_evaluation_reuses_are_no_restart(dump):
    for graph, iteration in [(0, 0), (0, 1), (0, 2), (1, 3), (1, 1), (0, 2), (0, 4), (0, 4), (1, 4), (0, 50)]:
        dump.step(iteration, graph=graph)
    status = checked(dump.root)
    assert (status.ranks[0].execution, status.checked.iterations, status.checked.tensors) == (0, 9, 30)


def test_a_loop_is_one_iteration(dump):
    for _ in range(5):
        dump.write(0, "Less-op0", [1.0])
        dump.write(0, "Add-op1", [1.0], graph=1)
    assert checked(dump.root).checked.iterations == 1


def test_a_late_file_in_a_finished_folder_is_found_and_nothing_is_recounted(dump, live):
    dump.step(0)
    dump.step(1)
    late = dump.path(2, "Log-op0")
    for iteration in range(2, 12):
        dump.step(iteration)
    live.settle()
    assert ("rank_0", "Net", "0", "2") not in live.engine.scanner.hot
    late.write_bytes(npy(NAN))
    assert findings(live.settle()) == findings(checked(dump.root))
    assert live.status.incidents[0].node == "Log-op0"
    for path in dump.root.rglob("*"):
        os.chmod(path, 0o700)
    assert live.settle().checked.tensors == 37


@pytest.mark.parametrize("seed", range(3))
def test_the_order_of_copying_does_not_change_the_findings(dump, live, tmp_path, seed):
    source = Dump(tmp_path / "source")
    for iteration in range(8):
        for rank in range(2):
            source.step(iteration, iteration >= 5 + rank, rank=rank)
    files = sorted(source.root.rglob("*.npy"))
    random.Random(seed).shuffle(files)
    for file in files:
        target = dump.root / file.relative_to(source.root)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, target)
        live.poll()
    assert findings(live.settle()) == findings(checked(source.root))


def test_a_run_that_is_moved_away_and_back_is_not_recounted(dump, live, tmp_path):
    for iteration in range(10):
        dump.step(iteration)
    live.settle()
    for moved in (dump.root, dump.root / "rank_0"):
        moved.rename(tmp_path / "away")
        live.settle()
        (tmp_path / "away").rename(moved)
        assert (live.settle().checked.tensors, live.status.verdict) == (30, "healthy")


def test_a_folder_that_is_deleted_and_made_anew_is_read_again(dump, live):
    for iteration in range(8):
        dump.step(iteration)
    live.settle()
    shutil.rmtree(dump.root)
    for iteration in range(8):
        dump.step(iteration, iteration >= 6)
    status = live.settle()
    assert status.checked.tensors == 48
    assert findings(status)["incidents"] == findings(checked(dump.root))["incidents"] != []


def test_only_this_hosts_ranks_are_read_and_absent_ones_show(dump, tmp_path):
    for rank in (0, 1, 2):
        dump.step(0, rank=rank)
    status = checked(dump.root, {"run": [{"path": ".", "ranks": "1-3", "expected_ranks": 8}]})
    assert ([each.rank for each in status.ranks], status.missing_ranks, status.verdict) == ([1, 2], (3,), "unchecked")


def test_odd_entries_are_unreadable_and_the_rest_is_checked(dump, live):
    dump.step(0)
    os.mkfifo(dump.path(0, "Pipe-op5"))
    loop = dump.path(0, "Loop-op6")
    loop.symlink_to(loop.name)
    (dump.root / "rank_1").symlink_to("rank_1")
    dump.write(0, os.fsdecode(b"Bad\xff-op7"), NAN)
    status = live.settle()
    assert (status.checked.tensors, status.unreadable_now) == (4, 3)
    assert status.incidents[0].node == "Bad\\xff-op7"
    assert findings(status) == findings(checked(dump.root))


def test_a_backlog_too_large_to_hold_is_read_in_order_all_the_same(dump, live, monkeypatch):
    for iteration in [*range(30), *range(20)]:
        dump.step(iteration, iteration >= 25)
    expected = findings(checked(dump.root))
    monkeypatch.setattr(backlog, "MAX_HELD", 20)
    assert findings(checked(dump.root)) == findings(live.settle()) == expected
    assert expected["checked"].iterations == 50


def test_memory_and_idle_work_do_not_grow_with_the_run(dump, live):
    for iteration in range(300):
        dump.write(iteration, "Add-op1", [1.0])
    live.settle()
    live.restart()
    live.settle()
    assert len(live.engine.scanner.hot) <= 6 + frontier.RECENT
    assert live.status.checked.tensors == 300


def test_deleted_iterations_leave_the_database(dump, live):
    for iteration in range(20):
        dump.step(iteration)
    live.settle()
    for iteration in range(15):
        shutil.rmtree(dump.root / "rank_0/Net/0" / str(iteration))
    assert live.settle().checked.tensors == 60
    assert len(live.reader.cursors()) == 3 + 5


@pytest.mark.parametrize("sample", ["mindspore/statistic_all_ms210", "msprobe/torch_two_ranks"])
def test_statistics_that_are_put_off_unread_give_the_same(samples, monkeypatch, sample):
    root = samples(sample.split("/")[0]) / sample.split("/")[1]
    expected = findings(checked(root))
    monkeypatch.setattr(backlog, "MAX_HELD", 20)
    assert findings(checked(root)) == expected


def test_an_iteration_with_an_unreadable_file_is_not_the_last_good_one(dump):
    dump.train(3).path(2, "Cut-op9").touch()
    assert checked(dump.root).last_good_iteration == 1


@pytest.mark.parametrize("moved", [".", "rank_0"])
def test_a_backlog_survives_its_folder_being_moved_away(dump, live, tmp_path, moved):
    dump.train(100, bad_from=90)
    while not live.status.checked.tensors:
        live.run.poll()
    assert live.status.backlog
    (dump.root / moved).rename(tmp_path / "away")
    live.poll()
    (tmp_path / "away").rename(dump.root / moved)
    assert (live.settle().verdict, live.status.checked.tensors) == ("critical", 300)


def test_bad_files_that_are_deleted_are_forgotten(dump, live):
    dump.train(2).train(2, rank=1).path(1, "Junk-op8", rank=1).write_bytes(b"junk" * 99)
    live.settle()
    (short := dump.path(1, "Add-op9")).touch()
    assert (live.poll().backlog, live.status.unreadable_now) == (1, 1)
    short.unlink()
    shutil.rmtree(dump.root / "rank_1")
    assert (live.settle().backlog, live.status.verdict) == (0, "healthy")


@pytest.mark.parametrize(
    "stamp", [lambda i, op: 0, lambda i, op: 5 + op, lambda i, op: 17 * 10**17 + (i * 20 + op) * 10**7]
)
def test_timestamps_that_people_make_up(dump, stamp):
    for iteration in range(70):
        folder = dump.root / f"rank_0/Net/0/{iteration}"
        folder.mkdir(parents=True)
        for op in range(20):
            name = f"Add.Add-op{op}.0.0.{stamp(iteration, op)}.output.0.DefaultFormat.npy"
            (folder / name).write_bytes(npy(NAN if (iteration, op) >= (68, 7) else [1.0]))
    status = checked(dump.root)
    assert (status.checked.iterations, [(i.node, i.iteration) for i in status.incidents]) == (70, [("Add-op7", 68)])


def test_faults_that_were_there_before_are_not_fresh(dump, live, tmp_path):
    """Neither behind a root that could not be read at first, nor on a rank that was added to the configuration."""
    old = Dump(tmp_path / "old").train(3, bad_from=1, rank=1)
    dump.root.symlink_to(dump.root.name)
    live.poll()
    dump.root.unlink()
    old.root.rename(dump.root)
    assert not live.run.is_fresh(live.settle().incidents[0])
    for ranks in ("0", "0-1"):
        other = Live(dump.root, tmp_path / "other", {"run": [{"path": ".", "ranks": ranks}]})
        fresh = [other.run.is_fresh(incident) for incident in other.settle().incidents]
        other.close()
    assert fresh == [False]


def test_a_new_tensor_in_a_reused_folder_belongs_to_the_new_execution(dump):
    dump.train(2).write(2, "Log-op7", NAN)
    dump.time += 5_000_000
    dump.train(2).write(2, "Log-op8", NAN)
    assert [(each.node, each.execution, each.state) for each in checked(dump.root).incidents] == [
        ("Log-op7", 0, "closed"),
        ("Log-op8", 1, "open"),
    ]


def test_graph_files_that_are_copied_last_still_count(dump, live, samples):
    source = samples("zoo") / "stuck_weight"
    shutil.copytree(source, dump.root, ignore=shutil.ignore_patterns("graphs"))
    live.poll()
    shutil.copytree(source / "rank_0/graphs", dump.root / "rank_0/graphs")
    assert findings(live.settle()) == findings(checked(source))
    assert [incident.kind for incident in live.status.incidents] == ["stuck_weight"]


@pytest.mark.parametrize("jump", [86_400, -86_400])
def test_a_jump_of_the_daemons_own_clock_changes_neither_waiting_nor_counting(live, dump, jump):
    def save(step, name, content):
        (dump.root / f"step_{step}").mkdir(parents=True, exist_ok=True)
        (dump.root / f"step_{step}" / name).write_bytes(content)

    save(0, "x.npy", npy([1])[:-1])
    assert live.poll().backlog == 1
    live.clock.offset = jump
    assert (live.poll().backlog, live.status.unreadable_now) == (1, 0)
    assert live.settle().unreadable_now == 1

    for step in range(12):
        save(step, "x.npy", npy([1]))
    assert live.settle().checked.tensors == 12
    assert ("step_3",) not in live.engine.scanner.hot
    save(3, "late.npy", npy([1]))
    assert live.settle().checked.tensors == 13


def test_a_report_is_the_same_however_the_work_was_cut_into_batches(dump, monkeypatch):
    for rank in range(2):
        dump.train(12, bad_from=6, rank=rank)
    settings = config.parse({"watchpoint": [{"name": "big", "condition": "too_large", "max_gt": 0.5}]}, dump.root)
    listed = []
    for size in (1, 2, 5, 1000):
        monkeypatch.setattr(run, "MIN_BATCH", size)
        monkeypatch.setattr(run, "MAX_BATCH", size)
        with finished.check(str(dump.root), settings) as report:
            listed.append(report.hits)
    assert listed[0] and all(hits == listed[0] for hits in listed)


def test_a_wide_step_that_has_settled_is_forgotten_and_still_counted_once(dump, live, monkeypatch):
    monkeypatch.setattr(folder, "BULKY", 2)
    dump.train(2)
    live.settle()
    assert not any(each.cursor.identities for each in live.engine.scanner.hot.values())
    dump.write(1, "Add-op4", [1.0])
    assert live.settle().checked.tensors == 7


def test_rows_do_not_pile_up_in_memory_while_the_next_scan_is_put_off(dump, live, monkeypatch):
    for iteration in range(12):
        (step := dump.root / f"rank_0/Net/0/{iteration}").mkdir(parents=True)
        lines = (dump_files.statistic_line(f"Add-op{n}", iteration * 1000 + n, "1,-1,9") for n in range(100))
        (step / "statistic.csv").write_text(dump_files.DEFAULT_HEADER + "".join(lines))
    monkeypatch.setattr(run, "MAX_BATCH", 50)
    monkeypatch.setattr(run, "MAX_ROWS_AT_HAND", 100)
    scan = live.engine.scanner.scan
    monkeypatch.setattr(live.engine.scanner, "scan", lambda *more: (scan(*more), live.clock.advance(1)))
    held = []
    while live.run.poll():
        held.append(live.engine.ranks[0].contents.held)
    assert live.status.checked.tensors == 1200 and max(held) <= 300
