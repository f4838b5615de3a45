"""What one source can say about the model of one rank."""

from typing import Literal, NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from dumpwatch.graph.calls import Calls
from dumpwatch.roles import Fact, Frame, Marks, Weight
from dumpwatch.table import Rows, Step

Pass = Literal["forward", "backward", "update"]


class Capabilities(Struct, frozen=True, kw_only=True):
    """What a source's rows show. Judging code asks this, and never which source it is."""

    weights_before_update: bool = False
    """A weight's row holds the value that the step read, so an update shows only in the next step."""
    has_edges: bool = False
    """What feeds each operator is known, and need not be guessed from equal values."""
    roles_are_inferred: bool = False
    """Roles are worked out from each step's order and values, so one name may have another role in the next step."""
    backward_omits_saved: bool = False
    """A backward call's inputs leave out the values that its forward call saved for it."""
    calls_may_be_hidden: bool = False
    """Some operators run without leaving a row, although nothing was filtered."""
    updates_may_be_hidden: bool = False
    """An optimizer may apply gradients without leaving a row."""
    traces_some_steps: bool = False
    """Only some steps have rows of their operators. The others show the loss, the gradients and a few outputs."""
    how_to_see_more: str = ""
    """A sentence for the user, for when the origin lies in something that was not recorded."""


class Landmarks(NamedTuple):
    """The tensors that the detectors follow."""

    weights: list[Weight]
    loss: int | None
    scale: int | None
    gradient_norm: int | None = None
    """The job's own figure, where it takes one."""
    more_losses: tuple[int, ...] = ()
    """Those of the step's later micro-batches."""
    loss_factor: float = 1.0
    """The job's loss is this times the sum of all those losses."""
    scaled_gradients: bool = False
    """Whether the weights' gradients still carry the loss scale."""
    rate: int | None = None
    """The learning rate, where it is shown apart from the weights."""
    contested: bool = False
    """The loss is known to be a GAN's or a policy's, which is not meant to fall."""


class Meanings:
    """A role and marks for every tensor of the catalog."""

    def __init__(self) -> None:
        self.roles: NDArray[np.uint8] = np.zeros(0, np.uint8)
        self.marks: Marks = np.zeros(0, np.uint32)

    def cover(self, length: int) -> None:
        if (more := length - len(self.roles)) > 0:
            self.roles = np.concatenate([self.roles, np.zeros(more, np.uint8)])
            self.marks = np.concatenate([self.marks, np.zeros(more, np.uint32)])


class ModelGraph:
    """This base knows nothing, and a source overrides what it can tell. No method raises on account of a file.

    It is shown only its own source's rows, and asked only about that source's tensors, by one thread at a time.
    """

    def __init__(self, calls: Calls) -> None:
        self._calls = calls
        self._tensors = calls.catalog.tensors
        self._meanings = Meanings()

    def shows(self) -> Capabilities:
        return Capabilities()

    def version(self) -> int:
        """Grows whenever the answers may have changed."""
        return 0

    def learn(self, rows: Rows, folder: str, execution: int) -> None:
        """Take note of a new piece of a step, in order of sequence. It need not have been measured."""

    def observe(self, rows: Rows, whole: bool) -> None:
        """Take note of a step that has been measured, or of as much of it as there is."""

    def look_again(self) -> int:
        """Search for files that describe the model, and tell how many could be read."""
        return 0

    def meanings(self) -> Meanings:
        self._meanings.cover(len(self._tensors))
        return self._meanings

    def marks_in(self, step: Rows) -> Marks:
        """The marks of a whole step's rows, at whatever it costs to have them right for this very step."""
        return self.meanings().marks.take(step["tensor"])

    def landmarks(self) -> Landmarks:
        return Landmarks([], None, None)

    def logged_curves(self, step: Step) -> Landmarks | None:
        """For a source that shows only logged numbers: the curves among a step's, and those skimmed before it."""
        return None

    def is_scaled(self) -> bool:
        """Whether the job scales its loss, even if no row shows the scale."""
        return self.landmarks().scale is not None

    def pass_of(self, tensor: int) -> Pass | None:
        """For a job whose backward pass is compiled apart: the part of a step that the tensor's graph is."""
        return None

    def feeders(self, tensor: int) -> list[int] | None:
        """For each input of the tensor's operator: a tensor of what feeds it, CONSTANT or UNDUMPED."""
        return None

    def facts(self, fact: Fact) -> list[int]:
        """The tensors whose rows state this fact."""
        return []

    def is_taken(self, tensor: int) -> bool:
        """Whether the edges show an operator that takes the tensor, which may be one that was not dumped."""
        return False

    def is_inserted(self, tensor: int) -> bool:
        """Whether its operator is a cast that the framework put in, and not the job's own code."""
        return False

    def ends_in_softmax(self, tensor: int) -> bool:
        """Whether the edges show that the result of the tensor's operator is on its way to a softmax."""
        return False

    def frames(self, tensor: int, folder: str) -> list[Frame]:
        """The stack of the tensor's call, innermost first; for a backward operator, that of its forward one."""
        return []

    def enclosing(self, tensor: int, folder: str) -> str | None:
        """The module that the tensor's call ran inside."""
        return None

    def returned_by(self, tensor: int) -> tuple[str, ...]:
        """The paths of the modules whose result the tensor is, such as `layers.1.mlp`, the innermost first."""
        return ()

    def arguments(self, tensor: int, folder: str) -> dict[str, str]:
        """Those of its call's arguments that are no tensors, by position or name, as Python writes them."""
        return {}

    def full_name(self, tensor: int) -> str | None:
        """As the model spells it, where that differs from the node."""
        return None

    def weight_name(self, tensor: int) -> str | None:
        """The name of the weight that an operator's input is, where the row itself tells."""
        return None

    def display_name(self, tensor: int) -> str:
        """Its operator, as the subject of a sentence."""
        return self._tensors[tensor].op_type

    def forward_of(self, tensor: int) -> str | None:
        """For a row of a backward call: the node of the forward call that it differentiates."""
        return None

    def computed_in(self, tensor: int) -> str | None:
        """For a gradient that is recorded ahead of the backward call that computed it: that call's node."""
        return None

    def is_container(self, tensor: int) -> bool:
        """Whether its call is a module's, whose results repeat those of the operators inside."""
        return False

    def is_operator(self, tensor: int) -> bool:
        """False for a value that was saved on its own, such as a weight or a file of the user's."""
        return True
