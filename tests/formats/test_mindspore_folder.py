import gc
import os
import tempfile
import weakref
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dumpwatch.model import Tensor
from dumpwatch.sources.mindspore import names
from tests.support.dump_files import DEFAULT_HEADER, TIME, statistic_line
from tests.support.folders import Folder, kinds
from tests.support.kit import npy


def file_name(node, time, tail="output.0.DefaultFormat"):
    return f"{node.partition('-')[0]}.{node}.0.0.{TIME + time}.{tail}.npy"


@given(
    node=st.text("ab.,-_ 01é", max_size=12) | st.sampled_from(["x.0.0.1.output.0", "input.put.0"]),
    numbers=st.tuples(*[st.integers(0, 10**6)] * 4),
    io=st.sampled_from(["input", "output"]),
    tail=st.sampled_from(["DefaultFormat", "NC1HWC0.Float16", "ND.INT32", "output", "input.0"]),
)
def test_both_grammars_give_back_what_was_put_in(node, numbers, io, tail):
    task, stream, time, slot = numbers
    listing = [f"Add.{node}.{task}.{stream}.{moment}.{io}.{slot}.{tail}.npy" for moment in (time, time + 1)]
    assert names.parse(listing[0]) == names.FileName("Add", node, task, stream, time, io, slot, tail.split(".")[0])
    with tempfile.TemporaryDirectory() as root:
        folder = Folder(Path(root), "rank_0/Net/4/0")
        records = folder.reader.read(listing, False)
    assert folder.tensors(records) == [Tensor(4, "Add", node, io, slot)] * 2
    assert records.rows[["task", "stream", "sequence"]].tolist() == [(task, stream, time), (task, stream, time + 1)]


def test_each_file_is_returned_once_and_keeps_its_identity(tmp_path):
    folder = Folder(tmp_path)
    folder.write(file_name("Add-op1", 1), b"")
    first = folder.read()
    folder.write(file_name("Add-op1", 2), b"")
    second = folder.read()
    assert second.files == [str(folder.path / file_name("Add-op1", 2))]
    assert folder.read().files == []
    assert sorted(folder.anew().read().identities) == sorted([*first.identities, *second.identities])


def test_a_timestamp_may_be_empty_and_a_name_need_not_be_utf8(tmp_path):
    folder = Folder(tmp_path)
    folder.write("Sub.Sub-op1.0.0..output.0.DefaultFormat.npy", b"")
    folder.write(os.fsdecode(b"Sub.\xff.0.0.5.output.0.DefaultFormat.npy"), b"")
    assert folder.nodes(folder.read()) == ["Sub-op1", "\\xff"]


@pytest.mark.parametrize("form", ["{},{}\n", "\ufeff{},{}\r\n\r\n", '"{}","{}"', "{};{}\n"])
def test_a_renamed_file_waits_for_its_line_in_the_mapping(tmp_path, form):
    folder = Folder(tmp_path)
    folder.write("123.npy", b"")
    assert kinds(folder.read()) == {"123.npy": "incomplete"}
    assert folder.reader.growing == ("mapping.csv",)
    text = form.format("123.npy", file_name("Add-a,b", 1)) + f"\n456.npy,{file_name('Add-never', 2)}\n"
    folder.write("mapping.csv", text[:25])
    assert kinds(folder.read()) == {"123.npy": "incomplete"}
    folder.write("mapping.csv", text)
    records = folder.read()
    assert (folder.nodes(records), records.files, records.problems) == (["Add-a,b"], [str(folder.path / "123.npy")], {})


def test_a_tensor_that_cannot_be_named_is_a_problem_for_as_long_as_it_is_there(tmp_path):
    folder = Folder(tmp_path)
    odd = ["loss.npy", "Add.Add-op1.0.0.soon.output.0.DefaultFormat.npy", "Add.a.0.0.1.output.0.DefaultFormat.bin"]
    for name in (*odd, "Add.Add-op1.0.0.1.output.0.DefaultFormat.npy", "notes.txt", "x.npy.part", "._loss.npy"):
        folder.write(name, b"")
    assert len(folder.read().files) == 1
    assert kinds(folder.read()) == dict.fromkeys(odd, "unreadable")
    (folder.path / "loss.npy").unlink()
    assert kinds(folder.read()) == dict.fromkeys(odd[1:], "unreadable")


def test_the_cache_of_names_does_not_keep_a_run_alive(tmp_path):
    folder = Folder(tmp_path)
    folder.write(file_name("Add-op1", 1), b"")
    folder.read()
    catalog = weakref.ref(folder.catalog)
    del folder
    gc.collect()
    assert catalog() is None


@given(
    st.permutations([(kind, number) for kind in ("row", "file") for number in range(3)] + ["read"] * 4 + ["restart"])
)
def test_a_value_with_a_file_and_a_row_counts_once_in_any_order(events):
    with tempfile.TemporaryDirectory() as root:
        folder = Folder(Path(root))
        folder.write("statistic.csv", DEFAULT_HEADER + statistic_line("Add-alone", 9))
        before, since = set(), []
        for event in events:
            if event == "restart":
                folder, before, since = folder.anew(), set(since), []
            elif event == "read":
                since += folder.read().identities.tolist()
            elif event[0] == "row":
                folder.write("statistic.csv", statistic_line("Add-op1", event[1]), "ab")
            else:
                folder.write(file_name("Add-op1", event[1]), npy([1.0]))
        since += folder.read(final=True).identities.tolist()
    assert len(since) == len(before | set(since)) == 4


def test_statistics_wait_for_their_file_only_where_files_are_being_written(tmp_path):
    folder = Folder(tmp_path)
    folder.write("statistic.csv", DEFAULT_HEADER + statistic_line("Add-op1", 1))
    assert folder.read().files == [""]
    folder.write(file_name("Add-op1", 1), b"")
    folder.write("statistic.csv", statistic_line("Add-op2", 2) + statistic_line("Add-op3", 3), "ab")
    assert folder.read().files == []
    folder.write(file_name("Add-op2", 2), b"")
    assert folder.read().files == [str(folder.path / file_name("Add-op2", 2))]
    assert folder.nodes(folder.read(final=True)) == ["Add-op3"]
