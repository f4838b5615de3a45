"""The training loop, on a thread of its own."""

import contextlib
import functools
import shutil
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from dumpwatch import config, probe
from dumpwatch.demo import data
from dumpwatch.demo.dump import Dump
from dumpwatch.demo.network import MILESTONE, Network
from dumpwatch.runs import finished

DUMPED_ITERATIONS = MILESTONE + 12
"""Training goes on after these, so that the pipeline stays live while the dump grows no further."""
LEAST_SECONDS_PER_BATCH = 0.02


class Job:
    def __init__(self, root: Path, healthy_seconds: float) -> None:
        self.dumped_at: float | None = None
        """When the dump became complete, on the monotonic clock."""
        self.error: OSError | None = None
        self._root = root
        self._pace = max(LEAST_SECONDS_PER_BATCH, healthy_seconds / MILESTONE)
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._train, name="demo", daemon=True)

    def rehearse(self) -> None:
        """Have the kernels for the job's tensors loaded, by checking one. A full disk is the job's to report."""
        with contextlib.suppress(OSError), tempfile.TemporaryDirectory(dir=self._root.parent) as folder:
            np.save(Path(folder, "sample.npy"), np.array([1, np.inf], np.float32))
            with finished.check(folder, config.load()):
                pass

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        """Stop training, and delete the tensors."""
        self._stop.set()
        if self._thread.is_alive():
            self._thread.join()
        # One by one, thousands of files take many seconds on a network share or a disk that discards at once.
        with ThreadPoolExecutor(16) as pool:
            pool.map(functools.partial(shutil.rmtree, ignore_errors=True), self._root.glob("rank_0/Net/0/*"))

    def _train(self) -> None:
        network, dump = Network(), Dump(self._root)
        try:
            for iteration, (features, targets) in enumerate(data.batches(self._root, self._pace)):
                if self._stop.is_set():
                    break
                tape, loss = network.step(iteration, features, targets)
                if iteration < DUMPED_ITERATIONS:
                    dump.write(iteration, tape, loss)
                elif self.dumped_at is None:
                    self.dumped_at = time.monotonic()
        except OSError as error:
            self.error = error
        finally:
            probe.finish()
