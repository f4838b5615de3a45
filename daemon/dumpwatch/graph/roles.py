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


class Weight(Struct, frozen=True):
    """The tensors that tell one weight's story, by their numbers in the catalog."""

    value: int
    """Its `Parameter` file, which holds the value after the step, or msprobe's parameter, the value before it."""
    before: int | None = None
    gradient: int | None = None
    """The gradient that is applied."""
    rate: int | None = None
    update: int | None = None
    """An input or output of the update operator; a skipped step has no row of it."""


# Marks are bits that say more than a role, and say it of operators' inputs too.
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
"""A `Parameter` file, which no operator owns."""
CHARTED = 2048
"""The marks rest on a graph file or on a whole recorded step, and not on the operator's type alone."""

DERIVATIVE = 4096
"""In one of msprobe's backward records. The names of other calls can mean something else in the next step."""

# What feeds an operator's input, where that is not a tensor of the catalog.
CONSTANT = -1
UNDUMPED = -2


class Meanings:
    """A role and marks for every tensor of the catalog."""

    def __init__(self) -> None:
        self.roles: NDArray[np.uint8] = np.zeros(0, np.uint8)
        self.marks: NDArray[np.uint16] = np.zeros(0, np.uint16)

    def cover(self, length: int) -> None:
        if (more := length - len(self.roles)) > 0:
            self.roles = np.concatenate([self.roles, np.zeros(more, np.uint8)])
            self.marks = np.concatenate([self.marks, np.zeros(more, np.uint16)])


class Landmarks(NamedTuple):
    weights: list[Weight]
    loss: int | None
    scale: int | None
