import os

import numpy as np
import pytest

from dumpwatch.errors import ConfigError
from dumpwatch.sources.survey import records_below
from dumpwatch.table import Catalog
from tests.support import dump_files
from tests.support.folders import Folder, kinds
from tests.support.kit import npy

ONES = np.ones(3, np.float32)


def write(folder, name, second, content=None):
    folder.write(name, npy(ONES) if content is None else content)
    os.utime(folder.path / name, (second, second))


def test_tensor_dump_names_give_the_node_and_the_order(tmp_path):
    folder = Folder(tmp_path, "")
    for name in ("after.log_float16_11.npy", "my_float32_x_BFloat16_2.npy", "after.log_float16_3.npy"):
        write(folder, name, 1)
    records = folder.read()
    assert folder.nodes(records) == ["my_float32_x", "after.log", "after.log"]
    assert sorted(records.rows["sequence"]) == [2, 3, 11]


def test_other_files_are_in_order_of_time_and_then_of_name(tmp_path):
    folder = Folder(tmp_path, "rank_1")
    for name, second in (
        ("z.npy", 1),
        ("layer10.npy", 2),
        ("layer9.pt", 2),
        ("7.npy", 3),
        ("._z.npy", 4),
        ("z.txt", 5),
    ):
        write(folder, name, second)
    records = folder.read()
    assert folder.nodes(records) == ["z", "layer9", "layer10", "7"]
    assert folder.anew().read().identities.tolist() == records.identities.tolist()


def test_a_file_counts_once_when_whole_and_again_when_overwritten(tmp_path):
    folder = Folder(tmp_path, "")
    write(folder, "loss.npy", 1, npy(ONES)[:-2])
    assert kinds(folder.read()) == {"loss.npy": "incomplete"}
    identities = []
    for second in (2, 3, 4):
        assert folder.reader.growing == ("loss.npy",)
        write(folder, "loss.npy", second)
        identities += folder.read().identities.tolist()
        assert folder.read().files == []
    assert len(set(identities)) == len(identities) == 3


def test_a_restarted_job_is_followed_as_it_overwrites_many_files(tmp_path):
    folder = Folder(tmp_path, "")
    names = [f"x_float32_{number}.npy" for number in range(150)]
    for number, name in enumerate(names):
        write(folder, name, number)
    assert len(folder.read().files) == 150
    for number, name in enumerate(names):
        assert name in folder.reader.growing
        write(folder, name, 1000 + number)
        assert folder.read().files == [str(folder.path / name)]


def test_mindspore_files_keep_their_names_outside_their_layout(tmp_path):
    folder = Folder(tmp_path, "")
    write(folder, f"Add.late.0.0.{dump_files.TIME + 1}.output.0.DefaultFormat.npy", 1)
    write(folder, "99.npy", 2)
    folder.write("mapping.csv", f"99.npy,Add.early.0.0.{dump_files.TIME}.output.0.DefaultFormat.npy\n")
    records = folder.read()
    assert (folder.nodes(records), sorted(records.rows["sequence"])) == (["early", "late"], [0, 1])


@pytest.fixture
def mixed(tmp_path):
    """Files of every kind, and how many tensors each holds."""
    operator = dump_files.operator_file([dump_files.on_device(ONES)], [dump_files.on_device(ONES)])
    record = dump_files.call(dump_files.probed(data_name="a.pt"))
    contents = {
        "a/plain.npy": (npy(ONES), 1),
        f"b/Add.x.1.2.{dump_files.TIME}": (operator, 2),
        "c/statistic.csv": ((dump_files.DEFAULT_HEADER + dump_files.statistic_line("Add-op1", 1)).encode(), 1),
        "d/dump.json": (dump_files.dump_json({"Torch.a.0.forward": record}).encode(), 2),
        "d/dump_tensor_data/a.pt": (dump_files.pt(ONES), 1),
        "e/renamed": (operator, 2),
    }
    contents["e/statistic (1).CSV"] = contents["c/statistic.csv"]
    for name, (content, _) in contents.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    return {name: count for name, (_, count) in contents.items()}


def test_a_survey_takes_any_single_file(tmp_path, mixed):
    for name, count in mixed.items():
        ((_, records),) = records_below(str(tmp_path / name), Catalog())
        assert (len(records.rows), records.problems) == (count, {})


def test_a_survey_finds_each_tensor_below_a_folder_once(tmp_path, mixed):
    (tmp_path / "a/loop").symlink_to(tmp_path)
    found = {os.path.basename(folder): len(records.rows) for folder, records in records_below(str(tmp_path), Catalog())}
    assert found == {"a": 1, "b": 2, "c": 1, "d": 2}


def test_a_survey_says_what_it_expected(tmp_path):
    with pytest.raises(ConfigError, match="no such file"):
        list(records_below(str(tmp_path / "notes.txt"), Catalog()))
    (tmp_path / "notes.txt").write_text("not a tensor")
    ((_, records),) = records_below(str(tmp_path / "notes.txt"), Catalog())
    assert "expected a .npy" in records.problems["notes.txt"].reason
