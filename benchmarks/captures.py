"""Captures of any length and number of ranks, made by repeating the steps of one real job."""

import itertools
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import COMMAND
from dumpwatch.capture import format
from dumpwatch.capture.encoder import frame
from dumpwatch.capture.writer import PART_BYTES

REAL_STEPS, REPEATED = 384, 256


class Recording:
    """The frames of `peers/deep_job.py`."""

    def __init__(self, python: str, folder: Path) -> None:
        if not folder.exists():
            job = [python, Path(__file__).parent / "peers/deep_job.py", str(REAL_STEPS), "0"]
            subprocess.run([*COMMAND, "capture", folder, "--no-watch", "--", *job], check=True)
        data = next(folder.rglob(format.FILE)).read_bytes()
        self.opening, offset = data[: format.FIRST_LINE_BYTES], format.FIRST_LINE_BYTES
        """All that a part needs before its first step."""
        self.steps: list[bytes] = []
        while offset < len(data):
            kind, length, _ = format.FRAME.unpack_from(data, offset)
            start, offset = offset + format.FRAME.size, offset + format.FRAME.size + length
            if kind == format.STEP:
                self.steps.append(data[start:offset])
            else:
                self.opening += frame(kind, data[start:offset])

    def write(self, root: Path, rank: int = 0) -> Iterator[None]:
        """Each turn appends one step."""
        contents = enumerate(itertools.chain(self.steps, itertools.cycle(self.steps[-REPEATED:])))
        for first, content in contents:
            folder = root / f"launch_0_00000000/rank_{rank}/from_{first}"
            folder.mkdir(parents=True)
            with open(folder / format.FILE, "wb", buffering=0) as file:
                file.write(self.opening)
                for iteration, step in itertools.chain([(first, content)], contents):
                    head = format.STEP_HEAD.pack(
                        iteration, time.time_ns() // 1000, format.STEP_HEAD.unpack_from(step)[2]
                    )
                    file.write(frame(format.STEP, head + step[len(head) :]))
                    yield
                    if file.tell() > PART_BYTES:
                        break

    def whole(self, root: Path, steps: int, ranks: int = 1) -> Path:
        for _ in zip(range(steps), *(self.write(root, rank) for rank in range(ranks)), strict=False):
            pass
        return root
