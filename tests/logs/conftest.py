import pytest

from tests.support.live import Live


@pytest.fixture
def root(tmp_path):
    (tmp_path / "run").mkdir()
    return tmp_path / "run"


@pytest.fixture
def live(root, tmp_path):
    live = Live(root, tmp_path / "state")
    yield live
    live.close()
