"""Numbers and tensors in words."""

import math

from dumpwatch.model import Layout


def share(value: float) -> str:
    """A relative difference: `4.8%`, or `3.1e-06` where a percentage would be mostly zeros."""
    return (
        f"{100 * value:.3g}%"
        if value >= 0.1
        else f"{100 * value:.2g}%"
        if value >= 1e-4
        else f"{value:.1e}"
        if value
        else "0"
    )


def against(ours: float, theirs: float) -> str:
    """Two numbers, with just enough digits to tell them apart."""
    digits = next((n for n in range(3, 10) if f"{ours:.{n}g}" != f"{theirs:.{n}g}"), 3) + 1
    return f"{number(ours, digits)} in BASE and {number(theirs, digits)} in OTHER"


def number(value: float, digits: int = 4) -> str:
    return "NaN" if math.isnan(value) else f"{value:.{digits}g}"


def layout(own: Layout) -> str:
    return f"{own.dtype} {shape(own)}"


def shape(own: Layout) -> str:
    return f"[{', '.join('?' if length < 0 else str(length) for length in own.shape)}]"


def relative(ours: float, theirs: float) -> float:
    return abs(ours - theirs) / (max(abs(ours), abs(theirs)) or 1)


def sentence(text: str) -> str:
    """A name keeps its case, so only our own articles get a capital."""
    return text[0].upper() + text[1:] if text.startswith(("the ", "a ")) else text
