"""msprobe's own verdict on every step of some dumps: `python -m benchmarks.models.overflow_check OUT DUMP...`.

This is the analysis behind `msprobe overflow_check`, called in one process because the command takes seconds to start.
"""

import json
import sys
import tempfile
from pathlib import Path

from msprobe.overflow_check.analyzer import OverFlowCheck


def blames(dump):
    """Each call that it names, as iteration, rank and record name, in the order of the steps."""
    for step in sorted(Path(dump).glob("step*"), key=lambda path: int(path.name.removeprefix("step"))):
        with tempfile.TemporaryDirectory() as output:
            OverFlowCheck(str(step), output).analyze()
            for result in Path(output).glob("*.json"):
                for rank, calls in json.loads(result.read_text()).items():
                    for call in calls:
                        yield int(step.name.removeprefix("step")), int(rank.removeprefix("rank_")), call["op_name"]


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps({Path(dump).name: list(blames(dump)) for dump in sys.argv[2:]}))
