"""Finds the first place where two runs really differ. docs/compare.md explains the rules."""

from dumpwatch.compare.comparison import compare
from dumpwatch.compare.result import Comparison, Difference

__all__ = ["Comparison", "Difference", "compare"]
