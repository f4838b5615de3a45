"""The catalog in columns: which call of which operator each tensor belongs to."""

import numpy as np
from numpy.typing import NDArray

from dumpwatch.graph import operators
from dumpwatch.table import NON_FINITE, Catalog, Rows

_MIXER = np.uint64(0x9E3779B97F4A7C15)


class Calls:
    """Grows with the catalog. The arrays are indexed by tensor number."""

    def __init__(self, catalog: Catalog) -> None:
        self.catalog = catalog
        self.call: NDArray[np.int32] = np.zeros(0, np.int32)
        """A call goes by the number of its first tensor."""
        self.graph: NDArray[np.int64] = np.zeros(0, np.int64)
        self.output: NDArray[np.bool_] = np.zeros(0, np.bool_)
        self.traits: NDArray[np.uint32] = np.zeros(0, np.uint32)
        self._numbers: dict[tuple[int, str], int] = {}

    def catch_up(self) -> "Calls":
        if new := self.catalog.tensors.values[len(self.call) :]:
            numbers = self._numbers
            calls = [numbers.setdefault((t.graph, t.node), number) for number, t in enumerate(new, len(self.call))]
            self.call = np.append(self.call, np.array(calls, np.int32))
            self.graph = np.append(self.graph, [tensor.graph for tensor in new])
            self.output = np.append(self.output, [tensor.io == "output" for tensor in new])
            self.traits = np.append(self.traits, np.array([operators.traits(t.op_type) for t in new], np.uint32))
        return self

    def named(self, graph: int, node: str) -> int | None:
        return self._numbers.get((graph, node))


def signatures(rows: Rows, more: tuple[str, ...] = ()) -> NDArray[np.uint64]:
    """A number that is equal for rows with equal values, which links an input to the output that it was.

    Shape and sums are left out, so that the link survives a reshape or transposition that nobody recorded.
    """
    mixed: NDArray[np.uint64] = (rows["flags"] & NON_FINITE).astype(np.uint64)
    for name in ("count", "nan", "pos_inf", "neg_inf", "min", "max", *more):
        column = np.where(np.isnan(rows[name]), np.pi, rows[name] + 0.0)  # NaN and zero have several bit patterns
        mixed = (mixed ^ column.view(np.uint64)) * _MIXER
        mixed ^= mixed >> np.uint64(29)
    return mixed
