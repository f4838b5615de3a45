"""Whether two findings are one fault. The first rule to answer wins."""

from dumpwatch import kinds
from dumpwatch.findings import CONTAINED, Family, Finding
from dumpwatch.incidents.rules import decide
from dumpwatch.roles import HOLDS_STATISTICS, HOLDS_WEIGHT

SOON = 3
AFTERMATH = 8
"""Both count dumped iterations."""

_RUINOUS: tuple[Family, ...] = ("harm", "stalled")
_WORRYING: tuple[Family, ...] = ("loss", "unknown", *CONTAINED)
_FINITE: tuple[kinds.Effect, ...] = ("jolt", "damage", "decline", "symptom", "apart")


class Pair:
    """Two findings, of which the second began no sooner."""

    def __init__(self, first: Finding, second: Finding, stride: int) -> None:
        self.first, self.second = first, second
        self.earlier, self.later = first.incident, second.incident
        self.cause, self.effect = kinds.of(self.earlier.kind).effect, kinds.of(self.later.kind).effect
        self.after_onset = (self.later.iteration - self.earlier.iteration) / stride
        self.after_end = (self.later.iteration - self.earlier.last_iteration) / stride
        """Dumped iterations from the beginning and from the end of the first to the beginning of the second."""


def kept_apart(pair: Pair) -> bool | None:
    """An ignored finding must not hide another, and each watchpoint, stall and straggler has incidents of its own."""
    earlier, later = pair.earlier, pair.later
    differ = earlier.ignored != later.ignored or earlier.watchpoint != later.watchpoint
    differ |= pair.first.revision != pair.second.revision
    return False if differ or "progress" in (pair.cause, pair.effect) else None


def same_kind_on_another_rank(pair: Pair) -> bool | None:
    """Ranks share gradients, so a fault on one shows on the others at once.

    But a NaN that another rank computes later, at another node, is a separate incident. And a value that was seen to
    end goes nowhere, so it is the same only at the same node.
    """
    earlier, later = pair.earlier, pair.later
    if earlier.kind != later.kind or earlier.rank == later.rank or pair.after_end > 1:
        return None
    if any(each.family in CONTAINED and each.certain for each in (pair.first, pair.second)):
        return True if earlier.node == later.node else None
    own = pair.second.certain and later.kind == "non_finite" and later.cause != "weights" and later.node != earlier.node
    return not (own and pair.after_onset > 1)


def silenced_or_asked_for(pair: Pair) -> bool | None:
    """What the user has silenced or asked to hear of explains nothing else."""
    return False if pair.earlier.ignored or pair.cause == "alarm" else None


def overflow_record_of_the_same_value(pair: Pair) -> bool | None:
    """The device's record and the infinity in the tensors are one event. Records go on while a NaN does."""
    if "operator_overflow" not in (pair.earlier.kind, pair.later.kind) or {pair.cause, pair.effect} != {"overflow"}:
        return None
    return pair.after_onset <= 1 or (pair.earlier.kind != "operator_overflow" and pair.after_end <= 1)


def skipped_for_a_bad_loss(pair: Pair) -> bool | None:
    """A bad loss and the skipping of its steps are one event."""
    families = {pair.first.family, pair.second.family}
    return True if "stalled" in families and families & {"harm", "loss", "unknown"} and pair.after_end <= 0 else None


def beside_spoilt_statistics(pair: Pair) -> bool | None:
    """Training does not read running statistics, so what goes wrong in it later is another fault."""
    harm = pair.first.harm
    return False if harm & HOLDS_STATISTICS and not harm & HOLDS_WEIGHT and pair.after_onset > SOON else None


def aftermath_of_ruin(pair: Pair) -> bool | None:
    """While a run is ruined, skips its steps or loses values to zeros, whatever else looks wrong follows from that."""
    if pair.first.family == "zeros" and pair.effect in _FINITE:
        return pair.after_end <= SOON
    if pair.first.family not in _RUINOUS:
        return None
    if pair.effect in _FINITE:
        return pair.after_end <= SOON
    return pair.after_end <= 0 if pair.second.family in _WORRYING else None


def part_of_a_decline(pair: Pair) -> bool | None:
    """While the curves go wrong, leaps, damage and NaN go with that. But a spike that passed began no decline."""
    if pair.cause == "decline":
        has_own_cause = pair.effect in ("apart", "alarm") or pair.later.cause == "batch"
        return not has_own_cause and pair.after_end <= SOON and (pair.later.is_alert or pair.effect == "jolt")
    if pair.effect == "decline":
        return pair.cause in ("jolt", "damage") and pair.earlier.is_alert and pair.after_end <= AFTERMATH
    return None


def led_to_a_nan(pair: Pair) -> bool | None:
    """A jolt, fresh damage or a first overflow soon before a NaN is its cause, unless the batch brought it."""
    first, second = pair.first.family, pair.second.family
    if second not in _RUINOUS + _WORRYING or pair.later.cause == "batch":
        return None
    if pair.cause == "jolt" or (first, second) == ("stalled", "harm"):
        return pair.after_end <= SOON
    if first == "zeros":
        return second not in CONTAINED and pair.after_onset <= SOON
    return pair.cause == "damage" and pair.after_onset <= AFTERMATH and pair.after_end <= SOON


def aftermath_of_a_stray_value(pair: Pair) -> bool | None:
    """A value whose lasting harm was not seen may yet have jolted or damaged the model, but only at once."""
    if pair.first.family not in ("loss", "unknown"):
        return None
    return pair.effect in ("jolt", "damage") and pair.after_onset <= SOON


def aftermath_of_a_jolt(pair: Pair) -> bool | None:
    """One large update can kill a layer or stop a weight, and that takes some steps to show."""
    if pair.cause != "jolt":
        return None
    return pair.effect in ("damage", "symptom") and pair.after_end <= AFTERMATH


def aftermath_of_damage(pair: Pair) -> bool | None:
    """Weights behind a damaged layer stop learning while it lasts. The loss leaps only when the damage is fresh."""
    if pair.cause != "damage":
        return None
    if pair.effect in ("damage", "symptom"):
        return pair.after_end <= SOON
    return pair.effect == "jolt" and pair.after_onset <= AFTERMATH


def unrelated(_: Pair) -> bool:
    """Two faults may well be near in time by chance."""
    return False


RULES = (
    kept_apart,
    same_kind_on_another_rank,
    silenced_or_asked_for,
    overflow_record_of_the_same_value,
    skipped_for_a_bad_loss,
    beside_spoilt_statistics,
    aftermath_of_ruin,
    part_of_a_decline,
    led_to_a_nan,
    aftermath_of_a_stray_value,
    aftermath_of_a_jolt,
    aftermath_of_damage,
    unrelated,
)


def is_one_fault(first: Finding, second: Finding, stride: int) -> tuple[bool, str]:
    """The answer, and the rule that gave it. `stride` is the distance between dumped iterations."""
    return decide(RULES, Pair(first, second, stride))
