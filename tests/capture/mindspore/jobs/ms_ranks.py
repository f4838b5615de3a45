"""Data parallelism under `msrun`: `ms_ranks.py STYLE`. Only rank 1 meets the fault of `ms_styles.py`."""

import sys

import mindspore as ms
from mindspore import communication
from ms_kit import fingerprint
from ms_styles import batches, cell, parts

if sys.argv[1] == "graph":
    ms.set_context(mode=ms.GRAPH_MODE)
communication.init()
ms.set_auto_parallel_context(parallel_mode="data_parallel", gradients_mean=True)
rank = communication.get_rank()
net, loss_fn, optimizer = parts()
train = cell(net, loss_fn, optimizer)
fingerprint([train(x, y) for x, y in batches("backward" if rank else "", seed=rank)], net)
