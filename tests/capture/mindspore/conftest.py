import os
import textwrap

import pytest

from tests.support.captured import MS_JOBS, Server
from tests.support.kit import require

collect_ignore = ["jobs"]

PRELUDE = """\
import os, sys
import mindspore as ms, numpy as np
from mindspore import nn, ops
from ms_kit import fingerprint
from ms_styles import Net, batches, cell, dataset, functional, parts
"""


@pytest.fixture(scope="session")
def ms_python():
    python = os.environ.get("DUMPWATCH_MS210_PYTHON")
    require(python, "DUMPWATCH_MS210_PYTHON does not name a Python that has MindSpore 2.10")
    return python


@pytest.fixture(scope="session")
def server(ms_python):
    server = Server(ms_python, "mindspore", MS_JOBS)
    yield server
    server.close()


@pytest.fixture
def script(tmp_path):
    """Saves code as `job.py`, after the usual imports, and gives the path."""

    def saved(code):
        (tmp_path / "job.py").write_text(PRELUDE + textwrap.dedent(code))
        return tmp_path / "job.py"

    return saved
