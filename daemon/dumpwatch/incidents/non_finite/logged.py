"""Judges the numbers of a log that are not finite. A log shows when that began and whether it lasts, but not where."""

import math
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from dumpwatch import table
from dumpwatch.findings import Family, Finding
from dumpwatch.incidents.detectors.curves.zeros import FAR_FROM_ZERO
from dumpwatch.incidents.non_finite.faults import LASTING_LOSSES
from dumpwatch.incidents.non_finite.look import Look
from dumpwatch.incidents.non_finite.scaler import DESCENT_STEPS, PERSISTENT_STEPS
from dumpwatch.incidents.non_finite.summary import SEVERITY
from dumpwatch.incidents.rank_memory import BadCurves
from dumpwatch.model import Incident
from dumpwatch.roles import DERIVATIVE, IS_EVALUATION_LOSS, IS_LOSS, IS_SCALE

_RULE = "logged_curves"
_TRACE = "To learn which operator it began at, run these steps again under `dumpwatch capture`."
_HIDDEN = "In iteration {} the loss was logged as exactly 0, which is how the Trainer logs one that is not finite."
_TOTAL = "The loss stayed so while the gradient norm was finite, as a running total does after one bad step."


class _Number(NamedTuple):
    row: int
    tensor: int
    marks: int
    value: float

    @property
    def is_bad(self) -> bool:
        return not math.isfinite(self.value)


def examine(look: Look) -> None:
    """Take in any step of a log, since a sound one ends what was open."""
    rows = look.step.rows
    values = [_NON_FINITE.get(flags & table.NON_FINITE, mean) for mean, flags in rows[["mean", "flags"]].tolist()]
    every = map(_Number, range(len(rows)), rows["tensor"].tolist(), look.graph.marks(rows).tolist(), values)
    loss, norm, others = None, None, []
    for number in every:
        if number.marks & IS_LOSS:
            loss = number
        elif number.marks & DERIVATIVE:
            norm = number
        else:
            others.append(number)
            look.memory.has_skipped |= bool(number.marks & IS_SCALE)
    _follow_curves(look, loss, norm, next((n for n in others if n.marks & IS_EVALUATION_LOSS and n.is_bad), None))
    _follow_others(look, others)


_NON_FINITE = {table.NAN: math.nan, table.POS_INF: math.inf, table.NEG_INF: -math.inf}


def _follow_curves(look: Look, loss: _Number | None, norm: _Number | None, evaluation: _Number | None) -> None:
    memory, iteration = look.memory, look.step.iteration
    past = memory.logged
    # The Trainer puts the mean of the other steps in the place of a NaN, and with no other steps that is 0.
    is_hidden = bool(loss and loss.value == 0 and norm and norm.is_bad and past.loss >= FAR_FROM_ZERO)
    bad_loss, bad_norm = bool(loss and loss.is_bad) or is_hidden, bool(norm and norm.is_bad)
    if bad_loss or bad_norm:
        first = loss if loss and loss.is_bad else norm
        assert first
        bad = _counted(look, past.bad or _begun(look, first), loss if bad_loss else None, norm)
        past = replace(past, bad=_with_evaluation(look, bad, evaluation))
    elif past.bad and not (loss if past.bad.losses else norm):  # this step does not show what was bad
        past = replace(past, bad=_with_evaluation(look, past.bad, evaluation))
    elif loss or norm:
        if past.bad:
            _recover(look, past.bad)
        past = replace(past, bad=None, good=iteration, has_norms=past.has_norms or bool(norm))
    if loss:
        past = replace(past, loss_at=iteration, loss=past.loss if bad_loss else loss.value)
    memory.logged = past
    if past.bad and (bad_loss or bad_norm or evaluation):
        memory.put(_place(look, past.bad), _finding(look, past.bad))


def _begun(look: Look, first: _Number) -> BadCurves:
    catalog = look.graph.calls.catalog
    what = "loss" if first.marks & IS_LOSS else "gradient norm"
    return BadCurves(
        onset=look.step.iteration,
        began=f"The {what} was logged as {_spelt(first.value)}",
        tensor=first.tensor,
        evidence=(table.observe(catalog, look.step, first.row),),
        last_good=look.memory.logged.good,
    )


def _counted(look: Look, bad: BadCurves, loss: _Number | None, norm: _Number | None) -> BadCurves:
    """With this step's bad values, and those that were skimmed before it."""
    passed, iteration, earlier = look.step.passed, look.step.iteration, look.memory.logged.loss_at
    skimmed = passed["tensor"][~np.isfinite(passed["value"])]
    counted = (loss, norm if norm and norm.is_bad else None)
    losses, norms = (1 + int(np.count_nonzero(skimmed == each.tensor)) if each else 0 for each in counted)
    story, lasts = bad.story, bad.lasts
    if loss and loss.value == 0:
        story += (_HIDDEN.format(iteration),) * (not bad.losses)
        # Then no step since the last was finite. But a policy's first losses are 0, and its scale may be too high.
        is_known = look.memory.logged.good is not None or iteration > DESCENT_STEPS
        lasts |= is_known and (iteration - (earlier or 0) >= LASTING_LOSSES or bad.losses + losses >= LASTING_LOSSES)
    elif loss and not bad.losses and loss.tensor != bad.tensor:
        story += (f"In iteration {iteration} the loss was {_spelt(loss.value)} too.",)
    if loss and loss.value != 0 and bad.losses + losses >= LASTING_LOSSES:
        # Ruined weights give no finite gradients. The Trainer's running total stays NaN for good after one bad step.
        learns = bool(norm and 0 < norm.value < math.inf)
        lasts |= not learns
        story += (_TOTAL,) * (not lasts and _TOTAL not in story)
    return replace(bad, losses=bad.losses + losses, norms=bad.norms + norms, lasts=lasts, story=story)


def _with_evaluation(look: Look, bad: BadCurves, evaluation: _Number | None) -> BadCurves:
    """Other data gives a bad loss too, so the harm is in the model."""
    if not evaluation or bad.lasts or evaluation.tensor not in look.memory.logged.finite:
        return bad
    told = f"In iteration {look.step.iteration} the loss of an evaluation was {_spelt(evaluation.value)} too."
    return replace(bad, lasts=True, story=(*bad.story, told))


def _place(look: Look, bad: BadCurves) -> int | None:
    """Of this series' finding. Skipped steps all share one."""
    episodes = look.memory.episodes
    own = (at for at, each in enumerate(episodes) if each.rule == _RULE and each.incident.iteration == bad.onset)
    return next(own, None)


def _family(look: Look, bad: BadCurves) -> Family:
    memory = look.memory
    if bad.lasts or bad.losses:
        return "harm" if bad.lasts else "loss"
    # A loss scale starts too high and halves at each step, so at first the gradients may overflow for a while.
    is_descending = not memory.logged.has_norms and look.step.iteration - bad.onset < DESCENT_STEPS
    if bad.norms >= PERSISTENT_STEPS and not is_descending:
        return "stalled"
    return "pending" if memory.has_skipped or not memory.logged.has_norms else "unknown"


def _finding(look: Look, bad: BadCurves) -> Finding:
    family, iteration = _family(look, bad), look.step.iteration
    back = "" if bad.last_good is None else f"Resume from a checkpoint saved up to iteration {bad.last_good}. "
    endings: dict[Family, str] = {
        "harm": ", and that lasted",
        "loss": "" if bad.began.startswith("The loss") else ", and the loss was not finite either",
        "stalled": f", and was not finite in {bad.norms:,} logged steps in a row, while the loss was",
        "pending": "; if a loss scaler skipped that update, it does no harm",
        "unknown": "; unless a loss scaler skipped that update, the weights are ruined",
    }
    advice: dict[Family, str] = {
        "harm": back + _TRACE,
        "loss": f"Look at the batch of that step, for one with no labels or with NaN. {_TRACE}",
        "stalled": f"A loss scaler is skipping these updates, so the model may learn nothing. {_TRACE}",
        "unknown": "See whether the next loss and gradient norm that are logged are finite.",
    }
    is_spent = bad.norms > DESCENT_STEPS
    incident = _incident(
        look,
        bad.tensor,
        kind="persistent_overflow" if family == "stalled" else "non_finite",
        severity=("critical" if is_spent else "warning") if family == "stalled" else SEVERITY[family],
        iteration=bad.onset,
        last_iteration=iteration,
        last_good_iteration=bad.last_good if family != "pending" else None,
        summary=f"{bad.began}{endings[family]}.",
        advice=advice.get(family),
        story=bad.story,
        evidence=bad.evidence,
        hits=bad.losses + bad.norms,
        harmed=("loss",) if bad.losses else (),
    )
    return Finding(incident=incident, family=family, rule=_RULE, certain=False, harm=IS_LOSS if bad.losses else 0)


def _recover(look: Look, bad: BadCurves) -> None:
    memory, at = look.memory, _place(look, bad)
    if at is None:
        return
    finding = memory.episodes[at].closed()
    if finding.family not in ("pending", "unknown"):
        memory.put(at, finding.revised(recovered_iteration=look.step.iteration))
        return
    memory.has_skipped = True
    summary = f"{bad.began}, and then finite again, as when a loss scaler skips an update."
    skipped = finding.revised(severity="info", summary=summary, advice=None, last_good_iteration=None)
    if earlier := memory.find("skipped"):
        memory.episodes = (*memory.episodes[:at], *memory.episodes[at + 1 :])
        memory.put(
            earlier[0], memory.episodes[earlier[0]].continued(0, finding.incident.last_iteration, bad.norms).closed()
        )
    else:
        memory.put(at, replace(skipped, family="skipped"))


def _follow_others(look: Look, numbers: list[_Number]) -> None:
    """A number that has never been finite is a placeholder, such as the best loss so far."""
    memory, iteration = look.memory, look.step.iteration
    sound = {number.tensor for number in numbers if not number.is_bad}
    if not sound <= memory.logged.finite:
        memory.logged = replace(memory.logged, finite=memory.logged.finite | sound)
    for at, episode in enumerate(memory.episodes):
        if episode.is_open and episode.family in ("metric", "absorbed") and episode.witness in sound:
            memory.put(
                at, episode.closed().revised(recovered_iteration=iteration if episode.incident.is_alert else None)
            )
    bad = memory.logged.bad
    if bad and (bad.losses or bad.lasts):  # they only follow from that
        return
    spoilt = [number for number in numbers if number.is_bad]
    new = [number for number in spoilt if number.tensor in memory.logged.finite or number.marks & IS_EVALUATION_LOSS]
    new.sort(key=lambda number: _is_ignored(look, number))
    warned = {number.tensor for number in new}
    if new:
        _tell_of_others(look, "metric", new)
    if placeholders := [number for number in spoilt if number.tensor not in warned]:
        _tell_of_others(look, "absorbed", placeholders)


def _is_ignored(look: Look, number: _Number) -> bool:
    tensor = look.graph.calls.catalog.tensors[number.tensor]
    return bool(look.ignores.match("non_finite", look.step.rank, tensor.graph, tensor.node, tensor.op_type))


def _tell_of_others(look: Look, family: Family, numbers: list[_Number]) -> None:
    """One finding stands for all that are bad at once."""
    memory, first = look.memory, numbers[0]
    tensors = {number.tensor for number in numbers if _is_ignored(look, number) == _is_ignored(look, first)}
    same = [at for at in memory.find(family) if family == "absorbed" or memory.episodes[at].witness in tensors]
    if (at := memory.relapse(same) if family == "metric" else next(iter(same), None)) is not None:
        memory.extend(at, look.step.iteration, len(numbers))
        return
    catalog = look.graph.calls.catalog
    began = f"{catalog.tensors[first.tensor].node} was logged as {_spelt(first.value)}"
    incident = _incident(
        look,
        first.tensor,
        kind="non_finite",
        severity=SEVERITY[family],
        iteration=look.step.iteration,
        last_iteration=look.step.iteration,
        summary=f"{began}."
        if family == "metric"
        else f"{began} from the first, so it may only stand for no value yet.",
        advice="See how the job computes it, for a mean over nothing or a division by 0."
        if family == "metric"
        else None,
        evidence=(table.observe(catalog, look.step, first.row),),
        hits=len(numbers),
    )
    now = memory.steps
    memory.put(None, Finding(incident=incident, family=family, witness=first.tensor, first_step=now, last_step=now))


def _incident(look: Look, number: int, **fields: Any) -> Incident:
    step, tensor = look.step, look.graph.calls.catalog.tensors[number]
    where: dict[str, Any] = {"rank": step.rank, "ranks": (step.rank,), "execution": step.execution}
    return Incident(node=tensor.node, op_type=tensor.op_type, cause="unknown", **where, **fields)


def _spelt(value: float) -> str:
    return "NaN" if math.isnan(value) else "infinity" if value > 0 else "minus infinity"
