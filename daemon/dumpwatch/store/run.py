"""One run's part of the database."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
from msgspec import msgpack
from msgspec.structs import replace

from dumpwatch import table
from dumpwatch.model import Hit, Incident, Layout, Tensor
from dumpwatch.roles import Declaration
from dumpwatch.store import first_hits
from dumpwatch.store.curves import Curves
from dumpwatch.store.database import Database, Statement
from dumpwatch.store.first_hits import Dated
from dumpwatch.store.schema import BUCKET, Cursor, Progress, RankTotals, StepHeader
from dumpwatch.table import ROW, SCALAR, Catalog, Rows, Scalars

T = TypeVar("T")

KEPT_HITS = 5_000
"""Of each watchpoint's hits, this many of the first and this many of the latest are kept."""

WHEN = np.dtype([("step", "<i8"), ("rank", "<i8"), ("execution", "<i8"), ("iteration", "<i8")])


class RunStore:
    """Any thread may read. The engine's thread queues changes, which `commit` then stores together."""

    def __init__(self, database: Database, name: str, path: str) -> None:
        self._database = database
        self._generation = database.generation
        self._queued: list[Statement] = []
        self.commits = 0
        self.name = name
        key = (name, os.fsencode(path))
        find = "SELECT id FROM runs WHERE name = ? AND path = ?"
        if not database.query(find, *key):
            database.write([("INSERT INTO runs VALUES (NULL, ?, ?, ?)", [(*key, msgpack.encode(Progress()))])])
        self._id: int = database.query(find, *key)[0][0]
        self.catalog = self._load_catalog()
        self._stored_layouts = self._query("SELECT count(*) FROM layouts WHERE run = ?")[0][0]
        self._stored_tensors, self._stored_declarations = len(self.catalog.tensors), len(self.catalog.declared)
        self.progress = self._load(Progress, "SELECT progress FROM runs WHERE id = ?")[0]
        self.curves = Curves(self._query, self._queue)
        self.earliest = dict(self._load_pairs(list[Dated], "SELECT watchpoint, hits FROM first_hits WHERE run = ?"))
        saved = self._query("SELECT path, execution, iterations FROM saved WHERE run = ?")
        self.saved: dict[str, tuple[int, int]] = {path: (execution, count) for path, execution, count in saved}
        """By the path of each of the job's checkpoints: its execution, and the iterations that lie behind it."""

    @property
    def is_sound(self) -> bool:
        """False while the state lives in memory, where older rows make way for new ones."""
        return not self._database.problem

    # Reading
    def _query(self, sql: str, *parameters: Any) -> list[Any]:
        with self._database.session(self._generation):
            return self._database.query(sql, self._id, *parameters)

    def _load(self, kind: type[T], sql: str, *parameters: Any) -> list[T]:
        return [value for _, value in self._load_pairs(kind, sql, *parameters)]

    def _load_pairs(self, kind: type[T], sql: str, *parameters: Any) -> list[tuple[Any, T]]:
        with self._database.session(self._generation):
            return [(row[0], msgpack.decode(row[-1], type=kind)) for row in self._query(sql, *parameters)]

    def _load_catalog(self) -> Catalog:
        catalog = Catalog(layouts=self._load(Layout, "SELECT body FROM layouts WHERE run = ? ORDER BY id"))
        for source, tensor in self._load_pairs(Tensor, "SELECT source, body FROM tensors WHERE run = ? ORDER BY id"):
            catalog.expect(source)
            catalog.tensors.id(tensor)
        declared = "SELECT id, declaration FROM tensors WHERE run = ? AND declaration NOT NULL ORDER BY id"
        for number, declaration in self._load_pairs(Declaration, declared):
            catalog.declare(number, declaration)
        return catalog

    def cursor(self, path: bytes) -> Cursor | None:
        return next(iter(self._load(Cursor, "SELECT cursor FROM folders WHERE run = ? AND path = ?", path)), None)

    def cursors(self, after: bytes = b"", limit: int = -1) -> list[tuple[bytes, Cursor]]:
        """Of the folders below the root, by relative path."""
        sql = "SELECT path, cursor FROM folders WHERE run = ? AND path > ? ORDER BY path LIMIT ?"
        return self._load_pairs(Cursor, sql, after, limit)

    def troubled_cursors(self) -> list[tuple[bytes, Cursor]]:
        return self._load_pairs(Cursor, "SELECT path, cursor FROM folders WHERE run = ? AND troubled")

    def ranks(self) -> list[tuple[int, RankTotals]]:
        return self._load_pairs(RankTotals, "SELECT rank, totals FROM ranks WHERE run = ?")

    def heads(self, rank: int | None = None, last: int = -1) -> list[tuple[int, StepHeader]]:
        """Ranks with the steps that history still holds, or the `last` few of them, oldest first."""
        sql = """SELECT rank, head FROM steps WHERE run = ?1 AND rank = coalesce(?2, rank)
                 ORDER BY execution DESC, start DESC, iteration DESC, id DESC LIMIT ?3"""
        return self._load_pairs(StepHeader, sql, rank, last)[::-1]

    def rows(self, step: int) -> Rows:
        """In order of sequence."""
        blobs = self._query("SELECT rows FROM history WHERE run = ? AND step = ? ORDER BY abs(bucket)", step)
        return table.in_sequence(np.frombuffer(b"".join(blob for (blob,) in blobs), ROW))

    def skimmed(self, step: int) -> Scalars:
        blobs = self._query("SELECT scalars FROM skimmed WHERE run = ? AND step = ?", step)
        return np.frombuffer(b"".join(blob for (blob,) in blobs), SCALAR)

    def history(self, tensors: Sequence[int], rank: int | None = None) -> tuple[Rows, Rows]:
        """The stored values of some tensors, by rank and then oldest first: an array of WHEN, and their rows."""
        steps_of_rank = """FROM steps CROSS JOIN history ON history.run = steps.run AND step = id
                           WHERE steps.run = ?1 AND rank = coalesce(?2, rank)"""
        columns = "id, rank, execution, iteration, start"
        found = []
        for bucket in {tensor // BUCKET for tensor in tensors}:
            found += self._query(f"SELECT {columns}, rows {steps_of_rank} AND bucket = ?3", rank, bucket)
        chosen = np.zeros(max(tensors, default=0) + 2, bool)
        chosen[list(tensors)] = True
        # Steps that are not filed by tensor must be read whole, so they are taken one at a time.
        for step in self._query(f"SELECT {columns} {steps_of_rank} AND bucket = -1", rank):
            pieces = self._query("SELECT rows FROM history WHERE run = ? AND step = ? AND bucket < 0", step[0])
            rows = np.frombuffer(b"".join(piece for (piece,) in pieces), ROW)
            found.append((*step, table.pick(rows, chosen.take(rows["tensor"], mode="clip")).tobytes()))
        rows = np.frombuffer(b"".join([record[5] for record in found]), ROW)
        steps = np.array([record[:5] for record in found], np.int64).reshape(-1, 5)
        owners = np.arange(len(found)).repeat([len(record[5]) // ROW.itemsize for record in found])
        wanted = chosen.take(rows["tensor"], mode="clip")
        rows, steps = table.pick(rows, wanted), steps[owners[wanted]]
        if bulk := self._query(f"SELECT {columns} {steps_of_rank.replace('history', 'skimmed')}", rank):
            rows, steps = self._with_skimmed(rows, steps, bulk, chosen)
        order = np.lexsort((rows["sequence"], steps[:, 3], steps[:, 4], steps[:, 2], steps[:, 1]))
        return np.ascontiguousarray(steps[order, :4]).view(WHEN).ravel(), table.pick(rows, order)

    def _with_skimmed(self, rows: Rows, steps: Any, bulk: list[Any], chosen: Any) -> tuple[Rows, Any]:
        """Skimmed steps take the place of the one that they came with, and their own iterations order them."""
        parts = [self.skimmed(step[0]) for step in bulk]
        parts = [part[chosen.take(part["tensor"], mode="clip")] for part in parts]
        scalars, places = np.concatenate(parts), np.repeat(bulk, [len(part) for part in parts], axis=0)
        places[:, 3] = scalars["iteration"]
        return table.join([rows, table.of_scalars(scalars)]), np.concatenate([steps, places])

    def checkpoints(self, rank: int) -> list[int]:
        """The steps after which the judge's state was saved."""
        return [step for (step,) in self._query("SELECT step FROM checkpoints WHERE run = ? AND rank = ?", rank)]

    def checkpoint(self, rank: int, step: int) -> bytes | None:
        found = self._query("SELECT state FROM checkpoints WHERE run = ? AND rank = ? AND step = ?", rank, step)
        return found[0][0] if found else None

    def incidents(self) -> list[Incident]:
        return self._load(Incident, "SELECT body FROM incidents WHERE run = ? ORDER BY id")

    def hits(
        self,
        *,
        watchpoint: str | None = None,
        rank: int | None = None,
        iteration: int | None = None,
        node: str | None = None,
        after: int = 0,
        limit: int = -1,
    ) -> list[Hit]:
        """The kept hits whose id is above `after`, in the order found. `node` is a glob."""
        sql = """SELECT id, body FROM hits WHERE +run = ? AND id > ? AND watchpoint = coalesce(?, watchpoint)
                 AND rank = coalesce(?, rank) AND iteration = coalesce(?, iteration)
                 AND (?6 IS NULL OR node = ?6 OR node GLOB ?6) ORDER BY id LIMIT ?"""
        found = self._load_pairs(Hit, sql, after, watchpoint, rank, iteration, node, limit)
        return [replace(hit, id=number, run=self.name) for number, hit in found]

    def first_hits(self, watchpoint: str) -> list[Hit]:
        """The earliest in the run, whichever were found first."""
        return [replace(each.hit, run=self.name) for each in self.earliest.get(watchpoint, ())]

    def after_first_hits(self, listed: Iterable[Hit]) -> list[Hit]:
        """Every watchpoint's earliest hits, and then the rest of these."""
        return first_hits.in_front([hit for name in list(self.earliest) for hit in self.first_hits(name)], listed)

    # Writing

    def _queue(self, sql: str, *parameters: Any) -> None:
        self._queued.append((sql, [(self._id, *parameters)]))

    def put_cursor(self, path: bytes, cursor: Cursor) -> None:
        encoded = msgpack.encode(cursor)
        self._queue("INSERT OR REPLACE INTO folders VALUES (?, ?, ?, ?)", path, bool(cursor.flaws), encoded)

    def drop_cursors(self, path: bytes) -> None:
        """Of a folder and all below it."""
        self._queue("DELETE FROM folders WHERE run = ? AND path = ?", path)
        self._queue("DELETE FROM folders WHERE run = ? AND path > ? AND path < ?", path + b"/", path + b"0")

    def put_rank(self, rank: int, totals: RankTotals) -> None:
        self._queue("INSERT OR REPLACE INTO ranks VALUES (?, ?, ?)", rank, msgpack.encode(totals))

    def put_head(self, rank: int, head: StepHeader) -> None:
        columns = (head.id, rank, head.execution, head.iteration, head.start, msgpack.encode(head))
        self._queue("INSERT OR REPLACE INTO steps VALUES (?, ?, ?, ?, ?, ?, ?)", *columns)

    def append_rows(self, head: StepHeader, rows: Rows) -> None:
        head.pieces += 1
        self._queue("INSERT OR REPLACE INTO history VALUES (?, ?, ?, ?)", head.id, -head.pieces, rows.tobytes())

    def put_skimmed(self, head: StepHeader, scalars: Scalars) -> None:
        self._queue("INSERT OR REPLACE INTO skimmed VALUES (?, ?, ?)", head.id, scalars.tobytes())

    def file_rows(self, head: StepHeader, rows: Rows) -> None:
        """Replace all that is stored of a step."""
        self._queue("DELETE FROM history WHERE run = ? AND step = ?", head.id)
        head.pieces = 0
        if self._database.temporary:  # it will be read once at most, so sorting does not pay
            self.append_rows(head, rows)
            return
        buckets = rows["tensor"] // BUCKET
        order = buckets.argsort(kind="stable")
        buckets, data = buckets[order], table.pick(rows, order).view(np.uint8).data
        edges = [0, *((buckets[1:] != buckets[:-1]).nonzero()[0] + 1).tolist(), len(rows)] if len(rows) else []
        size = ROW.itemsize
        blobs = [(self._id, head.id, int(buckets[a]), data[a * size : b * size]) for a, b in pairwise(edges)]
        self._queued.append(("INSERT INTO history VALUES (?, ?, ?, ?)", blobs))

    def drop_steps(self, steps: Iterable[int]) -> None:
        keys = [(self._id, step) for step in steps]
        self._queued.append(("DELETE FROM steps WHERE run = ? AND id = ?", keys))
        self._queued.append(("DELETE FROM history WHERE run = ? AND step = ?", keys))
        self._queued.append(("DELETE FROM skimmed WHERE run = ? AND step = ?", keys))

    def put_checkpoint(self, rank: int, step: int, state: bytes) -> None:
        self._queue("INSERT OR REPLACE INTO checkpoints VALUES (?, ?, ?, ?)", rank, step, state)

    def drop_checkpoint(self, rank: int, step: int) -> None:
        self._queue("DELETE FROM checkpoints WHERE run = ? AND rank = ? AND step = ?", rank, step)

    def add_hits(self, watchpoint: str, earlier: int, hits: Sequence[Hit]) -> None:
        """`earlier` is how many hits the watchpoint had before these."""
        rows = [
            (self._id, watchpoint, ordinal, hit.rank, hit.iteration, hit.node, msgpack.encode(hit))
            for ordinal, hit in enumerate(hits, earlier)
        ]
        self._queued.append(("INSERT INTO hits VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)", rows))
        sql = "DELETE FROM hits WHERE run = ? AND watchpoint = ? AND ordinal >= ? AND ordinal < ?"
        self._queue(sql, watchpoint, KEPT_HITS, earlier + len(hits) - KEPT_HITS)

    def offer_hits(self, watchpoint: str, execution: int, since: int, build: Callable[[slice], list[Hit]]) -> None:
        """Hits from the iteration `since` on, in their order. They are built only if they may be the earliest."""
        known = self.earliest.get(watchpoint, [])
        if first_hits.has_room(known, execution, since):
            self.earliest[watchpoint] = merged = first_hits.merged(known, execution, build(slice(first_hits.KEPT)))
            if merged != known:
                self._queue("INSERT OR REPLACE INTO first_hits VALUES (?, ?, ?)", watchpoint, msgpack.encode(merged))

    def drop_hits(self, watchpoint: str) -> None:
        self.earliest.pop(watchpoint, None)
        self._queue("DELETE FROM hits WHERE run = ? AND watchpoint = ?", watchpoint)
        self._queue("DELETE FROM first_hits WHERE run = ? AND watchpoint = ?", watchpoint)

    def put_saved(self, saved: Mapping[str, tuple[int, int]]) -> None:
        """A path holds what was saved to it last, also when earlier steps are judged again."""
        if news := {path: when for path, when in saved.items() if when > self.saved.get(path, (-1, 0))}:
            self.saved = self.saved | news
            for path, when in news.items():
                self._queue("INSERT OR REPLACE INTO saved VALUES (?, ?, ?, ?)", path, *when)

    def put_incident(self, incident: Incident) -> None:
        sql = "INSERT OR REPLACE INTO incidents (run, id, body) VALUES (?, ?, ?)"
        self._queue(sql, incident.id, msgpack.encode(incident))

    def drop_incident(self, number: int) -> None:
        """Its row stays, with no run, so that the id is never given out again."""
        self._queue("UPDATE incidents SET run = NULL, body = NULL WHERE run = ? AND id = ?", number)

    def touch(self) -> None:
        """Queue `progress`, which `commit` does by itself whenever anything else has changed."""
        self._queue("UPDATE runs SET progress = ?2 WHERE id = ?1", msgpack.encode(self.progress))

    def _queue_catalog(self) -> None:
        """What has been added or declared since the last commit."""
        catalog, encode = self.catalog, msgpack.encode
        tensors = enumerate(catalog.tensors.values[self._stored_tensors :], self._stored_tensors)
        layouts = enumerate(catalog.layouts.values[self._stored_layouts :], self._stored_layouts)
        declared = set(catalog.declared[self._stored_declarations :])
        self._queued += [
            (
                "INSERT INTO tensors VALUES (?, ?, ?, ?, NULL)",
                [(self._id, n, encode(each), catalog.source_of(n)) for n, each in tensors],
            ),
            ("INSERT INTO layouts VALUES (?, ?, ?)", [(self._id, n, encode(each)) for n, each in layouts]),
            (
                "UPDATE tensors SET declaration = ?3 WHERE run = ?1 AND id = ?2",
                [(self._id, n, encode(catalog.declarations[n])) for n in declared],
            ),
        ]
        self._stored_tensors, self._stored_layouts = len(catalog.tensors), len(catalog.layouts)
        self._stored_declarations = len(catalog.declared)

    def commit(self) -> None:
        self._database.maintain()
        self.curves.flush()
        if not self._queued:
            return
        if not self._database.temporary:  # only a restart reads it
            self._queue_catalog()
        self.touch()
        with self._database.session(self._generation):
            self._database.write(self._queued)
        self._queued, self.commits = [], self.commits + 1
