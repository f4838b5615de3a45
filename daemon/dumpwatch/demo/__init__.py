"""A small, real training job for `dumpwatch demo`."""

from dumpwatch.demo.job import Job

__all__ = ["Job"]
