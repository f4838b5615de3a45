"""What the training scripts of the tests share."""

import hashlib
import os
import random
import sys
import tempfile
import traceback

import torch


def fingerprint(*things):
    """Print a hash of every bit of these, and of the random generators. A capture must not change it."""
    digest = hashlib.sha256(repr(random.getstate()).encode())
    waiting = [*things, torch.get_rng_state()]
    while waiting:
        thing = waiting.pop()
        if hasattr(thing, "state_dict"):
            waiting.append(thing.state_dict())
        elif isinstance(thing, (dict, list, tuple)):
            waiting += thing.values() if isinstance(thing, dict) else thing
        elif isinstance(thing, torch.Tensor):
            values = getattr(thing, "_local_tensor", thing).detach().contiguous().reshape(-1)
            digest.update(bytes(values.view(torch.uint8).tolist()))
        else:
            digest.update(repr(thing).encode())
    sys.stdout.flush()
    os.write(1, f"FINGERPRINT {digest.hexdigest()}\n".encode())


def on_ranks(train, ranks):
    """Call `train(rank)` in so many forked processes, which share a process group if they are several."""
    if ranks == 1:
        return train(0)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        children = [os.fork() or _member(train, rank, ranks, folder) for rank in range(ranks)]
        failed = [child for child in children if os.waitpid(child, 0)[1]]
    if failed:
        sys.exit("a rank has failed")
    return None


def _member(train, rank, ranks, folder):
    status = 1
    try:
        random.seed(rank)  # Python seeds it anew in a fork
        torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
        train(rank)
        torch.distributed.barrier()
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        os._exit(status)
