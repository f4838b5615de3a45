"""Run one of the scripts in reports/: `run_report.py NAME`.

Its build() returns (model, optimizer, step), and step(i) runs one whole step. It may set STEPS and RANKS.
"""

import importlib.util
import sys
from pathlib import Path

import torch
from kit import fingerprint, on_ranks


def train(rank):
    torch.manual_seed(0)
    model, _, step = case.build()
    losses = [step(i).detach() for i in range(getattr(case, "STEPS", 12))]
    fingerprint(model, losses)


spec = importlib.util.spec_from_file_location("case", Path(__file__).with_name("reports") / f"{sys.argv[1]}.py")
case = importlib.util.module_from_spec(spec)
spec.loader.exec_module(case)
on_ranks(train, getattr(case, "RANKS", 1))
