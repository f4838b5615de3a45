"""What a tensor is for, and in which part of a training step it is made."""

from enum import IntEnum, StrEnum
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


class Fact(StrEnum):
    """What a row says of its step, where it is no tensor of the model. Most are single numbers."""

    APPLIED = "applied"
    SKIPPED = "skipped"
    """A step has one of the two for each optimizer whose turn it was."""
    RATE = "rate"
    LOSS_SCALE = "loss_scale"
    OPTIMIZER_STEPS = "optimizer_steps"
    """The optimizer's own count before the update, which is 0 if it has no state."""
    JOB_STEP = "job_step"
    MICRO_BATCHES = "micro_batches"
    CARRIED_GRADIENT = "carried_gradient"
    """The norm of the gradients that were there before the step's first backward pass."""
    NO_GRADIENT = "no_gradient"
    """In the place of the gradient that it `concerns`: the weight asked for one, and got none."""
    INITIAL = "initial"
    """Its norm is that of a weight before the launch's first update."""
    CHANGE = "change"
    """Its norm is that of a weight's update, as estimated from a sample of the elements."""
    BATCH_FINGERPRINT = "batch_fingerprint"
    """Equal on two ranks if they had the same batch."""
    BATCH_RECEIVED = "batch_received"
    """The job received tensors from another rank, before its forward pass or in it."""
    DATA_PARALLEL = "data_parallel"
    """The ranks hold shards of the weights only to save memory, and each is meant to have batches of its own."""
    TRAINING_MODE = "training_mode"
    """1 if an outermost module of the step was in train mode."""
    TRAINED_IN_EVAL = "trained_in_eval"
    """How many outermost modules that have trainable weights were in eval mode. There is no row for none."""
    MODULES_IN_EVAL = "modules_in_eval"
    MODAL_MODULES_IN_EVAL = "modal_modules_in_eval"
    """Those that compute something else in eval mode, such as dropout and batch norm."""
    EVALUATIONS = "evaluations"
    """Calls of a trainable module in eval mode and without gradients, since the step before."""
    ATTENTION_LOGITS = "attention_logits"
    """Its extremes are those of a sample of the logits."""
    CHECKPOINT = "checkpoint"
    """Its node is the path that was saved, and its value the number of iterations that lay behind it."""
    LOADED = "loaded"
    """Its node is the path of a file that the job loaded before it began to train."""
    NOT_REPLAYED = "not_replayed"
    """Its label says why a step that went wrong has no trace."""
    NOT_EVALUATED = "not_evaluated"
    """Its label says what the style of the job hides from the source."""
    RERUN = "rerun"
    """Its label says how else a rerun of such a step can show the operator."""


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
    change: int | None = None
    """What the update added to it."""
    shard: bool = False
    """It is known to be only this rank's part of the weight."""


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
IS_LOGGED = 1 << 18
"""A number from a log, which shows nothing of where it came from."""
IS_EVALUATION_LOSS = 1 << 19
IS_CONTESTED = 1 << 20
"""A GAN's or a policy's loss, which is not meant to fall."""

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
    fact: Fact | None = None
    concerns: int | None = None
    """The tensor that a fact is about. For a module's output: the operator's result that it repeats."""
    arguments: tuple[tuple[str, str], ...] = ()
    """Those of its call that are no tensors, by position or name, as Python writes them."""
    output_of: tuple[str, ...] = ()
    """The modules that returned it, the innermost first. The outermost of a model may have the empty name."""
