"""Decides which of MindSpore's calls the hooks look at, and keeps the capture's own errors from the job."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

import mindspore
import numpy as np
from mindspore._c_expression import MSContext, ms_ctx_param
from mindspore.graph.api import _pynative_executor

from ..session import SESSION
from ..stacks import Stacks

STACKS = Stacks(str(mindspore.__path__[0]))

_ABSENT = object()
_CONTEXT, _DEVICE_TARGET = MSContext.get_instance(), ms_ctx_param.device_target


class JobsError(BaseException):
    """MindSpore runs operators in the background, and raises their errors in whoever waits next: here, the capture."""


def has_no_device() -> bool:
    return bool(_CONTEXT.get_param(_DEVICE_TARGET) == "CPU")


def wait() -> None:
    """For the job's own operators. An error of one of them is the job's to hear."""
    try:
        _pynative_executor._executor.sync()
    except Exception as error:
        raise JobsError(error) from None


class Gate:
    def __init__(self) -> None:
        self.thread: int | None = None
        """The one that trains, once there is one."""
        self.hidden = 0
        """Above 0 inside the capture's own code, an optimizer and compiled code."""

    def admits(self) -> bool:
        return not self.hidden and SESSION.active and self.thread in (None, threading.get_ident())

    def own(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Run the capture's code. If that fails, the capture is switched off, and the result is None."""
        if not SESSION.active:
            return None
        self.hidden += 1
        try:
            if has_no_device():
                wait()  # even a tensor's shape may wait, and hear of an error
            with np.errstate(all="ignore"):
                return function(*arguments)
        except JobsError as error:
            raise error.args[0] from None
        except Exception as error:
            SESSION.switch_off(error)
            return None
        finally:
            self.hidden -= 1

    @contextlib.contextmanager
    def at(self, hidden: int) -> Iterator[None]:
        before, self.hidden = self.hidden, hidden
        try:
            yield
        finally:
            self.hidden = before


GATE = Gate()


def intercept(original: Any, hook: Callable[..., Any]) -> Any:
    """A stand-in for `original`. Where the gate admits the call, it is `hook(original, ...)`."""

    @functools.wraps(original)
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs) if GATE.admits() else original(*args, **kwargs)

    return stand_in


@contextlib.contextmanager
def replaced(replacements: list[tuple[Any, str, Any]]) -> Iterator[None]:
    """Give classes and modules other attributes for a time."""
    before = [vars(owner).get(name, _ABSENT) for owner, name, _ in replacements]
    try:
        for replacement in replacements:
            setattr(*replacement)
        yield
    finally:
        for (owner, name, _), old in zip(replacements, before):
            delattr(owner, name) if old is _ABSENT else setattr(owner, name, old)


@contextlib.contextmanager
def uncompiled() -> Iterator[None]:
    """Cells and functions under `jit` run as Python, by MindSpore's own switch."""
    before, os.environ["MS_JIT"] = os.environ.get("MS_JIT"), "0"
    try:
        yield
    finally:
        os.environ.pop("MS_JIT") if before is None else os.environ.update(MS_JIT=before)
