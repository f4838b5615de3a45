"""All statistics of one block of elements, in one pass. Only unusual blocks get another.

The pass has no masks. What must not count is turned into zeros beforehand, which add nothing to any sum: the padding
after the last element, and NaN and infinity. The true zeros are what is left when all else has been counted.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from dumpwatch.stats.kernels.encodings import ENCODINGS, Encoding
from dumpwatch.stats.kernels.lanes import (
    absolute,
    add_squares,
    below,
    count,
    equal,
    full,
    greatest,
    least,
    load,
    loader,
    maximum,
    minimum,
    running_extreme,
    running_squares,
    running_sum,
    store,
    total,
    view,
    where,
    widen,
)
from dumpwatch.stats.kernels.machine import array, disguise, inner, keep_apart, kernel
from dumpwatch.stats.kernels.summaries import finite_count
from dumpwatch.stats.records import BLOCK, LANES, WIDE_LANES, Summary

_LARGEST_PLAIN, _RESCALE = 2.0**400, 2.0**600
"""Between this magnitude and its inverse, float64 squares and squared differences neither overflow nor vanish."""
_STRETCH = 16 * WIDE_LANES
"""So many 16-bit floats are summed roughly, in float32. Each lane rounds 16 times, which loses less than 1e-6."""
_FEW = 4096
"""Elements that are worth no shortcut, and worth a careful sum."""
_LARGEST_ROUGH, _MAX_ROUGH_CANCELLATION = 2.0**50, 2
"""The same as `_LARGEST_PLAIN` and `max_cancellation`, for rough sums."""


def summarize(dtype: str) -> Any:
    """The kernel that fills a Summary from its `data` and `count`. A `nan` other than 0 says to expect some."""
    encoding = ENCODINGS[dtype]
    sweep, scrub, sweep_deviations = _sweep(encoding), _scrub(encoding), _deviations(encoding)
    may_be_rough = encoding.is_float and encoding.width == 16
    first_sweep = _sweep(encoding, rough=True) if may_be_rough else sweep
    careful_total = _careful_total(encoding)
    is_float, may_scale = encoding.is_float, dtype == "float64"
    # How far the squares may exceed the spread before their difference has lost too many digits. Sums of short
    # elements that lie close together are exact.
    max_cancellation = 2**18 if encoding.width <= 16 else 2**8
    # Shorter elements leave float64 so many spare digits that a large block is not worth summing again.
    max_careful = BLOCK if encoding.width == 64 else _FEW if is_float else 0

    @kernel(Summary)
    def summarize(block: Any) -> int:
        suspect = block.nan > 0
        block.nan = block.pos_inf = block.neg_inf = 0
        block.scale = 1.0
        if not suspect:
            first_sweep(block)
        if is_float and (suspect or not block.magnitudes < np.inf):
            scrub(block)
            first_sweep(block)
        is_rough = may_be_rough
        if may_be_rough and (block.count <= _FEW or not _fits_float32(block)):
            is_rough = False
            sweep(block)
        if may_scale:
            largest = max(-block.low, block.high)
            block.scale = (
                1 / _RESCALE if largest > _LARGEST_PLAIN else _RESCALE if largest < 1 / _LARGEST_PLAIN else 1.0
            )
            if block.scale != 1 and largest > 0:
                sweep(block)

        if max_careful and block.count <= max_careful and abs(block.total) * 2**20 < block.magnitudes:
            block.total = careful_total(block)

        finite = finite_count(block)
        if block.low == block.high:
            block.center, block.offset, block.spread = block.low, 0.0, 0.0
            return 0
        block.center, block.offset = 0.0, block.total / finite
        block.spread = block.squares - block.total * block.offset
        if block.spread * (_MAX_ROUGH_CANCELLATION if is_rough else max_cancellation) < block.squares:
            block.center = min(max(block.offset / block.scale, block.low), block.high)
            deviations, squares = sweep_deviations(block)
            block.offset = deviations / finite
            block.spread = squares - deviations * block.offset
        return 0

    return summarize


@inner
def _fits_float32(block: Any) -> bool:
    largest: float = max(-block.low, block.high)
    return largest == 0 or 1 / _LARGEST_ROUGH < largest < _LARGEST_ROUGH


def _sweep(encoding: Encoding, rough: bool = False) -> Callable[[Any], None]:
    """Fills in the signs, the extremes and the sums. NaN or infinity shows in the sum of magnitudes."""
    kind, unsigned, values, is_float = encoding.bits, encoding.unsigned, encoding.values, encoding.is_float
    magnitude_bits, lanes, take = np.iinfo(kind).max, encoding.lanes, loader(encoding.lanes)
    is_short_float, may_scale = is_float and encoding.width <= 16, is_float and encoding.width == 64
    exact_squares = encoding.width <= (32 if is_float else 16)
    wide, stretch = (np.float32, _STRETCH) if rough else (encoding.sums, BLOCK)

    @inner
    def sweep(block: Any) -> None:
        keep_apart()
        # Floats of one sign order as their bits do, and negative ones are the greatest as unsigned integers.
        low, high, unsigned_high = running_extreme(0, kind), running_extreme(0, kind), running_extreme(0, unsigned)
        all_sums, all_magnitudes, all_squares = (
            running_sum(0, np.float64),
            running_sum(0, np.float64),
            running_sum(0, np.float64),
        )
        negative = zeros = 0
        data, length, scale = block.data, block.count + -block.count % lanes, block.scale
        again = disguise(data)  # widening straight from memory is quicker than from the register just loaded
        start = 0
        while True:
            sums, magnitudes, squares = running_sum(0, wide), running_sum(0, wide), running_squares(0, wide)
            for index in range(start, min(start + stretch, length), lanes):
                bits = take(data, index, kind)
                high, unsigned_high = maximum(high, bits), maximum(unsigned_high, view(bits, unsigned))
                if not is_float:
                    low = minimum(low, bits)
                zero = equal(bits & magnitude_bits, 0) if is_short_float else equal(values(bits), 0)
                zero = disguise(zero)  # or LLVM would fetch it from the vector unit once for each use
                zeros += count(zero)
                negative += count(below(bits, 0) & ~zero)
                x = widen(values(take(again, index, kind)), wide)
                if may_scale:
                    x = x * scale
                sums += x
                squares = add_squares(squares, x) if exact_squares else squares + x * x
                magnitudes += absolute(x)
            all_sums += widen(sums, np.float64)
            all_magnitudes += widen(magnitudes, np.float64)
            all_squares += widen(squares, np.float64)
            start += stretch
            if not rough or start >= length:
                break
        block.negative, block.positive = negative, length - zeros - negative
        block.total, block.magnitudes, block.squares = total(all_sums), total(all_magnitudes), total(all_squares)

        smallest = kind(greatest(unsigned_high)) if is_float and negative else least(low)
        largest = greatest(high)
        finite = finite_count(block)
        if finite > 0 and (block.negative == finite or block.positive == finite):
            # All have one sign, so the extreme on the side of zero is still to be found. Subtracting 1 skips zeros.
            nearest = running_extreme(-1, unsigned)
            for index in range(0, length, lanes):
                nearest = minimum(nearest, view(take(data, index, kind), unsigned) - 1)
            if not negative:
                smallest = kind(least(nearest) + unsigned(1))
            else:
                largest = kind(least(nearest) + unsigned(1) if is_float else greatest(unsigned_high))
        block.low, block.high = least(values(full(smallest, kind))), least(values(full(largest, kind)))

    return sweep


def _scrub(encoding: Encoding) -> Callable[[Any], None]:
    """Counts NaN and infinities, and overwrites them with zeros."""
    kind, non_finite, has_infinity = encoding.bits, encoding.non_finite, encoding.has_infinity
    magnitude_bits, lanes, take = np.iinfo(kind).max, encoding.lanes, loader(encoding.lanes)

    @inner
    def scrub(block: Any) -> None:
        data, others, infinities, neg_inf = block.data, 0, 0, 0
        again = disguise(data)  # or LLVM would store only the lanes that change, which is very slow on AMD
        for index in range(0, block.count, lanes):
            bits = take(data, index, kind)
            magnitude = bits & magnitude_bits
            others += count(below(magnitude, non_finite))
            infinite = equal(magnitude, non_finite)
            if has_infinity and infinite:
                infinities += count(infinite)
                neg_inf += count(infinite & below(bits, 0))
            store(again, index, where(magnitude < non_finite, bits, 0))
        block.nan = block.count + -block.count % lanes - others - infinities
        block.pos_inf, block.neg_inf = infinities - neg_inf, neg_inf

    return scrub


def _deviations(encoding: Encoding) -> Callable[[Any], tuple[float, float]]:
    """Sums the elements' differences from the block's center, and their squares."""
    kind, values = encoding.bits, encoding.values

    @inner
    def deviations(block: Any) -> tuple[float, float]:
        keep_apart()
        sums, squares = running_sum(0, np.float64), running_sum(0, np.float64)
        data, scale, center = block.data, block.scale, block.center * block.scale
        for index in range(0, block.count, LANES):
            x = widen(values(load(data, index, kind)), np.float64)
            x = where(x == 0, full(0, np.float64), x * scale - center)
            sums += x
            squares += x * x
        zeros = finite_count(block) - block.negative - block.positive
        return total(sums) - zeros * center, total(squares) + zeros * center * center

    return deviations


def _careful_total(encoding: Encoding) -> Callable[[Any], float]:
    """Knuth's compensated sum, for elements that nearly cancel."""
    kind, values = encoding.bits, encoding.values

    @inner
    def careful_total(block: Any) -> float:
        keep_apart()
        elements, rounded, lost = array(block.data, kind), 0.0, 0.0
        for index in range(block.count):
            x = np.float64(least(values(full(elements[index], kind)))) * block.scale
            before, rounded = rounded, rounded + x
            taken = rounded - before
            lost += (before - (rounded - taken)) + (x - taken)
        return rounded + lost

    return careful_total
