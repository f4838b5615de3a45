"""Gathers one rank's rows into steps and shows them to the judge in order.

The judge only moves forwards. When rows arrive late, and after a restart of the daemon, it is taken back to a
checkpoint and shown the stored steps again, so the order in which files appear does not change the verdict.
"""

import os
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dumpwatch import table
from dumpwatch.engine.discovery.segments import Segment
from dumpwatch.engine.steps.timeline import Timeline
from dumpwatch.graph import Graph
from dumpwatch.incidents import Judge
from dumpwatch.store import RunStore
from dumpwatch.store.schema import RankTotals, StepHeader
from dumpwatch.table import Rows, Step

CHECKPOINT_STEPS = 64
"""The judge's state is saved after this many steps, or `checkpoint_rows` rows. The last two checkpoints are kept."""


Missing = Callable[[Iterable[bytes]], int]
"""Counts the records of some folders that are unreadable or still being written."""


class Rank:
    """One rank's steps, the rows of those that are not stored yet, and how far the judge has seen them."""

    def __init__(
        self, number: int, root: str, store: RunStore, totals: RankTotals, heads: list[StepHeader], previews: bool
    ) -> None:
        """Without `previews` the judge sees a step only when it is over."""
        self.number = number
        self.totals = totals
        self.previous = {key: (os.fsdecode(path), part, at) for key, (path, part, at) in totals.previous.items()}
        self.timeline = Timeline(store, heads, self._tensors_of)
        self.heads = heads
        self.due = bool(heads)
        """Whether the judge has something to see."""
        self.checkpoint_rows = 1
        self._root = root
        self._previews = previews
        self._store = store
        self._rows: dict[int, list[Rows]] = {}
        """By step: all its rows, for the steps that are not settled or have just grown."""
        self._placed: dict[int, list[NDArray[Any]]] = {}
        """By step: the tensors that are being measured."""
        self._unstored: dict[int, list[Rows]] = {}
        self._found_in: dict[int, int] = {}
        """By step: the scan that first showed it."""
        saved = set(store.checkpoints(number))
        self._checkpoints = [head for head in heads if head.id in saved]
        self._judged = next((index for index, head in enumerate(heads) if not head.settled), len(heads))
        """How many of `heads` the judge has settled."""
        self._redo: int | None = self._judged if heads else None
        """The first of them that it must see again."""
        self._previewed: tuple[int, int] | None = None
        self._since_checkpoint = 0.0
        self._graph_files: int | None = None

    @property
    def settled(self) -> bool:
        return self._judged == len(self.heads)

    @property
    def steps(self) -> int:
        return self.totals.steps

    @property
    def needed_files(self) -> list[str]:
        return [path for path, _, _ in self.previous.values()]

    @property
    def replayable_from(self) -> int:
        """History must keep the steps from this index on."""
        return self.timeline.index(self._checkpoints[0]) if len(self._checkpoints) > 1 else 0

    def place(self, segment: Segment, folder: bytes, scan: int) -> StepHeader:
        last = self.heads[-1] if self.heads else None
        head, new = self.timeline.place(segment, folder)
        self._placed.setdefault(head.id, []).append(segment.rows["tensor"])
        if new:
            head.ordinal = self.totals.steps
            self.totals.steps += 1
            self._rows[head.id] = []
            self._found_in[head.id] = scan
            if last and head.execution > last.execution:
                self.previous.clear()
            if (index := self.timeline.index(head)) < self._judged:
                self._judged += 1
                self._revisit(index)
        if self.timeline.renumbered:
            self._revisit(self.timeline.index(self.timeline.renumbered))
            self.timeline.renumbered = None
        self.due = True
        return head

    def add(self, head: StepHeader, rows: Rows) -> None:
        self._pieces(head).append(rows)
        self._unstored.setdefault(head.id, []).append(rows)
        head.rows += len(rows)
        if (index := self.timeline.index(head)) < self._judged:
            self._revisit(index)

    def rows(self, head: StepHeader) -> Rows:
        pieces = self._pieces(head)
        if len(pieces) != 1:
            pieces[:] = [table.in_sequence(table.join(pieces))]
        return pieces[0]

    def advance(self, judge: Judge, graph: Graph, missing: Missing, scan: int, quiet: bool) -> None:
        """Settle the steps that are over and preview the next. `quiet` says that the last one is over too."""
        heads = self.heads
        over = len(heads) if quiet else self._count_over(scan)
        if over and (quiet or self._graph_files is None) and not self.replayable_from:
            self._notice_graph_files(graph)
        start, replayed = self._judged, 0
        if self._redo is not None:
            start, replayed = self._rewind(judge, self._redo), self._judged
        for index in range(start, over):
            head = heads[index]
            step = self._step(head, missing, graph if index < replayed or head.id not in self._found_in else None)
            judge.settle(step)
            self._file(head, step.rows)
            self._maybe_checkpoint(judge, head)
        self._judged, self._redo = over, None
        self.due = over + 1 < len(heads)
        if self._previews and over < len(heads):
            head = heads[over]
            if start < over or self._previewed != (head.id, head.rows):
                judge.preview(self._step(head, missing, None if head.id in self._found_in else graph))
                self._previewed = (head.id, head.rows)
        self._save()

    def _count_over(self, scan: int) -> int:
        """A step is over once its successor was found *before* the latest scan.

        A single scan may list the old folder just before its last files are written, and the new one just after.
        """
        over = self._judged
        while over + 1 < len(self.heads) and self._found_in.get(self.heads[over + 1].id, -1) < scan:
            over += 1
        return over

    def _notice_graph_files(self, graph: Graph) -> None:
        """A copy may bring the graph files after the tensors, whose roles were then only guessed."""
        before, self._graph_files = self._graph_files, graph.look_again()
        if before is not None and before < self._graph_files:
            self._revisit(0)

    def drop(self, steps: set[int]) -> None:
        """Thin the history. Only steps before `replayable_from` may go."""
        kept = [head for head in self.heads if head.id not in steps]
        self._judged -= len(self.heads) - len(kept)
        self.heads[:] = kept
        self._store.drop_steps(steps)

    def _pieces(self, head: StepHeader) -> list[Rows]:
        if head.id not in self._rows:
            self._rows[head.id] = [self._store.rows(head.id)]
        return self._rows[head.id]

    def _tensors_of(self, head: StepHeader) -> NDArray[Any]:
        pieces = self._rows.get(head.id) if head.id in self._rows else [self._store.rows(head.id)]
        tensors = [rows["tensor"] for rows in pieces or ()]
        return np.concatenate([np.empty(0, np.int32), *tensors, *self._placed.get(head.id, ())])

    def _revisit(self, index: int) -> None:
        self._redo = index if self._redo is None else min(self._redo, index)

    def _rewind(self, judge: Judge, index: int) -> int:
        while self._checkpoints and self.timeline.index(self._checkpoints[-1]) >= index:
            self._store.drop_checkpoint(self.number, self._checkpoints.pop().id)
        last = self._checkpoints[-1] if self._checkpoints else None
        judge.restore(self.number, self._store.checkpoint(self.number, last.id) if last else None)
        self._since_checkpoint, self._previewed = 0, None
        return self.timeline.index(last) + 1 if last else 0

    def _maybe_checkpoint(self, judge: Judge, head: StepHeader) -> None:
        self._since_checkpoint += max(1 / CHECKPOINT_STEPS, min(head.rows / self.checkpoint_rows, 0.5))
        if self._since_checkpoint >= 1:
            self._since_checkpoint = 0
            self._checkpoints.append(head)
            self._store.put_checkpoint(self.number, head.id, judge.checkpoint(self.number))
            if len(self._checkpoints) > 2:
                self._store.drop_checkpoint(self.number, self._checkpoints.pop(0).id)

    def _step(self, head: StepHeader, missing: Missing, teach: Graph | None) -> Step:
        rows = self.rows(head)
        folders = tuple(os.path.normpath(os.path.join(self._root, os.fsdecode(key))) for key in head.folders)
        if teach and len(rows):
            teach.learn(rows, folders[0], head.execution)
        return Step(
            rank=self.number,
            execution=head.execution,
            iteration=head.iteration,
            rows=rows,
            folders=folders,
            hits=dict(head.hits),
            missing=missing(head.folders),
        )

    def _file(self, head: StepHeader, rows: Rows) -> None:
        if self._unstored.pop(head.id, None) or not head.settled:
            head.settled = True
            self._store.file_rows(head, rows)
            self.timeline.changed[head.id] = head
        del self._rows[head.id]
        self._found_in.pop(head.id, None)

    def _save(self) -> None:
        changed = self.timeline.changed
        for step, pieces in self._unstored.items():
            self._store.append_rows(changed[step], table.join(pieces))
        for head in changed.values():
            self._store.put_head(self.number, head)
        if changed:
            self.totals.previous = {
                key: (os.fsencode(path), part, at) for key, (path, part, at) in self.previous.items()
            }
            self._store.put_rank(self.number, self.totals)
        changed.clear()
        self._unstored.clear()
        self._placed.clear()
