"""Every step's loss, gradient norm, rate and loss scale. They outlive the history, which is thinned."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dumpwatch.table import CURVES, POINT, Points

STORED = np.dtype([("ordinal", "<i8"), ("execution", "<i4"), ("point", POINT)])
"""A step that is judged again is added again, and the last with its ordinal counts."""
_OPAQUE = np.dtype((np.void, STORED.itemsize))

CHUNK = 64
"""A rank's last chunk is written again until it has this many points."""
MAX_POINTS = 4_000_000
"""Of all ranks together. Past it, the oldest keep only their extremes."""
WINDOW = 64
BATCH = 1 << 16


class Curves:
    """The `curves` table of one run. Both functions take SQL whose first parameter is the run."""

    def __init__(self, query: Callable[..., list[Any]], queue: Callable[..., None]) -> None:
        self._query, self._queue = query, queue
        self._total: int | None = None
        self._next = query("SELECT coalesce(max(id), 0) + 1 FROM curves WHERE run = ?")[0][0]
        self._open: dict[int, tuple[int, bytearray]] = {}
        """By rank: the id and content of its last chunk."""
        self._grown: set[int] = set()

    def of(self, rank: int) -> dict[int, Points]:
        """By execution, in the order of the steps."""
        chunks = self._query("SELECT points FROM curves WHERE run = ? AND rank = ? ORDER BY id", rank)
        stored = np.frombuffer(b"".join(chunk for (chunk,) in chunks), STORED)
        if (np.diff(stored["ordinal"]) <= 0).any():
            stored = _pick(stored[::-1], np.unique(stored["ordinal"][::-1], return_index=True)[1])
        executions = stored["execution"]
        return {each: _pick(stored, executions == each)["point"] for each in np.unique(executions).tolist()}

    def add(self, rank: int, execution: int, ordinal: int, points: Points) -> None:
        """`ordinal` is that of the step that brought them. Those that were skimmed get the ordinals before it."""
        stored = np.empty(len(points), STORED)
        stored["ordinal"], stored["execution"] = range(ordinal + 1 - len(points), ordinal + 1), execution
        stored["point"] = points
        if rank not in self._open:
            self._open[rank], self._next = (self._next, bytearray()), self._next + 1
        self._open[rank][1].extend(stored.tobytes())
        self._grown.add(rank)
        if self._total is not None:
            self._total += len(points)

    def flush(self) -> None:
        """Queue what was added."""
        if not self._grown:
            return
        self._keep_within_limit()
        for rank in self._grown:
            number, content = self._open[rank]
            self._put(number, rank, 0, bytes(content))
            if len(content) >= CHUNK * STORED.itemsize:
                del self._open[rank]
        self._grown.clear()

    def _put(self, number: int, rank: int, level: int, content: bytes) -> None:
        sql = "INSERT OR REPLACE INTO curves VALUES (?, ?, ?, ?, ?, ?)"
        self._queue(sql, number, rank, level, len(content) // STORED.itemsize, content)

    def _keep_within_limit(self) -> None:
        """Thin the oldest of the points that have been thinned least, on the rank that has the most of them."""
        if self._total is None:
            self._total = self._query("SELECT coalesce(sum(size), 0) FROM curves WHERE run = ?")[0][0]
        if self._total <= MAX_POINTS:
            return
        fullest = "SELECT rank, level FROM curves WHERE run = ? GROUP BY rank, level ORDER BY sum(size) DESC LIMIT 1"
        for rank, level in self._query(fullest):
            sizes = self._query(
                "SELECT id, size FROM curves WHERE run = ? AND rank = ? AND level = ? ORDER BY id", rank, level
            )
            totals = np.cumsum([size for _, size in sizes])
            last = sizes[min(int(totals.searchsorted(min(BATCH, totals[-1] // 2))), max(len(sizes) - 2, 0))][0]
            if last == self._open.get(rank, (None,))[0]:
                return
            where = "FROM curves WHERE run = ? AND rank = ? AND level = ? AND id <= ?"
            chunks = self._query(f"SELECT points {where} ORDER BY id", rank, level, last)
            stored = np.frombuffer(b"".join(chunk for (chunk,) in chunks), STORED)
            kept = _pick(stored, extremes(stored["point"], WINDOW))
            self._queue(f"DELETE {where}", rank, level, last)
            self._put(last, rank, level + 1, kept.tobytes())
            self._total -= len(stored) - len(kept)


def extremes(points: Points, window: int) -> Any:
    """The places of each curve's lowest and highest point, and of its first that is not finite, in every `window`."""
    spoilt = {name: (points["nan"] >> bit & 1 > 0) | np.isinf(points[name]) for bit, name in enumerate(CURVES)}
    return extremes_of([(points[name], spoilt[name]) for name in CURVES], window)


def extremes_of(curves: Sequence[tuple[Any, Any]], window: int) -> Any:
    """The same for any curves, each as its values and where it is not finite. The first and last point stay too."""
    length = len(curves[0][0])
    starts, padding = np.arange(0, length, window), (0, -length % window)
    places = [starts, np.arange(length)[-1:]]
    for curve, spoilt in curves:
        values = np.pad(curve, padding, constant_values=np.nan).reshape(-1, window)
        absent = ~np.isfinite(values)  # an infinity must not hide the spike before it
        found = (np.where(absent, np.inf, values).argmin(1), np.where(absent, -np.inf, values).argmax(1))
        places += [starts + each for each in (*found, np.pad(spoilt, padding).reshape(-1, window).argmax(1))]
    return np.unique(np.concatenate(places))


def _pick(stored: Any, which: Any) -> Any:
    return stored.view(_OPAQUE)[which].view(STORED)
