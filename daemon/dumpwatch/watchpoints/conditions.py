"""The table of conditions, and a condition bound to its limits."""

import math
import re
from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from dumpwatch.table import INF, NAN, NON_FINITE

Family = Literal["finiteness", "overflow", "statistic", "range", "change", "unchanged"]

RANGE_PERCENTAGE = "range_percentage"
UPDATE_RATIO = "abs_mean_update_ratio"
START, END = "range_start_inclusive", "range_end_inclusive"

STATISTICS = {
    "max": "the largest element",
    "min": "the smallest element",
    "max_min": "the largest element minus the smallest",
    "mean": "the mean",
    "abs_mean": "the mean of the absolute values",
    "sd": "the sample standard deviation (divisor n - 1); 0 for one element",
    "zero_percentage": "the percentage of elements that are 0 or -0",
    RANGE_PERCENTAGE: f"the percentage of elements from `{START}` to `{END}`; a bound that is left out is infinite",
    UPDATE_RATIO: "mean(abs(x - p)) / (mean(abs(p)) + `epsilon`), where p is the previous value of x",
}
DEFAULT_SETTINGS = {"epsilon": 1e-9, "rtol": 1e-5, "atol": 1e-8}


class Condition(Struct, frozen=True):
    id: int
    """MindSpore's number."""
    name: str
    family: Family
    hits_when: str
    limits: tuple[str, ...] = ()
    """Parameters named `STATISTIC_OPERATOR`. A tensor hits if it crosses any that is given."""
    settings: tuple[str, ...] = ()
    default: tuple[str, float] | None = None
    """The limit of a configured watchpoint that gives none."""
    aliases: tuple[str, ...] = ()
    flags: int = 0
    """For `finiteness`: the bits of a row that make a hit."""
    at_start: bool = False
    """Whether it applies only to the first values of a job."""

    @property
    def is_comparison(self) -> bool:
        """Whether the condition is one limit, which has the condition's name and which MindSpore calls `param`."""
        return self.limits == (self.name,)

    @property
    def needs_previous(self) -> bool:
        return self.family in ("change", "unchanged")


def _comparisons(first_id: int, statistic: str) -> Iterable[Condition]:
    for offset, (operator, word) in enumerate((("gt", "above"), ("lt", "below"))):
        name = f"{statistic}_{operator}"
        yield Condition(first_id + offset, name, "statistic", f"`{statistic}` is {word} the limit", (name,))


CONDITIONS = (
    Condition(0, "has_nan", "finiteness", "an element is NaN", aliases=("nan",), flags=NAN),
    Condition(1, "has_inf", "finiteness", "an element is infinite", aliases=("inf",), flags=INF),
    Condition(2, "operator_overflow", "overflow", "an Ascend overflow record names the operator's task and stream"),
    *_comparisons(3, "max"),
    *_comparisons(5, "min"),
    *_comparisons(7, "max_min"),
    *_comparisons(9, "mean"),
    *_comparisons(11, "sd"),
    Condition(
        13,
        "non_finite",
        "finiteness",
        "an element is NaN or infinite",
        aliases=("general_overflow", "tensor_overflow", "weight_overflow", "gradient_exploding"),
        flags=NON_FINITE,
    ),
    Condition(
        14,
        "initialization",
        "statistic",
        "a limit is crossed in the first iteration of a job",
        ("zero_percentage_ge", "max_gt", "min_lt"),
        default=("zero_percentage_ge", 100.0),
        aliases=("weight_initialization",),
        at_start=True,
    ),
    Condition(
        15,
        "too_large",
        "statistic",
        "a limit is crossed",
        ("abs_mean_gt", "max_gt", "min_gt", "mean_gt"),
        aliases=("tensor_too_large", "weight_too_large", "gradient_too_large"),
    ),
    Condition(
        16,
        "too_small",
        "statistic",
        "a limit is crossed",
        ("abs_mean_lt", "max_lt", "min_lt", "mean_lt"),
        aliases=("tensor_too_small", "weight_too_small", "gradient_vanishing"),
    ),
    Condition(
        17,
        "all_zero",
        "statistic",
        "the percentage of zeros reaches the limit",
        ("zero_percentage_ge",),
        default=("zero_percentage_ge", 100.0),
        aliases=("tensor_all_zero",),
    ),
    Condition(
        18,
        "change_too_large",
        "change",
        "the relative change is above the limit",
        (f"{UPDATE_RATIO}_gt",),
        ("epsilon",),
        default=(f"{UPDATE_RATIO}_gt", 0.1),
        aliases=("weight_change_too_large",),
    ),
    Condition(
        19,
        "change_too_small",
        "change",
        "the relative change is below the limit",
        (f"{UPDATE_RATIO}_lt",),
        ("epsilon",),
        default=(f"{UPDATE_RATIO}_lt", 1e-4),
        aliases=("weight_change_too_small",),
    ),
    Condition(
        20,
        "not_changed",
        "unchanged",
        "every element x is within `atol` + `rtol` * abs(p) of its previous value p",
        settings=("rtol", "atol"),
        aliases=("weight_not_changed",),
    ),
    Condition(
        21,
        "range",
        "range",
        "a limit is crossed",
        (f"{RANGE_PERCENTAGE}_lt", f"{RANGE_PERCENTAGE}_gt", "max_min_lt", "max_min_gt"),
        (START, END),
        aliases=("tensor_range", "activation_range"),
    ),
)
"""Indexed by id."""

BY_NAME = {name: condition for condition in CONDITIONS for name in (condition.name, *condition.aliases)}
_BY_ID = {str(condition.id): condition for condition in CONDITIONS}


def find(spelling: str | int) -> Condition | None:
    """A condition by its id or by any of its names, in any letter case and with spaces or hyphens for `_`."""
    name = re.sub(r"(?<=\w)[\s-]+", "_", str(spelling).strip().lower())
    return BY_NAME.get(name) or _BY_ID.get(name)


class Limit(Struct, frozen=True):
    statistic: str | None
    """None if the parameter names no statistic that exists under its condition. It is then never crossed."""
    operator: str
    value: float


class Rule(Struct, frozen=True, kw_only=True):
    """A condition with its parameters."""

    condition_id: int
    limits: tuple[Limit, ...] = ()
    settings: tuple[tuple[str, float], ...] = ()

    @property
    def condition(self) -> Condition:
        return CONDITIONS[self.condition_id]

    def setting(self, name: str) -> float:
        return dict(self.settings).get(name, DEFAULT_SETTINGS[name])

    @property
    def reads_elements(self) -> bool:
        """Whether a row of statistics is too little for it."""
        return self.condition.needs_previous or self.interval is not None

    @property
    def tolerance(self) -> tuple[float, float]:
        return self.setting("rtol"), self.setting("atol")

    @property
    def interval(self) -> tuple[float, float] | None:
        """The bounds within which elements must be counted, if a limit asks for that."""
        if all(limit.statistic != RANGE_PERCENTAGE for limit in self.limits):
            return None
        given = dict(self.settings)
        return given.get(START, -math.inf), given.get(END, math.inf)


def bind(condition: Condition, parameters: list[tuple[str, float]]) -> Rule:
    """The rule with one limit per parameter that is no setting, in order. Nothing is refused here."""
    settings = tuple(sorted((name, value) for name, value in dict(parameters).items() if name in condition.settings))
    existing = set(STATISTICS) if condition.family not in ("finiteness", "overflow", "unchanged") else set()
    if condition.family != "range" or not settings:
        existing.discard(RANGE_PERCENTAGE)
    if condition.family != "change":
        existing.discard(UPDATE_RATIO)

    limits = []
    for name, value in parameters:
        if name not in condition.settings:
            statistic, _, operator = (condition.name if name == "param" else name).rpartition("_")
            if condition.is_comparison:
                operator = condition.name.rpartition("_")[2]
            limits.append(Limit(statistic if statistic in existing else None, operator, value))
    return Rule(condition_id=condition.id, limits=tuple(limits), settings=settings)
