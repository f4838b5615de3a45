"""Records count once in files that grow or are rewritten: statistic.csv, dump.json and loose tensors."""

import math

import numpy as np
import pytest

from tests.support.dump_files import (
    DEFAULT_HEADER,
    TIME,
    call,
    dump_json,
    on_device,
    operator_file,
    probed,
    pt,
    statistic_line,
)
from tests.support.kit import npy
from tests.support.live import checked, findings


def put(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return path


def calls(count, seed=0.0, bad=False):
    """The first call is the same whatever the seed."""
    values = [1.5, *(2.5 + seed + number for number in range(count - 1))]
    data = {f"Torch.add.{number}.forward": call(probed(value)) for number, value in enumerate(values)}
    return dump_json(data | ({"Torch.log.0.forward": call(probed(*[math.nan] * 4))} if bad else {}))


def statistics(dump, iteration, more=""):
    lines = "".join(statistic_line(f"A-op{op}", 10 * iteration) for op in range(5))
    return put(dump.root / f"rank_0/Net/0/{iteration}/statistic.csv", DEFAULT_HEADER + lines + more)


def test_a_finished_csv_that_is_saved_again_or_gains_a_row(dump, live):
    for iteration in range(10):
        statistics(dump, iteration)
    live.settle()
    put(statistics(dump, 3), "")
    live.poll(1)
    statistics(dump, 3)
    assert live.settle().checked.tensors == 50
    statistics(dump, 2, statistic_line("B-op9", 20, "nan,nan,nan"))
    assert findings(live.settle()) == findings(checked(dump.root))
    assert live.status.watchpoints[0].hits == 1


def test_rows_beside_files_do_not_wait_for_the_folder_to_settle(dump, live):
    folder = dump.root / "rank_0/Net/0/0"
    put(folder / f"A.A-op0.0.0.{TIME}.output.0.DefaultFormat.npy", npy([1, 2]))
    lines = statistic_line("A-op0", 0) + statistic_line("A-op1", 1, "nan,nan,nan") + statistic_line("A-op2", 2)
    put(folder / "statistic.csv", DEFAULT_HEADER + lines)
    live.poll()
    assert live.poll().watchpoints[0].hits == 1
    live.restart()
    assert live.settle().checked == checked(dump.root).checked


@pytest.mark.parametrize("cut", [0, 100])
def test_the_daemon_restarts_while_dump_json_is_rewritten(dump, live, cut):
    file = put(dump.root / "step0/rank0/dump.json", calls(10))
    live.poll()
    put(file, calls(20)[:cut])
    live.restart()
    live.poll()
    put(file, calls(20))
    assert live.settle().checked == checked(dump.root).checked


@pytest.mark.parametrize("steps", [2, 150])
def test_an_msprobe_job_that_restarts_with_the_same_first_call_is_followed_at_once(dump, live, steps):
    for step in range(steps):
        put(dump.root / f"step{step}/rank0/dump.json", calls(3))
    live.settle()
    for step in range(2):
        put(dump.root / f"step{step}/rank0/dump.json", calls(3, seed=0.1))
        status = live.poll(0.01)
        assert (status.ranks[0].execution, status.ranks[0].iteration) == (1, step)
    assert live.settle().checked.iterations == steps + 2


@pytest.mark.parametrize(
    ("name", "data"), [("labels.npy", npy([1])), ("step0/proc999/dump.json", calls(1))], ids=["file", "process"]
)
def test_a_bystander_does_not_end_the_job_that_still_writes(dump, live, name, data):
    for step in range(5):
        put(dump.root / f"step{step}/proc77/dump.json", calls(3, step, bad=step >= 3))
        live.settle()
        if not step:
            put(dump.root / name, data)
            live.settle()
    assert (live.status.verdict, live.status.ranks[0].iteration) == ("warning", 4)


def test_a_long_msprobe_step_is_not_unreadable_but_a_short_tensor_is(dump, live):
    folder, data = dump.root / "step0/proc1", pt(np.ones(3, np.float32))
    put(folder / "dump.json", dump_json({}, "tensor"))
    for number in range(8):
        file = put(folder / f"dump_tensor_data/{number}.pt", data[:100])
        assert live.poll(1).unreadable_total == 0
    put(folder / "dump.json", dump_json({"Torch.exp.0.forward": call(probed(data_name=file.name))}, "tensor"))
    assert [each.path for each in live.settle().unreadable] == ["step0/proc1/dump_tensor_data/7.pt"]
    put(file, data)
    assert live.poll(1).unreadable == ()


def test_an_empty_mount_point_does_not_make_us_forget(dump, live, tmp_path):
    for step in range(8):
        put(dump.root / f"step{step}/rank0/dump.json", calls(3, step))
    before = live.settle().checked
    dump.root.rename(tmp_path / "away")
    dump.root.mkdir()
    live.settle()
    (tmp_path / "away").replace(dump.root)
    assert live.settle().checked == before


def test_the_good_tensor_of_a_partly_unreadable_file_counts_once(dump, live):
    values = np.ones(8, np.float32)
    dump.train(3)
    data = operator_file([on_device(values)], [on_device(values, dtype=99)])
    put(dump.root / f"rank_0/Net/0/2/Add.Add-op1.1.1.{dump.time + 5}", data)
    for iteration in range(3, 12):
        dump.step(iteration)
    assert [live.settle().checked.tensors for _ in range(3)] == [37] * 3


def test_tensor_dump_starts_again_with_its_counter_and_not_with_the_daemon(dump, live):
    for counter in range(9):
        put(dump.root / f"act_float32_{counter}.npy", npy([1]))
    live.settle()
    live.restart()
    assert live.settle().ranks[0].execution == 0
    for counter in range(4):
        put(dump.root / f"act_float32_{counter}.npy", npy([1, math.nan if counter == 3 else 2]))
        live.poll()
    live.restart()
    status = live.settle()
    assert (status.checked.tensors, [(each.execution, each.iteration) for each in status.incidents]) == (13, [(1, 3)])


def test_statistics_saved_under_another_letter_case_do_not_go_unnoticed(dump):
    file = statistics(dump.train(1), 1)
    file.rename(file.with_name("Statistic.CSV"))
    assert [each.reason for each in checked(dump.root).unreadable] == ["rename it to statistic.csv, in lower case"]


def test_tensors_that_are_out_of_place_in_an_iteration_do_not_look_healthy(dump):
    folder = dump.step(0)[0].parent
    put(folder / "converted/a.npy", npy([math.nan]))
    put(folder / "notes/readme.txt", "no tensor")
    put(folder / f"Add.Add-op1.1.1.{TIME}.bin", operator_file([], [on_device(np.ones(2, np.float32))]))
    status = checked(dump.root)
    names = sorted(each.path.rpartition("/")[2] for each in status.unreadable)
    assert (status.verdict, names) == ("unchecked", [f"Add.Add-op1.1.1.{TIME}.bin", "a.npy"])
