"""One pass over a finished dump, on this machine or on a Dask cluster."""

from dumpwatch.batch.check import Report, check

__all__ = ["Report", "check"]
