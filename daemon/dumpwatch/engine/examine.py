"""Measures a batch of segments, checks the watchpoints on it, and files the rows under their steps."""

import bisect
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from dumpwatch import table
from dumpwatch.clock import Clock
from dumpwatch.engine.discovery.folder import Folder
from dumpwatch.engine.discovery.scanner import Scanner
from dumpwatch.engine.discovery.segments import Segment, Skimmed, position
from dumpwatch.engine.hits import HitList
from dumpwatch.engine.steps.rank import Rank
from dumpwatch.engine.steps.timeline import Arrival
from dumpwatch.files import Problem
from dumpwatch.graph import Graphs
from dumpwatch.model import Hit
from dumpwatch.sources.records import Stretch
from dumpwatch.store import RunStore
from dumpwatch.store.run import KEPT_HITS
from dumpwatch.store.schema import StepHeader, WatchpointTotals
from dumpwatch.table import OVERFLOW_RECORD, Rows, StepHits
from dumpwatch.tensorfiles.jobs import Answer, Ask, Job, Measure, fill_in
from dumpwatch.watchpoints import Checker, Verdict, Watchpoint


class _Piece(Struct):
    folder: Folder
    segment: Segment
    rank: Rank
    head: StepHeader
    first: bool
    """Whether its step is the first of its stint."""
    asks: dict[int, Ask]
    answers: dict[int, Answer] = {}
    problems: dict[int, Problem] = {}


class Examiner(Struct):
    """Takes a batch from the backlog to the store. It keeps nothing between batches."""

    store: RunStore
    hit_list: HitList
    clock: Clock
    scanner: Scanner
    graphs: Graphs
    watchpoints: Sequence[Watchpoint]
    checker: Checker
    measure: Measure
    rank_of: Callable[[int], Rank]
    ignores: Callable[[Hit], bool]
    arrange: Callable[[], None]
    """Puts the steps that were just placed into their launches."""

    def examine(self, batch: list[tuple[Folder, Segment]]) -> None:
        for watchpoint in self.watchpoints:
            if watchpoint.name not in self.store.progress.watchpoints:
                totals = WatchpointTotals(definition=watchpoint.definition, revision=watchpoint.revision)
                self.store.progress.watchpoints[watchpoint.name] = totals
        heads = [self._place(folder, segment) for folder, segment in batch]
        self.arrange()
        pieces = [self._prepare(*found, head) for found, head in zip(batch, heads, strict=True)]
        for piece, rows in zip(pieces, self._measure(pieces), strict=True):
            self._record(piece, rows)

    def hits_in(self, rank: int, stretch: Stretch) -> dict[str, NDArray[np.intp]]:
        """Each watchpoint's, without counting them."""
        return {each.name: each.places for each in self._judge_in_bulk(rank, stretch.rows, stretch.iterations)}

    def _judge_in_bulk(self, rank: int, rows: Rows, iterations: NDArray[np.int64]) -> list[Verdict]:
        return self.checker.judge(rank, iterations, rows, {}, self.graphs.of(rank), lambda: rows[:0], first=False)

    def _place(self, folder: Folder, segment: Segment) -> StepHeader:
        place = segment.place
        part = self.graphs.of(place.rank).pass_of(int(segment.rows["tensor"][0])) if place.timed else None
        arrival = Arrival(folder.key, folder.found, self.scanner.exists, part)
        return self.rank_of(segment.place.rank).place(segment, arrival, folder.found_in)

    def _prepare(self, folder: Folder, segment: Segment, head: StepHeader) -> _Piece:
        rank = self.rank_of(segment.place.rank)
        first = rank.enter(head)
        asks = segment.asks
        if asks is None:
            graph = self.graphs.of(rank.number)
            graph.learn(segment.rows, folder.path, head.stint)
            rows = segment.rows
            if self.checker.reads_elements and (offset := position(segment.place, 0)):
                rows = table.join([rows])
                rows["sequence"] += offset
            asks = self.checker.asks(rank.number, head.iteration, rows, segment.files, graph, rank.previous)
        return _Piece(folder, segment, rank, head, first, asks)

    def _measure(self, pieces: list[_Piece]) -> list[Rows]:
        """Each piece's rows with their statistics. Problems and answers go into the pieces."""
        files = list(chain.from_iterable(piece.segment.files for piece in pieces))
        if not any(files):
            return [piece.segment.rows for piece in pieces]
        rows = table.join(piece.segment.rows for piece in pieces)
        ends = np.cumsum([len(piece.segment.rows) for piece in pieces])
        starts = [0, *ends[:-1].tolist()]
        finished = np.ones(len(rows), bool)
        finished[ends - 1] = [self._is_finished(piece) for piece in pieces]
        asks = {start + i: ask for start, piece in zip(starts, pieces, strict=True) for i, ask in piece.asks.items()}
        problems, answers = fill_in(Job(files, rows, finished, asks), self.measure, self.store.catalog)
        for place, problem in problems.items():
            owner = bisect.bisect_right(starts, place) - 1
            pieces[owner].problems[place - starts[owner]] = problem
        for place, answer in answers.items():
            owner = bisect.bisect_right(starts, place) - 1
            pieces[owner].answers[place - starts[owner]] = answer
        return [table.join([rows[start:end]]) for start, end in zip(starts, ends.tolist(), strict=True)]

    def _is_finished(self, piece: _Piece) -> bool:
        """Whether the writer is done with the piece's last file."""
        folder, segment = piece.folder, piece.segment
        trouble = folder.troubles.get(folder.name_of(segment.files[-1])) if folder.troubles else None
        since = trouble.since if trouble else float("inf")
        return self.scanner.has_moved_on(segment) or self.scanner.is_settled(since)

    def _record(self, piece: _Piece, rows: Rows) -> None:
        folder, segment, rank, head, answers = piece.folder, piece.segment, piece.rank, piece.head, piece.answers
        if piece.problems:
            good = np.delete(np.arange(len(rows)), list(piece.problems))
            rows = table.pick(rows, good)
            answers = {new: answers[old] for new, old in enumerate(good.tolist()) if old in answers} if answers else {}
        size = int(np.add.reduce(rows["size"]))
        folder.finish(segment, head.execution, size, list(piece.problems), self.clock)
        for index, problem in piece.problems.items():
            asks = {0: piece.asks[index]} if index in piece.asks else {}
            again = replace(segment.part(index, index + 1), asks=asks)
            self.scanner.report(folder, folder.name_of(segment.files[index]), problem, again)
        self.scanner.touch(folder)
        if not len(rows):
            return
        graph = self.graphs.of(rank.number)
        earlier = partial(rank.contents.rows, head)
        bulk = self._record_skimmed(segment.skimmed, rank, head) if segment.skimmed else {}
        for verdict in self.checker.judge(rank.number, head.iteration, rows, answers, graph, earlier, piece.first):
            self._count(verdict, rank, head.execution, head.iteration)
            if verdict.count:
                self._note_hits(head, verdict, verdict.count + bulk.get(verdict.name, 0))
        rank.add(head, rows)
        rank.totals.tensors += len(rows) - int(np.count_nonzero(rows["flags"] & OVERFLOW_RECORD))
        rank.totals.size += size
        rank.totals.updated_at = self.clock.wall()

    def _record_skimmed(self, skimmed: Skimmed, rank: Rank, head: StepHeader) -> dict[str, int]:
        """Returns how many hits each watchpoint had."""
        verdicts = self._judge_in_bulk(rank.number, skimmed.rows, skimmed.iterations)
        for verdict in verdicts:
            self._count(verdict, rank, head.execution, skimmed.iterations.item(0))
        rank.contents.add_skimmed(head, table.to_scalars(skimmed.rows, skimmed.iterations))
        rank.totals.tensors += len(skimmed.rows)
        return {verdict.name: verdict.count for verdict in verdicts}

    def _count(self, verdict: Verdict, rank: Rank, execution: int, since: int) -> None:
        name = verdict.name
        totals = self.store.progress.watchpoints[name]
        totals.evaluated += verdict.evaluated
        for reason, count in verdict.not_evaluated.items():
            totals.reasons[reason] = totals.reasons.get(reason, 0) + count
        if not verdict.count:
            return
        totals.hits += verdict.count
        self.hit_list.add(verdict, totals.hits - verdict.count)
        self.store.offer_hits(name, execution, since, verdict.hits)
        rank.totals.hits[name] = rank.totals.hits.get(name, 0) + verdict.count

    def _note_hits(self, head: StepHeader, verdict: Verdict, count: int) -> None:
        name, (heeded,) = verdict.name, verdict.hits(slice(1))
        before, revision = head.hits.get(name), self.store.progress.watchpoints[name].revision
        before = before if before and before.revision == revision else None
        if self.ignores(heeded):  # a node that is ignored must not hide the others
            heeded = next((hit for hit in verdict.hits(slice(KEPT_HITS)) if not self.ignores(hit)), heeded)
        first = min(before.first if before else heeded, heeded, key=lambda hit: (self.ignores(hit), hit.sequence))
        head.hits[name] = StepHits(count + (before.count if before else 0), first, revision)
