"""Words an incident from its origin and from what has become of the value so far."""

from msgspec.structs import replace

from dumpwatch import kinds
from dumpwatch.findings import Family, Origin
from dumpwatch.model import Incident, Severity
from dumpwatch.roles import APPLIED, HOLDS_STATE, HOLDS_STATISTICS, HOLDS_WEIGHT, IS_LOSS

SEVERITY: dict[Family, Severity] = {
    "harm": "critical",
    **dict.fromkeys(("loss", "zeros", "metric", "unknown", "doubtful"), "warning"),
    **dict.fromkeys(("absorbed", "mask", "buffer", "skipped", "pending"), "info"),
}
_ENDINGS: dict[Family, str] = {
    **dict.fromkeys(("unknown", "doubtful"), "the run does not show what became of it"),
    "absorbed": "it was absorbed before it reached the loss or the weights",
    "mask": "it is a mask, and harmless",
    "buffer": "that is harmless, since nothing computes with it",
    "skipped": "the update was skipped",
    "pending": "the rest of the step will show whether it does harm",
}
_HARMED = {
    IS_LOSS: ("loss", "the loss"),
    APPLIED: ("gradients", "the applied gradients"),
    HOLDS_WEIGHT: ("weights", "the weights"),
    HOLDS_STATE: ("optimizer_state", "the optimizer's state"),
    HOLDS_STATISTICS: ("running_statistics", "the running statistics"),
}
"""By mark: its name in an incident's fields, and in a sentence."""


def harmed(marks: int) -> str:
    """In words, given the marks of the harmed rows. Ruined weights say all that their gradients and moments would."""
    marks &= ~(APPLIED | HOLDS_STATE | HOLDS_STATISTICS) if marks & HOLDS_WEIGHT else marks
    return " and ".join(words for mark, (_, words) in _HARMED.items() if marks & mark)


def tell(origin: Origin, family: Family, harm: int = 0) -> Incident:
    """`harm` has the marks of what was harmed."""
    severity = SEVERITY[family]
    ending = _of_harm(origin, harm) if family == "harm" else _of_no_harm(origin, family)
    if severity == "info":
        return replace(origin.incident, severity=severity, summary=f"{origin.began}{ending}.", advice=None)
    advice = " ".join(filter(None, (origin.incident.advice, _repair(origin, harm))))
    summary = f"{origin.began}{ending}.{origin.caveat}"
    names = tuple(name for mark, (name, _) in _HARMED.items() if harm & mark)
    return replace(origin.incident, severity=severity, summary=summary, advice=advice or None, harmed=names)


def _of_no_harm(origin: Origin, family: Family) -> str:
    if family == "skipped" and origin.scaled:
        return "; the loss scaler skipped the update"
    is_own = origin.ending and family in ("loss", "zeros", "metric", "absorbed", "unknown")
    return origin.ending if is_own else f"; {_ENDINGS[family]}"


def _of_harm(origin: Origin, harm: int) -> str:
    evaluation = ", so evaluation is spoilt" if harm & HOLDS_STATISTICS and not harm & HOLDS_WEIGHT else ""
    if origin.incident.cause == "weights" or (origin.kept and not harm & HOLDS_WEIGHT):
        at_once = origin.incident.iteration == origin.incident.last_iteration
        return evaluation or (", and the loss is not finite" if harm & IS_LOSS and at_once else "")
    return f", and it reached {harmed(harm)}{' step after step' * (harm == IS_LOSS)}{evaluation}"


def _repair(origin: Origin, harm: int) -> str:
    """How to undo lasting harm, once its cause is mended."""
    back = kinds.GO_BACK.format(origin.incident.iteration)
    if origin.incident.cause == "weights" and origin.incident.iteration == origin.incident.last_iteration:
        back = "resume from a checkpoint whose weights are finite"
    if harm & (HOLDS_WEIGHT | APPLIED | HOLDS_STATE):
        return "" if origin.first else f"Then {back}."
    if harm & HOLDS_STATISTICS:
        return f"Then reset the running statistics{'' if origin.first else f', or {back}'}."
    return ""
