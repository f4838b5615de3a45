"""The daemon: tasks, signals and the listener around the synchronous engine."""

from dumpwatch.service.daemon import Options, serve

__all__ = ["Options", "serve"]
