"""What the page, the metrics and the snapshots are made from. Any thread may read it."""

from collections.abc import Callable

from msgspec import Struct

from dumpwatch.model import DiskStatus, RecorderStatus, RunStatus
from dumpwatch.pipeline import PipelineStatus, Ring
from dumpwatch.runs.reader import RunReader


class RunView(Struct, frozen=True, kw_only=True):
    status: RunStatus
    root: str
    """The run's folder as the system spells it; `status.path` is for showing."""
    reader: RunReader | None = None
    """None until the run's state has been loaded."""
    pipeline: PipelineStatus | None = None
    rings: Callable[[], list[Ring]] = list
    """Gives the latest samples of the pipeline."""
    disk: DiskStatus = DiskStatus()
    event_errors: int = 0
    """How often file events failed, leaving only the timer."""


class Overview(Struct, frozen=True, kw_only=True):
    runs: tuple[RunView, ...]
    ready: bool = True
    recorder: RecorderStatus = RecorderStatus()
    reload_problem: str | None = None
    state_problem: str | None = None
    state_errors: int = 0
    actions: int = 0
    action_errors: int = 0
