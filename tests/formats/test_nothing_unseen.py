"""Whatever lies in a run is either checked or listed, by `check` and by the daemon alike."""

import json
import os
import shutil
from math import nan

import numpy as np
import pytest

from dumpwatch.sources import strays
from dumpwatch.sources.mindspore.reader import IterationReader
from tests.support.dump_files import TIME, call, dump_json, on_device, operator_file, probed, pt, pt_archive
from tests.support.kit import Dump, dumpwatch, npy
from tests.support.live import Live, checked, findings

GOOD, BAD = np.ones(2, np.float32), np.array([1, nan], np.float32)
OPERATOR = operator_file(outputs=[on_device(GOOD)])


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


@pytest.fixture
def root(tmp_path):
    (tmp_path / "dump").mkdir()
    return tmp_path / "dump"


@pytest.fixture
def live(root):
    run = Live(root, root.with_name("state"))
    yield run
    run.close()


@pytest.fixture
def verdict(root, live):
    """The status of `check`, once the daemon has agreed with it, before a restart and after."""

    def agreed():
        status = checked(root)
        for _ in range(2):
            assert findings(live.settle()) == findings(status)
            assert (live.status.has_gaps, live.status.problem) == (status.has_gaps, status.problem)
            live.restart()
        return status

    return agreed


def alerts(status):
    return [(each.kind, each.node, each.iteration) for each in status.incidents if each.is_alert]


def msprobe(root, step, calls=2, worker="proc7", **tensor):
    data = {f"Torch.add.{number}.forward": call(probed(1.5 + step, **tensor)) for number in range(calls)}
    return put(root / f"step{step}/{worker}/dump.json", dump_json(data))


# Files that no reader takes

STRAYS = {
    "eval/logits.npy": (npy(BAD), "outside the folders"),
    "a/b/c/d/e/logits.pt": (pt(BAD), "outside the folders"),
    "old/step0/rank0/dump.json": ("{}", "the run that it belongs to"),
    "logits.npz": ("PK", "archive"),
    "logits.npy.gz": ("", "unpack"),
    "LOGITS.NPY": (npy(BAD), "rename"),
    "logits.pth": (pt(BAD), "rename"),
    "rank_0/logits.npz": ("PK", "archive"),
    "rank_0/Net/logits.npy": (npy(BAD), "outside the folders"),
    "rank_0/Net/statistic.csv": ("Op Type", "outside the folders"),
    f"rank_0/Net/0/Add.a.1.2.{TIME}": (OPERATOR, "outside the folders"),
    "rank_0/Net/0/1_copy/logits.npy": (npy(BAD), "outside the folders"),
    "rank_0/Net/0/1/7/logits.npy": (npy(BAD), "outside the folders"),
    "rank_0/Net/0/1/logits.pt": (pt(BAD), "outside the folders"),
    "rank_0/Net/0/1/logits.safetensors": ("", "archive"),
    "rank_0/Net/0/1/Statistic.CSV": ("Op Type", "lower case"),
}


def test_each_stray_is_listed_with_its_remedy_until_it_is_removed(root, live, verdict):
    Dump(root).train(3)
    for path in STRAYS:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
    assert not verdict().has_gaps
    live.settle()
    for path, (content, _) in STRAYS.items():
        put(root / path, content)
    reasons = {each.path: each.reason for each in verdict().unreadable}
    assert reasons.keys() == STRAYS.keys()
    assert [path for path, (_, remedy) in STRAYS.items() if remedy not in reasons[path]] == []
    live.settle()
    for path in STRAYS:
        (root / path).unlink()
    assert not verdict().has_gaps


def test_what_is_no_tensor_or_no_part_of_a_step_leaves_a_run_healthy(root, tmp_path, verdict):
    Dump(root).train(2)
    for path, content in {
        "checkpoint-5/optimizer.pt": pt_archive(b"\x80\x02}."),
        "checkpoint-5/model.safetensors": "",
        "logs/train.log.2026.01.02": "text",
        "notes/stack.json": "{}",
        "model.ckpt": "",
        ".cache/x.npy": npy(BAD),
        "rank_0/Net/0/constants/x.npy": npy(BAD),
        "snapshots/one/run/rank_0/rdr/TENSOR.x.npy": npy(BAD),
        "venv/pyvenv.cfg": "",
        "venv/lib/x.npy": npy(BAD),
    }.items():
        put(root / path, content)
    (root / "data").symlink_to(put(tmp_path / "data/x.npy", npy(BAD)).parent)
    (root / "logs/circle").symlink_to(root)
    assert verdict().verdict == "healthy"


def test_a_stray_that_is_written_at_every_step_is_listed_while_the_job_runs(root, live):
    for step in range(8):
        msprobe(root, step)
        put(root / "eval/logits.npy", npy([step]))
        live.poll(1)
    assert (live.status.verdict, [each.path for each in live.status.unreadable]) == ("unchecked", ["eval/logits.npy"])


def test_the_list_of_strays_is_bounded(root):
    Dump(root).train(1)
    for number in range(strays.MAX_LISTED + 5):
        put(root / f"other/{number}.npy", "")
    assert checked(root).unreadable_now == strays.MAX_LISTED


def test_beside_msprobes_records(root, verdict):
    folder = msprobe(root, 0, data_name="a.pt").parent
    msprobe(root, 1)
    for name in ("dump_tensor_data/a.pt", "dump_tensor_data/b.pt", "mine.pt"):
        put(folder / name, pt(GOOD))
    put(folder / "debug.json", dump_json({}))
    reasons = {os.path.basename(each.path): each.reason for each in verdict().unreadable}
    assert reasons.keys() == {"dump.json", "debug.json", "mine.pt"}
    assert reasons["dump.json"].startswith("no record lists b.pt;")


@pytest.mark.parametrize("part", ["rank_1", "rank_1/Net/0/1", "rank_1/Net/0/1/*Exp*", "step_1/loss.npy"])
def test_a_link_that_leads_nowhere_is_unreadable_until_its_target_is_there(root, tmp_path, live, verdict, part):
    for rank in (0, 1):
        Dump(root).train(2, rank=rank)
    put(root / "step_1/loss.npy", npy(GOOD))
    (link,) = root.glob(part)
    link.rename(tmp_path / "unmounted")
    link.symlink_to(tmp_path / "disk")
    (flaw,) = verdict().unreadable
    assert (root / flaw.path, f"link to {tmp_path}/disk" in flaw.reason) == (link, True)
    live.settle()
    (tmp_path / "unmounted").rename(tmp_path / "disk")
    status = verdict()
    assert (status.has_gaps, status.checked.tensors) == (False, 13)


def test_no_loose_file_is_called_checked_when_none_was(root, verdict):
    Dump(root / "job").train(1)
    put(root / "labels.npy", "not a tensor")
    assert verdict().problem == f"nothing to check in {root} itself; point dumpwatch at {root}/job"


def test_an_error_of_our_own_in_one_folder_leaves_the_others_checked(root, verdict, monkeypatch):
    read = IterationReader.read
    monkeypatch.setattr(
        IterationReader, "read", lambda self, names, final: read(self, names, final) if len(names) < 4 else 1 / 0
    )
    dump = Dump(root).train(3, bad_from=2)
    dump.write(1, "Odd-op1", [1])
    status = verdict()
    assert alerts(status) == [("non_finite", "Exp-op2", 2)]
    assert "internal error (ZeroDivisionError" in status.unreadable[0].reason


def test_an_operator_type_that_differs_from_the_graphs(samples, root):
    shutil.copytree(
        samples("zoo") / "healthy_plain", root, dirs_exist_ok=True, ignore=shutil.ignore_patterns("[2-9]", "1?")
    )
    file = min(root.glob("rank_0/Net/0/1/ApplyMomentum.*"))
    file.rename(file.with_name(file.name.replace("ApplyMomentum.", "ApplyMomentumD.", 1)))
    assert checked(root).verdict == "healthy"


# Layouts from the producers' manuals


@pytest.mark.parametrize(
    "folder",
    ["{}/20240601120000/0", "{}/20240601120000/0/1/0", "{}/20240601120000/0/model/1/0", "step{}/20241201103000/0"],
)
def test_ascends_layouts(root, verdict, folder):
    for step in range(3):
        content = operator_file([on_device(GOOD)], [on_device(BAD if step == 2 else GOOD)])
        put(root / folder.format(step) / f"aclnnLog_0_LogAiCore.Log.1.2.{TIME + step}", content)
    status = verdict()
    assert (alerts(status), status.has_gaps) == ([("non_finite", "aclnnLog_0_LogAiCore", 2)], False)
    assert status.incidents[0].op_type == "Log"


def test_operators_and_collectives_at_two_depths_make_one_step(root, verdict):
    for step in range(3):
        device, content = root / f"{step}/20240601120000/0", operator_file(outputs=[on_device(BAD if step else GOOD)])
        put(device / f"Log.a.1.2.{TIME + 10 * step}", content)
        put(device / f"model/1/0/AllReduce.b.1.2.{TIME + 10 * step + 1}", content)
    status = verdict()
    assert (status.checked.iterations, status.checked.tensors, status.has_gaps) == (3, 6, False)
    assert alerts(status)[0] == ("non_finite", "a", 1)


@pytest.mark.parametrize(
    ("sample", "found"),
    [
        ("ge_bf16", ("non_finite", "Default_Sub-op0", 2)),
        ("acl_o2", ("non_finite", "op1", 2)),
        ("nan_check", ("operator_overflow", "Torch.log.0.forward", 2)),
    ],
)
def test_the_samples_of_rare_layouts(samples, sample, found):
    status = checked(samples("layouts") / sample)
    assert (alerts(status), status.has_gaps) == ([found], False)
    assert "finite" not in (status.incidents[0].reason or "")


def test_bare_elements_are_read_only_where_they_can_hold_no_padding(root, verdict):
    folder = root / "rank_0/20241224113136/step_0"
    put(folder / f"A.a.1.1.{TIME}.output.0.ND.INT4", b"\x21\x43")
    put(folder / f"B.b.1.1.{TIME + 1}.output.0.FRACTAL_NZ.BF16", b"\xc0\x7f")
    put(folder / f"C.c.1.1.{TIME + 2}.output.0.ND.BF16", b"\x80\x3f\xc0")
    status = verdict()
    assert (status.checked.tensors, sorted(each.reason[:9] for each in status.unreadable)) == (
        1,
        ["cut short", "it has no"],
    )


@pytest.mark.parametrize("folder", ["pid9/tensor_data", "rank0/dump_tensor_data"])
def test_the_tensors_of_a_replayed_graph(root, verdict, folder):
    for step in range(3):
        late = BAD if step == 2 else GOOD
        tensors = {"log.0.input.0": GOOD, "log.0.output": late, "add.0.input.0": late, "add.0.output": late}
        for order, (name, values) in enumerate(tensors.items()):
            os.utime(put(root / f"step{step}/{folder}/Aten.{name}.pt", pt(values)), (1e9 + step + order / 10,) * 2)
    status = verdict()
    assert (alerts(status), status.checked.tensors, status.has_gaps) == ([("non_finite", "Aten.log.0", 2)], 12, False)


@pytest.mark.parametrize("bad", ["graph", "pynative", None])
def test_compiled_cells_beside_the_others(root, verdict, bad):
    for step in range(4):
        for part, worker in (("pynative", "proc7"), ("graph", "rank")):
            msprobe(root / part, step, worker=worker, **({"norm": nan, "low": nan} if part == bad and step > 1 else {}))
    status = verdict()
    assert (status.checked.tensors, status.has_gaps) == (32, False)
    assert [(each.iteration, each.state) for each in status.incidents] == ([(2, "open")] if bad else [])


# What msprobe leaves unsaid


@pytest.mark.parametrize(
    ("framework", "dtype", "shape", "is_nan"),
    [
        ("mindspore", "Float32", [2], True),
        ("mindspore", "BFloat16", [], True),
        ("mindspore", "Float32", [0], False),
        ("mindspore", "Complex64", [2], False),
        ("mindspore", "Int32", [2], False),
        ("pytorch", "torch.float8_e5m2", [2], False),
    ],
)
def test_null_is_nan_only_where_mindspore_would_give_a_number(root, framework, dtype, shape, is_nan):
    data = {"Cell.act.Log.forward.0": call(probed(None, None, None, None, dtype=dtype, shape=shape))}
    put(root / "step0/rank0/dump.json", dump_json(data).replace("pytorch", framework))
    assert checked(root).watchpoints[0].hits == is_nan


def test_nan_check_with_a_flag_for_each_tensor_and_with_no_flag_set(root, samples):
    flagged = [{"dtype": "torch.float32", "shape": [2], "is_nan": flag} for flag in (0, 1)]
    put(
        root / "step0/rank0/dump.json",
        dump_json({"Torch.sqrt.0.forward": call(flagged[1], inputs=flagged[:1])}, "nan_check"),
    )
    assert alerts(checked(root)) == [("non_finite", "Torch.sqrt.0.forward", 0)]
    assert checked(samples("layouts") / "nan_check/step1").verdict == "healthy"


@pytest.mark.parametrize(
    ("text", "remedy"),
    [
        (dump_json({}, "structure"), "use the task `statistics`"),
        (
            dump_json({"Torch.a.0.forward": {"output": [{"dtype": "torch.float32", "shape": [], "md5": "0x1"}]}}),
            "summary_mode",
        ),
    ],
    ids=["structure", "xor"],
)
def test_a_dump_with_no_values_says_what_to_set(root, text, remedy):
    put(root / "step0/rank0/dump.json", text)
    assert remedy in checked(root).unreadable[0].reason


@pytest.mark.parametrize(
    ("calls", "cut_off"),
    [((3, 3, 0), [2]), ((1200, 1000), [1]), ((1000, 1000), []), ((3, 0, 3), []), ((3, 1000, 3), [])],
)
def test_a_job_that_was_killed_inside_a_step(root, calls, cut_off):
    for step, number in enumerate(calls):
        msprobe(root, step, number)
    assert [each.path for each in checked(root).unreadable] == [f"step{step}/proc7/dump.json" for step in cut_off]


def test_filters_that_select_no_call_are_named_as_the_cause(root):
    put(msprobe(root, 0, 0).with_name("construct.json"), '{"Module.fc.Linear.forward.0": null}')
    status = checked(root)
    assert (status.unreadable, "check its `list`" in status.problem) == ((), True)


def test_the_steps_of_an_earlier_start_do_not_end_the_one_that_was_cut_off(root):
    for step in range(3):
        os.utime(msprobe(root, step, worker="rank0"), (1e9 + step,) * 2)
    msprobe(root, 0, worker="rank0")
    msprobe(root, 1, 0, worker="rank0")
    assert [each.path for each in checked(root).unreadable] == ["step1/rank0/dump.json"]


def test_a_slow_step_is_waited_for_and_a_dead_one_is_not(root, live):
    file = msprobe(root, 0)
    os.utime(file.parent, (file.stat().st_mtime - 30,) * 2)  # it took 30 s
    msprobe(root, 1, 0)
    assert [live.poll(seconds).verdict for seconds in (1, 6, 6, 60)][1:] == ["healthy"] * 3
    assert live.status.unreadable_total == 0
    assert "the step has not ended" in live.poll(30).unreadable[0].reason
    assert live.status.verdict == "unchecked"
    msprobe(root, 1)
    assert live.settle().verdict == "healthy"


# A dump that lacks the forward pass


@pytest.mark.parametrize("filtered", [False, True])
def test_mindspores_default_mode_shows_only_the_optimizer(samples, root, verdict, filtered):
    shutil.copytree(
        samples("practice") / "ms_pynative", root, dirs_exist_ok=True, ignore=shutil.ignore_patterns("[2-9]")
    )
    file = root / "rank_0/.dump_metadata/data_dump.json"
    settings = json.loads(file.read_text())
    settings["common_dump_settings"]["dump_mode"] = int(filtered)
    file.unlink()
    file.write_text(json.dumps(settings))
    status = verdict()
    assert status.has_gaps != filtered
    assert filtered or ("no forward pass" in status.problem and "GRAPH_MODE" in status.problem)


def test_a_fault_in_such_a_dump_is_told_with_what_was_not_seen(samples):
    done = dumpwatch("check", samples("practice") / "ms_pynative")
    assert (done.returncode, done.stdout.splitlines()[-3][:37]) == (1, "Not checked: no forward pass was seen")


def test_mindspores_default_mode_may_show_nothing_at_all(root, live):
    put(root / "rank_0/.dump_metadata/data_dump.json", '{"common_dump_settings": {"dump_mode": 0}}')
    assert "GRAPH_MODE" in checked(root).problem
    assert ("GRAPH_MODE" in live.settle().problem, live.status.awaited) == (True, True)
