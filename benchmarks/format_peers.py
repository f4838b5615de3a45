"""Whether `.pt` and Ascend files are read as PyTorch and the vendor's converter read them."""

import json
import math
import subprocess
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.harness import COMMAND, Result, peer
from dumpwatch.sources.mindspore import overflow
from dumpwatch.stats.arrays import read_array
from dumpwatch.tensorfiles import ascend
from tests.support import dump_files as files

SCRIPTS = Path(__file__).parent / "peers"


def _result(work: str, agreement: dict[str, bool]) -> Result:
    wrong = [name for name, agrees in agreement.items() if not agrees]
    ours = f"{len(agreement) - len(wrong)} of {len(agreement)} agree" + (
        f"; not {', '.join(wrong[:5])}" if wrong else ""
    )
    return Result(work, ours, target="all", met=bool(agreement) and not wrong)


def _same(ours: object, theirs: object) -> bool:
    if isinstance(ours, float) and isinstance(theirs, float):
        return math.isclose(ours, theirs, rel_tol=1e-9, abs_tol=1e-12)
    return ours == theirs


def against_pytorch(folder: Path) -> Result:
    work = "`stats` on `.pt` files of every type and stride, against PyTorch in float64"
    if not (python := peer("TORCH")):
        return Result(work, "PyTorch is absent")
    folder.mkdir()
    answers = json.loads(subprocess.check_output([python, "-W", "ignore", SCRIPTS / "torch_tensors.py", folder]))
    printed = subprocess.run([*COMMAND, "stats", folder, "--json"], stdout=subprocess.PIPE, check=False).stdout
    ours = {Path(entry["path"]).name: entry for entry in json.loads(printed)}
    agreement = {
        name: name in ours and all(_same(ours[name].get(field), value) for field, value in answer.items())
        for name, answer in answers.items()
    }
    return _result(work, agreement)


def _operator_files() -> Iterator[bytes]:
    random = np.random.default_rng(0)
    for dtype in files.DTYPES:
        tensors = [files.on_device(random.integers(0, 99, (3, length)).astype(dtype)) for length in (4, 5, 6)]
        yield files.operator_file(tensors[:2], tensors[2:])
    for pack, layout, shapes in (
        (files.nc1hwc0, files.NC1HWC0, [(2, 3, 4, 5), (1, 16, 2, 2), (3, 37, 1, 7)]),
        (files.fractal_z, files.FRACTAL_Z, [(6, 1, 5, 5), (32, 16, 1, 1), (20, 35, 3, 2)]),
        (files.fractal_nz, files.FRACTAL_NZ, [(10, 84), (32, 16), (2, 3, 17, 33)]),
        (files.ndc1hwc0, files.NDC1HWC0, [(2, 19, 3, 4, 5)]),
    ):
        for shape in shapes:
            tensor = files.on_device(pack(random.standard_normal(shape).astype(np.float16)), layout, shape)
            yield files.operator_file([tensor], [tensor])


def against_msaccucmp(folder: Path) -> Result:
    work = "Ascend test files and overflow records, against `msaccucmp`"
    python, mindspore = peer("TORCH"), peer("MS20")
    if not (python and mindspore):
        return Result(work, "msprobe or MindSpore 2.0 is absent")
    library = next(
        Path(mindspore).parent.parent.glob("lib/*/site-packages/mindspore/lib/plugin/libmindspore_ascend.so*")
    )
    folder.mkdir(mode=0o700)
    operators = {f"{folder}/Op.op.{task}.0.{files.TIME}": content for task, content in enumerate(_operator_files())}
    records = {
        f"{folder}/Opdebug.Node_OpDebug.{task}.0.{files.TIME}": files.overflow_file(71, 5, unit)
        for task, unit in enumerate(("DHA Atomic Add", "L2 Atomic Add", "AI Core", "AIC"))
    }
    for path, content in (operators | records).items():
        Path(path).write_bytes(content)
    subprocess.run(
        [python, SCRIPTS / "msaccucmp_files.py", library, *operators, *records], check=True, stdout=subprocess.DEVNULL
    )
    agreement = {}
    for path in operators:
        ours = [read_array(ascend.locate(path, part)) for part in range(len(ascend.parts(path)))]
        theirs = list(np.load(f"{path}.npz").values())
        pairs = zip(ours, theirs, strict=True)
        agreement[Path(path).name] = all(a.dtype == b.dtype and np.array_equal(a, b) for a, b in pairs)
    for path in records:
        agreement[Path(path).name] = overflow.culprits(path) == overflow.culprits(f"{path}.output.0.json") == [(71, 5)]
    return _result(work, agreement)


def run(scratch: Path) -> Iterator[Result]:
    yield against_pytorch(scratch / "pt")
    yield against_msaccucmp(scratch / "ascend")
