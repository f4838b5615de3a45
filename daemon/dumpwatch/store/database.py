"""The SQLite file and what can go wrong with it. While it cannot be written, the state lives in memory."""

import contextlib
import fcntl
import logging
import os
import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec

from dumpwatch.errors import StateError
from dumpwatch.store.migrations import migrate
from dumpwatch.store.schema import TABLES, VERSION

log = logging.getLogger(__name__)

RESERVE_BYTES = 4 << 20
MEMORY_HISTORY_BYTES = 48 << 20
RETRY_SECONDS = 2.0

Statement = tuple[str, Sequence[Sequence[Any]]]
"""SQL, and the rows of parameters to run it with."""


class StateLostError(StateError):
    """The database was corrupt and has been replaced by an empty one. Whoever used it must start over."""


class Database:
    """One connection, shared by threads under a lock: one writer and short reads."""

    def __init__(self, folder: Path | None = None, *, read_only: bool = False) -> None:
        """Open the state in `folder`, for this process alone. With no folder it vanishes on closing.

        A reader changes nothing, and may share the folder with a daemon. Raises StateError.
        """
        self.problem: str | None = None
        """Why the state is not being saved."""
        self.temporary = folder is None
        self.errors = 0
        self.generation = 0
        self._file = folder and folder.absolute() / "state.sqlite3"
        self._lock = threading.RLock()
        self._retry_at = 0.0
        self._owner = _own(folder) if folder and not read_only else None
        if self._file and read_only:
            self._connection, self._file = _open_as_reader(self._file), None
        else:
            self._open()
        self._last_incident = 0
        with contextlib.suppress(StateLostError):
            self._last_incident = self.query("SELECT coalesce(max(id), 0) FROM incidents")[0][0]

    def close(self) -> None:
        with self._lock:
            self._connection.close()
            if self._owner:
                os.close(self._owner)
                self._owner = None

    @contextlib.contextmanager
    def session(self, generation: int | None = None) -> Iterator[None]:
        """Hold the database, and turn any sign of corruption inside the block into StateLostError."""
        with self._lock:
            if generation not in (None, self.generation):
                raise StateLostError("the state database was replaced")
            try:
                yield
            except (sqlite3.DatabaseError, msgspec.DecodeError) as error:
                if not self._file or not _shows_corruption(error):
                    raise
                self._connection.close()
                self._open(corrupt=error)
                self.generation += 1
                raise StateLostError(f"{self._file} was corrupt") from error

    def query(self, sql: str, *parameters: Any) -> list[Any]:
        with self.session():
            return self._connection.execute(sql, parameters).fetchall()

    def write(self, statements: Sequence[Statement]) -> None:
        """Run all of `statements` or none."""
        with self.session():
            try:
                self._run(statements)
            except sqlite3.OperationalError as error:
                if self.problem:
                    raise
                self._move_to_memory(self._connection, f"cannot be written ({error}); free some space or mend it")
                self._run(statements)

    def maintain(self) -> None:
        """Call now and then. After a failure, it bounds the memory in use and tries the disk again."""
        if self.problem and time.monotonic() >= self._retry_at:
            with self.session():
                self._retry_at = time.monotonic() + RETRY_SECONDS
                with self._connection:
                    self._connection.execute(f"DELETE FROM history WHERE rowid < ({_RECENT_HISTORY})")
                with contextlib.suppress(sqlite3.Error, OSError, StateError):
                    self._move_to_disk()

    def next_incident_id(self) -> int:
        with self._lock:
            self._last_incident += 1
            return self._last_incident

    def claimed(self, key: str) -> bool:
        return bool(self.query("SELECT 1 FROM claims WHERE key = ?", key))

    def claim(self, key: str) -> bool:
        """True the first time for each key, across restarts too."""
        with self.session():
            if self.claimed(key):
                return False
            self.write([("INSERT INTO claims VALUES (?)", [(key,)])])
            return True

    def _run(self, statements: Sequence[Statement]) -> None:
        with self._connection:
            for sql, rows in statements:
                self._connection.executemany(sql, rows)

    def _open(self, corrupt: Exception | None = None) -> None:
        self.problem = None
        if not self._file:
            self._connection = _connect("")
            self._connection.executescript("PRAGMA page_size = 32768; PRAGMA journal_mode = MEMORY;")
            _create(self._connection)
            return None
        try:
            if corrupt:
                self._set_aside(self._file, corrupt)
            self._connection = _open_file(self._file)
        except StateError as error:
            self._move_to_memory(None, str(error))
        except (sqlite3.DatabaseError, OSError) as error:
            if _shows_corruption(error) and not corrupt:
                return self._open(corrupt=error)
            self._move_to_memory(_open_to_read(self._file), f"cannot be written ({error}); free some space or mend it")
        return None

    def _set_aside(self, file: Path, error: Exception) -> None:
        self.errors += 1
        aside = f"{file}.corrupt-{time.time_ns()}"
        for suffix in ("", "-wal", "-shm"):
            with contextlib.suppress(FileNotFoundError):
                os.rename(f"{file}{suffix}", aside + suffix)
        log.error("%s is corrupt (%s); it is kept as %s, and every run is checked again", file, error, aside)

    def _move_to_memory(self, disk: sqlite3.Connection | None, why: str) -> None:
        self.errors += 1
        self.problem = f"{self._file or 'the temporary folder'} {why}. Checking goes on, with the state in memory"
        log.error("%s", self.problem)
        if self._file:
            # SQLite needs a little room even to reopen or to delete.
            with contextlib.suppress(OSError):
                self._file.with_name("reserve").unlink()
        self._connection = _create(_connect(":memory:"))
        if disk:
            with contextlib.closing(disk), self._connection:
                for table in TABLES:
                    recent = f"WHERE rowid >= ({_RECENT_HISTORY})" if table == "history" else ""
                    _copy(disk, self._connection, table, recent)

    def _move_to_disk(self) -> None:
        if not self._file:
            return
        with contextlib.ExitStack() as failure:
            disk = failure.enter_context(contextlib.closing(_open_file(self._file)))
            with disk:
                steps = self._connection.execute("SELECT DISTINCT run, step FROM history")
                disk.executemany("DELETE FROM history WHERE run = ? AND step = ?", steps)
                for table in TABLES:
                    if table != "history":
                        disk.execute(f"DELETE FROM {table}")
                    _copy(self._connection, disk, table)
                disk.execute("DELETE FROM history WHERE (run, step) NOT IN (SELECT run, id FROM steps)")
            failure.pop_all()
        self._connection.close()
        self._connection, self.problem = disk, None
        log.info("%s is being written again", self._file)


_RECENT_HISTORY = f"""SELECT coalesce(min(rowid), 0) FROM (
    SELECT rowid, sum(length(rows)) OVER (ORDER BY rowid DESC) AS total FROM history
) WHERE total <= {MEMORY_HISTORY_BYTES}"""


def _own(folder: Path) -> int:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    except OSError as error:
        raise StateError(f"cannot keep state in {folder}: {error.strerror}; choose another --state-dir") from error
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError as error:
        os.close(descriptor)
        raise StateError(f"another dumpwatch already uses {folder}; stop it, or choose another --state-dir") from error
    except OSError as error:
        os.close(descriptor)
        why = f"its file system cannot lock it ({error.strerror})"
        raise StateError(f"cannot keep state in {folder}: {why}; choose a --state-dir on a local disk") from error
    return descriptor


def _connect(target: str) -> sqlite3.Connection:
    return sqlite3.connect(target, check_same_thread=False, uri=True, timeout=1)


def _create(connection: sqlite3.Connection) -> sqlite3.Connection:
    tables = "".join(f"CREATE TABLE {name} {columns};" for name, columns in TABLES.items())
    connection.executescript(f"BEGIN; {tables} PRAGMA user_version = {VERSION}; COMMIT;")
    return connection


def _open_file(file: Path) -> sqlite3.Connection:
    if not file.exists():
        file.touch(mode=0o600)  # SQLite gives its side files the same mode
    with contextlib.ExitStack() as failure:
        connection = failure.enter_context(contextlib.closing(_connect(file.as_uri())))
        (version,) = connection.execute("PRAGMA user_version").fetchone()
        if version > VERSION:
            raise StateError(
                f"has format {version}, from a newer dumpwatch, and is left alone; upgrade or use another --state-dir"
            )
        connection.executescript(
            """PRAGMA page_size = 16384; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;
            PRAGMA wal_autocheckpoint = 512; PRAGMA journal_size_limit = 16777216;"""
        )
        if version == 0:
            _create(connection)
        migrate(connection, version)
        reserve = file.with_name("reserve")
        reserve.touch(mode=0o600)
        if reserve.stat().st_size < RESERVE_BYTES:
            reserve.write_bytes(bytes(RESERVE_BYTES))
        failure.pop_all()
    return connection


def _open_as_reader(file: Path) -> sqlite3.Connection:
    if not file.is_file():
        raise StateError(f"{file.parent} holds no state; give the folder that `dumpwatch run` names when it is ready")
    if not (connection := _open_to_read(file)):
        raise StateError(f"cannot read {file}; it may be another user's, or damaged, or from a newer dumpwatch")
    return connection


def _open_to_read(file: Path) -> sqlite3.Connection | None:
    """The stored state, if there is any. It is left as it is, so an older format is migrated in a temporary copy.

    Without write access SQLite may be able to read only the main file.
    """
    for options in ("mode=ro", "immutable=1"):
        with contextlib.suppress(sqlite3.Error), contextlib.ExitStack() as failure:
            connection = failure.enter_context(contextlib.closing(_connect(f"{file.as_uri()}?{options}")))
            (version,) = connection.execute("PRAGMA user_version").fetchone()
            if version == VERSION:
                failure.pop_all()
                return connection
            if 0 < version < VERSION:
                copy = _connect("")
                connection.backup(copy)
                migrate(copy, version)
                return copy
    return None


def _copy(source: sqlite3.Connection, target: sqlite3.Connection, table: str, where: str = "") -> None:
    rows = source.execute(f"SELECT * FROM {table} {where}")
    target.executemany(f"INSERT INTO {table} VALUES ({', '.join('?' * len(rows.description))})", rows)


def _shows_corruption(error: Exception) -> bool:
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    return isinstance(error, msgspec.DecodeError) or code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
