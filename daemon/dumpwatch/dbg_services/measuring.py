"""Measures the tensors of one call, and keeps count of how far it has come."""

import time

import numpy as np

from dumpwatch import table
from dumpwatch.dbg_services.tree import Entry
from dumpwatch.files import Problem
from dumpwatch.model import Layout
from dumpwatch.tensorfiles.jobs import Answer, Ask, Job, Measured
from dumpwatch.tensorfiles.measure import measure

_FILES_PER_WORKER = 8
_BATCH_SECONDS = 0.05


class Measuring:
    def __init__(self, workers: int) -> None:
        self._workers = workers
        self.percent = 0.0

    def run(self, entries: list[Entry], asks: dict[int, Ask]) -> Measured:
        """Batches grow until each takes a while: small ones show progress, large ones spread the fixed cost."""
        files = [entry.path for entry in entries]
        rows = table.blank(len(entries))
        rows["part"] = [entry.part for entry in entries]
        layouts: list[Layout] = []
        problems: dict[int, Problem] = {}
        answers: dict[int, Answer] = {}
        measured = []
        start, size = 0, _FILES_PER_WORKER * self._workers
        while start < len(files):
            began, stop = time.monotonic(), min(start + size, len(files))
            wanted = {index - start: asks[index] for index in range(start, stop) if index in asks} if asks else {}
            job = Job(files[start:stop], rows[start:stop], np.ones(stop - start, np.bool_), wanted)
            batch = measure(job, self._workers)
            batch.rows["layout"] += len(layouts)
            measured.append(batch.rows)
            layouts += batch.layouts
            problems.update((start + index, problem) for index, problem in batch.problems.items())
            answers.update((start + index, answer) for index, answer in batch.answers.items())
            start, self.percent = stop, 100 * stop / len(files)
            if time.monotonic() - began < _BATCH_SECONDS:
                size *= 4
        return Measured(table.join(measured), layouts, problems, answers)
