"""Watchpoints as a configuration file defines them."""

import hashlib
import math
import re
import sys
from typing import Any, Literal

from msgspec import Struct, json, structs

from dumpwatch import settings
from dumpwatch.errors import ConfigError
from dumpwatch.model import Direction, Severity
from dumpwatch.watchpoints import conditions
from dumpwatch.watchpoints.conditions import END, START, Condition, Rule

MAX_WATCHPOINTS = 1000
MAX_PATTERNS = 100_000
MAX_PATTERN_LENGTH = 4096
MAX_NAME_LENGTH = 200

CLASSES = (
    "weight",
    "gradient",
    "activation",
    "loss",
    "batch",
    "optimizer_state",
    "running_statistics",
    "gradient_norm",
)
"""The names of the graph's roles."""


class Selection(Struct, frozen=True, kw_only=True):
    """Which tensors a watchpoint covers: those that meet every field. An empty field asks nothing."""

    nodes: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    op_types: tuple[str, ...] = ()
    classes: tuple[str, ...] = ()
    graphs: tuple[int, ...] = ()
    slots: tuple[int, ...] = ()
    io: Direction | None = None


class Watchpoint(Struct, frozen=True, kw_only=True):
    name: str
    severity: Severity
    rule: Rule
    selection: Selection = Selection()
    ranks: tuple[int, ...] = ()
    iterations: tuple[tuple[int, int | None], ...] = ()
    """Inclusive spans; None is an open end."""
    revision: int = 0
    """Set by a run's engine. It tells this definition from earlier ones of the same name."""

    @property
    def condition(self) -> str:
        return self.rule.condition.name

    @property
    def definition(self) -> bytes:
        """A digest of all that decides which tensors hit."""
        return hashlib.sha256(json.encode((self.rule, self.selection, self.ranks, self.iterations))).digest()[:8]


NON_FINITE = Watchpoint(name="non_finite", severity="critical", rule=conditions.bind(conditions.CONDITIONS[13], []))

_Words = str | tuple[str, ...] | None
_Numbers = int | str | tuple[int | str, ...] | None


class _Table(settings.Section, frozen=True, kw_only=True):
    """A `[[watchpoint]]` table without the condition and its parameters."""

    name: str
    severity: Severity = "warning"
    nodes: _Words = None
    exclude: _Words = None
    op_types: _Words = None
    classes: _Words = None
    ranks: _Numbers = None
    graphs: _Numbers = None
    slots: _Numbers = None
    iterations: _Numbers = None
    io: Literal["input", "output", "both"] = "both"


_KEYS = _Table.__struct_fields__
_SINGULARS = {"class": "classes"} | {
    key: f"{key}s" for key in ("node", "op_type", "rank", "graph", "slot", "iteration")
}
_LIMIT_WORDS = ("limit", "param", "threshold", "value")


def parse(tables: list[dict[str, Any]]) -> tuple[Watchpoint, ...]:
    """The built-in watchpoint, then one per `[[watchpoint]]` table. Raises ConfigError."""
    if len(tables) > MAX_WATCHPOINTS:
        raise ConfigError(f"there are {len(tables)} watchpoints; keep to {MAX_WATCHPOINTS}, with globs for the nodes")
    found = {NON_FINITE.name: NON_FINITE}
    for number, table in enumerate(tables, 1):
        try:
            watchpoint = _watchpoint(table)
            if watchpoint.name in found:
                owner = "the built-in" if watchpoint.name == NON_FINITE.name else "another"
                raise ConfigError(f"{owner} watchpoint is called {watchpoint.name!r}; give this one another name")
        except ConfigError as error:
            label = repr(table["name"])[:MAX_NAME_LENGTH] if "name" in table else f"number {number}"
            raise ConfigError(f"watchpoint {label}: {error}") from error
        found[watchpoint.name] = watchpoint
    return tuple(found.values())


def _watchpoint(raw: dict[str, Any]) -> Watchpoint:
    condition = _condition(raw)
    synonyms = _SINGULARS | dict.fromkeys(_LIMIT_WORDS if condition.is_comparison else (), condition.name)
    given: dict[str, Any] = {}
    for spelt, value in raw.items():
        key = synonyms.get(spelt, spelt)
        if key in given:
            raise ConfigError(f"{spelt}: another key already sets {key}; keep one of them")
        given[key] = value.strip().lower() if key in ("severity", "io") and isinstance(value, str) else value
    del given["condition"]
    if isinstance(given.get("io"), str):
        given["io"] = given["io"].removesuffix("s")

    rule = _rule(condition, {key: value for key, value in given.items() if key not in _KEYS})
    table = settings.convert({"name": condition.name} | {key: given[key] for key in _KEYS if key in given}, _Table)
    name = table.name.strip()
    if not 0 < len(name) <= MAX_NAME_LENGTH or re.search(r"[\x00-\x1f\x7f-\x9f]", name):
        raise ConfigError(f"name: write 1 to {MAX_NAME_LENGTH} printable characters")
    selection = Selection(
        nodes=_words("nodes", table.nodes),
        exclude=_words("exclude", table.exclude or None),
        op_types=_words("op_types", table.op_types),
        classes=tuple(map(_class, _words("classes", table.classes))),
        graphs=_numbers("graphs", table.graphs),
        slots=_numbers("slots", table.slots),
        io=None if table.io == "both" else table.io,
    )
    return Watchpoint(
        name=name,
        severity=table.severity,
        rule=rule,
        selection=structs.replace(selection, nodes=()) if "*" in selection.nodes else selection,
        ranks=_numbers("ranks", table.ranks),
        iterations=_spans(table.iterations),
    )


def _condition(raw: dict[str, Any]) -> Condition:
    if "condition" not in raw:
        raise ConfigError('it has no condition; add a line such as condition = "too_large"')
    spelt = raw["condition"]
    if condition := conditions.find(spelt):
        return condition
    if isinstance(spelt, int):
        raise ConfigError(f"condition: {spelt} is no id; they go from 0 to {len(conditions.CONDITIONS) - 1}")
    raise ConfigError(f"condition: unknown value {spelt!r}; {settings.nearest(str(spelt), conditions.BY_NAME)}")


def _rule(condition: Condition, given: dict[str, Any]) -> Rule:
    if condition.family == "unchanged":
        given.pop("equal_nan", None)  # MindInsight offers it, though a tensor with NaN is never compared
    valid = condition.limits + condition.settings
    for key, value in given.items():
        if key not in valid:
            raise ConfigError(_unknown_key(key, condition))
        _check_number(key, value)
    parameters = {key: float(given[key]) for key in valid if key in given}
    if condition.limits and parameters.keys().isdisjoint(condition.limits):
        if condition.default is None:
            raise ConfigError(f"{condition.name} has no limit; set {' or '.join(condition.limits)}")
        parameters.update([condition.default])

    rule = conditions.bind(condition, list(parameters.items()))
    if any(limit.statistic is None for limit in rule.limits):
        raise ConfigError(f"a range percentage needs a range; set {START} and {END}")
    if condition.family == "range" and rule.settings and rule.interval is None:
        raise ConfigError("nothing is counted in the range; set range_percentage_lt or range_percentage_gt")
    if rule.interval and rule.interval[0] > rule.interval[1]:
        raise ConfigError(f"the range from {rule.interval[0]:g} to {rule.interval[1]:g} is empty; swap its bounds")
    return rule


def _unknown_key(key: str, condition: Condition) -> str:
    valid = condition.limits + condition.settings
    owners = [other.name for other in conditions.CONDITIONS if key in other.limits + other.settings]
    if not owners:
        return f"{key}: unknown key; {settings.nearest(key, valid + _KEYS)}"
    remedy = settings.nearest(key, valid) if valid else "it takes none"
    return f"{key}: this is a parameter of {' and '.join(owners)}, not of {condition.name}; {remedy}"


def _check_number(key: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise ConfigError(f"{key}: {value!r} is not a number; write one without quotes, such as 0.5 or 1e4")
    if not abs(value) <= sys.float_info.max:
        raise ConfigError(f"{key}: {value} is no limit; give a finite number, or leave the key out")
    if "percentage" in key and not 0 <= value <= 100:
        raise ConfigError(f"{key}: {value} is no percentage; give a number from 0 to 100")
    never_negative = key in conditions.DEFAULT_SETTINGS or key.startswith(("abs_mean", "max_min", "sd"))
    if never_negative and value < 0:
        raise ConfigError(f"{key}: {value} is negative; give a number from 0 up")
    if key == "max_min_lt" and value == 0:
        raise ConfigError(f"{key}: no tensor's spread is below 0; give a number above 0")


def _words(key: str, given: _Words) -> tuple[str, ...]:
    if given is None:
        return ()
    words = tuple(word.strip() for word in ((given,) if isinstance(given, str) else given))
    if not words or not all(words):
        raise ConfigError(f"{key}: an empty list or name selects nothing; fill it in, or leave the key out")
    if len(words) > MAX_PATTERNS or max(map(len, words)) > MAX_PATTERN_LENGTH:
        raise ConfigError(f"{key}: keep to {MAX_PATTERNS} patterns of {MAX_PATTERN_LENGTH} characters")
    return words


def _class(word: str) -> str:
    spelt = re.sub(r"[\s-]", "_", word.lower())
    for name in CLASSES:
        if spelt in (name, f"{name}s", f"{name}es"):
            return name
    raise ConfigError(f"class: unknown value {word!r}; {settings.nearest(word, CLASSES)}")


def _text(given: _Numbers) -> str | None:
    """Numbers as one string, or None for all."""
    text = ",".join(map(str, given)) if isinstance(given, tuple) else str(given)
    return None if given is None or text.strip().lower() in ("*", "all") else text


def _numbers(key: str, given: _Numbers) -> tuple[int, ...]:
    try:
        return () if (text := _text(given)) is None else tuple(sorted(settings.numbers(text)))
    except ValueError as error:
        raise ConfigError(f"{key}: {error}") from error


def _spans(given: _Numbers) -> tuple[tuple[int, int | None], ...]:
    """Iterations, which may be too many to list. MindSpore's dump settings separate them with `|`."""
    if (text := _text(given)) is None:
        return ()
    spans = []
    for part in re.split(r"[,|]", text):
        match = re.fullmatch(r"\s*(\d{1,18})\s*(?:(-)\s*(\d{1,18})?\s*)?", part)
        if not match:
            raise ConfigError(f'iterations: {text!r} is not a list of iterations such as "0,10-20,100-"')
        first, last = int(match[1]), int(match[3]) if match[3] else None if match[2] else int(match[1])
        if first > (math.inf if last is None else last):
            raise ConfigError(f"iterations: the range {part.strip()} is empty; swap its bounds")
        spans.append((first, last))
    return tuple(spans)
