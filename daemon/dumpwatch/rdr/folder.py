"""A snapshot on disk. It is written under a name that starts with a dot, synced, and then renamed."""

import contextlib
import fcntl
import io
import logging
import os
import re
import secrets
import shutil
import socket
import time
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from dumpwatch import __version__
from dumpwatch.errors import DumpwatchError, plain, printable
from dumpwatch.rdr.recorders import Recorder

log = logging.getLogger(__name__)

VERSION = 1
MANIFEST = "manifest.json"
MAX_NAME = 64
"""Characters of a record's name, as in MindSpore."""
ABANDONED_SECONDS = 86_400
_UNFINISHED = ".dumpwatch-unfinished"


class SnapshotError(DumpwatchError):
    """A snapshot cannot be written or read."""


class Failure(Struct, frozen=True):
    run: str
    rank: int
    module: str
    name: str
    error: str


class Manifest(Struct, frozen=True, kw_only=True):
    version: int
    trigger: str
    time: float
    """When the export began, in seconds since the epoch."""
    host: str
    files: tuple[str, ...]
    """The records, relative to the snapshot's folder."""
    bytes: int = 0
    dumpwatch: str = ""
    incidents: tuple[int, ...] = ()
    """Those for which it was written."""
    runs: tuple[str, ...] = ()
    """Those that it has records of."""
    failed: tuple[Failure, ...] = ()
    left_out: dict[str, int] = {}


def write(
    root: Path, recorders: Sequence[Recorder], trigger: str, incidents: tuple[int, ...], left_out: Mapping[str, int]
) -> Path:
    """Leaves a whole snapshot below `root`, or nothing. Raises SnapshotError."""
    began, work = time.time(), _unfinished(root)
    name = f"{datetime.fromtimestamp(began):%Y%m%d-%H%M%S-%f}-{safe(trigger, 20)}-{secrets.token_hex(2)}"
    try:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        sweep(root)
        with _locked(root, fcntl.LOCK_SH):
            writer = _Writer(work)
            for recorder in recorders:
                writer.add(recorder)
            manifest = Manifest(
                version=VERSION,
                trigger=trigger,
                time=began,
                host=host(),
                files=tuple(writer.files),
                bytes=sum(writer.files.values()),
                dumpwatch=__version__,
                incidents=incidents,
                runs=tuple(dict.fromkeys(printable(each.run) for each in recorders if each.run)),
                failed=tuple(writer.failed),
                left_out={what: number for what, number in left_out.items() if number},
            )
            writer.close(manifest)
            work.rename(root / name)
    except OSError as error:
        remedy = "free some space, mend its permissions, or choose another RDR path"
        raise SnapshotError(f"cannot write a snapshot in {printable(str(root))}: {error.strerror}; {remedy}") from error
    finally:
        shutil.rmtree(work, ignore_errors=True)
    with contextlib.suppress(OSError):  # the snapshot is there, whether or not its name can be synced
        _sync(root)
    return root / name


def remove(snapshot: Path) -> None:
    """Delete a snapshot so that no half of it is ever seen. Raises OSError."""
    shutil.rmtree(snapshot.rename(_unfinished(snapshot.parent)), ignore_errors=True)


def sweep(root: Path) -> None:
    """Delete what killed writers left. A writer shares the folder's lock, which other hosts may not see."""
    with contextlib.suppress(OSError), _locked(root, fcntl.LOCK_EX | fcntl.LOCK_NB) as alone:
        for path in root.glob(f"{_UNFINISHED}.*"):
            ours = alone and path.stem == _unfinished(root).stem
            if ours or time.time() - path.lstat().st_mtime > ABANDONED_SECONDS:
                shutil.rmtree(path, ignore_errors=True)


def host() -> str:
    return printable(socket.gethostname())


def safe(text: str, characters: int = MAX_NAME) -> str:
    """Any text as a part of a file name: no separator, no control character, no `..`, and not hidden."""
    text = re.sub(r"[^\w.+=,@()\[\] -]|^\.|\.(?=\.|\Z)", "_", text[:characters])
    return text.encode()[: 2 * characters].decode(errors="ignore") or "_"


def _unfinished(root: Path) -> Path:
    return root / f"{_UNFINISHED}.{safe(host())}.{secrets.token_hex(8)}"


@contextlib.contextmanager
def _locked(folder: Path, how: int) -> Iterator[bool]:
    """Gives whether the lock is held. Some cluster file systems have no locks."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        held = False
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, how)
            held = True
        yield held
    finally:
        os.close(descriptor)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class _Sink(io.FileIO):
    """Remembers a failed write, which is the disk's fault and not the recorder's."""

    error: OSError | None = None

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            self.error = error
            raise


class _Writer:
    def __init__(self, root: Path) -> None:
        self.files: dict[str, int] = {}
        self.failed: list[Failure] = []
        self._root = root
        self._folders = {root}
        self._runs = {"": ""}
        self._taken = {MANIFEST}
        root.mkdir(mode=0o700)

    def add(self, recorder: Recorder) -> None:
        if recorder.run not in self._runs:
            self._runs[recorder.run] = self._unique("", safe(recorder.run, 100), "")
        folder = os.path.join(self._runs[recorder.run], f"rank_{recorder.rank}", "rdr")
        for parent in reversed((self._root / folder / "file").parents[:3]):
            if parent not in self._folders:
                parent.mkdir(mode=0o700, exist_ok=True)
                self._folders.add(parent)
        ending = f".{datetime.fromtimestamp(recorder.time):%Y%m%d%H%M%S}.{safe(recorder.extension.lstrip('.'), 10)}"
        name = self._unique(folder, f"{safe(recorder.module, 32)}.{safe(recorder.name)}", ending)
        if error := self._export(recorder, name):
            (self._root / name).unlink()
            words = (recorder.run, recorder.module, recorder.name, f"{type(error).__name__}: {error}")
            run, module, name, why = (word.encode(errors="backslashreplace").decode() for word in words)
            self.failed.append(Failure(run, recorder.rank, module, name, why))
            log.warning("the record %s.%s is missing from the snapshot: %s", *map(plain, (module, name, why)))
        else:
            self.files[name] = (self._root / name).stat().st_size

    def close(self, manifest: Manifest) -> None:
        with open(self._create(MANIFEST), "wb") as file:
            file.write(msgspec.json.format(msgspec.json.encode(manifest)) + b"\n")
            file.flush()
            os.fsync(file.fileno())
        for folder in self._folders:
            _sync(folder)

    def _unique(self, folder: str, stem: str, ending: str) -> str:
        """Different names may be equal once they are cut and made safe."""
        name, number = os.path.join(folder, stem + ending), 1
        while name.lower() in self._taken:
            number += 1
            name = os.path.join(folder, f"{stem}~{number}{ending}")
        self._taken.add(name.lower())
        return name

    def _create(self, name: str) -> int:
        return os.open(self._root / name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o400)

    def _export(self, recorder: Recorder, name: str) -> Exception | None:
        """Returns the recorder's error, and raises the disk's."""
        descriptor, failure = self._create(name), None
        try:
            sink = _Sink(descriptor, "wb", closefd=False)
            try:
                with io.BufferedWriter(sink) as file:
                    recorder.export(file)
            except Exception as error:
                failure = error
            if sink.error:
                raise sink.error
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
        return failure
