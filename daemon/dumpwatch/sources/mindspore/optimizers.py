"""MindSpore's operators that write a weight or the optimizer's state."""

_UPDATES = {
    (1, 2): "SGD",
    (2, 1): "ApplyGradientDescent",
    (2, None): "SparseApplyAdagrad SparseApplyAdagradV2",
    (3, 2): "ApplyMomentum ApplyKerasMomentum SparseApplyMomentum ApplyAdagrad ApplyAdagradV2",
    (3, 4): "ApplyFtrl ApplyAdagradDA",
    (3, None): "FusedSparseFtrl SparseApplyFtrl SparseApplyFtrlV2",
    (4, 1): "ApplyProximalGradientDescent SparseApplyProximalGradientDescent",
    (4, 3): "ApplyRMSProp SparseApplyRMSProp",
    (4, 5): "ApplyCenteredRMSProp",
    (4, 6): "AdamW",
    (5, 2): "ApplyProximalAdagrad SparseApplyProximalAdagrad FusedSparseProximalAdagrad",
    (5, 3): "SparseApplyAdadelta",
    (6, 2): "ApplyAddSign ApplyPowerSign",
    (6, 3): "ApplyAdadelta",
    (7, 6): "ApplyAdamWithAmsgrad",
    (8, 3): "AdamWeightDecay FusedCastAdamWeightDecay",
    (8, 4): "ApplyAdaMax",
    (9, 3): "Lamb",
    (9, 5): "Adam ApplyAdam FusedSparseAdam FusedSparseLazyAdam",
    (10, 5): "ApplyAdamW",
    (10, 6): "ApplyAdamWithAmsgradV2",
}
UPDATES: dict[str, tuple[int, int | None]] = {op: slots for slots, ops in _UPDATES.items() for op in ops.split()}
"""MindSpore's fused optimizers, with the inputs that take the gradient and the rate. Input 0 is the weight."""

RETURNS_WEIGHT = frozenset({"ApplyMomentum"})
"""The fused optimizers whose output is known to be the updated weight. The others may leave any memory there."""


def assigns(op_type: str) -> bool:
    """Whether a MindSpore operator stores into its first input."""
    return op_type in UPDATES or op_type.startswith(("Assign", "Inplace", "Scatter", "Apply", "SparseApply"))
