"""The records that Python shares with the kernel in `events.py`. This module needs no Numba."""

import ctypes

import numpy as np

HEADER_BYTES, FOOTER_BYTES = 12, 4
MAX_TAG_BYTES = 1024
TAG_SLOTS = 1 << 15
MAX_TAGS = TAG_SLOTS // 2
"""In one call, and so is the most values in one record."""
RESTART = -1
"""In place of a tag: the writer's mark that the job has started again."""

VALUE = np.dtype([("step", "<i8"), ("time", "<f8"), ("value", "<f8"), ("offset", "<i8"), ("tag", "<i8")])
"""One logged number. `time` is in seconds since 1970, and `offset` is where its record begins."""


class Events(ctypes.Structure):
    """A request for the numbers in `size` bytes of framed events at the address `data`."""

    _fields_ = [
        (name, ctypes.c_int64)
        for name in (
            *("data", "size", "crc_table"),
            # The numbers of the protobuf fields in which producers differ; 0 for none.
            *("float_field", "tensor_field", "session_field"),
            # It stops after the record that brings `count` to `wanted`. There must be room for MAX_TAGS more.
            *("values", "count", "wanted"),
            # Each distinct tag as its start and length in the data, and a hash table of their numbers, from 1.
            *("tags", "tag_count", "slots"),
            "done",  # the bytes that need no second look
            "corrupt",  # where the first bad record begins, or -1
            "lost",  # whether no record could be found again after a bad one
            "needed",  # the length of the record at `done`, if it goes on beyond the data
        )
    ]
