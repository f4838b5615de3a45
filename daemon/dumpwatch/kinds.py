"""The table of the kinds of incident. Everything that treats kinds differently asks it."""

from typing import Literal, NamedTuple

Effect = Literal[
    "overflow",  # a value is not finite, or would not be but for the device
    "jolt",  # something leaps, which may pass or may lead to worse
    "damage",  # a part of the model stops learning, and stays so
    "decline",  # the curves show that learning goes wrong, with no leap and no place
    "symptom",  # often follows from a jolt or from damage, and causes nothing itself
    "apart",  # is a fault of its own, unless a NaN has ruined the run anyway
    "alarm",  # the user asked to hear of it, so it never joins another kind
    "progress",  # concerns the job's pace, and no tensor
]


class Kind(NamedTuple):
    name: str
    title: str
    """The subject of "... began in iteration 5"."""
    effect: Effect
    """Decides which findings of other kinds it is merged with."""
    precedence: int = 100
    """Of findings that begin in one iteration, the one with the least is taken to have come first."""
    look_back: int = 8
    """It may be dated so many iterations before the one that reveals it, and pruning must still hold those."""
    detector: str | None = None
    """`module:Class` of the detector that raises it, and whose limits are the table `[detectors.NAME]`."""

    @property
    def is_of_values(self) -> bool:
        """Whether its node is a tensor's, and it is found again when the stored steps are judged again."""
        return self.effect != "progress"


GO_BACK = "resume from a checkpoint saved before iteration {}"
"""An incident that had a lead-up names the iteration at which that began."""

ADVICE = {
    "non_finite": "See in `dumpwatch history` of this node, and of its inputs, when their values began to move.",
    "persistent_overflow": "Run this operator in a wider type, since no loss scale has helped.",
    "operator_overflow": "Run this operator in a wider type, or make its inputs smaller.",
    "spike": "See in `dumpwatch history loss` whether the loss came back. If not, resume from before the spike.",
    "divergence": "Resume from before it with a lower learning rate, or a longer warm-up.",
    "collapse": "Look for what left the model nothing to learn from: masked labels, equal rewards or a dead layer.",
    "dead_activation": "Look at the history of the weights and the bias before it, and at the learning rate then.",
    "vanishing_gradient": "See the history of the activations after this weight, for one that is saturated or zero.",
    "stuck_weight": "Check that the optimizer holds this weight, and that its type can show so small an update.",
    "replica_drift": "Check that this weight's gradient is reduced across the ranks, then resume from one rank's copy.",
    "stale_gradient": "Call `optimizer.zero_grad()` once for each update: after it, or before its first backward pass.",
    "no_update": "Call `optimizer.step()` after the backward pass, on an optimizer that has this model's weights.",
    "no_gradient": "Remove what cuts it off. If it is meant to be frozen, call `requires_grad_(False)` on it.",
    "same_batches": "Give each rank its own share of the data, as a `DistributedSampler` does, or its own seed.",
    "eval_mode": "Call `model.train()` after each validation.",
    "lost_state": "Save the optimizer's and the scheduler's `state_dict()` with the weights, and load both to resume.",
    "growth": "Resume from before it with a lower learning rate, more weight decay or a normalisation of this tensor.",
    "stall": "Take a stack trace of the job's processes, as with py-spy, to see what they wait for.",
    "straggler": "Compare that rank's host, device and share of the data with the others'.",
    "watchpoint": "See in `dumpwatch history` of this node when its values began to move.",
}
"""What to do next about an incident of each kind, unless it has advice of its own. Every kind needs an entry."""

_DETECTORS = "dumpwatch.incidents.detectors"

KINDS = {
    kind.name: kind
    for kind in (
        Kind("non_finite", "NaN or infinity", "overflow", 1),
        Kind("persistent_overflow", "Persistent overflow", "overflow", 2),
        Kind("operator_overflow", "Operator overflow", "overflow", 0),
        Kind("spike", "A spike", "jolt", 5, detector=f"{_DETECTORS}.spike:Spike"),
        Kind(
            "dead_activation", "A dead activation", "damage", 3, detector=f"{_DETECTORS}.dead_activation:DeadActivation"
        ),
        Kind(
            "vanishing_gradient",
            "A vanishing gradient",
            "damage",
            4,
            detector=f"{_DETECTORS}.vanishing_gradient:VanishingGradient",
        ),
        Kind("divergence", "Divergence", "decline", 6, detector=f"{_DETECTORS}.divergence:Divergence"),
        Kind("collapse", "A collapse", "decline", 6, detector=f"{_DETECTORS}.collapse:Collapse"),
        Kind("stuck_weight", "A stuck weight", "symptom", detector=f"{_DETECTORS}.stuck_weight:StuckWeight"),
        Kind("replica_drift", "Drift between replicas", "apart", detector=f"{_DETECTORS}.replica_drift:ReplicaDrift"),
        Kind("stale_gradient", "A stale gradient", "apart", detector=f"{_DETECTORS}.stale_gradient:StaleGradient"),
        Kind("no_update", "A lack of updates", "apart", detector=f"{_DETECTORS}.no_update:NoUpdate"),
        Kind("no_gradient", "A lack of gradients", "apart", detector=f"{_DETECTORS}.no_gradient:NoGradient"),
        Kind("same_batches", "Repeated data", "apart", detector=f"{_DETECTORS}.same_batches:SameBatches"),
        Kind("eval_mode", "Training in eval mode", "apart", detector=f"{_DETECTORS}.eval_mode:EvalMode"),
        Kind("lost_state", "A loss of state", "damage", 2, detector=f"{_DETECTORS}.lost_state:LostState"),
        Kind("growth", "Unbounded growth", "decline", 6, detector=f"{_DETECTORS}.growth:Growth"),
        Kind("stall", "A stall", "progress", look_back=0),
        Kind("straggler", "A straggler", "progress", look_back=0),
        Kind("watchpoint", "A watchpoint's hits", "alarm", look_back=0),
    )
}


def of(name: str) -> Kind:
    """Stored incidents may be of a kind that another version added. They are shown under their own name."""
    return KINDS.get(name) or Kind(name, name.replace("_", " ").capitalize(), "alarm")
