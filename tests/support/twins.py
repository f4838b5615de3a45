"""A small network in NumPy that writes msprobe's records of operators and modules, with things to change in it."""

import collections
import json
from dataclasses import dataclass, field

import numpy as np

from dumpwatch.compare import compare
from tests.support.numpy_training import bfloat16, described

WIDTH = 24


@dataclass
class Network:
    """Blocks of a norm, a linear layer and tanh, under a squared error and SGD. Only the head is trained."""

    blocks: int = 3
    steps: int = 3
    seed: int = 0
    first_step: int = 0
    """The steps before it are trained unrecorded."""
    prefix: str = ""
    short: bool = False
    reversed_sums: bool = False
    elements: bool = False
    rate: float = 0.05
    epsilons: dict = field(default_factory=dict)
    weights: dict = field(default_factory=dict)
    """By module: a function of its initial weight."""
    results: dict = field(default_factory=dict)
    """By module: a function of its result."""
    batch: object = lambda x, y, step: (x, y)
    logged: tuple = ()
    """The blocks after which a figure is computed for a log."""

    def write(self, root):
        self._random = np.random.default_rng(self.seed)
        shapes = {f"blocks.{at}.fc": (WIDTH, WIDTH) for at in range(self.blocks)} | {"head": (WIDTH, 4)}
        self._weights = {
            name: self.weights.get(name, np.array)(self._random.normal(0, WIDTH**-0.5, shape).astype("f4"))
            for name, shape in shapes.items()
        }
        for step in range(self.steps):
            self._folder = root / f"step{step - self.first_step}" / "rank0"
            self._records, self._parents, self._counts, self._files = {}, {}, collections.Counter(), {}
            self._step(*self.batch(*(self._random.normal(size=(16, n)).astype("f4") for n in (WIDTH, 4)), step))
            if step >= self.first_step:
                self._save()
        return root

    def _step(self, x, y):
        for at in range(self.blocks):
            norm, self._module = f"blocks.{at}.norm", f"Module.{self.prefix}blocks.{at}.norm.Norm.forward.0"
            epsilon = self.epsilons.get(at, 1e-5)
            squares = self._call("mean", [x * x], (x * x).mean(1, keepdims=True))
            shifted = self._call("add", [squares, epsilon], squares + np.float32(epsilon))
            normed = self._returned(norm, x, self._call("div", [x, np.sqrt(shifted)], x / np.sqrt(shifted)))
            hidden = self._linear(f"blocks.{at}.fc", normed)
            x = self._call("add", [x, active := self._call("tanh", [hidden], np.tanh(hidden))], x + active)
            if at in self.logged:
                self._call("mean", [x], x.mean(1, keepdims=True))
        output = self._linear("head", x)
        self._call("mse_loss", [output, y], np.mean((output - y) ** 2))
        slope = 2 * (output - y) / y.size
        gradient, name = x.T @ slope, f"Module.{self.prefix}head.Linear"
        self._records["Functional.mse_loss.0.backward"] = {"input": [described(1.0)], "output": [self._tensor(slope)]}
        self._records[f"{name}.parameters_grad.0"] = {"weight": [self._tensor(gradient)]}
        self._weights["head"] = self._weights["head"] - np.float32(self.rate) * gradient

    def _linear(self, name, x):
        weight, self._module = self._weights[name], f"Module.{self.prefix}{name}.Linear.forward.0"
        result = x[:, ::-1].copy() @ weight[::-1].copy() if self.reversed_sums else x @ weight
        result = bfloat16(bfloat16(x) @ bfloat16(weight)) if self.short else result
        dtype = "bfloat16" if self.short else "float32"
        result = self._call("linear", [x, weight], self.results.get(name, np.array)(result), dtype)
        return self._returned(name, x, result, dtype, weight=self._tensor(weight))

    def _call(self, operator, inputs, result, dtype="float32"):
        name = f"Functional.{operator}.{self._counts[operator]}.forward"
        self._counts[operator] += 1
        given = [{"type": "float", "value": each} if type(each) is float else self._tensor(each) for each in inputs]
        for each in given:
            each["requires_grad"] = operator == "linear" and each is given[1]
        self._records[name] = {"input_args": given, "input_kwargs": {}, "output": [self._tensor(result, dtype)]}
        self._parents[name] = self._module
        return result

    def _returned(self, name, x, result, dtype="float32", **parameters):
        record = {"input_args": [self._tensor(x)], "output": [self._tensor(result, dtype)], "parameters": parameters}
        self._records[self._module], self._module = record, None
        return result

    def _tensor(self, values, dtype="float32"):
        name = f"{len(self._files)}.npy"
        self._files[name] = np.asarray(values, "f4")
        return described(values, dtype) | ({"data_name": name} if self.elements else {})

    def _save(self):
        self._folder.mkdir(parents=True)
        head = {"task": "tensor" if self.elements else "statistics", "level": "mix", "framework": "pytorch"}
        (self._folder / "dump.json").write_text(json.dumps(head | {"data": self._records}))
        (self._folder / "construct.json").write_text(json.dumps(self._parents))
        if self.elements:
            (self._folder / "dump_tensor_data").mkdir()
            named = json.dumps(self._records)
            for name, values in self._files.items():
                if f'"{name}"' in named:
                    np.save(self._folder / "dump_tensor_data" / name, values)


def compared(folder, both=None, **changes):
    """The comparison of a network with one that has these changes."""
    base, other = Network(**both or {}), Network(**(both or {}) | changes)
    return compare(str(base.write(folder / "base")), str(other.write(folder / "other"))).comparison


def gist(comparison):
    first = comparison.first
    return (first.cause, first.iteration, first.module) if first else comparison.verdict
