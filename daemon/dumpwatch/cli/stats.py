"""`dumpwatch stats`: the statistics of tensors, printed as they are measured."""

import itertools
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import click

from dumpwatch.cli.output import json_option
from dumpwatch.errors import plain, plain_json, printable

if TYPE_CHECKING:
    from dumpwatch.model import Statistics, Tensor

_BATCH = 4096
_MAX_WORKERS = 8
_COLUMNS = ("min", "max", "mean", "sd", "l2", "zero", "nan", "pos_inf", "neg_inf")
_SIGNS = {"nan": "nan", "pos_inf": "+inf", "neg_inf": "-inf"}


class _Entry(NamedTuple):
    folder: str
    path: str
    tensor: "Tensor"
    values: "Statistics"


@click.command("stats")
@click.argument("path", type=click.Path(readable=False))
@json_option
@click.pass_context
def command(context: click.Context, path: str, as_json: bool) -> None:
    """Print the statistics of a tensor file, or of every tensor below a folder.

    Reads .npy, .pt and Ascend operator files, statistic.csv and dump.json. The status is 3 if a file is unreadable or
    there is no tensor.
    """
    survey = _Survey(path)
    batches = survey.batches()
    # Nothing is printed until the path has proved to exist.
    first = list(itertools.islice(batches, 2))
    if as_json:
        _print_json(itertools.chain(first, batches))
    elif len(first) == len(first[0] if first else ()) == 1:
        _print_one(first[0][0])
    else:
        _print_tables(itertools.chain(first, batches))
    if not first and not survey.problems:
        kinds = ".npy, .pt or Ascend operator files, statistic.csv or dump.json"
        survey.complain(path, f"no tensor found; expected {kinds}")
    if survey.problems:
        context.exit(3)


class _Survey:
    def __init__(self, path: str) -> None:
        self.path, self.root, self.is_folder = path, os.path.abspath(path), os.path.isdir(path)
        self.problems = 0

    def complain(self, path: str, reason: str) -> None:
        self.problems += 1
        click.echo(plain(printable(f"dumpwatch: {path}: {reason}")), err=True)

    def as_typed(self, path: str) -> str:
        """An absolute path, beginning as the argument does."""
        typed, root = (self.path, self.root) if self.is_folder else map(os.path.dirname, (self.path, self.root))
        return printable(os.path.join(typed, path.removeprefix(root).lstrip(os.sep)))

    def batches(self) -> Iterator[list[_Entry]]:
        """The readable tensors, never none and never of two folders."""
        import numpy as np

        from dumpwatch import table
        from dumpwatch.sources.survey import records_below
        from dumpwatch.tensorfiles.jobs import Job, fill_in
        from dumpwatch.tensorfiles.measure import measure

        catalog, workers = table.Catalog(), min(os.cpu_count() or 1, _MAX_WORKERS)
        for folder, records in records_below(self.path, catalog):
            for name, problem in records.problems.items():
                self.complain(self.as_typed(os.path.join(folder, name)), problem.reason)
            shown = self.as_typed(folder)
            for start in range(0, len(records.files), _BATCH):
                rows, files = records.rows[start : start + _BATCH], records.files[start : start + _BATCH]
                job = Job(files, rows, np.ones(len(files), np.bool_))
                failed, _ = fill_in(job, lambda job: measure(job, workers), catalog)
                source = "" if all(files) else self._statistics_file(folder)
                entries = []
                for index, (row, file) in enumerate(zip(rows, files, strict=True)):
                    if index in failed:
                        self.complain(self.as_typed(file), failed[index].reason)
                        continue
                    values = table.statistics(row, catalog.layouts[row["layout"]])
                    entries.append(_Entry(shown, self.as_typed(file or source), catalog.tensors[row["tensor"]], values))
                if entries:
                    yield entries

    def _statistics_file(self, folder: str) -> str:
        """Where the rows come from that have no tensor file."""
        from dumpwatch.sources import known

        paths = [os.path.join(folder, name) for source in known.SOURCES for name in source.statistics_files]
        return next(filter(os.path.exists, paths), folder) if self.is_folder else self.root


def _print_json(batches: Iterator[list[_Entry]]) -> None:
    import msgspec

    separator = b"[\n"
    for batch in batches:
        objects = (
            {"path": path, "node": tensor.node, "io": tensor.io, "slot": tensor.slot, **msgspec.structs.asdict(values)}
            for _, path, tensor, values in batch
        )
        click.echo(separator + plain_json(b",\n".join(map(msgspec.json.encode, objects))), nl=False)
        separator = b",\n"
    click.echo(b"[]" if separator == b"[\n" else b"\n]")


def _print_one(entry: _Entry) -> None:
    from dumpwatch.table import STATISTICS

    click.echo(plain(entry.path))
    cells = {"dtype": plain(entry.values.dtype), "shape": _shape(entry.values)}
    for name, cell in (cells | {name: _cell(entry.values, name, digits=9) for name in STATISTICS}).items():
        click.echo(f"  {name:<9} {cell}")


def _print_tables(batches: Iterator[list[_Entry]]) -> None:
    """Laid out by hand: a table library takes a millisecond for each row, and a dump has millions."""
    header = ["dtype", "shape", *(_SIGNS.get(name, name) for name in _COLUMNS), "tensor"]
    for number, batch in enumerate(batches):
        lines = [header]
        for _, _, tensor, values in batch:
            name = f"{tensor.node} {tensor.label or f'{tensor.io}.{tensor.slot}'}"
            numbers = (_cell(values, column, digits=4) for column in _COLUMNS)
            lines.append([plain(values.dtype), _shape(values), *numbers, plain(name)])
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        pattern = "  ".join(f"{{:{'<' if index < 2 else '>'}{width}}}" for index, width in enumerate(widths[:-1]))
        text = "\n".join(f"{pattern.format(*line)}  {line[-1]}" for line in lines)
        click.echo("\n" * bool(number) + click.style(plain(batch[0].folder or "."), bold=True) + "\n" + text)


def _shape(values: "Statistics") -> str:
    return "x".join(map(str, values.shape)) or "scalar"


def _cell(values: "Statistics", name: str, digits: int) -> str:
    value = getattr(values, name)
    if value is None:
        return "some" if _SIGNS.get(name) in values.non_finite else "-"
    return f"{value:,}" if isinstance(value, int) else f"{value:.{digits}g}"
