"""The statistics of one tensor in any layout, with its counts in ranges and its change from a previous value."""

import ctypes
import math
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dumpwatch.errors import IncompleteError, UnreadableError
from dumpwatch.stats import arrays, compiled
from dumpwatch.stats.dtypes import COMPILED, STORAGE, decode
from dumpwatch.stats.elements import Elements
from dumpwatch.stats.records import BLOCK, CUT, FAILED, HUGE, Question, Report, Scan, Summary
from dumpwatch.stats.workspace import PIECE_ELEMENTS, Workspace, is_plain, sweep_kernel

SEGMENT = 64 * BLOCK
"""Elements that one thread takes at a time. They are the same whatever the number of threads, and so is the result."""

Pairs = Sequence[tuple[float, float]]
Pieces = Iterator[NDArray[Any]]


class Reduction:
    """Run each of `segments` once, on any threads and in any order; then ask for the results.

    `previous` must have as many elements. `tolerances` are pairs of rtol and atol.
    """

    def __init__(self, elements: Elements, ranges: Pairs, previous: Elements | None, tolerances: Pairs) -> None:
        self.elements, self.previous = elements, previous
        self.previous_failed = False
        self._dtype = _kernel_type(elements)
        self._sweep, self._report = sweep_kernel(self._dtype), compiled.kernel("reading", "report")
        self._direct = _is_direct(elements)
        self.segments = max(1, -(-elements.count // SEGMENT)) if self._direct else 1
        self._summaries = (Summary * self.segments)()
        self._ranges, self._tolerances = len(ranges), len(tolerances)

        questions = []
        for low, high in ranges:
            kernel = compiled.kernel("questions", "count_in_range", self._dtype)
            questions.append(Question(kernel.address, low=low, high=high))
        if previous:
            kernel = compiled.kernel("questions", "compare", self._dtype, _kernel_type(previous))
            questions += [Question(kernel.address, rtol=rtol, atol=atol) for rtol, atol in tolerances or [(0, 0)]]
        self._questions = [(Question * len(questions))(*questions) for _ in range(self.segments)]

    def run(self, segment: int, space: Workspace, descriptor: int, previous_descriptor: int) -> None:
        """Raises IncompleteError or OSError if the tensor cannot be read; for the previous one, sets a flag."""
        elements, previous = self.elements, self.previous
        scan = space.scan()
        scan.sweep, scan.width = self._sweep.address, STORAGE[self._dtype].itemsize
        scan.summary = ctypes.addressof(self._summaries[segment])
        scan.questions, scan.question_count = ctypes.addressof(self._questions[segment]), self._ranges
        together = previous is not None and self._direct == _is_direct(previous) and _same_order(elements, previous)
        if previous and together:
            self._pair(scan, previous)

        if self._direct:
            scan.descriptor, scan.offset = descriptor, elements.offset
            scan.start, scan.stop = segment * SEGMENT, min(elements.count, (segment + 1) * SEGMENT)
            if previous and together:
                scan.previous_descriptor, scan.previous_offset = previous_descriptor, previous.offset
            _run(scan)
            if together and scan.previous_descriptor < 0:
                self.previous_failed = True
        else:
            others = arrays.in_stored_order(previous_descriptor, previous) if previous and together else None
            self._feed(scan, space, arrays.in_stored_order(descriptor, elements), others)

        if previous and not together and segment == 0:
            # The two are stored differently, so pairing their elements takes a pass of its own.
            scan = space.scan()
            scan.sweep, scan.width = self._sweep.address, STORAGE[self._dtype].itemsize
            scan.questions = ctypes.addressof(self._questions[0][self._ranges])
            self._pair(scan, previous)
            scan.question_count -= self._ranges
            others = arrays.in_logical_order(previous_descriptor, previous)
            self._feed(scan, space, arrays.in_logical_order(descriptor, elements), others)

    def _pair(self, scan: Scan, previous: Elements) -> None:
        scan.question_count, scan.previous_width = len(self._questions[0]), STORAGE[_kernel_type(previous)].itemsize

    def _feed(self, scan: Scan, space: Workspace, pieces: Pieces, others: Pieces | None) -> None:
        """Run the kernels on pieces that NumPy has put together. The two streams may be cut at different places."""
        other: NDArray[Any] = np.empty(0)
        for piece in pieces:
            while len(piece):
                count = min(len(piece), PIECE_ELEMENTS)
                if others and self.previous and not self.previous_failed:
                    try:
                        other = other if len(other) else next(others)
                    except (OSError, UnreadableError):
                        self.previous_failed = True
                        continue
                    count = min(count, len(other))
                    _fill(space.previous_buffer, other[:count], self.previous.dtype)
                    other = other[count:]
                _fill(space.buffer, piece[:count], self.elements.dtype)
                piece, scan.stop = piece[count:], count
                _run(scan)

    def write(self, row_address: int) -> None:
        """Put the statistics and their flags in a row of the table. Call it once."""
        request = Report(ctypes.addressof(self._summaries), self.segments, row_address)
        self._report.run(ctypes.addressof(request))

    def in_range(self) -> tuple[int, ...]:
        return tuple(self._total(number, "found") for number in range(self._ranges))

    def close(self) -> tuple[bool, ...]:
        numbers = range(self._ranges, self._ranges + self._tolerances)
        return tuple(self._total(number, "found") == self.elements.count for number in numbers)

    def abs_means(self) -> tuple[float, float] | None:
        """Of the differences and of the previous value; None if that is not finite."""
        if not math.isfinite(self._total(self._ranges, "huge_magnitudes")):
            return None
        count = self.elements.count
        differences, magnitudes = (
            self._total(self._ranges, name) / count + self._total(self._ranges, f"huge_{name}") / count * HUGE
            for name in ("differences", "magnitudes")
        )
        return differences, magnitudes

    def _total(self, number: int, field: str) -> Any:
        return sum(getattr(questions[number], field) for questions in self._questions)


def _is_direct(elements: Elements) -> bool:
    """Whether the kernels can read the file themselves."""
    return is_plain(elements) and arrays.is_dense(elements)


def _same_order(a: Elements, b: Elements) -> bool:
    return (a.shape, a.axes) == (b.shape, b.axes) or (arrays.is_row_major(a) and arrays.is_row_major(b))


def _kernel_type(elements: Elements) -> str:
    return elements.dtype if elements.dtype in COMPILED else "int8" if elements.dtype == "int4" else "float32"


def _fill(buffer: NDArray[np.uint8], stored: NDArray[Any], dtype: str) -> None:
    values = stored if dtype in COMPILED else decode(stored, dtype)
    buffer[: values.nbytes] = values.view(np.uint8)


def _run(scan: Scan) -> None:
    status = compiled.kernel("reading", "scan_file").run(ctypes.addressof(scan))
    if status == CUT:
        raise IncompleteError(arrays.CUT_WHILE_READ)
    if status == FAILED:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
