"""Words a spike: what came first, how high the loss went, and what became of it."""

from msgspec.structs import replace

from dumpwatch.findings import Finding
from dumpwatch.incidents.detectors.causes import REASONS, times
from dumpwatch.incidents.detectors.curves.rates import Jump
from dumpwatch.incidents.detectors.curves.spikes import Spike

VIOLENT = 1000
"""A spike that opens with a smaller rise may be just the first sign of another fault."""
TITLES = {
    "rate_jumped": "A jump of the learning rate",
    "batch_leapt": "An odd batch",
    "weight_leapt": "A leap of a weight",
}
RATE_REASON = "The learning rate is higher than it has ever been in this run; look at its schedule."
_RESUME_REASON = "The job may not have loaded all its weights and its optimizer's state, or may read other data now."
_STAYS_ADVICE = (
    "Resume from a checkpoint saved before it, with a lower learning rate or without the batches of that time."
)
_RESUME_ADVICE = "Compare what the job loads, and its data, with those of the launch that saved the checkpoint."
_OVER_ADVICE = "The loss came back by itself. If this repeats, lower the learning rate or clip the gradients."


def of_jump(jump: Jump) -> str:
    return f"the learning rate jumped from {jump.before:.3g} to {jump.after:.3g} in iteration {jump.iteration}"


def sentence(clause: str) -> str:
    return f"{clause[0].upper()}{clause[1:]}."


def of_norms(origin: Finding, rises: dict[str, float], iteration: int) -> Finding:
    """A spike that the loss has no part in. The summary of `origin` is a clause."""
    first, *others = rises
    story = tuple(f"In iteration {iteration}, {rise}." for rise in others)
    found = origin.revised(summary=_summary(origin, first, None), story=story, last_iteration=iteration)
    return _graded(found, max(rises.values()), origin.rule)


def of_loss(origin: Finding, spike: Spike, story: tuple[str, ...], ratio: float) -> Finding:
    """`story` tells of the norms that leapt too, and `ratio` is the highest of all as the spike opened."""
    if spike.level > 0 < spike.peak:
        rise = f"the loss rose to {spike.peak:.3g}, {times(spike.peak / spike.level)} its recent median"
    else:
        rise = f"the loss leapt from about {spike.level:.3g} to {spike.peak:.3g}"
    summary = _summary(origin, f"{'after the resume, ' * spike.after_resume}{rise}", spike.jump)
    advice = _OVER_ADVICE if spike.is_over else None
    if spike.stays and not spike.is_over:
        summary += f" It has not come back, and is now about {spike.latest:.3g}."
        advice = _RESUME_ADVICE if spike.after_resume else _STAYS_ADVICE
    harmless = spike.is_harmless and not story
    if harmless:  # its summary is all that is shown of it
        back = f", and was over by iteration {spike.calm_since}" * spike.is_over
        summary += f" That began in iteration {spike.onset}{back}."
    onset = origin.incident.iteration if origin.rule in REASONS else min(origin.incident.iteration, spike.onset)
    peak = (f"The loss was highest in iteration {spike.peak_at}.",) if spike.peak_at != onset else ()
    if spike.jump and spike.jump.iteration <= onset:
        last_good: int | None = spike.jump.last_good
    else:
        last_good = spike.last_good if onset == spike.onset else None
    found = origin.revised(
        summary=summary,
        severity="info" if harmless else "warning",
        iteration=onset,
        first_iteration=spike.jump.iteration if spike.jump and spike.jump.iteration < onset else None,
        last_iteration=spike.last,
        last_good_iteration=None if harmless else last_good,
        hits=spike.points,
        reason=RATE_REASON
        if spike.jump
        else origin.incident.reason or (_RESUME_REASON if spike.after_resume else None),
        advice=advice,
        story=(*story, *(peak if spike.peak > spike.level else ())),
    )
    return _graded(found, ratio, "rate_jumped" if spike.jump else origin.rule)


def _summary(origin: Finding, rise: str, jump: Jump | None) -> str:
    clause = origin.incident.summary
    firsts = [of_jump(jump)] if jump else []
    firsts += [clause] * (origin.rule in REASONS)
    if firsts:
        return sentence(f"{', '.join(firsts)}, and {'' if rise.startswith('the weight') else 'then '}{rise}")
    return sentence(f"{rise}; {clause}" if clause else rise)


def _graded(finding: Finding, ratio: float, first: str) -> Finding:
    """Only a spike that the batch brought is certain to have begun on its own rank."""
    from_batch = finding.rule == "batch_leapt"
    return replace(finding, certain=from_batch, mild=ratio < VIOLENT and not from_batch, title=TITLES.get(first, ""))
