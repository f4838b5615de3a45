"""The rows of a traced step: each call with its inputs and results, its module and line, and what fed it."""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from . import format
from .records import Key, Row, Series, Stack, is_finite
from .stacks import place

MAX_ROWS = 200_000
MAX_ARGUMENTS = 16
MAX_KEPT_BYTES = 16 << 20
MAX_KEPT_CALLS = 4
"""Both limit the elements that are kept, of the calls at which a non-finite value first shows."""


class Value(NamedTuple):
    """A tensor as it was measured."""

    dtype: str
    shape: tuple[int, ...]
    statistics: Sequence[float]
    feeder: Key | str = format.UNSEEN
    """The row that it came from."""
    marks: tuple[str, ...] = ()
    name: str | None = None
    """Of the weight or buffer that it is."""
    samples: bytes | None = None
    """A .npy file that says which places along its first axis hold something non-finite."""

    @property
    def is_finite(self) -> bool:
        return is_finite(self.statistics)

    @property
    def is_spoilt(self) -> bool:
        """Whether it holds NaN or plus infinity."""
        return self.statistics[0] > 0 or self.statistics[1] > 0


class Site(NamedTuple):
    """One call."""

    op_type: str
    node: str
    module: str
    stack: Stack
    marks: tuple[str, ...] = ()
    forward: str | None = None
    """For a backward call: the node of its forward one."""

    def key(self, io: str, slot: int) -> Key:
        # With the line in it, a name that two versions of a script share is still two series.
        return Key(self.op_type, self.node, io, slot, place(self.stack))


class Trace:
    """A call is named `MODULE/OPERATOR.N`, where N counts such calls in that module during the step."""

    def __init__(self, counts: collections.Counter[str] | None = None) -> None:
        self.rows: list[Row] = []
        self.counts = collections.Counter() if counts is None else counts
        self.losses: list[Value] = []
        self.gradients: dict[str, list[Value]] = {}
        """By the name of a weight: what was added to its gradient."""
        self.written: dict[str, Key] = {}
        """By the name of a running statistic: the result that last wrote it."""
        self.outputs: dict[str, Key] = {}
        """By the name of a module: the row that its first call returned."""
        self._origins: collections.Counter[bool] = collections.Counter()
        self._kept_bytes = 0
        self._stacks: dict[Stack, Stack] = {}
        """The layers of a model run the same lines, and share one copy of them."""

    @property
    def is_full(self) -> bool:
        return len(self.rows) >= MAX_ROWS

    def site(self, op_type: str, module: str, stack: Stack, marks: tuple[str, ...] = ()) -> Site:
        stack = self._stacks.setdefault(stack, stack)
        return Site(op_type, self._numbered(f"{module}/{op_type}" if module else op_type), module, stack, marks)

    def backward_site(self, forward: Site) -> Site:
        """A second pass through the same graph has calls of its own."""
        node = self._numbered(f"{forward.node}.backward").removesuffix(".0")
        return forward._replace(node=node, marks=("backward",), forward=forward.node)

    def add_inputs(self, site: Site, inputs: Sequence[Value], **about: Any) -> None:
        about = self._about(site, inputs, about)
        for slot, value in enumerate(inputs):
            self._add(
                site.key("input", slot), value, site, {**about, "role": "batch" if "batch" in value.marks else None}
            )

    def is_origin(self, inputs: Sequence[Value], results: Sequence[Value]) -> bool:
        """Whether a call is among the first few that may have begun a fault, so that its inputs are worth their room.

        This decides only what is kept. Minus infinity is mostly a mask, so it has a count of its own.
        """
        made = [value for value in results if not value.is_finite]
        if not made or any(value.is_spoilt and "batch" not in value.marks for value in inputs):
            return False
        kind = any(value.is_spoilt for value in made)
        self._origins[kind] += 1
        return self._origins[kind] <= (MAX_KEPT_CALLS if kind else 1)

    def keep(self, row: int, elements: Callable[[int], bytes | None]) -> None:
        """Give a row its elements, as `elements(most bytes)` makes them."""
        files = self.rows[row].files or {}
        if format.ELEMENTS not in files and (kept := elements(MAX_KEPT_BYTES - self._kept_bytes)):
            self._kept_bytes += len(kept)
            self.rows[row] = self.rows[row]._replace(files={**files, format.ELEMENTS: kept})

    def add_result(self, site: Site, slot: int, inputs: Sequence[Value], value: Value, **about: Any) -> Value:
        """Gives the value as the input of later calls."""
        key = site.key("output", slot)
        role = "gradient" if "backward" in site.marks else "activation"
        self._add(key, value, site, self._about(site, inputs, {"role": role, **about}))
        return value._replace(feeder=key, samples=None)

    def name_module(self, module: str, value: Value) -> None:
        if isinstance(value.feeder, Key):
            self.outputs.setdefault(module, value.feeder)

    def extended(self, later: Trace) -> Trace:
        """With the calls of the step's next pass, whose counts went on from these."""
        self.rows, self.losses, self.counts = self.rows + later.rows, self.losses + later.losses, later.counts
        self.written, self.outputs = {**self.written, **later.written}, {**later.outputs, **self.outputs}
        for name, values in later.gradients.items():
            self.gradients.setdefault(name, []).extend(values)
        return self

    def finished_rows(self) -> list[Row]:
        """The rows, in which each module's result says whose it is."""
        returned = collections.defaultdict(list)
        for module, key in self.outputs.items():
            returned[key].append(module)
        return [
            row._replace(series=row.series.revised(output_of=returned[key])) if key in returned else row
            for row in self.rows
            for key in [row.series.key]
        ]

    def _numbered(self, name: str) -> str:
        self.counts[name] += 1
        return f"{name}.{self.counts[name] - 1}"

    @staticmethod
    def _about(site: Site, inputs: Sequence[Value], more: dict[str, Any]) -> dict[str, Any]:
        feeders = [value.feeder for value in inputs]
        return {"module": site.module or None, "stack": site.stack, "forward": site.forward, "feeders": feeders, **more}

    def _add(self, key: Key, value: Value, site: Site, about: dict[str, Any]) -> None:
        marks = site.marks + value.marks or None
        series = Series(key, value.dtype, value.shape, marks=marks, name=value.name, **about)
        self.rows.append(Row(series, value.statistics, {format.SAMPLES: value.samples} if value.samples else None))


def scalars_among(args: Sequence[Any], kwargs: dict[str, Any], kinds: tuple[type, ...]) -> dict[str, str]:
    """The arguments that are no tensors, by position or name, as Python writes them."""

    def is_scalar(value: object) -> bool:
        return isinstance(value, kinds) or (isinstance(value, (tuple, list)) and all(map(is_scalar, value)))

    pairs = [(str(name), value) for name, value in (*enumerate(args), *kwargs.items()) if is_scalar(value)]
    return {name: repr(tuple(v) if isinstance(v, (tuple, list)) else v)[:80] for name, v in pairs[:MAX_ARGUMENTS]}
