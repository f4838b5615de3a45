import os
import tarfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from kit import SHARED, Dump, require

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=50, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def samples(tmp_path_factory):
    """`samples("zoo")` is the folder into which `../shared/samples/zoo.tar.xz` was unpacked. Do not write there."""
    folders = {}

    def unpack(name) -> Path:
        archive = SHARED / "samples" / f"{name}.tar.xz"
        require(archive.exists(), "the samples of ../shared are absent")
        if name not in folders:
            folders[name] = tmp_path_factory.mktemp(name)
            with tarfile.open(archive) as tar:
                tar.extractall(folders[name], filter="data")
        return folders[name]

    return unpack


@pytest.fixture
def dump(tmp_path):
    return Dump(tmp_path / "dump")


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    """Settings of the person who runs the tests must not reach the product."""
    for name in list(os.environ):
        if name.startswith("MS_RDR_") or name in ("STATE_DIRECTORY", "NOTIFY_SOCKET", "JOURNAL_STREAM"):
            monkeypatch.delenv(name)
