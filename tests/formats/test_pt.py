import os
import pickle
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dumpwatch.errors import IncompleteError, UnreadableError
from dumpwatch.stats.arrays import read_array
from dumpwatch.tensorfiles import pt
from tests.support import dump_files
from tests.support.folders import Folder

STORAGE = np.arange(200, dtype=np.float32)
PICKLE = dump_files.pt_pickle(STORAGE, 0, [200], [1])


def locate(tmp_path, content):
    (tmp_path / "x.pt").write_bytes(content)
    return pt.locate(str(tmp_path / "x.pt"))


@given(
    st.sampled_from(["float16", "float32", "float64", "int64"]),
    st.integers(0, 20),
    st.lists(st.tuples(st.integers(0, 4), st.integers(0, 12)), max_size=4),
)
def test_offset_and_strides_are_honoured(dtype, offset, axes):
    storage = STORAGE.astype(dtype)
    shape, strides = [length for length, _ in axes], [stride for _, stride in axes]
    expected = np.lib.stride_tricks.as_strided(storage[offset:], shape, [n * storage.itemsize for n in strides])
    with tempfile.TemporaryDirectory() as root:
        found = read_array(locate(Path(root), dump_files.pt(storage, offset, shape, strides)))
    np.testing.assert_array_equal(found, expected, strict=True)


def test_a_complex_tensor_is_its_real_and_imaginary_parts(tmp_path):
    elements = locate(tmp_path, dump_files.pt(np.array([1 + 2j, 3 + 4j, 5 + 6j, 7 + 8j], np.complex64), 1, [2], [2]))
    assert (elements.declared, read_array(elements).tolist()) == ("complex64", [[3, 4], [7, 8]])


def test_the_byte_order_is_honoured(tmp_path):
    content = dump_files.pt_archive(PICKLE, STORAGE.astype(">f4").tobytes(), order=b"big")
    assert read_array(locate(tmp_path, content)).tolist() == STORAGE.tolist()


@pytest.mark.parametrize("protocol", range(6))
def test_the_pickle_is_never_executed(tmp_path, protocol):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "executed"),)

    with pytest.raises(UnreadableError, match="mkdir"):
        locate(tmp_path, dump_files.pt_archive(pickle.dumps(Trap(), protocol)))
    assert not (tmp_path / "executed").exists()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (dump_files.pt(STORAGE, 1, [200], [1]), "reach past"),
        (dump_files.pt(STORAGE, 0, [2**40], [1]), "reach past"),
        (dump_files.pt(STORAGE, 0, [2**40], [0]), "repeats"),
        (dump_files.pt(STORAGE, 5, [2], [-1]), "impossible"),
        (dump_files.pt(STORAGE, 0, [1] * 100, [1] * 100), "dimensions"),
        (dump_files.pt_archive(pickle.dumps({"weight": 1}, 2)), "single plain tensor"),
        (dump_files.pt_archive(PICKLE[:-5]), "malformed"),
        (dump_files.pt_archive(b"\x80\x04\x8e" + (2**62).to_bytes(8, "little")), "malformed"),
        (dump_files.pt_archive(b"(" * 100_000), "too large"),
        (dump_files.pt_archive(PICKLE, STORAGE.tobytes(), compression=zipfile.ZIP_DEFLATED), "compressed"),
        (pickle.dumps(1), "not a zip"),
    ],
    ids=range(11),
)
def test_a_malformed_file_says_why(tmp_path, content, cause):
    with pytest.raises(UnreadableError, match=cause):
        locate(tmp_path, content)


@pytest.mark.filterwarnings("error")
def test_a_name_with_a_bad_escape_is_malformed(tmp_path):
    with pytest.raises(UnreadableError, match="malformed"):
        locate(tmp_path, dump_files.pt_archive(b"\x80\x02ctor\\h\nTensor\n."))


def test_a_file_cut_off_anywhere_is_incomplete(tmp_path):
    content = dump_files.pt(STORAGE[:4])
    for end in range(len(content)):
        with pytest.raises(IncompleteError):
            locate(tmp_path, content[:end])


def test_real_files_agree_with_the_statistics_that_msprobe_took(samples):
    (worker,) = (samples("msprobe") / "torch_diverge_tensor/step1").iterdir()
    records = Folder(worker, "").read()
    assert len(records.files) == 15
    for row, path in zip(records.rows, records.files, strict=True):
        values = read_array(pt.locate(path))
        assert (values.size, values.min(), values.max()) == (row["count"], row["min"], row["max"])
