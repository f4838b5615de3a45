"""What a comparison found, in plain values."""

from enum import IntEnum
from typing import Literal, NamedTuple

from msgspec import Struct

from dumpwatch.table import Points

Cause = Literal["computed", "batch", "weights", "update"]
What = Literal["values", "type", "shape", "argument", "operator", "curve"]
Verdict = Literal["same", "different", "unknown"]

EXIT_STATUS: dict[Verdict, int] = {"same": 0, "different": 1, "unknown": 3}


class Stage(IntEnum):
    """The order of events within an iteration, by which the findings of several ranks are ranked."""

    WEIGHTS = 0
    BATCH = 1
    FORWARD = 2
    BACKWARD = 3
    UPDATE = 4


class Difference(Struct, frozen=True, kw_only=True):
    """The origin of a real difference."""

    iteration: int
    rank: int
    node: str
    other_node: str
    cause: Cause
    source: str | None = None
    other_source: str | None = None
    summary: str
    what: What = "values"
    other_iteration: int
    module: str | None = None
    other_module: str | None = None
    operator: str | None = None
    """The call inside the module that `node` names, where the run shows it."""
    user_source: str | None = None
    other_user_source: str | None = None
    difference: float | None = None
    tolerance: float | None = None
    """Both are relative to the size of the tensor's values."""
    growth: str | None = None
    advice: str | None = None


class Line(NamedTuple):
    """One tensor of the step that is shown in detail."""

    node: str
    other_node: str
    slot: str
    phase: str
    layout: str
    other_layout: str
    difference: float | None
    tolerance: float | None
    state: Literal["origin", "differs", "reordered", "agrees", "unmatched"]
    decides: bool
    """Whether it is a layer's result or a weight's gradient, which must agree."""


class Detail(NamedTuple):
    iteration: int
    rank: int
    lines: list[Line]


class Comparison(Struct, frozen=True, kw_only=True):
    first: Difference | None
    matched: int
    """Pairs of tensors, or of points where only curves could be compared."""
    unmatched: int
    """Those of either run that have no partner, in the steps that were compared."""
    verdict: Verdict
    summary: str
    base: str
    other: str
    compared: Literal["elements", "statistics", "curves"]
    iterations: int
    ranks: tuple[int, ...]
    offset: int
    """What to add to an iteration of the base run to get that of the other."""
    unmatched_nodes: tuple[str, ...] = ()
    other_unmatched_nodes: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


class Report(NamedTuple):
    """A comparison, with what its page draws."""

    comparison: Comparison
    curve: Points
    other_curve: Points
    detail: Detail | None
