"""Runs operators with NumPy, and notes what a framework would: their order, their inputs and their source lines."""

import sys
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float32]


@dataclass
class Value:
    symbol: str
    """What the graph file calls it."""
    array: Array


@dataclass
class Parameter(Value):
    name: str
    is_weight: bool
    """False for a batch. As in MindSpore, it is also true for the optimizer's state."""


@dataclass
class Node:
    op_type: str
    full_name: str
    inputs: list[Value | bool]
    output: Value
    file: str
    line: int


def _apply_momentum(weight: Array, moment: Array, rate: Array, gradient: Array, momentum: Array) -> Array:
    moment[...] = moment * momentum + gradient
    weight -= rate * moment
    return weight


OPERATORS: dict[str, Callable[..., Any]] = {
    "MatMul": lambda a, b, turn_a, turn_b: (a.T if turn_a else a) @ (b.T if turn_b else b),
    "BiasAdd": np.add,
    "ReLU": lambda x: np.maximum(x, 0),
    "Sub": np.subtract,
    "Square": np.square,
    "ReduceMean": np.mean,
    "MSELossGrad": lambda error: error * (2 / error.size),
    "BiasAddGrad": lambda gradient: gradient.sum(axis=0),
    "ReluGrad": lambda gradient, output: gradient * (output > 0),
    "ApplyMomentum": _apply_momentum,
}


class Tape:
    """One training step."""

    def __init__(self, parameters: Sequence[Parameter]) -> None:
        self.parameters = parameters
        self.nodes: list[Node] = []
        self._counts: Counter[str] = Counter()

    def run(self, op_type: str, scope: str, *inputs: Value | bool) -> Value:
        """Inputs are noted after the operator ran, as MindSpore does, so an update shows the new weight."""
        with np.errstate(all="ignore"):
            result = OPERATORS[op_type](*(each.array if isinstance(each, Value) else each for each in inputs))
        output = Value(f"%{len(self.nodes)}", np.array(result, np.float32))
        stem = f"{scope}/{op_type}"
        caller = sys._getframe(1)
        file = caller.f_code.co_filename
        seen = [Value(each.symbol, each.array.copy()) if isinstance(each, Value) else each for each in inputs]
        self.nodes.append(Node(op_type, f"{stem}-op{self._counts[stem]}", seen, output, file, caller.f_lineno))
        self._counts[stem] += 1
        return output
