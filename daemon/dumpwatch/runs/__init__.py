"""Runs as everything above the engine sees them: read-only, whether live, stored by a daemon, or just checked."""

from dumpwatch.runs.reader import WHEN, RunReader, StepHeader, extremes, extremes_of, step_of
from dumpwatch.runs.view import Overview, RunView

__all__ = ["WHEN", "Overview", "RunReader", "RunView", "StepHeader", "extremes", "extremes_of", "step_of"]
