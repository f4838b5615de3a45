"""Ascend's device layouts, which cut dimensions into blocks and pad the last block with anything."""

import math
from collections.abc import Iterator
from itertools import combinations

from dumpwatch.errors import UnreadableError
from dumpwatch.stats.elements import Axis, row_major
from dumpwatch.tensorfiles.ascend_header import Part

_PLAIN = {0: "NCHW", 1: "NHWC", 2: "ND", 14: "CHWN", 16: "HWCN", 27: "NDHWC", 30: "NCDHW", 31: "DHWCN", 35: "NC"}
_FRACTAL_Z, _FRACTAL_NZ = 4, 29

# The device's dimensions, outermost first. `C1` counts blocks of C and `C0` is the block; `*` joins dimensions.
_BLOCKED = {
    3: ("NC1HWC0", "N C1 H W C0"),
    12: ("NC1HWC0_C04", "N C1 H W C0"),
    32: ("NDC1HWC0", "N D C1 H W C0"),
    _FRACTAL_Z: ("FRACTAL_Z", "C1*H*W N1 N0 C0"),
    33: ("FRACTAL_Z_3D", "D*C1*H*W N1 N0 C0"),
}

Arrangement = tuple[tuple[int, ...], tuple[Axis, ...] | None]


def arrange(part: Part) -> Arrangement:
    """The tensor's own shape, and its axes in the device's bytes. Raises UnreadableError if padding cannot be told."""
    device, shape = part.shape, part.original_shape
    if part.format in _PLAIN:
        return device, None
    arrangement = None
    if shape and min(shape) > 0 and len(device) > 3 and min(device) > 0:
        if part.format == _FRACTAL_NZ:
            arrangement = _fractal_nz(device, shape)
        elif part.format == _FRACTAL_Z and part.groups > 1:
            arrangement = _depthwise(device, shape, part.groups)
        elif part.format in _BLOCKED:
            arrangement = _blocked(_BLOCKED[part.format][1], device, shape, _PLAIN.get(part.original_format, ""))
    if arrangement:
        return arrangement
    if math.prod(device) == math.prod(shape):
        return device, None  # whatever the order, nothing is padding
    name = "FRACTAL_NZ" if part.format == _FRACTAL_NZ else _BLOCKED.get(part.format, (f"number {part.format}",))[0]
    raise UnreadableError(
        f"cannot tell padding from data in device layout {name} with shape {list(device)} and original shape "
        f"{list(shape) if shape else 'unknown'}; dump with trans_flag true and file_format npy"
    )


def arrange_named(name: str, shape: tuple[int, ...], block: int) -> tuple[int, Arrangement] | None:
    """How many elements the device holds, and where the tensor's own lie, if layout and host shape settle that.

    They do not for filters, whose groups change their places but not their number.
    """
    if not shape or min(shape) < 1:
        return None
    if name == "FRACTAL_NZ":
        *batch, rows, columns = shape if len(shape) > 1 else (1, *shape)
        device = (*batch, _blocks(columns, block), _blocks(rows, 16), 16, block)
        arrangement = _fractal_nz(device, shape)
    elif (name, len(shape)) in (("NC1HWC0", 1), ("NC1HWC0", 4), ("NDC1HWC0", 5)):
        samples, channels, *depth, height, width = shape if len(shape) > 1 else (1, *shape, 1, 1)
        device = (samples, *depth, _blocks(channels, block), height, width, block)
        arrangement = _blocked(dict(_BLOCKED.values())[name], device, shape, "")
    else:
        return None
    return (math.prod(device), arrangement) if arrangement else None


def _blocks(length: int, block: int) -> int:
    return -(-length // block)


def _fractal_nz(device: tuple[int, ...], shape: tuple[int, ...]) -> Arrangement | None:
    """Matrices of M by N are stored as N1 M1 M0 N0. A vector is one row."""
    *batch, rows, columns = shape if len(shape) > 1 else (1, *shape)
    n1, m1, m0, n0 = device[-4:]
    if (math.prod(batch), _blocks(rows, m0), _blocks(columns, n0)) != (math.prod(device[:-4]), m1, n1):
        return None
    outer = [((length, stride * n1 * m1 * m0 * n0),) for length, stride in zip(batch, row_major(batch), strict=True)]
    axes = (*outer, ((m1 * m0, n0),), ((n1, m1 * m0 * n0), (n0, 1)))
    return shape, axes[-len(shape) :]


def _depthwise(device: tuple[int, ...], shape: tuple[int, ...], groups: int) -> Arrangement | None:
    """Filters of one channel each lie on the diagonals of square blocks."""
    if len(shape) != 4 or shape[:2] != (groups, 1):
        return None
    block, (height, width) = device[-1], shape[2:]
    if device != (_blocks(groups, block) * height * width, 1, block, block):
        return None
    square = block * block
    filters = ((_blocks(groups, block), height * width * square), (block, block + 1))
    return shape, (filters, ((1, 1),), ((height, width * square),), ((width, square),))


def _blocked(pattern: str, device: tuple[int, ...], shape: tuple[int, ...], hint: str) -> Arrangement | None:
    levels = pattern.replace("*", " ").split()
    joined = [[level] for level in levels] if len(device) == len(levels) else [p.split("*") for p in pattern.split()]
    if len(joined) != len(device):
        return None
    blocks = {group[0][0]: length for group, length in zip(joined, device, strict=True) if group[0].endswith("0")}
    for order in _orders("D" in levels, len(shape), hint):
        lengths = dict.fromkeys("NCDHW", 1) | dict(zip(order, shape, strict=True))
        for letter, block in blocks.items():
            lengths[letter + "1"], lengths[letter + "0"] = _blocks(lengths[letter], block), block
        if tuple(math.prod(lengths[level] for level in group) for group in joined) == device:
            strides = dict(zip(levels, row_major([lengths[level] for level in levels]), strict=True))
            return shape, tuple(
                tuple((lengths[level], strides[level]) for level in levels if level[0] == letter) for letter in order
            )
    return None


def _orders(volume: bool, dimensions: int, hint: str) -> Iterator[tuple[str, ...]]:
    """What the original dimensions may mean, likeliest first. Inputs do not say, so the shapes must decide."""
    orders = ("NCDHW", "NDHWC", "DHWCN") if volume else ("NCHW", "NHWC", "HWCN")
    for order in sorted(orders, key=lambda order: order != hint):
        # A tensor of fewer dimensions, such as a bias, is usually taken to begin with the channels.
        yield from sorted(combinations(order, dimensions), key=lambda letters: letters[0] != "C")
