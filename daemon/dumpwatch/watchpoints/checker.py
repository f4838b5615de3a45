"""Judges the rows of a run against its watchpoints."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
from msgspec import Struct, structs
from numpy.typing import NDArray

from dumpwatch import table
from dumpwatch.graph import Graph
from dumpwatch.model import Hit
from dumpwatch.table import Catalog, Rows
from dumpwatch.tensorfiles.jobs import Answer, Ask
from dumpwatch.watchpoints.columns import REASONS, Columns, Mask, Obstacles
from dumpwatch.watchpoints.conditions import Rule
from dumpwatch.watchpoints.definitions import Selection, Watchpoint
from dumpwatch.watchpoints.evaluation import Needs, Outcome, evaluate, overflowed
from dumpwatch.watchpoints.selection import Indices, Selector

Previous = dict[int, tuple[str, int, int]]
"""The path, part and sequence of a tensor's latest value by its id, and of the value before that by `~id`."""

_NOTEWORTHY = table.NON_FINITE | table.INF_UNKNOWN | table.FINITENESS_UNKNOWN | table.OVERFLOW_RECORD


_NOWHERE: Indices = np.zeros(0, np.intp)

Iterations = int | NDArray[np.int64]
"""That of all the rows, or each row's."""


def _no_hits(which: slice) -> list[Hit]:
    return []


class Verdict(Struct, frozen=True):
    """What one watchpoint made of some rows."""

    name: str
    evaluated: int
    not_evaluated: dict[str, int]
    """By reason."""
    count: int = 0
    hits: Callable[[slice], list[Hit]] = _no_hits
    """Builds some of the hits, which are in order of sequence."""
    places: Indices = _NOWHERE
    """Those of the rows that hit."""


class _Armed:
    """A watchpoint with what is worked out once."""

    def __init__(self, watchpoint: Watchpoint, selector: Selector) -> None:
        self.name = watchpoint.name
        self.rule = watchpoint.rule
        self.condition = watchpoint.rule.condition
        self.ranks = frozenset(watchpoint.ranks)
        self.spans = watchpoint.iterations
        self.covers = None if watchpoint.selection == Selection() else selector.compile(watchpoint.selection)
        self.applied = False

    def watches_rank(self, rank: int) -> bool:
        return not self.ranks or rank in self.ranks

    def watches_iteration(self, iteration: int) -> bool:
        return not self.spans or any(a <= iteration and (b is None or iteration <= b) for a, b in self.spans)

    def watched(self, iterations: Iterations) -> Mask | bool:
        if isinstance(iterations, int) or not self.spans:
            return not self.spans or self.watches_iteration(int(iterations))
        within = [(a <= iterations) & (b is None or iterations <= b) for a, b in self.spans]
        return np.logical_or.reduce(within)  # type: ignore[no-any-return]


class Checker:
    """For one run and one thread."""

    def __init__(self, watchpoints: Sequence[Watchpoint], catalog: Catalog) -> None:
        self._catalog = catalog
        self._selector = Selector((watchpoint.selection for watchpoint in watchpoints), catalog)
        self._armed = [_Armed(watchpoint, self._selector) for watchpoint in watchpoints]
        self._reading_elements = [a for a in self._armed if a.rule.reads_elements]
        self._needs = Needs()
        self._ranks_seen: set[int] = set()
        self._explanations: dict[str, tuple[object, str]] = {}

    @property
    def reads_elements(self) -> bool:
        return bool(self._reading_elements)

    def asks(
        self, rank: int, iteration: int, rows: Rows, files: Sequence[str], graph: Graph, previous: Previous
    ) -> dict[int, Ask]:
        """What the conditions need of these rows' elements, by row. Reads and updates `previous`.

        It may be called again with the row of a file that was not yet whole.
        """
        if not self._reading_elements or not len(rows):
            return {}
        piece = _Piece(self._selector, rank, rows, graph)
        tracked, compared, counted = np.zeros((3, len(rows)), np.bool_)
        for armed in self._reading_elements:
            if not armed.watches_rank(rank):
                continue
            covered = piece.covered(armed)
            if armed.condition.needs_previous:
                tracked |= covered  # in any iteration, since the next may be the first that is watched
            if armed.watches_iteration(iteration):
                wanted = compared if armed.condition.needs_previous else counted
                wanted |= covered
                self._needs.add(piece.tensors[covered], armed.rule)

        asks = {}
        indices = np.flatnonzero(tracked | counted)
        tensors = piece.tensors[indices]
        columns = [column.tolist() for column in (indices, tensors, rows["part"][indices], rows["sequence"][indices])]
        for index, tensor, part, sequence, ask in zip(*columns, self._needs.asks(tensors), strict=True):
            before = _advance(previous, tensor, (files[index], part, sequence)) if tracked[index] else None
            if files[index] and before and compared[index]:
                asks[index] = structs.replace(ask, previous=before)
            elif files[index] and counted[index]:
                asks[index] = ask
        return asks

    def judge(
        self,
        rank: int,
        iteration: Iterations,
        rows: Rows,
        answers: dict[int, Answer],
        graph: Graph,
        earlier: Callable[[], Rows],
        first: bool,
    ) -> list[Verdict]:
        """A verdict per watchpoint that covers any of these measured rows, which are in order of sequence.

        `earlier` gives the step's rows that were judged before. `first` says that the step begins its execution.
        """
        if not len(rows):
            return []
        self._ranks_seen.add(rank)
        all_finite = not int(np.bitwise_or.reduce(rows["flags"])) & _NOTEWORTHY
        piece = columns = None
        verdicts = []
        for armed in self._armed:
            condition = armed.condition
            watched = armed.watches_rank(rank) and (first or not condition.at_start) and armed.watched(iteration)
            if watched is False or (watched is not True and not watched.any()):
                continue
            armed.applied = True
            if all_finite and watched is True and armed.covers is None and condition.family == "finiteness":
                verdicts.append(Verdict(armed.name, len(rows), {}))
                continue

            piece = piece or _Piece(self._selector, rank, rows, graph)
            if condition.family == "overflow":
                verdicts.extend(self._judge_overflow(armed, iteration, piece, earlier()))
            elif (covered := piece.covered(armed) & watched).any():
                columns = columns or Columns(rows, self._needs.asks(piece.tensors) if answers else [], answers)
                outcome = evaluate(armed.rule, columns)
                describe = partial(_crossing, armed.rule, columns, outcome)
                hits = np.flatnonzero(outcome.hit & covered)
                build = partial(self._hits, armed.name, rank, iteration, rows, hits, describe)
                verdicts.append(_verdict(armed.name, outcome.obstacles[covered], hits, build))
        return verdicts

    def _judge_overflow(self, armed: _Armed, iteration: Iterations, piece: _Piece, earlier: Rows) -> Iterator[Verdict]:
        """A record may come before or after its operator's tensors. Each tensor hits once, when both are there."""
        rows = table.join([earlier, piece.rows])
        is_new = np.arange(len(rows)) >= len(earlier)
        is_record = rows["flags"] & table.OVERFLOW_RECORD != 0
        covered = _Piece(self._selector, piece.rank, rows, piece.graph).covered(armed)
        outcome = overflowed(rows, table.pick(rows, is_record))
        counted = ~is_new & overflowed(rows, table.pick(rows, is_record & ~is_new)).hit
        hits = np.flatnonzero(outcome.hit & covered & ~counted)
        hits = hits[np.argsort(rows["sequence"][hits], kind="stable")]
        if len(hits) or (covered & is_new).any():
            crossing = (armed.condition.name, None, None)
            build = partial(self._hits, armed.name, piece.rank, iteration, rows, hits, lambda _: crossing)
            yield _verdict(armed.name, outcome.obstacles[covered & is_new], hits, build)

    def _hits(
        self,
        name: str,
        rank: int,
        iteration: Iterations,
        rows: Rows,
        indices: Indices,
        describe: Callable[[int], tuple[str, float | None, float | None]],
        which: slice,
    ) -> list[Hit]:
        indices = indices[which]
        columns = (indices, rows["tensor"][indices], rows["layout"][indices], rows["sequence"][indices])
        hits = []
        for index, tensor_id, layout_id, sequence in zip(*(column.tolist() for column in columns), strict=True):
            tensor, layout = self._catalog.tensors[tensor_id], self._catalog.layouts[layout_id]
            statistic, value, limit = describe(index)
            hits.append(
                Hit(
                    watchpoint=name,
                    node=tensor.node,
                    op_type=tensor.op_type,
                    rank=rank,
                    graph=tensor.graph,
                    iteration=iteration if isinstance(iteration, int) else iteration.item(index),
                    sequence=sequence,
                    io=tensor.io,
                    slot=tensor.slot,
                    dtype=layout.dtype,
                    shape=layout.shape,
                    statistic=statistic,
                    value=value,
                    limit=limit,
                )
            )
        return hits

    def explain_unmatched(self, watchpoint: Watchpoint) -> str:
        """A sentence on why a watchpoint has covered no tensor, with the nearest names."""
        armed = next(armed for armed in self._armed if armed.name == watchpoint.name)
        known = (len(self._catalog.tensors), len(self._ranks_seen), armed.applied)
        if self._explanations.get(armed.name, (None,))[0] != known:
            self._explanations[armed.name] = known, f"matched no tensor: {self._why_unmatched(armed, watchpoint)}"
        return self._explanations[armed.name][1]

    def _why_unmatched(self, armed: _Armed, watchpoint: Watchpoint) -> str:
        if not self._catalog.tensors:
            return "none has been read"
        if self._ranks_seen and not any(map(armed.watches_rank, self._ranks_seen)):
            return f"none of its ranks has written; the run has {', '.join(map(str, sorted(self._ranks_seen)[:16]))}"
        when = "the first iteration of a job" if armed.condition.at_start else "any of its iterations"
        if self._ranks_seen and not armed.applied:
            return f"none was read in {when}"
        return self._selector.explain(watchpoint.selection) or f"none that it selects was read in {when}"


class _Piece:
    """Rows of one step, and which of them each watchpoint covers."""

    def __init__(self, selector: Selector, rank: int, rows: Rows, graph: Graph) -> None:
        self.rank, self.rows, self.graph = rank, rows, graph
        self.tensors = np.ascontiguousarray(rows["tensor"])
        self._selector = selector
        self._is_tensor: Mask = rows["flags"] & table.OVERFLOW_RECORD == 0
        self._subjects: Indices | None = None

    def covered(self, armed: _Armed) -> Mask:
        if armed.covers is None:
            return self._is_tensor
        if self._subjects is None:
            self._subjects = self._selector.subjects(self.rank, self.graph, self.tensors)
        return armed.covers(self._subjects) & self._is_tensor


def _advance(previous: Previous, tensor: int, value: tuple[str, int, int]) -> tuple[str, int] | None:
    """Record a tensor's value, and return the path and part of the one before it, if that has a file.

    Two values are kept, so that a file which was half-written at the first attempt still finds its predecessor.
    """
    latest, before = previous.get(tensor), previous.get(~tensor)
    if latest is None or (latest != value and latest[2] <= value[2]):
        previous[tensor], before = value, latest
        if latest:
            previous[~tensor] = latest
    return before[:2] if before and before[0] and before != value and before[2] <= value[2] else None


def _verdict(name: str, obstacles: Obstacles, hits: Indices, build: Callable[[slice], list[Hit]]) -> Verdict:
    blocked = int(np.count_nonzero(obstacles))
    reasons = {}
    if blocked:
        counts = np.bincount(obstacles & -obstacles)  # by the lowest bit
        reasons = {REASONS[bit]: int(counts[bit]) for bit in np.flatnonzero(counts).tolist() if bit}
    return Verdict(name, len(obstacles) - blocked, reasons, len(hits), build if len(hits) else _no_hits, hits)


def _crossing(rule: Rule, columns: Columns, outcome: Outcome, index: int) -> tuple[str, float | None, float | None]:
    """The statistic, value and limit that explain a hit: of the first limit that the row crosses."""
    for limit, reading in zip(rule.limits, outcome.readings, strict=True):
        if reading and reading.crossed[index]:
            return f"{limit.statistic}_{limit.operator}", table.finite(reading.values.item(index)), limit.value
    if rule.condition.family == "unchanged":
        return rule.condition.name, table.finite(columns.changes[0].item(index)), None
    if columns.flags.item(index) & rule.condition.flags & table.NAN:
        return "nan", table.finite(columns["nan"].item(index)), None
    return "inf", table.finite(columns["pos_inf"].item(index) + columns["neg_inf"].item(index)), None
