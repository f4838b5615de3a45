"""Which frames of a stack an incident names."""

import pytest

from dumpwatch.graph.code_lines import code_lines
from dumpwatch.roles import Frame

SITE = "/env/lib/python3.11/site-packages"


@pytest.mark.parametrize(
    ("paths", "source", "user_source"),
    [
        ([f"{SITE}/torch/nn/functional.py", f"{SITE}/transformers/loss.py", "/job/train.py"], "loss.py", "train.py"),
        (["/src/pytorch/torch/_tensor.py", "/src/probe/msprobe/core/hook.py", "/job/net.py"], "net.py", "net.py"),
        (["/deps/torch/nn/modules/module.py", "/deps/timm/vit.py", "/job/train.py"], "vit.py", "train.py"),
        (["/job/torch/nn/modules/module.py", "/job/models/net.py", "/job/train.py"], "net.py", "net.py"),
        (["/opt/mindspore/nn/basic.py", "/me/mindspore/models/net.py"], "net.py", "net.py"),
        (["/me/torch/train.py"], "train.py", "train.py"),
        ([f"{SITE}/keras/backend/torch/nn.py", "/usr/lib/python3.11/runpy.py"], "nn.py", None),
        (["/usr/lib/python3/dist-packages/torch/hub.py", "<string>", "<ipython-input-3>"], *["<ipython-input-3>"] * 2),
        (["/repo/daemon/dumpwatch/capture/tape.py", "train.py"], "train.py", "train.py"),
        ([f"{SITE}/mindspore/nn/cell.py"], None, None),
    ],
)
def test_the_framework_is_passed_over_wherever_it_is_installed(paths, source, user_source):
    lines = code_lines([Frame(path, 7, "") for path in paths])
    assert (lines.source, lines.user_source) == (source and f"{source}:7", user_source and f"{user_source}:7")
