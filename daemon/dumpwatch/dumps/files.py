"""Opens the files of a dump, which may be anything and may change while they are read."""

import errno
import os
import stat
from typing import BinaryIO

from dumpwatch.dumps.jobs import Problem
from dumpwatch.errors import IncompleteError, UnreadableError

OPEN_FLAGS = os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY | os.O_CLOEXEC
"""Without O_NONBLOCK, opening a FIFO waits for a writer. It has no effect on reading a regular file."""

_GONE = (errno.ENOENT, errno.ENOTDIR)
_LASTING = (errno.EACCES, errno.EPERM, errno.ELOOP, errno.ENAMETOOLONG, errno.EISDIR, errno.EINVAL)
_NOT_REGULAR = "not a regular file"


def open_descriptor(path: str) -> tuple[int, os.stat_result]:
    """`open_regular` without a file object. The caller closes the descriptor."""
    try:
        descriptor = os.open(path, OPEN_FLAGS)
    except ValueError as error:
        raise UnreadableError("not a possible file name") from error
    except OSError as error:
        if error.errno == errno.ENXIO:  # a socket
            raise UnreadableError(_NOT_REGULAR) from error
        raise
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise UnreadableError(_NOT_REGULAR)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor, status


def open_regular(path: str) -> BinaryIO:
    """Open for binary reading. Never waits on a FIFO; raises UnreadableError for anything but a regular file."""
    return open(open_descriptor(path)[0], "rb")


def problem(error: OSError | UnreadableError) -> Problem:
    """What an error says about a file. One that may pass, such as a lack of descriptors, is no verdict on it."""
    if isinstance(error, UnreadableError):
        return Problem("incomplete" if isinstance(error, IncompleteError) else "unreadable", str(error))
    if error.errno in _GONE:
        return Problem("gone", "the file was removed")
    reason = error.strerror or str(error)
    if error.errno == errno.EACCES:
        reason += "; run dumpwatch as the user who writes the dump"
    return Problem("unreadable" if error.errno in _LASTING else "incomplete", reason)
