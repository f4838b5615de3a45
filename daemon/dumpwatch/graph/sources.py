"""Files that describe a model, and the lines of code that they point to."""

import os
import re
import stat
from collections.abc import Iterable
from typing import BinaryIO, NamedTuple

_FRAMEWORK = re.compile(
    r"-packages/(mindspore|torch|torch_npu|msprobe)/|/mindspore/(nn|ops|train|common|mint)/|/torch/(nn|autograd|optim)/"
    r"|/lib/python[\d.]+/(?!site-|dist-)|^<"
)


class Frame(NamedTuple):
    path: str
    line: int
    code: str

    @property
    def place(self) -> str:
        return f"{self.path.rpartition('/')[2]}:{self.line}"


def users_frame(innermost_first: Iterable[Frame]) -> Frame | None:
    """The innermost frame that is in no installed package, or else in one that is not the framework."""
    frames = [frame for frame in innermost_first if not _FRAMEWORK.search(frame.path)]
    return min(frames, key=lambda frame: "-packages/" in frame.path, default=None)


def open_plain(path: str, max_bytes: int) -> BinaryIO:
    """Open a regular file without ever waiting on a FIFO. Raises OSError, also for a file past the limit."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    status = os.fstat(descriptor)
    if not stat.S_ISREG(status.st_mode) or status.st_size > max_bytes:
        os.close(descriptor)
        raise OSError(f"{path} is not a regular file of at most {max_bytes} bytes")
    return os.fdopen(descriptor, "rb")
