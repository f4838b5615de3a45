"""The records that Python and the kernels share. Every field is an int64, which may be an address, or a float64."""

import ctypes
from typing import Any

BLOCK = 1 << 16
"""Elements that are summed in one go. Blocks are counted from the first element, so results depend on nothing else."""
LANES, WIDE_LANES = 16, 32
"""Elements that a kernel takes at a time. The last block is padded with zeros to a multiple of the larger."""
READ_BYTES = 1 << 19
PAGE = 4096

MAX_HEADER_BYTES = 256
SLOTS = 4093
"""Of the table of known headers. A prime, because a file's size picks the slot."""
MAX_PROBES = 64

# What the reading kernels return.
DONE, FAILED, CUT, PAUSED, UNKNOWN_HEADER = range(5)


def _fields(integers: str, floats: str = "") -> list[tuple[str, Any]]:
    return [(name, ctypes.c_int64) for name in integers.split()] + [(name, ctypes.c_double) for name in floats.split()]


class Summary(ctypes.Structure):
    """What is known of a block, or of many merged. From `negative` on, only finite elements count.

    `total`, `magnitudes` and `squares` sum x, abs(x) and x * x, and `spread` sums the squared deviations from the mean.
    In all four, x is first multiplied by `scale`, a power of two that keeps float64 squares in range. The mean is
    `center + offset / scale`: one float is too coarse when the deviation is tiny. `data` is a block's address.
    """

    _fields_ = _fields(
        "data count nan pos_inf neg_inf negative positive",
        "low high scale total magnitudes squares center offset spread",
    )


class Question(ctypes.Structure):
    """Something that `kernel` works out block by block, from `count` elements at `data` and at `previous`.

    A range counts in `found` the elements from `low` to `high`. A comparison counts there those that are close by
    `rtol` and `atol`, and sums abs(x - p) in `differences` and abs(p) in `magnitudes`. Blocks whose sums are near
    overflow go to the `huge_` fields instead, in units of HUGE.
    """

    _fields_ = _fields(
        "kernel data previous count found", "low high rtol atol differences magnitudes huge_differences huge_magnitudes"
    )


HUGE = 2.0**128


class Scan(ctypes.Structure):
    """Elements `start` to `stop` of an open file, to be merged into `summary` by the kernel `sweep`.

    `offset` is that of element 0, and `width` the bytes of one. The `previous_` fields say the same of the value to
    compare with; its descriptor is -1 if there is none, and becomes so when it cannot be read. `block` is scratch.
    """

    _fields_ = _fields(
        "start stop sweep summary block questions question_count descriptor offset width buffer"
        " previous_descriptor previous_offset previous_width previous_buffer"
    )


class Report(ctypes.Structure):
    """Asks to merge `count` consecutive `summaries` and write their statistics to `row`."""

    _fields_ = _fields("summaries count row")


class Known(ctypes.Structure):
    """What follows `header` in a file of `file_size` bytes. A `file_size` of 0 marks a free slot."""

    _fields_ = (
        *_fields("file_size offset count width sweep layout flags may_grow"),
        ("header", ctypes.c_uint8 * MAX_HEADER_BYTES),
    )


class Batch(ctypes.Structure):
    """One thread's view of a list of `count` files, which threads take in turn by the counter at `cursor`.

    `paths` holds each file's offset in `names`; an empty name is skipped. `finished` holds a byte for each, and `rows`
    a row. `index` is the file in hand, or -1. The kernel pauses rather than exceed `budget` bytes' worth of work.
    """

    _fields_ = _fields("count cursor names paths finished rows open_flags known first_layout scan index budget")
