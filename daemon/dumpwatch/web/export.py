"""The page as one file, for `check --html`. It holds as much history as fits a size that can be mailed."""

import base64
import gzip
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import numpy as np

from dumpwatch import table, verdicts
from dumpwatch.errors import ConfigError, DumpwatchError
from dumpwatch.model import Incident
from dumpwatch.pipeline import PipelineStatus
from dumpwatch.pipeline.survey import survey
from dumpwatch.runs import WHEN, RunReader, RunView, StepHeader, history
from dumpwatch.table import Rows
from dumpwatch.web import assets, curves, page, series, spread, weights, wording

MAX_TENSORS = 100_000
MAX_POINTS = 200_000
MAX_POINTS_OF_NOTE = 20_000
"""For the loss and the origins, which get a longer history than the other tensors; or for all that a log holds."""
MAX_MAPS = 4
"""Of incidents. As many ranks have their curves, weights and latest steps."""
MAX_READ = 1_000_000
"""Logged values that are in memory at once."""


def write(view: RunView, file: str) -> None:
    save(render(view), file)


def save(html: str, file: str) -> None:
    """Raises ConfigError if the file cannot be written."""
    try:
        with open(file, "w", encoding="utf-8", newline="") as stream:
            stream.write(html)
    except OSError as error:
        raise ConfigError(f"--html {file}: {error.strerror}; name a file in a folder that can be written") from error


def render(view: RunView) -> str:
    status, reader = view.status, view.reader
    assert reader
    incidents = [each for each in verdicts.by_urgency(status.incidents) if wording.is_of_values(each)]
    incidents.sort(key=lambda each: each.severity != "critical")
    with_loss = [each.rank for each in status.ranks if verdicts.latest(each.trends, "loss") is not None]
    at_fault = [each.rank for each in incidents]
    ranks = list(dict.fromkeys([*at_fault[:1], *with_loss[:1], *at_fault, *(each.rank for each in status.ranks)]))
    # By the path and the query with which the page would ask a daemon.
    parts: dict[str, object] = {
        f"curves?rank={rank}": curves.in_detail(reader, rank, status.incidents) for rank in ranks[:MAX_MAPS]
    }
    if not reader.has_only_logs():
        lead = page.focus_of(status, live=False)
        parts |= {f"map?incident={each.id}": spread.draw(reader, each.rank, each) for each in incidents[:MAX_MAPS]}
        parts |= {f"map?rank={rank}": spread.draw(reader, rank, None) for rank in ranks[:MAX_MAPS]}
        parts |= {f"weights?rank={rank}": weights.draw(reader, rank, lead) for rank in ranks[:MAX_MAPS]}
    histories = _logged(view, ranks[:MAX_MAPS]) if reader.has_only_logs() else _histories(view, ranks, incidents)
    data = {"tensors": series.listing(view, 0, MAX_TENSORS), "series": dict(histories), "parts": parts}
    return page.report(view, _pipeline(view), embed(msgspec.json.encode(data), "page.js"))


def embed(data: bytes, script_name: str, libraries: Sequence[str] = ()) -> dict[str, object]:
    """All that a template needs to make a page that stands alone, with this JSON in it."""
    style, script = assets.read("page.css"), assets.read(script_name)
    others = {name: assets.read(f"{name}.js") for name in libraries}
    scripts = " ".join(map(assets.digest, (script, *others.values())))
    return {
        "policy": assets.policy(scripts, assets.digest(style), "img-src data:"),
        "style": style.decode(),
        "script": script.decode(),
        "icon": base64.b64encode(assets.read("icon.svg")).decode(),
        "packed": {name: _pack(content) for name, content in {"data": data, **others}.items()},
    }


def _pack(content: bytes) -> str:
    return base64.b64encode(gzip.compress(content, 4, mtime=0)).decode()


def _pipeline(view: RunView) -> PipelineStatus:
    try:
        found = survey(view.root)
    except DumpwatchError:
        return PipelineStatus()  # most dumps have no profiling file
    return PipelineStatus(tuple(found.ranks), unreadable=tuple(found.unreadable))


def _logged(view: RunView, ranks: Sequence[int]) -> Iterator[tuple[int, Any]]:
    """Most of a log's steps are stored in bulk, so it is thinned tag by tag."""
    reader = view.reader
    assert reader
    tags = min(len(reader.catalog.tensors), MAX_TENSORS)
    limit = max(MAX_POINTS_OF_NOTE // tags, 100)
    batches = np.array_split(np.arange(tags), min(tags, 1 + view.status.checked.tensors // MAX_READ))
    for rank in ranks:
        kept: list[tuple[Rows, Rows]] = [(np.zeros(0, WHEN), table.blank(0))]
        totals = {}
        for points, rows in (one for batch in batches for one in history.split(*reader.history(batch.tolist(), rank))):
            kept.append(series.thinned(points, rows, limit))
            totals[int(rows["tensor"][0])] = len(rows)
        points, rows = np.concatenate([each for each, _ in kept]), table.join(each for _, each in kept)
        yield rank, series.columns(reader.catalog, points, rows) | {"totals": totals}


def _histories(view: RunView, ranks: Sequence[int], incidents: Sequence[Incident]) -> Iterator[tuple[int, Any]]:
    """The first rank, thinned if need be, and then those that fit whole."""
    reader, room = view.reader, MAX_POINTS
    assert reader
    for rank in ranks:
        heads = [head for _, head in reader.steps(rank)]
        whole = sum(head.rows for head in heads) <= room
        if not whole and rank != ranks[0]:
            return
        own = [each for each in incidents if each.rank == rank]
        chosen = heads if whole else _thinned(heads, own, room)
        room -= sum(head.rows for head in chosen)
        steps = [reader.rows(head.id)[:MAX_POINTS] for head in chosen]
        points = np.array([(head.id, rank, head.execution, head.iteration) for head in chosen], WHEN)
        points, rows = points.repeat([len(step) for step in steps]), table.join(steps)
        if not whole and (noted := _of_note(reader, rank, own)):
            others = ~np.isin(rows["tensor"], noted)
            their_points, their_rows = (part[-MAX_POINTS_OF_NOTE:] for part in reader.history(noted, rank))
            points, rows = np.concatenate([points[others], their_points]), table.join([rows[others], their_rows])
        order = rows["tensor"].argsort(kind="stable")  # like values side by side pack smaller
        kept = {"steps": len(chosen), "steps_in_all": len(heads)}
        yield rank, series.columns(reader.catalog, points[order], table.pick(rows, order)) | kept


def _thinned(heads: Sequence[StepHeader], incidents: Sequence[Incident], room: int) -> list[StepHeader]:
    """Half of the room goes to the steps nearest an incident's beginning or the end, and half to an even spread."""
    onsets = {(each.execution, each.iteration) for each in incidents[:MAX_MAPS]}
    marks = [index for index, head in enumerate(heads) if (head.execution, head.iteration) in onsets]
    distances = np.abs(np.arange(len(heads))[:, None] - np.array(marks or [len(heads) - 1])).min(axis=1)
    count = max(1, room // max(head.rows for head in heads))
    spread = np.linspace(0, len(heads) - 1, count // 2).round().astype(int).tolist()
    return [heads[index] for index in sorted({*distances.argsort(kind="stable")[: (count + 1) // 2].tolist(), *spread})]


def _of_note(reader: RunReader, rank: int, incidents: Sequence[Incident]) -> list[int]:
    origins = {each.node for each in incidents[:MAX_MAPS]}
    noted = [n for n, each in enumerate(reader.catalog.tensors.values) if each.node in origins and each.io == "output"]
    loss = reader.graph(rank).loss()
    return noted[:MAX_MAPS] + ([] if loss is None else [loss])
