"""Prometheus metrics. Each scrape is built from the latest status, so it never touches a dump."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector as BaseCollector

from dumpwatch import __version__
from dumpwatch.model import SEVERITIES, Incident, RankStatus
from dumpwatch.pipeline import metrics as pipeline
from dumpwatch.runs import Overview, RunView

MAX_DESCRIBED = 10
"""Open incidents per run in `dumpwatch_incident_info`."""
MAX_LABEL = 300
MAX_HIT_SERIES = 400
"""Past this many pairs of rank and watchpoint in a run, those with no hit yet are left out."""

Value = float | None

_DAEMON: tuple[tuple[str, str, Callable[[Overview], Value]], ...] = (
    ("config_last_reload_successful", "Whether the last reload succeeded.", lambda o: not o.reload_problem),
    ("state_saved", "Whether the state is being saved to disk.", lambda o: not o.state_problem),
    ("state_errors_total", "Times that the state database failed.", lambda o: o.state_errors),
    ("snapshot_errors_total", "Snapshots that could not be written.", lambda o: o.recorder.errors),
    ("actions_total", "Actions started.", lambda o: o.actions),
    ("action_errors_total", "Actions that failed or timed out.", lambda o: o.action_errors),
)

_RUN: tuple[tuple[str, str, Callable[[RunView], Value]], ...] = (
    (
        "run_healthy",
        "1 if all was checked and no warning or critical incident is open.",
        lambda v: v.status.verdict == "healthy",
    ),
    (
        "run_readable",
        "0 while the folder is missing, unreadable, hung or has nothing to check.",
        lambda v: not v.status.problem,
    ),
    ("unreadable_files_total", "Files found unreadable.", lambda v: v.status.unreadable_total),
    ("unreadable_files", "Files that are unreadable now.", lambda v: v.status.unreadable_now),
    ("backlog_files", "Records found and not yet checked.", lambda v: v.status.backlog),
    ("missing_ranks", "Expected ranks that never wrote.", lambda v: len(v.status.missing_ranks)),
    (
        "last_good_iteration",
        "The last iteration checked before any open fault.",
        lambda v: v.status.last_good_iteration,
    ),
    (
        "last_scan_timestamp_seconds",
        "When the folder was last scanned; all values date from then.",
        lambda v: v.status.scanned_at,
    ),
    (
        "last_tensor_timestamp_seconds",
        "When a tensor was last checked.",
        lambda v: max((r.updated_at for r in v.status.ranks), default=None),
    ),
    ("file_event_errors_total", "Times that file events failed, leaving the timer.", lambda v: v.event_errors),
    ("dump_size_bytes", "Size of the run on disk.", lambda v: v.disk.dump_bytes),
    ("dump_free_bytes", "Free space on the run's file system.", lambda v: v.disk.free_bytes),
    ("dump_free_files", "Free inodes there.", lambda v: v.disk.free_files),
    ("dump_written_bytes_total", "Growth of the run, whatever was deleted.", lambda v: v.disk.written_bytes),
    ("dump_budget_bytes", "The configured max_bytes.", lambda v: v.disk.budget_bytes),
    ("dump_over_budget", "1 if pruning cannot meet the budget.", lambda v: bool(v.disk.problem)),
    ("pruned_iterations_total", "Iteration folders deleted by pruning.", lambda v: v.disk.pruned_iterations),
    ("pruned_bytes_total", "Bytes deleted by pruning.", lambda v: v.disk.pruned_bytes),
)

_RANK: tuple[tuple[str, str, Callable[[RankStatus], Value]], ...] = (
    ("tensors_checked_total", "Tensors checked.", lambda r: r.tensors),
    ("bytes_checked_total", "Bytes of tensor data read.", lambda r: r.bytes),
    ("last_iteration", "The iteration of the latest tensor.", lambda r: r.iteration),
    ("loss", "The latest loss; absent while it is not finite.", lambda r: r.trends.loss),
    ("gradient_norm", "The latest L2 norm of all gradients, likewise.", lambda r: r.trends.gradient_norm),
    ("weight_norm", "The latest L2 norm of all weights, likewise.", lambda r: r.trends.weight_norm),
    ("learning_rate", "The latest learning rate, where the source shows one.", lambda r: r.trends.learning_rate),
    ("loss_scale", "The latest loss scale, where the source shows one.", lambda r: r.trends.loss_scale),
    (
        "overflow_headroom_ratio",
        "The factor by which some tensor may still grow before it overflows.",
        lambda r: r.trends.overflow_headroom,
    ),
)

_DESCRIBING = (
    *("run", "id", "kind", "severity", "rank", "iteration"),
    *("node", "op_type", "cause", "source", "user_source", "watchpoint"),
)


class Collector(BaseCollector):
    def __init__(self, overview: Callable[[], Overview]) -> None:
        self._overview = overview

    def collect(self) -> Iterator[Metric]:
        overview = self._overview()
        runs = {view.status.name: view for view in overview.runs}
        yield _family("build_info", "The version of dumpwatch.", ["version"], [((__version__,), 1)])
        for name, text, of_daemon in _DAEMON:
            yield _family(name, text, [], [((), of_daemon(overview))])
        triggers = dict.fromkeys(("signal", "incident", "crash", "stop"), 0) | overview.recorder.written
        yield _family("snapshots_total", "Snapshots written.", ["trigger"], [((k,), n) for k, n in triggers.items()])
        for name, text, of_run in _RUN:
            yield _family(name, text, ["run"], [((run,), of_run(view)) for run, view in runs.items()])
        ranks = [(run, rank) for run, view in runs.items() for rank in view.status.ranks]
        for name, text, of_rank in _RANK:
            yield _family(name, text, ["run", "rank"], [((run, rank.rank), of_rank(rank)) for run, rank in ranks])
        yield from _watchpoints(runs)
        yield from _incidents(
            {run: [i for i in view.status.incidents if i.state == "open"] for run, view in runs.items()}
        )
        yield _closed_incidents(runs)
        yield from pipeline.families({run: view.pipeline for run, view in runs.items() if view.pipeline})


def _family(name: str, text: str, labels: Iterable[str], samples: Iterable[tuple[Iterable[object], Value]]) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"dumpwatch_{name}", text, labels=list(labels))
    for values, value in samples:
        if value is not None:
            family.add_metric([str(each) for each in values], value)
    return family


def _watchpoints(runs: dict[str, RunView]) -> Iterator[Metric]:
    points = [(run, each) for run, view in runs.items() for each in view.status.watchpoints]
    hits = []
    for run, each in points:
        status = runs[run].status
        absent = 0 if len(status.ranks) * len(status.watchpoints) <= MAX_HIT_SERIES else None
        hits += [((run, rank.rank, each.name), rank.hits.get(each.name, absent)) for rank in status.ranks]
    yield _family("watchpoint_hits_total", "Tensors that a watchpoint matched.", ["run", "rank", "watchpoint"], hits)
    labels = ["run", "watchpoint"]
    evaluated = [((run, each.name), each.evaluated) for run, each in points]
    yield _family("watchpoint_evaluated_total", "Tensors on which a watchpoint was evaluated.", labels, evaluated)
    skipped = [((run, each.name), each.not_evaluated) for run, each in points]
    yield _family("watchpoint_not_evaluated_total", "Tensors for which it could not be.", labels, skipped)


def _incidents(runs: dict[str, list[Incident]]) -> Iterator[Metric]:
    counts = Counter((run, each.kind, each.severity) for run, incidents in runs.items() for each in incidents)
    # A zero for every kind would be dozens of series a run. Those of one kind make `> 0` and `sum` work from the start.
    keys = sorted({*counts, *((run, "non_finite", severity) for run in runs for severity in SEVERITIES)})
    yield _family("incidents_open", "Open incidents.", ["run", "kind", "severity"], [(k, counts[k]) for k in keys])
    described = [
        (each, [str("" if (value := getattr(each, name)) is None else value)[-MAX_LABEL:] for name in _DESCRIBING])
        for incidents in runs.values()
        for each in sorted((i for i in incidents if i.is_alert), key=lambda i: i.severity != "critical")[:MAX_DESCRIBED]
    ]
    text = f"Where an open warning or critical incident began; at most {MAX_DESCRIBED} a run."
    yield _family("incident_info", text, _DESCRIBING, [(labels, 1) for _, labels in described])
    onsets = [((each.run, each.id), each.iteration) for each, _ in described]
    yield _family("incident_iteration", "The iteration in which such an incident began.", ["run", "id"], onsets)
    ranks = [((each.run, each.id), each.rank) for each, _ in described]
    yield _family("incident_rank", "The rank on which it began.", ["run", "id"], ranks)


def _closed_incidents(runs: dict[str, RunView]) -> Metric:
    """A spike or a NaN loss may come and go between two scrapes."""
    latest = {
        (run, each.kind): each.opened_at
        for run, view in runs.items()
        for each in sorted(view.status.incidents, key=lambda incident: incident.opened_at)
        if each.is_alert and each.state == "closed"
    }
    text = "When the latest warning or critical incident that has closed was found."
    return _family("closed_incident_timestamp_seconds", text, ["run", "kind"], latest.items())
