"""A capture's steps that are made by hand and go through the real writer, so that no framework is needed."""

import math
from array import array

import pytest

from dumpwatch.capture import facts, format, launch, writer
from dumpwatch.capture.records import Key, Place, Series, Step

GRADIENTS = tuple(Series(Key("Gradient", f"w{at}.grad"), "float32", (4,), role="weight_gradient") for at in range(3))
WEIGHTS = tuple(
    Series(Key("Parameter", f"w{at}"), "float32", (4,), role="weight", gradient=gradient.key)
    for at, gradient in enumerate(GRADIENTS)
)


class Rank:
    def __init__(self, root, rank=0, ranks=1):
        self.writer = writer.Writer(str(root), rank, launch.job_mark(ranks), pytest.fail)

    def step(self, iteration, loss=1.0, norms=(1.0, 2.0, 3.0)):
        step = Step()
        step.add(Place.LOSS, (facts.loss(0),), format.VALUE, array("d", [loss]))
        step.add(Place.GRADIENTS, GRADIENTS, format.NORM, array("f", norms))
        step.add(Place.WEIGHTS, WEIGHTS, format.NORM, array("f", [1 + iteration / 1000] * 3))
        step.facts[facts.of_optimizer("applied", 0)] = 1
        step.end(iteration)
        self.writer.write(step)
        assert self.writer.flush(30)

    def train(self, iterations, bad=()):
        for iteration in iterations:
            self.step(iteration, math.nan if iteration in bad else 1.0)
        return self
