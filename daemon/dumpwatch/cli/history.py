"""`dumpwatch history`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from dumpwatch.cli.client import Client, client_options
from dumpwatch.cli.output import json_option, plain, print_json
from dumpwatch.errors import DumpwatchError

if TYPE_CHECKING:
    from dumpwatch.runs.history import History, Series

COLUMNS = ("min", "max", "mean", "abs_mean", "sd", "l2", "zero", "nan", "pos_inf", "neg_inf")
TABLE_ROWS = 20
WIDTH = 60
BARS = "▁▂▃▄▅▆▇█"

_NUMBER = click.IntRange(0, 10**9)


@click.command("history")
@click.argument("node")
@click.option("--run", metavar="NAME", help="Only this run.")
@click.option("--rank", type=_NUMBER)
@click.option("--io", type=click.Choice(["input", "output"], case_sensitive=False))
@click.option("--slot", type=_NUMBER)
@click.option(
    "--last", type=click.IntRange(1, 10**6), help=f"Only the latest values.  [default: {TABLE_ROWS} in a table]"
)
@click.option("--format", "form", type=click.Choice(["table", "sparkline", "json", "csv"], case_sensitive=False))
@json_option
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@click.option("--sparkline", is_flag=True, help="Print only the sparklines.")
@click.option("--state-dir", type=click.Path(path_type=Path, readable=False), help="Read a stopped daemon's state.")
@client_options
def command(
    run: str | None,
    form: str | None,
    as_json: bool,
    as_csv: bool,
    sparkline: bool,
    state_dir: Path | None,
    client: Client,
    **query: Any,
) -> None:
    """One node's statistics over the iterations.

    NODE is a name as the dump or the graph spells it, a glob, or a part of a single name. It may also be a role:
    loss, gradient_norm, weight_norm, loss_scale, learning_rate, weights, gradients, activations, batch,
    optimizer_state or running_statistics.
    """
    from dumpwatch.runs import history

    flags = {"json": as_json, "csv": as_csv, "sparkline": sparkline, form: bool(form)}
    form, *others = [name for name, given in flags.items() if given] or ["table"]
    if others:
        raise DumpwatchError(f"{form} and {others[0]} are both asked for; choose one format")
    if state_dir:
        answers = _stored(state_dir, run, query)
    else:
        answers = client.get("/api/v1/history", dict[str, list[history.History]], run=run, **query).get("runs", [])
    found = [each for each in answers if each.series]
    if not found:
        raise DumpwatchError("; ".join(map(_why_none, answers[:3])) or "no run is watched yet")
    if form == "json":
        print_json({"runs": found})
    elif form == "csv":
        click.echo(history.as_csv(found), nl=False)
    else:
        blocks = [
            [f"{plain(answer.run)}: {title(series)}", *sparklines(series)]
            + (list(table(series, query["last"] or TABLE_ROWS)) if form == "table" else [])
            for answer in found
            for series in answer.series
        ]
        click.echo("\n\n".join("\n".join(lines) for lines in blocks))
    if omitted := sum(each.omitted for each in found):
        click.echo(f"dumpwatch: {omitted:,} more series match; narrow NODE, or give --rank, --io or --last", err=True)


def _why_none(answer: History) -> str:
    return f"{answer.run}: {answer.problem}" + (f" (nearest: {', '.join(answer.nearest)})" if answer.nearest else "")


def _stored(state: Path, run: str | None, query: dict[str, Any]) -> list[History]:
    from dumpwatch.runs import history
    from dumpwatch.runs.stored import stored

    with stored(state, run) as readers:
        return [history.query(reader, **query) for reader in readers]


def title(series: Series) -> str:
    tensor = series.tensor
    graph, label = f", graph {tensor.graph}" if tensor.graph else "", f" ({tensor.label})" if tensor.label else ""
    layout = f"{series.dtype} {list(series.shape)}"
    return plain(f"{tensor.node} {tensor.io} {tensor.slot}{label}, rank {series.rank}{graph}, {layout}")


def sparklines(series: Series) -> Iterator[str]:
    yield f"  {len(series.iteration):,} values, iterations {series.iteration[0]} to {series.iteration[-1]}"
    for name in ("min", "max", "mean", "l2"):
        values = getattr(series, name)
        if (known := [value for value in values if value is not None]) or name == "max":
            extent = f"{min(known):.4g} to {max(known):.4g}" if known else ""
            yield f"  {name:<5}{spark(values, series.non_finite)}  {extent}".rstrip()


def spark(values: Sequence[float | None], non_finite: Sequence[bool]) -> str:
    """Each bar is the most extreme of its values, so that no spike is lost. `!` is NaN or infinity."""
    known = sorted(value for value in values if value is not None) or [0.0]
    # Linear around the usual magnitude, and logarithmic far from it, or a blow-up would flatten all before it.
    unit = max(abs(known[len(known) // 2]), abs(known[0]) * 1e-300, abs(known[-1]) * 1e-300) or 1.0
    low, middle, high = (math.asinh(known[at] / unit) for at in (0, len(known) // 2, -1))
    bars, width = [], min(len(values), WIDTH)
    for index in range(width):
        span = slice(index * len(values) // width, (index + 1) * len(values) // width)
        levels = [math.asinh(value / unit) for value in values[span] if value is not None]
        level = max(levels, key=lambda level: abs(level - middle), default=low)
        height = round((level - low) / (high - low) * (len(BARS) - 1)) if high > low else 0
        bars.append("!" if any(non_finite[span]) else BARS[height] if levels else "·")
    return "".join(bars)


def table(series: Series, length: int) -> Iterator[str]:
    """The latest values, in the columns that the source fills."""
    names = [*(["execution"] if any(series.execution) else []), "iteration"]
    names += [name for name in COLUMNS if any(value is not None for value in getattr(series, name)[-length:])]
    columns = [[name, *map(_number, getattr(series, name)[-length:])] for name in names]
    widths = [max(map(len, column)) for column in columns]
    marks = ["", *("  not finite" if each else "" for each in series.non_finite[-length:])]
    for mark, *cells in zip(marks, *columns, strict=True):
        yield "".join(f"  {cell:>{width}}" for cell, width in zip(cells, widths, strict=True)) + mark


def _number(value: float | None) -> str:
    return "-" if value is None else str(value) if isinstance(value, int) else f"{value:.4g}"
