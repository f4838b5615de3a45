"""PyTorch's `.pt` file of one tensor: an uncompressed zip of a pickle and the storage's raw bytes."""

import io
import math
import os
import struct
import zipfile
from collections.abc import Sequence
from typing import BinaryIO, NamedTuple

from dumpwatch.errors import IncompleteError, UnreadableError
from dumpwatch.files import open_regular
from dumpwatch.stats.dtypes import byte_size
from dumpwatch.stats.elements import Elements, row_major, strided
from dumpwatch.tensorfiles import pt_pickle

MAX_PICKLE_BYTES = 1 << 16
MAX_DIRECTORY_BYTES = 1 << 17
MAX_DIMENSIONS = 64
MAX_REPEATED = 1 << 31
"""How many more elements than its storage a tensor may have, by strides that overlap."""

_MAGIC = b"PK\x03\x04"
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_ENTRY = struct.Struct("<4s4xHH12xIHHH8xI")
_END = struct.Struct("<4s6xHIIH")
_TAIL_BYTES = 2048
_WIDE = 0xFFFF_FFFF
"""In place of a size or an offset of 4 GiB or more."""
_PARTS_OF = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}


class _Member(NamedTuple):
    """As much of `zipfile.ZipInfo` as is needed."""

    filename: str
    compress_type: int
    file_size: int
    header_offset: int


class _SmallReads(io.RawIOBase):
    """A file for `zipfile`, which would otherwise read as large a directory as the archive claims."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._file.seek(offset, whence)

    def read(self, size: int = -1) -> bytes:
        if size > MAX_DIRECTORY_BYTES:
            raise UnreadableError("the archive has too many members for a single tensor")
        return self._file.read(size)  # without a size, it only ever reads the last 64 KiB


def locate(path: str) -> Elements:
    """A complex tensor gains a last dimension of real and imaginary parts.

    Raises IncompleteError, UnreadableError or OSError.
    """
    with open_regular(path) as file:
        archive = _Archive(file)
        tensor = pt_pickle.describe(archive.read("data.pkl"))
        start, size = archive.extent(f"data/{tensor.key}")
        big_endian = "byteorder" in archive.members and archive.read("byteorder") == b"big"

    dtype, offset, shape, strides = tensor.dtype, tensor.offset, tensor.shape, tensor.strides
    if len(shape) > MAX_DIMENSIONS:
        raise UnreadableError(f"it has {len(shape)} dimensions; the limit is {MAX_DIMENSIONS}")
    if dtype in _PARTS_OF:
        dtype, offset, shape, strides = _PARTS_OF[dtype], 2 * offset, (*shape, 2), (*(2 * n for n in strides), 1)
    count, stored = math.prod(shape), size // byte_size(dtype, 1)
    if count and offset + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True)) >= stored:
        raise UnreadableError(f"its shape and strides reach past the {size:,} bytes of its storage")
    if math.prod(filter(None, shape)) > stored + MAX_REPEATED:
        raise UnreadableError(f"its shape repeats its storage by more than {MAX_REPEATED:,} elements")
    contiguous = all(n == 1 or a == b for n, a, b in zip(shape, strides, row_major(shape), strict=True))
    return Elements(
        path=path,
        offset=start + byte_size(dtype, offset if count else 0),
        dtype=dtype,
        declared=tensor.dtype,
        shape=shape,
        axes=None if contiguous or not count else strided(shape, strides),
        big_endian=big_endian,
    )


def _usual_members(descriptor: int, size: int) -> list[_Member]:
    """The directory of an archive as `torch.save` writes it below 4 GiB, and nothing for any other.

    `zipfile` takes longer to list an archive than the kernels take to measure a usual tensor.
    """
    start = max(size - _TAIL_BYTES, 0)
    tail, members = os.pread(descriptor, _TAIL_BYTES, start), []
    try:
        magic, count, length, offset, comment = _END.unpack(tail[-_END.size :])
        if magic != b"PK\x05\x06" or comment or offset < start:
            return []
        at = offset - start
        for _ in range(count):
            magic, _, method, file_size, name, extra, comment, header = _ENTRY.unpack_from(tail, at)
            if magic != b"PK\x01\x02" or _WIDE in (file_size, header):
                return []
            at += _ENTRY.size
            members.append(_Member(tail[at : at + name].decode(), method, file_size, header))
            at += name + extra + comment
    except (struct.error, UnicodeError):
        return []
    return members if start + at == offset + length else []


class _Archive:
    def __init__(self, file: BinaryIO) -> None:
        self._descriptor = descriptor = file.fileno()
        self._size = os.fstat(descriptor).st_size
        magic = os.pread(descriptor, len(_MAGIC), 0)
        if not _MAGIC.startswith(magic):
            raise UnreadableError("not a zip archive, as torch.save has written since PyTorch 1.6")
        listed: Sequence[_Member | zipfile.ZipInfo]
        try:
            listed = _usual_members(descriptor, self._size) or zipfile.ZipFile(_SmallReads(file)).infolist()
        except (zipfile.BadZipFile, NotImplementedError, ValueError, OverflowError, OSError, struct.error) as error:
            raise IncompleteError("cut short or damaged: the archive has no directory at its end") from error
        # Members lie in one folder, which is named after the file as it was first saved.
        self.members = {member.filename.partition("/")[2]: member for member in listed}

    def extent(self, name: str) -> tuple[int, int]:
        """Where a member's bytes begin, and how many they are."""
        member = self.members.get(name)
        if not member:
            raise UnreadableError(f"the archive has no {name[:100]!r}, so torch.save did not write it")
        if member.compress_type != zipfile.ZIP_STORED:
            raise UnreadableError("the archive is compressed; torch.save writes it uncompressed")
        start = member.header_offset
        header = os.pread(self._descriptor, _LOCAL_HEADER.size, start) if 0 <= start < self._size else b""
        if len(header) < _LOCAL_HEADER.size or not header.startswith(_MAGIC):
            raise UnreadableError("the archive's directory is damaged")
        _, name_length, extra_length = _LOCAL_HEADER.unpack(header)
        start += len(header) + name_length + extra_length
        if start + member.file_size > self._size:
            raise UnreadableError(
                f"the archive claims {member.file_size:,} bytes for {name[:100]!r}, more than it holds"
            )
        return start, member.file_size

    def read(self, name: str) -> bytes:
        start, size = self.extent(name)
        if size > MAX_PICKLE_BYTES:
            raise UnreadableError(f"its {name} is over {MAX_PICKLE_BYTES >> 10} KiB, too large for a single tensor")
        return os.pread(self._descriptor, size, start)
