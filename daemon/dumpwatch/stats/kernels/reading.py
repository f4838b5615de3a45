"""The loops over files, reads and blocks. They call the C library, so Python has no part in them and threads scale."""

import ctypes
import os
from typing import Any

import numpy as np
from numba import types

from dumpwatch.stats.kernels.machine import address_of, array, call, inner, kernel, record, take_number
from dumpwatch.stats.kernels.summaries import finite_count, merge, write_row
from dumpwatch.stats.records import (
    BLOCK,
    CUT,
    DONE,
    FAILED,
    MAX_HEADER_BYTES,
    MAX_PROBES,
    PAGE,
    PAUSED,
    READ_BYTES,
    SLOTS,
    UNKNOWN_HEADER,
    WIDE_LANES,
    Batch,
    Known,
    Question,
    Report,
    Scan,
    Summary,
)
from dumpwatch.table import ROW

_int, _long = types.intc, types.int64
_open = types.ExternalFunction("open", _int(_long, _int))
_close = types.ExternalFunction("close", _int(_int))
_lseek = types.ExternalFunction("lseek", _long(_int, _long, _int))
_pread = types.ExternalFunction("pread", _long(_int, _long, _long, _long))
_fadvise = types.ExternalFunction("posix_fadvise", _int(_int, _long, _long, _int))
_memcmp = types.ExternalFunction("memcmp", _int(_long, _long, _long))
_memset = types.ExternalFunction("memset", _long(_long, _int, _long))

_SUMMARY, _QUESTION, _SCAN, _KNOWN = map(np.dtype, (Summary, Question, Scan, Known))
_SUMMARY_BYTES, _QUESTION_BYTES, _KNOWN_BYTES = map(ctypes.sizeof, (Summary, Question, Known))
_ROW_BYTES, _HEADER_AT = ROW.itemsize, Known.header.offset
_SEQUENTIAL = getattr(os, "POSIX_FADV_SEQUENTIAL", 0)
_OPENING_COST = 1 << 15
"""Opening a file takes about as long as reading this many bytes."""


@inner
def _digest(scan: Any, data: int, previous: int, count: int) -> None:
    """Take in `count` elements that are in memory, block by block while each is in the processor's cache."""
    summary, block = record(scan.summary, _SUMMARY), record(scan.block, _SUMMARY)
    _memset(data + count * scan.width, 0, -count % WIDE_LANES * scan.width)
    _memset(previous + count * scan.previous_width, 0, -count % WIDE_LANES * scan.previous_width)
    for start in range(0, count, BLOCK):
        block.data, block.count = data + start * scan.width, min(BLOCK, count - start)
        for number in range(scan.question_count):
            question = record(scan.questions + number * _QUESTION_BYTES, _QUESTION)
            question.data, question.count = block.data, block.count
            question.previous = previous + start * scan.previous_width
            call(question.kernel, question)
        block.nan = summary.count - finite_count(summary)
        call(scan.sweep, block)  # last, because it alters the elements
        merge(summary, block)


@inner
def _read(descriptor: int, target: int, size: int, offset: int) -> int:
    while size > 0:
        got = _pread(descriptor, target, size, offset)
        if got <= 0:
            return FAILED if got else CUT
        target, size, offset = target + got, size - got, offset + got
    return DONE


@inner
def _scan(scan: Any) -> int:
    step = max(BLOCK, READ_BYTES // max(scan.width, scan.previous_width))
    if _SEQUENTIAL and scan.stop - scan.start > step:
        _fadvise(scan.descriptor, 0, 0, _SEQUENTIAL)  # reads further ahead, so the disk works while we sum
    for start in range(scan.start, scan.stop, step):
        count = min(step, scan.stop - start)
        # Bytes keep their place within a page: some processors copy five times slower otherwise.
        data, previous = scan.buffer + scan.offset % PAGE, scan.previous_buffer + scan.previous_offset % PAGE
        status = _read(scan.descriptor, data, count * scan.width, scan.offset + start * scan.width)
        if status:
            return status
        width, descriptor = scan.previous_width, scan.previous_descriptor
        if descriptor >= 0 and _read(descriptor, previous, count * width, scan.previous_offset + start * width):
            scan.previous_descriptor = -1
        _digest(scan, data, previous, count)
    return DONE


@inner
def _look_up(batch: Any, buffer: int, file_size: int) -> int:
    """The address of the table's entry for the header in the buffer, or 0."""
    for probe in range(MAX_PROBES):
        known = record(batch.known + (file_size + probe) % SLOTS * _KNOWN_BYTES, _KNOWN)
        if not known.file_size:
            break
        if known.file_size == file_size and not _memcmp(address_of(known) + _HEADER_AT, buffer, known.offset):
            return address_of(known)  # type: ignore[no-any-return]
    return 0


@inner
def _measure_file(batch: Any, scan: Any) -> int:
    file_size = _lseek(scan.descriptor, 0, os.SEEK_END)
    at_once = file_size <= READ_BYTES
    if file_size <= 0 or _read(scan.descriptor, scan.buffer, file_size if at_once else MAX_HEADER_BYTES, 0):
        return FAILED
    address = _look_up(batch, scan.buffer, file_size)
    if not address:
        return UNKNOWN_HEADER
    known = record(address, _KNOWN)
    if known.may_grow and not array(batch.finished, np.uint8)[batch.index]:
        return FAILED

    if file_size > batch.budget:
        return PAUSED
    batch.budget -= file_size
    scan.offset, scan.width, scan.sweep, scan.start, scan.stop = known.offset, known.width, known.sweep, 0, known.count
    _memset(scan.summary, 0, _SUMMARY_BYTES)
    if at_once:
        _digest(scan, scan.buffer + known.offset, scan.previous_buffer, known.count)
    elif _scan(scan):
        return FAILED
    row = record(batch.rows + batch.index * _ROW_BYTES, ROW)
    write_row(record(scan.summary, _SUMMARY), row)
    row["size"], row["layout"] = known.count * known.width, batch.first_layout + known.layout
    row["flags"] |= known.flags
    return DONE


def measure_files() -> Any:
    @kernel(Batch)
    def measure_files(batch: Any) -> int:
        """Fill the rows of ordinary files. A row is left alone if anything is odd, for Python to find out what."""
        scan = record(batch.scan, _SCAN)
        while batch.budget > 0:
            if batch.index < 0:
                batch.index = take_number(batch.cursor)
            if batch.index >= batch.count:
                return DONE
            path = batch.names + array(batch.paths, np.int64)[batch.index]
            scan.descriptor = _open(path, batch.open_flags) if array(path, np.uint8)[0] else -1
            if scan.descriptor >= 0:
                status = _measure_file(batch, scan)
                _close(scan.descriptor)
                batch.budget -= _OPENING_COST
                if status in (PAUSED, UNKNOWN_HEADER):
                    return status
            batch.index = -1
        return PAUSED

    return measure_files


def scan_file() -> Any:
    @kernel(Scan)
    def scan_file(scan: Any) -> int:
        """With no descriptor, the elements are already at the start of the buffers."""
        if scan.descriptor >= 0:
            return _scan(scan)
        _digest(scan, scan.buffer, scan.previous_buffer, scan.stop)
        return DONE

    return scan_file


def report() -> Any:
    @kernel(Report)
    def report(request: Any) -> int:
        summary = record(request.summaries, _SUMMARY)
        for number in range(1, request.count):
            merge(summary, record(request.summaries + number * _SUMMARY_BYTES, _SUMMARY))
        write_row(summary, record(request.row, ROW))
        return DONE

    return report
