"""Data pipelines: their rates, their slow stage, and ranks that stall or straggle."""

from dumpwatch.pipeline.pace import Pace
from dumpwatch.pipeline.sampler import Sampler
from dumpwatch.pipeline.status import Operator, PipelineStatus, RankPipeline, Ring, Settings

__all__ = ["Operator", "Pace", "PipelineStatus", "RankPipeline", "Ring", "Sampler", "Settings"]
