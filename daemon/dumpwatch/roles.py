"""What a tensor is for, and in which part of a training step it is made."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray


class Role(IntEnum):
    UNKNOWN = 0
    BATCH = 1
    WEIGHT = 2
    OPTIMIZER_STATE = 3
    GRADIENT = 4
    LOSS = 5
    ACTIVATION = 6
    RUNNING_STATISTICS = 7
    """What a normalisation gathers in training and uses in evaluation."""
    GRADIENT_NORM = 8
    """One number: the norm of all the gradients of an update, without the loss scale and before clipping."""


class Weight(Struct, frozen=True):
    """The tensors that tell one weight's story, by their numbers in the catalog."""

    value: int
    """The weight after the step's update, or before it if the source's `weights_before_update` says so."""
    before: int | None = None
    """The weight as the forward pass read it, where that is shown beside `value`."""
    gradient: int | None = None
    """The gradient that is applied."""
    rate: int | None = None
    update: int | None = None
    """An input or output of the update operator; a skipped step has no row of it."""


# Marks are bits that say more than a role, and say it of operators' inputs too.
Marks = NDArray[np.uint32]

BACKWARD = 1
"""Made by the backward pass or after it."""
UPDATE = 2
"""Belongs to an operator that writes a weight."""
HOLDS_WEIGHT = 4
TRAINED = 8
"""With HOLDS_WEIGHT: not known to be frozen, or a buffer such as a stored mask."""
HOLDS_BATCH = 16
APPLIED = 32
"""The gradient as the update operator takes it."""
WRITTEN = 64
"""An input that was dumped after its operator had overwritten it, so really a result."""
LEFTOVER = 128
"""Memory that holds no result: it is yet to be filled, or never is."""
IS_LOSS = 256
IS_SCALE = 512
IS_PARAMETER = 1024
"""A stored value that is recorded on its own, and so belongs to no operator."""
FROM_GRAPH = 2048
"""The marks rest on a graph file or on a whole recorded step, and not on the operator's type alone."""

DERIVATIVE = 4096
"""In a call that is known by its name to be a backward one. Inferred marks may mean less in the next step."""
HOLDS_STATISTICS = 1 << 13
"""Running statistics. Training does not read them, so they can be spoilt while its loss is fine."""
HOLDS_STATE = 1 << 14
"""What an optimizer keeps for a weight from one update to the next, such as a moment. A sum of gradients is not."""
IN_OPTIMIZER = 1 << 15
"""Belongs to a call that the optimizer makes. UPDATE implies it."""
IS_METRIC = 1 << 16
"""A number that the job only logs. A value that ends in a single number which nothing takes counts as one anyway."""
IS_RATE = 1 << 17
"""The learning rate of the whole job, for a source that does not show it with each weight."""

# What feeds an operator's input, where that is not a tensor of the catalog.
CONSTANT = -1
UNDUMPED = -2


class Frame(NamedTuple):
    """A line of the job's code."""

    path: str
    line: int
    code: str

    @property
    def place(self) -> str:
        return f"{self.path.rpartition('/')[2]}:{self.line}"


class Declaration(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What a source that knows its model states about one tensor. Tensors go by their numbers in the catalog."""

    role: Role = Role.UNKNOWN
    marks: int = 0
    """Beside those that the role implies."""
    name: str | None = None
    """As the model spells it, such as `fc1.weight`."""
    weight: Weight | None = None
    """For a weight: the tensors that go with it."""
    feeders: tuple[int, ...] | None = None
    """For each input of its operator: the tensor that feeds it, CONSTANT or UNDUMPED."""
    forward: str | None = None
    """For a backward operator: the node of its forward call."""
    module: str | None = None
    frames: tuple[Frame, ...] = ()
    """The innermost first."""
