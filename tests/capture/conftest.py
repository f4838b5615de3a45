import textwrap

import pytest

from tests.support.captured import TORCH_PYTHON, Server
from tests.support.kit import require

collect_ignore = ["jobs"]

PRELUDE = """\
import gc, os, signal, sys, time, weakref
import torch
from torch import nn
from torch.nn import functional as F
from kit import fingerprint, on_ranks
from styles import Net, adam, batches, train
"""


@pytest.fixture(scope="session")
def torch_python():
    require(TORCH_PYTHON, "DUMPWATCH_TORCH_PYTHON does not name a Python that has PyTorch")
    return TORCH_PYTHON


@pytest.fixture(scope="session")
def server(torch_python):
    server = Server()
    yield server
    server.close()


@pytest.fixture
def script(tmp_path):
    """Saves code as `job.py`, after the usual imports, and gives the path."""

    def saved(code):
        (tmp_path / "job.py").write_text(PRELUDE + textwrap.dedent(code))
        return tmp_path / "job.py"

    return saved


@pytest.fixture
def job(server, script, tmp_path):
    """Runs code under the capture."""
    return lambda code, *arguments, **options: server.run(tmp_path, script(code), *arguments, **options)
