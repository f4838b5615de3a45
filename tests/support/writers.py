"""One step of one rank in each source's format, at a given time. In a bad step the values are NaN."""

import math
import os
from array import array
from pathlib import Path
from typing import NamedTuple

from dumpwatch.capture import facts, format, launch, records
from dumpwatch.capture.encoder import Encoder
from tests.support import logs, streamed
from tests.support.dump_files import DEFAULT_HEADER, TIME, call, dump_json, probed, statistic_line
from tests.support.kit import Dump, npy


class Written(NamedTuple):
    launch: int
    seed: int
    rank: int
    iteration: int
    bad: bool
    time: int
    """In microseconds since 1970."""

    @property
    def value(self):
        return math.nan if self.bad else self.sound

    @property
    def sound(self):
        return 1.5 + self.iteration / 64 + self.seed / 1024


def _put(path: Path, content: bytes, time: int, mode="wb"):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open(mode) as file:
        file.write(content)
    os.utime(path, ns=(time * 1000, time * 1000))
    return path.parent


def mindspore_tensors(root, step):
    dump = Dump(root)
    dump.time = step.time
    return dump.step(step.iteration, step.bad, rank=step.rank)[0].parent


def mindspore_statistics(root, step):
    file = root / f"rank_{step.rank}/Net/0/{step.iteration}/statistic.csv"
    numbers = ",".join([str(step.value)] * 3)
    lines = [statistic_line(node, step.time - TIME + at, numbers) for at, node in enumerate(("Exp-op1", "Add-op2"))]
    return _put(file, ("" if file.exists() else DEFAULT_HEADER).encode() + "".join(lines).encode(), step.time, "ab")


def _msprobe(folder, step):
    result = probed(*[step.value] * 4)
    calls = {"Tensor.mul.0.forward": call(probed(step.sound)), "Torch.exp.0.forward": call(result)}
    return _put(folder / "dump.json", dump_json(calls).encode(), step.time)


def msprobe_ranks(root, step):
    return _msprobe(root / f"step{step.iteration}/rank{step.rank}", step)


def msprobe_processes(root, step):
    """A job with no process group has one rank. Every other launch is one that has a group."""
    name = f"proc{9000 - step.launch}" if step.launch % 3 else "rank0"
    return _msprobe(root / f"step{step.iteration}/{name}", step)


def plain(root, step):
    for at, (name, value) in enumerate({"hidden": 0.5, "logits": step.value}.items()):
        folder = _put(root / f"step{step.iteration}/rank{step.rank}/{name}.npy", npy([value, 1.0]), step.time + at)
    return folder


def tape(root, step):
    return streamed.append(root, step.rank, step.launch, step.iteration, step.time, step.value)


_CAPTURES = {}
"""By the run, the launch and the rank: its folder, the launch's identity, and the encoder of each part."""


def capture(root, step):
    """A part holds up to three steps."""
    if (key := (root, step.launch, step.rank)) not in _CAPTURES:
        _CAPTURES[key] = (*launch.claim(str(root), step.rank, launch.job_mark(1)), {})
    folder, identity, encoders = _CAPTURES[key]
    record = records.Step()
    record.add(records.Place.LOSS, (facts.loss(0),), format.VALUE, array("d", [step.value]))
    record.facts[facts.of_optimizer("applied", 0)] = 1
    record.iteration, record.time = step.iteration, step.time
    head = b"" if (part := step.iteration // 3) in encoders else format.HEAD + identity + b"\n"
    first, encoder = encoders.setdefault(part, (step.iteration, Encoder()))
    return _put(Path(folder, f"from_{first}", format.FILE), head + encoder.encode(record)[0], step.time, "ab")


def event_files(root, step):
    """Each launch has a folder of its own, as with the Trainer and Lightning."""
    folder, moment = root / f"runs/version_{step.launch}/rank_{step.rank}", step.time / 1e6
    file = next(folder.glob("*tfevents*"), folder / f"events.out.tfevents.{int(moment)}.host.{step.launch}.0")
    values = (logs.scalar("lr", 0.1), logs.scalar("loss", step.value))
    records = (logs.framed(logs.event(moment, step.iteration, value)) for value in values)
    return _put(file, b"".join(records), step.time, "ab")


WRITERS = (mindspore_tensors, mindspore_statistics, msprobe_ranks, msprobe_processes, plain, tape, capture, event_files)
