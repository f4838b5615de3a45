"""The constants of a capture's files, which the writer and the reader share. docs/capture-format.md explains them."""

import struct

VERSION = 1
SIGNATURE = b"dumpwatch capture "
HEAD = SIGNATURE + b"%d " % VERSION
LAUNCH_DIGITS = 16
FIRST_LINE_BYTES = len(HEAD) + LAUNCH_DIGITS + 1
"""The first line is the head, and the launch's identity in hexadecimal digits."""

FILE = "steps.capture"
OFF_FILE = "switched-off"
"""An empty file, which even a full disk usually takes. It says that the steps end before the job did."""

FRAME = struct.Struct("<cII")
"""The kind of a frame, and the length and the CRC-32 of its content."""
NAMES, STEP, OFF = b"N", b"S", b"X"
MAX_FRAME_BYTES = 128 << 20

STEP_HEAD = struct.Struct("<qqH")
"""The iteration, the time in microseconds since 1970, and the number of sections."""

NORM = ("l2",)
EXTREMES = ("min", "max")
VALUE = ("value",)
STATISTICS = ("nan", "pos_inf", "neg_inf", "zero", "negative", "positive", "min", "max", "mean", "abs_mean", "sd", "l2")
"""From `zero` on, only finite elements count. NaN is unknown."""
UNKNOWN = (float("nan"),) * len(STATISTICS)
COLUMNS = (NORM, EXTREMES, VALUE, STATISTICS)

SOME = float("inf")
"""In the place of a count that is known only not to be 0."""
NO_GRADIENT = -1.0
NOT_MEASURED = -2.0
"""Both stand in the place of a norm."""

CONSTANT, UNSEEN = "constant", "unseen"
"""What feeds an operator's input, where that is no series."""

ELEMENTS, SAMPLES = ".npy", ".samples.npy"
"""The suffixes of what may be kept of a row: the tensor, and which places along its first axis hold a bad element."""


def kept_stem(iteration: int, row: int) -> str:
    return f"{iteration}.{row}"
