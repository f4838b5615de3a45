"""Two logs."""

import numpy as np
import pytest

from dumpwatch.compare import compare
from tests.support.logs import Writer, trainer_state

STEPS = np.arange(300)


def curve(batches=0):
    return 1 + 3 * np.exp(-STEPS / 80) + np.random.default_rng(batches).normal(0, 0.05, len(STEPS))


def drifted(seed=1):
    """Rounding that grows to a few percent, to either side."""
    return curve() * (1 + np.random.default_rng(seed).normal(size=len(STEPS)) * np.geomspace(1e-7, 0.02, len(STEPS)))


def compared(folder, other, base=None, first=0):
    Writer(folder / "base").losses(curve() if base is None else base)
    Writer(folder / "other").losses(other, first)
    return compare(str(folder / "base"), str(folder / "other")).comparison


@pytest.mark.parametrize("seed", range(5))
def test_rounding_that_grows_is_said_to_be_that(tmp_path, seed):
    found = compared(tmp_path, drifted(seed))
    assert (found.verdict, found.compared, found.matched) == ("same", "curves", 300)
    assert "grows gradually, as rounding does" in found.summary


@pytest.mark.parametrize("seed", range(1, 6))
def test_other_batches_alone_do_not_part_the_curves(tmp_path, seed):
    found = compared(tmp_path, curve(seed))
    assert found.verdict == "same"
    assert "seem to take different batches" in found.summary


@pytest.mark.parametrize(("other", "size"), [(curve(), 0.005), (drifted(), 0.05), (curve(1), 0.4)])
def test_the_step_where_they_part(tmp_path, other, size):
    first = compared(tmp_path, other + size * (STEPS >= 140)).first
    assert 138 <= first.iteration <= 140
    assert (
        f"--trace {first.iteration - 1}-{first.iteration} " in first.advice
        or f",{first.iteration - 1}-" in first.advice
    )


def test_a_slow_divergence(tmp_path):
    first = compared(tmp_path, drifted() + np.clip(STEPS - 100, 0, None) ** 2 / 2e4).first
    assert 100 <= first.iteration <= 125


def test_nan_in_one_log(tmp_path):
    first = compared(tmp_path, np.where(STEPS >= 250, np.nan, drifted())).first
    assert (first.iteration, first.node) == (250, "loss")
    assert "NaN in OTHER" in first.summary


def test_a_log_that_counts_from_zero_again(tmp_path):
    found = compared(tmp_path, curve()[120:])
    assert (found.verdict, found.offset) == ("same", -120)


@pytest.mark.parametrize("values", [curve()[:2], curve()[:6] * 1.3])
def test_a_few_points_are_never_the_same(tmp_path, values):
    assert compared(tmp_path, values).verdict != "same"


def test_rates(tmp_path):
    rates = np.linspace(1e-3, 1e-5, len(STEPS) + 1)
    logged = {"base": rates[:-1], "next": rates[1:], "halved": rates[:-1] / (1 + (STEPS >= 99))}
    for name, own in logged.items():
        trainer_state(tmp_path / name, curve().tolist(), learning_rate=own.tolist())
    assert compare(str(tmp_path / "base"), str(tmp_path / "next")).comparison.verdict == "same"
    first = compare(str(tmp_path / "base"), str(tmp_path / "halved")).comparison.first
    assert (first.cause, first.iteration) == ("update", 100)
