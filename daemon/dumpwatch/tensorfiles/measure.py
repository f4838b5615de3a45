"""Measures tensor files, in three stages.

1. Compiled code goes through the ordinary `.npy` files on all threads, and needs Python only to learn a new header.
2. The calling thread takes what is left: other formats and layouts, files with asks, and whatever was odd. It measures
   the small ones at once, because threads that take turns in Python are slower than one.
3. The large ones are cut into segments for all threads.
"""

import _thread
import contextlib
import ctypes
import errno
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Literal

import numpy as np

from dumpwatch import table
from dumpwatch.errors import IncompleteError, UnreadableError
from dumpwatch.files import OPEN_FLAGS, Problem, Stamp, open_descriptor, problem
from dumpwatch.model import Layout
from dumpwatch.stats import arrays, compiled
from dumpwatch.stats.dtypes import byte_size
from dumpwatch.stats.elements import Elements
from dumpwatch.stats.records import DONE, SLOTS, UNKNOWN_HEADER, Batch
from dumpwatch.stats.reduction import SEGMENT, Reduction
from dumpwatch.stats.workspace import Workspace, is_plain, sweep_kernel, workspace
from dumpwatch.tensorfiles import npy, raw, tensors
from dumpwatch.tensorfiles.jobs import Answer, Ask, Change, Job, Measured

_WORTH_A_THREAD = 1 << 23
"""Bytes that take a few times as long to measure as a thread takes to start."""
_TURN = 1 << 26
"""Bytes after which compiled code returns, so that Python can handle a signal. More than any ordinary file."""
_LARGE = 1 << 19
"""Bytes from which a tensor's reading outweighs the Python around it."""
_MAY_GROW = "its size does not show whether its writer has finished"
_UNMEASURED = -1
_UNKNOWN = Layout("unknown", ())
_NO_ASK = Ask()
_OUT_OF_RESOURCES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)

Fault = Literal["unreadable", "other_size"]


def warm_up() -> None:
    """Load the kernels that nearly every dump needs, compiling them if this is the first time."""
    for name in ("measure_files", "scan_file", "report"):
        compiled.kernel("reading", name)
    sweep_kernel("float32")


def measure(job: Job, workers: int = 1) -> Measured:
    """Thread-safe, and never raises on account of a file. The results do not depend on `workers`, to the last bit.

    The calling thread is one of the workers. The others are started for this call alone, and only if it is long.
    """
    work = _Work(job)
    if job.files:
        work.ordinary_files(workers)
        work.other_files(workers)
    return work.result()


class _Crew:
    """Threads that help the caller with one stage. Nothing waits for them at exit, when a read may hang."""

    def __init__(self, task: Callable[[int], None]) -> None:
        self._task: Callable[[int], None] | None = task
        self._started = self._busy = 0
        self._changed = threading.Condition()
        self._errors: list[BaseException] = []

    def start(self, helpers: int) -> None:
        """Have so many threads run the task, each with its number from 1. Too few is no error."""
        with contextlib.suppress(RuntimeError):
            while self._started < helpers:
                self._started += 1
                # threading.Thread would wait for the thread to run: milliseconds, beside a job that takes every core.
                _thread.start_new_thread(self._help, (self._started,))

    def _help(self, number: int) -> None:
        with self._changed:
            if not (task := self._task):
                return
            self._busy += 1
        try:
            task(number)
        except BaseException as error:
            self._errors.append(error)
        with self._changed:
            self._busy -= 1
            self._changed.notify()

    def work(self, cancel: Callable[[], None]) -> None:
        """Run the task as number 0, and wait for the helpers that came in time to take part."""
        assert self._task
        try:
            self._task(0)
        finally:
            cancel()
            self._task = None
        with self._changed:
            self._changed.wait_for(lambda: not self._busy)
        if self._errors:
            raise self._errors[0]


class _Work:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.rows = np.frombuffer(bytearray(job.rows.tobytes()), table.ROW)
        self.address: int = self.rows.ctypes.data
        self.problems: dict[int, Problem] = {}
        self.answers: dict[int, Answer] = {}
        # Until the end, a row's layout is its worker's number times SLOTS plus an index into that worker's layouts.
        self.keys = self.rows["layout"]
        self.keys[:] = _UNMEASURED
        self.known_layouts: dict[int, list[Layout]] = {}
        self.other_layouts: dict[int, Layout] = {}

    def ordinary_files(self, workers: int) -> None:
        files, count = self.job.files, len(self.job.files)
        paths = [path if path.endswith(".npy") else "" for path in files]
        for index in self.job.asks:
            paths[index] = ""
        joined = "\0".join(["", *paths, ""])
        if any(word in joined for word in npy.DEVICE_WORDS):  # a header alone does not tell what such a file holds
            joined = "\0".join(["", *("" if npy.DEVICE_LAYOUT.search(path) else path for path in paths), ""])
        try:
            names = np.frombuffer(os.fsencode(joined), np.uint8)
            run = compiled.kernel("reading", "measure_files").run
        except (UnicodeError, OSError):  # the next stage says what is wrong, file by file
            return
        ends = np.flatnonzero(names == 0)
        if len(ends) != count + 1 or len(names) == count + 1:  # a name holds a zero byte, or there is nothing to do
            return
        finished = np.ascontiguousarray(self.job.finished, np.bool_)
        assert len(finished) == len(self.rows) == count
        cursor = ctypes.c_int64()

        def task(worker: int) -> None:
            with workspace() as space:
                self.known_layouts[worker] = space.layouts
                scan = space.scan()
                batch = Batch(count, ctypes.addressof(cursor), names.ctypes.data + 1, ends.ctypes.data)
                batch.finished, batch.rows, batch.open_flags = finished.ctypes.data, self.address, OPEN_FLAGS
                batch.known, batch.first_layout = ctypes.addressof(space.known), worker * SLOTS
                batch.scan, batch.index = ctypes.addressof(scan), -1
                batch.budget, learnt = _WORTH_A_THREAD if workers > 1 and not worker else _TURN, -1
                while (status := run(ctypes.addressof(batch))) != DONE:
                    if status != UNKNOWN_HEADER:
                        batch.budget = _TURN
                        if not worker:
                            crew.start(min(workers - 1, count - cursor.value))
                    elif batch.index != learnt and _learn(space, files[batch.index]):
                        learnt = batch.index
                    else:
                        batch.index = -1

        crew = _Crew(task)
        crew.work(cancel=lambda: setattr(cursor, "value", count))

    def other_files(self, workers: int) -> None:
        remaining = np.flatnonzero(self.keys == _UNMEASURED).tolist()
        if not remaining:
            return
        large: list[tuple[int, _Tensor]] = []
        with workspace() as space:
            for index in remaining:
                try:
                    tensor = _Tensor(self._locate(index), self.job.asks.get(index, _NO_ASK))
                except (OSError, UnreadableError) as error:
                    self.problems[index] = problem(error)
                    continue
                if workers > 1 and tensor.size >= _LARGE:
                    large.append((index, tensor))
                    continue
                for segment in range(tensor.reduction.segments):
                    tensor.read(segment, space)
                self._record(index, tensor)

        segments = deque((tensor, segment) for _, tensor in large for segment in range(tensor.reduction.segments))

        def task(worker: int) -> None:
            with workspace() as space:
                while True:
                    try:
                        tensor, segment = segments.popleft()
                    except IndexError:
                        return
                    tensor.read(segment, space)

        crew = _Crew(task)
        if sum(tensor.size for _, tensor in large) >= _WORTH_A_THREAD:
            crew.start(min(workers, len(segments)) - 1)
        crew.work(cancel=segments.clear)
        for index, tensor in large:
            self._record(index, tensor)

    def _locate(self, index: int) -> Elements:
        path = self.job.files[index]
        if path.endswith(raw.SUFFIXES) and not self.job.finished[index]:
            raise IncompleteError(_MAY_GROW)
        if not path.endswith(".npy"):
            return tensors.locate(path, int(self.rows["part"][index]))
        found = npy.inspect(path)
        if found.may_grow and not (found.sealed or self.job.finished[index]):
            raise IncompleteError(_MAY_GROW)
        return found.elements

    def _record(self, index: int, tensor: "_Tensor") -> None:
        if tensor.problem:
            self.problems[index] = tensor.problem
            return
        elements = tensor.reduction.elements
        tensor.reduction.write(self.address + index * table.ROW.itemsize)
        self.rows["size"][index] = tensor.size
        if elements.length_unknown:
            self.rows["flags"][index] |= table.LENGTH_UNKNOWN
        key = _UNMEASURED - 1 - index
        self.keys[index], self.other_layouts[key] = key, Layout(elements.declared, elements.shape)
        if index in self.job.asks:
            self.answers[index] = tensor.answer()

    def result(self) -> Measured:
        layouts = table.Interned([_UNKNOWN])
        keys = self.keys.tolist()
        numbers = {key: layouts.id(self._layout(key)) for key in dict.fromkeys(keys)}
        self.keys[:] = [numbers[key] for key in keys]
        return Measured(self.rows, layouts.values, self.problems, self.answers)

    def _layout(self, key: int) -> Layout:
        return self.known_layouts[key // SLOTS][key % SLOTS] if key >= 0 else self.other_layouts.get(key, _UNKNOWN)


def _learn(space: Workspace, path: str) -> bool:
    """Teach the compiled code this file's header, if it is an ordinary one."""
    try:
        found = npy.inspect(path)
        elements = found.elements
        if elements.count > SEGMENT or not is_plain(elements) or not arrays.is_dense(elements):
            return False
        return space.learn(found.header, elements, table.LENGTH_UNKNOWN * elements.length_unknown, found.may_grow)
    except (OSError, UnreadableError):
        return False


def _check(elements: Elements) -> None:
    if not elements.path.endswith(".npy"):  # whose size has just been compared with its header
        arrays.check(elements, os.stat(elements.path).st_size)


class _Tensor:
    """One tensor of the later stages. Its files are opened for each segment, so few are ever open at once."""

    def __init__(self, elements: Elements, ask: Ask) -> None:
        self.size = byte_size(elements.dtype, elements.count)
        self.problem: Problem | None = None
        self._fault: Fault | None = None
        self._versions: dict[str, Stamp] = {}
        _check(elements)
        previous = None
        if ask.previous:
            with self._on_previous():
                previous = tensors.locate(*ask.previous)
                _check(previous)
                if not previous.count or previous.count != elements.count:
                    self._fault = "other_size" if previous.count else "unreadable"
        self.reduction = Reduction(elements, ask.ranges, None if self._fault else previous, ask.tolerances)

    @contextlib.contextmanager
    def _on_previous(self) -> Iterator[None]:
        """An error here is the answer, unless it is this process that is at fault."""
        try:
            yield
        except (OSError, UnreadableError) as error:
            if isinstance(error, OSError) and error.errno in _OUT_OF_RESOURCES:
                raise
            self._fault = "unreadable"

    def read(self, segment: int, space: Workspace) -> None:
        descriptor = previous_descriptor = -1
        try:
            if not self.problem:
                descriptor = self._open(self.reduction.elements.path)
                if self.reduction.previous:
                    with self._on_previous():
                        previous_descriptor = self._open(self.reduction.previous.path)
                self.reduction.run(segment, space, descriptor, previous_descriptor)
        except (OSError, UnreadableError) as error:
            self.problem = problem(error)
        finally:
            for opened in (descriptor, previous_descriptor):
                if opened >= 0:
                    os.close(opened)

    def _open(self, path: str) -> int:
        descriptor, status = open_descriptor(path)
        version = Stamp.of(status)._replace(changed=0)  # MindSpore changes a file's mode when it is whole
        if self._versions.setdefault(path, version) != version:
            os.close(descriptor)
            raise IncompleteError("it changed while being read")
        return descriptor

    def answer(self) -> Answer:
        reduction = self.reduction
        if self._fault or reduction.previous_failed:
            return Answer(reduction.in_range(), self._fault or "unreadable")
        if not reduction.previous:
            return Answer(reduction.in_range())
        means = reduction.abs_means()
        return Answer(reduction.in_range(), Change(*means, reduction.close()) if means else "not_finite")
