"""One step's records in columns, split into its passes, while their roles and marks are being inferred."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from dumpwatch.graph import operators
from dumpwatch.graph.calls import Calls, signatures
from dumpwatch.roles import BACKWARD, DERIVATIVE, FROM_GRAPH, Role
from dumpwatch.sources.msprobe.names import is_backward, is_in_place, is_module
from dumpwatch.table import REQUIRES_GRAD, Rows

Mask = NDArray[np.bool_]


class RecordedStep:
    """Every array lines up with the rows."""

    def __init__(self, rows: Rows, calls: Calls) -> None:
        self.rows, self.calls = rows, calls
        self.ids = ids = rows["tensor"].copy()
        self.certain = True
        """False if another step with the same calls may tell more."""
        self.tensors = list(map(calls.catalog.tensors.values.__getitem__, ids.tolist()))
        self.call, self.output, self.traits = calls.call[ids], calls.output[ids], calls.traits[ids]
        self._starts = np.flatnonzero(np.diff(self.call, prepend=-1))
        self._nodes = [self.tensors[at].node for at in self._starts.tolist()]
        self.module = self.named(is_module)
        self.needs_grad = rows["flags"] & REQUIRES_GRAD != 0
        self.real = np.array(["float" in layout.dtype for layout in calls.catalog.layouts.values])[rows["layout"]]
        self.scalar = self.real & (rows["count"] == 1)
        self.derivative = self.named(is_backward)
        self.after = self._after_the_passes()
        self.forward = ~self.derivative & ~self.after
        self.values = signatures(rows)
        self.producer = self._link()
        """For each input, the first output before it with the same values, or -1."""
        self.roles = np.zeros(len(ids), np.uint8)
        self.roles[self.forward & self.output & self.real] = Role.ACTIVATION
        self.roles[self.derivative] = Role.GRADIENT
        self.marks = np.where(self.forward, FROM_GRAPH, FROM_GRAPH | BACKWARD).astype(np.uint32)
        self.marks[self.derivative] |= DERIVATIVE

    def name(self, row: int) -> str:
        return operators.plain(self.tensors[row].op_type)

    def named(self, fits: Callable[[str], bool]) -> Mask:
        """The rows of the calls whose names fit."""
        return np.fromiter(map(fits, self._nodes), bool).repeat(np.diff(self._starts, append=len(self.ids)))

    def inputs_of(self, row: int) -> list[int]:
        found: list[int] = np.flatnonzero((self.call == self.call[row]) & ~self.output).tolist()
        return found

    def _after_the_passes(self) -> Mask:
        """A step may hold several forward and backward passes. What follows the last one belongs to the optimizer."""
        after = np.zeros(len(self.ids), bool)
        if self.derivative.any():
            after[np.flatnonzero(self.derivative)[-1] + 1 :] = True
        elif (loss := self._loss_of_an_undumped_pass()) is not None:
            after[loss + 1 :] = True
        later_pass = np.flatnonzero(after & (self.module | (self.traits & operators.WEIGHTED != 0)))
        after[later_pass[0] if len(later_pass) else len(after) :] = False
        return after

    def _loss_of_an_undumped_pass(self) -> int | None:
        """The forward pass ends with the last result that needs a gradient and is no weight being written."""
        results, layouts = np.flatnonzero(self.output & self.needs_grad).tolist(), self.calls.catalog.layouts
        for at in reversed(results):
            if not is_in_place(self.tensors[at].op_type) or not layouts[self.rows["layout"][at]].shape:
                return int(at) if self.scalar[at] else None
        return None

    def _link(self) -> NDArray[np.intp]:
        outputs = np.flatnonzero(self.output)
        if not len(outputs):
            return np.full(len(self.values), -1)
        # Of a tensor with a NaN only the size is known, so at least its need of a gradient must agree as well.
        blank = np.isnan(self.rows["min"]) & np.isnan(self.rows["max"])
        values = self.values + (blank & self.needs_grad)
        distinct, first = np.unique(values[outputs], return_index=True)
        place = np.searchsorted(distinct, values).clip(max=len(distinct) - 1)
        source = outputs[first[place]]
        return np.where((distinct[place] == values) & (source < np.arange(len(values))), source, -1)
