"""Data pipelines: their rates, their slow stage, and ranks that stall or straggle."""

from dumpwatch.throughput.pace import Pace
from dumpwatch.throughput.sampler import Sampler
from dumpwatch.throughput.status import Operator, PipelineStatus, RankPipeline, Ring, Settings

__all__ = ["Operator", "Pace", "PipelineStatus", "RankPipeline", "Ring", "Sampler", "Settings"]
