"""Turns steps into incidents: one for each real fault, with its true origin."""

from dumpwatch.incidents.detectors import Settings
from dumpwatch.incidents.ignore import Ignore
from dumpwatch.incidents.judge import Judge

__all__ = ["Ignore", "Judge", "Settings"]
