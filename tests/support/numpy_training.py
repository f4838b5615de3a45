"""A real, tiny training loop in NumPy that writes msprobe's module records, with places to put faults in."""

import json
from pathlib import Path

import numpy as np


def described(values, dtype="float32", requires_grad=True):
    values = np.asarray(values, np.float32)
    numbers = {"Max": values.max(), "Min": values.min(), "Mean": values.mean(), "Norm": np.linalg.norm(values)}
    if dtype == "bfloat16":
        numbers = {name: bfloat16(number) for name, number in numbers.items()}
    about = {"type": "torch.Tensor", "dtype": f"torch.{dtype}", "shape": values.shape, "requires_grad": requires_grad}
    return about | {name: float(number) for name, number in numbers.items()}


def bfloat16(values):
    bits = np.asarray(values, np.float32).view(np.uint32)
    return ((bits + np.uint32(0x8000)) & np.uint32(0xFFFF0000)).view(np.float32)


class Training:
    """Linear, ReLU, a gain per unit, Linear and a squared error, trained by SGD. Ranks average their gradients."""

    def __init__(self, root, ranks=1, gain_type="float32"):
        self.root, self.gain_type = Path(root), gain_type
        self.rng = np.random.RandomState(5)
        start = {"hidden": self.rng.normal(0, 0.5, (4, 8)), "norm": np.ones(8), "head": self.rng.normal(0, 0.4, (8, 1))}
        self.weights = [{name: values.astype(np.float32) for name, values in start.items()} for _ in range(ranks)]
        self.iteration = 0
        self.frozen, self.unreduced = set(), set()

    def train(self, steps, rate=0.02, batch_scale=1.0):
        for _ in range(steps):
            gradients = [self._pass(rank, batch_scale) for rank in range(len(self.weights))]
            for weights, own in zip(self.weights, gradients, strict=True):
                for name in weights.keys() - self.frozen:
                    mean = np.mean([each[name] for each in gradients], axis=0)
                    weights[name] -= rate * (own[name] if name in self.unreduced else mean)
                if self.gain_type == "bfloat16":
                    weights["norm"] = bfloat16(weights["norm"])
            self.iteration += 1
        return self

    def _pass(self, rank, batch_scale):
        weights = self.weights[rank]
        x = self.rng.normal(0, 1, (16, 4))
        y = 1 + x[:, :1]
        x = x * batch_scale
        hidden = x @ weights["hidden"]
        active = np.maximum(hidden, 0)
        gained = active * weights["norm"]
        output = gained @ weights["head"]
        d_output = 2 * (output - y) / len(y)
        d_gained = d_output @ weights["head"].T
        d_active = d_gained * weights["norm"]
        d_hidden = d_active * (hidden > 0)
        gradients = {"hidden": x.T @ d_hidden, "norm": (d_gained * active).sum(0), "head": gained.T @ d_output}
        layers = [
            ("hidden.Linear", x, hidden, d_hidden),
            ("act.ReLU", hidden, active, d_active),
            ("norm.Gain", active, gained, d_gained),
            ("head.Linear", gained, output, d_output),
            ("loss.MSELoss", output, np.mean((output - y) ** 2), 1.0),
        ]
        forward, backward = {}, {}
        for module, given, result, d_result in layers:
            name = module.partition(".")[0]
            record = {"input_args": [described(given, requires_grad=given is not x)], "input_kwargs": {}}
            forward[f"Module.{module}.forward.0"] = record = record | {"output": [described(result)]}
            backward[f"Module.{module}.backward.0"] = {"input": [described(d_result)], "output": []}
            if name in weights:
                dtype, trained = self.gain_type if name == "norm" else "float32", name not in self.frozen
                record["parameters"] = {"weight": described(weights[name], dtype, trained)}
                if trained:
                    backward[f"Module.{module}.parameters_grad.0"] = {"weight": [described(gradients[name], dtype)]}
        folder = self.root / f"step{self.iteration}" / f"rank{rank}"
        folder.mkdir(parents=True)
        head = {"task": "statistics", "level": "L0", "framework": "pytorch", "dump_data_dir": None}
        (folder / "dump.json").write_text(json.dumps(head | {"data": forward | dict(reversed(backward.items()))}))
        return gradients
