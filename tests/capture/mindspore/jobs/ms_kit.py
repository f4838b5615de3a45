"""What the MindSpore scripts of the tests share."""

import hashlib
import os
import random
import sys

import mindspore as ms
import numpy as np
from mindspore.common.seed import _KERNEL_SEED
from mindspore.graph import api

# With several threads, a kernel such as that of dropout gives other results from one run to the next.
ms.device_context.cpu.op_tuning.threads_num(1)


def fingerprint(*things):
    """Print a hash of every bit of these and of the random generators, and the number of compiled graphs."""
    digest = hashlib.sha256(repr((random.getstate(), np.random.get_state(), _KERNEL_SEED)).encode())
    for thing in things:
        for each in thing.get_parameters() if isinstance(thing, ms.nn.Cell) else thing:
            digest.update(each.asnumpy().tobytes() if isinstance(each, ms.Tensor) else repr(each).encode())
    graphs = len(api.ms_compile_cache) + sum(map(len, api.cells_compile_cache.values()))
    sys.stdout.flush()
    os.write(1, f"FINGERPRINT {digest.hexdigest()} {graphs}\n".encode())
