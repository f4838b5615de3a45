"""`.npy` files dumped with `trans_flag: false`: the host's shape in the header, the device's bytes after it."""

import numpy as np
import pytest

from tests.support import dump_files as files
from tests.support.measuring import assert_agrees, raw_npy, run


def dumped(folder, layout, shape, device):
    path = folder / f"Conv2D.Conv2D-op1.0.0.{files.TIME}.output.0.{layout}.npy"
    path.write_bytes(raw_npy(device.dtype.str, shape, device.tobytes()))
    return path


def ramp(*shape, dtype="float16"):
    return np.arange(np.prod(shape)).reshape(shape).astype(dtype)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize(
    ("layout", "pack", "shape"),
    [
        ("NC1HWC0", files.nc1hwc0, (2, 3, 4, 5)),
        ("NC1HWC0.Float16", files.nc1hwc0, (2, 20, 1, 3)),
        ("NC1HWC0", files.nc1hwc0, (2, 16, 1, 3)),
        ("NC1HWC0", lambda bias: files.nc1hwc0(bias.reshape(1, -1, 1, 1)), (10,)),
        ("NDC1HWC0", files.ndc1hwc0, (2, 3, 2, 3, 4)),
        ("FRACTAL_NZ", files.fractal_nz, (2, 5, 19)),
        ("FRACTAL_Z", files.fractal_z, (16, 32, 1, 1)),
    ],
)
def test_padding_is_left_out(tmp_path, layout, pack, shape, dtype):
    values = ramp(*shape, dtype=dtype)
    measured = run(dumped(tmp_path, layout, shape, pack(values)))
    assert not measured.problems
    assert_agrees(measured.rows[0], values)


def test_padded_float16_is_not_taken_for_float32_with_the_same_header_and_size(tmp_path):
    values = ramp(2, 8, 3, 3)
    widened = dumped(tmp_path, "DefaultFormat", values.shape, values.astype("float32").view("float16"))
    padded = dumped(tmp_path, "NC1HWC0", values.shape, files.nc1hwc0(values))
    assert widened.stat().st_size == padded.stat().st_size
    for row in run(widened, padded).rows:
        assert_agrees(row, values)


def test_a_file_cut_where_the_unpadded_data_would_end_waits_for_its_writer(tmp_path):
    values = ramp(2, 8, 3, 3, dtype="float32")
    path = dumped(tmp_path, "NC1HWC0", values.shape, files.nc1hwc0(values)[:1])
    assert run(path, finished=False).problems[0].kind == "incomplete"


@pytest.mark.parametrize(
    ("layout", "shape", "device"),
    [
        ("NC1HWC0", (2, 1, 4, 5, 16), files.nc1hwc0(ramp(2, 3, 4, 5))),
        ("FRACTAL_Z", (16, 8, 1, 1), files.fractal_z(ramp(16, 8, 1, 1))),
        ("C1HWNCoC0", (16, 1, 1, 1), ramp(16, 16)),
    ],
)
def test_padding_that_cannot_be_told_from_data_is_unreadable(tmp_path, layout, shape, device):
    problem = run(dumped(tmp_path, layout, shape, device)).problems[0]
    assert problem.kind == "unreadable"
    assert "dump with trans_flag true" in problem.reason
