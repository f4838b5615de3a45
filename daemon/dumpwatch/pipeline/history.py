"""One rank's samples: a bounded ring of counts and rates, and the present state."""

import math
import os
import socket
from array import array
from collections import deque
from itertools import groupby
from typing import NamedTuple

from msgspec.structs import replace

from dumpwatch import probe
from dumpwatch.errors import UnreadableError
from dumpwatch.pipeline import counters, documents
from dumpwatch.pipeline.counters import Counters
from dumpwatch.pipeline.status import Bottleneck, Diagnosis, Job, Life, RankPipeline, Ring

WINDOW_SECONDS = 2.5
WINDOW_ROWS = 3
WINDOW_SAMPLES = 30
MAX_CLOCK_LEAD_SECONDS = 120
LIVE_SECONDS = 10
MISSED_HEARTBEAT_SECONDS = 3

Shape = tuple[tuple[int, str, tuple[int, ...] | None], ...]
"""The id, type and children of each operator."""


class Sample(NamedTuple):
    """Arrays, by position in `shape`, keep the ring of a large job small. Unknown is -1 or NaN."""

    time: float
    shape: Shape
    rows: "array[int]"
    rates: "array[float]"
    queue_sizes: "array[float]"


class History:
    def __init__(self, rank: int, path: str, length: int) -> None:
        self.rank = rank
        self.path = path
        self.ring: deque[Sample] = deque(maxlen=length)
        self.window: list[Counters] = []
        self.places: list[documents.Place] = []
        self._root = 0
        self._changed_at = 0.0
        self._interval = 0.0
        self._jumped: tuple[Counters, float] | None = None
        self._status: RankPipeline | None = None
        self._was_absent = self._is_hidden = False

    def add(self, new: Counters, now: float) -> None:
        """Take in a file that changed at `now`. Raises UnreadableError, and then keeps what it had."""
        shape = tuple([(op.op_id, op.op_type, op.children) for op in new.ops])
        same_shape = bool(self.ring) and shape == self.ring[-1].shape
        places = self.places if same_shape else documents.arrange(new.ops)
        if self.window and new == self.window[-1]:
            return
        earlier = self._earlier(new, now)
        self._look_for_process(new.heartbeat, same_start=earlier is not None)
        before = {(op.op_id, op.op_type): op.rows for op in earlier.ops} if earlier else {}
        seconds = new.time - earlier.time if earlier else 0.0
        rates = array("d", [math.nan]) * len(new.ops)
        fell = False
        for position, op in enumerate(new.ops):
            was = before.get((op.op_id, op.op_type))
            if was is not None and op.rows is not None:
                if op.rows >= was:
                    rates[position] = (op.rows - was) / seconds
                else:
                    fell = True
        rows = array("q", [-1 if op.rows is None else op.rows for op in new.ops])
        sizes = array("f", [math.nan if op.queue_size is None else op.queue_size for op in new.ops])
        self.ring.append(Sample(new.time, self.ring[-1].shape if same_shape else shape, rows, rates, sizes))
        self.places = places
        self._interval = now - self._changed_at if earlier else 0.0
        self._changed_at = now
        self._choose_root(new, rates, same_shape)
        continues = same_shape and not fell and earlier is self.window[-1]
        self._slide(new, continues)
        self._status = self._describe()

    def _earlier(self, new: Counters, now: float) -> Counters | None:
        """The sample against which `new` gives rates, or None after a restart."""
        if not self.window:
            return None
        last, jumped, self._jumped = self.window[-1], self._jumped, None
        if (last.heartbeat and last.heartbeat.started) != (new.heartbeat and new.heartbeat.started):
            return None
        # After a jump, the clock either comes back or goes on from where it landed.
        for earlier, seen_at in filter(None, [(last, self._changed_at), jumped]):
            if 1e-6 <= new.time - earlier.time <= now - seen_at + MAX_CLOCK_LEAD_SECONDS:
                return earlier
        if _progress(new) < _progress(last):
            return None
        self._jumped = (new, now)
        raise UnreadableError(
            f"its clock jumped: `time` moved by {new.time - last.time:+.6g} s while rows were counted"
        )

    def _look_for_process(self, beat: counters.Heartbeat | None, same_start: bool) -> None:
        """One that beats again after it seemed gone is hidden from us, as in a container with our host's name."""
        self._is_hidden = same_start and self._was_absent
        self._was_absent = bool(beat and beat.process_start and _life(beat) == "gone")

    def _choose_root(self, new: Counters, rates: "array[float]", same_shape: bool) -> None:
        """Follow the pipeline that is being read. Of several, the one made last is nearest to the loop."""
        roots = [place.position for place in self.places if not place.depth]
        wanted = [root for root in roots if (c := new.ops[root].consumer) and c.state in ("starting", "waiting")]
        if active := [root for root in roots if rates[root] > 0] or wanted:
            self._root = active[-1]
        elif not same_shape:
            self._root = max(roots, key=lambda root: new.ops[root].rows or 0)

    def _slide(self, new: Counters, continues: bool) -> None:
        """Keep the shortest window that spans a few seconds and a few batches, however long a step takes."""
        window = self.window = [*self.window[-WINDOW_SAMPLES:], new] if continues else [new]
        while (
            len(window) > 2
            and new.time - window[1].time >= WINDOW_SECONDS
            and (
                (delivered := new.ops[self._root].rows) is None
                or delivered - (window[1].ops[self._root].rows or 0) >= WINDOW_ROWS
            )
        ):
            del window[0]

    def _describe(self) -> RankPipeline:
        last, sample = self.window[-1], self.ring[-1]
        beat, top = last.heartbeat, last.ops[self._root]
        ended = last.finished or bool(beat and beat.error)
        # Queues drain as a job ends, so its last seconds say less than its totals.
        window = [last] if ended else self.window
        rates = sample.rates
        if beat and len(window) == 1 and last.time > beat.started:
            rates = array("d", [rows / (last.time - beat.started) if rows >= 0 else math.nan for rows in sample.rows])
        stages = counters.describe(window, self.places, rates)
        finding = counters.judge(window, stages, self._root)
        job = None
        if beat:
            loop = top.consumer or counters.Consumer(0, 0)
            job = Job(
                life="finished" if last.finished else "failed" if beat.error else "beating",
                started=beat.started,
                consumer=loop.state,
                start_seconds=loop.start_seconds,
                step_seconds=(loop.waited_seconds + loop.worked_seconds) / (top.rows or 1),
                where=beat.where,
                activity=beat.activity,
                paused=beat.paused,
                error=beat.error,
            )
        elif last.finished:
            job = Job(life="finished", started=0.0)
        still = len(self.window) > 1 and not any(rate > 0 for rate in sample.rates)
        counted = next((stage.rows for stage in stages if stage.rows), 0)
        return RankPipeline(
            rank=self.rank,
            path=self.path,
            ops=stages,
            bottleneck=bottleneck_of(finding),
            verdict=finding.verdict,
            evidence=finding.evidence,
            remedy=finding.remedy,
            consumer_wait_share=counters.wait_share(window, self._root),
            samples=len(self.ring),
            live=not ended,
            root=top.op_id,
            progress=_progress(last),
            delivered=top.rows or counted,
            stuck_at=counters.stuck_at(last, self.places, self._root) if still else None,
            job=job,
        )

    def status(self, now: float) -> RankPipeline | None:
        status, quiet = self._status, now - self._changed_at
        if status is None or quiet <= 0:
            return status
        job, beat = status.job, self.window[-1].heartbeat
        if job and beat and job.life not in ("finished", "failed", "gone") and quiet > MISSED_HEARTBEAT_SECONDS:
            life = "out_of_reach" if self._is_hidden else _life(beat)
            status = self._status = replace(status, job=replace(job, life=life))
        live = status.live and quiet <= max(LIVE_SECONDS, 3 * self._interval)
        return replace(status, quiet_seconds=quiet, live=live)


def bottleneck_of(finding: Diagnosis) -> Bottleneck | None:
    return Bottleneck(finding.stage.op_id, finding.stage.op_type) if finding.stage else None


def rings(rank: int, samples: list[Sample]) -> list[Ring]:
    """The samples by operator."""
    found: dict[tuple[int, str], Ring] = {}
    for shape, group in groupby(samples, key=lambda sample: sample.shape):
        times, _, rows, rates, sizes = zip(*group, strict=True)
        columns = (zip(*table, strict=True) for table in (rows, rates, sizes))
        for (op_id, op_type, _), op_rows, op_rates, op_sizes in zip(shape, *columns, strict=True):
            if op_rows[-1] >= 0:
                ring = found.setdefault((op_id, op_type), Ring(rank, op_id, op_type, [], [], [], []))
                ring.times.extend(times)
                ring.rows.extend(op_rows)
                ring.rates.extend([rate if rate == rate else None for rate in op_rates])
                ring.queue_sizes.extend([size if size == size else None for size in op_sizes])
    return list(found.values())


def _progress(sample: Counters) -> int:
    return sum([op.rows or 0 for op in sample.ops])


def _life(beat: counters.Heartbeat) -> Life:
    """Why a heartbeat has ended. Native code that keeps the interpreter's lock stops it in a healthy process."""
    if beat.host != socket.gethostname():
        return "out_of_reach"
    if start := probe.process_start(beat.pid):
        return "frozen" if start == beat.process_start else "gone"
    return "frozen" if _is_another_users(beat.pid) else "gone"


def _is_another_users(pid: int) -> bool:
    """Whether it lives although `/proc` hides it, as with systemd's `ProtectProc=` or the mount option `hidepid`."""
    if not 0 < pid < 2**31 or os.path.exists(f"/proc/{pid}/stat"):
        return False
    try:
        os.kill(pid, 0)  # sends nothing
    except OSError as error:
        return isinstance(error, PermissionError)
    return True
