"""What a tensor's operator type and MindSpore's own names say of it, with no graph file."""

import re

from dumpwatch.graph import operators
from dumpwatch.graph.operators import traits
from dumpwatch.model import Tensor
from dumpwatch.roles import (
    APPLIED,
    BACKWARD,
    DERIVATIVE,
    HOLDS_BATCH,
    HOLDS_STATE,
    HOLDS_STATISTICS,
    HOLDS_WEIGHT,
    IS_PARAMETER,
    IS_SCALE,
    LEFTOVER,
    TRAINED,
    UPDATE,
    WRITTEN,
    Role,
)
from dumpwatch.sources.mindspore.optimizers import RETURNS_WEIGHT, UPDATES

# Names that MindSpore itself gives, in its stock training cells and optimizers.
_BATCH = re.compile(r"inputs\d+|data|label")
_SCALE = re.compile(r"scale_sense|loss_scale|scale_value")
MOMENT = re.compile(r"(moments?\d?|adam_[mv]|lamb_[mv]|vhat|mean_(square|grad)|exp_avg(_sq)?)[._].+")
_STATISTICS = re.compile(r"(.*[._])?(moving_(mean|variance)|running_(mean|var))")
_STATE = re.compile(
    r"(accum(_update|_grads)?|stat)[._].+"
    r"|learning_rate.*|momentum|global_step|beta\d_power|(current|last_overflow)_iterator_step"
)

Meaning = tuple[int, int]
"""A role and marks."""


def has_no_result(tensor: Tensor) -> bool:
    """Outputs that are uninitialised, or workspace that a normalisation or recurrence keeps for its backward pass."""
    if tensor.op_type.startswith("BatchNorm") and "Grad" not in tensor.op_type:
        return tensor.slot > 0
    return bool(traits(tensor.op_type) & operators.ALLOCATES) or (tensor.op_type == "LSTM" and tensor.slot > 2)


def of_update(tensor: Tensor, op_type: str) -> Meaning:
    """`op_type` is as the graph spells it, which a device may not."""
    gradient, rate = UPDATES[op_type]
    if tensor.io == "output":
        return Role.UNKNOWN, (HOLDS_WEIGHT | TRAINED if op_type in RETURNS_WEIGHT else LEFTOVER)
    if tensor.slot == gradient:
        return Role.GRADIENT, APPLIED
    if tensor.slot == rate:
        return Role.UNKNOWN, 0
    return Role.UNKNOWN, WRITTEN | (HOLDS_WEIGHT | TRAINED if tensor.slot == 0 else HOLDS_STATE)


def _by_name(parameter: str) -> Meaning:
    if _BATCH.fullmatch(parameter):
        return Role.BATCH, IS_PARAMETER | HOLDS_BATCH
    if _SCALE.fullmatch(parameter):
        return Role.OPTIMIZER_STATE, IS_PARAMETER | IS_SCALE
    if _STATISTICS.fullmatch(parameter):
        return Role.RUNNING_STATISTICS, IS_PARAMETER | HOLDS_STATISTICS
    if MOMENT.fullmatch(parameter):
        return Role.OPTIMIZER_STATE, IS_PARAMETER | HOLDS_STATE
    if _STATE.fullmatch(parameter):
        return Role.OPTIMIZER_STATE, IS_PARAMETER
    return Role.WEIGHT, IS_PARAMETER | HOLDS_WEIGHT | TRAINED


def by_type(tensor: Tensor) -> Meaning:
    """The meaning of a tensor that no graph file has."""
    if tensor.op_type == "Parameter":
        return _by_name(tensor.node)
    if tensor.op_type in UPDATES:
        role, marks = of_update(tensor, tensor.op_type)
        return role, marks | BACKWARD | UPDATE
    output, known = tensor.io == "output", traits(tensor.op_type)
    if tensor.node.startswith("Gradients") or known & operators.GRADIENT:
        return (Role.GRADIENT if output else Role.UNKNOWN), BACKWARD | DERIVATIVE
    if not output:
        return Role.UNKNOWN, 0
    if has_no_result(tensor):
        return Role.UNKNOWN, LEFTOVER
    if known & operators.FETCHES:
        return Role.BATCH, HOLDS_BATCH
    # Only a name with its scope shows that an operator is not part of the backward pass or the optimizer.
    scoped = tensor.node.startswith("Default") and "optimizer" not in tensor.node
    return (Role.ACTIVATION if scoped or known & operators.ACTIVATES else Role.UNKNOWN), 0
