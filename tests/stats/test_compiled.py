"""The kernels' cache, in processes of their own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

import dumpwatch
from tests.support.measuring import run, saved

UNDER_TEST = Path(dumpwatch.__file__).parents[1]
SCRIPT = """
import sys
from tests.support.measuring import run
print(run(*sys.argv[1:]).rows.tobytes().hex(), "numba" in sys.modules)
"""
SMALL_SCRIPT = """
import sys
from dumpwatch.stats.compiled import kernel
print(kernel("questions", "count_in_range", "int8").address > 0, "numba" in sys.modules)
"""


def start(script, *arguments, package=UNDER_TEST, **variables):
    search = os.pathsep.join(map(str, [package, Path(__file__).parents[2]]))
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    environment |= {"PYTHONPATH": search, **{name: str(value) for name, value in variables.items()}}
    command = [sys.executable, "-B", "-c", script, *map(str, arguments)]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


def output(process):
    words = process.communicate(timeout=300)[0].split()
    assert process.returncode == 0
    return words


def compiles(**options):
    loaded, imported_numba = output(start(SMALL_SCRIPT, **options))
    assert loaded == "True"
    return imported_numba == "True"


def test_a_generic_processor_gives_the_same_bits(tmp_path):
    values = np.random.default_rng(0).standard_normal(100_001)
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    tensors = [halves, halves[:1000], np.float32(values), values, values + 1e6]
    paths = [saved(tmp_path, tensor, f"{number}.npy") for number, tensor in enumerate(tensors)]
    assert output(start(SCRIPT, *paths, NUMBA_CPU_NAME="generic"))[0] == run(*paths).rows.tobytes().hex()


def test_processes_may_compile_at_once_and_damage_is_repaired(tmp_path):
    for process in [start(SMALL_SCRIPT, NUMBA_CACHE_DIR=tmp_path) for _ in range(2)]:
        output(process)
    assert not compiles(NUMBA_CACHE_DIR=tmp_path)
    (kept,) = tmp_path.iterdir()
    kept.write_bytes(kept.read_bytes()[:-100])
    assert compiles(NUMBA_CACHE_DIR=tmp_path)
    assert not compiles(NUMBA_CACHE_DIR=tmp_path)


def test_an_install_that_cannot_be_written_to_and_an_edit_to_it(tmp_path):
    stats = tmp_path / "dumpwatch" / "stats"
    shutil.copytree(Path(dumpwatch.__file__).parent, stats.parent, ignore=shutil.ignore_patterns("__pycache__"))
    (stats / "__pycache__").touch()  # a file in the folder's place stops root too
    assert compiles(package=tmp_path, XDG_CACHE_HOME=stats / "__pycache__")

    assert compiles(package=tmp_path, XDG_CACHE_HOME=tmp_path / "cache")
    assert not compiles(package=tmp_path, XDG_CACHE_HOME=tmp_path / "cache")
    with (stats / "kernels" / "lanes.py").open("a") as file:
        file.write("# edited\n")
    assert compiles(package=tmp_path, XDG_CACHE_HOME=tmp_path / "cache")
