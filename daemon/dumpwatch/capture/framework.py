"""What the shared part of the capture asks of a framework. Each has a module `measure` that answers."""

from __future__ import annotations

from array import array
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from .records import Stack

Tensor = Any
Module = Any
Optimizer = Any
"""It has `param_groups` and `state`, as one of PyTorch's has."""


class Transfer(Protocol):
    """Single numbers on their way from the device."""

    @property
    def has_arrived(self) -> bool: ...

    def read(self) -> dict[Any, array[float]]:
        """This waits for the device unless the numbers have arrived."""


class Target(Protocol):
    """What it takes to run a pass again."""

    @property
    def stack(self) -> Stack: ...


class Measure(Protocol):
    def is_tensor(self, value: object, /) -> bool: ...

    def dtype_name(self, tensor: Tensor, /) -> str: ...

    def shape_of(self, tensor: Tensor, /) -> tuple[int, ...]: ...

    def is_ordinary(self, tensor: Tensor, /) -> bool:
        """Whether it is dense, floating and of the framework's own type."""

    def first_floating(self, value: object, /) -> Tensor | None:
        """Of the tensors inside it."""

    def gradients_of(self, weights: Sequence[Tensor], /) -> list[Tensor | None]: ...

    # These only give the device work. Their results are single numbers, for a transfer.

    def norms(self, tensors: Sequence[Tensor], dtypes: set[Any] | None = None, /) -> Sequence[Tensor]: ...

    def extremes(self, tensor: Tensor, /) -> tuple[Tensor, Tensor] | None: ...

    def numbers_among(self, tensors: Sequence[Tensor], copied: bool, /) -> list[Tensor]:
        """Those that have one element. `copied` is for those that may change before they are fetched."""

    def samples_of(self, tensors: Sequence[Tensor], most: int, is_ordinary: bool, /) -> list[Tensor | None]:
        """Copies of evenly spread elements."""

    def changes(
        self, samples: Sequence[Tensor | None], tensors: Sequence[Tensor], most: int, is_ordinary: bool, /
    ) -> list[Tensor | None]:
        """By how much the elements have changed that `samples_of` took."""

    def transfer(self, parts: Mapping[Any, Sequence[Tensor]], /) -> Transfer: ...

    # These wait for the device.

    def fingerprint(self, samples: Sequence[Tensor], earlier: int, /) -> int: ...

    def statistics(self, tensor: Tensor, brief: bool = False, /) -> tuple[float, ...]: ...

    def bad_samples(self, tensor: Tensor, with_nan: bool, /) -> bytes | None: ...
