"""What it takes to run a pass again: MindSpore is given the function and its arguments, so that is the whole tape."""

from __future__ import annotations

import collections
from typing import Any, NamedTuple

from ..framework import Tensor
from . import measure
from .gate import STACKS
from .measure import TENSORS

MAX_FINGERPRINTS = 3

RANDOM = frozenset(
    [
        "Bernoulli",
        "Dropout",
        "Dropout2D",
        "Dropout3D",
        "DropoutGenMask",
        "FractionalAvgPool",
        "FractionalMaxPool",
        "Gamma",
        "Generator",
        "LogNormalReverse",
        "LogUniformCandidateSampler",
        "Multinomial",
        "MultinomialWithReplacement",
        "NonDeterministicInts",
        "ParameterizedTruncatedNormal",
        "Poisson",
        "RandomCategorical",
        "RandomChoiceWithMask",
        "RandomGamma",
        "RandomPoisson",
        "RandomShuffle",
        "Randperm",
        "RandpermV2",
        "SampleDistortedBoundingBoxV2",
        "StandardLaplace",
        "StandardNormal",
        "TruncatedNormal",
        "Uniform",
        "UniformCandidateSampler",
        "UniformInt",
        "UniformReal",
    ]
)
"""Each of these kernels has a generator of its own, which can be neither read nor set back."""


class Derivative(NamedTuple):
    """The arguments of a backward pass."""

    operation: Any
    weights: Any
    position: Any
    has_aux: bool
    sense: tuple[Any, ...]
    """The gradient that it starts from, if one was given."""


class Call:
    """A forward pass that is differentiated, or a compiled function that makes the gradients or the whole update."""

    def __init__(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.function, self.args, self.kwargs, self.stack = function, args, kwargs, STACKS.here()
        given = [each for each in TENSORS.find((args, kwargs)) if measure.is_readable(each) and each.param_info is None]
        self.given = [(each, each._version) for each in given]
        samples = measure.samples_of([e for e in given if e.ndim][:MAX_FINGERPRINTS], measure.FINGERPRINT_ELEMENTS)
        self.samples = [each for each in samples if each is not None]
        self.result: Any = None
        self.derivative: Derivative | None = None
        """None for a compiled function."""
        self.scale: Tensor | None = None
        """By which the function has multiplied its loss."""
        self.has_compiled = False
        self.draws: dict[str, list[Any]] = collections.defaultdict(list)
        """What its random operators gave, by their names. Of a dropout, only the mask."""
        self.kept: list[tuple[Tensor, Any]] = []
        """The parameters that a compiled step has changed, with copies from before it."""
        self.excuse: str | None = None
        """Why it cannot be run again."""
        self.replayed: dict[int, Tensor] = {}
        """By the id of a weight: the gradient that a replay gave."""
        self.has_guessed = False
        """Whether a replay had to do without the random numbers of the first run."""

    def note_draw(self, name: str, result: Any) -> None:
        self.draws[name].append(result[1] if name.startswith("Dropout") and isinstance(result, tuple) else result)

    def batch(self) -> list[Tensor]:
        """What it was given, as far as that is floating and still the same."""
        return [e for e, version in self.given if e._version == version and measure.is_ordinary(e) and e.ndim]
