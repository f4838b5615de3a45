"""The settings under which MindSpore's own dump catches a compiled step in a rerun."""

from __future__ import annotations

import json
import os


class Runs:
    """The dump numbers the runs of graphs in one process, so it knows nothing of a resume or of micro-batches."""

    def __init__(self) -> None:
        self.graphs = 0
        """All that have begun."""
        self.training = 0
        """Those that hold an update."""
        self.sunk = 0
        """The steps beyond the first, of calls that made several."""

    def advice(self, folder: str, ranks: int) -> str:
        """For the latest run. Some other graphs move the dump's count on and some do not, so they widen the range."""
        first, last = self.training - 1, self.graphs + self.sunk - 1
        common = {
            "dump_mode": 0,
            "path": _without_dots(folder),
            "net_name": "Net",
            "iteration": str(first) if first == last else f"{first}-{last}",
            "input_output": 0,
            "kernels": [],
            "support_device": list(range(min(max(ranks, 8), 16))),
        }
        settings = json.dumps(
            {"common_dump_settings": common, "e2e_dump_settings": {"enable": True, "trans_flag": True}}
        )
        how = f"with MINDSPORE_DUMP_CONFIG naming a file that holds {settings}"
        return f"Or start it as it was started, {how}, and check that dump."


def _without_dots(folder: str) -> str:
    """Beside the capture. MindSpore refuses a path that holds a dot, so it may have to be further up."""
    head, dot, _ = folder.partition(".")
    return os.path.join(os.path.dirname(head), "mindspore_dump") if dot else f"{folder}_dump"
