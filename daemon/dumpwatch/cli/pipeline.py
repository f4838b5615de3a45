"""`dumpwatch pipeline`."""

from typing import TYPE_CHECKING

import click

from dumpwatch.cli.output import json_option, plain, print_json

if TYPE_CHECKING:
    from dumpwatch.pipeline import RankPipeline

_HEADLINES = {"keeps_up": "the pipeline keeps up", "unknown": "too little evidence for a verdict"}


@click.command("pipeline")
@click.argument("folder", metavar="DIR", type=click.Path())
@json_option
@click.pass_context
def command(ctx: click.Context, folder: str, as_json: bool) -> None:
    """Show a data pipeline's rates, queue fill and slow stage.

    DIR holds MindSpore's profiling files or the probe's counter files. The exit status is 3 if one is unreadable.
    """
    from dumpwatch.pipeline.survey import survey

    found = survey(folder)
    if as_json:
        print_json(found)
    elif found.ranks:
        click.echo("\n\n".join("\n".join(map(plain, _lines(rank))) for rank in found.ranks))
    for file in found.unreadable:
        click.echo(plain(f"dumpwatch: cannot read {file.path}: {file.reason}"), err=True)
    ctx.exit(3 if found.unreadable else 0)


def _lines(rank: "RankPipeline") -> list[str]:
    slow = next((op for op in rank.ops if rank.bottleneck and op.op_id == rank.bottleneck.op_id), None)
    headline = f"the slow stage is {slow.title}" if slow else _HEADLINES[rank.verdict]
    table = [("stage", "workers", "rows", "rows/s", "queue", "busy")] + [
        (
            "  " * op.depth + plain(op.title),
            str(op.num_workers),
            "-" if op.rows is None else f"{op.rows:,}",
            "-" if op.rate is None else f"{op.rate:,.1f}" if op.rate >= 1 else f"{op.rate:.2g}",
            "-" if op.queue_fill is None else f"{op.queue_fill:.0%}",
            "-" if op.busy_share is None else f"{op.busy_share:.0%}",
        )
        for op in rank.ops
    ]
    columns = [
        [cell.rjust(max(map(len, column))) if index else cell.ljust(max(map(len, column))) for cell in column]
        for index, column in enumerate(zip(*table, strict=True))
        if set(column[1:]) != {"-"}
    ]
    marks = ["", *("  <- slow" if op is slow else "" for op in rank.ops)]
    rows = ["  " + "  ".join(cells) + mark for *cells, mark in zip(*columns, marks, strict=True)]
    advice = [f"Remedy: {rank.remedy}"] if rank.remedy else []
    return [f"Rank {rank.rank} ({rank.path}): {headline}", "", *rows, "", rank.evidence, *advice, *rank.notes]
