"""Writes pipeline files as any producer may, and drives a Sampler and a Pace on a clock of the test's."""

import json
import os
import socket

from dumpwatch.pipeline import Pace, Sampler, Settings

TYPES = ("BatchOp", "MapOp", "MapOp", "GeneratorOp")


def op(op_id, op_type, rows=0, children=(), queue=None, **more):
    depth = {} if queue is None else {"queue_size": queue, "queue_capacity": 16}
    fields = {"op_id": op_id, "op_type": op_type, "num_workers": 1, "children": list(children), "inlined": False}
    return {**fields, "rows": rows, **depth, **more}


def chain(batches, queues=(None,) * 4):
    """Batches of 8 from two maps over a generator."""
    return [
        op(at, kind, batches * (8 if at else 1), [at + 1] if at < 3 else [], queues[at])
        for at, kind in enumerate(TYPES)
    ]


def probed(batches, state="working", queues=(None, 16, 16, 16), waited=0.0, worked=0.0, finished=False, **heartbeat):
    """The fields of a file of the probe's. Its process is gone, unless `pid` and `process_start` say otherwise."""
    ops = chain(batches, queues)
    ops[0]["consumer"] = {"waited_seconds": waited, "worked_seconds": worked, "state": state}
    ops[1]["name"], ops[2]["name"] = "augment", "decode"
    return {"ops": ops, "finished": finished, "heartbeat": {"started": 1.0, "host": socket.gethostname(), **heartbeat}}


def profile(*ops):
    """A profiling file of (op_type, children, queue depths), numbered from 0. No depths make an inlined operator."""
    entries = []
    for op_id, (op_type, children, sizes) in enumerate(ops):
        metrics = None if sizes is None else {"output_queue": {"length": 16, "size": sizes}}
        entries.append({"op_id": op_id, "op_type": op_type, "num_workers": 1, "metrics": metrics})
        if children:
            entries[-1]["children"] = children
    return {"sampling_interval": 50, "op_info": entries}


class Run:
    def __init__(self, folder, ranks=None, **settings):
        self.dump, self.output = folder / "dump", folder / "state"
        self.dump.mkdir(exist_ok=True)
        self.sampler = Sampler(str(self.dump), self.output, Settings(**settings), ranks)
        self.pace = Pace(settings.get("stall_after_seconds"))
        self.now = 1000.0
        self.findings = []
        self.paged = []
        """Every warning so far."""

    def replace(self, content, rank=0, kind="counters"):
        (self.dump / "next").write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        os.replace(self.dump / "next", self.dump / f"pipeline_{kind}_{rank}.json")

    def write(self, ops, rank=0, time=None, **more):
        self.replace({"version": 1, "time": self.now if time is None else time, "ops": ops, **more}, rank)

    def tick(self, progress=None, backlog=0, seconds=1):
        self.sampler.sample(self.now)
        self.pace.update(self.now, progress or {}, backlog, self.sampler.status)
        self.findings = [finding.incident for finding in self.pace.findings if finding.is_open]
        self.paged += [finding for finding in self.findings if finding.is_alert]
        self.now += seconds

    def feed(self, ops, **more):
        """Write, sample, and give rank 0's status."""
        self.write(ops, **more)
        self.tick()
        return self.sampler.status.ranks[0]

    def profiling(self, rank=0):
        self.sampler.flush()
        return json.loads((self.output / f"pipeline_profiling_{rank}.json").read_bytes())
