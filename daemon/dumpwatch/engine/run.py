"""The engine of one run. One thread at a time drives it; others read `status` and `store`."""

from collections.abc import Iterable

from msgspec.structs import replace

from dumpwatch.clock import Clock
from dumpwatch.config import Config, Run
from dumpwatch.engine import status
from dumpwatch.engine.discovery.scanner import Scanner
from dumpwatch.engine.discovery.segments import POSITION_BITS, position
from dumpwatch.engine.examine import Examiner
from dumpwatch.engine.steps import thinning
from dumpwatch.engine.steps.rank import Rank
from dumpwatch.errors import printable
from dumpwatch.incidents import Judge
from dumpwatch.model import Incident, RankStatus, RunStatus, Trends
from dumpwatch.pipeline import PipelineStatus
from dumpwatch.sources import known, layouts
from dumpwatch.sources.paths import Parts, parts_of
from dumpwatch.store import Database, RunStore
from dumpwatch.store.schema import RankTotals
from dumpwatch.tensorfiles import measure as measuring
from dumpwatch.tensorfiles.jobs import Job, Measure, Measured
from dumpwatch.watchpoints import Checker

MIN_BATCH, MAX_BATCH = 16, 16_384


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
        measure: Measure | None = None,
        batch_seconds: float = 0.2,
        clock: Clock | None = None,
    ) -> None:
        """`finished` says that nobody is writing, so one scan is enough and nothing is waited for.

        `within` limits the work to one folder below the run's.
        `measure` replaces measuring on this machine's threads. A call of `poll` takes about `batch_seconds`.
        """
        self.clock = clock = clock or Clock()
        self.store = store = RunStore(database, run.name, run.path)
        self.graphs = known.graphs(run.path, store.catalog)
        self.scanner = Scanner(run.path, store, clock, run.own_ranks, within, finished)
        self.ranks = {
            number: Rank(
                number, run.path, store, totals, [head for _, head in store.heads(number)], previews=not finished
            )
            for number, totals in store.ranks()
        }
        self.behind = True
        """Whether records are known to wait, or a scan is under way."""
        # What the first scan finds was there before us: on first sight, on new ranks, or if our state is out of date.
        progress = store.progress
        self._inheriting = progress.inherited is None or progress.ranks != run.own_ranks or bool(database.problem)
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
        self._history_room = 0
        self._scanned_at = self._scan_began = self._scan_at = 0.0
        self.reconfigure(run, config)
        self.status = self._sum_up(behind=True)

    def reconfigure(self, run: Run, config: Config) -> None:
        """Apply new settings to what is checked from now on. The run's name, path and ranks must be the same."""
        self.run, self.config = run, config
        self._awaited = run.awaited_ranks
        self.scanner.settle_seconds = config.settle_seconds
        checker = Checker(config.watchpoints, self.store.catalog)
        self._examiner = Examiner(
            self.store,
            self.clock,
            self.scanner,
            self.graphs,
            config.watchpoints,
            checker,
            self._measure,
            self._rank,
            self._judge.ignores,
        )
        self._summaries = status.WatchpointSummaries(checker)
        self._judge.reconfigure(config.detectors, config.ignores, config.watchpoints)
        self._history_room = 0

    def poll(self) -> bool:
        """Look for new records, examine a batch and commit. True if more can be done at once.

        Raises StateLostError, after which a new engine must take over.
        """
        scanner, now = self.scanner, self.clock.now()
        if self._finished:
            scanned = not scanner.scans
        else:
            scanned = scanner.scanning or not len(scanner.backlog) or now >= self._scan_at
        if scanned:
            self._scan_began = self._scan_began if scanner.scanning else now
            scanner.scan(now, self._batch_seconds)
            # A long backlog keeps many folders hot, and looking at them must not crowd out the checking.
            self._scan_at = self._scan_began + (self.clock.now() - self._scan_began) * 8
        if not scanner.scanning:
            self._scanned_at = self._scanned_at if scanner.problem else self.clock.wall()
            if self._inheriting and not scanner.blocked:
                progress, self._inheriting = self.store.progress, False
                progress.inherited, progress.ranks = (progress.inherited or {}) | scanner.ends, self.run.own_ranks
                self.store.touch()
            self._examine()
            self._advance(now)
        scanner.save(cool=scanned and not self._finished and not scanner.scanning)
        self.store.commit()
        self.behind = scanner.scanning or len(scanner.backlog) > 0
        self.status = self._sum_up(self.behind)
        return self.behind or any(rank.due for rank in self.ranks.values())

    def follow_pace(self, pipeline: PipelineStatus) -> None:
        """Take in a sample of the data pipeline. The next poll records the stalls and stragglers that it shows."""
        pace = self._judge.pace
        pace.stall_after_seconds = self.run.stall_after_seconds or self.config.pipeline.stall_after_seconds
        progress = {each.rank: (each.execution, each.iteration, each.tensors) for each in self.status.ranks}
        pace.update(self.clock.now(), progress, len(self.scanner.backlog), pipeline)

    @property
    def only_loose_files(self) -> bool:
        """Whether nothing has come from any folder below the run's own."""
        return all(head.folders == (b"",) for rank in self.ranks.values() for head in rank.heads)

    def is_fresh(self, incident: Incident) -> bool:
        """Whether it belongs to the job that runs now, and began in a file that came after the run was first seen.

        While there is a backlog, a later start of the job may still be waiting in it.
        """
        rank, inherited = self.ranks.get(incident.rank), self.store.progress.inherited
        if not rank or inherited is None or self._inheriting or incident.execution != rank.heads[-1].execution:
            return False
        head = next((each for each in reversed(rank.heads) if each.iteration == incident.iteration), rank.heads[-1])
        place = layouts.locate(parts_of(head.folders[0]))
        assert place
        place = (
            place
            if place.iteration is not None or place.timed
            else replace(place, iteration=head.start >> POSITION_BITS)
        )
        return (head.launch, position(place, incident.sequence)) > inherited.get(incident.rank, (-1, 0))

    def _rank(self, number: int) -> Rank:
        if number not in self.ranks:
            self.ranks[number] = Rank(number, self.run.path, self.store, RankTotals(), [], previews=not self._finished)
        return self.ranks[number]

    def _measure_here(self, job: Job) -> Measured:
        return measuring.measure(job, self.config.workers)

    def _examine(self) -> None:
        batch = self.scanner.backlog.take(self._batch)
        if not batch:
            return
        start = self.clock.now()
        self._examiner.examine(batch)
        self._history_room -= sum(thinning.cost(len(segment.rows), self.config.history) for _, segment in batch)
        count = sum(len(segment.rows) for _, segment in batch)
        fitting = int(count * self._batch_seconds / max(self.clock.now() - start, 1e-6))
        if count == self._batch or fitting < count:
            self._batch = max(MIN_BATCH, min(fitting, self._batch * 8, MAX_BATCH))

    def _advance(self, now: float) -> None:
        scanner = self.scanner
        for number, rank in self.ranks.items():
            since = scanner.found_at.get(number, self._started)
            quiet = not rank.settled and not scanner.backlog.has(number) and scanner.is_settled(since)
            if rank.due or quiet:
                rank.checkpoint_rows = thinning.checkpoint_rows(len(self.ranks), self.config.history)
                scan = scanner.scans + self._finished
                rank.advance(self._judge, self.graphs.of(number), self._missing, scan, quiet)
                self._rank_status[number] = status.of_rank(rank, self._judge.trends(number))
                scanner.pin(number, rank.heads[0].folders, rank.heads[-1].folders, rank.heads[-1].iteration)
        self._record(self._judge.incidents())
        if self._history_room <= 0:
            self._history_room = thinning.thin(self.ranks.values(), self._incidents, self.config.history)

    def _missing(self, folders: Iterable[bytes]) -> int:
        hot = self.scanner.hot
        return sum(
            len(folder.troubles.keys() | folder.cursor.flaws.keys())
            if (folder := hot.get(parts_of(key)))
            else len(self.scanner.flaws.get(key, ()))
            for key in folders
        )

    def _record(self, incidents: tuple[Incident, ...]) -> None:
        if incidents is self._incidents:
            return
        before = {incident.id: incident for incident in self._incidents}
        for incident in incidents:
            if before.pop(incident.id, None) != incident:
                self.store.put_incident(incident)
        for number in before:
            self.store.drop_incident(number)
        self._incidents = incidents

    def _sum_up(self, behind: bool) -> RunStatus:
        scanner, progress = self.scanner, self.store.progress
        checked = status.checked(self.ranks.values())
        named = len(self.store.catalog.tensors) if checked.tensors and not (behind and self._finished) else 0
        ranks: tuple[RankStatus, ...] = tuple(each for _, each in sorted(self._rank_status.items()))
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
            last_good_iteration=status.last_good_iteration(self.ranks, self._incidents, scanner.flaws),
            unreadable=status.unreadable(scanner.flaws),
            unreadable_now=sum(map(len, scanner.flaws.values())),
            unreadable_total=progress.unreadable_total,
            backlog=len(scanner.backlog) + (0 if self._finished else scanner.waiting),
            scanned_at=self._scanned_at,
            problem=scanner.problem,
            awaited=bool(scanner.problem) and not scanner.blocked,
        )
        return replace(summary, verdict=status.verdict(summary, behind))
