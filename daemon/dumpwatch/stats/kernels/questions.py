"""What conditions ask of a block beyond its statistics. Elements and limits are compared as float64."""

from typing import Any

import numpy as np

from dumpwatch.stats.kernels.encodings import ENCODINGS
from dumpwatch.stats.kernels.lanes import absolute, at_least, at_most, count, load, running_sum, total, widen
from dumpwatch.stats.kernels.machine import inner, kernel
from dumpwatch.stats.records import HUGE, LANES, Question

_NEAR_OVERFLOW = 2.0**960


def count_in_range(dtype: str) -> Any:
    kind, values = ENCODINGS[dtype][:2]

    @kernel(Question)
    def count_in_range(question: Any) -> int:
        data, low, high, found = question.data, question.low, question.high, 0
        for index in range(0, question.count, LANES):
            x = widen(values(load(data, index, kind)), np.float64)
            found += count(at_least(x, low) & at_most(x, high))
        padding = -question.count % LANES
        question.found += found - padding * (low <= 0 <= high)
        return 0

    return count_in_range


def compare(dtype: str, previous_dtype: str) -> Any:
    kind, values = ENCODINGS[dtype][:2]
    previous_kind, previous_values = ENCODINGS[previous_dtype][:2]

    @inner
    def sweep(question: Any, scale: float) -> tuple[int, float, float]:
        data, previous, rtol, atol = question.data, question.previous, question.rtol, question.atol
        close, differences, magnitudes = 0, running_sum(0, np.float64), running_sum(0, np.float64)
        for index in range(0, question.count, LANES):
            x = widen(values(load(data, index, kind)), np.float64) * scale
            p = widen(previous_values(load(previous, index, previous_kind)), np.float64) * scale
            difference, magnitude = absolute(x - p), absolute(p)
            close += count(at_most(difference, magnitude * rtol + atol))
            differences += difference
            magnitudes += magnitude
        padding = -question.count % LANES
        return close - padding * (0 * rtol + atol >= 0), total(differences), total(magnitudes)

    @kernel(Question)
    def compare(question: Any) -> int:
        close, differences, magnitudes = sweep(question, 1.0)
        question.found += close
        if differences + magnitudes < _NEAR_OVERFLOW:
            question.differences += differences
            question.magnitudes += magnitudes
        else:
            _, differences, magnitudes = sweep(question, 1 / HUGE)
            question.huge_differences += differences
            question.huge_magnitudes += magnitudes
        return 0

    return compare
