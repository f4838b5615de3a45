import pytest

from tests.support.pipelines import Run


@pytest.fixture
def run(tmp_path):
    return Run(tmp_path)
