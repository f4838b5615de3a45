"""What goes into a snapshot, what is left out, and reading it back."""

import json
import os
import shutil
import threading

import numpy as np
import pytest
from click.testing import CliRunner

from dumpwatch import rdr
from dumpwatch.cli import main
from dumpwatch.runs import Overview, RunView
from dumpwatch.snapshots import copies
from dumpwatch.snapshots.writer import Order, Writer
from tests.support.dump_files import on_device, operator_file
from tests.support.kit import Dump
from tests.support.live import Live
from tests.support.snapshots import record, snapshots


class Recorded:
    def __init__(self, root, state, **settings):
        self.live, self.folder = Live(root, state, {"rdr": settings}), state / "snapshots"
        status = self.live.settle()
        self.view = RunView(status=status, root=str(root), reader=self.live.reader)
        self.writer = Writer(state, self.live.config, self.live.database, lambda: Overview(runs=(self.view,)))

    def write(self, trigger="signal"):
        assert self.writer.write(Order(trigger, self.view.status.incidents if trigger == "incident" else ()))
        return list(snapshots(self.folder).items())[-1]


@pytest.fixture
def dump(tmp_path):
    return Dump(tmp_path / "dump")


@pytest.fixture
def state(tmp_path):
    return tmp_path / "state"


def show(*arguments):
    result = CliRunner().invoke(main, ["snapshot", "show", *map(str, arguments)], catch_exceptions=False)
    return result.exit_code, result.output


def test_tensors_past_the_budget_or_gone_are_counted(dump, state):
    dump.train(2)
    dump.write(2, "Exp-op2", np.ones(1000, np.float32), io="input")
    gone = dump.write(2, "Exp-op2", [1.0], io="input", slot=1)
    dump.step(2, bad=True)
    recorded = Recorded(dump.root, state, tensor_bytes=1000)
    gone.unlink()
    snapshot, manifest = recorded.write()
    assert manifest["left_out"] == {"tensors, over the budget": 1, "tensors, gone from the run": 1}
    assert record(snapshot, "TENSOR").tolist() == [np.inf, 1]
    assert "input 0: not kept (over the budget)" in show(snapshot)[1]


def test_the_tensors_are_those_of_the_incidents_own_execution(dump, state):
    dump.train(4, bad_from=2).time += 60_000_000
    assert record(Recorded(dump.train(4).root, state).write()[0], "TENSOR").tolist() == [np.inf, 1]


def test_one_ascend_file_serves_all_tensors_of_its_operator(dump, state):
    data = operator_file([on_device(np.float32([90, 1]))], [on_device(np.float32([np.inf, 1]))])
    dump.train(1).path(1, "").with_name(f"Exp.Exp-op2.7.3.{dump.time}").write_bytes(data)
    dump.write(1, "fc.weight", [np.nan, 1])
    snapshot, _ = Recorded(dump.root, state).write()
    assert [path.read_bytes() for path in snapshot.glob("*/*/rdr/TENSOR*.bin")] == [data]
    assert [each["stream_id"] for each in record(snapshot, "SESSION.assign_stream.0")] == [3]


def test_the_order_is_the_order_files_and_no_stream_is_invented(dump, state):
    for node, stream in (("Default_Add-op0", 4), ("Default_Mul-op0", 65535), ("Default_Neg-op0", 2)):
        path = dump.write(0, node, [1.0], op_type=node[8:11])
        path.rename(path.with_name(path.name.replace(".0.0.", f".0.{stream}.", 1)))
    names = ["Default/Mul-op0", "Default/Add-op5", "Default/Undumped-op0", "Default/Neg-op0", "Default/Neg-op1"]
    (dump.root / "rank_0/execution_order").mkdir()
    text = "\r\n".join(["\ufeffNodeExecutionOrder-FullNameWithScope", *names, ""])
    (dump.root / "rank_0/execution_order/ms_execution_order_graph_0.csv").write_text(text)
    order = record(Recorded(dump.root, state).write()[0], "SESSION.assign_stream.0")
    assert [(each["node_name"], each["stream_id"]) for each in order] == list(
        zip(names, [None, 4, None, None, None], strict=True)
    )


def test_a_link_brings_in_no_file_from_outside_the_run(dump, state, tmp_path):
    (tmp_path / "private").write_text("private")
    (dump.train(1).root / "rank_0/graphs").mkdir()
    (dump.root / "rank_0/graphs/a.ir").symlink_to(tmp_path / "private")
    os.mkfifo(dump.root / "rank_0/graphs/b.ir")
    assert not [name for name in Recorded(dump.root, state).write()[1]["files"] if "GRAPH" in name]


@pytest.mark.parametrize(("hanging", "tensors"), [("graphs", 1), ("tensors", 0)])
def test_a_dump_that_does_not_answer_costs_only_its_own_files(dump, state, monkeypatch, hanging, tensors):
    answer, calls = threading.Event(), []
    recorded = Recorded(dump.train(3, bad_from=1).root, state)
    where = (recorded.view.reader, "graph") if hanging == "graphs" else (copies, "tensor_files")
    monkeypatch.setattr(*where, lambda *_: calls.append(1) or answer.wait(60))
    recorded.writer.hurry()
    recorded.write()
    snapshot, manifest = recorded.write()
    answer.set()
    assert len(calls) == 1 and manifest["left_out"]
    assert all(what.endswith("as the run's folder did not answer") for what in manifest["left_out"])
    assert len(list(snapshot.rglob("TENSOR.*"))) == tensors
    assert len(record(snapshot, "SESSION.assign_stream.0")) == 2
    assert "on rank 0, at Exp-op2" in show(snapshot)[1]


def test_signals_never_push_out_an_incidents_snapshot_or_a_scripts(dump, state):
    recorded = Recorded(dump.train(3, bad_from=1).root, state, max_bytes=1)
    script = rdr.RecorderManager(path=recorded.folder)
    script.record(rdr.StringRecorder("A", "x", "text"))
    script.trigger_all()
    for trigger, left in (
        ("incident", ["incident"]),
        ("crash", ["incident", "crash"]),
        ("signal", ["incident", "crash", "signal"]),
        ("signal", ["incident", "crash", "signal"]),
        ("incident", ["incident"]),
    ):
        newest, _ = recorded.write(trigger)
        assert [each["trigger"] for each in snapshots(recorded.folder).values()] == ["manual", *left]
        assert recorded.writer.status.snapshots[0].path == str(newest)


def test_old_snapshots_go_only_as_far_as_the_budget_demands(dump, state):
    recorded = Recorded(dump.train(3).root, state, max_bytes="100 kB")
    sizes = [recorded.write()[1]["bytes"] for _ in range(15)]
    kept = len(snapshots(recorded.folder))
    assert sum(sizes[-kept:]) <= 100_000 < sum(sizes[-kept - 1 :])


def test_a_damaged_snapshot_tells_what_it_still_can(dump, state):
    snapshot, _ = Recorded(dump.train(3, bad_from=1).root, state).write()
    for pattern, content in (("STATISTICS.rows.*", b"\x93NUMPY"), ("WATCHPOINTS.*", b"[{"), ("TENSOR.*", None)):
        file = next(snapshot.rglob(pattern))
        file.unlink()
        if content:
            file.write_bytes(content)
    code, text = show(snapshot / "manifest.json")
    assert code == 0 and "on rank 0, at Exp-op2" in text
    assert len(text.partition("Damaged:\n")[2].partition("\n\n")[0].splitlines()) == 3
    assert json.loads(show(snapshot, "--json")[1])["runs"][0]["status"]["verdict"] == "critical"


def test_names_cannot_drive_the_terminal(dump, state):
    dump.train(1).write(1, "\x1b[2J\n..-op1", [np.nan], op_type="Exp")
    dump.write(1, "fc.weight", [np.nan])
    code, text = show(Recorded(dump.root, state).write()[0])
    assert code == 0 and "\\x1b[2J\\n" in text and "\x1b[2J" not in text


@pytest.mark.parametrize(
    ("manifest", "message"),
    [(None, "holds no manifest.json"), ("{", "cannot read"), ('{"version": 2}', "has format 2")],
)
def test_what_is_no_snapshot_gets_one_line(tmp_path, manifest, message):
    if manifest:
        (tmp_path / "manifest.json").write_text(manifest)
    for path, expected in ((tmp_path, message), (tmp_path / "absent", "No such file")):
        code, text = show(path)
        assert (code, len(text.splitlines())) == (2, 1) and expected in text


def test_mindspores_own_folders_are_read_at_any_level(tmp_path):
    folder = tmp_path / "rank_3/rdr"
    folder.mkdir(parents=True)
    (folder / "PIPELINE.00_parse.20240101120000_0016.ir").touch()
    (folder / "SESSION.graph_exec_order.0.20240101120000.txt").write_text("size: 1\n0:\n\t@graph_0:1{Tanh}\n\t7\n\t0\n")
    (folder / "SESSION.assign_stream.0.20240101120000.json").write_text('[{"index": 0, "node_name": "Default/Exp"}]')
    for path in (tmp_path, folder.parent, folder):
        code, text = show(path)
        assert code == 0
        assert all(part in text for part in ("rank 3: 3 records", "0  @graph_0:1{Tanh}", "0  Default/Exp"))


def test_real_rdr_folders(samples):
    text = show(samples("mindspore") / "rdr_mode1_ms20")[1]
    assert "ScatterNd" in text and "RUNTIME_FRAMEWORK.mem_address_list" in text


@pytest.mark.parametrize(
    ("archive", "name", "suffix"),
    [
        ("mindspore", "diverge_ms20", "npy"),
        ("mindspore", "diverge_ms210", "npy"),
        ("msprobe", "torch_diverge_tensor", "pt"),
    ],
)
def test_real_dumps_leave_their_origins_files_and_their_order(samples, tmp_path, state, archive, name, suffix):
    root = shutil.copytree(samples(archive) / name, tmp_path / name)
    snapshot, manifest = Recorded(root, state).write("incident")
    assert not manifest["failed"] and not manifest["left_out"]
    for each in record(snapshot, "INCIDENTS.tensors"):
        assert record_bytes(snapshot, each["record"], suffix) == (root / each["path"]).read_bytes()
    assert any(each["value"]["statistics"]["non_finite"] for each in record(snapshot, "INCIDENTS.tensors"))
    order = record(snapshot, "SESSION.assign_stream.0")
    assert {each["stream_id"] for each in order} == {0 if archive == "mindspore" else None}
    for file in root.glob("rank_0/execution_order/ms_execution_order_graph_0.csv"):
        assert [each["node_name"] for each in order] == file.read_text().splitlines()[1:]


def record_bytes(snapshot, name, suffix):
    return next(snapshot.glob(f"*/rank_0/rdr/TENSOR.{name}.*.{suffix}")).read_bytes()
