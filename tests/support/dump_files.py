"""Writers of the dump formats that need no producer installed. The benchmarks check them against the real parsers."""

import io
import json
import math
import pickle
import struct
import zipfile

import numpy as np

TIME = 1_700_000_000_000_000

# statistic.csv

LEADING = "Op Type,Op Name,Task ID,Stream ID,Timestamp,IO,Slot,Data Size,Data Type,Shape"
DEFAULT_HEADER = f"{LEADING},Max Value,Min Value,L2Norm Value\n"


def statistic_line(node, time, numbers="2.5,-1.5,3", *, io="output", dtype="float32", shape="[2,2]"):
    return f'{node.partition("-")[0]},{node},0,0,{TIME + time},{io},0,16,{dtype},"{shape}",{numbers},\n'


# msprobe


def probed(high=1.5, low=-0.5, mean=0.25, norm=2.0, *, dtype="torch.float32", shape=(2, 3), **more):
    statistics = {"Max": high, "Min": low, "Mean": mean, "Norm": norm}
    return {"type": "torch.Tensor", "dtype": dtype, "shape": list(shape), **statistics, "requires_grad": False, **more}


def call(*outputs, inputs=None):
    return {"input_args": inputs or [probed()], "input_kwargs": {}, "output": list(outputs or [probed()])}


def dump_json(data, task="statistics"):
    head = {"task": task, "level": "mix", "framework": "pytorch", "dump_data_dir": None}
    return json.dumps({**head, "data": data}, indent=1)


# PyTorch

_STORAGES = {"float32": "Float", "float16": "Half", "float64": "Double", "int64": "Long", "complex64": "ComplexFloat"}


def _pickled(value):
    return pickle.dumps(value, 2)[2:-1]


def pt_pickle(storage, offset, shape, strides):
    kind = f"ctorch\n{_STORAGES[storage.dtype.name]}Storage\n".encode()
    identity = b"(" + _pickled("storage") + kind + b"".join(map(_pickled, ("0", "cpu", storage.size))) + b"tQ"
    view = b"".join(map(_pickled, (offset, tuple(shape), tuple(strides), False)))
    return b"\x80\x02ctorch._utils\n_rebuild_tensor_v2\n(" + identity + view + b"ccollections\nOrderedDict\n)RtR."


def pt_archive(description, data=b"", *, order=b"little", compression=zipfile.ZIP_STORED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", compression) as archive:
        for name, content in (("data.pkl", description), ("byteorder", order), ("data/0", data), ("version", b"3\n")):
            member = zipfile.ZipInfo(f"tensor/{name}")
            padding = -(buffer.tell() + 30 + len(member.filename) + 4) % 64  # as PyTorch aligns its members
            member.extra = b"FB" + struct.pack("<H", padding) + b"Z" * padding
            archive.writestr(member, content, compression)
    return buffer.getvalue()


def pt(storage, offset=0, shape=None, strides=None):
    if shape is None:
        shape, strides = storage.shape, [stride // storage.itemsize for stride in storage.strides]
    return pt_archive(pt_pickle(storage, offset, shape, strides), storage.tobytes())


# Ascend

NCHW, NHWC, ND, NC1HWC0, FRACTAL_Z, HWCN, FRACTAL_NZ, NDC1HWC0 = 0, 1, 2, 3, 4, 16, 29, 32
DTYPES = [
    "float32",
    "float16",
    "int8",
    "uint8",
    "int16",
    "uint16",
    "int32",
    "int64",
    "uint32",
    "uint64",
    "bool",
    "float64",
]


def _varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _field(number, value):
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value)
    return _varint(number << 3 | 2) + _varint(len(value)) + value


def on_device(values, layout=ND, original=(), **more):
    """A tensor for `operator_file`. `more` may set `dtype`, `shape`, `size`, `data` and `groups` outright."""
    data = more.get("data", values.tobytes())
    dtype = more.get("dtype") or DTYPES.index(values.dtype.name) + 1
    usual = {"dtype": dtype, "format": layout, "shape": values.shape, "size": len(data), "data": data, "groups": 0}
    return {**usual, "original": original, **more}


def operator_file(inputs=(), outputs=()):
    header = _field(1, b"2.0") + _field(2, TIME)
    for number, size_field, tensors in ((3, 6, outputs), (4, 5, inputs)):
        for tensor in tensors:
            shape, original = (_field(1, b"".join(map(_varint, tensor[name]))) for name in ("shape", "original"))
            fields = {1: tensor["dtype"], 2: tensor["format"], 3: shape, size_field: tensor["size"]}
            fields |= {size_field + 1: original, size_field + 2: tensor["groups"]}
            header += _field(number, b"".join(_field(*pair) for pair in fields.items()))
    return struct.pack("<Q", len(header)) + header + b"".join(tensor["data"] for tensor in (*inputs, *outputs))


def _split(values, axis, block):
    """Pad an axis with NaN, which would show in any statistic, and cut it into blocks."""
    widths = [(0, -length % block if index == axis else 0) for index, length in enumerate(values.shape)]
    padded = np.pad(values, widths, constant_values=np.nan)
    return padded.reshape(*values.shape[:axis], -1, block, *values.shape[axis + 1 :])


def nc1hwc0(nchw, block=16):
    return _split(nchw, 1, block).transpose(0, 1, 3, 4, 2).copy()


def ndc1hwc0(ncdhw, block=16):
    return _split(ncdhw, 1, block).transpose(0, 3, 1, 4, 5, 2).copy()


def fractal_z(nchw, block=16):
    blocks = _split(_split(nchw, 1, block), 0, 16).transpose(2, 4, 5, 0, 1, 3)
    return blocks.reshape(-1, *blocks.shape[3:])


def fractal_nz(matrices, block=16):
    rows = matrices.ndim - 2
    return np.moveaxis(_split(_split(matrices, rows + 1, block), rows, 16), -2, rows).copy()


def depthwise(filters):
    groups, _, height, width = filters.shape
    device = np.full((math.ceil(groups / 16), height, width, 16, 16), np.nan, filters.dtype)
    for group in range(groups):
        device[group // 16, :, :, group % 16, group % 16] = filters[group, 0]
    return device.reshape(-1, 1, 16, 16)


def overflow_record(task, stream, unit="AI Core"):
    """The bytes of the older record for one of its three units, or of the newer one for `AIC`."""
    if unit == "AIC":
        return struct.pack("<6I11Q", 0x5A5A5A5A, 0, 1, 0, 0, 88, 7, stream, task, *[0] * 7, 8)
    information, status = {"DHA Atomic Add": (0, 512), "L2 Atomic Add": (128, 768), "AI Core": (256, 1040)}[unit]
    record = bytearray(2048)
    struct.pack_into("<3Q", record, information, 7, stream, task)
    struct.pack_into("<Q", record, status, 8)
    return bytes(record)


def overflow_file(task, stream, unit="AI Core"):
    return operator_file(outputs=[on_device(np.frombuffer(overflow_record(task, stream, unit), np.uint8))])
