"""Discover, measure, judge, record: the synchronous engine behind `run` and `check`."""

from dumpwatch.engine.run import Engine

__all__ = ["Engine"]
