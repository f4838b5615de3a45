"""Each format gives the same findings live and in `check`."""

import shutil
from math import inf, nan

import numpy as np
import pytest

from tests.support import dump_files as files
from tests.support.dump_files import TIME, call, dump_json, on_device, probed
from tests.support.kit import npy
from tests.support.live import Live, checked, findings

ONES = np.ones((1, 3, 2, 2), np.float32)


@pytest.fixture
def root(tmp_path):
    (tmp_path / "dump").mkdir()
    return tmp_path / "dump"


@pytest.fixture
def live(root, tmp_path):
    live = Live(root, tmp_path / "state")
    yield live
    live.close()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)


def origins(status):
    return [(incident.kind, incident.iteration, incident.node) for incident in status.incidents if incident.is_alert]


def operator(result=ONES):
    tensors = [on_device(files.nc1hwc0(values), files.NC1HWC0, values.shape) for values in (ONES, result)]
    return files.operator_file(tensors[:1], tensors[1:])


@pytest.mark.parametrize(
    "layout", ["rank_0/Net/0/{0}", "{0}/20240102030405/0/graph/1/{0}", "20240102030405/0/graph/1/{0}"]
)
def test_ascend_operator_files(root, live, layout):
    for iteration in range(3):
        for task, node in enumerate(["Conv2D.Conv2D-op1", "Exp.Exp-op2"]):
            content = operator(ONES * inf if (iteration, task) == (2, 1) else ONES)
            path = root / layout.format(iteration) / f"{node}.{task}.3.{TIME + 100 * iteration + task}"
            for end in (5, len(content) - 9, len(content)):
                write(path, content[:end])
                live.poll()
    status = checked(root)
    assert (status.checked.tensors, origins(status)) == (12, [("non_finite", 2, "Exp-op2")])
    assert findings(live.settle()) == findings(status)


@pytest.mark.parametrize(
    ("where", "turn"),
    [
        ("Net/2/1", 3),
        ("Net/2/1", 6),
        ("debug_files/1", 3),
        ("debug_files/1", 6),
        ("debug_files", 4),
        ("debug_files", 9),
    ],
)
def test_an_overflow_record_opens_an_incident_on_the_operator_that_it_names(root, live, where, turn):
    writes = [
        (f"Net/2/{iteration}/{node}.{task}.3.{TIME + 100 * iteration + task}", operator())
        for iteration in range(3)
        for task, node in enumerate(["Conv2D.Conv2D-op1", "Exp.Exp-op2", "Add.Add-op3"])
    ]
    writes.insert(turn, (f"{where}/Opdebug.Node_OpDebug.0.3.{TIME + 105}", files.overflow_file(1, 3)))
    for name, content in writes:
        write(root / "rank_0" / name, content)
        live.poll()
    status = checked(root)
    assert (status.checked.tensors, status.checked.iterations) == (18, 3)
    assert origins(status) == [("operator_overflow", 1, "Exp-op2")]
    assert findings(live.settle()) == findings(status)


def test_statistics_are_judged_before_the_folder_settles_and_their_files_add_nothing(root, live):
    folder = root / "rank_0/Net/0/0"
    write(folder / "statistic.csv", files.DEFAULT_HEADER + files.statistic_line("Add-op1", 1, "inf,1,inf"))
    assert findings(live.poll())["hits"] == {"non_finite": 1}
    for _ in range(2):
        live.restart()
        write(folder / f"Add.Add-op1.0.0.{TIME + 1}.output.0.DefaultFormat.npy", npy([1, inf]))
        assert live.settle().checked.tensors == 1
    assert checked(root).checked.tensors == 1


def msprobe_step(step, result=None):
    first = call(probed(1.5 + step))
    return dump_json(
        {"Torch.mul.0.forward": first, "Torch.log.0.forward": call(result or probed(), inputs=first["output"])}
    )


@pytest.mark.parametrize("restart_daemon", [False, True])
def test_a_job_restarted_with_the_same_seed_into_the_same_msprobe_folders_is_checked(root, live, restart_daemon):
    for step in range(12):
        write(root / f"step{step}/rank0/dump.json", msprobe_step(step))
        live.poll()
    assert live.settle().verdict == "healthy"
    if restart_daemon:
        live.restart()
    for step in range(4):
        for text in (dump_json({}), msprobe_step(step, probed(nan, nan, nan, nan) if step == 3 else None)):
            write(root / f"step{step}/rank0/dump.json", text)
            live.poll(1)
    assert origins(live.settle()) == [("non_finite", 3, "Torch.log.0.forward")]


def test_a_worker_that_is_renamed_when_its_process_group_comes_up(root, live):
    write(root / "step0/proc77/dump.json", dump_json({}))
    live.poll()
    shutil.move(root / "step0/proc77", root / "step0/rank1")
    write(root / "step0/rank1/dump.json", msprobe_step(0))
    assert findings(live.settle()) == findings(checked(root))


def test_a_plain_file_that_is_overwritten_is_checked_again(root, live):
    for values in ([1.0], [1.0, 2.0], [1.0, 2.0, nan]):
        write(root / "loss.npy", npy(values))
        live.settle()
        live.restart()
    status = live.settle()
    assert (status.checked.tensors, [node for _, _, node in origins(status)]) == (3, ["loss"])


def test_a_cut_off_file_is_unreadable_while_the_rest_is_checked(root):
    write(root / "step0/rank0/dump.json", msprobe_step(0))
    write(root / "step1/rank0/dump.json", msprobe_step(1)[:-40])
    status = checked(root)
    assert (status.verdict, status.checked.tensors) == ("unchecked", 4)
    assert [(file.path, file.reason) for file in status.unreadable] == [
        ("step1/rank0/dump.json", "the JSON is cut off")
    ]


@pytest.mark.parametrize(
    ("archive", "dump", "iteration", "node"),
    [
        ("mindspore", "statistic_all_ms210", 3, "Default_network-WithLossCell__loss_fn-MSELoss_Square-op0"),
        ("mindspore", "statistic_default_ms210", 3, "Default_network-WithLossCell__loss_fn-MSELoss_Square-op0"),
        ("mindspore", "statistic_ms20_columns", 3, "Square-op57"),
        ("mindspore", "tensordump_ms210", 2, "after.log"),
        ("msprobe", "mindspore_diverge_statistics", 2, "Functional.exp.0.forward"),
        ("msprobe", "mindspore_diverge_tensor", 2, "Functional.exp.0.forward"),
        ("msprobe", "torch_diverge_statistics", 3, "Torch.exp.0.forward"),
        ("msprobe", "torch_diverge_tensor", 3, "Module.fc2.Linear.backward.0"),
        ("msprobe", "torch_diverge_v1.3.0", 3, "Torch.exp.0.forward"),
        ("msprobe", "torch_diverge_v8.3.3", 3, "Torch.exp.0.forward"),
    ],
)
def test_real_dumps_give_their_true_first_operator(samples, archive, dump, iteration, node):
    status = checked(samples(archive) / dump)
    assert (origins(status), status.unreadable) == ([("non_finite", iteration, node)], ())
