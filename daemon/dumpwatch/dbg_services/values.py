"""The six value classes of MindSpore's offline debugger. Like the original's, they coerce nothing."""

import functools
from typing import Any, get_origin

import numpy as np
from msgspec import Struct, structs
from numpy.typing import NDArray

UINT32_MAX = 2**32 - 1
INITIAL = UINT32_MAX
"""How iteration -1, the values before the first step, reads back."""

DTYPES = (
    *("none", "bool", "int8", "int16", "int32", "int64"),
    *("uint8", "uint16", "uint32", "uint64", "float16", "float32", "float64"),
)
"""Indexed by the type code."""


def check_type(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind) or (kind is int and isinstance(value, bool)):
        raise TypeError(f"{name} must be of type {kind.__name__}, not {type(value).__name__}")


def check_number(name: str, value: int, least: int = 0, most: int = UINT32_MAX) -> int:
    check_type(name, value, int)
    if not least <= value <= most:
        raise ValueError(f"{name} must be from {least} to {most}, not {value}")
    return value


def check_iteration(iteration: int) -> int:
    return INITIAL if check_number("iteration", iteration, -1, 2**64 - 1) == -1 else iteration


def check_items(name: str, items: Any, kind: type) -> list[Any]:
    """A copy of any iterable of `kind`."""
    try:
        found = list(items)
    except TypeError:
        raise TypeError(f"{name} must be a list of {kind.__name__}, not {type(items).__name__}") from None
    for item in found:
        if type(item) is not kind:
            check_type(f"each item of {name}", item, kind)
    return found


@functools.cache
def _field_types(kind: type[Struct]) -> tuple[type, ...]:
    return tuple(get_origin(field.type) or field.type for field in structs.fields(kind))


class _Value(Struct, frozen=True, gc=False):
    def __post_init__(self) -> None:
        """Check every field but the lists. A check returns many values, so the usual case is one comparison."""
        values, kinds = structs.astuple(self), _field_types(type(self))
        if tuple(map(type, values)) != kinds:
            for name, value, kind in zip(self.__struct_fields__, values, kinds, strict=True):
                if kind is not list:
                    check_type(name, value, kind)

    def __hash__(self) -> int:
        return hash(tuple(value for value in structs.astuple(self) if not isinstance(value, list)))


class Parameter(_Value, frozen=True):
    """A limit or setting of a watchpoint. In a hit, `actual_value` is the statistic and `hit` the comparison."""

    name: str
    disabled: bool
    value: float
    hit: bool = False
    actual_value: float = 0.0


class TensorInfo(_Value, frozen=True):
    """Names one tensor to read."""

    node_name: str
    slot: int
    iteration: int
    rank_id: int
    root_graph_id: int
    is_output: bool = True

    def __post_init__(self) -> None:
        _Value.__post_init__(self)
        for name in ("slot", "rank_id", "root_graph_id"):
            check_number(name, getattr(self, name))
        structs.force_setattr(self, "iteration", check_iteration(self.iteration))


class WatchpointHit(_Value, frozen=True):
    """One watchpoint and one tensor: a finding, or, with an `error_code`, the reason that it was not evaluated."""

    name: str
    slot: int
    condition: int
    watchpoint_id: int
    parameters: list[Parameter]
    error_code: int
    rank_id: int
    root_graph_id: int

    def __post_init__(self) -> None:
        _Value.__post_init__(self)
        if not 0 <= self.slot | self.watchpoint_id | self.rank_id | self.root_graph_id <= UINT32_MAX:
            for name in ("slot", "watchpoint_id", "rank_id", "root_graph_id"):
                check_number(name, getattr(self, name))
        structs.force_setattr(self, "parameters", check_items("parameters", self.parameters, Parameter))


def _check_tensor(value: "TensorData | TensorBaseData | TensorStatData") -> None:
    _Value.__post_init__(value)
    check_number("data_size", value.data_size, most=2**64 - 1)
    structs.force_setattr(value, "shape", check_items("shape", value.shape, int))


class TensorData(_Value, frozen=True):
    """A tensor's elements, little-endian and row-major. A missing or unreadable tensor has `dtype` 0."""

    data_ptr: bytes
    data_size: int
    dtype: int
    shape: list[int]

    def __post_init__(self) -> None:
        _check_tensor(self)
        if len(self.data_ptr) != self.data_size:
            raise ValueError(f"data_ptr holds {len(self.data_ptr)} bytes, but data_size is {self.data_size}")

    def __repr__(self) -> str:
        return f"TensorData(data_size={self.data_size}, dtype={self.dtype}, shape={self.shape})"

    def to_numpy(self) -> NDArray[Any]:
        """A read-only array over `data_ptr`, with no copy. Raises ValueError for a missing or unreadable tensor."""
        if not 0 < self.dtype < len(DTYPES):
            raise ValueError("the tensor is missing or unreadable, so it has no elements")
        return np.frombuffer(self.data_ptr, np.dtype(DTYPES[self.dtype]).newbyteorder("<")).reshape(self.shape)


class TensorBaseData(_Value, frozen=True):
    """What a tensor's header says."""

    data_size: int
    dtype: int
    shape: list[int]

    def __post_init__(self) -> None:
        _check_tensor(self)


class TensorStatData(_Value, frozen=True):
    """A tensor's statistics. The maximum, minimum and average are of its finite elements."""

    data_size: int
    dtype: int
    shape: list[int]
    is_bool: bool
    max_value: float
    min_value: float
    avg_value: float
    count: int
    neg_zero_count: int
    """Finite elements below zero, despite the name."""
    pos_zero_count: int
    """Finite elements above zero."""
    nan_count: int
    neg_inf_count: int
    pos_inf_count: int
    zero_count: int

    def __post_init__(self) -> None:
        _check_tensor(self)
