import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dumpwatch import config
from dumpwatch.errors import ConfigError
from dumpwatch.settings import numbers, size_bytes
from tests.support.kit import dumpwatch


def load(tmp_path, text):
    file = tmp_path / "c.toml"
    file.write_bytes(text if isinstance(text, bytes) else text.encode())
    return config.load(file)


def test_the_example_is_valid_and_shows_the_true_defaults(tmp_path):
    example = dumpwatch("config", "example").stdout
    plain, full = load(tmp_path, example), load(tmp_path, re.sub(r"(?m)^#(?=\S)", "", example))
    assert dumpwatch("config", "check", tmp_path / "c.toml").returncode == 0
    assert full.action and full.runs[0].prune and len(full.watchpoints) == 2
    for name in ("workers", "settle_seconds", "history", "pipeline", "detectors"):
        assert getattr(plain, name) == getattr(full, name)


def test_a_file_saved_on_windows_is_the_same(tmp_path):
    text = 'workers = 3\n[[run]]\npath = "dumps/a"\n'
    clean = load(tmp_path, text)
    assert load(tmp_path, "\ufeff" + text.replace("\n", "\r\n")) == clean
    assert (clean.runs[0].name, clean.runs[0].path) == ("a", str(tmp_path / "dumps/a"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[[run]]\npaht = "a"', "run[0].paht: unknown key; did you mean 'path'?"),
        ('[[run]]\npath = "a"\n[run.prune]\nkeep = 1', "run[0].prune.keep: unknown key; did you mean 'keep_last'?"),
        ('[run]\npath = "a"', "write [[run]]"),
        ("Workers = 2", "did you mean 'workers'?"),
        ("workers = 0", "workers: Expected `int` >= 1"),
        ("settle_seconds = nan", "settle_seconds: nan is no limit"),
        ('[[run]]\npath = "a"\nranks = "7-0"', "'7-0' is not a list"),
        ('[[run]]\npath = "a"\nranks = "0-999999999"', "at most 100000"),
        ('[history]\nmax_bytes = "lots"', "'lots' is not a size"),
        ('[[run]]\npath = "x/a"\n[[run]]\npath = "y/a"', "two runs are named 'a'"),
        ('[action]\ncommand = "kill 1"', "action.command: Expected `array`"),
        ("workers = ", "not valid TOML"),
        ("a = " + "[" * 100_000, "not valid TOML"),
        ("workers = 2".encode("utf-16"), "save it as UTF-8"),
        ("#" * (5 << 20), "larger than 4 MiB"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_errors_name_the_file_and_the_cause(tmp_path, text, message):
    with pytest.raises(ConfigError) as raised:
        load(tmp_path, text)
    assert str(raised.value).startswith(f"{tmp_path}/c.toml: ")
    assert message in str(raised.value)


@given(st.lists(st.tuples(st.integers(0, 99), st.integers(0, 9)), min_size=1), st.sampled_from(["", " "]))
def test_ranges_of_ranks(spans, space):
    text = f",{space}".join(f"{start}{space}-{space}{start + more}" for start, more in spans)
    assert numbers(text) == {start + each for start, more in spans for each in range(more + 1)}


def test_sizes():
    assert [size_bytes(text) for text in ("200 GiB", "1.5gb", "10 kB", 7)] == [200 << 30, 1_500_000_000, 10_000, 7]
