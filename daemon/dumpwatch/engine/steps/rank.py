"""Gathers one rank's rows into steps and stints, and has each stint judged."""

import os
from collections.abc import Callable, Container, Iterable
from functools import partial
from typing import NamedTuple

from dumpwatch.engine.discovery.segments import Segment
from dumpwatch.engine.launches import Stint
from dumpwatch.engine.steps.contents import Contents
from dumpwatch.engine.steps.review import Review
from dumpwatch.engine.steps.timeline import Arrival, Timeline
from dumpwatch.graph import Graph
from dumpwatch.incidents import Judge
from dumpwatch.sources.paths import path_of
from dumpwatch.store import RunStore
from dumpwatch.store.schema import RankTotals, StepHeader
from dumpwatch.table import Rows, Step


class Round(NamedTuple):
    """What a rank needs to have its steps judged."""

    judge: Judge
    graph: Graph
    missing: Callable[[Iterable[bytes]], int]
    """Counts the records of some folders that are unreadable or still being written."""
    is_done: Callable[[bytes], bool]
    """Tells whether all that a folder holds now has been examined."""
    scan: int
    quiet: bool
    """Whether the rank has been silent for so long that its last steps are over too."""
    previews: bool
    ended: Container[tuple[int, int]]
    rows_per_checkpoint: int


class Rank:
    """A rank has a timeline for each lane, and a review for each stint that those hold."""

    def __init__(self, number: int, root: str, store: RunStore, totals: RankTotals, heads: list[StepHeader]) -> None:
        self.number = number
        self.totals = totals
        self.previous = {key: (os.fsdecode(path), part, at) for key, (path, part, at) in totals.previous.items()}
        self.contents = Contents(number, store)
        self.stints: list[Stint] = []
        """In the order they began."""
        self.due = bool(heads)
        """Whether the judge has something to see."""
        self._root = os.path.normpath(root)
        self._store = store
        self._lanes: dict[str, Timeline] = {}
        self._reviews: dict[int, Review] = {}
        """By the id of the stint."""
        self._touched: set[int] = set()
        """The stints that have changed since they were last judged."""
        self._unlabelled: set[Stint] = set()
        """Those whose steps may bear another execution than their own."""
        self._abandoned: list[int] = []
        """Executions that the judge must let go of, since their stints have turned out to be others."""
        self._found_in: dict[int, int] = {}
        """By unsettled step: the scan that first showed it."""
        self._graph_files: int | None = None
        self._load(heads)
        self._entered = self.latest.stint if heads else None

    def _load(self, heads: list[StepHeader]) -> None:
        saved = set(self._store.checkpoints(self.number))
        lanes: dict[str, list[StepHeader]] = {}
        for head in heads:
            lanes.setdefault(head.lane, []).append(head)
        by_stint: dict[int, list[StepHeader]] = {}
        for name, own in lanes.items():
            self._lane(name).adopt(own)
            for head in self._lanes[name].heads:
                by_stint.setdefault(head.stint, []).append(head)
        self._reviews = {key: Review(Stint(self.number, own), self._store, saved) for key, own in by_stint.items()}
        self._sort()

    @property
    def heads(self) -> list[StepHeader]:
        """All steps that the history holds, stint by stint."""
        return self.stints[0].heads if len(self.stints) == 1 else [head for each in self.stints for head in each.heads]

    @property
    def latest(self) -> StepHeader:
        """The last step of the stint that wrote last."""
        return max(reversed(self.stints), key=lambda stint: stint.last).heads[-1]

    @property
    def settled(self) -> bool:
        return all(review.is_settled for review in self._reviews.values())

    @property
    def unjudged(self) -> int:
        """The rows of the steps that the judge has seen nothing of."""
        reviews = self._reviews.values() if self.due else ()
        return sum(head.rows for review in reviews for head in review.stint.heads[review.judged + 1 :])

    @property
    def unsettled(self) -> int:
        """The rows of the steps that are not over yet, or that the judge has yet to see whole."""
        return sum(head.rows for review in self._reviews.values() for head in review.stint.heads[review.judged :])

    @property
    def steps(self) -> int:
        return self.totals.steps

    @property
    def needed_files(self) -> list[str]:
        return [path for path, _, _ in self.previous.values()]

    def shift(self, lane: str) -> int:
        return self._lanes[lane].shift

    # Placing rows

    def place(self, segment: Segment, arrival: Arrival, scan: int) -> StepHeader:
        """The step of a segment. Its stint is certain only after `arrange`."""
        timeline = self._timeline_of(segment)
        head, new = timeline.place(segment, arrival)
        self.contents.expect(head, segment.rows["tensor"], new)
        if new:
            self.totals.steps += segment.skimmed.steps if segment.skimmed else 0
            head.ordinal, head.execution, self._found_in[head.id] = self.totals.steps, -1, scan
            self.totals.steps += 1
            if timeline.disordered is None:
                self._append(head)
        self.due = True
        return head

    def _lane(self, name: str) -> Timeline:
        if name not in self._lanes:
            self._lanes[name] = Timeline(self._store, self.contents.tensors, self.totals.shifts.get(name, 0))
        return self._lanes[name]

    def _timeline_of(self, segment: Segment) -> Timeline:
        """Beside a dump, loose files have no lane of their own. They go with the latest, or with the first to come."""
        if segment.order == "loose" and self._lanes:
            return max(self._lanes.values(), key=lambda lane: lane.latest.written if lane.latest else 0)
        loose = self._lanes.get("") if segment.lane not in self._lanes else None
        if loose and all(head.order == "loose" and head.stint == loose.heads[0].stint for head in loose.heads):
            self._lanes[segment.lane] = self._lanes.pop("")
            for head in loose.heads:
                head.lane, self.contents.changed[head.id] = segment.lane, head
        return self._lane(segment.lane)

    def _append(self, head: StepHeader) -> None:
        if review := self._reviews.get(head.stint):
            review.stint.append(head)
            head.execution = review.stint.execution
        else:
            self._reviews[head.stint] = Review(Stint(self.number, [head]), self._store, set())
            self._sort()
        self._touched.add(head.stint)

    def arrange(self) -> None:
        """Work out the stints of the lanes in which steps have come out of order."""
        for timeline in self._lanes.values():
            if timeline.disordered is None:
                continue
            before = {head.id: (head.stint, head.restart) for head in timeline.heads}
            old = {key: review for key, review in self._reviews.items() if review.stint.heads[0].id in before}
            thinned = sum(len(lane.heads) for lane in self._lanes.values()) < self.totals.steps
            stints = timeline.stints(thinned)
            owners = {head.id: key for key, review in old.items() for head in review.stint.heads}
            self._reviews = {key: review for key, review in self._reviews.items() if key not in old}
            for heads in stints:
                # A stint stays the same, with its execution, if it has any of the steps that it had.
                review = next((old.pop(owners[head.id]) for head in heads if owners.get(head.id) in old), None)
                self._adopt(heads, review)
            for review in old.values():
                review.retire()
                self._abandoned.append(review.stint.execution)
            self.contents.changed |= {h.id: h for h in timeline.heads if before[h.id] != (h.stint, h.restart)}
            self._sort()

    def _adopt(self, heads: list[StepHeader], review: Review | None) -> None:
        if review is None:
            review = Review(Stint(self.number, heads), self._store, set())
            review.judged = review.redo = 0
            review.stint.execution = -1
        changed = review.stint.execution < 0 or len(heads) != len(review.stint.heads)
        if changed or any(a is not b for a, b in zip(heads, review.stint.heads, strict=True)):
            self._touched.add(heads[0].stint)
        review.rearrange(heads)
        self._unlabelled.add(review.stint)
        review.stint.id = heads[0].stint
        self._reviews[review.stint.id] = review

    def _sort(self) -> None:
        self.stints = sorted((each.stint for each in self._reviews.values()), key=lambda stint: (stint.first, stint.id))

    def renumber(self, stint: Stint, execution: int) -> None:
        """The judge's findings and checkpoints bear the old number, so a stint that it holds is judged again."""
        review = self._reviews[stint.id]
        if stint.execution >= 0:
            self._abandoned.append(stint.execution)
            if review.redo != 0:
                self._touched.add(stint.id)
            review.retire()
        stint.execution, self.due = execution, True
        self._unlabelled.add(stint)

    def relabel(self) -> list[tuple[StepHeader, int]]:
        """Give each step its stint's execution. Returns those that had another, each with that other."""
        changed = []
        for stint in self.stints:
            for head in stint.heads if stint in self._unlabelled else ():
                if head.execution != stint.execution:
                    changed.append((head, head.execution))
                    head.execution, self.contents.changed[head.id] = stint.execution, head
        self._unlabelled.clear()
        return changed

    def enter(self, head: StepHeader) -> bool:
        """Call before a step's rows are checked. True if it is the first of its stint."""
        if head.stint != self._entered:
            self._entered = head.stint
            self.previous.clear()
        return head is self._reviews[head.stint].stint.heads[0]

    def add(self, head: StepHeader, rows: Rows) -> None:
        self.contents.add(head, rows)
        self._touched.add(head.stint)
        if head.settled:
            review = self._reviews[head.stint]
            review.revisit(review.index(head))

    # Judging

    def advance(self, round_: Round) -> None:
        """Settle the steps that are over and preview the next, in each stint that has any."""
        for execution in self._abandoned:
            round_.judge.forget(self.number, execution)
        self._abandoned.clear()
        if not self.totals.is_plotted:
            self._plot_stored_steps(round_)
        self.due = False
        for place, stint in enumerate(self.stints):
            review = self._reviews[stint.id]
            ended = (self.number, stint.execution) in round_.ended
            if stint.id in self._touched or not review.is_settled or (review.redo is not None and not ended):
                self._review(review, self.stints[place + 1 : place + 2], round_)
        self._touched.clear()
        self.save()

    def _plot_stored_steps(self, round_: Round) -> None:
        for head in self.heads:
            if head.settled and (points := round_.judge.points(self._step(head, round_, whole=True))) is not None:
                self.contents.plot(head, points)
        self.totals.is_plotted = True

    def needed(self, ended: Container[tuple[int, int]]) -> set[int]:
        """The executions that the judge must hold. Of the last two, one may have paused, and the other inherits."""
        older = (self._reviews[stint.id] for stint in self.stints[:-2])
        busy = (each.stint for each in older if not each.is_settled or (self.number, each.stint.execution) not in ended)
        return {stint.execution for stint in (*busy, *self.stints[-2:])}

    def retire(self, judge: Judge, needed: Container[int]) -> None:
        """Let the judge forget the other executions, once their incidents have been published."""
        for stint in self.stints[:-2]:
            review = self._reviews[stint.id]
            if review.redo is None and stint.execution not in needed:
                judge.forget(self.number, stint.execution)
                review.retire()

    def _review(self, review: Review, successors: list[Stint], round_: Round) -> None:
        stint, was_settled = review.stint, review.is_settled
        succeeded = [each for each in successors if each.first > stint.last]
        over = len(stint.heads) if round_.quiet else self._count_over(review, succeeded, round_)
        if over and (round_.quiet or self._graph_files is None) and not review.replayable_from:
            self._notice_graph_files(review, round_.graph)
        step_of = partial(self._step, round_=round_, whole=True)
        review.settle(round_.judge, over, step_of, self.contents.plot, round_.rows_per_checkpoint)
        if round_.previews:
            review.preview(round_.judge, lambda head: self._step(head, round_, whole=False))
        self.due |= over + 1 < len(stint.heads) or bool(succeeded and over < len(stint.heads))
        if succeeded and review.is_settled and not was_settled and round_.judge.bequeaths(self.number, stint.execution):
            self._reviews[succeeded[0].id].revisit(0)  # it was judged before its inheritance was known
            self._touched.add(succeeded[0].id)

    def _count_over(self, review: Review, succeeded: list[Stint], round_: Round) -> int:
        """A step is over once it has a successor, and its folder was looked at after that was found.

        A single scan may list the old folder just before its last files are written, and the new one just after.
        """
        heads, over = review.stint.heads, review.judged
        while over < len(heads):
            head = heads[over]
            following = heads[over + 1] if over + 1 < len(heads) else succeeded[0].heads[0] if succeeded else None
            if not (head.whole or head.settled or (following and self._is_complete(head, following, round_))):
                break
            over += 1
        return over

    def _is_complete(self, head: StepHeader, following: StepHeader, round_: Round) -> bool:
        if self._found_in.get(following.id, -1) < round_.scan or head.folders == following.folders:
            return True
        # Where steps have several folders, one may have been missed altogether, and only the next scan can tell.
        return len(head.folders) == len(following.folders) == 1 and round_.is_done(head.folders[0])

    def _notice_graph_files(self, review: Review, graph: Graph) -> None:
        """A copy may bring the graph files after the tensors, whose roles were then only guessed."""
        before, self._graph_files = self._graph_files, graph.look_again()
        if before is not None and before < self._graph_files:
            review.revisit(0)

    def _step(self, head: StepHeader, round_: Round, whole: bool) -> Step:
        is_new = head.id in self._found_in
        if whole:
            self._found_in.pop(head.id, None)
        rows = self.contents.file(head) if whole else self.contents.rows(head)
        folders = tuple([path_of(self._root, key) for key in head.folders])
        if not is_new:  # the graph was shown a new step's rows when they were found
            round_.graph.learn(rows, folders[0], head.stint)
        return Step(
            rank=self.number,
            execution=head.execution,
            iteration=head.iteration,
            rows=rows,
            folders=folders,
            hits=dict(head.hits),
            missing=round_.missing(head.folders),
            passed=self.contents.skimmed(head),
        )

    def save(self) -> None:
        if self.contents.save():
            totals = self.totals
            totals.previous = {key: (os.fsencode(path), part, at) for key, (path, part, at) in self.previous.items()}
            totals.shifts = {name: lane.shift for name, lane in self._lanes.items() if lane.shift}
            self._store.put_rank(self.number, totals)

    # Thinning

    def dispensable(self) -> list[StepHeader]:
        """The steps that history may drop: not those to be judged again, nor the ends of a stint, which date it."""
        reviews = self._reviews.values()
        spans = ((each, -1 if each.redo == 0 and each.is_settled else each.replayable_from) for each in reviews)
        return [head for review, end in spans for head in review.stint.heads[1:end]]

    def drop(self, steps: set[int]) -> None:
        for review in self._reviews.values():
            kept = [head for head in review.stint.heads if head.id not in steps]
            review.judged -= len(review.stint.heads) - len(kept)
            review.stint.heads = kept
        for timeline in self._lanes.values():
            timeline.heads = [head for head in timeline.heads if head.id not in steps]
        self._store.drop_steps(steps)
