"""Which rows a watchpoint covers. Each name is matched once; after that a selection is one lookup per row."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from dumpwatch.graph import Graph, Role
from dumpwatch.table import Catalog, Interned
from dumpwatch.watchpoints.columns import Mask
from dumpwatch.watchpoints.definitions import Selection
from dumpwatch.watchpoints.patterns import Globs, Name, Patterns, nearest_names

T = TypeVar("T")
Indices = NDArray[Any]

_NAME, _OP_TYPE, _ROLE, _GRAPH, _SLOT, _IS_OUTPUT = range(6)


class _Verdicts(Generic[T]):
    """A test's result for each value of a list that only grows."""

    def __init__(self, values: Sequence[T], test: Callable[[Sequence[T]], Any]) -> None:
        self._values = values
        self._test = test
        self._results = np.zeros(0, np.bool_)

    def take(self, indices: Indices) -> Mask:
        if len(self._results) < len(self._values):
            self._results = np.concatenate([self._results, self._test(self._values[len(self._results) :])])
        return self._results.take(indices)


class Selector:
    """Works on *subjects*: the distinct sets of traits that a selection can tell apart.

    Ranks that run one model have the same subjects, so a selection's results are kept once for all of them.
    """

    def __init__(self, selections: Iterable[Selection], catalog: Catalog) -> None:
        distinct = set(selections)
        self._catalog = catalog
        self._asks_names = any(selection.nodes or selection.exclude for selection in distinct)
        self._asks_roles = any(selection.classes for selection in distinct)
        self._names: Interned[Name] = Interned()
        self._name_ids: dict[tuple[str, str, str | None], int] = {}
        self._op_types: Interned[str] = Interned()
        self._subjects: Interned[tuple[int, ...]] = Interned()
        self._by_rank: dict[int | None, tuple[Graph | None, int, Indices]] = {}
        self._name_verdicts: dict[tuple[str, ...], _Verdicts[Name]] = {}
        self._new_traits: tuple[Sequence[tuple[int, ...]], Indices] = ([], np.zeros(0))

    def subjects(self, rank: int, graph: Graph, tensors: Indices) -> Indices:
        """The subject of each of these tensor ids."""
        asked = graph if self._asks_names or self._asks_roles else None
        key, version = (None, 0) if asked is None else (rank, asked.version)
        known_graph, known_version, known = self._by_rank.get(key, (None, -1, np.zeros(0, np.int32)))
        if known_graph is not asked or known_version != version:
            known = known[:0]
        if (more := len(self._catalog.tensors) - len(known)) > 0:
            known = np.concatenate([known, np.full(more, -1, np.int32)])
        found = known.take(tensors)
        if found.min() < 0:
            new = np.unique(tensors[found < 0])
            roles = graph.roles()[new].tolist() if self._asks_roles else [0] * len(new)
            known[new] = [
                self._subject(tensor_id, graph.full_name(tensor_id) if self._asks_names else None, role)
                for tensor_id, role in zip(new.tolist(), roles, strict=True)
            ]
            found = known.take(tensors)
        self._by_rank[key] = asked, version, known
        return found.astype(np.intp)

    def _subject(self, tensor_id: int, full_name: str | None, role: int) -> int:
        tensor = self._catalog.tensors[tensor_id]
        if (key := (tensor.node, tensor.op_type, full_name)) not in self._name_ids:
            self._name_ids[key] = self._names.id(Name.of(*key))
        op_type = self._op_types.id(tensor.op_type)
        return self._subjects.id((self._name_ids[key], op_type, role, tensor.graph, tensor.slot, tensor.io == "output"))

    def compile(self, selection: Selection) -> Callable[[Indices], Mask]:
        """A function that says which of some subjects the selection covers."""
        tests = [test for _, test in self._tests(selection)]

        def covered(subjects: Sequence[tuple[int, ...]]) -> Any:
            if subjects != self._new_traits[0]:  # every watchpoint asks about the same newcomers
                self._new_traits = subjects, np.array(subjects)
            return np.logical_and.reduce([test(self._new_traits[1]) for test in tests])

        return _Verdicts(self._subjects.values, covered).take

    def _tests(self, selection: Selection) -> Iterator[tuple[str, Callable[[Indices], Mask]]]:
        """Per key that the selection sets: a function from subjects' traits to those that meet it."""
        if selection.nodes:
            included = self._matching(selection.nodes)
            yield "nodes", lambda traits: included.take(traits[:, _NAME])
        if selection.op_types:
            globs = Globs(pattern.lower() for pattern in selection.op_types)
            types = _Verdicts(self._op_types.values, lambda new: [globs.matches(name.lower()) for name in new])
            yield "op_types", lambda traits: types.take(traits[:, _OP_TYPE])
        if selection.classes:
            roles = [Role[name.upper()] for name in selection.classes]
            yield "classes", lambda traits: np.isin(traits[:, _ROLE], roles)
        if selection.graphs:
            yield "graphs", lambda traits: np.isin(traits[:, _GRAPH], selection.graphs)
        if selection.slots:
            yield "slots", lambda traits: np.isin(traits[:, _SLOT], selection.slots)
        if selection.io:
            yield "io", lambda traits: traits[:, _IS_OUTPUT] == (selection.io == "output")
        if selection.exclude:
            excluded = self._matching(selection.exclude)
            yield "exclude", lambda traits: ~excluded.take(traits[:, _NAME])

    def _matching(self, patterns: tuple[str, ...]) -> _Verdicts[Name]:
        if patterns not in self._name_verdicts:
            self._name_verdicts[patterns] = _Verdicts(self._names.values, Patterns(patterns).matching)
        return self._name_verdicts[patterns]

    def explain(self, selection: Selection) -> str | None:
        """Why the selection covers no tensor of the catalog; None if it does cover one."""
        if not self._subjects:  # nothing has been judged since the start
            for tensor_id in range(len(self._catalog.tensors)):
                self._subject(tensor_id, None, Role.UNKNOWN)
        traits = np.array(self._subjects.values)
        met: list[str] = []
        for key, test in self._tests(selection):
            if not (meets := test(traits)).any():
                among = f"of the tensors that match its {' and '.join(met)}, " if met else ""
                return among + self._why_none(key, selection, traits)
            traits = traits[meets]
            met.append(key)
        return None

    def _why_none(self, key: str, selection: Selection, traits: Indices) -> str:
        def present(column: int) -> list[int]:
            return np.unique(traits[:, column]).tolist()  # type: ignore[no-any-return]

        match key:
            case "nodes":
                names = [self._names[index] for index in present(_NAME)]
                scoped = any("/" in pattern or "." in pattern for pattern in selection.nodes)
                spellings = (name.spellings[:2][-1 if scoped and name.in_graph else 0] for name in names)
                nearest = _listing(nearest_names(selection.nodes, spellings))
                no_scopes = "/" in "".join(selection.nodes) and not any(name.in_graph for name in names)
                hint = " (the run has no graph that gives scopes)" if no_scopes else ""
                return f"no node matches {_listing(selection.nodes)}{hint}; the nearest names are {nearest}"
            case "op_types":
                nearest = _listing(nearest_names(selection.op_types, (self._op_types[i] for i in present(_OP_TYPE))))
                return f"none has the op type {_listing(selection.op_types)}; the nearest types are {nearest}"
            case "classes":
                shown = [Role(role).name.lower() for role in present(_ROLE) if role != Role.UNKNOWN]
                cause = f"they are {_listing(shown)}" if shown else "classes come from the graph, which shows none"
                return f"none has the class {_listing(selection.classes)}; {cause}"
            case "graphs":
                return f"none is in graph {_listing(selection.graphs)}; they are in {_listing(present(_GRAPH))}"
            case "slots":
                return f"none has slot {_listing(selection.slots)}; they have {_listing(present(_SLOT))}"
            case "io":
                return f"none is an {selection.io}"
        return f"exclude = {_listing(selection.exclude)} leaves none"


def _listing(items: Sequence[object], most: int = 5) -> str:
    return ", ".join(map(repr, items[:most])) + (", ..." if len(items) > most else "")
