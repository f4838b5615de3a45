"""Shows one stint's steps to the judge in order.

The judge only moves forwards. When rows arrive late, and after a restart of the daemon, it is taken back to a
checkpoint and shown the stored steps again, so the order in which files appear does not change the verdict.
"""

from collections.abc import Callable

from dumpwatch.engine.launches import Stint
from dumpwatch.incidents import Judge
from dumpwatch.store import RunStore
from dumpwatch.store.schema import StepHeader
from dumpwatch.table import Points, Step

CHECKPOINT_STEPS = 64
"""The judge's state is saved after this many steps, or after a rank's share of rows. The last two are kept."""


class Review:
    """How far the judge has seen a stint, and where it can be taken back to."""

    def __init__(self, stint: Stint, store: RunStore, saved: set[int]) -> None:
        """`saved` are the ids of the steps that have a checkpoint."""
        self.stint = stint
        heads = stint.heads
        self.judged = next((index for index, head in enumerate(heads) if not head.settled), len(heads))
        """How many of the steps have been settled."""
        self.redo: int | None = self.judged
        """The first of them that the judge must see again. It is set while the judge holds nothing of the stint."""
        self._store = store
        self._checkpoints = [head for head in heads if head.id in saved]
        self._since_checkpoint = 0.0
        self._previewed: tuple[int, int] | None = None

    @property
    def is_settled(self) -> bool:
        return self.judged == len(self.stint.heads)

    @property
    def replayable_from(self) -> int:
        """History must keep the steps from this index on."""
        return self.index(self._checkpoints[0]) if len(self._checkpoints) > 1 else 0

    def index(self, head: StepHeader) -> int:
        """Nearly every step that is asked for is among the last."""
        heads = self.stint.heads
        return next(at for at in range(len(heads) - 1, -1, -1) if heads[at] is head)

    def revisit(self, index: int) -> None:
        """The steps from this place on have changed, or have yet to."""
        if index < self.judged:
            self.redo = index if self.redo is None else min(self.redo, index)
        stale = {head.id for head in self.stint.heads[index:]} if self._checkpoints else set()
        while self._checkpoints and self._checkpoints[-1].id in stale:
            self._store.drop_checkpoint(self.stint.rank, self._checkpoints.pop().id)

    def rearrange(self, heads: list[StepHeader]) -> None:
        """The stint has turned out to have these steps."""
        old = self.stint.heads
        same = next(
            (at for at, (a, b) in enumerate(zip(old, heads, strict=False)) if a is not b), min(len(old), len(heads))
        )
        self.revisit(same)
        self.judged = min(self.judged, same)
        self.stint.replace(heads)

    def retire(self) -> None:
        """The judge has let go of the stint. Should it get more rows after all, it is seen again from its beginning."""
        self.revisit(0)
        self.redo = 0

    def settle(
        self,
        judge: Judge,
        until: int,
        step_of: Callable[[StepHeader], Step],
        plot: Callable[[StepHeader, Points], None],
        rows_per_checkpoint: int,
    ) -> None:
        """Have the steps before `until` judged."""
        start = self.judged if self.redo is None else self._rewind(judge)
        for head in self.stint.heads[start:until]:
            inherits, points = judge.settle(step_of(head))
            if points is not None:
                plot(head, points)
            self._since_checkpoint += max(
                1 / CHECKPOINT_STEPS, min((head.rows + head.skimmed // 4) / rows_per_checkpoint, 0.5)
            )
            # What a stint took over from an earlier one cannot be had again from its own steps.
            if self._since_checkpoint >= 1 or inherits:
                self._checkpoint(judge, head)
            self._previewed = None
        self.judged, self.redo = until, None

    def preview(self, judge: Judge, step_of: Callable[[StepHeader], Step]) -> None:
        """Show the judge the step after the settled ones, if it has grown."""
        for head in self.stint.heads[self.judged : self.judged + 1]:
            if self._previewed != (head.id, head.rows):
                judge.preview(step_of(head))
                self._previewed = (head.id, head.rows)

    def _rewind(self, judge: Judge) -> int:
        last, rank = self._checkpoints[-1] if self._checkpoints else None, self.stint.rank
        judge.restore(rank, self.stint.execution, self._store.checkpoint(rank, last.id) if last else None)
        self._since_checkpoint, self._previewed = 0, None
        return self.index(last) + 1 if last else 0

    def _checkpoint(self, judge: Judge, head: StepHeader) -> None:
        rank, self._since_checkpoint = self.stint.rank, 0
        self._checkpoints.append(head)
        self._store.put_checkpoint(rank, head.id, judge.checkpoint(rank, self.stint.execution))
        if len(self._checkpoints) > 2:
            self._store.drop_checkpoint(rank, self._checkpoints.pop(0).id)
