"""What detectors remember of a rank. Its size depends on the model, and not on the length of the run."""

from typing import Any

import msgspec
import numpy as np
from msgspec import Struct, field
from numpy.typing import NDArray

from dumpwatch.incidents.detectors.frame import NO_IDS, Floats, Frame, Ids, Mask
from dumpwatch.table import some

Array = np.ndarray[Any, Any]


def _pack(array: Array) -> tuple[str, tuple[int, ...], bytes]:
    return array.dtype.str, array.shape, array.tobytes()


def _unpack(_: type, packed: tuple[str, tuple[int, ...], bytes]) -> Array:
    dtype, shape, data = packed
    return np.frombuffer(data, dtype).reshape(shape).copy()


encode = msgspec.msgpack.Encoder(enc_hook=_pack).encode


def decode(data: bytes | msgspec.Raw, kind: Any) -> Any:
    return msgspec.msgpack.decode(data, type=kind, dec_hook=_unpack)


def realign(cells: NDArray[Any], old: Ids, new: Ids) -> NDArray[Any]:
    """`cells`, whose last axis follows the tensors `old`, rearranged for `new`, with 0 for those not met before."""
    moved = np.zeros((*cells.shape[:-1], len(new)), cells.dtype)
    _, source, target = np.intersect1d(old, new, return_indices=True)
    moved[..., target] = cells[..., source]
    return moved


class Ledger(Struct):
    """Some numbers per tensor, which follow their tensors as the graph learns of more."""

    ids: Array = NO_IDS
    cells: Array | None = None

    def lines(self, ids: Ids, count: int, dtype: type = np.float64) -> NDArray[Any]:
        """`count` arrays with one element per id, to be changed in place. They start at 0."""
        if self.cells is None:
            self.cells = np.zeros((count, len(ids)), dtype)
        elif ids is not self.ids:
            self.cells = realign(self.cells, self.ids, ids)
        self.ids = ids
        return self.cells


class Streaks(Struct):
    """Per tensor: for how many steps in a row it has looked wrong, and since when."""

    ledger: Ledger = field(default_factory=Ledger)

    def lengths(self, ids: Ids) -> Floats:
        return self.ledger.lines(ids, 5)[0]  # type: ignore[no-any-return]

    def advance(
        self, frame: Frame, ids: Ids, places: Ids, wrong: Mask, right: Mask, patience: int, history: int = 0
    ) -> Mask | None:
        """Count a step. Gives the tensors whose streak has become too long, or None if no tensor has a streak.

        A tensor that is neither wrong nor right keeps its streak. One that has been right in fewer than `history`
        steps is never due. One that came back from short streaks before is given more time, since that is its way.
        """
        length, longest, sound, iteration, sequence = self.ledger.lines(ids, 5)
        sound += right
        if not (some(wrong) or some(length)):
            return None
        allowed = patience + 2 * longest
        np.maximum(longest, length, out=longest, where=right & (length < allowed))
        begins = wrong & (length == 0)
        iteration[begins] = frame.step.iteration
        sequence[begins] = frame.rows["sequence"][places[begins]]
        length += wrong
        length[right] = 0
        return (length >= allowed) & (sound >= history)  # type: ignore[no-any-return]

    def sound_steps(self) -> Floats:
        return self.ledger.lines(self.ledger.ids, 5)[2]  # type: ignore[no-any-return]

    def backdate(self, which: Mask, iteration: int) -> None:
        self.ledger.lines(self.ledger.ids, 5)[3, which] = iteration

    def first(self, due: Mask, order: NDArray[Any]) -> int:
        """Among those with the longest streak, the one with the least `order`."""
        lengths = np.where(due, self.lengths(self.ledger.ids), -1)
        candidates = np.flatnonzero(lengths == lengths.max())
        return int(candidates[order[candidates].argmin()])

    def onset(self, which: int) -> dict[str, int]:
        """The fields of an incident that date it."""
        length, _, _, iteration, sequence = self.ledger.lines(self.ledger.ids, 5)[:, which]
        return {"iteration": int(iteration), "sequence": int(sequence), "hits": int(length)}
