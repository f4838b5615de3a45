"""Chooses, among the frames of a call's stack, the line that is the user's own."""

import re
from collections.abc import Iterable

from dumpwatch.roles import Frame

_FRAMEWORK = re.compile(
    r"-packages/(mindspore|torch|torch_npu|msprobe)/|/mindspore/(nn|ops|train|common|mint)/|/torch/(nn|autograd|optim)/"
    r"|/lib/python[\d.]+/(?!site-|dist-)|^<"
)


def users_frame(innermost_first: Iterable[Frame]) -> Frame | None:
    """The innermost frame that is in no installed package, or else in one that is not the framework."""
    frames = [frame for frame in innermost_first if not _FRAMEWORK.search(frame.path)]
    return min(frames, key=lambda frame: "-packages/" in frame.path, default=None)
