import os

import pytest
from hypothesis import HealthCheck, settings

from tests.support.kit import Dump
from tests.support.samples import OUTSIDE, OWN, unpack

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=50, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--update-verdicts", action="store_true", help="Rewrite tests/samples/verdicts/.")


@pytest.fixture(scope="session")
def samples(scratch):
    """`samples("zoo")` is the folder into which `tests/samples/zoo.tar.xz` was unpacked. Do not write there."""
    return lambda name: unpack(OWN / f"{name}.tar.xz", scratch / "samples")


@pytest.fixture(scope="session")
def outside_samples(scratch):
    """The same for other people's files, which are not in the repository. The test skips without them."""

    def unpacked(name):
        if not (archive := OUTSIDE / f"{name}.tar.xz").exists():
            pytest.skip(f"../shared/samples/{archive.name} is absent; it holds other people's files")
        return unpack(archive, scratch / "outside_samples")

    return unpacked


@pytest.fixture(scope="session")
def scratch(tmp_path_factory, worker_id):
    """A folder that all the workers of one test run share."""
    own = tmp_path_factory.getbasetemp()
    return own if worker_id == "master" else own.parent


@pytest.fixture
def dump(tmp_path):
    return Dump(tmp_path / "dump")


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    """Settings of the person who runs the tests must not reach the product."""
    for name in list(os.environ):
        if name.startswith("MS_RDR_") or name in ("STATE_DIRECTORY", "NOTIFY_SOCKET", "JOURNAL_STREAM"):
            monkeypatch.delenv(name)
