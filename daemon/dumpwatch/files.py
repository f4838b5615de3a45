"""Opens and reads other programs' files, which may be anything and may change while they are read."""

import errno
import os
import stat
from collections.abc import Sequence
from typing import BinaryIO, Literal, NamedTuple

from msgspec import Struct

from dumpwatch.errors import IncompleteError, UnreadableError, printable

OPEN_FLAGS = os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY | os.O_CLOEXEC
"""Without O_NONBLOCK, opening a FIFO waits for a writer. It has no effect on reading a regular file."""

_GONE = (errno.ENOENT, errno.ENOTDIR)
_LASTING = (errno.EACCES, errno.EPERM, errno.ELOOP, errno.ENAMETOOLONG, errno.EISDIR, errno.EINVAL)
_NOT_REGULAR = "not a regular file"


class Problem(Struct, frozen=True):
    kind: Literal["incomplete", "unreadable", "gone"]
    """An incomplete file may still be being written. A file that is gone was deleted after it was listed."""
    reason: str
    patience: float | None = None
    """For what shows only once a folder has settled: how many more seconds it may last while all is well."""
    stands_alone: bool = False
    """The folder need not settle, as its other files say nothing of this. With no patience, nor need the file."""


class Stamp(NamedTuple):
    """Differs once a file has been written to, replaced or given another mode, or a folder's entries have changed."""

    inode: int
    size: int
    modified: int
    changed: int
    """Both in nanoseconds since 1970."""

    @classmethod
    def of(cls, status: os.stat_result) -> "Stamp":
        return cls(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def stamp(file: str | bytes | int) -> Stamp:
    """Raises OSError."""
    return Stamp.of(os.stat(file))


def stamp_if_there(file: str | bytes) -> Stamp | None:
    try:
        return stamp(file)
    except OSError:
        return None


def folder_stamp(path: bytes, growing: Sequence[bytes]) -> tuple[int, ...]:
    """Differs once a folder's entries have changed, or one of its files that grow in place. Raises OSError."""
    inode, _, modified, changed = stamp(path)
    stamps = (stamp_if_there(os.path.join(path, name)) or () for name in growing)
    return inode, modified, changed, *(number for each in stamps for number in each)


def listing(folder: str) -> list[str]:
    """The names in a folder that only adds detail, in order. None, if it cannot be listed."""
    try:
        return sorted(os.listdir(folder), key=lambda name: (len(name), name))
    except OSError:
        return []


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


def open_regular(path: str, max_bytes: int | None = None) -> BinaryIO:
    """Open for binary reading. Never waits on a FIFO; raises UnreadableError for anything but a regular file."""
    descriptor, status = open_descriptor(path)
    if max_bytes is not None and status.st_size > max_bytes:
        os.close(descriptor)
        raise UnreadableError(f"it is larger than the limit of {max_bytes >> 20} MiB")
    return open(descriptor, "rb")


def read_bytes(path: str, max_bytes: int) -> bytes:
    """All that a file holds now. Raises UnreadableError or OSError."""
    with open_regular(path, max_bytes) as file:
        return file.read(min(stamp(file.fileno()).size, max_bytes))


def text(content: bytes, errors: Literal["strict", "backslashreplace"] = "strict") -> str:
    """UTF-8, with or without a byte order mark. Names from a file system may hold any bytes, and so are not strict."""
    try:
        return content.decode("utf-8-sig", errors)
    except UnicodeDecodeError as error:
        if error.reason == "unexpected end of data":
            raise IncompleteError("the text is cut off") from None
        raise UnreadableError("the text is not UTF-8; save it as UTF-8") from None


def dangling_link(path: str | bytes) -> Problem | None:
    """What was never there to be read is not gone: it may lie on a disk that is not mounted."""
    try:
        target = printable(os.readlink(os.fsdecode(path)))
    except OSError:
        return None
    reason = f"it is a link to {target}, which is not there; mount or restore that, or remove the link"
    return None if os.path.exists(path) else Problem("unreadable", reason)


def problem(error: OSError | UnreadableError) -> Problem:
    """What an error says about a file. One that may pass, such as a lack of descriptors, is no verdict on it."""
    if isinstance(error, UnreadableError):
        return Problem("incomplete" if isinstance(error, IncompleteError) else "unreadable", str(error))
    if error.errno in _GONE:
        if isinstance(error.filename, str | bytes) and (dangling := dangling_link(error.filename)):
            return dangling
        return Problem("gone", "the file was removed")
    reason = error.strerror or str(error)
    if error.errno == errno.EACCES:
        reason += "; run dumpwatch as the user who writes the run"
    return Problem("unreadable" if error.errno in _LASTING else "incomplete", reason)
