"""`check_watchpoints`: which files the watchpoints cover, and the shared verdicts in the original's terms."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from operator import attrgetter
from typing import Any

import numpy as np
from msgspec import Struct, structs

from dumpwatch.dbg_services.measuring import Measuring
from dumpwatch.dbg_services.tree import Entry, Folder, NodeNames, Tree
from dumpwatch.dbg_services.values import INITIAL, Parameter, WatchpointHit, check_items, check_number, check_type
from dumpwatch.watchpoints import columns as obstacle
from dumpwatch.watchpoints import conditions
from dumpwatch.watchpoints.columns import Columns, Mask
from dumpwatch.watchpoints.evaluation import Needs, Outcome, evaluate

# The original's error codes. Its 8, for a tensor past the memory limit, never arises: tensors are streamed.
HAS_NAN, HAS_INF, NO_PREVIOUS, NO_HISTORY, NO_VALUE = 1, 2, 4, 16, 32
_CODES = {
    HAS_NAN: obstacle.HAS_NAN,
    HAS_INF: obstacle.HAS_INF,
    NO_PREVIOUS: obstacle.NO_PREVIOUS
    | obstacle.PREVIOUS_UNREADABLE
    | obstacle.PREVIOUS_OTHER_SIZE
    | obstacle.PREVIOUS_NOT_FINITE,
}

_log = logging.getLogger(__name__)

Ids = frozenset[int] | None
"""None stands for all."""


class Watchpoint:
    """The arguments of `add_watchpoint`, validated and copied."""

    def __init__(self, number: int, condition_id: int, nodes: dict[str, dict[str, Any]], parameters: Any) -> None:
        self.id = check_number("watchpoint_id", number)
        self.condition_id = check_number("watch_condition", condition_id)
        check_type("check_node_list", nodes, dict)
        scopes = defaultdict(list)
        for node, entry in nodes.items():
            scopes[_scope(node, entry)].append(node)
        self._scopes = {scope: NodeNames(members) for scope, members in scopes.items()}

        given = check_items("parameter_list", parameters, Parameter)
        self.parameters = [Parameter(p.name, p.disabled, p.value) for p in given]
        known = condition_id < len(conditions.CONDITIONS)
        self.condition = conditions.CONDITIONS[condition_id] if known else conditions.BY_NAME["all_zero"]
        self.rule = conditions.bind(self.condition, [(p.name, p.value) for p in given if not p.disabled])
        self.limit_positions = [
            position for position, p in enumerate(given) if not p.disabled and p.name not in self.condition.settings
        ]

    def scopes(self, rank: int, graph: int | None = None) -> list[tuple[str, NodeNames]]:
        """The directions and nodes that it covers in a graph, or in any graph of a rank."""
        return [
            (io, names)
            for (ranks, graphs, io), names in self._scopes.items()
            if (ranks is None or rank in ranks) and (graph is None or graphs is None or graph in graphs)
        ]


def _scope(node: str, entry: dict[str, Any]) -> tuple[Ids, Ids, str]:
    check_type("each key of check_node_list", node, str)
    check_type("each value of check_node_list", entry, dict)
    ids: dict[str, Ids] = {}
    for key, value in entry.items():
        check_type("each key of a node's entry", key, str)
        if key == "is_output":
            check_type(key, value, bool)
        elif key not in ("rank_id", "root_graph_id"):
            raise ValueError(f"node {node!r}: unknown key {key!r}; use rank_id, root_graph_id and is_output")
        elif not isinstance(value, str):
            ids[key] = frozenset(check_number(key, number) for number in check_items(key, value, int))
        elif value == "*":
            ids[key] = None
        else:
            raise ValueError(f'node {node!r}: {key} is {value!r}; give a list of numbers, or "*" for all')
    if len(ids) < 2:
        raise RuntimeError(f'node {node!r} needs both rank_id and root_graph_id: lists of numbers, or "*" for all')
    return ids["rank_id"], ids["root_graph_id"], "output" if entry.get("is_output") else "input"


class _Cover(Struct):
    """The tensors of one folder that one watchpoint covers."""

    watchpoint: Watchpoint
    rank: int
    graph: int
    rows: list[int]
    nodes: list[str]
    """Per row, as the watchpoint spells it."""
    has_history: bool = True
    overflowed: frozenset[str] = frozenset()


class Check:
    """One call of `check_watchpoints`."""

    def __init__(self, tree: Tree, iteration: int, is_sync_mode: bool, error_on_no_value: bool) -> None:
        self._tree = tree
        self._iteration = iteration
        self._is_sync_mode = is_sync_mode
        self._error_on_no_value = error_on_no_value
        self._entries: list[Entry] = []
        self._needs = Needs()
        self._previous: dict[int, tuple[str, int]] = {}

    def run(self, watchpoints: list[Watchpoint], measuring: Measuring) -> list[WatchpointHit]:
        active = [point for point in watchpoints if point.condition.at_start == (self._iteration == INITIAL)]
        covers: dict[Watchpoint, list[_Cover]] = defaultdict(list)
        for rank in self._tree.ranks():
            in_rank = [point for point in active if point.scopes(rank)]
            for graph in self._tree.graphs(rank) if in_rank else ():
                for cover in self._cover(rank, graph, [point for point in in_rank if point.scopes(rank, graph)]):
                    covers[cover.watchpoint].append(cover)

        if unmatched := [point.id for point in active if point not in covers]:
            _log.warning(
                "watchpoints %s match no tensor in iteration %d of net %r in %r; check the net's and the nodes' names, "
                "rank_id, root_graph_id and is_output",
                unmatched,
                -1 if self._iteration == INITIAL else self._iteration,
                self._tree.net,
                self._tree.root,
            )

        asks = self._needs.asks(np.arange(len(self._entries)))
        for row, previous in self._previous.items():
            asks[row] = structs.replace(asks[row], previous=previous)
        measured = measuring.run(
            self._entries, {row: ask for row, ask in enumerate(asks) if ask.ranges or ask.previous}
        )
        columns = Columns(measured.rows, asks, measured.answers)
        no_value = ~(columns["count"] > 0)
        no_value[list(measured.problems)] = True
        hits: list[WatchpointHit] = []
        rows: list[int] = []
        for point, found in covers.items():
            outcome = None if point.condition.family == "overflow" else evaluate(point.rule, columns)
            for cover in found:
                self._report(cover, outcome, no_value, hits, rows)
        times = np.array([entry.time for entry in self._entries], np.int64)
        return [hits[index] for index in np.argsort(times[rows], kind="stable").tolist()]

    def _cover(self, rank: int, graph: int, points: list[Watchpoint]) -> Iterator[_Cover]:
        """Take in the covered tensors of one folder, each once however many watchpoints cover it."""
        if not points:
            return
        scopes = [point.scopes(rank, graph) for point in points]
        folder = self._tree.folder(rank, graph, self._iteration)
        wanted = {node for scope in scopes for _, names in scope for node in folder.files if names.find(*node)}
        entries = sorted(folder.newest(wanted).values(), key=attrgetter("time", "path", "part"))
        matches = [_match(entries, scope) for scope in scopes]
        used = sorted(set().union(*matches))
        row_of = {index: row for row, index in enumerate(used, len(self._entries))}
        self._entries += [entries[index] for index in used]

        covers = [
            _Cover(point, rank, graph, [row_of[index] for index in match], list(match.values()))
            for point, match in zip(points, matches, strict=True)
            if match
        ]
        for cover in covers:
            if cover.watchpoint.rule.reads_elements:
                self._needs.add(np.array(cover.rows), cover.watchpoint.rule)
        self._find_previous([cover for cover in covers if cover.watchpoint.condition.needs_previous])
        self._find_overflows([cover for cover in covers if cover.watchpoint.condition.family == "overflow"], folder)
        yield from covers

    def _find_previous(self, covers: list[_Cover]) -> None:
        if not covers:
            return
        rank, graph = covers[0].rank, covers[0].graph
        history = self._tree.history(rank, graph)
        for cover in covers:
            cover.has_history = history is not None
        position = history.index(self._iteration) if history and self._iteration in history else 0
        if history and position:
            entries = {row: self._entries[row] for cover in covers for row in cover.rows}
            nodes = {(entry.node, entry.flattened) for entry in entries.values()}
            earlier = self._tree.folder(rank, graph, history[position - 1]).newest(nodes)
            for row, entry in entries.items():
                if before := earlier.get((entry.node, entry.io, entry.slot)):
                    self._previous[row] = before.path, before.part

    def _find_overflows(self, covers: list[_Cover], folder: Folder) -> None:
        if covers and not self._is_sync_mode:
            overflowed = frozenset(self._tree.overflowed_nodes(folder, covers[0].rank, self._iteration))
            for cover in covers:
                cover.overflowed = overflowed

    def _report(
        self, cover: _Cover, outcome: Outcome | None, no_value: Mask, hits: list[WatchpointHit], hit_rows: list[int]
    ) -> None:
        point, rows = cover.watchpoint, np.array(cover.rows)
        codes = np.zeros(len(rows), np.int64)
        absent = no_value[rows]
        if outcome is None:
            hit = np.array([self._entries[row].node in cover.overflowed for row in cover.rows])
        else:
            hit, obstacles = outcome.hit[rows], outcome.obstacles[rows]
            absent |= obstacles & obstacle.LEFTOVERS != 0
            for code, bits in _CODES.items():
                codes[obstacles & bits != 0] |= code
        if not cover.has_history:
            codes[:] = NO_HISTORY
        codes[absent] = NO_VALUE if self._error_on_no_value else 0

        reported = np.flatnonzero(hit & ~absent | (codes != 0))
        chosen = rows[reported]
        found = [list(point.parameters) for _ in range(len(reported))]
        errors = codes[reported].tolist()
        for position, reading in zip(point.limit_positions, outcome.readings if outcome else (), strict=False):
            if reading:
                name, value = point.parameters[position].name, point.parameters[position].value
                results = zip(
                    found, errors, reading.crossed[chosen].tolist(), reading.values[chosen].tolist(), strict=True
                )
                for parameters, error, crossed, actual in results:
                    if not error:
                        parameters[position] = Parameter(name, False, value, crossed, actual)
        for index, row, parameters, error in zip(reported.tolist(), chosen.tolist(), found, errors, strict=True):
            hits.append(
                WatchpointHit(
                    cover.nodes[index],
                    self._entries[row].slot,
                    point.condition_id,
                    point.id,
                    [] if error == NO_VALUE else parameters,
                    error,
                    cover.rank,
                    cover.graph,
                )
            )
        hit_rows += chosen.tolist()


def _match(entries: list[Entry], scopes: list[tuple[str, NodeNames]]) -> dict[int, str]:
    """The covered entries by index, each with the first of the names that fit it."""
    found: dict[int, str] = {}
    for io, names in scopes:
        for index, entry in enumerate(entries):
            if entry.io == io and (node := names.find(entry.node, entry.flattened)) is not None:
                found[index] = min(node, found[index]) if index in found else node
    return found
