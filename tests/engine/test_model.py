"""The scanner against a model that merely remembers which files were ever whole while it looked."""

import shutil
import tempfile
from pathlib import Path

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule

from tests.support.kit import Dump, npy
from tests.support.live import Live


class Scanning(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        self.dump = Dump(self.folder / "dump")
        self.live = Live(self.dump.root, self.folder / "state")
        self.iteration = 0
        self.whole, self.short, self.examined = {}, {}, {}

    @rule(
        rank=st.integers(0, 1),
        graph=st.integers(0, 1),
        op=st.integers(0, 2),
        bad=st.booleans(),
        cut=st.integers(0, 300),
    )
    def write(self, rank, graph, op, bad, cut):
        path = self.dump.path(self.iteration, f"Add-op{op}", rank=rank, graph=graph)
        data = npy([float("nan") if bad else 1.0] * 4)
        path.write_bytes(data[:cut])
        (self.whole if cut >= len(data) else self.short)[path] = (bad, data)

    @precondition(lambda self: self.short)
    @rule(choice=st.integers(0, 99))
    def finish_writing(self, choice):
        path = list(self.short)[choice % len(self.short)]
        self.whole[path] = self.short.pop(path)
        path.write_bytes(self.whole[path][1])

    @rule(jump=st.sampled_from([1, 1, 1, 3, -1, -100]))
    def another_iteration(self, jump):
        self.iteration = max(0, self.iteration + jump)
        self.dump.time += 5_000_000 if jump == -100 else 0

    @rule()
    def many_iterations(self):
        for _ in range(6):
            self.another_iteration(1)
            self.write(0, 0, 0, False, 300)

    @precondition(lambda self: self.whole or self.short)
    @rule(choice=st.integers(0, 99), folder=st.booleans())
    def delete(self, choice, folder):
        self.agree()  # whether a file that is deleted before a sweep was seen is not defined
        paths = [*self.whole, *self.short]
        path = paths[choice % len(paths)]
        shutil.rmtree(path.parent) if folder else path.unlink()
        self.whole, self.short = ({p: v for p, v in files.items() if p.exists()} for files in (self.whole, self.short))

    @rule(seconds=st.sampled_from([0.01, 0.1, 2, 6]))
    def poll(self, seconds):
        assert self.live.poll(seconds).checked.tensors <= len(self.examined | self.whole)

    @rule()
    def kill_the_daemon(self):
        self.live.restart()

    @rule()
    def agree(self):
        self.examined |= self.whole
        status = self.live.settle()
        assert status.checked.tensors == len(self.examined)
        assert status.watchpoints[0].hits == sum(bad for bad, _ in self.examined.values())
        assert {self.dump.root / file.path for file in status.unreadable} == self.short.keys()
        assert status.backlog == 0

    def teardown(self):
        try:
            self.agree()
        finally:
            self.live.close()
            shutil.rmtree(self.folder)


TestScanning = Scanning.TestCase
TestScanning.settings = settings(max_examples=30, stateful_step_count=40)
