"""Chooses, among the frames of a call's stack, the lines that help."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from dumpwatch.roles import Frame

# A user's own folder may be called `torch` or `mindspore` too, so outside `site-packages` a framework is known by
# its subpackages and modules.
_INSIDE = {
    "torch": r"(_\w+|amp|ao|autograd|backends|compiler|cpu|cuda|distributed|distributions|export|fft|func|fx|jit|linalg"
    r"|masked|mps|multiprocessing|nested|nn|optim|profiler|sparse|special|utils|xpu)/"
    r"|(_\w+|functional|library|overrides|random|serialization|storage)\.py$",
    "torch_npu": r".",
    "mindspore": r"(_\w+|boost|common|communication|dataset|experimental|graph|mint|nn|numpy|ops|parallel|scipy|train)/"
    r"|(_\w+|amp)\.py$",
    "msprobe": r"(core|mindspore|pytorch)/",
    "dumpwatch": r"capture/|probe\.py$",
}
_FRAMEWORK = re.compile("|".join(f"(?:^|/){name}/(?:{inside})" for name, inside in _INSIDE.items()))
_INSTALLED_FRAMEWORK = re.compile(f"-packages/({'|'.join(_INSIDE)})/")
_PYTHON = re.compile(r"/lib(64)?/python[\d.]+t?/(?!site-|dist-)|^<(?!ipython-input|stdin)")
_INSTALLED = re.compile(r"-packages/|\.egg/")


class CodeLines(NamedTuple):
    innermost: Frame | None = None
    """Outside the framework, the dumper and Python's own library. It may be in a library such as Transformers."""
    users: Frame | None = None
    """The innermost outside all installed packages."""

    @property
    def source(self) -> str | None:
        return self.innermost and self.innermost.place

    @property
    def user_source(self) -> str | None:
        return self.users and self.users.place


def code_lines(innermost_first: Sequence[Frame]) -> CodeLines:
    frames = [frame for frame in innermost_first if not _is_framework(frame.path)]
    if not frames:
        return CodeLines()
    # What lies beside the framework was installed with it, as by `pip --target`, unless the script lies there too.
    homes = {each.path[: found.start() + 1] for each in innermost_first if (found := _FRAMEWORK.search(each.path))}
    installed = tuple(home for home in homes if home.endswith("/") and not frames[-1].path.startswith(home))
    own = (frame for frame in frames if not _INSTALLED.search(frame.path) and not frame.path.startswith(installed))
    return CodeLines(frames[0], next(own, None))


def _is_framework(path: str) -> bool:
    return any(pattern.search(path) for pattern in (_FRAMEWORK, _INSTALLED_FRAMEWORK, _PYTHON))
