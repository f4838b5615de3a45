"""What has been seen of each rank's progress, from which limits are learnt."""

from collections import deque
from statistics import median_low

from dumpwatch.model import Incident, Severity
from dumpwatch.pipeline.status import Job, Operator, RankPipeline

MIN_GAPS = 2
MAX_MARKS = 300
PAUSE_MEMORY_SECONDS = 6 * 3600
OUTLIVED_SECONDS = 60
OUTLIVED_ITERATIONS = 5
"""A counter file that stays quiet through this many new iterations is left over from another job."""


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
        self.paged = False
        """Whether its present silence is a warning."""
        self.marks: deque[tuple[float, int]] = deque(maxlen=MAX_MARKS)
        """The time and position at each update that showed a new step."""
        self.usual_gap = 0.0
        self._gaps: deque[float] = deque(maxlen=5)
        self._pauses: deque[tuple[float, float]] = deque(maxlen=20)
        """When each long pause ended, and the silence that it makes normal."""
        self._seen = False
        self._tensors_at_step = 0
        self._iterations_unaccompanied = 0

    @property
    def job(self) -> Job | None:
        return self.pipeline.job if self.pipeline else None

    @property
    def position(self) -> int:
        """How far it has come: batches if it has counters, else iterations."""
        return self.pipeline.delivered if self.pipeline else self.iteration

    @property
    def kind(self) -> tuple[int | None, int] | None:
        """Positions compare only between ranks of one kind."""
        return (self.pipeline.root, len(self.pipeline.ops)) if self.pipeline else None

    @property
    def learnt(self) -> bool:
        return len(self._gaps) >= MIN_GAPS

    @property
    def sequence(self) -> int:
        """Tells one episode from another, and stays the same when the daemon restarts."""
        rows = self.pipeline.progress if self.pipeline else 0
        return (rows + (int(self.job.started * 1e6) if self.job else self.tensors)) % 2**63

    def limit(self, least: float) -> float:
        """The silence that is far past its pace: ten usual steps, and longer than the pauses that it is known for."""
        return max(least, 10 * self.usual_gap, *(allowed for _, allowed in self._pauses))

    def rate(self, now: float, seconds: float) -> float | None:
        """Steps a second over at least the last `seconds`, or None if it has not been followed for that long."""
        for time, position in reversed(self.marks):
            if now - time >= seconds and time < self.marks[-1][0]:
                return (self.marks[-1][1] - position) / (self.marks[-1][0] - time)
        return None

    def update(
        self, now: float, dump: tuple[int, int, int] | None, pipeline: RankPipeline | None, behind: bool
    ) -> None:
        """`behind` says that tensors wait to be checked, so that the dump's pace is the daemon's, not the job's."""
        was, position, (execution, iteration, tensors) = self.pipeline, self.position, dump or (0, 0, 0)
        pipeline = None if self._is_outlived(pipeline, iteration != self.iteration and not behind) else pipeline
        blind = behind and not pipeline
        restarted = execution != self.execution or bool(pipeline) != bool(was) or not self._seen
        moved = tensors != self.tensors or blind
        if pipeline and was:
            moved |= pipeline.progress != was.progress
            restarted |= _has_restarted(pipeline, was)
            self.active_at = now if _does_other_work(pipeline.job, was.job) else self.active_at
        if iteration != self.iteration:
            self.tensors_per_iteration = (tensors - self._tensors_at_step) / max(1, iteration - self.iteration)
            self._tensors_at_step = tensors
        self.pipeline, self.execution, self.iteration, self.tensors = pipeline, execution, iteration, tensors

        if restarted or blind:
            self.marks.clear()
        if restarted:
            self._gaps.clear()
            self._pauses.clear()
            self.usual_gap = self.job.step_seconds if self.job else 0.0
        elif self.position != position and not blind:
            self._note_step(now, self.position < position or bool(pipeline and was and pipeline.root != was.root))
        if moved or restarted:
            self.moved_at = now - (pipeline.quiet_seconds if pipeline and pipeline.job and not self._seen else 0)
            self.paged = False
        self._seen = True

    def _is_outlived(self, pipeline: RankPipeline | None, stepped: bool) -> bool:
        """Whether the counter file is left over from another job, since the dump goes on without it."""
        is_quiet = pipeline is not None and pipeline.quiet_seconds > OUTLIVED_SECONDS
        self._iterations_unaccompanied = self._iterations_unaccompanied + stepped if is_quiet else 0
        return self._iterations_unaccompanied >= OUTLIVED_ITERATIONS

    def _note_step(self, now: float, renumbered: bool) -> None:
        if self.marks:
            gap = now - self.marks[-1][0]
            # A pause with visible work is excused each time, so it need not loosen the limit for a hang.
            if self._gaps and gap > 3 * max(1, self.usual_gap) and self.active_at <= self.marks[-1][0]:
                self._pauses.append((now, gap * (1.5 if self.paged else 3)))
            self._gaps.append(gap)
            self.usual_gap = median_low(self._gaps)
        while self._pauses and now - self._pauses[0][0] > PAUSE_MEMORY_SECONDS:
            self._pauses.popleft()
        if renumbered:
            self.marks.clear()
        self.marks.append((now, self.position))

    def incident(self, kind: str, severity: Severity, stage: Operator | None, summary: str) -> Incident:
        """A finding at the place where this rank stands."""
        return Incident(
            kind=kind,
            severity=severity,
            rank=self.rank,
            iteration=self.iteration,
            last_iteration=self.iteration,
            execution=self.execution,
            sequence=self.sequence,
            node=stage.title if stage else f"rank {self.rank}",
            op_type=stage.op_type if stage else "",
            summary=summary,
        )


def _has_restarted(now: RankPipeline, was: RankPipeline) -> bool:
    return now.progress < was.progress or bool(now.job and was.job and now.job.started != was.job.started)


def _does_other_work(now: Job | None, was: Job | None) -> bool:
    return bool(now and was and (now.activity != was.activity or now.paused))
