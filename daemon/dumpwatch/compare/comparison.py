"""Reads two runs, and takes their steps in order until one really differs."""

import contextlib
from collections.abc import Callable

import numpy as np
from msgspec.structs import replace

from dumpwatch import config
from dumpwatch.compare import conclusion, timeline
from dumpwatch.compare.findings import Findings
from dumpwatch.compare.lane import Lane, Lead, Losses
from dumpwatch.compare.recording import Recording, value_at
from dumpwatch.compare.result import Report
from dumpwatch.model import RunStatus
from dumpwatch.runs import finished

Progress = Callable[[str, int, int], None]
"""Is told what is being done, how much of it is done, and how much there is."""

HISTORY = config.History(max_bytes="64 GiB")
"""It lies in a temporary file, and the earliest steps matter most here."""


def compare(
    base: str, other: str, workers: int = 2, progress: Progress = lambda *_: None, detail: bool = False
) -> Report:
    """`detail` asks for a line for each tensor of one step. Raises ConfigError."""
    settings = replace(config.load(None), workers=workers, history=HISTORY)
    for folder in (base, other):
        finished.require_folder(folder)
    with contextlib.ExitStack() as stack, np.errstate(all="ignore"):

        def read(folder: str, name: str) -> Recording:
            def tell(status: RunStatus) -> None:
                progress(f"Reading {name}", status.checked.tensors, status.checked.tensors + status.backlog)

            return Recording(stack.enter_context(finished.check(folder, settings, progress=tell)).view)

        findings = Findings(read(base, "BASE"), read(other, "OTHER"))
        if findings.ranks:
            findings.offset = timeline.offset(findings.base, findings.other, findings.ranks[0])
            if findings.base.has_tensors and findings.other.has_tensors:
                _follow(findings, workers, progress)
        return conclusion.report(findings, detail)


def _follow(findings: Findings, workers: int, progress: Progress) -> None:
    base, other, offset = findings.base, findings.other, findings.offset
    other_ranks = len(base.heads) != len(other.heads)
    lanes = {ranks: Lane(other_ranks, workers) for ranks in findings.ranks}
    common = {
        (ours, theirs): {each for each in base.heads[ours] if each + offset in other.heads[theirs]}
        for ours, theirs in lanes
    }
    lasts = {ranks: max(own, default=None) for ranks, own in common.items()}
    iterations = sorted(set().union(*common.values()))
    for done, iteration in enumerate(iterations):
        progress("Comparing", done, len(iterations))
        leads: list[tuple[Lane, Lead]] = []
        for (ours, theirs), lane in lanes.items():
            if iteration not in common[ours, theirs]:
                continue
            losses = Losses(
                value_at(base.curve(None if other_ranks else ours), "loss", iteration),
                value_at(other.curve(None if other_ranks else theirs), "loss", iteration + offset),
            )
            steps = base.step(ours, iteration), other.step(theirs, iteration + offset)
            lead = lane.advance(*steps, losses, iteration == lasts[ours, theirs])
            findings.count(lane)
            leads += [(lane, lead)] if lead else []
        if leads:
            findings.lead = min(leads, key=lambda each: (each[1].seen.base.iteration, each[1].stage, each[1].row))
            return
