"""What has been seen of each rank's progress, from which limits are learnt."""

from collections import deque
from statistics import median

from dumpwatch.throughput.status import RankPipeline

MIN_GAPS = 2
MAX_MARKS = 300


class Track:
    def __init__(self, rank: int, now: float) -> None:
        self.rank = rank
        self.pipeline: RankPipeline | None = None
        """From its counter file, if it has one."""
        self.execution = 0
        self.iteration = 0
        self.tensors = 0
        self.tensors_per_iteration = 0.0
        self.moved_at = now
        """When any row or tensor last arrived."""
        self.active_at = float("-inf")
        """When it was last seen doing other work, such as evaluating or saving."""
        self.gaps: deque[float] = deque(maxlen=100)
        """Seconds between the updates that showed a new step."""
        self.marks: deque[tuple[float, int]] = deque(maxlen=MAX_MARKS)
        """The time and position at each of those updates."""
        self._seen = False
        self._tensors_at_step = 0

    @property
    def position(self) -> int:
        """How far it has come: batches if it has counters, else iterations."""
        return self.pipeline.delivered if self.pipeline else self.iteration

    @property
    def kind(self) -> tuple[str, ...]:
        """Positions compare only between ranks of one kind."""
        return (
            tuple([op.op_type for op in self.pipeline.ops if op.op_id == self.pipeline.root]) if self.pipeline else ()
        )

    @property
    def learnt(self) -> bool:
        return len(self.gaps) >= MIN_GAPS

    @property
    def usual_gap(self) -> float:
        return median(list(self.gaps)[-5:]) if self.gaps else 0.0

    @property
    def sequence(self) -> int:
        """Tells one episode from another, and stays the same when the daemon restarts."""
        job = self.pipeline.job if self.pipeline else None
        rows = self.pipeline.progress if self.pipeline else 0
        return (int(job.started * 1e6 if job else 0) + rows + self.tensors) % 2**63

    def limit(self, least: float) -> float:
        """The silence that is far past its pace: ten usual steps, and three times the longest recent pause."""
        return max(least, 10 * self.usual_gap, 3 * max(self.gaps, default=0))

    def update(
        self, now: float, dump: tuple[int, int, int] | None, pipeline: RankPipeline | None, behind: bool
    ) -> None:
        """`behind` says that tensors wait to be checked, so that the dump's pace is the daemon's, not the job's."""
        was, position, (execution, iteration, tensors) = self.pipeline, self.position, dump or (0, 0, 0)
        restarted = execution != self.execution or bool(pipeline) != bool(was)
        moved = tensors != self.tensors or (behind and not pipeline)
        if pipeline and was:
            moved |= pipeline.progress != was.progress
            restarted |= pipeline.progress < was.progress
            if pipeline.job and was.job:
                restarted |= pipeline.job.started != was.job.started
                if pipeline.job.activity != was.job.activity:
                    self.active_at = now
        if iteration != self.iteration:
            self.tensors_per_iteration = (tensors - self._tensors_at_step) / max(1, iteration - self.iteration)
            self._tensors_at_step = tensors
        self.pipeline, self.execution, self.iteration, self.tensors = pipeline, execution, iteration, tensors
        if moved or restarted:
            self.moved_at = now
        if restarted or not self._seen or (behind and not pipeline):
            self.gaps.clear()
            self.marks.clear()
        elif self.position != position:
            if self.marks:
                self.gaps.append(now - self.marks[-1][0])
            if self.position < position or (pipeline and was and pipeline.root != was.root):
                self.marks.clear()
            self.marks.append((now, self.position))
        self._seen = True

    def forget_pause(self) -> None:
        """A stall that paged someone must not teach that such silence is normal."""
        self.marks.clear()

    def rate(self, now: float, seconds: float) -> float | None:
        """Steps a second over at least the last `seconds`, or None if it has not been followed for that long."""
        for time, position in reversed(self.marks):
            if now - time >= seconds and time < self.marks[-1][0]:
                return (self.marks[-1][1] - position) / (self.marks[-1][0] - time)
        return None
