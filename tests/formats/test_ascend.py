import json
import math
import struct
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dumpwatch import table
from dumpwatch.errors import IncompleteError, UnreadableError
from dumpwatch.stats.arrays import read_array
from dumpwatch.tensorfiles import ascend
from tests.support import dump_files as files
from tests.support.dump_files import TIME, on_device, operator_file
from tests.support.folders import Folder, kinds

NAME = f"Conv2D.Default_Conv2D-op1.12.3.{TIME}"
RECORD = f"Opdebug.Node_OpDebug.99.1.{TIME + 5}"
LENGTHS = st.integers(1, 35)


def ramp(*shape):
    return np.arange(math.prod(shape), dtype=np.float32).reshape(shape)


def read_back(tensor):
    with tempfile.TemporaryDirectory() as root:
        (Path(root) / NAME).write_bytes(operator_file([on_device(ramp(3))], [tensor]))
        return read_array(ascend.locate(f"{root}/{NAME}", 1))


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        (NAME, ("Default_Conv2D-op1", 12, 3, TIME)),
        (f"Add.fc.3.12.0.{TIME}.1.2.3.4", ("fc.3", 12, 0, TIME)),
        (f"Add.x.12.{TIME}", ("x", 12, -1, TIME)),
        ("Add.x.1.2.3", ("x", 1, 2, 3)),
    ],
)
def test_names(name, fields):
    parsed = ascend.parse_name(name)
    assert (parsed.node, parsed.task, parsed.stream, parsed.time) == fields


@pytest.mark.parametrize("dtype", files.DTYPES)
def test_every_type(dtype):
    values = ramp(2, 3).astype(dtype)
    np.testing.assert_array_equal(read_back(on_device(values)), values, strict=True)


def test_types_that_numpy_lacks():
    assert read_back(on_device(np.array([0x3FC0, 0xFF80], np.uint16), dtype=27)).tolist() == [1.5, -np.inf]
    assert read_back(on_device(np.array([0xF1, 0x07], np.uint8), dtype=28, shape=(3,))).tolist() == [1, -1, 7]
    assert read_back(on_device(np.array([1 + 2j], np.complex64), dtype=16)).tolist() == [[1, 2]]


@given(n=LENGTHS, c=LENGTHS, h=st.integers(1, 3), w=st.integers(1, 3), block=st.sampled_from([8, 16, 32]))
def test_padding_is_left_out_of_every_device_layout(n, c, h, w, block):
    image, volume, matrices, filters = ramp(n, c, h, w), ramp(2, c, 2, h, w), ramp(h, w, n, c), ramp(c + 1, 1, h, w)
    for values, device, layout, groups in (
        (image, files.nc1hwc0(image, block), files.NC1HWC0, 0),
        (ramp(c), files.nc1hwc0(ramp(1, c, 1, 1), block), files.NC1HWC0, 0),
        (ramp(n, c), files.nc1hwc0(ramp(n, c, 1, 1), block), files.NC1HWC0, 0),
        (volume, files.ndc1hwc0(volume, block), files.NDC1HWC0, 0),
        (image, files.fractal_z(image, block), files.FRACTAL_Z, 1),
        (filters, files.depthwise(filters), files.FRACTAL_Z, c + 1),
        (matrices, files.fractal_nz(matrices, block), files.FRACTAL_NZ, 0),
        (ramp(c), files.fractal_nz(ramp(1, c), block), files.FRACTAL_NZ, 0),
    ):
        found = read_back(on_device(device, layout, values.shape, groups=groups))
        np.testing.assert_array_equal(found, values, strict=True)


@pytest.mark.parametrize(
    ("pack", "layout", "order"),
    [(files.nc1hwc0, files.NC1HWC0, (0, 2, 3, 1)), (files.fractal_z, files.FRACTAL_Z, (2, 3, 1, 0))],
)
def test_the_original_need_not_have_been_nchw(pack, layout, order):
    values = ramp(20, 5, 2, 3).transpose(order)
    np.testing.assert_array_equal(read_back(on_device(pack(ramp(20, 5, 2, 3)), layout, values.shape)), values)


def test_bytes_that_only_align_a_tensor_are_left_out():
    assert read_back(on_device(ramp(2), data=ramp(2).tobytes() + b"\xff" * 56)).tolist() == [0, 1]
    assert read_back(on_device(np.float32(3), data=np.float32(3).tobytes() + b"\xff" * 28)).tolist() == 3


@pytest.mark.parametrize(
    ("tensor", "cause"),
    [
        (on_device(files.nc1hwc0(ramp(1, 3, 2, 2)), files.NC1HWC0), "padding"),
        (on_device(files.nc1hwc0(ramp(1, 3, 2, 2)), files.NC1HWC0, (1, 40, 2, 2)), "padding"),
        (on_device(ramp(2, 16), 38, (2, 3)), "padding"),
        (on_device(ramp(2), shape=(2**40,)), "cannot be float32"),
        (on_device(ramp(2), shape=(2**64 - 1,)), "cannot be float32"),
        (on_device(ramp(2), size=2**60), "cut short"),
        (on_device(ramp(2), dtype=13), "type number 13"),
        (on_device(ramp(1), shape=(1,) * 99), "dimensions"),
    ],
)
def test_a_tensor_that_cannot_be_read_truly_is_unreadable(tensor, cause):
    with pytest.raises(UnreadableError, match=cause):
        read_back(tensor)


def test_a_file_cut_off_anywhere_is_incomplete(tmp_path):
    content = operator_file([on_device(ramp(2))], [on_device(ramp(2))])
    for end in range(len(content)):
        (tmp_path / NAME).write_bytes(content[:end])
        with pytest.raises(IncompleteError):
            ascend.locate(str(tmp_path / NAME), 1)


def test_an_operator_file_gives_a_row_per_tensor_once_its_header_is_whole(tmp_path):
    folder = Folder(tmp_path)
    content = operator_file([on_device(ramp(2)), on_device(ramp(0)), on_device(ramp(3))], [on_device(ramp(4))])
    folder.write(NAME, content[:20])
    assert (kinds(folder.read()), folder.reader.growing) == ({NAME: "incomplete"}, (NAME,))
    folder.write(NAME, content)
    records = folder.read()
    assert [(tensor.io, tensor.slot) for tensor in folder.tensors(records)] == [
        ("input", 0),
        ("input", 2),
        ("output", 0),
    ]
    assert [ascend.locate(str(folder.path / NAME), part).shape for part in records.rows["part"]] == [(2,), (3,), (4,)]
    assert (records.problems, folder.reader.growing, folder.read().files) == ({}, (), [])


def test_renamed_files_and_the_threads_of_one_task(tmp_path):
    folder = Folder(tmp_path)
    for name in ("4711", f"{NAME}.0.0.1"):
        folder.write(name, operator_file(outputs=[on_device(ramp(2))]))
    folder.write("mapping.csv", f"4711,{NAME}.0.0.2\n")
    assert folder.nodes(folder.read()) == ["Default_Conv2D-op1"] * 2


@pytest.mark.parametrize("content", [b"\xff" * 64, bytes(64), struct.pack("<Q", 2) + b"\x0a\x7f"])
def test_a_file_that_is_no_operator_file_is_unreadable(tmp_path, content):
    folder = Folder(tmp_path)
    folder.write(NAME, content)
    assert kinds(folder.read()) == {NAME: "unreadable"}


OLDER_JSON = {
    "DHA Atomic Add": {"task_id": 0, "stream_id": 0, "status": 0},
    "AI Core": {"task_id": 12, "stream_id": 3, "pc_start": "0x1", "status": 32},
}
NEWER_JSON = {
    "magic": "0x5a5a5a5a",
    "version": 1,
    "acc_list": {"data": {"task_id": 12, "stream_id": 3, "status": [0, 8]}},
}


@pytest.mark.parametrize("below", ["rank_0/Net/0/0", "rank_0/debug_files/0", "rank_0/debug_files"])
@pytest.mark.parametrize(
    ("suffix", "content"),
    [
        *(("", files.overflow_file(12, 3, unit)) for unit in ("DHA Atomic Add", "L2 Atomic Add", "AI Core", "AIC")),
        *((".output.0.json", json.dumps(record)) for record in (OLDER_JSON, NEWER_JSON)),
    ],
    ids=range(6),
)
def test_an_overflow_record_names_the_task_inside_it(tmp_path, below, suffix, content):
    folder = Folder(tmp_path, below)
    folder.write(RECORD + suffix, content[:-3])
    assert kinds(folder.read()) == {RECORD + suffix: "incomplete"}
    folder.write(RECORD + suffix, content)
    records = folder.read()
    assert records.rows[["task", "stream", "flags"]].tolist() == [(12, 3, table.OVERFLOW_RECORD)]
    assert (records.files, records.problems) == ([""], {})


def test_a_record_in_both_forms_counts_once(tmp_path):
    folder = Folder(tmp_path)
    folder.write(RECORD, files.overflow_file(12, 3))
    folder.write(RECORD + ".output.0.json", json.dumps(OLDER_JSON))
    assert len(folder.read().rows) == 1


def test_an_unreadable_record_still_says_that_something_overflowed(tmp_path):
    folder = Folder(tmp_path)
    folder.write(RECORD, b"")
    assert folder.read().files == []
    records = folder.read(final=True)
    assert (records.rows[["task", "stream"]].tolist(), kinds(records)) == ([(99, 1)], {RECORD: "incomplete"})
    assert folder.read(final=True).files == []
