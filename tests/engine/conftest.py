import pytest

from tests.support.live import Live


@pytest.fixture
def live(dump, tmp_path):
    live = Live(dump.root, tmp_path / "state")
    yield live
    live.close()
