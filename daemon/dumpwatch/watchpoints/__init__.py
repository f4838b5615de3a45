"""Watchpoints: conditions on the table of statistics, and the tensors that they cover."""

from dumpwatch.watchpoints.checker import Checker, Previous, Verdict
from dumpwatch.watchpoints.definitions import NON_FINITE, Watchpoint, parse

__all__ = ["NON_FINITE", "Checker", "Previous", "Verdict", "Watchpoint", "parse"]
