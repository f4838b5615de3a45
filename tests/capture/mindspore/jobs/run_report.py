"""Run one of the scripts in reports/: `run_report.py NAME [graph]`. Its build() returns (model, optimizer, step)."""

import importlib
import sys
from pathlib import Path

import mindspore as ms
from ms_kit import fingerprint

sys.path.append(str(Path(__file__).with_name("reports")))
if "graph" in sys.argv:
    ms.set_context(mode=ms.GRAPH_MODE)
ms.set_seed(0)
model, optimizer, step = importlib.import_module(sys.argv[1]).build()
fingerprint([step(i) for i in range(10)], model, optimizer)
