"""`dumpwatch compare` beside `msprobe compare`, and its memory on two dumps of 10 GB. It takes about two minutes."""

import json
import os
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.harness import COMMAND, Result, peer, run_process
from tests.support.kit import Dump

ROOT = Path(__file__).parent.parent
LARGE = 10**10
MAX_MEGABYTES = 300


def run(scratch: Path) -> Iterator[Result]:
    yield _few_large_tensors(scratch / "sparse")
    if not (python := peer("TORCH")):
        yield Result("`compare` beside `msprobe compare`", "PyTorch is absent")
        return
    environment = {**os.environ, "PYTHONPATH": f"{ROOT}:{ROOT / 'daemon'}"}
    make = [python, "-m", "benchmarks.pairs.speed_pairs", scratch]
    subprocess.run(make, env=environment, cwd=scratch, capture_output=True, check=True)
    for name in ("statistics", "tensors"):
        yield _beside_msprobe(scratch / name, Path(python).with_name("msprobe"))
    yield _many_steps(scratch / "rounding")


def _command(pair: Path) -> list[object]:
    return [*COMMAND, "compare", pair / "base", pair / "other"]


def _answer(pair: Path) -> dict:
    return json.loads(subprocess.run([*_command(pair), "--json"], capture_output=True, check=False).stdout)


def _beside_msprobe(pair: Path, msprobe: Path) -> Result:
    answer = _answer(pair)
    assert "layers.2.mlp.down_proj" in answer["first"]["node"], answer
    ours = min(run_process(_command(pair))[0] for _ in range(3))
    golden, target = (next((pair / side).glob("step0/*/dump.json")) for side in ("base", "other"))
    command = [msprobe, "compare", "-gp", golden, "-tp", target, "-o", pair / "output"]
    theirs = min(run_process(command)[0] for _ in range(2))
    assert any((pair / "output").glob("compare_result*")), "msprobe wrote no result"
    work = f"`compare`, one step of {answer['matched']:,} tensors by their {answer['compared']}"
    work += f", {_size(pair / 'base') / 1e6:,.0f} MB"
    return Result(
        work, f"{ours:.2f} s, {theirs / ours:.1f}x", f"`msprobe compare` {theirs:.1f} s", "10x", theirs >= 10 * ours
    )


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def _many_steps(pair: Path) -> Result:
    """Hard links repeat one step. The runs differ by rounding, so every step has to be compared."""
    steps = -(-LARGE // _size(pair / "base"))
    for side in ("base", "other"):
        for step in range(1, steps):
            shutil.copytree(pair / side / "step0", pair / side / f"step{step}", copy_function=os.link)
    return _memory(f"`compare`, two dumps of 10 GB in {steps} steps of msprobe", pair)


def _few_large_tensors(pair: Path) -> Result:
    """The files are sparse but for their first elements, which differ by rounding."""
    start = np.random.default_rng(0).normal(size=4096).astype(np.float32)
    for side, values in (("base", start), ("other", np.nextafter(start, 0))):
        dump = Dump(pair / side)
        for number in range(4):
            path = dump.path(0, f"MatMul-op{number}")
            np.lib.format.open_memmap(path, "w+", np.float32, (LARGE // 16,))[: len(values)] = values * 2**number
    return _memory("`compare`, two dumps of 10 GB in 4 tensors", pair)


def _memory(work: str, pair: Path) -> Result:
    output = pair / "answer.json"
    seconds, megabytes = run_process(["sh", "-c", '"$@" --json > "$0"', output, *_command(pair)])
    answer = json.loads(output.read_text())
    assert (answer["verdict"], answer["compared"]) == ("same", "elements"), answer
    return Result(work, f"{megabytes:.0f} MB, {seconds:.1f} s", "", f"{MAX_MEGABYTES} MB", megabytes < MAX_MEGABYTES)
