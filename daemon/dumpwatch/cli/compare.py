"""`dumpwatch compare`."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from dumpwatch import amounts
from dumpwatch.cli.output import json_option, plain, print_json, progress_bar

if TYPE_CHECKING:
    from dumpwatch.compare import Comparison

MAX_NAMES = 3


@click.command("compare")
@click.argument("base", type=click.Path(readable=False))
@click.argument("other", type=click.Path(readable=False))
@json_option
@click.option("--html", type=click.Path(dir_okay=False), help="Also write the comparison as one web page.")
@click.option("--workers", type=click.IntRange(1, 256), default=2, show_default=True, help="Threads that read tensors.")
def command(base: str, other: str, as_json: bool, html: str | None, workers: int) -> None:
    """Find the first place where two runs really differ.

    BASE and OTHER are folders of dumps, captures or logs. Exits with 0 if they differ by no more than rounding, 1 if
    there is a real difference, 2 for bad usage, and 3 if too little could be matched or read to say.
    """
    from msgspec.structs import asdict

    from dumpwatch.compare import compare
    from dumpwatch.compare.result import EXIT_STATUS

    with progress_bar() as progress:
        report = compare(base, other, workers, progress, detail=html is not None)
    if as_json:
        print_json({"version": 1, **asdict(report.comparison)})
    else:
        click.echo("\n".join(map(plain, _lines(report.comparison))))
    if html:
        from dumpwatch.compare import page

        page.write(report, html)
    sys.exit(EXIT_STATUS[report.comparison.verdict])


def _lines(found: Comparison) -> Iterator[str]:
    counted = amounts.count(found.matched, "point" if found.compared == "curves" else "tensor")
    extent = f"{amounts.count(found.iterations, 'iteration')}, {amounts.count(len(found.ranks), 'rank')}"
    yield (
        f"Compared {counted} by their {'values' if found.compared == 'curves' else found.compared},"
        f" {extent}; {found.unmatched:,} unmatched"
    )
    for name, nodes in (("BASE", found.unmatched_nodes), ("OTHER", found.other_unmatched_nodes)):
        if nodes:
            more = f" and {len(nodes) - MAX_NAMES:,} more" if len(nodes) > MAX_NAMES else ""
            yield f"Only in {name}: {', '.join(nodes[:MAX_NAMES])}{more}"
    yield from found.notes
    yield ""
    if not (first := found.first):
        yield f"{found.verdict.upper()}: {found.summary}"
        return
    yield f"DIFFERENT: iteration {first.iteration}, rank {first.rank}, cause: {first.cause}"
    yield f"  {first.summary}"
    for name, node, source, own in (
        ("BASE ", first.node, first.source, first.user_source),
        ("OTHER", first.other_node, first.other_source, first.other_user_source),
    ):
        yield f"  {name}  {node}{f'  at {source}' if source else ''}{f', from {own}' if own and own != source else ''}"
    yield from (f"  {each}" for each in (first.growth, first.advice) if each)
