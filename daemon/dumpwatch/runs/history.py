"""One node's statistics over iterations, from the state database."""

import csv
import io as streams
import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress, groupby, pairwise
from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from dumpwatch import table
from dumpwatch.errors import plain, printable
from dumpwatch.model import Tensor
from dumpwatch.runs import figures
from dumpwatch.runs.reader import RunReader
from dumpwatch.store.schema import BUCKET
from dumpwatch.table import Catalog, Rows
from dumpwatch.watchpoints.patterns import Name, Patterns, flatten, nearest_names

MAX_NAME = 4096
MAX_TENSORS = 64
MAX_POINTS = 100_000
MAX_NEAREST = 10


class Series(Struct, frozen=True, kw_only=True):
    """One tensor on one rank, in columns, oldest first. None is unknown or undefined."""

    tensor: Tensor
    rank: int
    dtype: str
    shape: tuple[int, ...]
    """Of the latest value."""
    execution: list[int]
    iteration: list[int]
    sequence: list[int]
    count: list[int | None]
    nan: list[int | None]
    pos_inf: list[int | None]
    neg_inf: list[int | None]
    zero: list[int | None]
    negative: list[int | None]
    positive: list[int | None]
    min: list[float | None]
    max: list[float | None]
    mean: list[float | None]
    abs_mean: list[float | None]
    sd: list[float | None]
    l2: list[float | None]
    non_finite: list[bool]
    """Whether NaN or infinity is known to be there, also where the source gives no counts."""


class History(Struct, frozen=True, kw_only=True):
    run: str
    series: tuple[Series, ...] = ()
    omitted: int = 0
    """Series that match and were left out, since the answer is limited. A tensor that was not read counts once."""
    nearest: tuple[str, ...] = ()
    problem: str | None = None
    """Why there is no series."""


def query(
    reader: RunReader,
    node: str,
    rank: int | None = None,
    io: str | None = None,
    slot: int | None = None,
    *,
    last: int | None = None,
) -> History:
    """The history of `node`: a name as the dump or the graph spells it, a glob, a part of a single name, or a role.

    `last` keeps only so many of each series' latest points. Any thread may call it.
    """
    tensors = reader.catalog.tensors.values[:]
    wanted = printable(node)[:MAX_NAME]
    ids, nearest, problem = _find(tensors, wanted, reader, rank)
    role = None if any(tensor.node == wanted for tensor in tensors) else figures.spelt(wanted)
    if role in figures.FIGURES and (series := _of_figure(reader, role, rank, last)):
        return History(run=reader.name, series=tuple(series))
    if not ids:
        return History(run=reader.name, nearest=tuple(nearest[:MAX_NEAREST]), problem=problem)
    chosen = [each for each in ids if io in (None, tensors[each].io) and slot in (None, tensors[each].slot)]
    if not chosen:
        slots = sorted({(tensors[each].io, tensors[each].slot) for each in ids})[:MAX_TENSORS]
        return History(run=reader.name, problem=f"{wanted} has only {', '.join(f'{a} {b}' for a, b in slots)}")
    series = []
    room, omitted = MAX_POINTS, len(chosen[MAX_TENSORS:])
    # A bucket at a time, since the store reads whole buckets into memory.
    for _, bucket in groupby(chosen[:MAX_TENSORS], key=lambda each: each // BUCKET):
        group = list(bucket)
        if room <= 0:
            omitted += len(group)
        elif rank is None or 0 <= rank < 1 << 63:
            for points, rows in split(*reader.history(group, rank)):
                if room <= 0:
                    omitted += 1
                    continue
                latest = slice(max(len(rows) - min(last or MAX_POINTS, MAX_POINTS), 0), None)
                series.append(series_of(reader.catalog, points[latest], rows[latest]))
                room -= len(series[-1].iteration)
    if not series:
        where = "" if rank is None else f" on rank {rank}"
        return History(run=reader.name, problem=f"the history holds no value of {wanted}{where}")
    series.sort(key=lambda each: (each.tensor.node, each.tensor.graph, each.tensor.io, each.tensor.slot, each.rank))
    return History(run=reader.name, series=tuple(series), omitted=omitted)


def _of_figure(reader: RunReader, name: str, rank: int | None, last: int | None) -> list[Series]:
    """Each rank has a graph of its own, since the stages of a pipeline hold different parts of the model."""
    series = []
    for own in [each for each in reader.ranks() if rank in (None, each)][:MAX_TENSORS]:
        graph = reader.graph(own)
        if tensors := figures.tensors_for(graph, name):
            latest = slice(-min(last or MAX_POINTS, MAX_POINTS), None)
            points, rows = (part[latest] for part in figures.figure(reader, name, tensors, own))
            if len(rows):
                found = series_of(reader.catalog, points, rows)
                tensor = found.tensor if name == "loss" else Tensor(0, "", name, "output", 0)
                series.append(replace(found, tensor=tensor, dtype=figures.LAYOUT.dtype, shape=figures.LAYOUT.shape))
    return series


def _find(
    tensors: Sequence[Tensor], wanted: str, reader: RunReader, rank: int | None
) -> tuple[list[int], list[str], str]:
    """The numbers of the tensors that are meant, or else the nearest names and what went wrong."""
    if exact := [number for number, tensor in enumerate(tensors) if tensor.node == wanted]:
        return exact, [], ""
    wanted = wanted.strip()
    ranks = reader.ranks()
    graph = reader.graph(rank if rank is not None and rank in ranks else ranks[0]) if ranks else None
    role = figures.spelt(wanted)
    if graph and role and (playing := figures.tensors_for(graph, role)):
        return [number for number in playing if number < len(tensors)], [], ""
    numbers: dict[Name, list[int]] = {}
    for number, tensor in enumerate(tensors):
        name = Name.of(tensor.node, tensor.op_type, graph.full_name(number) if graph else None)
        numbers.setdefault(name, []).append(number)
    found = list(compress(numbers, Patterns((wanted,)).matching(list(numbers))))
    if not found and wanted:
        part = flatten(wanted).lower()
        found = [name for name in numbers if part in flatten(name.spellings[0]).lower()]
        found = found or [name for name in numbers if any(part in flatten(each).lower() for each in name.spellings)]
        nodes = sorted({name.spellings[0] for name in found}, key=lambda node: (len(node), node))
        if len(nodes) > 1 and not role:
            return [], nodes, f"{wanted} is part of {len(nodes)} names; give one of them, or a glob with *"
    if found and not (role and len(found) > 1):
        return sorted(number for name in found for number in numbers[name]), [], ""
    if not tensors:
        return [], [], "no tensor has been checked yet"
    lacks = f", and the run does not show the {role.replace('_', ' ')}" if role else ""
    return [], nearest_names([wanted], (tensor.node for tensor in tensors)), f"no node is named {wanted}{lacks}"


def split(points: Rows, rows: Rows) -> Iterator[tuple[Rows, Rows]]:
    """By tensor and rank, each in the order given."""
    order = np.lexsort((points["rank"], rows["tensor"]))
    tensors, ranks = rows["tensor"][order], points["rank"][order]
    edges = ((tensors[1:] != tensors[:-1]) | (ranks[1:] != ranks[:-1])).nonzero()[0] + 1
    for start, end in pairwise([0, *edges.tolist(), len(order)] if len(order) else []):
        yield points[order[start:end]], table.pick(rows, order[start:end])


def series_of(catalog: Catalog, points: Rows, rows: Rows) -> Series:
    """`points` has the rank, execution and iteration of each row."""
    layout = catalog.layouts[rows["layout"][-1]]
    return Series(
        tensor=catalog.tensors[rows["tensor"][0]],
        rank=int(points["rank"][0]),
        dtype=layout.dtype,
        shape=layout.shape,
        execution=points["execution"].tolist(),
        iteration=points["iteration"].tolist(),
        sequence=rows["sequence"].tolist(),
        non_finite=(rows["flags"] & table.NON_FINITE != 0).tolist(),
        **{name: _column(rows[name], whole=name in table.COUNTS) for name in table.STATISTICS},
    )


def _column(values: NDArray[np.float64], whole: bool) -> list[Any]:
    """`table.finite` for a whole column."""
    unknown = np.isnan(values)
    limit = 2.0**62 if whole else sys.float_info.max
    known = np.where(unknown, 0, values).clip(-limit, limit)
    column: list[Any] = (known.astype(np.int64) if whole else known).tolist()
    for index in unknown.nonzero()[0].tolist():
        column[index] = None
    return column


def as_csv(histories: Iterable[History]) -> str:
    """One line for each value. An empty cell is unknown."""
    text = streams.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    columns = ("execution", "iteration", "sequence", *table.STATISTICS, "non_finite")
    writer.writerow(("run", "node", "graph", "io", "slot", "rank", *columns))
    for history in histories:
        for series in history.series:
            tensor = series.tensor
            start = (_cell(history.run), _cell(tensor.node), tensor.graph, tensor.io, tensor.slot, series.rank)
            values = zip(*(getattr(series, name) for name in columns), strict=True)
            writer.writerows((*start, *numbers, int(non_finite)) for *numbers, non_finite in values)
    return text.getvalue()


def _cell(name: str) -> str:
    """A spreadsheet would run a name that starts like a formula."""
    name = plain(name)
    return f"'{name}" if name.lstrip().startswith(("=", "+", "-", "@")) else name
