"""A perceptron that learns a regression with momentum, until a slip in its learning-rate schedule ruins it."""

from itertools import pairwise

import numpy as np

from dumpwatch.demo.tape import Array, Parameter, Tape, Value

FEATURES = 8
WIDTHS = (FEATURES, 32, 32, 1)
LAYERS = ("fc1", "fc2", "head")
BASE_RATE = 0.02
MILESTONE = 24
DECAY = 0.01


def learning_rate(iteration: int) -> float:
    """The slip: at its milestone the schedule divides by the decay, where it should multiply."""
    return BASE_RATE if iteration < MILESTONE else BASE_RATE / DECAY


class Network:
    def __init__(self) -> None:
        random = np.random.default_rng(5)
        self._parameters: dict[str, Parameter] = {}
        for layer, (before, after) in zip(LAYERS, pairwise(WIDTHS), strict=True):
            for kind, values in (
                ("weight", random.normal(0, before**-0.5, (after, before))),
                ("bias", np.zeros(after)),
            ):
                self._add(f"{layer}.{kind}", values)
                self._add(f"moments.{layer}.{kind}", np.zeros_like(values))
        self._rate = self._add("learning_rate", BASE_RATE)
        self._momentum = self._add("momentum", 0.8)
        self._features = self._add("inputs0", 0, is_weight=False)
        self._targets = self._add("inputs1", 0, is_weight=False)

    def _add(self, name: str, values: object, is_weight: bool = True) -> Parameter:
        symbol = f"%para{len(self._parameters) + 1}_{name}"
        self._parameters[name] = Parameter(symbol, np.array(values, np.float32), name, is_weight)
        return self._parameters[name]

    def step(self, iteration: int, features: Array, targets: Array) -> tuple[Tape, Value]:
        """Train on one batch. Returns all that was computed, and the loss."""
        self._features.array, self._targets.array = features, targets
        self._rate.array[...] = learning_rate(iteration)
        tape, named = Tape(list(self._parameters.values())), self._parameters

        x: Value = self._features
        fed = {}
        for layer in LAYERS:
            fed[layer], scope = x, f"Default/{layer}-Dense"
            x = tape.run("MatMul", scope, x, named[f"{layer}.weight"], False, True)
            x = tape.run("BiasAdd", scope, x, named[f"{layer}.bias"])
            if layer != LAYERS[-1]:
                x = tape.run("ReLU", scope, x)
        error = tape.run("Sub", "Default/loss-MSELoss", x, self._targets)
        squares = tape.run("Square", "Default/loss-MSELoss", error)
        loss = tape.run("ReduceMean", "Default/loss-MSELoss", squares)

        back = tape.run("MSELossGrad", "Gradients/Default/loss-MSELoss", error)
        gradients = {}
        for layer in reversed(LAYERS):
            scope = f"Gradients/Default/{layer}-Dense"
            gradients[f"{layer}.bias"] = tape.run("BiasAddGrad", scope, back)
            gradients[f"{layer}.weight"] = tape.run("MatMul", scope, back, fed[layer], True, False)
            if layer != LAYERS[0]:
                back = tape.run("MatMul", scope, back, named[f"{layer}.weight"], False, False)
                back = tape.run("ReluGrad", scope, back, fed[layer])

        for name, gradient in gradients.items():
            state = (named[name], named[f"moments.{name}"])
            tape.run("ApplyMomentum", "Default/optimizer-Momentum", *state, self._rate, gradient, self._momentum)
        return tape, loss
