"""Steps whose forward pass, backward pass and update are compiled apart, each with a folder of its own.

The producer's count goes up as soon as the first forward graph has run, so the rest of the step is numbered one ahead.
Evaluation and skipped updates throw the numbers of the forward graphs about, while those of the backward graphs stay
true.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from dumpwatch.engine.discovery.segments import Segment
from dumpwatch.graph.model_graph import Pass
from dumpwatch.store.schema import StepHeader


class Numbered(NamedTuple):
    iteration: int
    begins: bool = False
    """Whether it is certain to begin a step."""
    differentiates: bool = False


def number(
    segment: Segment, part: Pass, before: Sequence[StepHeader], goes_on: Callable[[StepHeader], bool]
) -> Numbered:
    """The iteration of a segment that follows these steps. `goes_on` tells whether it repeats nothing of a step."""
    own, graph = segment.place.iteration or 0, segment.place.graph
    if part != "forward":
        return Numbered(max(own - 1, 0), differentiates=part == "backward")
    if not before:
        return Numbered(own)
    last = before[-1]
    if last.graph == graph and goes_on(last):
        return Numbered(last.iteration)  # more files of a folder whose step may have been given another number
    trained = next((head for head in reversed(before) if head.differentiated and head.stint == last.stint), None)
    if trained and trained.graph == graph and own > last.opening[1]:
        return Numbered(trained.iteration + 1, begins=True)
    is_second_part = not last.differentiated and last.graph == last.opening[0] != graph and goes_on(last)
    return Numbered(last.iteration if is_second_part else own)
