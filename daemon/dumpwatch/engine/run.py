"""The engine of one run. One thread at a time drives it; others read `status` and `store`."""

from collections.abc import Container, Iterable
from functools import partial

from msgspec.structs import replace

from dumpwatch.clock import Clock
from dumpwatch.config import Config, Run
from dumpwatch.engine import revisions, status
from dumpwatch.engine.discovery.scanner import Scanner
from dumpwatch.engine.examine import Examiner
from dumpwatch.engine.hits import HitList
from dumpwatch.engine.launches import Launches
from dumpwatch.engine.steps import thinning
from dumpwatch.engine.steps.rank import Rank, Round
from dumpwatch.errors import printable
from dumpwatch.incidents import Judge
from dumpwatch.model import Incident, RankStatus, RunStatus, Trends
from dumpwatch.pipeline import PipelineStatus
from dumpwatch.roles import Fact
from dumpwatch.sources import known, lookup
from dumpwatch.sources.paths import Parts
from dumpwatch.store import Database, RunStore
from dumpwatch.store.schema import RankTotals
from dumpwatch.tensorfiles import measure as measuring
from dumpwatch.tensorfiles.jobs import Job, Measure, Measured
from dumpwatch.watchpoints import Checker

MIN_BATCH, MAX_BATCH = 16, 16_384
MAX_ROWS_AT_HAND = 60_000
"""About so many are judged in one poll, and kept in memory for the next. The others wait in the store."""


class Engine:
    """Takes one run's records from its folders to its incidents, a batch at each `poll`.

    It is private to `dumpwatch.runs`, which gives everything else a read-only view.
    """

    def __init__(
        self,
        run: Run,
        config: Config,
        database: Database,
        *,
        finished: bool = False,
        within: Parts = (),
        ranks: Container[int] | None = None,
        measure: Measure | None = None,
        batch_seconds: float = 0.2,
        clock: Clock | None = None,
    ) -> None:
        """`finished` says that nobody is writing, so one scan is enough and nothing is waited for.

        `within` limits the work to one folder below the run's, and `ranks` to fewer than the run's own.
        `measure` replaces measuring on this machine's threads. A call of `poll` takes about `batch_seconds`.
        """
        self.clock = clock = clock or Clock()
        self.store = store = RunStore(database, run.name, run.path)
        self.graphs = known.graphs(run.path, store.catalog, partial(lookup.files_of, run.path))
        self.scanner = Scanner(run.path, store, clock, ranks or run.own_ranks, within, finished)
        self.ranks = {
            number: Rank(number, run.path, store, totals, [head for _, head in store.heads(number)])
            for number, totals in store.ranks()
        }
        self.launches = Launches(run.path)
        self.behind = True
        """Whether records are known to wait, or a scan is under way."""
        self._finished = finished
        self._measure = measure or self._measure_here
        self._batch, self._batch_seconds = MIN_BATCH * 4, batch_seconds
        self._started = clock.now()
        self._incidents = tuple(store.incidents())
        self._judge = Judge(
            run.name,
            store.catalog,
            self.graphs,
            config.detectors,
            config.ignores,
            config.watchpoints,
            self._incidents,
            database.next_incident_id,
            clock,
        )
        self._rank_status = {number: status.of_rank(rank, Trends()) for number, rank in self.ranks.items()}
        self._hit_list = HitList(store)
        self._history_room = 0
        self._waiting: dict[int, int] = {}
        """The ranks that the last poll had no room to judge, with their places in the queue."""
        self._holding: dict[int, int] = {}
        """By rank, the latest last: how many of its rows are in memory."""
        self._doubt: str | None = None
        self._not_evaluated: tuple[str, ...] = ()
        self._scanned_at = self._scan_began = self._scan_at = 0.0
        self.reconfigure(run, config)
        self._arrange()
        self.status = self._sum_up(behind=True)

    def reconfigure(self, run: Run, config: Config) -> None:
        """Apply new settings to what is checked from now on. The run's name, path and ranks must be the same."""
        self.run, self.config = run, config
        self.store.catalog.tags = config.tags
        self._awaited = run.awaited_ranks
        self.scanner.settle_seconds = config.settle_seconds
        self._hit_list.flush()
        watchpoints = revisions.adopt(config.watchpoints, self.store, self.ranks.values())
        self._rank_status = {n: status.of_rank(self.ranks[n], each.trends) for n, each in self._rank_status.items()}
        checker = Checker(watchpoints, self.store.catalog)
        self._examiner = Examiner(
            self.store,
            self._hit_list,
            self.clock,
            self.scanner,
            self.graphs,
            watchpoints,
            checker,
            self._measure,
            self._rank,
            self._judge.ignores,
            self._arrange,
        )
        self._summaries = status.WatchpointSummaries(checker)
        self._judge.reconfigure(config.detectors, config.ignores, watchpoints)
        self._history_room = 0

    def poll(self) -> bool:
        """Look for new records, examine a batch and commit. True if more can be done at once.

        Raises StateLostError, after which a new engine must take over.
        """
        scanner, now = self.scanner, self.clock.now()
        if self._finished:
            scanned = not scanner.scans
        else:
            scanned = scanner.scanning or not scanner.queued or now >= self._scan_at
        if scanned:
            self._scan_began = self._scan_began if scanner.scanning else now
            scanner.scan(now, self._batch_seconds)
            # A long backlog keeps many folders hot, and looking at them must not crowd out the checking.
            self._scan_at = self._scan_began + (self.clock.now() - self._scan_began) * 8
        if not scanner.scanning:
            self._scanned_at = self._scanned_at if scanner.problem else self.clock.wall()
            self._examine()
            self._advance(now)
        scanner.save(cool=scanned and not self._finished and not scanner.scanning)
        self.behind = scanner.scanning or scanner.queued > 0
        more = self.behind or any(rank.due for rank in self.ranks.values())
        if self._finished and not more:
            self._conclude()
        if not (self._finished and self.behind):  # nobody reads the hits of a finished run before its end
            self._hit_list.flush()
        self.store.commit()
        self._release_rows()
        self.status = self._sum_up(self.lagging)
        return more

    @property
    def lagging(self) -> bool:
        """Whether the verdict must wait. A later scan that has found nothing so far leaves it as it stands."""
        return self.scanner.queued > 0 or not self.scanner.scans

    def follow_pace(self, pipeline: PipelineStatus) -> None:
        """Take in a sample of the data pipeline. The next poll records the stalls and stragglers that it shows."""
        pace = self._judge.pace
        pace.stall_after_seconds = self.run.stall_after_seconds or self.config.pipeline.stall_after_seconds
        progress = {each.rank: (each.execution, each.iteration, each.tensors) for each in self.status.ranks}
        pace.update(self.clock.now(), progress, self.scanner.queued, pipeline)

    @property
    def only_loose_files(self) -> bool:
        """Whether nothing has come from any folder below the run's own."""
        stints = (stint for rank in self.ranks.values() for stint in rank.stints if not stint.series)
        return all(head.folders == (b"",) for stint in stints for head in stint.heads)

    @property
    def has_logs(self) -> bool:
        """Whether the run's folder is a job's own, in which it keeps much that is no dump."""
        return any(stint.series for rank in self.ranks.values() for stint in rank.stints)

    def is_fresh(self, incident: Incident) -> bool:
        """Whether it is open, and belongs to a job that runs now or has only just stopped.

        While there is a backlog, a later start of the job may still be waiting in it.
        """
        rank = self.ranks.get(incident.rank)
        if not rank or incident.state != "open" or self.behind or any(each.due for each in self.ranks.values()):
            return False
        return self.launches.is_live(incident, self.clock.wall_ns() // 1000, rank.shift(rank.latest.lane))

    def _rank(self, number: int) -> Rank:
        if number not in self.ranks:
            self.ranks[number] = Rank(number, self.run.path, self.store, RankTotals(is_plotted=True), [])
        return self.ranks[number]

    def _measure_here(self, job: Job) -> Measured:
        return measuring.measure(job, self.config.workers)

    def _examine(self) -> None:
        batch = self.scanner.take(self._batch, self._examiner.hits_in)
        if not batch:
            return
        start = self.clock.now()
        self._examiner.examine(batch)
        sizes = [(len(each.rows), len(each.skimmed.rows) if each.skimmed else 0) for _, each in batch]
        self._history_room -= sum(thinning.cost(*size, self.config.history) for size in sizes)
        count = sum(map(sum, sizes))
        fitting = int(count * self._batch_seconds / max(self.clock.now() - start, 1e-6))
        if 2 * count >= self._batch or fitting < count:  # a stream gives whole steps, and so a little less
            self._batch = max(MIN_BATCH, min(fitting, self._batch * 8, MAX_BATCH))

    def _arrange(self) -> None:
        """Bring the stints and their executions up to date with the steps that have been placed."""
        for rank in self.ranks.values():
            rank.arrange()
        renumbered = {}
        for stint, execution in self.launches.number({n: rank.stints for n, rank in self.ranks.items()}).items():
            if execution != stint.execution:
                renumbered[stint.rank, stint.execution] = execution
                self.ranks[stint.rank].renumber(stint, execution)
        self._judge.renumber(renumbered)
        for rank in self.ranks.values():
            for head, old in rank.relabel():
                for folder in head.folders if old >= 0 else ():
                    self.scanner.relabel(folder, old, head.execution)

    def _advance(self, now: float) -> None:
        scanner, judge = self.scanner, self._judge
        quiet = {
            number
            for number, rank in self.ranks.items()
            if not rank.settled and not scanner.has_queued(number)
            if scanner.is_settled(scanner.found_at.get(number, self._started))
        }
        if due := [rank for rank in self.ranks.values() if rank.due or rank.number in quiet]:
            self._review_launches()
            self._advance_some(due, quiet)
            self._review_launches()  # a launch takes over only once it has a whole step
        self._record(judge.incidents())
        if due:
            self._retire_launches()
            notes = self.graphs.of(due[0].number).facts(Fact.NOT_EVALUATED)
            self._not_evaluated = tuple(sorted(self.store.catalog.tensors[each].label for each in notes))
            self._doubt = self.launches.doubt(self._incidents, judge.mended())
            self._note_checkpoints()
        if self._history_room <= 0:
            self._history_room = thinning.thin(self.ranks.values(), self._incidents, self.config.history)

    def _conclude(self) -> None:
        """The order in which a finished run's incidents were opened depends on the batches, and must not show."""
        self._record(self._judge.numbered_afresh())
        self._doubt = self.launches.doubt(self._incidents, self._judge.mended())

    def _advance_some(self, due: list[Rank], quiet: set[int]) -> None:
        """Those that must wait have the first turn in the next poll."""
        room, waited, self._waiting = MAX_ROWS_AT_HAND, self._waiting, {}
        for rank in sorted(due, key=lambda rank: waited.get(rank.number, len(waited))):
            if room > 0:
                room -= rank.unsettled
                self._advance_rank(rank, rank.number in quiet)
                if rank.unjudged > MAX_ROWS_AT_HAND // 4:
                    self._scan_at = 0.0  # only a scan can show that a step is over, and those behind it pile up
            else:
                rank.due, self._waiting[rank.number] = True, len(self._waiting)
                rank.save()
            self._holding.pop(rank.number, None)
            self._holding[rank.number] = rank.contents.held

    def _release_rows(self) -> None:
        """The rank that was served last keeps its rows, however many, since its step may be growing."""
        while len(self._holding) > 1 and sum(self._holding.values()) > MAX_ROWS_AT_HAND and self.store.is_sound:
            number = next(iter(self._holding))
            self.ranks[number].contents.release()
            del self._holding[number]

    def _note_checkpoints(self) -> None:
        self.store.put_saved(self._judge.saved())
        for source in known.SOURCES if self.has_logs else ():
            self.store.put_saved({path: (0, count) for path, count in source.checkpoints(self.run.path).items()})

    def _retire_launches(self) -> None:
        """All ranks let go of a launch together, or its incidents would lose the share of those that did so first."""
        if restarted := [rank for rank in self.ranks.values() if len(rank.stints) > 2]:
            needed = set().union(*(rank.needed(self.launches.ended) for rank in self.ranks.values()))
            for rank in restarted:
                rank.retire(self._judge, needed)

    def _review_launches(self) -> None:
        self.launches.review()
        self._judge.ended, self._judge.paused = self.launches.ended, self.launches.paused

    def _advance_rank(self, rank: Rank, quiet: bool) -> None:
        scanner = self.scanner
        rank.advance(
            Round(
                judge=self._judge,
                graph=self.graphs.of(rank.number),
                missing=self._missing,
                is_done=scanner.is_done,
                scan=scanner.scans + self._finished,
                quiet=quiet,
                previews=not self._finished,
                ended=self.launches.ended,
                rows_per_checkpoint=thinning.checkpoint_rows(len(self.ranks), self.config.history),
            )
        )
        latest = rank.latest
        self._rank_status[rank.number] = status.of_rank(rank, self._judge.trends(rank.number, latest.execution))
        # A job that starts again returns first to where it began, the first time or the last.
        firsts = (*rank.stints[0].heads[0].folders, *rank.stints[-1].heads[0].folders)
        scanner.frontier.pin(rank.number, firsts, latest.folders, latest.iteration)

    def _missing(self, folders: Iterable[bytes]) -> int:
        return sum(map(self.scanner.count_missing, folders))

    def _record(self, incidents: tuple[Incident, ...]) -> None:
        if incidents is self._incidents:
            return
        before = {incident.id: incident for incident in self._incidents}
        for incident in incidents:
            if before.pop(incident.id, None) != incident:
                self.store.put_incident(incident)
        for number in before:
            self.store.drop_incident(number)
        self.store.progress.incidents_dropped += self._judge.take_dropped()
        self._incidents = incidents

    def _gap(self) -> str | None:
        """One source's gap does not matter where another shows the training."""
        catalog = self.store.catalog
        sources = {source for start, source in catalog.spans if start < len(catalog.tensors)}
        return next((gap for source, gap in self.scanner.gaps.items() if gap and sources <= {source}), None)

    def _sum_up(self, behind: bool) -> RunStatus:
        scanner, progress = self.scanner, self.store.progress
        checked = status.checked(self.ranks.values())
        named = len(self.store.catalog.tensors) if checked.tensors and not (behind and self._finished) else 0
        ranks: tuple[RankStatus, ...] = tuple(each for _, each in sorted(self._rank_status.items()))
        unjudged = 0 if self._finished else sum(rank.unjudged for rank in self.ranks.values())
        summary = RunStatus(
            name=self.run.name,
            path=printable(self.run.path),
            checked=checked,
            watchpoints=tuple(
                self._summaries.of(each, progress.watchpoints.get(each.name), named) for each in self.config.watchpoints
            ),
            incidents=self._incidents,
            ranks=ranks,
            missing_ranks=tuple(sorted(self._awaited - self.ranks.keys())),
            last_good_iteration=status.last_good_iteration(self.launches, self._incidents, scanner.flaws),
            unreadable=status.unreadable(scanner.flaws),
            unreadable_now=sum(map(len, scanner.flaws.values())),
            unreadable_total=progress.unreadable_total,
            backlog=scanner.queued + unjudged + (0 if self._finished else scanner.waiting),
            scanned_at=self._scanned_at,
            problem=scanner.problem or (None if behind else self._gap()),
            doubt=self._doubt,
            not_evaluated=self._not_evaluated,
            incidents_dropped=progress.incidents_dropped,
            awaited=bool(scanner.problem) and not scanner.blocked,
        )
        return replace(summary, verdict=status.verdict(summary, behind or unjudged > 0))
