"""What is known of a run's data pipelines. Rates are rows per second."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from dumpwatch.model import Unreadable
from dumpwatch.settings import Section

Verdict = Literal["input_bound", "keeps_up", "unknown"]
ConsumerState = Literal["starting", "waiting", "working", "idle"]
Life = Literal["beating", "frozen", "gone", "out_of_reach", "finished", "failed"]


class Settings(Section, frozen=True, kw_only=True):
    """The `[pipeline]` table."""

    sample_seconds: Annotated[float, Meta(ge=0.01, le=3600)] = 1.0
    history_samples: Annotated[int, Meta(ge=2, le=100_000)] = 300
    stall_after_seconds: Annotated[float, Meta(gt=0)] | None = None


class Operator(Struct, frozen=True, kw_only=True, gc=False):
    """One stage. None is unknown."""

    op_id: int
    op_type: str
    name: str = ""
    """The user's functions that it runs, where the producer names them."""
    num_workers: int = 1
    children: tuple[int, ...] = ()
    depth: int = 0
    """Stages between it and the consumer."""
    inlined: bool = False
    rows: int | None = None
    rate: float | None = None
    queue_fill: float | None = None
    """Of its output queue, from 0 to 1, on average."""
    queue_empty_share: float | None = None
    busy_share: float | None = None
    """The share of time that each of its workers spent in this stage, its inputs excluded."""

    @property
    def title(self) -> str:
        return f"{self.op_type} {self.op_id}" + (f" ({self.name})" if self.name else "")


class Bottleneck(Struct, frozen=True):
    op_id: int
    op_type: str


class Diagnosis(Struct, frozen=True):
    verdict: Verdict
    evidence: str
    stage: Operator | None = None
    remedy: str | None = None


class Job(Struct, frozen=True, kw_only=True):
    """What the probe's heartbeat says of the training process."""

    life: Life
    """Once the heartbeat has ended unfinished, the process is `frozen`, `gone`, or `out_of_reach` of our sight."""
    started: float
    consumer: ConsumerState | None = None
    start_seconds: float = 0.0
    """How long the first batch took. Each epoch may start as slowly."""
    step_seconds: float = 0.0
    """The mean time from one batch to the next."""
    where: str | None = None
    """The line at which the training loop stands, while it takes no batch."""
    activity: int = 0
    """Grows while the loop takes no batch and yet does something, such as evaluating or saving."""
    paused: bool = False
    """Inside `probe.pause()`."""
    error: str | None = None


class RankPipeline(Struct, frozen=True, kw_only=True):
    rank: int
    path: str
    """The file behind it, relative to the run's folder."""
    ops: tuple[Operator, ...]
    """Each stage comes before its inputs."""
    bottleneck: Bottleneck | None
    verdict: Verdict
    evidence: str
    remedy: str | None = None
    consumer_wait_share: float | None = None
    samples: int = 0
    live: bool = False
    """Whether the file is still being replaced. If not, all else describes the past."""
    root: int | None = None
    """The last stage of the pipeline in use; a job may have others, as for evaluation."""
    progress: int = 0
    """The rows of all stages together."""
    delivered: int = 0
    """The rows that reached the consumer."""
    stuck_at: Operator | None = None
    """While no row moves, the stage that holds up a consumer that wants more."""
    quiet_seconds: float = 0.0
    """Since the file last changed."""
    job: Job | None = None
    notes: tuple[str, ...] = ()


class PipelineStatus(Struct, frozen=True):
    ranks: tuple[RankPipeline, ...] = ()
    errors: int = 0
    """Samples skipped so far."""
    unreadable: tuple[Unreadable, ...] = ()
    """Files whose latest content was skipped."""


class Ring(Struct, frozen=True):
    """An operator's latest samples. A rate is None where there was no earlier count to compare with."""

    rank: int
    op_id: int
    op_type: str
    times: list[float]
    rows: list[int]
    rates: list[float | None]
    queue_sizes: list[float | None]
