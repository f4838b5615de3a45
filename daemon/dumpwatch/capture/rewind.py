"""Puts back what the job's Python code changes when it is run a second time.

A profile function sees each of the job's functions begin. It notes the state of whatever that function can reach by
the names in its code: attributes, globals, closures, containers, arrays and random generators.
"""

from __future__ import annotations

import builtins
import collections
import contextlib
import dis
import functools
import gc
import io
import pickle
import random
import signal
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

MAX_DEPTH = 4
MAX_ITEMS = 64
"""Of a container, only so many are searched in turn."""
MAX_ARRAY_BYTES = 16 << 20

_ABSENT = object()
_STORES = ("STORE_ATTR", "DELETE_ATTR", "STORE_GLOBAL", "DELETE_GLOBAL")
_PLAIN = (int, float, bool, str, bytes, type(None))

Undo = Callable[[], object]


class Irreversible(BaseException):
    """The code is about to do something that cannot be undone. It is no Exception, so that the job cannot catch it."""


class GlobalGenerators:
    """The state of Python's and NumPy's own random generators."""

    def __init__(self) -> None:
        numpy = sys.modules.get("numpy.random")
        self._python, self._numpy = random.getstate(), numpy and numpy.get_state(legacy=False)

    def have_moved(self) -> bool:
        now = GlobalGenerators()
        return self._python != now._python or pickle.dumps(self._numpy) != pickle.dumps(now._numpy)

    def restore(self) -> None:
        random.setstate(self._python)
        if self._numpy:
            sys.modules["numpy.random"].set_state(self._numpy)


def generator_state(value: object) -> Undo | None:
    """If `value` is a random generator of Python's or NumPy's: what sets it back to its present state."""
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return functools.partial(value.setstate, value.getstate())
    numpy = sys.modules.get("numpy.random")
    if numpy and isinstance(value, numpy.RandomState):
        return functools.partial(value.set_state, value.get_state(legacy=False))
    if numpy and isinstance(value, numpy.Generator):
        return functools.partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    return None


def container_state(value: Any) -> Undo | None:
    """If `value` is a list, dictionary, set or deque: what gives it back its present items."""
    kinds: tuple[Any, ...] = (collections.OrderedDict, dict, list, set, collections.deque)
    kind = next((kind for kind in kinds if isinstance(value, kind)), None)
    if kind is None:
        return None

    def items() -> list[Any]:
        return [*kind.keys(value), *kind.values(value)] if issubclass(kind, dict) else list(kind.__iter__(value))

    def restore() -> None:
        now = items()
        if len(now) != len(before) or any(a is not b for a, b in zip(now, before)):
            kind.clear(value)
            if issubclass(kind, dict):
                for key, item in zip(before[: len(before) // 2], before[len(before) // 2 :]):
                    kind.__setitem__(value, key, item)
            else:
                (kind.update if kind is set else kind.extend)(value, before)

    before = items()
    return restore


@functools.lru_cache(4096)
def _stored_names(code: types.CodeType) -> frozenset[str]:
    return frozenset(each.argval for each in dis.get_instructions(code) if each.opname in _STORES)


@functools.lru_cache(4096)
def _assigns_nonlocal(code: types.CodeType) -> bool:
    return any(each.opname == "STORE_DEREF" and each.argval in code.co_freevars for each in dis.get_instructions(code))


class Rewind:
    """Use it in a `with` block, on the thread that replays. `members` gives an object's attributes by name."""

    def __init__(self, is_the_jobs: Callable[[str], bool], members: Callable[[Any], dict[str, Any]]) -> None:
        self._is_the_jobs, self._members = is_the_jobs, members
        self.undo: list[Undo] = []
        """Run last to first. The framework adds its own."""
        self._seen: dict[object, object] = {}
        """It holds the objects too, so that their ids stay theirs."""
        self._handlers = {_code_of(signal.getsignal(number)) for number in signal.valid_signals()}
        self._handling: types.FrameType | None = None

    def __enter__(self) -> Rewind:
        if sys.getprofile():
            raise Irreversible("a profiler is running")
        self.undo.append(GlobalGenerators().restore)
        self._silence_print()
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.ExitStack() as stack:
            for action in self.undo:
                stack.callback(action)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Around the job's code."""
        sys.setprofile(self._profile)
        try:
            yield
        finally:
            sys.setprofile(None)

    def _silence_print(self) -> None:
        original, thread = builtins.print, threading.get_ident()

        def quiet(*arguments: Any, **options: Any) -> None:
            if threading.get_ident() != thread or self._handling:
                original(*arguments, **options)

        builtins.print = quiet
        self.undo.append(functools.partial(setattr, builtins, "print", original))

    def _profile(self, frame: types.FrameType, event: str, _: object) -> None:
        if self._handling:
            # A signal arrives only once, so what its handler does must stay done.
            self._handling = None if event == "return" and frame is self._handling else self._handling
        elif event == "call" and self._is_the_jobs(frame.f_code.co_filename):
            if frame.f_code in self._handlers:
                self._handling = frame
            elif frame.f_code.co_name != "<module>":
                self._enter(frame)

    def _enter(self, frame: types.FrameType) -> None:
        code, spaces = frame.f_code, frame.f_globals
        self._note_names(spaces, spaces, code)
        if _assigns_nonlocal(code) and self._is_new(id(code), code):
            # A frame does not show its cells, so they are found through the functions that have its code.
            for function in gc.get_referrers(code):
                self._note_closure(function)
        arguments = dict(frame.f_locals)
        shared = [*(arguments.pop(name, None) for name in code.co_freevars), *map(spaces.get, code.co_names)]
        for value in shared:
            self._note(value, code, 1)
        # An iterator that is passed as an argument was most likely made for this call.
        for value in arguments.values():
            if not hasattr(type(value), "__next__"):
                self._note(value, code, 0)

    def _note(self, value: Any, code: types.CodeType, depth: int) -> None:
        if type(value) in _PLAIN or depth > MAX_DEPTH or not self._is_new((id(value), id(code)), value):
            return
        if isinstance(value, types.ModuleType) and not self._is_the_jobs(vars(value).get("__file__") or "<frozen"):
            return
        if self._is_new(id(value), value):
            self._note_state(value)
        if isinstance(value, (list, tuple, dict)):
            for item in list(dict.values(value) if isinstance(value, dict) else value)[:MAX_ITEMS]:
                self._note(item, code, depth + 1)
        members = self._members(value)
        if type(value).__dictoffset__:
            self._note_names(value, vars(value), code)
        for name in code.co_names:
            self._note(members.get(name), code, depth + 1)

    def _note_state(self, value: Any) -> None:
        numpy = sys.modules.get("numpy")
        if undo := generator_state(value) or container_state(value):
            self.undo.append(undo)
        elif numpy and type(value) is numpy.ndarray and value.flags.writeable and value.nbytes <= MAX_ARRAY_BYTES:
            self.undo.append(functools.partial(numpy.copyto, value, value.copy()))
        elif _is_consumed(value):
            raise Irreversible("its code reads from an iterator or writes to a file")

    def _note_closure(self, function: Any) -> None:
        for cell in (isinstance(function, types.FunctionType) and function.__closure__) or ():
            with contextlib.suppress(ValueError):  # the cell is empty
                if self._is_new(id(cell), cell):
                    self.undo.append(functools.partial(setattr, cell, "cell_contents", cell.cell_contents))

    def _note_names(self, owner: Any, space: Any, code: types.CodeType) -> None:
        """Only what the code assigns is put back, so that nothing is lost that another thread assigns meanwhile."""
        for name in _stored_names(code):
            if self._is_new((id(owner), name), owner):
                self.undo.append(functools.partial(_put_back, owner, space, name, space.get(name, _ABSENT)))

    def _is_new(self, key: object, value: object) -> bool:
        new = key not in self._seen
        self._seen[key] = value
        return new


def _code_of(handler: Any) -> object:
    """Of a function, a method, a `functools.partial` or an object that can be called."""
    handler = getattr(handler, "func", handler)
    return getattr(handler, "__code__", None) or getattr(type(handler).__call__, "__code__", None)


def _is_consumed(value: object) -> bool:
    """Whether using it moves it on for good."""
    if isinstance(value, io.IOBase):
        return value not in (sys.stdout, sys.stderr)
    return hasattr(type(value), "__next__")


def _put_back(owner: Any, space: Any, name: str, value: object) -> None:
    if space.get(name, _ABSENT) is value:
        return
    if isinstance(owner, type):
        delattr(owner, name) if value is _ABSENT else setattr(owner, name, value)
    elif value is _ABSENT:
        del space[name]
    else:
        space[name] = value
