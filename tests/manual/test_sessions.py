"""Types the commands of the tutorial and the how-to pages, and looks for the lines that they are shown to print."""

import os
import re
import shlex
import shutil
import subprocess

import pytest

from tests.support.kit import COMMAND, ROOT, require

HOME = "/home/ann/tutorial"
DECIMAL = re.compile(r"(-?\d+\.\d+)")
TORCH, MINDSPORE = "DUMPWATCH_TORCH_PYTHON", "DUMPWATCH_MS210_PYTHON"

IN_PYTORCH, _, IN_MINDSPORE = (ROOT / "docs/tutorial.md").read_text().partition("## The same in MindSpore")


def commands_of(page):
    """Each command of the page's `console` blocks, with the lines below it. Dots stand for any lines."""
    typed = "".join(re.findall(r"```console\n(.*?)```", page, re.DOTALL))
    for entry in re.split(r"^\$ ", typed, flags=re.MULTILINE)[1:]:
        command, *lines = entry.splitlines()
        yield command, [line for line in lines if line.strip() not in ("", "...")]


def is_like(shown, printed):
    """The last digit of a decimal may differ between processors, and a brief fault may close before it is printed."""
    ours, theirs = (DECIMAL.split(line.removesuffix(", since closed")) for line in (shown, printed))
    numbers = [float(each) for each in ours[1::2]]
    return ours[::2] == theirs[::2] and [float(each) for each in theirs[1::2]] == pytest.approx(numbers, abs=0.015)


def type_in(page, folder, python):
    """Gives what each command printed. The job and its watcher print side by side, so the lines' order is free."""
    programs = folder / "bin"
    programs.mkdir()
    for name, words in (("python", [python]), ("dumpwatch", COMMAND)):
        (programs / name).write_text(f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n')
        (programs / name).chmod(0o755)
    environment = os.environ | {"PATH": f"{programs}:{os.environ['PATH']}", "OMP_NUM_THREADS": "1"}
    status, outputs = 0, []
    for command, shown in commands_of(page):
        words = ["bash", "-c", f"(exit {status}); {command}"]
        done = subprocess.run(words, cwd=folder, env=environment, capture_output=True, text=True, timeout=600)
        status, text = done.returncode, f"{done.stdout}\n{done.stderr}".replace(str(folder), HOME)
        assert status in (0, 1) and "Traceback" not in text, f"{command}\n{text}"
        missing = [line for line in shown if not any(is_like(line, each) for each in text.splitlines())]
        assert not missing, f"{command}\n{text}"
        outputs.append(text)
    return outputs


@pytest.fixture
def follow(tmp_path):
    def followed(page, variable):
        require(os.environ.get(variable), f"{variable} does not name a Python that has the framework")
        shutil.copytree(ROOT / "examples", tmp_path, dirs_exist_ok=True)
        return type_in(page, tmp_path.resolve(), os.environ[variable])

    return followed


def test_the_tutorial_in_pytorch(follow, tmp_path):
    assert len(follow(IN_PYTORCH, TORCH)) == 7
    assert "pool/div.0" in (tmp_path / "report.html").read_text()


def test_the_tutorial_in_mindspore(follow):
    assert len(follow(IN_MINDSPORE, MINDSPORE)) == 4


@pytest.mark.parametrize(("name", "commands"), [("trainer", 1), ("tensorboard", 2)])
def test_a_how_to_page(follow, name, commands):
    assert len(follow((ROOT / f"docs/how-to/{name}.md").read_text(), TORCH)) == commands


def test_the_readme_shows_what_the_tutorial_prints():
    ((command, shown),) = commands_of((ROOT / "README.md").read_text())
    tutorial = dict(commands_of(IN_PYTORCH))
    assert command in tutorial
    assert shown and set(shown) <= {line for lines in tutorial.values() for line in lines}


def test_a_line_that_is_not_printed_is_missed(tmp_path):
    with pytest.raises(AssertionError, match=r"loss 0\.75"):
        type_in("```console\n$ echo loss 0.75\nloss 0.62\n```", tmp_path, "python3")
