"""The values that cross package boundaries and appear in JSON."""

from typing import Literal

from msgspec import Struct

Severity = Literal["info", "warning", "critical"]
Cause = Literal["computed", "batch", "weights", "unknown"]
Direction = Literal["input", "output"]
Sign = Literal["nan", "+inf", "-inf"]

SEVERITIES: tuple[Severity, ...] = ("info", "warning", "critical")

ADDED_LATE = "was added or changed after the latest tensor was checked"
"""The problem of a watchpoint that has had no chance yet."""

_RELATIONS = {"gt": "above", "ge": "at least", "lt": "below", "le": "at most"}


class Tensor(Struct, frozen=True, gc=False):
    """What stays the same about a tensor from one iteration and rank to the next."""

    graph: int
    op_type: str
    node: str
    """As the dump spells it: the name field of the file, or msprobe's record name."""
    io: Direction
    slot: int
    label: str = ""
    """The source's own name for the slot, where it has one, such as msprobe's `parameters.weight`."""


class Layout(Struct, frozen=True, gc=False):
    dtype: str
    """NumPy's name for the type that the producer declared, or `bfloat16` and the like."""
    shape: tuple[int, ...]


class Statistics(Struct, frozen=True, kw_only=True):
    """One row of the table, for people. From `zero` on, only finite elements count. None is unknown or undefined."""

    dtype: str
    shape: tuple[int, ...]
    count: int | None
    nan: int | None
    pos_inf: int | None
    neg_inf: int | None
    zero: int | None
    negative: int | None
    positive: int | None
    min: float | None
    max: float | None
    mean: float | None
    abs_mean: float | None
    sd: float | None
    l2: float | None
    non_finite: tuple[Sign, ...]
    """What is known to be there, also where the source gives no counts."""


class Observation(Struct, frozen=True):
    """One tensor's value at one moment."""

    tensor: Tensor
    rank: int
    execution: int
    iteration: int
    sequence: int
    statistics: Statistics


class Hit(Struct, frozen=True, kw_only=True):
    """One watchpoint matching one tensor."""

    id: int = 0
    run: str = ""
    watchpoint: str
    node: str
    op_type: str
    rank: int
    graph: int
    iteration: int
    sequence: int
    io: Direction
    slot: int
    dtype: str
    shape: tuple[int, ...]
    statistic: str
    """The parameter that was crossed, such as `max_gt`; for non-finite values `nan` or `inf`."""
    value: float | None
    """None where the source shows that the limit was crossed, but not by how much."""
    limit: float | None

    @property
    def crossing(self) -> str:
        """The statistic and its limit in words: `max is 12, above 10`."""
        name, _, operator = self.statistic.rpartition("_")
        if operator in _RELATIONS and self.limit is not None:
            value = "" if self.value is None else f"{self.value:.6g}, "
            return f"{name} is {value}{_RELATIONS[operator]} {self.limit:.6g}"
        if self.statistic in ("nan", "inf"):
            return f"holds {'' if self.value is None else f'{self.value:,.0f} '}{self.statistic.replace('nan', 'NaN')}"
        return self.statistic.replace("_", " ")


class Incident(Struct, frozen=True, kw_only=True):
    """One fault, however many tensors, iterations and ranks it touches."""

    id: int = 0
    run: str = ""
    state: Literal["open", "closed"] = "open"
    kind: str
    """The name of a row of `kinds.KINDS`."""
    severity: Severity
    rank: int
    graph: int = 0
    iteration: int
    node: str
    op_type: str
    cause: Cause | None = None
    source: str | None = None
    """`FILE:LINE` of the innermost call outside the framework and the dumper."""
    user_source: str | None = None
    """The same, outside all installed packages."""
    summary: str
    reason: str | None = None
    """The likely reason, where the evidence shows one."""
    location: str | None = None
    """Where in the tensor the bad elements are, if the elements were dumped."""
    advice: str | None = None
    """What to do next."""
    harmed: tuple[str, ...] = ()
    """What a non-finite value reached: `loss`, `gradients`, `weights`, `optimizer_state` or `running_statistics`."""
    execution: int = 0
    sequence: int = 0
    """Of the origin's row."""
    first_iteration: int | None = None
    """The onset of an earlier fault that led to this one, such as a spike before a NaN."""
    last_iteration: int = 0
    last_good_iteration: int | None = None
    """The last that was wholly checked before this incident's onset."""
    recovered_iteration: int | None = None
    """The first that showed the run sound again. None while it is open, or if it ended only with the job."""
    ranks: tuple[int, ...] = ()
    suspects: tuple[int, ...] = ()
    """Where nothing tells which of several ranks is at fault: all of them. `rank` is then only the first."""
    hits: int = 0
    watchpoint: str | None = None
    ignored: bool = False
    """Silenced by an `[[ignore]]` table, which also lowers its severity to `info`."""
    story: tuple[str, ...] = ()
    """Sentences in the order of events: what led to the fault, what followed, and what the dump cannot show."""
    path: tuple[str, ...] = ()
    """Nodes from the origin to its consequence."""
    evidence: tuple[Observation, ...] = ()
    """The origin's inputs and outputs."""
    opened_at: float = 0.0
    """When dumpwatch found it, in seconds since the epoch."""

    @property
    def onset(self) -> int:
        return self.iteration if self.first_iteration is None else self.first_iteration

    @property
    def is_alert(self) -> bool:
        """Whether a person should look."""
        return self.severity != "info"

    @property
    def needs_snapshot(self) -> bool:
        """A NaN loss may pass, and take its evidence with it."""
        return self.severity == "critical" or (self.is_alert and "loss" in self.harmed)


class Trends(Struct, frozen=True):
    """A rank's latest values. Each is None where the run does not show it or it is not finite."""

    loss: float | None = None
    gradient_norm: float | None = None
    weight_norm: float | None = None
    overflow_headroom: float | None = None
    """The least ratio of a type's largest finite value to a tensor's largest magnitude."""
    non_finite: dict[str, Sign] = {}
    """What `loss` and `gradient_norm` are, where they are None for not being finite."""
    learning_rate: float | None = None
    loss_scale: float | None = None


class Checked(Struct, frozen=True):
    iterations: int = 0
    tensors: int = 0
    bytes: int = 0


class Unreadable(Struct, frozen=True, omit_defaults=True):
    path: str
    """Relative to the run's folder."""
    reason: str
    cut: bool = False
    """Whether it looks unfinished, rather than wrong."""


class WatchpointStatus(Struct, frozen=True, kw_only=True):
    name: str
    hits: int = 0
    evaluated: int = 0
    not_evaluated: int = 0
    reasons: dict[str, int] = {}
    """Why tensors were not evaluated."""
    problem: str | None = None
    """Set while the watchpoint has been evaluated on no tensor; holds the nearest names if it matched none."""


class RankStatus(Struct, frozen=True, kw_only=True):
    rank: int
    execution: int
    iteration: int
    tensors: int
    bytes: int
    hits: dict[str, int]
    updated_at: float
    """When its latest tensor was checked, in seconds since the epoch."""
    trends: Trends


Verdict = Literal["healthy", "unchecked", "warning", "critical"]


class RunStatus(Struct, frozen=True, kw_only=True):
    """All that is known of a run at one moment. The engine replaces it whole, so any thread may read it."""

    name: str
    path: str
    verdict: Verdict = "unchecked"
    checked: Checked = Checked()
    watchpoints: tuple[WatchpointStatus, ...] = ()
    incidents: tuple[Incident, ...] = ()
    ranks: tuple[RankStatus, ...] = ()
    missing_ranks: tuple[int, ...] = ()
    """Expected ranks that never wrote."""
    last_good_iteration: int | None = None
    """The last iteration checked before the first open warning or critical incident began."""
    unreadable: tuple[Unreadable, ...] = ()
    """Files that are unreadable now; at most the first thousand."""
    unreadable_now: int = 0
    unreadable_total: int = 0
    backlog: int = 0
    """Records found and not yet checked, those still being written included."""
    scanned_at: float = 0.0
    problem: str | None = None
    """Why the run cannot be read, or has nothing to check."""
    awaited: bool = False
    """Whether the problem is only that the job has yet to write."""
    doubt: str | None = None
    """Why it cannot be told whether an incident is over."""
    not_evaluated: tuple[str, ...] = ()
    """What the style of the job hides from its source, so that the verdict does not cover it."""
    incidents_dropped: int = 0
    """Closed incidents that are no longer listed, since the run has had more than it keeps."""

    @property
    def has_gaps(self) -> bool:
        """Whether something that should have been checked was not."""
        blind = any(watchpoint.problem for watchpoint in self.watchpoints)
        return bool(
            not self.checked.tensors or self.unreadable_now or self.missing_ranks or self.problem or self.doubt or blind
        )


class DiskStatus(Struct, frozen=True, kw_only=True):
    """What a run's dump takes of its disk."""

    dump_bytes: int = 0
    written_bytes: int = 0
    """What the dump has gained since the daemon started, whatever was deleted."""
    free_bytes: int | None = None
    free_files: int | None = None
    budget_bytes: int | None = None
    pruned_iterations: int = 0
    pruned_bytes: int = 0
    problem: str | None = None
    """Why the budget cannot be met."""


class Snapshot(Struct, frozen=True, kw_only=True):
    path: str
    trigger: str
    time: float
    bytes: int
    runs: tuple[str, ...] = ()
    incidents: tuple[int, ...] = ()
    """Those for which it was written."""


class RecorderStatus(Struct, frozen=True, kw_only=True):
    enabled: bool = True
    written: dict[str, int] = {}
    """By trigger, since the daemon started."""
    errors: int = 0
    problem: str | None = None
    """Why the latest snapshot failed."""
    snapshots: tuple[Snapshot, ...] = ()
    """Those on disk, the newest first."""
